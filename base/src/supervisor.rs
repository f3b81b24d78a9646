//! Threads whose errors and panics cancel the run, and which are always joined.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, JoinHandle};

use crate::cancel::Cancel;
use crate::error::{Error, ErrorKind, Result};

/// Background threads, which are joined on drop. Their owner must first make them return.
pub struct Threads {
    cancel: Cancel,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    /// An empty set whose failures go to `cancel`.
    pub fn new(cancel: &Cancel) -> Self {
        Self { cancel: cancel.clone(), handles: Vec::new() }
    }

    /// Starts a named thread.
    pub fn spawn(
        &mut self,
        name: String,
        job: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let cancel = self.cancel.clone();
        let started = thread::Builder::new().name(name).spawn(move || supervise(&cancel, job));
        self.handles.push(started.map_err(cannot_start)?);
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        for handle in self.handles.drain(..) {
            // `supervise` has already reported the thread's error or panic.
            let _ = handle.join();
        }
    }
}

/// Runs each job on a thread named `NAME-i`, waits for all, and returns the run's first error.
pub fn run_scoped<J: FnOnce() -> Result<()> + Send>(
    cancel: &Cancel,
    name: &str,
    jobs: impl IntoIterator<Item = J>,
) -> Result<()> {
    thread::scope(|scope| {
        for (index, job) in jobs.into_iter().enumerate() {
            let builder = thread::Builder::new().name(format!("{name}-{index}"));
            if let Err(error) = builder.spawn_scoped(scope, || supervise(cancel, job)) {
                cancel.fail(cannot_start(error));
                break;
            }
        }
    });
    cancel.check()
}

/// Runs `job` on this thread, turning a panic into an error.
pub fn catch_panic<T>(job: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|payload| Err(panic_error(payload.as_ref())))
}

pub(crate) fn supervise(cancel: &Cancel, job: impl FnOnce() -> Result<()>) {
    if let Err(error) = catch_panic(job) {
        cancel.fail(error);
    }
}

fn panic_error(payload: &(dyn Any + Send)) -> Error {
    let message = payload.downcast_ref::<String>().map(String::as_str);
    let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let name = thread::current().name().unwrap_or("a thread").to_owned();
    Error::new(ErrorKind::Panic, format!("{name} panicked: {message}"))
}

fn cannot_start(error: std::io::Error) -> Error {
    Error::from(error).context("cannot start a thread (lower dataset.readers or dump.file_num)")
}

/// The cores that this process may use, or one if the system does not say.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_the_cause_and_wakes_its_peers() {
        let cancel = Cancel::default();
        let (_unsent, empty) = crossbeam_channel::bounded::<u8>(0);
        let jobs = (0..3).map(|index| {
            let (cancel, empty) = (&cancel, &empty);
            move || {
                assert!(index != 1, "boom");
                cancel.recv(empty).map(drop)
            }
        });
        let error = run_scoped(&cancel, "worker", jobs).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Panic);
        assert_eq!(error.to_string(), "worker-1 panicked: boom");
    }
}
