//! `oxteam init`: a commented config for the files that it is shown.

mod dataset;
mod log;
mod model;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oxteam::{Error, HistoryTask, Result, StorageDesc, TrainerDesc};
use oxteam_base::Cancel;
use oxteam_base::stream::{STDIN, scheme_of};
use oxteam_dataset::{ColumnType, Hints, InferredDataset, LogHints, Task};

use crate::console;

const TYPES: [(&str, ColumnType); 5] = [
    ("category", ColumnType::Category),
    ("count", ColumnType::Count),
    ("float", ColumnType::Float),
    ("weight", ColumnType::Weight),
    ("skip", ColumnType::Skip),
];

#[derive(clap::Args)]
pub struct InitArgs {
    /// Files, folders or glob patterns, all laid out alike
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The column to predict: its name, or its number from 1. Repeat it to predict several
    #[arg(long, value_name = "COLUMN")]
    label: Vec<String>,
    /// A text of the label that means 1; all others mean 0
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    positive: Vec<String>,
    /// Take a column as a category, count, float or weight, or skip it
    #[arg(long = "type", value_name = "COLUMN=TYPE", value_parser = column_type)]
    types: Vec<(String, ColumnType)>,
    /// A side table whose columns join the rows, by a column that both have or by COLUMN. Repeat it for several
    #[arg(long, value_name = "[COLUMN=]FILE", value_parser = crate::saved::joined_table)]
    join: Vec<(Option<String>, PathBuf)>,
    /// A known model in place of the usual layers
    #[arg(long, value_name = "PRESET", value_parser = ["lr", "fm", "dnn", "wide-deep", "deepfm", "dcnv2", "dlrm", "din", "mmoe", "final-mlp", "ple", "transformer", "two-tower", "sasrec", "hstu"])]
    model: Option<String>,
    /// The files are a log of events, and this column says whose each is. The model is then sasrec by
    /// default, or with a label, din
    #[arg(long, value_name = "COLUMN", requires = "item")]
    user: Option<String>,
    /// The log's column with the item, or with a list of items in their order
    #[arg(long, value_name = "COLUMN", requires = "user")]
    item: Option<String>,
    /// The log's column that orders events; by default they are in the order of the files
    #[arg(long, value_name = "COLUMN", requires = "user")]
    time: Option<String>,
    /// How that column writes dates that are not ISO 8601, as in "%m/%d/%Y %H:%M"
    #[arg(long, value_name = "PATTERN", requires = "time")]
    time_format: Option<String>,
    /// Numbers are written 0,5; between semicolons they may be anyway
    #[arg(long)]
    decimal_comma: bool,
    /// Set dataset.pipe_command or a key of [storage], if the files cannot be read without;
    /// or, with --model, a key of [model.settings]
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    set: Vec<String>,
}

fn column_type(text: &str) -> Result<(String, ColumnType), String> {
    let known = |(column, name): (&str, &str)| {
        Some((column.to_owned(), TYPES.iter().find(|known| known.0 == name)?.1))
    };
    text.rsplit_once('=').and_then(known).ok_or_else(|| {
        format!("expected COLUMN=TYPE, with one of {}", TYPES.map(|known| known.0).join(", "))
    })
}

pub fn run(args: InitArgs) -> Result<()> {
    console::init_logging();
    let InitArgs {
        files,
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
    } = args;
    let preset = preset.or_else(|| (label.len() > 1).then(|| "mmoe".to_owned()));
    let preset = preset.or_else(|| {
        user.as_ref().map(|_| if label.is_empty() { "sasrec" } else { "din" }.to_owned())
    });
    let task = log::task_of(preset.as_deref().unwrap_or_default());
    if task != HistoryTask::Ranking && user.is_none() {
        return Err(Error::config(
            "this model learns from a log of events; name its columns with --user, --item and --time",
        ));
    }
    check_overrides(&set, preset.is_some())?;
    let TrainerDesc { dataset, storage, model: given, .. } =
        TrainerDesc::from_file_with("/dev/null", ["dataset={}".to_owned()].into_iter().chain(set))?;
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
    let mut inferred = InferredDataset::from_files(&files, &hints, &storage, &Cancel::default())?;
    for file in inferred.desc.joins.iter_mut().flat_map(|join| &mut join.files) {
        *file = absolute_path(file)?.into();
    }
    let storage = Some(storage).filter(|storage| *storage != StorageDesc::default());
    let storage = toml::to_string(&BTreeMap::from([("storage", storage)])).map_err(Error::other)?;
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
        model = match &preset {
            Some(preset) => model::preset(&inferred, preset, settings)?,
            None => model::sections(&inferred, &schedule),
        },
    );
    TrainerDesc::from_toml(&config)
        .map_err(|error| Error::other(format!("init has made an unusable config: {error}")))?
        .expanded()
        .map_err(|error| Error::config(error.to_string().lines().next().unwrap_or_default()))?;
    console::print(config.trim_end())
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
