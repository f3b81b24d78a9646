//! The parameter store, from which workers pull weights and to which they push gradients. It alone
//! knows whether the parameters are in this process, on its other GPUs, or sharded over ranks.
//!
//! An asynchronous worker pulls and then applies its gradients at once. A synchronous worker pushes
//! them into a [`Contribution`], and a step's contributions make one update.

mod gradients;
mod rows;

use std::sync::Arc;

use oxteam_base::{Cancel, Error, ErrorKind, Result};
use oxteam_collective::{Bytes, Channel, Group};
use oxteam_engine::{GpuRoutes, Gradients, Update};
use parking_lot::Mutex;

use self::gradients::Bucket;
use crate::ranks::Communicator;
use crate::step::{Phase, StepSize, WorkerStep};

/// A position of a step that a synchronous worker has taken on.
pub(crate) struct Assignment {
    /// The number of this rank's batch in that position.
    pub batch: u64,
    /// This rank has run out of data, so it lacks that batch and only serves the other ranks.
    pub is_idle: bool,
    /// Each rank's request for rows, once they have arrived.
    pub requests: Vec<Bytes>,
}

/// What a synchronous worker does next.
pub(crate) enum Next {
    Work(Assignment),
    /// The segment ends after this many of the rank's positions, counted from the epoch's start.
    End(u64),
}

/// What one position of a step brings to an update.
#[derive(Default)]
pub(crate) struct Contribution {
    /// The gradients of each batch that was served: one batch, or one for each rank.
    parts: Vec<Gradients>,
    /// With sharded tables, whether each of those batches exists, and so will send its gradients.
    awaited: Vec<bool>,
}

/// The kinds of traffic between the ranks that share the parameters.
pub(crate) struct Channels {
    pub requests: Channel,
    pub rows: Channel,
    pub gradients: Channel,
    pub dense: Channel,
}

impl Channels {
    /// All ranks call this together.
    pub fn new(group: &Group) -> Self {
        Self {
            requests: group.channel("the request for rows of step"),
            rows: group.channel("the table rows of step"),
            gradients: group.channel("the table gradients of step"),
            dense: group.channel("the sum of the layers' gradients of step"),
        }
    }

    /// Moves the counts of what was sent into the worker's profile.
    pub fn count_traffic(&self, step: &mut WorkerStep<'_>) {
        if let Some(times) = &mut step.totals.times {
            times.take_traffic([&self.requests, &self.rows, &self.gradients, &self.dense]);
        }
    }
}

/// The state of a store whose tables are sharded over several ranks, where each batch exchanges rows
/// by itself. Ranks that can merge their batches' ids use rounds instead.
struct Sharded {
    rank: usize,
    ranks: usize,
    /// The positions of a step, on the rank that has the most.
    positions: usize,
    batch_size: usize,
    channels: Channels,
    /// The number of the first missing batch that no worker has taken on.
    next_idle: Mutex<u64>,
    buckets: Mutex<Vec<Bucket>>,
}

pub(crate) struct ParameterStore<'a> {
    communicator: Arc<Communicator>,
    cancel: &'a Cancel,
    sharded: Option<Sharded>,
    /// The buffers of earlier updates, for reuse.
    spare: Mutex<Vec<Gradients>>,
}

impl<'a> ParameterStore<'a> {
    /// A store whose parameters are all in this process.
    pub fn local(communicator: Arc<Communicator>, cancel: &'a Cancel) -> Self {
        Self { communicator, cancel, sharded: None, spare: Mutex::default() }
    }

    /// Connects it to the other ranks' shards of the tables. All ranks call this together.
    pub fn shard(&mut self, size: StepSize, batch_size: usize) {
        let group = self.communicator.group.until(self.cancel);
        self.sharded = Some(Sharded {
            rank: group.rank(),
            ranks: group.size(),
            positions: size.batches.div_ceil(group.size()),
            batch_size,
            channels: Channels::new(&group),
            next_idle: Mutex::default(),
            buckets: Mutex::default(),
        });
    }

    /// Asks for the rows of the batch that was just read, so that the ids travel while it waits.
    pub fn request(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        self.sharded.as_ref().map_or(Ok(()), |sharded| sharded.request(step))
    }

    /// Copies the batch's table rows and the dense weights into the worker's scope.
    pub fn pull(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        if let Some(sharded) = &self.sharded {
            sharded.receive(step)?;
        }
        step.timed_on_device(Phase::Pull, |step| step.scope.pull())?;
        step.pulled_at = step.scope.updates();
        Ok(())
    }

