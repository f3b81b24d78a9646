//! The links to other ranks that a program's `send` and `recv` layers use.
//!
//! Their messages are matched by batch number, so each side may have any number of workers. The
//! receiver answers each, which tells the sender of a wrong shape and keeps it from running ahead.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use oxteam_base::{Cancel, Error, ErrorKind, Result};
use oxteam_collective::{Bytes, Channel, Cluster, Group};
use oxteam_engine::{PeerLink, Peers};
use parking_lot::Mutex;

/// A `send` that does not wait may have this many batches under way.
const UNANSWERED: usize = 4;

/// Gives the stop signal of the run in progress.
pub type CurrentCancel = Arc<dyn Fn() -> Cancel + Send + Sync>;

/// The links of one program.
pub struct PeerLinks {
    links: Mutex<Vec<Arc<Link>>>,
    cancel: CurrentCancel,
}

struct Link {
    ring_id: usize,
    peer: usize,
    sending: bool,
    /// Its number among the program's links in that direction with that peer.
    ordinal: u32,
    group: OnceLock<Group>,
    cancel: CurrentCancel,
    unanswered: Mutex<VecDeque<u64>>,
}

impl Peers for PeerLinks {
    fn link(&self, ring_id: usize, peer: usize, sending: bool) -> Arc<dyn PeerLink> {
        let mut links = self.links.lock();
        let ordinal = links
            .iter()
            .filter(|link| (link.ring_id, link.peer, link.sending) == (ring_id, peer, sending))
            .count() as u32;
        let (group, unanswered) = Default::default();
        let cancel = Arc::clone(&self.cancel);
        let link = Link { ring_id, peer, sending, ordinal, group, cancel, unanswered };
        links.push_mut(Arc::new(link)).clone()
    }
}

impl PeerLinks {
    /// An empty list, to which building a program adds a link for each such layer.
    pub fn new(cancel: CurrentCancel) -> Self {
        Self { links: Mutex::default(), cancel }
    }

    /// Whether the program has no `send` or `recv` layer.
    pub fn is_empty(&self) -> bool {
        self.links.lock().is_empty()
    }

    /// Finds each link's group and peer.
    pub fn connect(&self, cluster: &Cluster) -> Result<()> {
        for link in self.links.lock().iter() {
            let group = cluster.group(link.ring_id)?;
            if link.peer >= group.size() || link.peer == group.rank() {
                let (size, rank, peer) = (group.size(), group.rank(), link.peer);
                return Err(Error::config(format!(
                    "a `peer` must be another of the {size} rank(s) than {rank}, not {peer}; was the job started with mpirun?"
                )));
            }
            let _ = link.group.set(group);
        }
        Ok(())
    }

    /// Waits until all that was sent has been received.
    pub fn drain(&self) -> Result<()> {
        self.links.lock().iter().try_for_each(|link| link.keep_unanswered(0))
    }
}

// The tags of a batch's messages.
const SHAPE: u64 = 0;
const FLOATS: u64 = 1;
const ANSWER: u64 = 2;

impl Link {
    fn channel(&self) -> Result<(Channel, &Group)> {
        let group =
            self.group.get().ok_or_else(|| Error::config("the trainer has no other ranks"))?;
        let what =
            if self.sending { "a `send` layer, at batch" } else { "a `recv` layer, at batch" };
        Ok((group.until(&(self.cancel)()).named_channel(self.ordinal, what), group))
    }

    /// The answer is empty, unless it reports a wrong shape.
    fn await_answer(&self, batch: u64) -> Result<()> {
        let problem = self.channel()?.0.take_from(self.peer, [batch, ANSWER])?;
        if problem.is_empty() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Collective, String::from_utf8_lossy(&problem)))
    }

    /// Waits for the oldest answers, until at most `most` are outstanding.
    fn keep_unanswered(&self, most: usize) -> Result<()> {
        let next = || {
            let mut batches = self.unanswered.lock();
            if batches.len() > most { batches.pop_front() } else { None }
        };
        std::iter::from_fn(next).try_for_each(|batch| self.await_answer(batch))
    }
}

impl PeerLink for Link {
    fn send(&self, batch: u64, shape: &[usize], floats: &[f32], wait: bool) -> Result<()> {
        let (channel, _) = self.channel()?;
        channel.post(self.peer, [batch, SHAPE], format!("{shape:?}").into_bytes().into())?;
        channel.post(self.peer, [batch, FLOATS], floats.to_vec().into())?;
        if wait {
            return self.await_answer(batch);
        }
        self.unanswered.lock().push_back(batch);
        self.keep_unanswered(UNANSWERED)
    }

    fn receive(&self, batch: u64, shape: &[usize], floats: &mut [f32]) -> Result<()> {
        let (channel, group) = self.channel()?;
        let sent = channel.take_from(self.peer, [batch, SHAPE])?;
        let values = channel.take_from(self.peer, [batch, FLOATS])?;
        let (sent, expected) = (String::from_utf8_lossy(&sent), format!("{shape:?}"));
        if sent == expected {
            floats.copy_from_slice(values.view());
            return channel.post(self.peer, [batch, ANSWER], Bytes::default());
        }
        let (sender, receiver) = (group.ranks()[self.peer], group.ranks()[group.rank()]);
        let problem = format!(
            "the ranks disagree at batch {batch}: rank {sender} sends {sent}, but rank {receiver} expects {expected}"
        );
        channel.post(self.peer, [batch, ANSWER], problem.clone().into_bytes().into())?;
        Err(Error::new(ErrorKind::Collective, problem))
    }
}
