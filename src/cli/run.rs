//! `oxteam train`, `oxteam infer` and `oxteam check`.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::ProgressBar;
use oxteam::collective::{Cluster, GroupOptions};
use oxteam::lifecycle::Mode;
use oxteam::{CancelHandle, Error, MultiTrainer, Report, Result, TrainerDesc};

use crate::progress::Progress;
use crate::signals::StopSignals;
use crate::summary::summarize;
use crate::{console, follow};

const TICK: Duration = Duration::from_millis(100);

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
        self.read_with([])
    }

    /// With more overrides, which come last.
    pub fn read_with(&self, more: impl IntoIterator<Item = String>) -> Result<TrainerDesc> {
        TrainerDesc::from_file_with(&self.config, self.set.iter().cloned().chain(more))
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
    /// Keep running: train on each new period under dataset.files, and publish to OUTPUT/published
    #[arg(long, conflicts_with = "overwrite")]
    follow: bool,
}

pub fn train(args: &TrainArgs) -> Result<()> {
    let mut desc = args.run.config.read();
    if let Ok(desc) = &mut desc {
        desc.trainer.resume |= args.resume;
        desc.trainer.overwrite |= args.overwrite;
    }
    if args.follow {
        return on_ranks(desc, |desc, rank| follow_on_rank(&args.run, desc, rank));
    }
    on_ranks(desc, |desc, rank| run_rank(&args.run, Mode::Train, desc, rank))
}

pub fn infer(args: &RunArgs) -> Result<()> {
    on_ranks(args.config.read(), |desc, rank| run_rank(args, Mode::Infer, desc, rank))
}

/// `job` gets the rank, if there are several.
fn on_ranks(
    desc: Result<TrainerDesc>,
    job: impl Fn(TrainerDesc, Option<usize>) -> Result<()>,
) -> Result<()> {
    // MPI starts even if the config is wrong, since the other ranks are waiting for that.
    let options = desc.as_ref().map(|desc| desc.trainer.clone()).unwrap_or_default();
    let timeout = options.rank_timeout();
    let cluster =
        options.mpi_size.is_none().then(|| Cluster::launched_within(timeout)).transpose()?;
    let Some(cluster) = cluster.filter(|cluster| cluster.size() > 1) else {
        return job(desc?, None);
    };
    let outcome = desc.and_then(|desc| {
        job(desc, Some(cluster.rank()))?;
        // Ranks with models of their own end at different times, and MPI_Finalize has no timeout.
        let options = GroupOptions::default().timeout(timeout);
        cluster.private_group("the end of the job", &options).map(drop)
    });
    outcome.map_err(|error| {
        cluster.fail(&error);
        Error::new(error.kind(), format!("rank {}: {error}", cluster.rank()))
    })
}

/// Of several ranks with one model, only the first shows progress and the result.
fn run_rank(args: &RunArgs, mode: Mode, mut desc: TrainerDesc, rank: Option<usize>) -> Result<()> {
    desc.trainer.strict |= args.strict;
    let later_rank = rank.filter(|rank| *rank > 0 && !desc.has_peer_layers());
    let epochs = if mode == Mode::Train { desc.trainer.epochs } else { 1 };
    let progress = Arc::new(Progress::new(epochs, args.quiet || rank.is_some()));
    console::init_logging_around(&progress.bar, args.quiet, later_rank);
    if mode == Mode::Infer {
        desc = desc.for_inference()?;
    }
    let (batches, epochs) = (Arc::clone(&progress), Arc::clone(&progress));
    let mut trainer = MultiTrainer::builder(desc)
        .on_batch(move |event| {
            batches.meter.record_batch(event);
            Ok(())
        })
        .on_epoch(move |event| {
            epochs.meter.log_epoch(event);
            Ok(())
        })
        .build()?;

    let outcome = run_with_progress(&mut trainer, mode, &progress);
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

/// Prints a line for each period.
fn follow_on_rank(args: &RunArgs, mut desc: TrainerDesc, rank: Option<usize>) -> Result<()> {
    desc.trainer.strict |= args.strict;
    let later_rank = rank.filter(|rank| *rank > 0);
    console::init_logging_around(&ProgressBar::hidden(), args.quiet, later_rank);
    let builder = MultiTrainer::builder(desc);
    let print =
        |period: &_| if later_rank.is_none() { follow::print(period, args.json) } else { Ok(()) };
    with_signals(&builder.cancel_handle(), "the period", &|| (), || builder.follow(print))
}

pub fn check(args: &CheckArgs) -> Result<()> {
    if args.expand {
        let desc = args.config.read()?.expanded()?;
        desc.model.as_ref().ok_or_else(|| Error::config("the config has no [model]"))?;
        oxteam::heter::split(&desc)?;
        return console::print(&desc.sections_as_toml(&["model", "optimizer"])?);
    }
    // Logging stays off, as a drawing of a single stage needs no warning that it is not split.
    if args.dot {
        return console::print(&oxteam::heter::split(&args.config.read()?)?.to_dot());
    }
    console::init_logging();
    console::print(&MultiTrainer::builder(args.config.read()?).check()?.to_string())
}

fn run_with_progress(
    trainer: &mut MultiTrainer,
    mode: Mode,
    progress: &Progress,
) -> Result<Report> {
    with_signals(&trainer.cancel_handle(), "a checkpoint", &|| progress.tick(), || {
        let ready = trainer.initialize(mode)?.init_trainer_env()?.init_other_env()?;
        progress.meter.start();
        ready.run()?.finalize()
    })
}

/// Runs `job` while a second thread calls `tick`, and turns a signal into a stop `after` something.
fn with_signals<T>(
    cancel: &CancelHandle,
    after: &str,
    tick: &(dyn Fn() + Sync),
    job: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let mut signals = StopSignals::register()?;
    std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        std::thread::Builder::new().name("progress".to_owned()).spawn_scoped(scope, move || {
            let mut stopping = false;
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                if signals.poll() && !std::mem::replace(&mut stopping, true) && cancel.stop() {
                    tracing::warn!(
                        "stopping after {after}; a second SIGINT or SIGTERM exits at once"
                    );
                }
                tick();
            }
        })?;
        job()
    })
}
