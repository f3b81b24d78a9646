//! The public face of a worker: its trait, and the phases of its step.

use oxteam_base::Result;
use oxteam_dump::Chunk;
use oxteam_engine::{OnBucket, Scope};

use crate::hooks::Hooks;
use crate::pipeline::StageLinks;
use crate::step::{BatchState, Phase, StageRun, WorkerStep};
use crate::store::ParameterStore;

/// One thread's training loop. It decides when the phases of a step run; the context runs them.
pub trait DeviceWorker: Send {
    /// Works through one epoch, or its part up to the next checkpoint. It must call
    /// [`finish_batch`](WorkerContext::finish_batch) for every batch that it reads, and at least
    /// one worker must read to the end. Anything else fails the run.
    fn run(&mut self, context: &mut WorkerContext<'_>) -> Result<()>;
}

/// The loop that each worker of a stage runs, with whatever state they share.
pub(crate) type WorkerLoop = Box<dyn Fn(&mut WorkerContext<'_>) -> Result<()> + Sync>;

/// All that the workers of one stage share during a segment.
pub(crate) struct Shared<'a> {
    pub stage: StageRun<'a>,
    pub hooks: Hooks<'a>,
    pub store: ParameterStore<'a>,
    pub links: StageLinks,
}

/// A worker's reader, scope and statistics, and the phases of its step.
///
/// Each batch goes through [`read`](Self::read), [`pull`](Self::pull),
/// [`compute`](Self::compute), [`apply`](Self::apply) if it is to change the weights, and
/// [`finish_batch`](Self::finish_batch). Any other order is an error.
///
/// On a GPU the phases only queue work. A batch's update is then made by the next `pull`, and its
/// dump lines and callback come with the next `finish_batch`, or at the end of the epoch.
pub struct WorkerContext<'a> {
    pub(crate) shared: &'a Shared<'a>,
    pub(crate) step: WorkerStep<'a>,
    /// The buffer for a batch's dump lines.
    pub(crate) lines: Chunk,
    /// Hooks run one batch late, while the device works on the next.
    delays_hooks: bool,
    /// The hooks have yet to see the last finished batch.
    hooks_pending: bool,
}

