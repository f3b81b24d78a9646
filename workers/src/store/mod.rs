//! The parameter store, from which workers pull weights and to which they push gradients. It alone
//! knows whether the parameters are in this process, on its other GPUs, or sharded over ranks.
//!
//! An asynchronous worker pulls and then applies its gradients at once. A synchronous worker pushes
//! them into a [`Contribution`], and a step's contributions make one update.

mod gradients;
mod rows;

use std::sync::Arc;

use oxteam_base::{Cancel, Result};
use oxteam_collective::Bytes;
use oxteam_engine::{Gradients, Update};
use parking_lot::Mutex;

use self::gradients::GradientExchange;
use self::rows::RowService;
use crate::ranks::{Communicator, Nccl};
use crate::step::{Phase, Position, StageRun, Step};

/// A position of a step that a synchronous worker has taken on.
pub(crate) struct Assignment {
    /// The number of this rank's batch in that position.
    pub batch: u64,
    /// This rank has run out of data, so it lacks that batch and only serves the other ranks.
    pub is_idle: bool,
    /// Each rank's request for rows, once they have arrived.
    requests: Vec<Bytes>,
}

impl Assignment {
    /// For a batch that the worker has just read.
    pub fn of_batch(batch: u64) -> Self {
        Self { batch, is_idle: false, requests: Vec::new() }
    }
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

pub(crate) struct ParameterStore<'a> {
    gpus: Nccl<'a>,
    /// Where tables are sharded over several ranks.
    sharded: Option<(RowService, GradientExchange)>,
    /// The buffers of earlier updates, for reuse.
    spare: Mutex<Vec<Gradients>>,
}

impl<'a> ParameterStore<'a> {
    /// A store whose parameters are all in this process.
    pub fn local(communicator: &Arc<Communicator>, cancel: &'a Cancel) -> Self {
        let gpus = Nccl { communicator: Arc::clone(communicator), cancel };
        Self { gpus, sharded: None, spare: Mutex::default() }
    }

    /// A store whose tables are sharded over the communicator's ranks, which all call this together.
    pub fn sharded(
        communicator: &Arc<Communicator>,
        stage: &StageRun<'a>,
        batch_size: usize,
    ) -> Self {
        let group = communicator.group.until(stage.cancel);
        let gradients = GradientExchange::new(&group, stage.segment.size, batch_size);
        let sharded = Some((RowService::new(&group), gradients));
        Self { sharded, ..Self::local(communicator, stage.cancel) }
    }

    /// Asks for the rows of the batch that was just read, so that the ids travel while it waits.
    pub fn request(&self, step: &mut Step<'_>) -> Result<()> {
        self.sharded.as_ref().map_or(Ok(()), |(rows, _)| rows.request(step))
    }

    /// Copies the batch's table rows and the dense weights into the worker's scope.
    pub fn pull(&self, step: &mut Step<'_>) -> Result<()> {
        if let Some((rows, _)) = &self.sharded {
            rows.receive(step)?;
        }
        step.timed_on_device(Phase::Pull, |step| step.scope.pull())?;
        step.pulled_at = step.scope.updates();
        Ok(())
    }

    /// Updates the tables from the batch's gradients at once, and the dense weights once they have
    /// those of `group_size` batches. Sharded tables cannot be updated in this way.
    pub fn apply(&self, step: &mut Step<'_>, group_size: usize) -> Result<()> {
        if step.scope.rows() == 0 {
            return Ok(());
        }
        step.count_update(group_size);
        step.timed(Phase::Apply, |step| step.scope.apply(group_size))
    }

    /// Updates the dense weights from a group of batches that is not full.
    pub fn flush(&self, step: &mut Step<'_>) -> Result<()> {
        step.timed(Phase::Apply, |step| step.scope.root().flush())
    }

    /// What is left for a worker to do once this rank has handed out the last of its `batches`.
    pub fn after_last_batch(&self, step: &mut Step<'_>, batches: u64) -> Result<Next> {
        match &self.sharded {
            Some((rows, _)) => rows.next_idle(step, batches),
            None => Ok(Next::End(batches)),
        }
    }

