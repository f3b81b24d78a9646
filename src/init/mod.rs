//! Writing a commented config for some rows, as `oxteam init` does.

mod dataset;
mod log;
mod model;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oxteam_base::config::from_table;
use oxteam_base::stream::{STDIN, StorageDesc, scheme_of};
use oxteam_base::{Cancel, Error, Result};
use oxteam_dataset::{ColumnType, Data, Hints, HistoryTask, InferredDataset, LogHints, Task};
use oxteam_engine::Preset;

use crate::config::{TrainerDesc, parse_config};

/// What [`init_config`] is told about the rows. Each field is the flag of `oxteam init` with its
/// name, which is also what errors call it. A column is given by its name, or its number from 1.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InitOptions {
    /// The columns to predict.
    pub label: Vec<String>,
    /// The texts of a label that mean 1.
    pub positive: Vec<String>,
    /// The columns whose type is not to be guessed.
    pub types: Vec<(String, ColumnType)>,
    /// Side tables, each with the column that holds its keys, unless both have a column of one name.
    pub join: Vec<(Option<String>, PathBuf)>,
    /// A known model in place of the usual layers.
    pub model: Option<Preset>,
    /// Makes the rows a log of events, and says whose each is.
    pub user: Option<String>,
    /// The log's column with the item.
    pub item: Option<String>,
    /// The log's column that orders events.
    pub time: Option<String>,
    /// The `strftime` pattern of that column.
    pub time_format: Option<String>,
    /// Numbers are written `0,5`.
    pub decimal_comma: bool,
    /// Overrides of `dataset.pipe_command`, `[storage]` and `[model.settings]`, as `--set` takes them.
    pub set: Vec<String>,
}

/// Looks at a sample of the rows, and returns a commented config that trains on them. The config for
/// a data frame lists no files.
pub fn init_config(data: impl Into<Data>, options: InitOptions) -> Result<String> {
    init_config_until(&data.into(), options, &Cancel::default())
}

/// As [`init_config`], with a way to stop it.
#[doc(hidden)]
pub fn init_config_until(data: &Data, options: InitOptions, cancel: &Cancel) -> Result<String> {
    let InitOptions {
        label,
        positive,
        types,
        join,
        model: preset,
        user,
        item,
        time,
        time_format,
        decimal_comma,
        set,
    } = options;
    if user.is_some() != item.is_some() || (time.is_some() && user.is_none()) {
        return Err(Error::config("a log of events needs both --user and --item"));
    } else if time_format.is_some() && time.is_none() {
        return Err(Error::config("--time-format needs --time"));
    }
    let preset = preset.or_else(|| (label.len() > 1).then_some(Preset::Mmoe));
    let preset = preset.or_else(|| {
        user.as_ref().map(|_| if label.is_empty() { Preset::Sasrec } else { Preset::Din })
    });
    let task = log::task_of(preset);
    if task != HistoryTask::Ranking && user.is_none() {
        return Err(Error::config(
            "this model learns from a log of events; name its columns with --user, --item and --time",
        ));
    }
    check_overrides(&set, preset.is_some())?;
    let TrainerDesc { dataset, storage, model: given, .. } =
        parse_config(Path::new("the command line"), "dataset = {}", &set)?;
    let settings = given.unwrap_or_default().settings;
    let hints = Hints {
        labels: [label, settings.labels.clone()].concat(),
        positive,
        decimal_comma,
        pipe_command: dataset.pipe_command,
        types,
        alike: settings.history.iter().chain(&settings.target).cloned().collect(),
        joins: join,
        log: user.zip(item).map(|(user, item)| LogHints { task, user, item, time, time_format }),
    };
    let mut inferred = InferredDataset::new(data, &hints, &storage, cancel)?;
    for file in inferred.desc.joins.iter_mut().flat_map(|join| &mut join.files) {
        *file = absolute_path(file)?.into();
    }
    let storage = Some(storage).filter(|storage| *storage != StorageDesc::default());
    let storage = toml::to_string(&BTreeMap::from([("storage", storage)])).map_err(Error::other)?;
    let files = if let Data::Files(files) = data { &files[..] } else { &[] };
    let files: Vec<String> = files.iter().map(|file| absolute_path(file)).collect::<Result<_>>()?;
    let rows = inferred.estimate.map_or(inferred.sampled as f64, |(rows, _)| rows);
    let (schedule, eval) = match log::RetrievalRun::new(&mut inferred, rows) {
        Some(run) => (run.schedule, run.eval_section()),
        None => {
            let schedule = model::Schedule::new(rows, preset.is_some());
            (schedule, eval_section(&inferred, rows, schedule))
        }
    };
    let config = format!(
        "\
# Written by `oxteam init` from {sampled} rows. `oxteam check` tries it on all of them, and
# `oxteam train` trains. Relative paths start from this file's folder.

[trainer]
epochs = {epochs}{at_most}
output = \"out\"  # the model goes to out/model

{dataset}
[eval]
{eval}
{model}
{storage}",
        sampled = inferred.sampled,
        epochs = schedule.epochs,
        at_most = if schedule.stops_early { "  # at most" } else { "" },
        dataset = dataset::section(&inferred, &files, schedule.batch_size),
        model = match preset {
            Some(preset) => model::preset(&inferred, preset, settings)?,
            None => model::sections(&inferred, &schedule),
        },
    );
    TrainerDesc::from_toml(&config)
        .map_err(|error| Error::other(format!("init has made an unusable config: {error}")))?
        .expanded()
        .map_err(|error| Error::config(error.to_string().lines().next().unwrap_or_default()))?;
    Ok(config.trim_end().to_owned())
}

