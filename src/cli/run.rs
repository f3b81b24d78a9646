//! `oxteam train`, `oxteam infer` and `oxteam check`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar};
use oxteam::collective::{Cluster, GroupOptions};
use oxteam::lifecycle::Mode;
use oxteam::{Error, MultiTrainer, Report, Result, TrainerDesc};

use crate::console;
use crate::progress::Progress;
use crate::signals::StopSignals;

const TICK: Duration = Duration::from_millis(100);
/// How much of a dump the summary shows.
const PREVIEW_LINES: usize = 3;
const PREVIEW_COLUMNS: usize = 96;

#[derive(clap::Args)]
pub struct ConfigArgs {
    /// A TOML file; the paths in it are relative to its folder
    config: PathBuf,
    /// Override a key, as in trainer.epochs=3 or model.layers.fc1.units=128; a VALUE that is not
    /// TOML is a string
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    set: Vec<String>,
}

impl ConfigArgs {
    pub fn read(&self) -> Result<TrainerDesc> {
        TrainerDesc::from_file_with(&self.config, &self.set)
    }
}

#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// Only draw the model and its stages, for Graphviz: oxteam check run.toml --dot | dot -Tsvg
    #[arg(long)]
    dot: bool,
    /// Only print [model] and [optimizer], with a preset written out as layers to edit
    #[arg(long, conflicts_with = "dot")]
    expand: bool,
}

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
    /// Log only warnings, and show no progress
    #[arg(long, short)]
    quiet: bool,
    /// Fail if a column is far from what the model was trained on
    #[arg(long)]
    strict: bool,
}

#[derive(clap::Args)]
pub struct TrainArgs {
    #[command(flatten)]
    run: RunArgs,
    /// Go on from the newest checkpoint in trainer.output, or start afresh if there is none
    #[arg(long)]
    resume: bool,
    /// Replace an earlier run's model and checkpoints in trainer.output
    #[arg(long)]
    overwrite: bool,
}

pub fn train(args: &TrainArgs) -> Result<()> {
    let with_flags = |mut desc: TrainerDesc| {
        desc.trainer.resume |= args.resume;
        desc.trainer.overwrite |= args.overwrite;
        desc
    };
    run(&args.run, Mode::Train, args.run.config.read().map(with_flags))
}

pub fn infer(args: &RunArgs) -> Result<()> {
    let forward_only = |mut desc: TrainerDesc| {
        // The optimizer's state would only take up memory.
        (desc.optimizer, desc.trainer.resume) = (None, false);
        desc
    };
    run(args, Mode::Infer, args.config.read().and_then(TrainerDesc::expanded).map(forward_only))
}

fn run(args: &RunArgs, mode: Mode, desc: Result<TrainerDesc>) -> Result<()> {
    // MPI starts even if the config is wrong, since the other ranks are waiting for that.
    let options = desc.as_ref().map(|desc| desc.trainer.clone()).unwrap_or_default();
    let cluster = options
        .mpi_size
        .is_none()
        .then(|| Cluster::launched_within(options.rank_timeout()))
        .transpose()?
        .filter(|cluster| cluster.size() > 1);
    let Some(cluster) = cluster else { return run_rank(args, mode, desc?, None) };
    // Ranks with programs of their own end at different times, and MPI's own end has no deadline.
    let meet = || {
        cluster
            .private_group(
                "the end of the job",
                &GroupOptions::default().timeout(options.rank_timeout()),
            )
            .map(drop)
    };
    let outcome = desc
        .and_then(|desc| run_rank(args, mode, desc, Some(cluster.rank())))
        .and_then(|()| meet());
    outcome.map_err(|error| {
        cluster.fail(&error);
        Error::new(error.kind(), format!("rank {}: {error}", cluster.rank()))
    })
}

/// Of several ranks with one model, only the first shows progress and the result.
fn run_rank(args: &RunArgs, mode: Mode, mut desc: TrainerDesc, rank: Option<usize>) -> Result<()> {
    desc.trainer.strict |= args.strict;
    let mut layers = desc.model.iter().flat_map(|model| &model.layers);
    let has_own_model = layers.any(|layer| ["send", "recv"].contains(&layer.op.as_str()));
    let later_rank = rank.filter(|rank| *rank > 0 && !has_own_model);
    let progress = Arc::new(Progress::new(
        if mode == Mode::Train { desc.trainer.epochs } else { 1 },
        args.quiet || rank.is_some(),
    ));
    console::init_logging(&progress.bar, args.quiet, later_rank);
    if mode == Mode::Infer {
        leave_out_gradients(&mut desc);
    }
    let (batches, epochs) = (Arc::clone(&progress), Arc::clone(&progress));
    let mut trainer = MultiTrainer::builder(desc)
        .on_batch(move |event| {
            batches.record_batch(event);
            Ok(())
        })
        .on_epoch(move |event| {
            epochs.log_epoch(event);
            Ok(())
        })
        .build()?;

    let outcome = run_watched(&mut trainer, mode, &progress);
    progress.bar.finish_and_clear();
    let report = outcome?;
    if later_rank.is_some() {
        return Ok(());
    }
    if let Some(profile) = &report.profile {
        writeln!(std::io::stderr(), "{profile}")?;
    }
    if args.json {
        console::print(&serde_json::to_string(&report).map_err(Error::other)?)
    } else {
        console::print(&summarize(&report, trainer.desc(), mode))
    }
}

