//! The messages between two neighbouring stages.
//!
//! They go through the process group whether or not they leave the rank, and are matched by a
//! batch's global number, which counts the batches of all ranks. Every batch up to the end gets a
//! forward message, if only to say that it has no rows, and each that has rows gets a backward one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oxteam_base::{Error, ErrorKind, Result};
use oxteam_collective::{Bytes, Channel};
use oxteam_dataset::BatchShard;
use oxteam_engine::Scope;
use parking_lot::Mutex;

use crate::step::{BatchLoss, Phase, WorkerStep};

/// A backward message starts with whether there is a loss, its bits in two words, and its row.
const LOSS_WORDS: usize = 4;

/// A stage's ranks, and this rank's share of the stage's batches.
#[derive(Clone)]
pub(crate) struct StageRanks {
    pub ranks: Vec<usize>,
    pub shard: BatchShard,
}

impl StageRanks {
    fn owner(&self, global: u64) -> usize {
        self.ranks[self.shard.owner(global) as usize]
    }

    /// The global number of this rank's batch, and the rank that has that batch in `other`.
    fn route(&self, batch: u64, other: &Self) -> (u64, usize) {
        let global = self.shard.nth(batch).expect("each rank of a stage has a batch in each step");
        (global, other.owner(global))
    }
}

pub(crate) struct Link {
    pub rank: usize,
    pub forward: Channel,
    pub backward: Channel,
    pub senders: StageRanks,
    pub receivers: StageRanks,
    /// The batches that this rank has received in the epoch, and whether the end has come.
    pub received: Mutex<(u64, bool)>,
    /// Whether this rank has sent the end.
    pub is_closed: AtomicBool,
}

/// The earlier stage's end.
impl Link {
    /// A forward message holds the number of rows and then the values. An empty one marks the end.
    pub fn post_forward(&self, batch: u64, message: Vec<u32>) -> Result<()> {
        let (global, receiver) = self.senders.route(batch, &self.receivers);
        self.forward.post(receiver, [global, 0], message.into())
    }

    /// Sends on the forward pass's values, and waits for the loss and the gradients. Returns false
    /// if the loss is not finite, in which case no gradients come.
    pub fn run_later_stages(&self, step: &mut WorkerStep<'_>) -> Result<bool> {
        let batch = step.batch_number();
        step.timed(Phase::Transfer, |step| {
            let mut message = vec![step.scope.rows() as u32];
            step.scope.pack_forward(&mut message)?;
            self.post_forward(batch, message)
        })?;
        let (global, receiver) = self.senders.route(batch, &self.receivers);
        let answer = || self.backward.take_from(receiver, [global, 0]);
        let message = step.wait(Phase::WaitForWorkers, answer)?;
        let (words, gradients) = message.view::<u32>().split_at(LOSS_WORDS);
        let mean = f64::from_bits(u64::from(words[2]) << 32 | u64::from(words[1]));
        step.remote_loss = (words[0] == 1).then_some(BatchLoss { mean, row: words[3] as usize });
        if mean.is_finite() {
            step.timed(Phase::Transfer, |step| step.scope.unpack_backward(gradients))?;
        }
        Ok(mean.is_finite())
    }

    /// Says, once, that the stage has had this many batches over all ranks. It cannot wait until
    /// they have finished, as the next stage's ranks may need to know the end to finish them.
    pub fn close_after(&self, batches: u64) -> Result<()> {
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        // Each receiver hears of the end from the rank that it expects its next batch from.
        for receiver in &self.receivers.ranks {
            let next = (batches..u64::MAX).find(|next| self.receivers.owner(*next) == *receiver);
            if let Some(next) = next.filter(|next| self.senders.owner(*next) == self.rank) {
                self.forward.post(*receiver, [next, 0], Bytes::default())?;
            }
        }
        Ok(())
    }
}

/// The later stage's end.
impl Link {
    /// Loads this rank's next batch, unless the end has come.
    pub fn receive(&self, step: &mut WorkerStep<'_>) -> Result<bool> {
        let next = step.wait(Phase::WaitForWorkers, || self.take_forward())?;
        let Some((number, message)) = next else { return Ok(false) };
        let words = message.view::<u32>();
        step.timed(Phase::Transfer, |step| {
            step.scope.load(|batch| {
                batch.reset(number);
                Scope::unpack_forward(batch, words[0] as usize, &words[1..]);
                Ok(true)
            })
        })
    }

    /// The lock makes the workers take the batches in order.
    fn take_forward(&self) -> Result<Option<(u64, Bytes)>> {
        let (number, has_ended) = &mut *self.received.lock();
        if *has_ended {
            return Ok(None);
        }
        let (global, sender) = self.receivers.route(*number, &self.senders);
        // A stage on this rank may take any time to read its rows.
        let untimed = (sender == self.rank).then(|| self.forward.without_spinning(Duration::MAX));
        let message = untimed.as_ref().unwrap_or(&self.forward).take_from(sender, [global, 0])?;
        *has_ended = message.is_empty();
        Ok((!*has_ended).then(|| (std::mem::replace(number, *number + 1), message)))
    }

    /// Sends back the batch's loss and gradients. A loss that is not finite goes alone, and fails.
    pub fn send_backward(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        let loss = step.timed(Phase::Metrics, WorkerStep::loss)?;
        let BatchLoss { mean, row } = loss.unwrap_or_default();
        let (global, sender) = self.receivers.route(step.batch_number(), &self.senders);
        step.timed(Phase::Transfer, |step| {
            let bits = mean.to_bits();
            let mut message =
                vec![loss.is_some().into(), bits as u32, (bits >> 32) as u32, row as u32];
            if mean.is_finite() {
                step.scope.pack_backward(&mut message)?;
            }
            self.backward.post(sender, [global, 0], message.into())
        })?;
        if mean.is_finite() {
            return Ok(());
        }
        // Wait for the error of the first stage, which knows the row's file. No such message comes.
        step.wait(Phase::WaitForWorkers, || self.forward.take_from(sender, [global, 1]))?;
        Err(Error::new(ErrorKind::Numeric, "the loss is not finite"))
    }
}
