//! `oxteam tune`: trains a config with many settings, and prints the best.

mod journal;
mod search;
mod space;

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use oxteam::collective::Cluster;
use oxteam::{
    Error, ErrorKind, MetricOp, Metrics, MultiTrainer, PresetSettings, Result, TrainerDesc,
};
use oxteam_base::IoContext;
use oxteam_base::config::require;
use oxteam_base::stream::scheme_of;
use oxteam_dataset::Fingerprint;
use parking_lot::Mutex;
use serde_json::{Value, json};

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
    let folder = check(args, &desc)?;
    let name = args.metric.as_deref().unwrap_or(desc.deciding_metric()).to_owned();
    let criterion = Criterion { op: desc.clone().expanded()?.ordered_metric(&name)?, name };
    let space = args.space.as_deref().map_or_else(|| Space::usual(&desc), Space::read)?;
    check_space(args, &space, &desc, &criterion)?;
    let data = fingerprints(&desc)?;
    console::init_logging_without_repeats();
    let search = json!({ "config": desc.to_toml()?, "data": data, "space": space, "metric": criterion.name });
    let mut journal = Journal::open(&folder, &search, args.resume, args.overwrite)?;

    let most =
        args.trials.unwrap_or(if args.minutes.is_some() { usize::MAX } else { USUAL_TRIALS });
    while journal.trials.len() < most {
        let spent: f64 = journal.trials.iter().map(|trial| trial.seconds).sum();
        let seconds = args.minutes.map_or(f64::INFINITY, |minutes| 60.0 * minutes) - spent;
        let settings = next_settings(&space, &journal.trials, desc.trainer.seed);
        let Some(settings) = settings.filter(|_| seconds > 0.0) else { break };
        let Some(trial) = run_trial(args, settings, &criterion, &journal, seconds)? else { break };
        if fingerprints(&desc)? != data {
            return Err(Error::other("the data has changed, so further trials would not compare"));
        }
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
    if let failed @ 1.. = journal.trials.iter().filter(|trial| trial.has_failed).count() {
        tracing::warn!("{failed} of the {count} trials have failed");
    }
    let config = desc_with(args, &best.settings)?.to_toml()?;
    console::print(&format!("# The best of {count} was {}\n\n{config}", describe(best, &criterion)))
}

/// Refuses what a search cannot work with, and returns its folder.
fn check(args: &TuneArgs, desc: &TrainerDesc) -> Result<PathBuf> {
    require(args.trials != Some(0), "--trials", "must be 1 or more")?;
    require(args.minutes.is_none_or(|minutes| minutes > 0.0), "--minutes", "must be above 0")?;
    require(
        desc.has_held_out_rows(),
        "eval",
        "trials are judged on held-out rows; set eval.files or eval.holdout",
    )?;
    if Cluster::launched_within(desc.trainer.rank_timeout())?.size() > 1 {
        return Err(Error::config("`tune` runs in one process; start it without a launcher"));
    }
    let unset = || Error::config("must be set, as the trials are kept there").at("trainer.output");
    let folder = desc.trainer.output.as_deref().ok_or_else(unset)?.join("tune");
    let problem = "`tune` keeps its trials on this machine; name a local folder";
    require(scheme_of(&folder).is_none(), "trainer.output", problem)?;
    let problem =
        "is among the trials that this search would replace; give it another trainer.output";
    require(!desc.trainer.starts_in(&folder), "trainer.init_from", problem).map(|()| folder)
}

/// Refuses values that the config does not take, and those that would change what a score means.
fn check_space(
    args: &TuneArgs,
    space: &Space,
    desc: &TrainerDesc,
    criterion: &Criterion,
) -> Result<()> {
    let judged_by = |TrainerDesc { dataset, eval, model, .. }: &TrainerDesc| {
        let rows = eval.as_ref().map(|eval| (&eval.files, eval.holdout, &eval.by, eval.split));
        let targets = model.as_ref().map(|model| {
            let PresetSettings { labels, tasks, loss_weights, deviation, .. } = &model.settings;
            let loss = (criterion.name == "loss").then_some((&model.loss, loss_weights, deviation));
            (labels, tasks, &model.metrics, loss)
        });
        json!([dataset.files, rows, targets]).to_string()
    };
    let unchanged = judged_by(&desc.recorded());
    for settings in space.extremes() {
        let unusable =
            |error: Error| error.context("the search space has a value that cannot be used");
        let changed = desc_with(args, &settings).map_err(unusable)?;
        let problem = "must be the same in all trials, or their scores would not compare";
        let key = settings.keys().next().map_or("", String::as_str);
        require(judged_by(&changed.recorded()) == unchanged, key, problem)?;
        oxteam::heter::split(&changed).map_err(unusable)?;
    }
    Ok(())
}

fn fingerprints(desc: &TrainerDesc) -> Result<Value> {
    let of = |files, key| Fingerprint::of_entries(files, &desc.storage).map_err(|it| it.at(key));
    let held_out = desc.eval.as_ref().map_or(&[][..], |eval| &eval.files);
    Ok(json!([of(&desc.dataset.files, "dataset")?, of(held_out, "eval")?]))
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
    let outcome = desc_with(args, &settings).and_then(train);
    let has_failed = outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Cancelled);
    let (score, ending) = match outcome {
        Ok(report) => {
            let score = report.best.or(report.eval).and_then(|metrics| criterion.score(&metrics));
            (score, score.is_none().then(|| format!("its {} is undefined", criterion.name)))
        }
        Err(_) if is_late() => return Ok(None),
        // The first trial is the config itself, and a full disk or a broken command would fail all others too.
        Err(error) if number == 1 || matches!(error.kind(), ErrorKind::Io | ErrorKind::Command) => {
            return Err(error.context(format!("trial {number}")));
        }
        Err(error) => (None, error.to_string().lines().next().map(str::to_owned)),
    };
    let (merits, seconds) = (merits.lock().clone(), started.elapsed().as_secs_f64());
    Ok(Some(Trial { number, settings, score, merits, ending, has_failed, seconds }))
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
