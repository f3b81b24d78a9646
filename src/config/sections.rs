//! The `[checkpoint]` and `[eval]` sections.

use std::path::PathBuf;

use oxteam_base::config::require;
use oxteam_base::{Result, setters};
use oxteam_dataset::HoldoutSplit;
use serde::{Deserialize, Serialize};

/// The `[checkpoint]` section: when training saves all that it needs to be resumed.
///
/// Without `every_batches` or `every_seconds`, it saves after each epoch. It always saves at its
/// end.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CheckpointDesc {
    /// Save after this many batches, counted over all ranks and rounded up to whole steps.
    pub every_batches: Option<u64>,
    /// Save once this many seconds have passed since the last checkpoint.
    pub every_seconds: Option<f64>,
    /// The number of newest checkpoints to keep. Older ones stay only if a kept delta builds on
    /// them.
    pub keep: usize,
    /// The number of deltas after each full checkpoint. A delta holds only the table rows that have
    /// changed since the checkpoint before it.
    pub deltas: usize,
}

impl Default for CheckpointDesc {
    fn default() -> Self {
        Self { every_batches: None, every_seconds: None, keep: 3, deltas: 0 }
    }
}

impl CheckpointDesc {
    setters! { some every_batches: u64, some every_seconds: f64, value keep: usize, value deltas: usize }

    /// Error keys are relative to the section.
    pub(crate) fn check(&self) -> Result<()> {
        require(self.every_batches != Some(0), "every_batches", "must be 1 or more")?;
        let is_positive = self.every_seconds.is_none_or(|seconds| seconds > 0.0);
        require(is_positive, "every_seconds", "must be above 0")?;
        require(self.keep > 0, "keep", "must be 1 or more")
    }
}

/// The `[eval]` section: the held-out rows, when to evaluate on them, and early stopping.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EvalDesc {
    /// The files, folders and glob patterns to evaluate on. They are laid out as the dataset's are.
    pub files: Vec<PathBuf>,
    /// Without `files`: the share of the dataset's rows to leave out of training, and evaluate on.
    /// For retrieval from a log, it is the share of the users whose latest item is left out.
    pub holdout: Option<f64>,
    /// With `holdout`: a slot or a column that chooses those rows. Times hold out the latest rows,
    /// and ids hold out whole groups.
    pub by: Option<String>,
    /// With `by`: which of the two to do, where the column does not make that clear.
    pub split: Option<HoldoutSplit>,
    /// With `dataset.history`: leave each user's last event out of training, and score the saved model
    /// on those events once, at the end.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub last_item: bool,
    /// The metrics of retrieval also rank the items that a user has already had.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub repeats: bool,
    /// Evaluate after this many batches of training, as well as after each epoch.
    pub every_batches: Option<u64>,
    /// Stop training after this many evaluations in a row that do not beat the best one. The model
    /// that is saved is then that of the best evaluation.
    pub patience: Option<u32>,
    /// With `patience`: the name of the metric that decides which is best; by default the loss.
    pub metric: Option<String>,
    /// With `patience`: by how much an evaluation must beat the best one to count; by default 0.
    pub min_delta: Option<f64>,
    /// With `patience`: multiplies every learning rate whenever the metric has reached a plateau.
    pub plateau_factor: Option<f64>,
    /// With `plateau_factor`: how many evaluations in a row that do not beat the best one make a
    /// plateau; by default 1.
    pub plateau_patience: Option<u32>,
    /// Training saves a model only if its evaluation keeps these bounds, and otherwise fails.
    pub gate: Option<GateDesc>,
}

impl EvalDesc {
    /// An evaluation on these files.
    pub fn new(files: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { files: files.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    setters! {
        some holdout: f64,
        some_into by: String,
        some split: HoldoutSplit,
        value last_item: bool,
        value repeats: bool,
        some every_batches: u64,
        some patience: u32,
        some_into metric: String,
        some min_delta: f64,
        some plateau_factor: f64,
        some plateau_patience: u32,
        some gate: GateDesc,
    }
}

/// The bounds that a model's metrics must keep.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GateDesc {
    /// The name of the metric that `min`, `max` and `max_drop` bound; by default the loss.
    pub metric: Option<String>,
    /// Its least value that passes.
    pub min: Option<f64>,
    /// Its greatest value that passes.
    pub max: Option<f64>,
    /// In `follow.gate`: the most by which it may be worse than its median over the recent periods.
    pub max_drop: Option<f64>,
    /// With `max_drop`: how many of the last trained periods count as recent; by default 10.
    pub recent_periods: Option<usize>,
    /// The least and the greatest value that pass for each metric of the op `calibration`.
    pub calibration: Option<[f64; 2]>,
}

impl GateDesc {
    setters! {
        some_into metric: String,
        some min: f64,
        some max: f64,
        some max_drop: f64,
        some recent_periods: usize,
        some calibration: [f64; 2],
    }
}