    /// Sends the other ranks the rows that their batches in the assignment's position need for
    /// `update`, and prepares `contribution` for the gradients. All earlier updates must have been
    /// made. Returns whether this rank's own batch belongs to that update.
    pub fn serve(
        &self,
        step: &mut Step<'_>,
        assignment: &mut Assignment,
        update: u64,
        contribution: &mut Contribution,
    ) -> Result<bool> {
        let segment = &step.stage.segment;
        let position = segment.position(assignment.batch);
        contribution.awaited.clear();
        let Some((rows, gradients)) = &self.sharded else {
            contribution.parts.resize_with(1, || self.spare());
            return Ok(true);
        };
        if assignment.requests.is_empty() {
            assignment.requests = rows.await_requests(step, position)?;
        }
        rows.serve(step, position, update, &assignment.requests, contribution, self)?;
        // Where a step's batches do not divide evenly, the lower ranks have one more position.
        let extra = Position { index: position.index + 1, ..position };
        if extra.index as u64 == segment.own_batches && extra.index < gradients.positions {
            let requests = rows.request_nothing(step, extra)?;
            rows.serve(step, extra, update, &requests, contribution, self)?;
            gradients.push_zeros(step, [update, extra.index as u64])?;
        }
        let is_due = segment.size.update_of(position.step, rows.rank) == update;
        if step.stage.training && (assignment.is_idle || !is_due) {
            gradients.push_zeros(step, [update, position.index as u64])?;
        }
        Ok(is_due)
    }

    /// A function that sends off each bucket of dense gradients as soon as the backward pass has
    /// completed it, if they are summed over the ranks on the host.
    pub fn bucket_pusher(
        &self,
        step: &Step<'_>,
    ) -> Option<impl FnMut(usize, Vec<f32>) -> Result<()> + use<'_, 'a>> {
        let (rows, gradients) = self.sharded.as_ref()?;
        if !step.stage.training || step.scope.sums_on_gpus() {
            return None;
        }
        let (tag, batch_rows) = (rows.tag_of_batch(step), step.scope.rows());
        Some(move |bucket, floats| gradients.push_bucket(tag, bucket, batch_rows, floats))
    }

    /// Hands over the computed batch's gradients, and checks its loss before they can reach a weight.
    pub fn push(&self, step: &mut Step<'_>, contribution: &mut Contribution) -> Result<()> {
        if let Some((rows, gradients)) = &self.sharded {
            let tag = rows.tag_of_batch(step);
            return gradients.push(step, tag, &mut contribution.parts[rows.rank]);
        }
        let part = &mut contribution.parts[0];
        step.timed(Phase::Apply, |step| step.scope.export_gradients(part, true))?;
        step.synchronize()
    }

    /// Waits for the other ranks' gradients, and returns the update of that number with its jobs
    /// still to do. The contributions must be in the order of their positions.
    pub fn start_update(
        &self,
        step: &mut Step<'_>,
        update: u64,
        mut contributions: Vec<Contribution>,
    ) -> Result<Update> {
        let mut parts = Vec::new();
        if let Some((_, gradients)) = &self.sharded {
            parts.push(gradients.collect(step, update, &mut contributions, self.spare())?);
        }
        let batches = contributions.iter().map(|it| it.parts.len()).sum();
        parts.extend(contributions.into_iter().flat_map(|it| it.parts));
        Ok(step.scope.start_update(parts, batches, step.stage.segment.size.how))
    }

    /// Does the update's jobs until none is left. Returns true to the worker that finishes the last.
    pub fn work_on(&self, step: &mut Step<'_>, update: &Update) -> Result<bool> {
        step.timed(Phase::Apply, |step| step.scope.help(update, &self.gpus))
    }

    /// Keeps a finished update's buffers for later contributions.
    pub fn recycle(&self, update: Update) {
        self.spare.lock().extend(update.parts);
    }

    /// Moves the counts of what was sent to other ranks into the worker's profile.
    pub fn count_traffic(&self, step: &mut Step<'_>) {
        if let (Some((rows, gradients)), Some(times)) = (&self.sharded, &mut step.totals.times) {
            times.take_traffic([&rows.requests, &rows.rows, &gradients.tables, &gradients.dense]);
        }
    }

    fn spare(&self) -> Gradients {
        self.spare.lock().pop().unwrap_or_default()
    }
}
