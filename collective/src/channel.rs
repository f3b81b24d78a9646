//! Messages that are matched by their numbers and not by their order, so that any of a rank's
//! threads can send and await them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use oxteam_base::Result;

use crate::collectives::{reduces_whole, slice_of};
use crate::{Bytes, ElementType, Group, Reduce, failure};

/// What a rank has sent to other ranks.
#[derive(Default)]
pub struct Traffic {
    /// Their payload.
    pub bytes: AtomicU64,
    /// Their number.
    pub messages: AtomicU64,
}

/// One kind of traffic in a group. A message's `place` is two numbers of the caller's own.
#[derive(Clone)]
pub struct Channel {
    group: Group,
    kind: u64,
    what: Arc<str>,
    /// Shared by its clones.
    pub traffic: Arc<Traffic>,
}

impl Group {
    /// All members must make their channels in the same order. `what` completes "waiting in".
    #[doc(hidden)]
    pub fn channel(&self, what: &str) -> Channel {
        // A second kind carries the results of sums.
        self.numbered_channel(self.shared.channels.fetch_add(2, Ordering::Relaxed), what)
    }

    /// A channel that members name alike, without having to make it together.
    #[doc(hidden)]
    pub fn named_channel(&self, name: u32, what: &str) -> Channel {
        self.numbered_channel(1 << 63 | u64::from(name) << 1, what)
    }

    fn numbered_channel(&self, kind: u64, what: &str) -> Channel {
        Channel { group: self.clone(), kind, what: what.into(), traffic: Arc::default() }
    }
}

impl Channel {
    /// The same channel, whose waits are those of [`Group::calm`].
    #[must_use]
    pub fn calm(&self, timeout: Duration) -> Self {
        Self { group: self.group.calm(timeout), ..self.clone() }
    }

    /// Returns at once.
    pub fn post(&self, peer: usize, place: [u64; 2], body: Bytes) -> Result<()> {
        self.post_as(self.kind, peer, place, body)
    }

    /// Waits for one member's message.
    pub fn take_from(&self, peer: usize, place: [u64; 2]) -> Result<Bytes> {
        Ok(self.take_as(self.kind, Some(peer), place)?.remove(0))
    }

    /// Waits for every member's message, this one's own included.
    pub fn take(&self, place: [u64; 2]) -> Result<Vec<Bytes>> {
        self.take_as(self.kind, None, place)
    }

    /// Starts to sum the floats over the members, in the order of their ranks.
    pub fn start_sum(&self, place: [u64; 2], floats: Vec<f32>) -> Result<Sum> {
        let (bytes, size) = (Bytes::from(floats), self.group.size());
        let whole = reduces_whole(size, bytes.len());
        for peer in (1..=size).map(|step| (self.group.rank() + step) % size) {
            self.post(
                peer,
                place,
                if whole {
                    bytes.clone()
                } else {
                    bytes.slice(slice_of(peer, size, bytes.len(), 4))
                },
            )?;
        }
        Ok(Sum { channel: self.clone(), place, whole, result: None })
    }

    fn post_as(&self, kind: u64, peer: usize, [number, lane]: [u64; 2], body: Bytes) -> Result<()> {
        if peer != self.group.rank() {
            self.traffic.bytes.fetch_add(body.len() as u64, Ordering::Relaxed);
            self.traffic.messages.fetch_add(1, Ordering::Relaxed);
        }
        self.group.post(peer, self.group.key(kind, number, lane), Bytes::default(), body)
    }

    fn take_as(
        &self,
        kind: u64,
        peer: Option<usize>,
        [number, lane]: [u64; 2],
    ) -> Result<Vec<Bytes>> {
        let messages = self.group.take(peer, self.group.key(kind, number, lane), &|| {
            format!("{} {number}", self.what)
        })?;
        Ok(messages.into_iter().map(|message| message.body).collect())
    }
}

/// A sum over a group that has started.
pub struct Sum {
    channel: Channel,
    place: [u64; 2],
    whole: bool,
    result: Option<Bytes>,
}

impl Sum {
    /// Does this rank's share of the adding. Several sums overlap if each gets this before any is finished.
    pub fn advance(&mut self) -> Result<()> {
        if self.result.is_some() {
            return Ok(());
        }
        let (channel, parts) = (&self.channel, self.channel.take(self.place)?);
        if parts.iter().any(|part| part.len() != parts[0].len()) {
            return Err(failure(format!(
                "the ranks disagree on the size of {} {}",
                channel.what, self.place[0]
            )));
        }
        let sum = self.result.insert(ElementType::F32.reduce(&parts, Reduce::Sum));
        let mut peers = 0..if self.whole { 0 } else { channel.group.size() };
        peers.try_for_each(|peer| channel.post_as(channel.kind + 1, peer, self.place, sum.clone()))
    }

    /// Waits for the floats.
    pub fn finish(mut self) -> Result<Bytes> {
        self.advance()?;
        if let (true, Some(sum)) = (self.whole, self.result) {
            return Ok(sum);
        }
        let slices = self.channel.take_as(self.channel.kind + 1, None, self.place)?;
        Ok(Bytes::concat(slices.iter().map(|slice| &slice[..])))
    }
}
