//! What a run reports: its metrics for the caller, and its history and HTML page on disk.

mod chart;
mod drift;
mod history;
mod meter;
mod page;
mod tensorboard;
mod thinned;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use oxteam_base::Result;
use oxteam_base::config::is_default;
use oxteam_engine::{Program, RootScope, Stats};
use oxteam_workers::Profile;
use serde::ser::{Serialize, SerializeMap, Serializer};

pub(crate) use self::chart::{Line, draw, escape};
pub(crate) use self::drift::{enforce_strict, no_profile_error, truncate_warnings};
pub(crate) use self::history::{History, LINES, Record, RecordKind, unix_time};
pub use self::meter::ProgressMeter;
pub(crate) use self::page::{Calibration, Summary, document, table_row};

/// What a metric of retrieval is prefixed with for the baseline that recommends the most popular items.
pub(crate) const POPULAR: &str = "popular_";

/// The loss, metrics and accumulators of one pass over a dataset, merged over its workers.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// The rows that they cover.
    pub rows: u64,
    /// The mean loss per row, if the model has a loss.
    pub loss: Option<f64>,
    values: Vec<(String, f64)>,
}

impl Metrics {
    /// `rows_read` is used for a model without a loss. With one, `stats` counts the rows, of which
    /// negative sampling may have left some out.
    pub(crate) fn new(rows_read: u64, stats: &mut Stats, program: &Program) -> Self {
        let rows = if program.loss().is_some() { stats.rows() } else { rows_read };
        Self { rows, loss: stats.loss(), values: stats.named_values(program) }
    }

    pub(crate) fn push(&mut self, name: String, value: f64) {
        self.values.push((name, value));
    }

    /// A metric or accumulator. It is NaN where it is undefined, as AUC is on a single class.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// The model's metrics in their order, then the accumulators by name, and then any of retrieval.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.values.iter().map(|(name, value)| (name.as_str(), *value))
    }

    /// The metrics of retrieval, for recommending the most popular items in the model's place.
    #[doc(hidden)]
    pub fn of_most_popular(&self) -> Option<Self> {
        let own = |(name, value): (&str, f64)| {
            let name = name.strip_prefix(POPULAR).filter(|own| self.get(own).is_some())?;
            Some((name.to_owned(), value))
        };
        let values: Vec<_> = self.iter().filter_map(own).collect();
        (!values.is_empty()).then_some(Self { rows: self.rows, loss: None, values })
    }

    /// The loss, if there is one, and then the values of [`iter`](Self::iter).
    #[doc(hidden)]
    pub fn with_loss(&self) -> impl Iterator<Item = (&str, f64)> {
        self.loss.map(|loss| ("loss", loss)).into_iter().chain(self.iter())
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rows", self.rows)?;
        let shown =
            |name: &str| name.strip_prefix(POPULAR).is_none_or(|own| self.get(own).is_none());
        self.with_loss().filter(|(name, _)| shown(name)).try_for_each(|(name, value)| match value {
            _ if value.is_nan() => write!(f, ", {name} undefined"),
            _ if value != 0.0 && !(1e-3..1e15).contains(&value.abs()) => {
                write!(f, ", {name} {value:.3e}")
            }
            _ => write!(f, ", {name} {value:.5}"),
        })
    }
}

impl Serialize for Metrics {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("rows", &self.rows)?;
        map.serialize_entry("loss", &self.loss)?;
        self.iter().try_for_each(|(name, value)| map.serialize_entry(name, &value))?;
        map.end()
    }
}

/// The outcome of a run. After a resume, it includes the part before the checkpoint. It serialises
/// to the line that `--json` prints.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The rows read over all epochs: the sum of those used, skipped and sampled out.
    pub rows_read: u64,
    /// Rows that went through the model, on their own or merged into another.
    pub rows_used: u64,
    /// The bad rows that were skipped.
    pub rows_skipped: u64,
    /// The bad rows, by what was wrong with them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub skipped_by_reason: BTreeMap<String, u64>,
    /// For each of `dataset.joins`, the keys of those rows, and how many of them its table lacks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub joins: Vec<oxteam_dataset::KeyCounts>,
    /// Negatives that `model.negative_sampling` left out.
    #[serde(skip_serializing_if = "is_default")]
    pub rows_sampled_out: u64,
    /// Lines that this run dumped.
    pub dump_lines: u64,
    /// From the first read to the last dump byte, without set-up, evaluation and saving.
    pub seconds: f64,
    /// Rows used, or sampled out, per second.
    pub rows_per_s: f64,
    /// The metrics of the last epoch over the dataset, in a forward-only run too.
    pub train: Metrics,
    /// The evaluation after the last epoch.
    pub eval: Option<Metrics>,
    /// With `eval.patience`, the evaluation of the model that is saved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best: Option<Metrics>,
    /// With `eval.last_item`, how the model that is saved does on each user's last event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test: Option<Metrics>,
    /// Whether `eval.patience` ended the training before its last epoch was over.
    #[serde(skip_serializing_if = "is_default")]
    pub stopped_early: bool,
    /// Warnings about columns that are unlike what the model was trained on, and about signs that
    /// it has learnt nothing, each with its likely cause.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The run's `report.html`, with its charts.
    #[serde(skip)]
    pub page_path: Option<PathBuf>,
    /// The folder of the dump.
    #[serde(skip)]
    pub dump_path: Option<PathBuf>,
    /// The file that bad rows were written to. With several ranks, it is the first such file.
    #[serde(skip)]
    pub rejects_path: Option<PathBuf>,
    /// The folder of the saved model.
    #[serde(skip)]
    pub model_path: Option<PathBuf>,
    /// The folder of the run's newest checkpoint.
    #[serde(skip)]
    pub checkpoint_path: Option<PathBuf>,
    /// Where the time went, with `trainer.debug`.
    #[serde(skip)]
    pub profile: Option<Profile>,
}

/// An epoch that has just ended, and been evaluated.
#[derive(Debug)]
#[non_exhaustive]
pub struct EpochEvent<'a> {
    /// The epoch, from 0.
    pub epoch: usize,
    /// Its duration, without the evaluation.
    pub seconds: f64,
    /// Its loss and metrics.
    pub train: &'a Metrics,
    /// The evaluation that followed it.
    pub eval: Option<&'a Metrics>,
    /// The parameters, which no worker is changing now.
    pub root: &'a RootScope,
}
