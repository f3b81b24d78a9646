//! MPI as a transport, from its start to the exit of the process.
//!
//! MPI can be started only once, so it outlives every group. A progress thread starts it, keeps
//! messages moving while no other thread is polling, and ends it when the process exits. It
//! finalizes MPI if all went well, and otherwise aborts the job, which frees ranks that are stuck.

mod api;
mod protocol;
mod search;

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxteam_base::Result;
use parking_lot::Mutex;

use self::api::LIBRARY_VARIABLE;
use self::protocol::Protocol;
use super::mailbox::{EXITING, Key, Mailbox, Message, PING, PONG, pop};
use crate::error::collective_error;
use crate::launcher::{ANY_LIBRARY, Launch};

const IDLE_PERIOD: Duration = Duration::from_millis(2);
/// With this many bytes in flight, the progress thread does not sleep between polls.
const BUSY_BYTES: usize = 1 << 20;
/// How long the last messages may take at a normal exit, and then `MPI_Finalize`.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);
/// Before an abort, the cause gets this long to reach the other ranks and the launcher's stderr.
const ABORT_DELAY: Duration = Duration::from_millis(300);
/// `MPI_Abort` may wait for the launcher, which a machine that is cut off never reaches.
const ABORT_TIMEOUT: Duration = Duration::from_secs(3);
/// See [`Mpi::wait_for_all_to_exit`].
const FINALIZE_DELAY: Duration = Duration::from_millis(50);
/// How long a rank has to answer a ping. Its progress thread does that, however busy the rest is.
const PING_TIMEOUT: Duration = Duration::from_secs(2);

static PROGRESS_THREAD: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);
static EXIT_STATUS: OnceLock<c_int> = OnceLock::new();

pub(super) struct Mpi {
    protocol: Mutex<Protocol>,
    pub mailbox: Arc<Mailbox>,
    pub rank: usize,
    pub size: usize,
    /// How often threads other than the progress thread have polled.
    polls: AtomicU64,
    silent_ranks: Mutex<Vec<usize>>,
}

