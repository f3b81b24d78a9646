//! `catch_up`: the decay that a table's row has missed in the updates that did not use it.
//!
//! With no gradient, an update only multiplies each weight by a factor. A row notes its last update,
//! and the factor's power is applied whenever the row is read, and for good when it is next updated.

use std::sync::atomic::{AtomicU64, Ordering};

use super::{Optimizer, UpdateInfo};
use crate::desc::OptimizerType;

/// An update's number is kept as two floats, each of which holds so many bits exactly.
const EXACT_BITS: u32 = 24;

/// How far training has come.
pub(crate) struct Clock {
    /// The updates so far. One that replaces several batches' own updates counts for each.
    pub steps: AtomicU64,
    /// The bits of a double that multiplies every learning rate.
    pub rate_factor: AtomicU64,
}

impl Default for Clock {
    fn default() -> Self {
        Self { steps: AtomicU64::new(0), rate_factor: AtomicU64::new(1f64.to_bits()) }
    }
}

impl Clock {
    /// Counts an update from the mean gradient of `rows` rows, which replaces `batches` updates.
    pub fn next_update(&self, batches: usize, rows: usize) -> UpdateInfo {
        let step = self.steps.fetch_add(batches as u64, Ordering::Relaxed) + batches as u64;
        UpdateInfo { step, rows, batches, ..self.latest() }
    }

    /// An update like the last.
    pub fn latest(&self) -> UpdateInfo {
        let step = self.steps.load(Ordering::Relaxed);
        let rate_factor = f64::from_bits(self.rate_factor.load(Ordering::Relaxed));
        UpdateInfo { step, rows: 0, batches: 1, smoothed_over: 1, rate_factor }
    }
}

/// The decay of one table's rows up to some update.
#[derive(Clone, Copy)]
pub(crate) struct Decay {
    until: u64,
    dim: usize,
    /// An update multiplies a weight by `keep - pull / divisor`, where the rule gives the divisor.
    keep: f32,
    pull: f32,
    epsilon: f32,
    /// Where a row has its sums of squares, the step between those of two weights, and their scale.
    squares: Option<(usize, usize, f32)>,
    /// Where it has the number of the first update that it has missed, or 0 if it is untouched.
    stamp: usize,
    /// Whether an untouched row has existed from the start.
    is_fixed: bool,
}

impl Optimizer {
    /// The decay up to and including the update `info`, if rows catch up.
    pub fn decay(&self, info: UpdateInfo, dim: usize, is_fixed: bool) -> Option<Decay> {
        if !self.catches_up {
            return None;
        }
        let (rate, keep) = self.rate_and_keep(info);
        let (stamp, squares) = match self.kind {
            OptimizerType::Adagrad => (2 * dim, Some((dim, 1, 1.0))),
            OptimizerType::RowwiseAdagrad => (dim + 1, Some((dim, 0, 1.0))),
            OptimizerType::Adam => {
                let unbias =
                    self.adam_constants(UpdateInfo { step: info.step.max(1), ..info })[1][2];
                (3 * dim, Some((2 * dim, 1, unbias)))
            }
            OptimizerType::Momentum => (2 * dim, None),
            _ => (dim, None),
        };
        // A steady gradient builds up this much velocity.
        let gain =
            if self.kind == OptimizerType::Momentum { 1.0 / (1.0 - self.momentum) } else { 1.0 };
        let (pull, epsilon) = (rate * gain * self.l2_penalty, self.epsilon);
        Some(Decay { until: info.step, dim, keep, pull, epsilon, squares, stamp, is_fixed })
    }
}

impl Decay {
    fn first_missed(&self, row: &[f32]) -> u64 {
        ((row[self.stamp] as u64) << EXACT_BITS) + row[self.stamp + 1] as u64
    }

    /// What weight number `index` of a row is multiplied by in so many updates.
    #[inline]
    fn factor(&self, row: &[f32], index: usize, updates: i32) -> f32 {
        let divisor = self.squares.map_or(1.0, |(first, step, scale)| {
            (scale * row[first + step * index]).sqrt() + self.epsilon
        });
        // In 32 bits, a small decay would be lost against 1.
        (f64::from(self.keep) - f64::from(self.pull / divisor)).max(0.0).powi(updates) as f32
    }

    fn missed(&self, row: &[f32], until: u64) -> i32 {
        match self.first_missed(row) {
            0 if !self.is_fixed => 0,
            first => (until + 1).saturating_sub(first.max(1)).try_into().unwrap_or(i32::MAX),
        }
    }

    /// Brings a copy of a row's `weights` up to date.
    pub fn read(&self, row: &[f32], weights: &mut [f32]) {
        if let missed @ 1.. = self.missed(row, self.until) {
            weights
                .iter_mut()
                .enumerate()
                .for_each(|(index, w)| *w *= self.factor(row, index, missed));
        }
    }

    /// Brings a row to where it would be just before the update, and counts that as made.
    pub fn prepare_update(&self, row: &mut [f32]) {
        if let missed @ 1.. = self.missed(row, self.until.saturating_sub(1)) {
            (0..self.dim).for_each(|index| row[index] *= self.factor(row, index, missed));
        }
        self.mark(row);
    }

    /// Notes that a row is up to date. Under Hogwild, a later update may have reached it already.
    pub fn mark(&self, row: &mut [f32]) {
        let step = (self.until + 1).max(self.first_missed(row));
        row[self.stamp] = (step >> EXACT_BITS) as f32;
        row[self.stamp + 1] = (step % (1 << EXACT_BITS)) as f32;
    }
}
