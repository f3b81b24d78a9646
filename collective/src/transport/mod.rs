//! Sending messages between ranks, which are threads or MPI processes, and waiting for them.

mod mailbox;
mod mpi;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use oxteam_base::stream::TICK;
use oxteam_base::{Cancel, Error, ErrorKind, Result};

use self::mailbox::{Arrived, FAILURE, Mailbox, pop};
pub(crate) use self::mailbox::{Key, Message};
use self::mpi::Mpi;
pub use self::mpi::probe_mpi;
use crate::error::collective_error;
use crate::launcher::Launch;

/// A wait spins for this long, yielding its core, before it sleeps. Ranks that keep in step answer
/// sooner than a sleeping thread would wake.
const SPIN_TIME: Duration = Duration::from_millis(2);
/// The shortest sleep between two polls of MPI. It grows with the wait.
const MIN_POLL_PERIOD: Duration = Duration::from_micros(50);

/// Finding a rank that is lost, and aborting the job, take up to this long. A long wait starts on
/// that early enough for the job to end within its timeout.
const ENDING_TIME: Duration = Duration::from_secs(7);

enum Transport {
    /// Every rank's mailbox.
    Threads(Arc<[Arc<Mailbox>]>),
    Mpi(&'static Mpi),
}

/// One rank's end of a transport.
pub(crate) struct Endpoint {
    pub rank: usize,
    pub size: usize,
    /// The name of each process's machine, once it is known. Errors give it.
    pub hosts: OnceLock<Vec<String>>,
    mailbox: Arc<Mailbox>,
    transport: Transport,
}

pub(crate) struct WaitOptions<'a> {
    pub timeout: Duration,
    pub spins: bool,
    pub cancel: Option<&'a Cancel>,
    /// Names the call, for the error at the timeout.
    pub waiting_in: &'a dyn Fn() -> String,
}

impl Endpoint {
    pub fn threads(size: usize) -> impl Iterator<Item = Self> {
        let mailboxes: Arc<[Arc<Mailbox>]> = (0..size).map(|_| Arc::default()).collect();
        (0..size).map(move |rank| {
            let transport = Transport::Threads(Arc::clone(&mailboxes));
            Self {
                rank,
                size,
                hosts: OnceLock::new(),
                mailbox: Arc::clone(&mailboxes[rank]),
                transport,
            }
        })
    }

    /// Whether all ranks are in this process.
    pub fn is_threads(&self) -> bool {
        matches!(self.transport, Transport::Threads(_))
    }

    /// Starts MPI, which a process can do only once.
    pub fn mpi(launch: Launch, timeout: Duration) -> Result<Self> {
        let mpi = Mpi::start(launch, timeout)?;
        let mailbox = Arc::clone(&mpi.mailbox);
        let (hosts, transport) = (OnceLock::new(), Transport::Mpi(mpi));
        Ok(Self { rank: mpi.rank, size: mpi.size, hosts, mailbox, transport })
    }

    /// Starts to send a message, and returns at once.
    pub fn post(&self, to: usize, key: Key, message: Message) -> Result<()> {
        match &self.transport {
            _ if to == self.rank => self.mailbox.deliver(to, key, message),
            Transport::Threads(mailboxes) => mailboxes[to].deliver(self.rank, key, message),
            Transport::Mpi(mpi) => mpi.post(to, key, message)?,
        }
        Ok(())
    }

    /// Waits for one message from each of `senders`.
    pub fn take(&self, senders: &[usize], key: Key, wait: &WaitOptions) -> Result<Vec<Message>> {
        let mut taken = Vec::with_capacity(senders.len());
        self.wait(senders, key, wait, |arrived| {
            while let Some(message) =
                senders.get(taken.len()).and_then(|from| pop(arrived, *from, key))
            {
                taken.push(message);
            }
            if taken.len() == senders.len() {
                Ok(std::mem::take(&mut taken))
            } else {
                Err(taken.len())
            }
        })
    }

    /// Waits for a message from any of `senders`, and returns that one's place among them.
    pub fn take_any(
        &self,
        senders: &[usize],
        key: Key,
        wait: &WaitOptions,
    ) -> Result<(usize, Message)> {
        self.wait(senders, key, wait, |arrived| {
            let mut places = senders.iter().enumerate();
            places.find_map(|(place, from)| Some((place, pop(arrived, *from, key)?))).ok_or(0)
        })
    }