/// So that the config of a training run serves for `infer` too.
fn leave_out_gradients(desc: &mut TrainerDesc) {
    let dumped = desc.dump.iter_mut().flat_map(|dump| [&mut dump.fields, &mut dump.params]);
    let lists = dumped.chain([&mut desc.trainer.fetch, &mut desc.trainer.keep]);
    let gradients = lists.flat_map(|list| list.extract_if(.., |name| name.ends_with("@GRAD")));
    let gradients: Vec<String> = gradients.collect();
    if !gradients.is_empty() {
        let rest = desc.dump.take_if(|dump| dump.fields.is_empty() && dump.params.is_empty());
        tracing::warn!(
            "only training computes gradients, so this run leaves out {}{}",
            gradients.join(", "),
            if rest.is_some() { ", and has nothing to dump" } else { "" }
        );
    }
}

pub fn check(args: &CheckArgs) -> Result<()> {
    if args.expand {
        let desc = args.config.read()?.expanded()?;
        desc.model.as_ref().ok_or_else(|| Error::config("the config has no [model]"))?;
        oxteam::heter::split(&desc)?;
        return console::print(&desc.sections_as_toml(&["model", "optimizer"])?);
    }
    // A drawing of a single stage is what was asked for, and needs no warning.
    if args.dot {
        return console::print(&oxteam::heter::split(&args.config.read()?)?.to_dot());
    }
    console::init_logging(&ProgressBar::hidden(), false, None);
    console::print(&MultiTrainer::builder(args.config.read()?).check()?.to_string())
}

/// Runs while a second thread shows progress and turns a signal into a stop, after a checkpoint
/// where there can be one.
fn run_watched(trainer: &mut MultiTrainer, mode: Mode, progress: &Progress) -> Result<Report> {
    let mut signals = StopSignals::register()?;
    let cancel = trainer.cancel_handle();
    std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        std::thread::Builder::new().name("progress".to_owned()).spawn_scoped(scope, move || {
            let mut stopping = false;
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                if signals.poll() && !std::mem::replace(&mut stopping, true) && cancel.stop() {
                    tracing::warn!(
                        "stopping after a checkpoint; a second SIGINT or SIGTERM exits at once"
                    );
                }
                progress.tick();
            }
        })?;
        let ready = trainer.initialize(mode)?.init_trainer_env()?.init_other_env()?;
        progress.start();
        ready.run()?.finalize()
    })
}

fn summarize(report: &Report, desc: &TrainerDesc, mode: Mode) -> String {
    let (used, skipped, rate) =
        (report.rows_used, report.rows_skipped, HumanCount(report.rows_per_s as u64));
    let mut lines = vec![format!(
        "rows   {} read, {used} used, {skipped} skipped in {:.2} s ({rate} rows/s)",
        report.rows_read, report.seconds
    )];
    lines.extend(
        report
            .skipped_by_reason
            .iter()
            .map(|(reason, count)| format!("       {count} skipped: {reason}")),
    );
    lines.extend(
        report.rejects_path.iter().map(|path| format!("       bad rows are in {}", path.display())),
    );
    if report.rows_sampled_out > 0 {
        lines.push(format!("       {} negatives were sampled out", report.rows_sampled_out));
    }
    lines.push(format!(
        "{}  {}",
        if mode == Mode::Train { "train" } else { "infer" },
        report.train
    ));
    lines.extend(report.eval.iter().map(|eval| format!("eval   {eval}")));
    let stopped = if report.stopped_early { "; training stopped early" } else { "" };
    lines.extend(report.best.iter().map(|best| format!("best   {best}{stopped}")));
    lines.extend(report.page_path.iter().map(|path| format!("report {}", path.display())));
    lines.extend(report.model_path.iter().map(|path| format!("model  {}", path.display())));
    lines.extend(report.checkpoint_path.iter().map(|path| format!("state  {}", path.display())));
    if let (Some(path), Some(dump)) = (&report.dump_path, &desc.dump) {
        lines.push(format!("dump   {} lines in {}", report.dump_lines, path.display()));
        if dump.converter.is_none() && !dump.append && desc.trainer.mpi_size.is_none() {
            lines.extend(preview(path).into_iter().flatten().map(|line| format!("       {line}")));
        }
    }
    lines.join("\n")
}

/// The start of the dump's first file.
fn preview(folder: &Path) -> Option<Vec<String>> {
    let names = std::fs::read_dir(folder)
        .ok()?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let first = folder
        .join(names.filter(|name| name.starts_with("part-") && name.ends_with("-00000")).min()?);
    let file = first.is_file().then(|| File::open(first).ok())??;
    let shorten = |line: String| {
        let shown = line
            .chars()
            .take(PREVIEW_COLUMNS)
            .map(|c| if c.is_control() && c != '\t' { '?' } else { c });
        shown.collect::<String>() + if line.chars().count() > PREVIEW_COLUMNS { "..." } else { "" }
    };
    Some(
        BufReader::new(file.take(1 << 16))
            .lines()
            .map_while(Result::ok)
            .take(PREVIEW_LINES)
            .map(shorten)
            .collect(),
    )
}
