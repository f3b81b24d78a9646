//! A step, which is read, pull, compute and apply, and what one worker needs for it.

mod barrier;
mod loss;
mod profile;
mod ramp;
mod reader_pool;
mod segment;
mod semaphore;
mod size;
mod totals;

use std::time::{Duration, Instant};

use oxteam_base::{Batch, Cancel, Error, ErrorKind, Result};
use oxteam_dataset::BatchReader;
use oxteam_engine::{BatchIds, Direction, Gradients, LoadedBatch, MergedIds, OnBucket, Scope};

pub(crate) use self::barrier::Barrier;
pub(crate) use self::loss::BatchLoss;
pub use self::profile::Profile;
pub(crate) use self::profile::{Phase, StageTimes};
pub use self::ramp::Ramp;
pub(crate) use self::reader_pool::ReaderPool;
pub(crate) use self::segment::{Position, Segment};
pub(crate) use self::semaphore::Semaphore;
pub use self::size::StepSize;
pub use self::totals::UpdateStats;
pub(crate) use self::totals::WorkerTotals;

/// A worker that [may spin](StageRun::may_spin) does so for this long before it sleeps.
pub(crate) const SPIN_TIME: Duration = Duration::from_millis(2);

/// One stage's run of one segment on this rank, which all of its workers share.
pub(crate) struct StageRun<'a> {
    pub epoch: usize,
    /// The stage's number, from 0.
    pub index: usize,
    /// What messages call the stage.
    pub name: String,
    pub workers: usize,
    pub training: bool,
    /// The value of `trainer.staleness`.
    pub staleness: Option<u64>,
    pub segment: Segment<'a>,
    /// The readers, if they are threads of their own.
    pub readers: Option<ReaderPool>,
    /// Where the workers meet after each batch, under `trainer.thread_barrier`.
    pub barrier: Option<Barrier>,
    /// A stage of a pipeline has more workers than threads, and this limits how many compute.
    pub threads: Option<Semaphore>,
    pub cancel: &'a Cancel,
}

impl StageRun<'_> {
    /// Whether each worker has a core. In a pipeline, other stages need those that this one leaves idle.
    pub fn may_spin(&self) -> bool {
        self.threads.is_none()
            && self.workers <= std::thread::available_parallelism().map_or(0, usize::from)
    }

    fn read(&self, reader: &mut BatchReader<'_>, batch: &mut Batch) -> Result<bool> {
        match &self.readers {
            Some(readers) => readers.take(batch),
            None => reader.read_unless(batch, &|next| self.segment.ends_before(next)),
        }
    }
}

/// The last phase that the current batch has been through.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BatchState {
    Read,
    Pulled,
    Computed,
    Applied,
    Finished,
}

/// One worker's state during its steps: the current batch, how far it has come, and the totals.
pub(crate) struct WorkerStep<'a> {
    pub stage: &'a StageRun<'a>,
    pub worker: usize,
    /// Only the first stage reads the dataset.
    pub reader: Option<BatchReader<'a>>,
    pub scope: &'a mut Scope,
    pub totals: &'a mut WorkerTotals,
    pub state: BatchState,
    /// The batch's loss, if a later stage computes it.
    pub remote_loss: Option<BatchLoss>,
    /// The number of updates that had been made when the batch was pulled.
    pub pulled_at: u64,
    pub outgoing: Outgoing,
}

/// What a batch that exchanges rows with other ranks by itself asks of them, and then sends them.
#[derive(Default)]
pub(crate) struct Outgoing {
    pub ids: BatchIds,
    /// By owner.
    pub requests: Vec<MergedIds>,
    pub gradients: Gradients,
}

impl<'a> WorkerStep<'a> {
    /// In a pipeline, this waits for one of the stage's threads.
    pub fn new(
        stage: &'a StageRun<'a>,
        worker: usize,
        reader: Option<BatchReader<'a>>,
        scope: &'a mut Scope,
        totals: &'a mut WorkerTotals,
    ) -> Self {
        scope.set_epoch(stage.epoch);
        totals.reached_end = false;
        let step = Self {
            stage,
            worker,
            reader,
            scope,
            totals,
            state: BatchState::Finished,
            remote_loss: None,
            pulled_at: 0,
            outgoing: Outgoing::default(),
        };
        step.acquire_thread();
        step
    }