oxteam_base::opaque_debug!(WorkerContext<'a>);

impl WorkerContext<'_> {
    /// This worker's number, from 0.
    pub fn index(&self) -> usize {
        self.step.worker
    }

    /// The epoch, from 0.
    pub fn epoch(&self) -> usize {
        self.step.stage.epoch
    }

    /// Whether the run computes gradients. If not, `apply` does nothing.
    pub fn is_training(&self) -> bool {
        self.step.stage.training
    }

    /// The current batch's position in the epoch, from 0.
    pub fn batch_number(&self) -> u64 {
        self.step.batch_number()
    }

    /// This worker's scope.
    pub fn scope(&self) -> &Scope {
        self.step.scope
    }

    /// The current batch's mean loss, once it is computed. On a GPU, this waits for the device.
    pub fn loss(&mut self) -> Result<Option<f64>> {
        match self.step.state {
            BatchState::Computed | BatchState::Applied => self.step.checked_loss(),
            _ => Ok(None),
        }
    }

    /// Adds to a named accumulator. The workers' totals are merged exactly, and reported with
    /// the epoch's metrics.
    pub fn accumulate(&mut self, name: &str, value: f64) {
        self.step.totals.stats.accumulate(name, value);
    }

    /// Parses the next batch into the scope, or returns false at the end of the epoch or before a
    /// checkpoint. A batch whose rows were all skipped is empty, and the other phases pass over it.
    pub fn read(&mut self) -> Result<bool> {
        let (Shared { store, links, .. }, step) = (self.shared, &mut self.step);
        step.expect(&[BatchState::Finished], "read")?;
        let loaded = links.read(step)?;
        step.totals.rows_used += step.scope.sampled_out() as u64;
        if loaded {
            step.state = BatchState::Read;
            store.request(step)?;
        } else {
            step.totals.reached_end = true;
        }
        Ok(loaded)
    }

    /// Copies the dense weights and the batch's table rows from the root scope.
    pub fn pull(&mut self) -> Result<()> {
        self.step.expect(&[BatchState::Read], "pull")?;
        self.shared.store.pull(&mut self.step)?;
        self.step.state = BatchState::Pulled;
        Ok(())
    }

    /// Runs the forward and backward ops, and counts the batch in the statistics.
    /// A loss that is not finite is an error, and never reaches the weights.
    pub fn compute(&mut self) -> Result<()> {
        let (Shared { store, links, .. }, step) = (self.shared, &mut self.step);
        step.expect(&[BatchState::Pulled], "compute")?;
        let mut push_bucket = store.bucket_pusher(step);
        links.compute(step, push_bucket.as_mut().map(|push| push as &mut OnBucket<'_>))?;
        // A GPU checks the loss itself before it updates, and the error is raised later.
        if !step.scope.is_asynchronous() {
            step.checked_loss()?;
        }
        step.state = BatchState::Computed;
        Ok(())
    }

    /// Updates the root scope from this batch's gradients.
    pub fn apply(&mut self) -> Result<()> {
        self.apply_in_group(1)
    }

    /// Dumps the batch, logs fetches, calls the callback, and meets the others if
    /// `trainer.thread_barrier` is set.
    pub fn finish_batch(&mut self) -> Result<()> {
        let (Shared { stage, hooks, .. }, step) = (self.shared, &mut self.step);
        step.expect(&[BatchState::Computed, BatchState::Applied], "finish_batch")?;
        if !self.delays_hooks {
            hooks.run(step, &mut self.lines)?;
            let Some(barrier) = &stage.barrier else { return Ok(()) };
            return step.wait(Phase::WaitForWorkers, || barrier.meet());
        }
        step.state = BatchState::Finished;
        if std::mem::replace(&mut self.hooks_pending, true) {
            step.scope.switch_batch();
            let outcome = hooks.run(step, &mut self.lines);
            step.scope.switch_batch();
            outcome?;
        }
        Ok(())
    }
}

impl<'a> WorkerContext<'a> {
    pub(crate) fn new(shared: &'a Shared<'a>, step: WorkerStep<'a>) -> Self {
        let Shared { stage, hooks, .. } = shared;
        // Each of these needs a batch's update to have ended before the next batch starts.
        let is_serial = stage.barrier.is_some()
            || stage.threads.is_some()
            || stage.staleness.is_some()
            || step.totals.times.is_some()
            || hooks.read_shared_state(&step);
        let delays_hooks = step.scope.is_asynchronous() && !is_serial;
        Self { shared, step, lines: Chunk::default(), delays_hooks, hooks_pending: false }
    }

    /// As `apply`, but the dense weights get one update for every `group_size` batches.
    pub(crate) fn apply_in_group(&mut self, group_size: usize) -> Result<()> {
        self.step.expect(&[BatchState::Computed], "apply")?;
        self.shared.store.apply(&mut self.step, group_size)?;
        self.step.state = BatchState::Applied;
        Ok(())
    }

    /// Blocks in `wait`, which the profile counts as waiting for other workers.
    pub(crate) fn wait<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.step.wait(Phase::WaitForWorkers, wait)
    }

    /// Ends the segment for a worker that has returned.
    pub(crate) fn close(mut self) -> Result<()> {
        let (Shared { stage, hooks, store, .. }, step) = (self.shared, &mut self.step);
        step.expect(&[BatchState::Finished], "its return")?;
        stage.barrier.iter().for_each(|barrier| barrier.leave());
        stage.threads.iter().for_each(|threads| threads.release());
        if self.hooks_pending {
            hooks.run(step, &mut self.lines)?;
        }
        hooks.sample_at_end(step)?;
        store.count_traffic(step);
        step.scope.collect(&mut step.totals.stats)
    }
}
