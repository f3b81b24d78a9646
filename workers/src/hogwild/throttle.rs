//! Which batches Hogwild workers may have in flight.
//!
//! During the ramp, batches run in rounds. Those of a round pull the same dense weights and share
//! one update of them, and rounds grow by one batch at a time. Once a round would have a batch for
//! each worker, the rounds end and no worker waits again, if the optimizer can bear that.

use std::sync::OnceLock;

use oxteam_base::{Cancel, Monitor, Result};
use oxteam_engine::Scope;
use parking_lot::Mutex;

use super::HogwildOptions;
use crate::step::{Ramp, StageRun};

/// What a batch is admitted with.
#[derive(Clone, Copy)]
pub(super) struct Permit {
    /// The batches that make one update of the dense weights.
    pub group_size: usize,
    /// Whether other batches wait for its update.
    pub is_awaited: bool,
}

pub(super) struct Throttle {
    workers: u64,
    options: HogwildOptions,
    ramp: Ramp,
    stays_in_rounds: bool,
    /// A round's batches lack each other's updates, so `trainer.staleness` limits its size.
    largest_round: u64,
    /// The segment's first batch, and the batches that the model had been trained on by then.
    first: u64,
    trained: u64,
    counts: Mutex<Counts>,
    /// Where batches wait to pull, and get their permits.
    pulls: Latches<Permit>,
    /// Where batches wait to update, in a deterministic run.
    updates: Latches<()>,
    /// The permit of every batch, once none has to wait.
    free: OnceLock<Permit>,
}

/// How many of the epoch's batches have come this far.
struct Counts {
    admitted: u64,
    pulled: u64,
    updated: u64,
    /// The batches up to the end of the segment, once that is known.
    end: u64,
    in_rounds: bool,
}

impl Throttle {
    pub fn new(stage: &StageRun<'_>, options: HogwildOptions, scope: &Scope) -> Self {
        let (first, workers) = (stage.segment.first_step, stage.workers as u64);
        // A few workers do little harm, so they need not idle for long. A few streams do not idle
        // much at all, as one of them nearly fills a GPU.
        let short_level =
            if scope.is_asynchronous() { u64::MAX } else { workers.saturating_pow(3) };
        let throttle = Self {
            workers,
            options,
            ramp: Ramp { batches_per_level: Ramp::ASYNCHRONOUS.batches_per_level.min(short_level) },
            stays_in_rounds: stage.staleness.is_some()
                || (!options.plain
                    && workers > 2
                    && !scope.plan().program().layers_damp_themselves()),
            largest_round: stage
                .staleness
                .map_or(workers, |bound| bound.saturating_add(1).min(workers)),
            first,
            trained: scope.updates(),
            counts: Mutex::new(Counts {
                admitted: first,
                pulled: first,
                updated: first,
                end: u64::MAX,
                in_rounds: false,
            }),
            pulls: Latches::new(stage.workers, stage.cancel),
            updates: Latches::new(stage.workers, stage.cancel),
            free: OnceLock::new(),
        };
        throttle.admit_more(&mut throttle.counts.lock());
        throttle
    }

    /// Waits until the batch may pull. Batches are handed out in order, so the earliest always may.
    pub fn admit(&self, batch: u64) -> Result<Permit> {
        self.free.get().map_or_else(|| self.pulls.pass(batch), |permit| Ok(*permit))
    }

    pub fn count_pull(&self) {
        self.if_deterministic(|counts| counts.pulled += 1);
    }

    /// In a deterministic run, waits for all earlier updates and for the pulls that they admit.
    pub fn await_turn(&self, batch: u64) -> Result<()> {
        if self.options.deterministic { self.updates.pass(batch) } else { Ok(()) }
    }

    /// Calls `flush` at the end of a round, because a batch without rows leaves its group short.
    pub fn count_update(&self, flush: impl FnOnce() -> Result<()>) -> Result<()> {
        let counts = &mut *self.counts.lock();
        counts.updated += 1;
        if !counts.in_rounds {
            self.admit_more(counts);
        } else if counts.updated == counts.admitted {
            flush()?;
            self.admit_more(counts);
        }
        self.pass_turn(counts);
        Ok(())
    }

    /// Notes that the segment ends after this many of the epoch's batches.
    pub fn end_at(&self, batches: u64) {
        self.if_deterministic(|counts| counts.end = batches);
    }

    fn if_deterministic(&self, change: impl FnOnce(&mut Counts)) {
        if self.options.deterministic {
            let counts = &mut *self.counts.lock();
            change(counts);
            self.pass_turn(counts);
        }
    }

    fn pass_turn(&self, counts: &Counts) {
        if self.options.deterministic && counts.pulled >= counts.admitted.min(counts.end) {
            self.updates.open(counts.updated, ());
        }
    }

    fn admit_more(&self, counts: &mut Counts) {
        let trained = self.trained.saturating_add(counts.updated - self.first);
        let in_flight = match self.options.plain {
            true => self.workers,
            false => self.ramp.width(trained).min(self.largest_round),
        };
        counts.in_rounds = in_flight < self.workers || self.stays_in_rounds;
        let group_size = match (self.options.plain, counts.in_rounds) {
            (true, _) => 1,
            (_, true) => in_flight,
            // A batch misses the other workers' batches, which then amount to one dense update.
            _ => in_flight - 1,
        };
        let is_awaited = counts.in_rounds || self.options.deterministic;
        let permit = Permit { group_size: group_size as usize, is_awaited };
        if is_awaited {
            let start = std::mem::replace(&mut counts.admitted, counts.updated + in_flight);
            (start..counts.admitted).for_each(|batch| self.pulls.open(batch, permit));
        } else {
            self.pulls.open_all(*self.free.get_or_init(|| permit));
        }
    }
}

/// A latch for each batch in flight, since opening a shared one would wake every worker.
/// A latch holds a number and a value, and lets the batches below that number pass.
struct Latches<T>(Vec<Monitor<Option<(u64, T)>>>);

impl<T: Copy + Send + 'static> Latches<T> {
    fn new(workers: usize, cancel: &Cancel) -> Self {
        Self((0..workers).map(|_| Monitor::new(None, cancel)).collect())
    }

    fn latch(&self, batch: u64) -> &Monitor<Option<(u64, T)>> {
        &self.0[(batch % self.0.len() as u64) as usize]
    }

    fn open(&self, batch: u64, value: T) {
        self.latch(batch).update(|latch| *latch = Some((batch + 1, value)));
    }

    fn open_all(&self, value: T) {
        self.0.iter().for_each(|latch| latch.update(|latch| *latch = Some((u64::MAX, value))));
    }

    fn pass(&self, batch: u64) -> Result<T> {
        let opened = |latch: &Option<(u64, T)>| latch.filter(|(below, _)| batch < *below);
        let latch = self.latch(batch).wait_until(|latch| opened(latch).is_some())?;
        Ok(opened(&latch).expect("it has waited for that").1)
    }
}
