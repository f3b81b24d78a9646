//! How far a run has come, totalled over the ranks so that another number of them can resume it.

use std::fmt;

use oxteam_dataset::{Fingerprint, Shard, Shuffles, Tally};
use oxteam_dump::PartState;
use oxteam_engine::Health;
use oxteam_workers::{EpochProgress, UpdateStats};
use serde::{Deserialize, Serialize};

use super::InputProfiles;
use super::statistics::StatsPiece;
use crate::report::Record;

/// It is saved in a checkpoint's `state.json`, so its fields' names are part of the format.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Progress {
    /// The current epoch, from 0.
    pub epoch: usize,
    /// The epoch's training is over, and its evaluation is next.
    pub epoch_ended: bool,
    /// The steps taken in the epoch, at the current step size.
    pub steps: u64,
    /// The current step size. It is one, unless the worker combines batches.
    pub batches_per_step: usize,
    /// The step size follows the default schedule, in which it grows.
    #[serde(default)]
    pub steps_grow: bool,
    /// The epoch's position in the data, and its statistics.
    pub so_far: EpochProgress,
    /// The state of the shuffles before the epoch or, once it has ended, before the next.
    pub shuffles: Shuffles,
    /// The row counts of the epochs that have ended.
    pub tally: Tally,
    /// The training time so far.
    pub seconds: f64,
    /// The number of ranks that read data.
    pub ranks: usize,
    /// How those ranks share the rows, if that gives other batches than one process would have.
    pub uneven_sharing: Option<Shard>,
    pub holdout: Option<f64>,
    /// The fingerprints of the training files.
    pub data: Vec<Fingerprint>,
    /// The fingerprints of the evaluation's own files. Older checkpoints have none.
    #[serde(default)]
    pub eval_data: Option<Vec<Fingerprint>>,
    /// Each rank's dump files now, and when the run began.
    pub dump: Vec<Vec<PartState>>,
    pub first_dump: Vec<Vec<PartState>>,
    /// The name and the length of each file of bad rows.
    pub rejects: Vec<(String, u64)>,
    /// The batches of all epochs, with a short last step counted in full.
    #[serde(default)]
    pub batches: u64,
    /// The rows that negative sampling has left out, in the epochs that have ended.
    #[serde(default)]
    pub sampled_out: u64,
    /// The value of `seconds` when the epoch began.
    #[serde(default)]
    pub epoch_start: f64,
    /// The value of `seconds` when the current window of the history began.
    #[serde(default)]
    pub window_start: Option<f64>,
    /// The staleness and the size of the updates in the current window.
    #[serde(default, rename = "pace")]
    pub update_stats: UpdateStats,
    /// Statistics besides those of `so_far`. Both are saved in `metrics.safetensors`.
    #[serde(skip)]
    pub stats_pieces: Vec<StatsPiece>,
    /// They are saved in `inputs.json`.
    #[serde(skip)]
    pub inputs: InputProfiles,
    /// The number of lines in `metrics.jsonl`.
    #[serde(default)]
    pub records: usize,
    /// The value of `batches` at the last evaluation.
    #[serde(default)]
    pub evaluated_at: u64,
    /// With `eval.patience`: the best evaluation, and how many have come since.
    #[serde(default)]
    pub best: Option<(Record, u32)>,
    /// With `eval.plateau_factor`: how often the learning rates have been lowered.
    #[serde(default)]
    pub plateaus: u32,
    /// This rank's signs of whether the model learns: from training, and from the evaluation of
    /// the model that is saved.
    #[serde(default)]
    pub health: [Health; 2],
}

impl Progress {
    /// The step size, if a run with this many reading ranks must keep it: the size cannot be
    /// adjusted within an epoch, and it can grow only if the ranks share it evenly.
    pub fn locked_step_size(&self, ranks: usize) -> Option<usize> {
        let size = self.batches_per_step;
        (self.steps_grow && !self.epoch_ended && !size.is_multiple_of(ranks)).then_some(size)
    }

    pub fn start_next_epoch(&mut self) {
        self.epoch += 1;
        (self.epoch_ended, self.steps, self.so_far) = (false, 0, EpochProgress::default());
    }

    /// Whether a run could have written it. Sums and differences of its counts rely on that.
    pub fn is_possible(&self) -> bool {
        let Self { tally, so_far, shuffles, .. } = self;
        let files = self.dump.iter().chain(&self.first_dump).flatten();
        let mut counts = [self.epoch, self.batches_per_step, self.records]
            .map(|count| count as u64)
            .into_iter()
            .chain([self.steps, self.batches, so_far.rows_used, shuffles.passes])
            .chain([tally.read, tally.used])
            .chain(tally.skipped_by_reason.values().copied())
            .chain(files.map(|file| file.lines));
        let total = counts.try_fold(0, u64::checked_add);
        total.is_some_and(|total| total < 1 << 62)
            && self.sampled_out <= tally.used
            && (!self.steps_grow || (1..1 << 32).contains(&self.batches_per_step))
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.epoch_ended {
            return write!(f, "the end of epoch {}", self.epoch + 1);
        }
        write!(f, "epoch {}, after {} rows", self.epoch + 1, self.so_far.rows_used)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_that_no_run_reaches_are_impossible() {
        assert!(Progress::default().is_possible());
        assert!(!Progress { sampled_out: 1, ..Progress::default() }.is_possible());
        assert!(!Progress { steps: u64::MAX, epoch: 1, ..Progress::default() }.is_possible());
    }
}