/// The preset that a config calls so.
#[doc(hidden)]
pub fn preset_named(name: &str) -> Result<Preset> {
    let table = toml::Table::from_iter([("--model".to_owned(), name.into())]);
    Ok(from_table::<BTreeMap<String, Preset>>(table)?["--model"])
}

fn eval_section(inferred: &InferredDataset, rows: f64, schedule: model::Schedule) -> String {
    let holdout = match rows {
        ..1e5 => 0.2,
        ..1e7 => 0.1,
        _ => 0.01,
    };
    let mut keys = format!(
        "holdout = {holdout}  # this share of the rows is scored, and never trained on; with eval.files, set it to 0\n"
    );
    if let Some(time) = &inferred.time {
        keys += &format!(
            "by = {}  # the latest rows, as a model in use meets later rows than it was trained on\n",
            quoted(time)
        );
    }
    if schedule.stops_early {
        keys += "patience = 3  # stop after this many epochs that bring no gain on those rows, and keep the best\n";
        if inferred.labels[0].1 == Task::Binary {
            keys += "metric = \"auc\"\n";
        }
    }
    keys
}

fn check_overrides(overrides: &[String], has_preset: bool) -> Result<()> {
    let is_allowed = |key: &str| {
        key.starts_with("storage.")
            || key.starts_with("dataset.pipe_command=")
            || (has_preset && key.starts_with("model.settings."))
    };
    let Some(other) = overrides.iter().find(|key| !is_allowed(key)) else { return Ok(()) };
    Err(Error::config(format!(
        "--set {other}: init takes only dataset.pipe_command, keys of [storage] and, with --model, of [model.settings]"
    )))
}

/// An absolute path, since the config may be saved in any folder.
fn absolute_path(file: &Path) -> Result<String> {
    let stays = file == Path::new(STDIN) || scheme_of(file).is_some();
    let path = if stays { file.to_owned() } else { std::path::absolute(file)? };
    let not_text =
        |_| Error::config(format!("a config cannot name {}, which is not UTF-8", file.display()));
    path.into_os_string().into_string().map_err(not_text)
}

/// As a TOML string on one line.
fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\t' => r"\t".to_owned(),
        _ if c.is_control() => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn list(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let items: Vec<String> = texts.into_iter().map(|text| quoted(text.as_ref())).collect();
    format!("[{}]", items.join(", "))
}
