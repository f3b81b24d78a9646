//! What a worker counts during an epoch.

use oxteam_engine::{Health, Stats};
use serde::{Deserialize, Serialize};

use super::StageTimes;

/// What one worker has done in an epoch.
// Neighbours in a list are written on every batch, so they must share no cache line.
#[repr(align(128))]
#[derive(Default)]
pub(crate) struct WorkerTotals {
    /// The statistics of the window that is open.
    pub stats: Stats,
    /// Those of the closed windows, which only a worker that logs its metrics keeps.
    pub earlier: Option<Stats>,
    pub updates: UpdateStats,
    pub health: Health,
    /// The batches that `health` has seen.
    pub health_batches: u64,
    /// The rows since `health` last sampled the layers.
    pub unsampled_rows: u64,
    pub rows_used: u64,
    /// Only a profiled run has these.
    pub times: Option<StageTimes>,
    /// The finished batches that had rows, including those before a resume.
    pub finished: u64,
    /// Whether the worker has read to the end of the segment.
    pub reached_end: bool,
}

/// Totals over the batches that have changed the weights.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct UpdateStats {
    pub(super) batches: u64,
    pub(super) staleness: u64,
    pub(super) group_size: u64,
}

impl UpdateStats {
    /// The mean number of other batches that made their updates between a batch's pull and its own.
    pub fn staleness(&self) -> Option<f64> {
        self.mean(self.staleness)
    }

    /// The mean number of batches that were to share one update of the dense weights.
    pub fn group_size(&self) -> Option<f64> {
        self.mean(self.group_size)
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.batches = self.batches.saturating_add(other.batches);
        self.staleness = self.staleness.saturating_add(other.staleness);
        self.group_size = self.group_size.saturating_add(other.group_size);
    }

    fn mean(&self, total: u64) -> Option<f64> {
        (self.batches > 0).then(|| total as f64 / self.batches as f64)
    }
}