    /// Updates the tables from the batch's gradients at once, and the dense weights once they have
    /// those of `group_size` batches. Sharded tables cannot be updated in this way.
    pub fn apply(&self, step: &mut WorkerStep<'_>, group_size: usize) -> Result<()> {
        if step.scope.rows() == 0 {
            return Ok(());
        }
        step.count_update(group_size);
        step.timed(Phase::Apply, |step| step.scope.apply(group_size))
    }

    /// Updates the dense weights from a group of batches that is not full.
    pub fn flush(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        step.timed(Phase::Apply, |step| step.scope.root().flush())
    }

    /// What is left for a worker to do once this rank has handed out the last of its `batches`.
    pub fn after_last_batch(&self, step: &mut WorkerStep<'_>, batches: u64) -> Result<Next> {
        self.sharded.as_ref().map_or(Ok(Next::End(batches)), |it| it.next_idle(step, batches))
    }

    /// Sends the other ranks the rows that their batches in the assignment's position need for
    /// `update`, and prepares `contribution` for the gradients. All earlier updates must have been
    /// made. Returns whether this rank's own batch belongs to that update.
    pub fn serve(
        &self,
        step: &mut WorkerStep<'_>,
        assignment: &mut Assignment,
        update: u64,
        contribution: &mut Contribution,
    ) -> Result<bool> {
        let Some(sharded) = &self.sharded else {
            contribution.parts.resize_with(1, || self.spare());
            return Ok(true);
        };
        sharded.serve(step, assignment, update, contribution, &|| self.spare())
    }

    /// A function that sends off each bucket of dense gradients as soon as the backward pass has
    /// completed it, if they are summed over the ranks on the host.
    pub fn bucket_pusher(
        &self,
        step: &WorkerStep<'_>,
    ) -> Option<impl FnMut(usize, Vec<f32>) -> Result<()> + use<'_, 'a>> {
        let sharded = self.sharded.as_ref()?;
        if !step.stage.training || step.scope.sums_on_gpus() {
            return None;
        }
        let (tag, rows) = (sharded.tag_of_batch(step), step.scope.rows());
        Some(move |bucket, floats| sharded.push_bucket(tag, bucket, rows, floats))
    }

    /// Hands over the computed batch's gradients, unless its loss is not finite.
    pub fn push(&self, step: &mut WorkerStep<'_>, contribution: &mut Contribution) -> Result<()> {
        if let Some(sharded) = &self.sharded {
            return sharded.push(step, &mut contribution.parts[sharded.rank]);
        }
        let part = &mut contribution.parts[0];
        step.timed(Phase::Apply, |step| step.scope.export_gradients(part, true))?;
        step.synchronize()
    }

    /// Waits for the other ranks' gradients, and returns the update of that number with its jobs
    /// still to do. The contributions must be in the order of their positions.
    pub fn start_update(
        &self,
        step: &mut WorkerStep<'_>,
        update: u64,
        mut contributions: Vec<Contribution>,
    ) -> Result<Update> {
        let mut parts = Vec::new();
        if let Some(sharded) = &self.sharded {
            parts.push(sharded.collect(step, update, &mut contributions, self.spare())?);
        }
        let batches = contributions.iter().map(|it| it.parts.len()).sum();
        parts.extend(contributions.into_iter().flat_map(|it| it.parts));
        Ok(step.scope.start_update(parts, batches, step.stage.segment.size.how))
    }

    /// Does the update's jobs until none is left. Returns true to the worker that ends the last.
    pub fn work_on(&self, step: &mut WorkerStep<'_>, update: &Update) -> Result<bool> {
        step.timed(Phase::Apply, |step| step.scope.run_update_jobs(update, self))
    }

    /// Keeps a finished update's buffers for later contributions.
    pub fn recycle(&self, update: Update) {
        self.spare.lock().extend(update.parts);
    }

    /// Moves the counts of what was sent to other ranks into the worker's profile.
    pub fn count_traffic(&self, step: &mut WorkerStep<'_>) {
        self.sharded.iter().for_each(|it| it.channels.count_traffic(step));
    }

    fn spare(&self) -> Gradients {
        self.spare.lock().pop().unwrap_or_default()
    }
}

/// Dense gradients that are in GPU memory travel by NCCL.
impl GpuRoutes for ParameterStore<'_> {
    fn gather(&self, moves: &[(usize, u64, u64)], floats: usize) -> Result<()> {
        let unconnected = || Error::new(ErrorKind::Device, "the GPUs are not connected by NCCL");
        self.communicator.own_gpus.get().ok_or_else(unconnected)?.gather(moves, floats, self.cancel)
    }

    fn sum_over_ranks(&self, address: u64, floats: usize) -> Result<()> {
        let Some(group) = self.communicator.first_gpus.get() else { return Ok(()) };
        group.until(self.cancel).sum_on_gpu(address, floats)
    }
}
