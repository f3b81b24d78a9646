//! A call that runs in the background.

use std::thread::{self, JoinHandle};

use oxteam_base::{Error, Result, catch_panic};

use super::Group;
use crate::error::collective_error;

/// A call of a [`Group`] that is under way. It has the group's timeout, and dropping it waits
/// for its end.
#[must_use = "its result, or its error, comes from `wait`"]
pub struct Task<T>(Option<JoinHandle<Result<T>>>);

oxteam_base::opaque_debug!(Task<T>);

impl<T: Send + 'static> Task<T> {
    pub(crate) fn start(
        group: &Group,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let started =
            thread::Builder::new().name("collective".to_owned()).spawn(|| catch_panic(work));
        // The call is numbered already, so the other ranks would wait for it in vain.
        let started =
            started.map_err(Error::from).inspect_err(|error| group.shared.endpoint.fail(error));
        Ok(Self(Some(started?)))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_completed(&self) -> bool {
        self.0.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits for the result.
    pub fn wait(mut self) -> Result<T> {
        let outcome = self.0.take().and_then(|thread| thread.join().ok());
        outcome.unwrap_or_else(|| Err(collective_error("a task was lost")))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}
