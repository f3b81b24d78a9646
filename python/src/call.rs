//! Running a job without the GIL, while Python's thread stays responsive.
//!
//! Python runs signal handlers only on its main thread, and a notebook sends output to the cell of
//! the thread that writes it. So the job gets a thread of its own, and the caller's does all that
//! involves Python.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use oxteam::{Error, ErrorKind, Result};
use oxteam_base::{Cancel, catch_panic};
use pyo3::prelude::*;

use crate::errors::exception;
use crate::logs;

const TICK: Duration = Duration::from_millis(100);
/// As much as the main thread of the command line has.
const STACK_BYTES: usize = 8 << 20;

/// What the calling thread does while a job runs.
pub trait Attendant: Sync {
    /// What the job can ask of it.
    type Request: Send;

    fn serve(&self, py: Python<'_>, request: Self::Request) -> PyResult<()>;

    /// Called several times a second.
    fn tick(&self, _: Python<'_>) -> PyResult<()> {
        Ok(())
    }

    /// Called before anything may be printed.
    fn make_room(&self, _: Python<'_>) -> PyResult<()> {
        Ok(())
    }

    /// Ends the job, since Python has raised this exception. It may have raised others before.
    fn interrupt(&self, py: Python<'_>, cause: &PyErr, is_first: bool);
}

enum Message<R> {
    /// Dropping the sender tells the job that the request has been served.
    Request(R, Sender<()>),
    Done,
}

/// The job's way to its attendant.
pub struct Requests<R>(Sender<Message<R>>);

impl<R> Requests<R> {
    /// Returns once the request has been served.
    pub fn ask(&self, request: R) {
        let (served, wait) = mpsc::channel();
        let _ = self.0.send(Message::Request(request, served));
        let _ = wait.recv();
    }
}

/// The first exception that Python raises meanwhile interrupts the job, and is raised once that has ended.
pub fn attended<A: Attendant, T: Send>(
    py: Python<'_>,
    attendant: &A,
    job: impl FnOnce(Requests<A::Request>) -> Result<T> + Send,
) -> PyResult<T> {
    logs::install();
    let mut raised: Option<PyErr> = None;
    let mut note = |py: Python<'_>, outcome: PyResult<()>| {
        if let Err(error) = outcome {
            attendant.interrupt(py, &error, raised.is_none());
            raised.get_or_insert(error);
        }
    };
    let (sender, messages) = mpsc::channel();
    let run = move || {
        let outcome = catch_panic(|| job(Requests(sender.clone())));
        let _ = sender.send(Message::Done);
        outcome
    };
    let outcome = py.detach(move || {
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("oxteam".to_owned()).stack_size(STACK_BYTES);
            let job = builder.spawn_scoped(scope, run)?;
            loop {
                let (request, is_done) = match messages.recv_timeout(TICK) {
                    Ok(Message::Request(request, served)) => (Some((request, served)), false),
                    Err(RecvTimeoutError::Timeout) => (None, false),
                    Ok(Message::Done) | Err(RecvTimeoutError::Disconnected) => (None, true),
                };
                Python::attach(|py| {
                    note(py, py.check_signals());
                    if logs::are_waiting() || request.is_some() {
                        note(py, attendant.make_room(py));
                        note(py, logs::forward(py));
                    }
                    if let Some((request, _served)) = request {
                        note(py, attendant.serve(py, request));
                    }
                    note(py, attendant.tick(py));
                });
                if is_done {
                    return job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                }
            }
        })
    });
    let Some(raised) = raised else { return outcome.map_err(exception) };
    // This says where the checkpoint is, or why there is none.
    if let Err(error) = outcome {
        raised.add_note(py, error.to_string())?;
    }
    Err(raised)
}

impl Attendant for Cancel {
    type Request = ();

    fn serve(&self, _: Python<'_>, (): ()) -> PyResult<()> {
        Ok(())
    }

    fn interrupt(&self, _: Python<'_>, _: &PyErr, _: bool) {
        self.fail(Error::new(ErrorKind::Cancelled, "the call was cancelled"));
    }
}

/// For a job that has nothing to save when it is interrupted.
pub fn cancellable<T: Send>(
    py: Python<'_>,
    job: impl FnOnce(&Cancel) -> Result<T> + Send,
) -> PyResult<T> {
    let cancel = Cancel::default();
    attended(py, &cancel, |_| job(&cancel))
}
