//! One rank's end of a transport: the messages that have arrived, and the wait for them.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use oxteam_base::stream::TICK;
use oxteam_base::{Cancel, Error, ErrorKind, Result};
use parking_lot::{Condvar, Mutex};

use crate::mpi::Mpi;
use crate::{Bytes, failure};

/// A wait offers its core to other threads for this long before it sleeps. Peers in step answer
/// sooner than a sleeper wakes.
const EAGER_WAIT: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);
/// The key of the message that says why a rank has given up.
const FAILURE: Key = [u64::MAX; 4];

/// What a message belongs to: a group, a kind of traffic in it, and two numbers of that kind's own.
pub(crate) type Key = [u64; 4];

#[derive(Clone, Default)]
pub(crate) struct Message {
    /// What the sender was called with.
    pub head: Bytes,
    pub body: Bytes,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    /// By sender and key, in the order of sending.
    arrived: Mutex<HashMap<(usize, Key), VecDeque<Message>>>,
    /// By a hash of the key, so that a message wakes few who wait for another.
    changed: [Condvar; 32],
    /// The first failure of any rank, after which no call succeeds.
    pub failure: OnceLock<Error>,
}

impl Mailbox {
    pub fn deliver(&self, from: usize, key: Key, message: Message) {
        let mut arrived = self.arrived.lock();
        if key == FAILURE {
            let cause = String::from_utf8_lossy(&message.head);
            let kind =
                if message.body.is_empty() { ErrorKind::Collective } else { ErrorKind::Config };
            self.failure.get_or_init(|| Error::new(kind, format!("rank {from} failed: {cause}")));
            self.changed.iter().for_each(|changed| _ = changed.notify_all());
        } else {
            arrived.entry((from, key)).or_default().push_back(message);
            self.bell(key).notify_all();
        }
    }

    fn bell(&self, [_, kind, number, lane]: Key) -> &Condvar {
        let sum = kind.wrapping_mul(7).wrapping_add(number).wrapping_add(lane.wrapping_mul(5));
        &self.changed[sum as usize % self.changed.len()]
    }
}

pub(crate) enum Transport {
    /// Every rank's mailbox.
    Threads(Arc<[Arc<Mailbox>]>),
    Mpi(&'static Mpi),
}

/// A rank of a cluster.
pub(crate) struct Endpoint {
    pub rank: usize,
    pub size: usize,
    pub mailbox: Arc<Mailbox>,
    pub transport: Transport,
}

/// How long to wait, and what to say if that was not enough.
pub(crate) struct Patience<'a> {
    pub timeout: Duration,
    pub eager: bool,
    pub cancel: Option<&'a Cancel>,
    pub waiting_in: &'a dyn Fn() -> String,
}

impl Endpoint {
    /// Returns at once.
    pub fn post(&self, to: usize, key: Key, message: Message) -> Result<()> {
        match &self.transport {
            _ if to == self.rank => self.mailbox.deliver(to, key, message),
            Transport::Threads(mailboxes) => mailboxes[to].deliver(self.rank, key, message),
            Transport::Mpi(mpi) => mpi.post(to, key, message)?,
        }
        Ok(())
    }

    /// One message from each of `senders`.
    pub fn take(
        &self,
        senders: &[usize],
        key: Key,
        patience: &Patience<'_>,
    ) -> Result<Vec<Message>> {
        let (started, mut taken) = (Instant::now(), Vec::with_capacity(senders.len()));
        loop {
            if let Transport::Mpi(mpi) = &self.transport {
                mpi.poll()?;
            }
            let mut arrived = self.mailbox.arrived.lock();
            while let Some(from) = senders.get(taken.len())
                && let Some(mut queue) = arrived.remove(&(*from, key))
            {
                taken.extend(queue.pop_front());
                if !queue.is_empty() {
                    arrived.insert((*from, key), queue);
                }
            }
            if taken.len() == senders.len() {
                return Ok(taken);
            }
            self.check()?;
            let waited = started.elapsed();
            let stopped = match patience.cancel.map_or(Ok(()), Cancel::check) {
                Ok(()) if waited >= patience.timeout => {
                    let is_late = |from: &&usize| !arrived.contains_key(&(**from, key));
                    Err(self.stall(
                        &senders[taken.len()..].iter().filter(is_late).collect::<Vec<_>>(),
                        patience,
                    ))
                }
                outcome => outcome,
            };
            let sleeps = !patience.eager || waited >= EAGER_WAIT;
            if stopped.is_ok() && sleeps {
                // Nothing arrives over MPI unless somebody asks.
                let asks = matches!(self.transport, Transport::Mpi(_)) && senders != [self.rank];
                let nap = if asks { NAP.max(waited / 200) } else { TICK };
                self.mailbox.bell(key).wait_for(&mut arrived, nap.min(TICK));
            }
            drop(arrived);
            stopped.inspect_err(|error| self.fail(error))?;
            if !sleeps {
                std::thread::yield_now();
            }
        }
    }

    /// Fails once any rank has.
    pub fn check(&self) -> Result<()> {
        self.mailbox.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Ends every rank's calls with this cause, unless they have another already.
    pub fn fail(&self, cause: &Error) {
        if self.size == 1 || self.mailbox.failure.set(cause.clone()).is_err() {
            return;
        }
        // A body marks bad usage, so that the job's exit code does not depend on which rank ends first.
        let body = vec![0u8; (cause.kind() == ErrorKind::Config).into()].into();
        let message = Message { head: cause.to_string().into_bytes().into(), body };
        for to in 0..self.size {
            // A rank that cannot be told runs into its own deadline.
            let _ = self.post(to, FAILURE, message.clone());
        }
    }

    fn stall(&self, late: &[&usize], patience: &Patience<'_>) -> Error {
        const SHOWN: usize = 8;
        let (seconds, what) = (patience.timeout.as_secs_f64(), (patience.waiting_in)());
        if late == [&self.rank] {
            return failure(format!(
                "nothing has come for {seconds} s in {what}; it is stuck (if it is only slow, raise the timeout)"
            ));
        }
        let mut names: Vec<String> = late.iter().take(SHOWN).map(ToString::to_string).collect();
        names.extend((late.len() > SHOWN).then(|| format!("and {} more", late.len() - SHOWN)));
        failure(format!(
            "rank {} has waited {seconds} s for rank {} in {what}; that rank is stopped or stuck, or makes other calls (if it is only slow, raise the timeout)",
            self.rank,
            names.join(", "),
        ))
    }
}
