//! A command's output as a stream.

use std::io::{self, Cursor, PipeReader, Read};
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};

use super::command::{Feed, ShellCommand, ShellLine};
use super::{Stream, is_transient};
use crate::{Cancel, Result};

/// Reading it also feeds the command, so no second thread is needed. The end is reported only
/// once the command has succeeded.
pub(super) struct Piped {
    source: Option<(Stream, Feed)>,
    unsent: Cursor<Vec<u8>>,
    stdout: PipeReader,
    command: ShellCommand,
    ended: bool,
    cancel: Cancel,
}

impl Piped {
    pub fn start(
        line: &ShellLine,
        path: &Path,
        source: Option<Stream>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let (source, stdin) = match source {
            Some(source) => Feed::new().map(|(feed, stdin)| (Some((source, feed)), stdin))?,
            None => (None, Stdio::null()),
        };
        let (stdout, stdout_end) = io::pipe()?;
        rustix::io::ioctl_fionbio(&stdout, true).map_err(io::Error::from)?;
        let command = ShellCommand::start(line, path, stdin, stdout_end.into())?;
        let (unsent, cancel) = (Cursor::default(), cancel.clone());
        Ok(Self { source, unsent, stdout, command, ended: false, cancel })
    }

    /// Passes on some of the source. Returns whether any moved.
    fn feed(&mut self) -> Result<bool> {
        let Some((source, stdin)) = &mut self.source else { return Ok(false) };
        if self.unsent.position() as usize == self.unsent.get_ref().len() {
            self.unsent.set_position(0);
            self.unsent.get_mut().clear();
            if source.take(64 << 10).read_to_end(self.unsent.get_mut())? == 0 {
                self.source = None;
                return Ok(true);
            }
        }
        let sent = stdin.try_write(&self.unsent.get_ref()[self.unsent.position() as usize..])?;
        self.unsent.set_position(self.unsent.position() + sent as u64);
        Ok(sent > 0)
    }

    fn next(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut moved = Instant::now();
        while !self.ended && !buffer.is_empty() {
            self.cancel.check()?;
            let fed = self.feed()?;
            match self.stdout.read(buffer) {
                Ok(0) => {
                    self.source = None;
                    let closed = Instant::now();
                    self.command.finish(&self.cancel, |command| command.check_idle(closed))?;
                    self.ended = true;
                }
                Ok(count) => return Ok(count),
                Err(error) if !is_transient(&error) => return Err(error.into()),
                Err(_) if fed => moved = Instant::now(),
                Err(_) => {
                    self.command.check_idle(moved)?;
                    let output = PollFd::new(&self.stdout, PollFlags::IN);
                    let input = self.source.as_ref().and_then(|(_, stdin)| stdin.writable());
                    self.command.wait_for([Some(output), input])?;
                }
            }
        }
        Ok(0)
    }
}

impl Read for Piped {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.next(buffer).map_err(io::Error::other)
    }
}
