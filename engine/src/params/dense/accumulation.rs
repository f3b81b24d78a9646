//! Gradient accumulation: a group of batches makes one update of the dense parameters.

use crate::params::{Optimizer, UpdateInfo};

/// The batches that have joined a running mean of gradients.
#[derive(Default)]
pub(crate) struct Accumulation {
    batches: usize,
    rows: usize,
    /// The group's intended size when it began, and the rows of its first and its latest batch.
    size: usize,
    first_rows: usize,
    last_rows: usize,
}

impl Accumulation {
    /// Whether the next `batches` make an update alone, if groups are to have `size` batches.
    pub fn is_bypassed(&self, batches: usize, size: usize) -> bool {
        size <= batches && self.batches == 0
    }

    /// Counts batches that come together, with so many rows in all.
    pub fn join(&mut self, batches: usize, rows: usize, size: usize) {
        if self.batches == 0 {
            (self.size, self.first_rows) = (size, rows / batches);
        }
        (self.batches, self.rows, self.last_rows) =
            (self.batches + batches, self.rows + rows, rows);
    }

    /// The weight of the latest batch in the running mean. The mean still holds earlier groups'
    /// gradients, which are to have the optimizer's `smoothing` share of it once this group is full.
    pub fn weight(&self, optimizer: &Optimizer) -> f32 {
        let share = optimizer.smoothing(self.size);
        let earlier = share / (1.0 - share) * (self.size * self.first_rows) as f32;
        self.last_rows as f32 / (earlier + self.rows as f32)
    }

    /// Ends the group and returns its update, if it has at least `size` batches.
    pub fn close(&mut self, size: usize, latest: UpdateInfo) -> Option<UpdateInfo> {
        let Self { rows, batches, size, .. } =
            (self.batches >= size).then(|| std::mem::take(self))?;
        Some(UpdateInfo { rows, batches, smoothed_over: size, ..latest })
    }
}