    /// Calls `take` until it has its result. Until then it says how many of the senders it is done with.
    fn wait<T>(
        &self,
        senders: &[usize],
        key: Key,
        wait: &WaitOptions,
        mut take: impl FnMut(&mut Arrived) -> Result<T, usize>,
    ) -> Result<T> {
        let early = wait.timeout.checked_sub(ENDING_TIME).filter(|early| *early >= ENDING_TIME);
        let (started, mut limit) = (Instant::now(), early.unwrap_or(wait.timeout));
        loop {
            if let Transport::Mpi(mpi) = &self.transport {
                mpi.poll()?;
            }
            let mut arrived = self.mailbox.arrived.lock();
            let heard = match take(&mut arrived) {
                Ok(result) => return Ok(result),
                Err(heard) => heard,
            };
            self.check()?;
            let waited = started.elapsed();
            let outcome = wait.cancel.map_or(Ok(()), Cancel::check);
            if outcome.is_ok() && waited >= limit {
                let mut late = senders[heard..].to_vec();
                late.retain(|from| !arrived.contains_key(&(*from, key)));
                drop(arrived);
                // A late rank may itself be waiting for one that is gone, so all are asked.
                let silent = match self.transport {
                    Transport::Mpi(mpi) => mpi.silent_ranks(),
                    Transport::Threads(_) => Vec::new(),
                };
                if silent.is_empty() && limit < wait.timeout {
                    limit = wait.timeout;
                    continue;
                }
                let error = self.timed_out([&late, &silent], limit, wait);
                // Another rank may have found the cause in the meantime.
                self.check()?;
                self.fail(&error);
                return Err(error);
            }
            let sleeps = !wait.spins || waited >= SPIN_TIME;
            if outcome.is_ok() && sleeps {
                // Nothing arrives over MPI unless a thread polls for it.
                let polls = matches!(self.transport, Transport::Mpi(_)) && senders != [self.rank];
                let period = if polls { MIN_POLL_PERIOD.max(waited / 200) } else { TICK };
                self.mailbox.condvar(key).wait_for(&mut arrived, period.min(TICK));
            }
            drop(arrived);
            outcome.inspect_err(|error| self.fail(error))?;
            if !sleeps {
                std::thread::yield_now();
            }
        }
    }

    /// Fails once any rank has failed.
    pub fn check(&self) -> Result<()> {
        self.mailbox.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Ends every rank's calls with this cause, unless they have another already.
    pub fn fail(&self, cause: &Error) {
        if self.size == 1 || self.mailbox.failure.set(cause.clone()).is_err() {
            return;
        }
        // A body of one byte marks a config error. All ranks then exit with the same code, so that
        // the job's code does not depend on which rank ends first.
        let body = vec![0u8; (cause.kind() == ErrorKind::Config).into()].into();
        let message = Message { header: cause.to_string().into_bytes().into(), body };
        for to in 0..self.size {
            // A rank that cannot be told runs into its own timeout.
            let _ = self.post(to, FAILURE, message.clone());
        }
    }

    fn timed_out(
        &self,
        [late, silent]: [&[usize]; 2],
        waited: Duration,
        wait: &WaitOptions,
    ) -> Error {
        let (seconds, what) = (waited.as_secs_f64(), (wait.waiting_in)());
        let is_own = late == [self.rank];
        let cause = match silent.len() {
            0 if is_own => "it is stuck (if it is only slow, raise the timeout)".to_owned(),
            0 => format!(
                "{} is stuck, or makes other calls (if it is only slow, raise the timeout)",
                self.name_ranks(late)
            ),
            count if count > 1 && count == self.size - 1 => format!(
                "no other rank answers, so {} may be cut off from the network",
                self.name_ranks(&[self.rank])
            ),
            _ => format!(
                "there is no answer from {}: the process is stopped, or its machine is down or cut off",
                self.name_ranks(silent)
            ),
        };
        if is_own {
            return collective_error(format!(
                "nothing has come for {seconds} s in {what}; {cause}"
            ));
        }
        let late = list(late, ToString::to_string);
        collective_error(format!(
            "rank {} has waited {seconds} s for rank {late} in {what}; {cause}",
            self.rank
        ))
    }

    fn name_ranks(&self, ranks: &[usize]) -> String {
        list(ranks, |rank| match self.hosts.get() {
            Some(hosts) => format!("rank {rank} on {}", hosts[*rank]),
            None => format!("rank {rank}"),
        })
    }
}

fn list(ranks: &[usize], name: impl Fn(&usize) -> String) -> String {
    const SHOWN: usize = 8;
    let more = (ranks.len() > SHOWN).then(|| format!("and {} more", ranks.len() - SHOWN));
    Vec::from_iter(ranks.iter().take(SHOWN).map(name).chain(more)).join(", ")
}
