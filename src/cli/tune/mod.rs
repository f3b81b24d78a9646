//! `oxteam tune`: trains a config with many settings, and prints the best.

mod journal;
mod search;
mod space;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use indicatif::ProgressBar;
use oxteam::collective::Cluster;
use oxteam::{Error, ErrorKind, MetricOp, Metrics, MultiTrainer, Result, TrainerDesc};
use oxteam_base::IoContext;
use oxteam_base::config::require;
use oxteam_base::stream::{STDIN, scheme_of};
use parking_lot::Mutex;
use serde_json::json;

use self::journal::Journal;
use self::search::{LEADERS, Trial, next_settings, ranked, thresholds};
use self::space::{Settings, Space};
use crate::console;
use crate::run::ConfigArgs;

const USUAL_TRIALS: usize = 20;

#[derive(clap::Args)]
pub struct TuneArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// A TOML file with a list of values, or a range, for each key to vary
    #[arg(long, value_name = "FILE")]
    space: Option<PathBuf>,
    /// End after this many trials, with those before a resume [default: 20, unless --minutes is given]
    #[arg(long, value_name = "N")]
    trials: Option<usize>,
    /// End after this much training, with that before a resume
    #[arg(long, value_name = "M")]
    minutes: Option<f64>,
    /// The metric that decides; by default eval.metric, or else the loss
    #[arg(long, value_name = "NAME")]
    metric: Option<String>,
    /// Go on with the search in OUTPUT/tune, or start one if there is none
    #[arg(long)]
    resume: bool,
    /// Replace an earlier search in OUTPUT/tune
    #[arg(long, conflicts_with = "resume")]
    overwrite: bool,
}

/// What makes one trial better than another.
#[derive(Clone)]
struct Criterion {
    name: String,
    op: MetricOp,
}

impl Criterion {
    /// The metric, and a number that is higher if that is better.
    fn score(&self, metrics: &Metrics) -> Option<(f64, f64)> {
        let (_, value) = metrics.with_loss().find(|(name, _)| *name == self.name)?;
        Some((value, self.op.merit(value).filter(|merit| merit.is_finite())?))
    }
}

pub fn run(args: &TuneArgs) -> Result<()> {
    let desc = args.config.read()?;
    let folder = check(args, &desc)?.join("tune");
    let name = args.metric.clone().or(desc.eval.as_ref().and_then(|eval| eval.metric.clone()));
    let name = name.unwrap_or("loss".to_owned());
    let criterion = Criterion { op: desc.clone().expanded()?.ordered_metric(&name)?, name };
    let space = args.space.as_deref().map_or_else(|| Space::usual(&desc), Space::read)?;
    for settings in space.extremes() {
        let tried = desc_with(args, &settings).and_then(|desc| oxteam::heter::split(&desc));
        tried.map_err(|error| error.context("the search space has a value that cannot be used"))?;
    }
    console::init_logging_around(&ProgressBar::hidden(), true, None);
    let search = json!({ "config": desc.to_toml()?, "space": space, "metric": criterion.name });
    let mut journal = Journal::open(&folder, &search, args.resume, args.overwrite)?;

    let most =
        args.trials.unwrap_or(if args.minutes.is_some() { usize::MAX } else { USUAL_TRIALS });
    while journal.trials.len() < most {
        let spent: f64 = journal.trials.iter().map(|trial| trial.seconds).sum();
        let seconds = args.minutes.map_or(f64::INFINITY, |minutes| 60.0 * minutes) - spent;
        let settings = next_settings(&space, &journal.trials, desc.trainer.seed);
        let Some(settings) = settings.filter(|_| seconds > 0.0) else { break };
        let Some(trial) = run_trial(args, settings, &criterion, &journal, seconds)? else { break };
        writeln!(std::io::stderr(), "{}", describe(&trial, &criterion))?;
        journal.push(trial)?;
        remove_other_models(&journal)?;
    }
    let Some(best) = ranked(&journal.trials).first().copied() else {
        return Err(Error::other(format!(
            "no trial has ended with a `{}`; give the search more time or trials",
            criterion.name
        )));
    };
    let (count, model) = (journal.trials.len(), journal.folder_of(best.number).join("model"));
    writeln!(
        std::io::stderr(),
        "the best of {count} is trial {}, whose model is in {}",
        best.number,
        model.display()
    )?;
    let config = desc_with(args, &best.settings)?.to_toml()?;
    console::print(&format!("# The best of {count} was {}\n\n{config}", describe(best, &criterion)))
}

