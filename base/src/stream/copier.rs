//! Copying a command's output to a file. Counting the bytes on the way gives the length that the
//! file should have, which reveals changes by other processes.

use std::io::{self, Read};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::event::{PollFd, PollFlags};

use super::{TICK, is_transient, wait_for};
use crate::cancel::Cancel;
use crate::error::{IoContext, Result};
use crate::supervisor::Threads;

/// A thread that does the copying, and cancels the run if it fails. On drop, it copies what is
/// left in the pipe.
pub(super) struct OutputCopier {
    ended: Arc<AtomicBool>,
    _thread: Threads,
}

impl OutputCopier {
    /// Returns the copier and the command's stdout. The bytes copied are counted in `written`.
    pub fn start(
        mut write: impl FnMut(&[u8]) -> Result<()> + Send + 'static,
        path: &Path,
        written: Arc<AtomicU64>,
        cancel: &Cancel,
    ) -> Result<(Self, Stdio)> {
        let (mut pipe, stdout) = io::pipe()?;
        rustix::io::ioctl_fionbio(&pipe, true).map_err(io::Error::from)?;
        let (ended, mut thread) = (Arc::new(AtomicBool::new(false)), Threads::new(cancel));
        let (has_ended, path, cancel) = (Arc::clone(&ended), path.to_owned(), cancel.clone());
        let copy = move || -> Result<()> {
            let (mut buffer, mut is_last) = (vec![0; 64 << 10], false);
            // Do not wait for the pipe to close: a process that has left the command's process
            // group may keep it open for ever.
            while !is_last {
                cancel.check()?;
                is_last = has_ended.load(Ordering::Acquire);
                if is_last {
                    let left = rustix::io::ioctl_fionread(&pipe).map_err(io::Error::from)?;
                    buffer.resize(left as usize, 0);
                }
                match pipe.read(&mut buffer) {
                    Ok(0) => return Ok(()),
                    Ok(count) => {
                        // Reported while the pipe is open, or the command's failure would come first.
                        let copied = write(&buffer[..count]).cannot("write", &path);
                        copied.inspect_err(|error| cancel.fail(error.clone()))?;
                        written.fetch_add(count as u64, Ordering::Release);
                    }
                    Err(error) if !is_transient(&error) => return Err(error.into()),
                    Err(_) => _ = wait_for(&mut [PollFd::new(&pipe, PollFlags::IN)], TICK)?,
                }
            }
            Ok(())
        };
        thread.spawn("converter-output".to_owned(), copy)?;
        Ok((Self { ended, _thread: thread }, stdout.into()))
    }
}

impl Drop for OutputCopier {
    fn drop(&mut self) {
        self.ended.store(true, Ordering::Release);
    }
}