    pub fn batch_number(&self) -> u64 {
        self.scope.batch().number
    }

    /// Fails unless the batch is in a state that allows `call`.
    pub fn expect(&self, allowed: &[BatchState], call: &str) -> Result<()> {
        if allowed.contains(&self.state) {
            return Ok(());
        }
        let due = match self.state {
            BatchState::Read => "pull",
            BatchState::Pulled => "compute",
            BatchState::Computed => "apply or finish_batch",
            BatchState::Applied => "finish_batch",
            BatchState::Finished => "read",
        };
        let problem = format!("worker {} must call {due} before {call}", self.worker);
        Err(Error::new(ErrorKind::Other, problem))
    }

    /// Parses the segment's next batch into the scope, if there is one.
    pub fn read(&mut self) -> Result<bool> {
        self.timed(Phase::Read, |Self { stage, scope, reader, .. }| {
            let Some(reader) = reader else { return Ok(false) };
            scope.load(|batch| stage.read(reader, batch))
        })
    }

    /// As `read`, but the scope keeps its batch.
    pub fn read_ahead(&mut self, loaded: &mut LoadedBatch) -> Result<bool> {
        self.timed(Phase::Read, |Self { stage, scope, reader, .. }| {
            let Some(reader) = reader else { return Ok(false) };
            scope.load_ahead(loaded, |batch| stage.read(reader, batch))
        })
    }

    pub fn compute(
        &mut self,
        direction: Direction,
        on_bucket: Option<&mut OnBucket<'_>>,
    ) -> Result<()> {
        let times = self.totals.times.as_mut().map(|times| &mut times.ops[..]);
        self.scope
            .compute(direction, times, on_bucket)
            .map_err(|error| error.context(self.locate(0)))
    }

    /// Waits until the device has finished the batch, and checks its loss.
    pub fn synchronize(&mut self) -> Result<()> {
        self.timed(Phase::Apply, |step| step.scope.synchronize())?;
        self.checked_loss().map(drop)
    }

    /// Notes how stale the batch's gradients are, just before they take part in an update.
    pub fn count_update(&mut self, group_size: usize) {
        let staleness = self.scope.updates().saturating_sub(self.pulled_at);
        let batch = UpdateStats { batches: 1, staleness, group_size: group_size as u64 };
        self.totals.updates.merge(batch);
    }

    /// Does `work`, and adds its time to `phase` if the run is profiled.
    pub fn timed<T>(&mut self, phase: Phase, work: impl FnOnce(&mut Self) -> T) -> T {
        let started = self.totals.times.is_some().then(Instant::now);
        let result = work(self);
        if let (Some(times), Some(started)) = (&mut self.totals.times, started) {
            times.phases[phase as usize] += started.elapsed();
        }
        result
    }

    /// As `timed`, but a profiled run also waits for the work that was queued on the device.
    pub fn timed_on_device(
        &mut self,
        phase: Phase,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.timed(phase, |step| {
            work(step)?;
            if step.totals.times.is_some() { step.scope.wait() } else { Ok(()) }
        })
    }

    /// Blocks in `wait`. A pipeline counts no time, as another worker has the thread meanwhile.
    pub fn wait<T>(&mut self, phase: Phase, wait: impl FnOnce() -> T) -> T {
        let Some(threads) = &self.stage.threads else { return self.timed(phase, |_| wait()) };
        threads.release();
        let outcome = wait();
        self.acquire_thread();
        outcome
    }

    fn acquire_thread(&self) {
        let Some(threads) = &self.stage.threads else { return };
        let has_batch = self.state != BatchState::Finished;
        threads.acquire(if has_batch { self.batch_number() } else { u64::MAX }, self.worker);
    }

    /// Says where a row of the batch came from, for an error.
    fn locate(&self, row: usize) -> String {
        let batch = self.scope.batch();
        let place = match &self.reader {
            Some(reader) => format!("at {}", reader.locate(batch.origins[row])),
            None => format!("in {}", self.stage.name),
        };
        format!("epoch {}, batch {}, {place}", self.stage.epoch + 1, batch.number)
    }
}
