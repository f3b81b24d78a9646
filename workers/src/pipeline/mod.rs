//! How batches travel through the stages of a program that is split.
//!
//! A worker takes one batch through its stage: the forward pass, a wait for the next stage, and the
//! backward pass. So a stage has a worker for each batch in flight. Every batch up to the end gets
//! a forward message, if only to say that it has no rows, and each that has rows gets a backward one.

mod link;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oxteam_base::{Error, ErrorKind, Result};
use oxteam_collective::{Bytes, Channel};
use oxteam_engine::{Half, OnBucket, Scope};
use parking_lot::Mutex;

pub(crate) use self::link::{Link, RoundRobin};
use crate::step::{BatchLoss, Phase, Step};

/// A stage's links to its neighbours, for one segment. A program that is not split has neither.
pub(crate) struct StageLinks {
    upstream: Option<Upstream>,
    downstream: Option<Downstream>,
}

impl StageLinks {
    pub fn new(links: &[Link], stage: usize, first_step: u64) -> Self {
        let upstream = |link: &Link| Upstream {
            link: link.clone(),
            from_own_rank: link.forward.calm(Duration::MAX),
            taken: Mutex::new((first_step * link.receivers.share_of(link.rank).1, false)),
        };
        let downstream = |link: &Link| Downstream { link: link.clone(), is_closed: false.into() };
        Self {
            upstream: links[..stage].last().map(upstream),
            downstream: links.get(stage).map(downstream),
        }
    }

    /// Loads the next batch, from the dataset or from the stage before.
    pub fn read(&self, step: &mut Step<'_>) -> Result<bool> {
        let loaded = match &self.upstream {
            Some(upstream) => upstream.receive(step)?,
            None => step.read()?,
        };
        // Several ranks must first agree on the end, and then call `end_of_steps`.
        if let Some(downstream) = &self.downstream
            && !loaded
            && downstream.link.senders.ranks.len() == 1
        {
            downstream.close_after(self.batches(step))?;
        }
        Ok(loaded)
    }

    /// Runs the batch through this stage and the later ones, and answers the stage before.
    pub fn compute(&self, step: &mut Step<'_>, on_bucket: Option<&mut OnBucket<'_>>) -> Result<()> {
        if step.scope.rows() == 0 {
            return self.send_no_rows(step.batch_number());
        }
        if let Some(downstream) = &self.downstream {
            step.compute(Half::Forward, None)?;
            let gradients = downstream.run_later_stages(step)?;
            if step.remote_loss.is_some_and(|loss| !loss.mean.is_finite()) {
                return match &self.upstream {
                    Some(upstream) => upstream.send_backward(step),
                    None => step.checked_loss().map(drop),
                };
            }
            let gradients = &gradients.view()[LOSS_WORDS..];
            step.timed(Phase::Transfer, |step| step.scope.unpack_backward(gradients))?;
            step.compute(Half::Backward, on_bucket)?;
        } else {
            step.compute(Half::Both, on_bucket)?;
        }
        step.measure()?;
        self.upstream.as_ref().map_or(Ok(()), |upstream| upstream.send_backward(step))
    }

    /// This rank's batches in the epoch so far.
    pub fn batches(&self, step: &Step<'_>) -> u64 {
        match &self.upstream {
            Some(upstream) => upstream.taken.lock().0,
            None => step.reader.as_ref().map_or(0, |reader| reader.batches()),
        }
    }

    /// Tells the next stage that a batch is empty or missing.
    pub fn send_no_rows(&self, batch: u64) -> Result<()> {
        self.downstream.as_ref().map_or(Ok(()), |downstream| downstream.post(batch, vec![0]))
    }

    /// Tells the next stage that the segment ends after these whole steps, unless `read` has told it.
    pub fn end_of_steps(&self, steps: u64) -> Result<()> {
        let Some(downstream) = &self.downstream else { return Ok(()) };
        downstream.close_after(steps * downstream.link.senders.period)
    }
}

/// A backward message starts with these words: whether there is a loss, its two halves, and its row.
const LOSS_WORDS: usize = 4;