impl Mpi {
    /// A process may call it only once.
    pub fn start(launch: Launch, timeout: Duration) -> Result<&'static Self> {
        let (started, outcome) = mpsc::channel();
        let progress = thread::Builder::new().name("mpi".to_owned()).spawn(move || {
            let mpi = Self::new(launch).map(|mpi| &*Box::leak(Box::new(mpi)));
            let _ = started.send(mpi.clone());
            if let Ok(mpi) = mpi {
                mpi.shut_down(mpi.progress_until_exit(), timeout);
            }
        })?;
        let mpi = outcome.recv_timeout(timeout).map_err(|_| {
            let (rank, seconds) = (launch.rank, timeout.as_secs_f64());
            collective_error(format!("rank {rank} has waited {seconds} s for MPI to start; another rank has not started, or cannot be reached"))
        })??;
        *PROGRESS_THREAD.lock() = Some(progress);
        call_at_exit();
        Ok(mpi)
    }

    fn new(launch: Launch) -> Result<Self> {
        let (mut api, path) = api::load(launch.libraries)?;
        let (rank, size) = api.init()?;
        if let Some(started) = launch.contradicts(size) {
            return Err(collective_error(format!(
                "{} started {started} ranks, but {} ({}) sees {size}; use the launcher that came with that library, name the right one in {LIBRARY_VARIABLE}, or give srun --mpi=pmix or --mpi=pmi2",
                launch.launcher,
                api.version(),
                path.display()
            )));
        }
        let protocol = Mutex::new(Protocol::new(api, rank)?);
        let (mailbox, polls, silent_ranks) = Default::default();
        Ok(Self { protocol, mailbox, rank, size, polls, silent_ranks })
    }

    /// The ranks that do not answer a ping. Once there are some, the job ends, and none is asked again.
    pub fn silent_ranks(&self) -> Vec<usize> {
        let mut silent = self.silent_ranks.lock();
        if silent.is_empty() {
            *silent = self.roll_call(self.others());
        }
        silent.clone()
    }

    /// Pings these ranks, and returns those that do not answer.
    fn roll_call(&self, mut silent: Vec<usize>) -> Vec<usize> {
        self.tell(&silent, PING);
        let deadline = Instant::now() + PING_TIMEOUT;
        while !silent.is_empty()
            && Instant::now() < deadline
            && self.mailbox.failure.get().is_none()
        {
            thread::sleep(IDLE_PERIOD);
            let _ = self.poll();
            self.keep_unheard(&mut silent, PONG);
        }
        silent
    }

    fn others(&self) -> Vec<usize> {
        (0..self.size).filter(|rank| *rank != self.rank).collect()
    }

    /// An error in MPI is noted in the mailbox.
    fn tell(&self, ranks: &[usize], key: Key) {
        ranks.iter().for_each(|rank| _ = self.post(*rank, key, Message::default()));
    }

    pub fn post(&self, to: usize, key: Key, message: Message) -> Result<()> {
        let posted = self.protocol.lock().post(to, key, message);
        posted.inspect_err(|error| _ = self.mailbox.failure.set(error.clone()))
    }

    /// Delivers the messages that have arrived, unless another thread is doing so.
    pub fn poll(&self) -> Result<()> {
        self.polls.fetch_add(1, Ordering::Relaxed);
        self.progress().map(drop)
    }

    /// Returns the number of bytes that are still in flight, or 1 if another thread is inside MPI.
    fn progress(&self) -> Result<usize> {
        let Some(mut protocol) = self.protocol.try_lock() else { return Ok(1) };
        let polled = protocol.poll(&self.mailbox);
        polled.inspect_err(|error| _ = self.mailbox.failure.set(error.clone()))?;
        Ok(protocol.in_flight())
    }

    /// Returns the status that the process is exiting with.
    fn progress_until_exit(&self) -> c_int {
        let mut seen = 0;
        loop {
            if let Some(status) = EXIT_STATUS.get() {
                return *status;
            }
            let polls = self.polls.load(Ordering::Relaxed);
            let nobody_polls = std::mem::replace(&mut seen, polls) == polls;
            if nobody_polls && self.progress().is_ok_and(|bytes| bytes >= BUSY_BYTES) {
                thread::yield_now();
            } else {
                thread::sleep(IDLE_PERIOD);
            }
        }
    }

    fn shut_down(&self, status: c_int, timeout: Duration) {
        let (started, mut in_flight) = (Instant::now(), self.progress().unwrap_or(1));
        let failed = || status != 0 || self.mailbox.failure.get().is_some();
        let limit = || if failed() { ABORT_DELAY } else { FLUSH_TIMEOUT };
        while started.elapsed() < limit() && (in_flight > 0 || failed()) {
            thread::sleep(Duration::from_micros(100));
            in_flight = self.progress().unwrap_or(1);
        }
        let aborts = failed() || in_flight > 0 || !self.wait_for_all_to_exit(timeout);
        if !aborts {
            exit_after(FLUSH_TIMEOUT, status);
        }
        // The lock is kept for good, so that no other thread can call into MPI after its end.
        let protocol = parking_lot::MutexGuard::leak(self.protocol.lock());
        if aborts || protocol.close().is_err() {
            let status = if status == 0 { 1 } else { status };
            exit_after(ABORT_TIMEOUT, status);
            protocol.api.abort(status);
        } else {
            thread::sleep(FINALIZE_DELAY);
            protocol.api.finalize();
        }
    }

    /// Returns false if a rank fails instead, or does not answer the ping that it gets after each `timeout`.
    ///
    /// In `MPI_Finalize`, MPICH 4.0 on TCP waits for an answer from each peer, and then answers no
    /// more. A rank that was still polling while the others did that would wait for ever. So all
    /// ranks stop polling together, and pause before any of them finalizes.
    fn wait_for_all_to_exit(&self, timeout: Duration) -> bool {
        let (mut others, mut since) = (self.others(), Instant::now());
        self.tell(&others, EXITING);
        while self.mailbox.failure.get().is_none() {
            let in_flight = self.progress().unwrap_or(1);
            self.keep_unheard(&mut others, EXITING);
            if others.is_empty() && in_flight == 0 {
                return true;
            }
            if since.elapsed() >= timeout {
                let silent = self.roll_call(others.clone());
                self.keep_unheard(&mut others, EXITING);
                if silent.iter().any(|rank| others.contains(rank)) {
                    return false;
                }
                since = Instant::now();
            }
            thread::sleep(IDLE_PERIOD);
        }
        false
    }

    fn keep_unheard(&self, ranks: &mut Vec<usize>, key: Key) {
        let mut arrived = self.mailbox.arrived.lock();
        ranks.retain(|rank| pop(&mut arrived, *rank, key).is_none());
    }
}

/// Ends a process that is exiting already, should MPI not return in time.
fn exit_after(timeout: Duration, status: c_int) {
    unsafe extern "C" {
        safe fn _exit(status: c_int) -> !;
    }
    let _ = thread::Builder::new().spawn(move || {
        thread::sleep(timeout);
        _exit(status)
    });
}

extern "C" fn end(status: c_int, _: *mut c_void) {
    let _ = EXIT_STATUS.set(status);
    // MPI_Abort may itself call `exit` on the progress thread, which must not wait for itself.
    let progress = PROGRESS_THREAD.lock().take_if(|it| it.thread().id() != thread::current().id());
    let _ = progress.map(JoinHandle::join);
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn call_at_exit() {
    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: that is glibc's signature, and `end` ignores its argument.
    unsafe { on_exit(end, std::ptr::null_mut()) };
}

/// Only glibc passes the exit status to a handler. Elsewhere it is taken to be 0.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn call_at_exit() {
    unsafe extern "C" {
        safe fn atexit(function: extern "C" fn()) -> c_int;
    }
    extern "C" fn end_without_status() {
        end(0, std::ptr::null_mut());
    }
    atexit(end_without_status);
}

/// The version and path of the MPI library that this process would use. MPI is not started.
pub fn probe_mpi() -> Result<String> {
    let (api, path) = api::load(Launch::detect().map_or(ANY_LIBRARY, |launch| launch.libraries))?;
    Ok(format!("{}, {}", api.version(), path.display()))
}
