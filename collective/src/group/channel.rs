//! Messages that are matched by a tag and not by their order, so that any of a rank's
//! threads can send and await them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use oxteam_base::Result;

use super::Group;
use super::collectives::{joined, reduces_whole, slice_of};
use crate::array::{ElementType, Reduce};
use crate::bytes::Bytes;
use crate::error::collective_error;

/// What a rank has sent to other ranks.
#[derive(Default)]
pub struct Traffic {
    /// The size of the messages' bodies.
    pub bytes: AtomicU64,
    /// The number of messages.
    pub messages: AtomicU64,
}

/// One kind of traffic in a group. A message's `tag` is two numbers that the caller chooses, such
/// as a step and a batch within it.
#[derive(Clone)]
pub struct Channel {
    group: Group,
    kind: u64,
    what: Arc<str>,
    /// What this channel and its clones have sent.
    pub traffic: Arc<Traffic>,
}

impl Group {
    /// All members must make their channels in the same order. A timeout's error names the call as
    /// `what`, followed by the first number of the tag.
    #[doc(hidden)]
    pub fn channel(&self, what: &str) -> Channel {
        // A channel has two kinds of traffic: the second carries the results of sums.
        self.numbered_channel(self.shared.next_channel.fetch_add(2, Ordering::Relaxed), what)
    }

    /// A channel that is matched by `name`, so that members can make theirs in any order.
    #[doc(hidden)]
    pub fn named_channel(&self, name: u32, what: &str) -> Channel {
        self.numbered_channel(1 << 63 | u64::from(name) << 1, what)
    }

    fn numbered_channel(&self, kind: u64, what: &str) -> Channel {
        Channel { group: self.clone(), kind, what: what.into(), traffic: Arc::default() }
    }
}

impl Channel {
    /// The same channel, whose waits are those of [`Group::without_spinning`].
    #[must_use]
    pub fn without_spinning(&self, timeout: Duration) -> Self {
        Self { group: self.group.without_spinning(timeout), ..self.clone() }
    }

    /// The same channel, with a count of its own of what it sends.
    #[must_use]
    pub fn counted_apart(&self) -> Self {
        Self { traffic: Arc::default(), ..self.clone() }
    }

    /// Starts to send a message, and returns at once.
    pub fn post(&self, peer: usize, tag: [u64; 2], body: Bytes) -> Result<()> {
        self.post_as(self.kind, peer, tag, body)
    }

    /// Waits for one member's message.
    pub fn take_from(&self, peer: usize, tag: [u64; 2]) -> Result<Bytes> {
        Ok(self.take_as(self.kind, Some(peer), tag)?.remove(0))
    }

    /// Waits for every member's message, this one's own included.
    pub fn take(&self, tag: [u64; 2]) -> Result<Vec<Bytes>> {
        self.take_as(self.kind, None, tag)
    }

    /// Waits for a message from any of `peers`. Its sender goes to their end, so that each has its turn.
    pub fn take_any(&self, peers: &mut VecDeque<usize>, tag: [u64; 2]) -> Result<(usize, Bytes)> {
        let (group, waiting_in) = (&self.group, || format!("{} {}", self.what, tag[0]));
        let senders = Vec::from_iter(peers.iter().map(|peer| group.ranks()[*peer]));
        let (key, wait) = (group.key(self.kind, tag[0], tag[1]), group.wait_options(&waiting_in));
        let (place, message) = group.shared.endpoint.take_any(&senders, key, &wait)?;
        let peer = peers[place];
        peers.rotate_left(place + 1);
        Ok((peer, message.body))
    }

    /// Starts to sum the floats over the members, in the order of their ranks.
    pub fn start_sum(&self, tag: [u64; 2], floats: Vec<f32>) -> Result<Sum> {
        let (bytes, size) = (Bytes::from(floats), self.group.size());
        let whole = reduces_whole(size, bytes.len());
        for peer in self.group.send_order() {
            let part = if whole { 0..bytes.len() } else { slice_of(peer, size, bytes.len(), 4) };
            self.post(peer, tag, bytes.slice(part))?;
        }
        Ok(Sum { channel: self.clone(), tag, whole, result: None })
    }

    fn post_as(&self, kind: u64, peer: usize, tag: [u64; 2], body: Bytes) -> Result<()> {
        if peer != self.group.rank() {
            self.traffic.bytes.fetch_add(body.len() as u64, Ordering::Relaxed);
            self.traffic.messages.fetch_add(1, Ordering::Relaxed);
        }
        self.group.post(peer, self.group.key(kind, tag[0], tag[1]), Bytes::default(), body)
    }

    fn take_as(&self, kind: u64, peer: Option<usize>, tag: [u64; 2]) -> Result<Vec<Bytes>> {
        let waiting_in = || format!("{} {}", self.what, tag[0]);
        let messages = self.group.take(peer, self.group.key(kind, tag[0], tag[1]), &waiting_in)?;
        Ok(messages.into_iter().map(|message| message.body).collect())
    }
}

/// A sum over a group's members that is under way.
pub struct Sum {
    channel: Channel,
    tag: [u64; 2],
    /// Whether each rank adds up all of the floats, and not just a slice.
    whole: bool,
    result: Option<Bytes>,
}

impl Sum {
    /// Does this rank's share of the adding. To overlap several sums, advance them all before
    /// finishing any.
    pub fn advance(&mut self) -> Result<()> {
        if self.result.is_some() {
            return Ok(());
        }
        let (channel, parts) = (&self.channel, self.channel.take(self.tag)?);
        if parts.iter().any(|part| part.len() != parts[0].len()) {
            let what = format!("{} {}", channel.what, self.tag[0]);
            return Err(collective_error(format!("the ranks disagree on the size of {what}")));
        }
        let sum = self.result.insert(ElementType::F32.reduce(&parts, Reduce::Sum));
        if self.whole {
            return Ok(());
        }
        (0..channel.group.size())
            .try_for_each(|peer| channel.post_as(channel.kind + 1, peer, self.tag, sum.clone()))
    }

    /// Waits for the floats.
    pub fn finish(mut self) -> Result<Bytes> {
        self.advance()?;
        if let (true, Some(sum)) = (self.whole, self.result) {
            return Ok(sum);
        }
        Ok(joined(&self.channel.take_as(self.channel.kind + 1, None, self.tag)?))
    }
}
