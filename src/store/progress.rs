//! How far a run has come. It is totalled over the ranks, so that another number of them can go on.

use std::fmt;

use oxteam_dataset::{Shard, Shuffles, Stamp, Tally};
use oxteam_dump::PartState;
use oxteam_engine::Health;
use oxteam_workers::{Pace, SoFar};
use serde::{Deserialize, Serialize};

use super::inputs::InputProfiles;
use super::statistics::StatsPiece;
use crate::report::Record;

#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Progress {
    /// From 0.
    pub epoch: usize,
    /// Its training is over, and its evaluation is next.
    pub epoch_ended: bool,
    /// Of that epoch.
    pub steps: u64,
    /// One, unless the worker combines batches.
    pub batches_per_step: usize,
    /// That size is the default one, which grows.
    #[serde(default)]
    pub steps_grow: bool,
    pub so_far: SoFar,
    /// Before that epoch or, once it has ended, the next.
    pub shuffles: Shuffles,
    /// Of the epochs that have ended.
    pub tally: Tally,
    pub seconds: f64,
    /// Those that read.
    pub ranks: usize,
    /// How they share the rows, unless the batches are those of one process.
    pub uneven_sharing: Option<Shard>,
    pub holdout: Option<f64>,
    pub data: Vec<Stamp>,
    /// The evaluation's own rows, if they were stamped.
    #[serde(default)]
    pub eval_data: Option<Vec<Stamp>>,
    /// Each rank's files: now, and when the run began.
    pub dump: Vec<Vec<PartState>>,
    pub first_dump: Vec<Vec<PartState>>,
    /// The name and the length of each file of bad rows.
    pub rejects: Vec<(String, u64)>,
    /// Over all epochs, with a short last step counted in full.
    #[serde(default)]
    pub batches: u64,
    /// Of the epochs that have ended.
    #[serde(default)]
    pub sampled_out: u64,
    /// The seconds when that epoch began.
    #[serde(default)]
    pub epoch_start: f64,
    /// The seconds when the open window began.
    #[serde(default)]
    pub window_start: Option<f64>,
    /// Of the open window.
    #[serde(default)]
    pub pace: Pace,
    /// On their way to or from a checkpoint, which stores them beside those of `so_far`.
    #[serde(skip)]
    pub stats_pieces: Vec<StatsPiece>,
    /// A checkpoint has them in a file of their own.
    #[serde(skip)]
    pub inputs: InputProfiles,
    /// The lines of `metrics.jsonl`.
    #[serde(default)]
    pub records: usize,
    /// The batches at the last evaluation.
    #[serde(default)]
    pub evaluated_at: u64,
    /// With `eval.patience`: the best evaluation, and how many have come since.
    #[serde(default)]
    pub best: Option<(Record, u32)>,
    /// This rank's: of training, and of the evaluation of the model that is saved.
    #[serde(default)]
    pub health: [Health; 2],
}

impl Progress {
    /// The size of its steps, if they cannot grow on so many reading ranks: within an epoch the size
    /// must hold, and the ranks' shares of it would be uneven.
    pub fn locked_step_size(&self, ranks: usize) -> Option<usize> {
        let size = self.batches_per_step;
        (self.steps_grow && !self.epoch_ended && !size.is_multiple_of(ranks)).then_some(size)
    }

    pub fn start_next_epoch(&mut self) {
        self.epoch += 1;
        (self.epoch_ended, self.steps, self.so_far) = (false, 0, SoFar::default());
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
        match self.epoch_ended {
            true => write!(f, "the end of epoch {}", self.epoch + 1),
            false => write!(f, "epoch {}, after {} rows", self.epoch + 1, self.so_far.rows_used),
        }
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
