//! A command's output as a stream.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};

use super::command::{CommandSpec, ShellCommand, StdinPipe};
use super::{Stream, is_transient};
use crate::cancel::Cancel;
use crate::error::Result;

/// Reading also writes the source to the command's stdin, so no second thread is needed. The end
/// of the stream is reported only once the command has succeeded.
pub(super) struct Piped {
    source: Option<(BufReader<Stream>, StdinPipe)>,
    stdout: PipeReader,
    command: ShellCommand,
    ended: bool,
    cancel: Cancel,
}

impl Piped {
    pub fn start(
        spec: &CommandSpec,
        path: &Path,
        source: Option<Stream>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let (source, stdin) = match source {
            Some(source) => {
                let (pipe, stdin) = StdinPipe::new()?;
                (Some((BufReader::with_capacity(64 << 10, source), pipe)), stdin)
            }
            None => (None, Stdio::null()),
        };
        let (stdout, stdout_end) = io::pipe()?;
        rustix::io::ioctl_fionbio(&stdout, true).map_err(io::Error::from)?;
        let command = ShellCommand::start(spec, path, stdin, stdout_end.into())?;
        Ok(Self { source, stdout, command, ended: false, cancel: cancel.clone() })
    }

    /// Writes some of the source to the command. Returns whether that made progress.
    fn feed(&mut self) -> Result<bool> {
        let Some((source, stdin)) = &mut self.source else { return Ok(false) };
        let unsent = source.fill_buf()?;
        if unsent.is_empty() {
            self.source = None;
            return Ok(true);
        }
        let sent = stdin.try_write(unsent)?;
        source.consume(sent);
        Ok(sent > 0)
    }

    fn next(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut last_progress = Instant::now();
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
                Err(_) if fed => last_progress = Instant::now(),
                Err(_) => {
                    self.command.check_idle(last_progress)?;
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
