//! Cancellation that wakes blocked threads and remembers the first cause.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, select};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, ErrorKind, Result};

/// The longest that a blocked thread sleeps before it checks for cancellation again.
pub const TICK: Duration = Duration::from_millis(50);
/// How long a run that was asked to stop still waits for an idle stream. Docker kills a container
/// ten seconds after it has asked it to stop.
const STOP_GRACE: Duration = Duration::from_secs(7);

type Hook = Box<dyn FnOnce(&Error) + Send>;

/// The stop signal that all threads of a run share.
#[derive(Clone)]
pub struct Cancel(Arc<Shared>);

struct Shared {
    cause: OnceLock<Error>,
    hooks: Mutex<Vec<(u64, Hook)>>,
    next_hook: AtomicU64,
    /// Never sent on: dropping it disconnects `closed`, which wakes every `select!`.
    open: Mutex<Option<Sender<()>>>,
    closed: Receiver<()>,
    /// When a graceful stop was requested. Signals made by [`Cancel::child`] share it.
    stop_requested: Arc<OnceLock<Instant>>,
}

impl Default for Cancel {
    fn default() -> Self {
        Self::new(Arc::default())
    }
}

impl Cancel {
    fn new(stop_requested: Arc<OnceLock<Instant>>) -> Self {
        let (open, closed) = bounded(0);
        Self(Arc::new(Shared {
            cause: OnceLock::new(),
            hooks: Mutex::default(),
            next_hook: AtomicU64::new(0),
            open: Mutex::new(Some(open)),
            closed,
            stop_requested,
        }))
    }

    /// Stops the run. Only the first cause is kept, so follow-on errors never hide it.
    pub fn fail(&self, cause: Error) {
        let cause = self.0.cause.get_or_init(|| cause);
        self.0.open.lock().take();
        let hooks = std::mem::take(&mut *self.0.hooks.lock());
        for (_, hook) in hooks {
            hook(cause);
        }
    }

    /// Fails with the first cause if the run has been cancelled.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.0.cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Says that the run should end soon, so that idle streams are no longer waited for.
    pub fn request_stop(&self) {
        self.0.stop_requested.get_or_init(Instant::now);
    }

    /// Like [`check`](Self::check), but also fails if a stop was requested and the stream named
    /// `what` has been idle for the grace period.
    pub(crate) fn check_idle(&self, what: &str, last_progress: Instant) -> Result<()> {
        self.check()?;
        match self.0.stop_requested.get() {
            Some(requested) if last_progress.max(*requested).elapsed() >= STOP_GRACE => {
                let seconds = STOP_GRACE.as_secs();
                let problem = format!(
                    "the run was stopped without a new checkpoint, as it waited {seconds} s for {what}"
                );
                Err(Error::new(ErrorKind::Cancelled, problem))
            }
            _ => Ok(()),
        }
    }

    /// Runs `hook` on cancellation (now, if that has happened), unless the subscription is gone.
    fn subscribe(&self, hook: impl FnOnce(&Error) + Send + 'static) -> Subscription {
        let id = self.0.next_hook.fetch_add(1, Ordering::Relaxed);
        let mut hooks = self.0.hooks.lock();
        if let Some(cause) = self.0.cause.get() {
            drop(hooks);
            hook(cause);
        } else {
            hooks.push((id, Box::new(hook)));
        }
        Subscription { shared: Arc::downgrade(&self.0), id }
    }

    /// A new signal that is cancelled along with this one, for as long as the subscription lives.
    /// Cancelling the new signal leaves this one alone.
    pub fn child(&self) -> (Self, Subscription) {
        self.lead(Self::new(Arc::clone(&self.0.stop_requested)))
    }

    /// A [`child`](Self::child) that knows of no stop, for the streams that save its checkpoint.
    pub fn patient_child(&self) -> (Self, Subscription) {
        self.lead(Self::default())
    }

    fn lead(&self, child: Self) -> (Self, Subscription) {
        let follower = child.clone();
        (child, self.subscribe(move |cause| follower.fail(cause.clone())))
    }

