//! A segment: the steps of an epoch between two pauses. In a pause no batch is in flight, so a
//! checkpoint can be taken. For a worker that updates after each batch, a step is one batch.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use oxteam_collective::Group;

use super::StepSize;

/// Where a batch stands: in which step, and which it is among its rank's batches of that step.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub step: u64,
    pub index: usize,
}

/// Where a stage's workers start, and where they stop.
pub(crate) struct Segment<'a> {
    pub first_step: u64,
    pub size: StepSize,
    /// This rank's batches in each step, or one if it has none.
    pub own_batches: u64,
    pub wants_pause: &'a (dyn Fn() -> bool + Sync),
    /// The first step that is not taken. It only ever decreases.
    end: AtomicU64,
    ends_epoch: AtomicBool,
    /// On several ranks, how many steps a rank may have read beyond the one that is running.
    lead: Option<u64>,
}

impl<'a> Segment<'a> {
    /// A segment of one step at least, which ends after `steps`, or soon after any rank
    /// `wants_pause`. No rank of the group has more than `most_workers`.
    pub fn new(
        group: &Group,
        size: StepSize,
        first_step: u64,
        steps: u64,
        most_workers: usize,
        wants_pause: &'a (dyn Fn() -> bool + Sync),
    ) -> Self {
        let lead = most_workers.div_ceil((size.batches / group.size()).max(1));
        Self {
            first_step,
            size,
            own_batches: size.own_batches(group),
            wants_pause,
            end: AtomicU64::new(first_step.saturating_add(steps.max(1))),
            ends_epoch: AtomicBool::new(false),
            lead: (group.size() > 1).then_some(lead as u64),
        }
    }

    /// The position of this rank's batch of that number.
    pub fn position(&self, batch: u64) -> Position {
        Position { step: batch / self.own_batches, index: (batch % self.own_batches) as usize }
    }

    /// The steps of the epoch so far, once the workers have returned.
    pub fn end(&self) -> u64 {
        self.end.load(Ordering::Relaxed)
    }

    /// Whether the segment ends before this rank's batch of that number. The dataset asks under its
    /// lock, before it hands out each batch, so a single rank can pause right there.
    pub fn ends_before(&self, batch: u64) -> bool {
        let Position { step, index } = self.position(batch);
        if self.lead.is_none() && index == 0 && step > self.first_step && (self.wants_pause)() {
            self.end.fetch_min(step, Ordering::Relaxed);
        }
        step >= self.end()
    }

    /// Every rank calls this during the same step, so all end at the same one. A worker that reads
    /// beyond the lead has waited for that step to end, and so sees the new end.
    pub fn pause_after(&self, step: u64) {
        self.end.fetch_min(step + 1 + self.lead.unwrap_or(0), Ordering::Relaxed);
    }

    pub fn end_epoch_at(&self, step: u64) {
        self.end.fetch_min(step, Ordering::Relaxed);
        self.ends_epoch.store(true, Ordering::Relaxed);
    }

    pub fn ends_epoch(&self) -> bool {
        self.ends_epoch.load(Ordering::Relaxed)
    }
}
