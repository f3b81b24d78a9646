//! Files and pipes as streams that notice cancellation and never hide a failure.

mod command;
mod compression;
mod copier;
mod decode;
mod input;
mod output;
mod parallel;
mod piped;
mod remote;
mod s3;
mod storage;

use std::io;
use std::time::Duration;

use rustix::event::{PollFd, Timespec, poll};

pub use crate::cancel::TICK;
pub use input::{Input, STDIN};
pub use output::{Output, try_lock};
pub use remote::Remote;
pub use storage::{SchemeDesc, StorageDesc, real_path, scheme_of, split_remote};

type Stream = Box<dyn io::Read + Send>;

/// Converts a config's timeout in seconds. `inf` becomes a timeout that never expires.
pub fn duration_of(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

/// Sleeps until one of `fds` is ready, or for `limit`. Returns whether `fds[0]` is ready.
fn wait_for(fds: &mut [PollFd<'_>], limit: Duration) -> io::Result<bool> {
    let limit = Timespec::try_from(limit).map_err(io::Error::other)?;
    match poll(fds, Some(&limit)) {
        Ok(_) => Ok(fds.first().is_some_and(|fd| !fd.revents().is_empty())),
        Err(rustix::io::Errno::INTR) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Whether a non-blocking call should simply be tried again.
fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
