//! The messages between two stages, which go through the process group whether or not they leave the rank.
//!
//! They are matched by a batch's place among all ranks' batches. Every place up to the end gets a
//! forward message, if only to say that it has no rows, and each that has rows gets an answer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oxteam_base::{Batch, Error, ErrorKind, Result};
use oxteam_collective::{Bytes, Channel};
use oxteam_engine::Scope;
use parking_lot::Mutex;

/// How a stage's ranks take batches: in turn, starting over with each period.
#[derive(Clone)]
pub(super) struct Deal {
    pub ranks: Vec<usize>,
    /// No less than the number of ranks.
    pub period: u64,
}

impl Deal {
    fn rank_at(&self, place: u64) -> usize {
        self.ranks[(place % self.period) as usize % self.ranks.len()]
    }

    /// A rank's position, and its batches in each period.
    fn share_of(&self, rank: usize) -> (u64, u64) {
        let position = self.ranks.partition_point(|other| *other < rank) as u64;
        (position, (self.period - position).div_ceil(self.ranks.len() as u64))
    }

    /// The place of a rank's batch of that number.
    fn place_of(&self, rank: usize, batch: u64) -> u64 {
        let (position, each) = self.share_of(rank);
        batch / each * self.period + batch % each * self.ranks.len() as u64 + position
    }

    /// A rank's first place from `start` on.
    fn next_place(&self, rank: usize, start: u64) -> u64 {
        (start..u64::MAX).find(|place| self.rank_at(*place) == rank).unwrap_or(start)
    }
}

#[derive(Clone)]
pub(super) struct Link {
    pub forward: Channel,
    pub backward: Channel,
    pub senders: Deal,
    pub receivers: Deal,
    pub rank: usize,
}

/// A batch's mean loss, from the stage that has it.
#[derive(Clone, Copy)]
pub(crate) struct Verdict {
    pub loss: f64,
    /// If that is not finite, the first row whose loss is not.
    pub row: usize,
}

/// The words that an answer starts with: whether it has a verdict, the loss, and the row.
const VERDICT_WORDS: usize = 4;

/// Where a later stage's batches come from.
pub(crate) struct Inlet {
    link: Link,
    /// A stage on this rank may take any time to read its rows.
    from_own_rank: Channel,
    /// This rank's batches so far, and whether the end has come.
    taken: Mutex<(u64, bool)>,
}

/// A batch as it has arrived: its number of rows, and then its values.
pub(crate) struct Arrival(u64, Bytes);

impl Arrival {
    pub fn unpack(&self, batch: &mut Batch) {
        let (Self(number, _), message) = (self, self.1.view::<u32>());
        batch.reset(*number);
        Scope::unpack_forward(batch, message[0] as usize, &message[1..]);
    }
}

impl Inlet {
    pub(super) fn new(link: &Link, first_step: u64) -> Self {
        let first = first_step * link.receivers.share_of(link.rank).1;
        let from_own_rank = link.forward.calm(Duration::MAX);
        Self { link: link.clone(), from_own_rank, taken: Mutex::new((first, false)) }
    }

    /// Waits for this rank's next batch. Workers take them in order.
    pub fn claim(&self) -> Result<Option<Arrival>> {
        let (number, has_ended) = &mut *self.taken.lock();
        if *has_ended {
            return Ok(None);
        }
        let (sender, place) = self.source_of(*number);
        let channel =
            if sender == self.link.rank { &self.from_own_rank } else { &self.link.forward };
        let message = channel.take_from(sender, [place, 0])?;
        *has_ended = message.is_empty();
        Ok((!*has_ended).then(|| Arrival(std::mem::replace(number, *number + 1), message)))
    }

    /// This rank's batches in the epoch, once the end has come.
    pub fn batches(&self) -> u64 {
        self.taken.lock().0
    }

    /// A loss that is not finite goes back without gradients.
    pub fn answer(&self, scope: &Scope, verdict: Option<Verdict>) -> Result<()> {
        let (bits, row) = verdict.map_or((0, 0), |it| (it.loss.to_bits(), it.row as u32));
        let mut message = vec![verdict.is_some().into(), bits as u32, (bits >> 32) as u32, row];
        if verdict.is_none_or(|verdict| verdict.loss.is_finite()) {
            scope.pack_backward(&mut message)?;
        }
        let (sender, place) = self.source_of(scope.batch().number);
        self.link.backward.post(sender, [place, 0], message.into())
    }

    /// After such an answer: waits for the first stage, which knows the row's file, to fail the job.
    pub fn await_failure(&self, batch: u64) -> Error {
        let (sender, place) = self.source_of(batch);
        let unsent = self.link.forward.take_from(sender, [place, 1]);
        unsent.err().unwrap_or_else(|| Error::new(ErrorKind::Numeric, "the loss is not finite"))
    }

    fn source_of(&self, batch: u64) -> (usize, u64) {
        let place = self.link.receivers.place_of(self.link.rank, batch);
        (self.link.senders.rank_at(place), place)
    }
}

/// Where a stage's batches go.
pub(crate) struct Outlet {
    link: Link,
    is_closed: AtomicBool,
}

/// What the next stage has made of a batch.
pub(crate) struct Answer(Bytes);

impl Answer {
    pub fn verdict(&self) -> Option<Verdict> {
        let words = self.0.view::<u32>();
        let loss = f64::from_bits(u64::from(words[2]) << 32 | u64::from(words[1]));
        (words[0] == 1).then_some(Verdict { loss, row: words[3] as usize })
    }

    pub fn unpack(&self, scope: &mut Scope) -> Result<()> {
        scope.unpack_backward(&self.0.view()[VERDICT_WORDS..])
    }
}

impl Outlet {
    pub(super) fn new(link: &Link) -> Self {
        Self { link: link.clone(), is_closed: AtomicBool::new(false) }
    }

    pub fn send(&self, scope: &Scope) -> Result<()> {
        let mut message = vec![scope.rows() as u32];
        scope.pack_forward(&mut message)?;
        self.post(scope.batch().number, message)
    }

    pub fn send_no_rows(&self, batch: u64) -> Result<()> {
        self.post(batch, vec![0])
    }

    pub fn await_answer(&self, batch: u64) -> Result<Answer> {
        let (receiver, place) = self.target_of(batch);
        self.link.backward.take_from(receiver, [place, 0]).map(Answer)
    }

    /// Says that the stage has had so many batches. It cannot wait until they have ended, as the
    /// next stage's ranks may need to know in order to end them.
    pub fn close_after(&self, batches: u64) -> Result<()> {
        let Link { forward, senders, receivers, rank, .. } = &self.link;
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        // Each receiver hears of the end from the rank that it expects its next batch from.
        let ends = receivers.ranks.iter().map(|to| (*to, receivers.next_place(*to, batches)));
        ends.filter(|(_, place)| senders.rank_at(*place) == *rank)
            .try_for_each(|(to, place)| forward.post(to, [place, 0], Bytes::default()))
    }

    /// For several ranks, whose steps are all whole.
    pub fn close_after_steps(&self, steps: u64) -> Result<()> {
        self.close_after(steps * self.link.senders.period)
    }

    fn post(&self, batch: u64, message: Vec<u32>) -> Result<()> {
        let (receiver, place) = self.target_of(batch);
        self.link.forward.post(receiver, [place, 0], message.into())
    }

    fn target_of(&self, batch: u64) -> (usize, u64) {
        let place = self.link.senders.place_of(self.link.rank, batch);
        (self.link.receivers.rank_at(place), place)
    }
}