/// Refuses what a search cannot work with, and returns the output folder.
fn check<'a>(args: &TuneArgs, desc: &'a TrainerDesc) -> Result<&'a Path> {
    require(args.trials != Some(0), "--trials", "must be 1 or more")?;
    require(args.minutes.is_none_or(|minutes| minutes > 0.0), "--minutes", "must be above 0")?;
    let has_rows =
        desc.eval.as_ref().is_some_and(|it| !it.files.is_empty() || it.holdout > Some(0.0));
    require(
        has_rows,
        "eval",
        "trials are judged on held-out rows; set eval.files or eval.holdout",
    )?;
    let is_repeatable = !input_files(desc).any(|file| file == Path::new(STDIN));
    require(is_repeatable, "dataset.files", "each trial reads the rows, so they must be in files")?;
    if Cluster::launched_within(desc.trainer.rank_timeout())?.size() > 1 {
        return Err(Error::config("`tune` runs in one process; start it without a launcher"));
    }
    let unset = || Error::config("must be set, as the trials are kept there").at("trainer.output");
    desc.trainer.output.as_deref().ok_or_else(unset)
}

fn input_files(desc: &TrainerDesc) -> impl Iterator<Item = &PathBuf> {
    desc.dataset.files.iter().chain(desc.eval.iter().flat_map(|eval| &eval.files))
}

fn desc_with(args: &TuneArgs, settings: &Settings) -> Result<TrainerDesc> {
    args.config.read_with(settings.iter().map(|(key, value)| format!("{key}={value}")))
}

/// `None` if it has not ended within `seconds`.
fn run_trial(
    args: &TuneArgs,
    settings: Settings,
    criterion: &Criterion,
    journal: &Journal,
    seconds: f64,
) -> Result<Option<Trial>> {
    let (number, started) = (journal.trials.len() + 1, Instant::now());
    let is_late = move || started.elapsed().as_secs_f64() > seconds;
    let merits = Arc::new(Mutex::new(Vec::<f64>::new()));
    let train = |mut desc: TrainerDesc| {
        let output = journal.folder_of(number);
        let is_local = input_files(&desc).all(|file| scheme_of(file).is_none());
        if is_local && desc.dataset.pipe_command.is_none() {
            desc.dataset.cache.get_or_insert(output.with_file_name("cache"));
        }
        (desc.trainer.output, desc.trainer.overwrite, desc.trainer.resume) =
            (Some(output), true, false);
        (desc.dump, desc.checkpoint) = (None, None);
        let (merits, criterion, epochs) =
            (Arc::clone(&merits), criterion.clone(), desc.trainer.epochs);
        let thresholds = thresholds(&journal.trials);
        let trainer = MultiTrainer::builder(desc)
            .on_batch(
                move |_| if is_late() { Err(Error::other("the time is over")) } else { Ok(()) },
            )
            .on_epoch(move |event| {
                let (own, mut merits) =
                    (event.eval.and_then(|it| criterion.score(it)), merits.lock());
                let before = merits.last().copied().unwrap_or(f64::MIN);
                let merit = *merits.push_mut(own.map_or(before, |(_, merit)| merit.max(before)));
                if event.epoch + 1 < epochs
                    && thresholds.get(event.epoch).is_some_and(|it| merit < *it)
                {
                    let why = format!("stopped after epoch {}, behind the others", event.epoch + 1);
                    return Err(Error::new(ErrorKind::Cancelled, why));
                }
                Ok(())
            });
        trainer.build()?.train()
    };
    let (score, ending) = match desc_with(args, &settings).and_then(train) {
        Ok(report) => {
            let score = report.best.or(report.eval).and_then(|metrics| criterion.score(&metrics));
            (score, score.is_none().then(|| format!("its {} is undefined", criterion.name)))
        }
        Err(_) if is_late() => return Ok(None),
        // The first trial is the config itself, and a full disk or a lost GPU would fail all others too.
        Err(error) if number == 1 || matches!(error.kind(), ErrorKind::Io | ErrorKind::Command) => {
            return Err(error.context(format!("trial {number}")));
        }
        Err(error) => (None, error.to_string().lines().next().map(str::to_owned)),
    };
    let (merits, seconds) = (merits.lock().clone(), started.elapsed().as_secs_f64());
    Ok(Some(Trial { number, settings, score, merits, ending, seconds }))
}

/// Models can be large, so only the best few trials keep theirs.
fn remove_other_models(journal: &Journal) -> Result<()> {
    let leaders = Vec::from_iter(ranked(&journal.trials).iter().take(LEADERS).map(|it| it.number));
    for trial in journal.trials.iter().filter(|trial| !leaders.contains(&trial.number)) {
        let model = journal.folder_of(trial.number).join("model");
        if model.exists() {
            fs::remove_dir_all(&model).cannot("remove", &model)?;
        }
    }
    Ok(())
}

/// One line.
fn describe(trial: &Trial, criterion: &Criterion) -> String {
    let Trial { number, settings, score, ending, seconds, .. } = trial;
    let score = score.map(|(value, _)| format!("{} {value:.5}", criterion.name));
    let outcome = score.or(ending.clone()).unwrap_or_default();
    let keys = Vec::from_iter(settings.iter().map(|(key, value)| format!("{key}={value}")));
    let keys = if keys.is_empty() { "the config as it is".to_owned() } else { keys.join(" ") };
    format!("trial {number}: {outcome} ({seconds:.1} s), with {keys}")
        .replace(char::is_control, " ")
}
