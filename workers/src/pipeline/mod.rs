//! How batches travel through the stages of a program that is split.
//!
//! A worker takes one batch through its stage: the forward pass, a wait for the later stages, and
//! the backward pass. So a stage has a worker for each batch in flight.

mod link;

use std::sync::Arc;

use oxteam_base::{Cancel, Result};
use oxteam_engine::{Direction, OnBucket, Partition};

use self::link::Link;
pub(crate) use self::link::StageRanks;
use crate::ranks::Communicator;
use crate::step::{Phase, WorkerStep};

/// A stage's links to its neighbours, for one segment. A program that is not split has neither.
#[derive(Clone, Default)]
pub(crate) struct StageLinks {
    upstream: Option<Arc<Link>>,
    downstream: Option<Arc<Link>>,
}

impl StageLinks {
    /// The links of each stage. All ranks of the job call this together.
    pub fn connect(
        partition: &Partition,
        stages: &[StageRanks],
        first_step: u64,
        communicator: &Communicator,
        cancel: &Cancel,
    ) -> Vec<Self> {
        let (group, count) = (communicator.group.until(cancel), stages.len());
        // When a stage stalls, all wait. The one just before it times out first, and so names it.
        let channel = |stage: usize, extra_quarters: usize| {
            let timeout = (communicator.timeout / 4).saturating_mul(4 + extra_quarters as u32);
            let what = format!("the work of {} on batch", partition.describe(stage));
            group.channel(&what).without_spinning(timeout)
        };
        let mut all = vec![Self::default(); count];
        for stage in 0..count - 1 {
            let link = Arc::new(Link {
                rank: group.rank(),
                forward: channel(stage, count + stage),
                backward: channel(stage + 1, count - 2 - stage),
                senders: stages[stage].clone(),
                receivers: stages[stage + 1].clone(),
                received: (first_step * stages[stage + 1].shard.per_period(), false).into(),
                is_closed: false.into(),
            });
            all[stage].downstream = Some(Arc::clone(&link));
            all[stage + 1].upstream = Some(link);
        }
        all
    }

    /// Loads the next batch, from the dataset or from the stage before.
    pub fn read(&self, step: &mut WorkerStep<'_>) -> Result<bool> {
        let loaded = match &self.upstream {
            Some(upstream) => upstream.receive(step)?,
            None => step.read()?,
        };
        // Several ranks must first agree on the end, and then call `end_after_steps`.
        if let Some(downstream) = &self.downstream
            && !loaded
            && downstream.senders.ranks.len() == 1
        {
            downstream.close_after(self.batches(step))?;
        }
        Ok(loaded)
    }

    /// Runs the batch through this stage and any later ones, and answers any stage before.
    pub fn compute(
        &self,
        step: &mut WorkerStep<'_>,
        on_bucket: Option<&mut OnBucket<'_>>,
    ) -> Result<()> {
        if step.scope.rows() == 0 {
            return self.send_no_rows(step.batch_number());
        }
        let mut direction = Direction::Both;
        if let Some(downstream) = &self.downstream {
            step.compute(Direction::Forward, None)?;
            if !downstream.run_later_stages(step)? {
                return match &self.upstream {
                    Some(upstream) => upstream.send_backward(step),
                    None => step.checked_loss().map(drop),
                };
            }
            direction = Direction::Backward;
        }
        step.compute(direction, on_bucket)?;
        step.timed_on_device(Phase::Metrics, |step| step.scope.measure(&mut step.totals.stats))?;
        self.upstream.as_ref().map_or(Ok(()), |upstream| upstream.send_backward(step))
    }

    /// This rank's batches in the epoch so far.
    pub fn batches(&self, step: &WorkerStep<'_>) -> u64 {
        match &self.upstream {
            Some(upstream) => upstream.received.lock().0,
            None => step.reader.as_ref().map_or(0, |reader| reader.batches()),
        }
    }

    /// Tells the next stage that a batch is empty or missing.
    pub fn send_no_rows(&self, batch: u64) -> Result<()> {
        self.downstream.as_ref().map_or(Ok(()), |link| link.post_forward(batch, vec![0]))
    }

    /// Tells the next stage that the segment ends after these steps, unless `read` has told it.
    pub fn end_after_steps(&self, steps: u64) -> Result<()> {
        let Some(downstream) = &self.downstream else { return Ok(()) };
        downstream.close_after(steps * downstream.senders.shard.period)
    }
}
