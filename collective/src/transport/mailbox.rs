//! The messages that have reached a rank and have not been taken yet.

use std::collections::{HashMap, VecDeque};
use std::sync::OnceLock;

use oxteam_base::{Error, ErrorKind};
use parking_lot::{Condvar, Mutex};

use crate::bytes::Bytes;

/// What a message is matched by, like a communicator and a tag in MPI: the group's id, the kind of
/// traffic, the number of the call or step, and an index among that one's messages.
pub(crate) type Key = [u64; 4];

/// The key of the message that says why a rank has failed.
pub(super) const FAILURE: Key = [u64::MAX; 4];
/// The keys of the question whether a rank is alive, and of its answer.
pub(super) const PING: Key = [u64::MAX, 0, 0, 0];
pub(super) const PONG: Key = [u64::MAX, 1, 0, 0];
/// The key of a rank's last message, before it finalizes MPI.
pub(super) const EXITING: Key = [u64::MAX, 2, 0, 0];

#[derive(Clone, Default)]
pub(crate) struct Message {
    /// What the sender was called with.
    pub header: Bytes,
    pub body: Bytes,
}

/// The messages of each sender and key, in the order of sending.
pub(super) type Arrived = HashMap<(usize, Key), VecDeque<Message>>;

/// Takes the oldest of them, and leaves no empty queue behind.
pub(super) fn pop(arrived: &mut Arrived, from: usize, key: Key) -> Option<Message> {
    let mut queue = arrived.remove(&(from, key))?;
    let message = queue.pop_front();
    if !queue.is_empty() {
        arrived.insert((from, key), queue);
    }
    message
}

#[derive(Default)]
pub(super) struct Mailbox {
    pub arrived: Mutex<Arrived>,
    /// Chosen by a hash of the key, so that a message wakes few threads that wait for another.
    condvars: [Condvar; 32],
    /// The first failure of any rank, after which no call succeeds.
    pub failure: OnceLock<Error>,
}

impl Mailbox {
    pub fn deliver(&self, from: usize, key: Key, message: Message) {
        let mut arrived = self.arrived.lock();
        if key == FAILURE {
            let cause = String::from_utf8_lossy(&message.header);
            let kind =
                if message.body.is_empty() { ErrorKind::Collective } else { ErrorKind::Config };
            self.failure.get_or_init(|| Error::new(kind, format!("rank {from} failed: {cause}")));
            self.condvars.iter().for_each(|condvar| _ = condvar.notify_all());
        } else {
            arrived.entry((from, key)).or_default().push_back(message);
            self.condvar(key).notify_all();
        }
    }

    pub fn condvar(&self, [_, kind, number, index]: Key) -> &Condvar {
        let hash = kind.wrapping_mul(7).wrapping_add(number).wrapping_add(index.wrapping_mul(5));
        &self.condvars[hash as usize % self.condvars.len()]
    }
}