    /// Sends, or fails with the cause. `Ok(false)` means that the receiver is gone.
    pub fn send<T>(&self, channel: &Sender<T>, value: T) -> Result<bool> {
        select! {
            send(channel, value) -> sent => Ok(sent.is_ok()),
            recv(self.0.closed) -> _ => self.check().map(|()| false),
        }
    }

    /// Receives, or fails with the cause. `Ok(None)` means that the senders are gone.
    pub fn recv<T>(&self, channel: &Receiver<T>) -> Result<Option<T>> {
        select! {
            recv(channel) -> value => Ok(value.ok()),
            recv(self.0.closed) -> _ => self.check().map(|()| None),
        }
    }

    /// Like [`recv`](Self::recv), for input that may never arrive. Once a stop has been requested,
    /// it fails after a grace period.
    pub fn recv_input<T>(&self, channel: &Receiver<T>) -> Result<Option<T>> {
        let started = Instant::now();
        loop {
            select! {
                recv(channel) -> value => return Ok(value.ok()),
                recv(self.0.closed) -> _ => return self.check().map(|()| None),
                default(TICK) => self.check_idle("the input", started)?,
            }
        }
    }

    /// A channel that disconnects on cancellation, for use in the caller's own `select!`.
    pub fn closed(&self) -> &Receiver<()> {
        &self.0.closed
    }
}

/// Keeps a hook registered with a [`Cancel`] until it is dropped.
pub struct Subscription {
    shared: Weak<Shared>,
    id: u64,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.upgrade() {
            shared.hooks.lock().retain(|(id, _)| *id != self.id);
        }
    }
}

/// A mutex and condition variable whose waits end on cancellation.
pub struct Monitor<T> {
    shared: Arc<(Mutex<T>, Condvar)>,
    cancel: Cancel,
    _wake_on_cancel: Subscription,
}

impl<T: Send + 'static> Monitor<T> {
    /// Guards `state`. Waits on it fail once `cancel` is cancelled.
    pub fn new(state: T, cancel: &Cancel) -> Self {
        let shared = Arc::new((Mutex::new(state), Condvar::new()));
        let woken = Arc::clone(&shared);
        let subscription = cancel.subscribe(move |_| {
            // Taking the lock closes the gap between a waiter's check and its sleep.
            drop(woken.0.lock());
            woken.1.notify_all();
        });
        Self { shared, cancel: cancel.clone(), _wake_on_cancel: subscription }
    }

    /// Changes the state and wakes all waiters.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.shared.0.lock());
        self.shared.1.notify_all();
        result
    }

    /// Sleeps until `ready` holds, and returns with the lock.
    pub fn wait_until(&self, mut ready: impl FnMut(&T) -> bool) -> Result<MutexGuard<'_, T>> {
        let mut state = self.shared.0.lock();
        loop {
            self.cancel.check()?;
            if ready(&state) {
                return Ok(state);
            }
            self.shared.1.wait(&mut state);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_cause_wakes_every_kind_of_sleeper() {
        let cancel = Cancel::default();
        let monitor = Monitor::new(false, &cancel);
        let (full, _unread) = bounded::<u8>(0);
        let (_unsent, empty) = bounded::<u8>(0);
        std::thread::scope(|scope| {
            let sleepers = [
                scope.spawn(|| monitor.wait_until(|ready| *ready).map(drop)),
                scope.spawn(|| cancel.send(&full, 1).map(drop)),
                scope.spawn(|| cancel.recv(&empty).map(drop)),
            ];
            cancel.fail(Error::data("first"));
            cancel.fail(Error::data("second"));
            for sleeper in sleepers {
                assert_eq!(sleeper.join().unwrap().unwrap_err().to_string(), "first");
            }
        });
    }

    #[test]
    fn hooks_run_when_late_and_not_when_dropped() {
        let cancel = Cancel::default();
        let (ran, log) = crossbeam_channel::unbounded();
        let dropped = ran.clone();
        drop(cancel.subscribe(move |_| dropped.send("dropped").unwrap()));
        cancel.fail(Error::data("stop"));
        let _late = cancel.subscribe(move |_| ran.send("late").unwrap());
        assert_eq!(log.iter().collect::<Vec<_>>(), ["late"]);
    }
}
