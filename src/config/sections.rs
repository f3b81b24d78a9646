//! A run's checkpoints: when they are taken, which of them stay, and going on from one.

use std::path::PathBuf;

use oxteam_base::config::require;
use oxteam_base::{Result, setters};
use serde::{Deserialize, Serialize};

/// When a training run saves all that it needs to go on: the `[checkpoint]` section.
///
/// With neither period it saves after each epoch. It always saves at its end.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CheckpointDesc {
    /// Save after so many batches of all ranks, rounded up to whole steps.
    pub every_batches: Option<u64>,
    /// Save so long after the last save.
    pub every_seconds: Option<f64>,
    /// The newest so many stay, with those that they are deltas on.
    pub keep: usize,
    /// After a full save, so many hold only the table rows that have changed.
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
        require(
            self.every_seconds.is_none_or(|seconds| seconds > 0.0),
            "every_seconds",
            "must be above 0",
        )?;
        require(self.keep > 0, "keep", "must be 1 or more")
    }
}

/// The `[eval]` section. Its files are laid out as the dataset's are.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EvalDesc {
    /// Files, folders and glob patterns.
    pub files: Vec<PathBuf>,
    /// Without files: the share of the dataset's rows that training leaves out, and evaluates on.
    pub holdout: Option<f64>,
    /// Also evaluate after every so many batches of training.
    pub every_batches: Option<u64>,
    /// Stop after so many evaluations in a row that are not the best, and keep the best one's model.
    pub patience: Option<u32>,
    /// The metric that says which is best; by default the loss.
    pub metric: Option<String>,
    /// By how much it must be better (0).
    pub min_delta: Option<f64>,
}

impl EvalDesc {
    /// An evaluation on these files.
    pub fn new(files: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { files: files.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    setters! {
        some holdout: f64,
        some every_batches: u64,
        some patience: u32,
        some_into metric: String,
        some min_delta: f64,
    }
}