fn encode_loss(loss: Option<BatchLoss>) -> Vec<u32> {
    let (bits, row) = loss.map_or((0, 0), |loss| (loss.mean.to_bits(), loss.row as u32));
    vec![loss.is_some().into(), bits as u32, (bits >> 32) as u32, row]
}

fn decode_loss(words: &[u32]) -> Option<BatchLoss> {
    let mean = f64::from_bits(u64::from(words[2]) << 32 | u64::from(words[1]));
    (words[0] == 1).then_some(BatchLoss { mean, row: words[3] as usize })
}

/// The link to the stage before.
struct Upstream {
    link: Link,
    /// It has no timeout, as a stage on this rank may take any time to read its rows.
    from_own_rank: Channel,
    /// This rank's batches so far, and whether the end has come.
    taken: Mutex<(u64, bool)>,
}

impl Upstream {
    /// A forward message holds the number of rows and then the values. An empty one marks the end.
    fn receive(&self, step: &mut Step<'_>) -> Result<bool> {
        let next = step.wait(Phase::WaitForWorkers, || self.take_next())?;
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

    /// Waits for this rank's next batch. The lock makes the workers take them in order.
    fn take_next(&self) -> Result<Option<(u64, Bytes)>> {
        let (number, has_ended) = &mut *self.taken.lock();
        if *has_ended {
            return Ok(None);
        }
        let (sender, global) = self.link.source_of(*number);
        let channel =
            if sender == self.link.rank { &self.from_own_rank } else { &self.link.forward };
        let message = channel.take_from(sender, [global, 0])?;
        *has_ended = message.is_empty();
        Ok((!*has_ended).then(|| (std::mem::replace(number, *number + 1), message)))
    }

    /// Sends back the batch's loss and gradients. A loss that is not finite goes alone, and is an error.
    fn send_backward(&self, step: &mut Step<'_>) -> Result<()> {
        let loss = step.timed(Phase::Metrics, Step::loss)?;
        let is_finite = loss.is_none_or(|loss| loss.mean.is_finite());
        let (sender, global) = self.link.source_of(step.batch_number());
        step.timed(Phase::Transfer, |step| {
            let mut message = encode_loss(loss);
            if is_finite {
                step.scope.pack_backward(&mut message)?;
            }
            self.link.backward.post(sender, [global, 0], message.into())
        })?;
        if is_finite {
            return Ok(());
        }
        // Only the first stage knows the row's file, so wait for its error. No such message ever comes.
        step.wait(Phase::WaitForWorkers, || self.link.forward.take_from(sender, [global, 1]))?;
        Err(Error::new(ErrorKind::Numeric, "the loss is not finite"))
    }
}

/// The link to the next stage.
struct Downstream {
    link: Link,
    is_closed: AtomicBool,
}

impl Downstream {
    /// Sends the forward pass's values on, and returns the backward message after noting its loss.
    fn run_later_stages(&self, step: &mut Step<'_>) -> Result<Bytes> {
        let batch = step.batch_number();
        step.timed(Phase::Transfer, |step| {
            let mut message = vec![step.scope.rows() as u32];
            step.scope.pack_forward(&mut message)?;
            self.post(batch, message)
        })?;
        let (receiver, global) = self.link.target_of(batch);
        let answer = || self.link.backward.take_from(receiver, [global, 0]);
        let message = step.wait(Phase::WaitForWorkers, answer)?;
        step.remote_loss = decode_loss(message.view());
        Ok(message)
    }

    /// Says, once, that the stage has had this many batches over all ranks. It cannot wait until
    /// they have finished, as the next stage's ranks may need to know the end in order to finish them.
    fn close_after(&self, batches: u64) -> Result<()> {
        let Link { forward, senders, receivers, rank, .. } = &self.link;
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        // Each receiver hears of the end from the rank that it expects its next batch from.
        for receiver in &receivers.ranks {
            let global = receivers.next_of(*receiver, batches);
            if senders.owner(global) == *rank {
                forward.post(*receiver, [global, 0], Bytes::default())?;
            }
        }
        Ok(())
    }

    fn post(&self, batch: u64, message: Vec<u32>) -> Result<()> {
        let (receiver, global) = self.link.target_of(batch);
        self.link.forward.post(receiver, [global, 0], message.into())
    }
}
