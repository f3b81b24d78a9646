//! Stopping a run from outside.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use oxteam_base::{Cancel, Error, ErrorKind};
use parking_lot::Mutex;

/// Stops a trainer's run from any thread or callback.
///
/// The run returns [`ErrorKind::Cancelled`] once its threads and child processes have ended. It
/// saves no model and marks no dump as complete, and the trainer can run again.
#[derive(Clone, Default)]
pub struct CancelHandle(Arc<Mutex<Signals>>);

oxteam_base::opaque_debug!(CancelHandle);

#[derive(Default)]
struct Signals {
    cancel: Cancel,
    stop: Arc<AtomicBool>,
    /// The run has something to save, and a place for it.
    can_checkpoint: bool,
    /// Under `follow`, whether it is to end. This outlasts the runs, each of which is a period.
    stops_following: Option<bool>,
}

impl CancelHandle {
    /// Stops the run in progress or, if there is none, the next one.
    pub fn cancel(&self) {
        self.stop_following();
        self.current().fail(Error::new(ErrorKind::Cancelled, "the run was cancelled"));
    }

    /// Lets a training run finish its step or its evaluation, and stops it after a checkpoint. If
    /// it then waits seven seconds for its files or for a converter, it ends without that
    /// checkpoint.
    ///
    /// A run that has no `trainer.output`, or has not started to train, is cancelled instead, and
    /// this returns false. [`TrainerBuilder::follow`](crate::TrainerBuilder::follow) finishes the period
    /// that it is training on.
    pub fn stop(&self) -> bool {
        if self.stop_following() {
            return true;
        }
        let signals = self.0.lock();
        let can_checkpoint = signals.can_checkpoint;
        signals.stop.store(true, Ordering::Relaxed);
        signals.cancel.request_stop();
        drop(signals);
        if !can_checkpoint {
            self.cancel();
        }
        can_checkpoint
    }

    pub(crate) fn start_following(&self) {
        self.0.lock().stops_following = Some(false);
    }

    fn stop_following(&self) -> bool {
        self.0.lock().stops_following.as_mut().map(|stops| *stops = true).is_some()
    }

    pub(crate) fn stops_following(&self) -> bool {
        self.0.lock().stops_following == Some(true)
    }

    /// The signal of the run in progress, or of the next one.
    pub(crate) fn current(&self) -> Cancel {
        self.0.lock().cancel.clone()
    }

    pub(crate) fn stop_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.0.lock().stop)
    }

    pub(crate) fn allow_checkpoint(&self) {
        self.0.lock().can_checkpoint = true;
    }

    /// Stops whatever is left of a run, and gives the next one fresh signals.
    pub(crate) fn end_run(&self) {
        let mut signals = self.0.lock();
        let fresh = Signals { stops_following: signals.stops_following, ..Signals::default() };
        let ended = std::mem::replace(&mut *signals, fresh);
        drop(signals);
        ended.cancel.fail(Error::new(ErrorKind::Cancelled, "the run has ended"));
    }
}
