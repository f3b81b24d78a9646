//! Stopping a run from outside.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use oxteam_base::Cancel;

use crate::{Error, ErrorKind};

/// Stops a trainer's run from any thread or callback.
///
/// The run returns [`ErrorKind::Cancelled`] once its threads and child processes have ended. It
/// saves no model and marks no dump as complete, and the trainer can run again.
#[derive(Clone, Default)]
pub struct CancelHandle(Arc<Mutex<Cancel>>);

impl CancelHandle {
    /// Stops the run in progress or, if there is none, the next one.
    pub fn cancel(&self) {
        self.current().fail(Error::new(ErrorKind::Cancelled, "the run was cancelled"));
    }

    /// The signal of the run in progress, or of the next one.
    pub(crate) fn current(&self) -> Cancel {
        self.lock().clone()
    }

    /// Stops whatever is left of a run, and gives the next one a fresh signal.
    pub(crate) fn end_run(&self) {
        let ended = std::mem::take(&mut *self.lock());
        ended.fail(Error::new(ErrorKind::Cancelled, "the run has ended"));
    }

    fn lock(&self) -> MutexGuard<'_, Cancel> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
