//! Reading a file: through gzip if it is compressed, and through a command if one is given.

use std::fs::File;
use std::io::{self, BufReader, Cursor, PipeReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use flate2::bufread::MultiGzDecoder;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;

use super::command::{Feed, ShellCommand};
use super::{TICK, is_transient, wait_for};
use crate::{Cancel, Error, ErrorKind, IoContext, Result};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// The bytes of one input file. The end is reported only if all of it was read.
pub struct Input {
    stream: Box<dyn Read + Send>,
    position: Arc<AtomicU64>,
}

impl Input {
    /// Opens `path`. A `pipe_command` gets the file's inflated bytes on its standard input.
    pub fn open(path: &Path, pipe_command: Option<&str>, cancel: &Cancel) -> Result<Self> {
        let position = Arc::new(AtomicU64::new(0));
        let open = || -> Result<Box<dyn Read + Send>> {
            // Non-blocking, or opening a named pipe would wait for its writer beyond any cancel.
            let file = File::options()
                .read(true)
                .custom_flags(OFlags::NONBLOCK.bits() as i32)
                .open(path)?;
            let may_block = !file.metadata()?.is_file();
            let file = RawFile {
                file,
                may_block,
                position: Arc::clone(&position),
                cancel: cancel.clone(),
            };
            let stream = inflate_if_gzip(file)?;
            match pipe_command {
                Some(line) => Ok(Box::new(Piped::start(stream, line, cancel)?)),
                None => Ok(stream),
            }
        };
        let stream = open().cannot("read", path)?;
        Ok(Self { stream, position })
    }

    /// How many bytes of the file on disk have been taken.
    pub fn position(&self) -> u64 {
        self.position.load(Ordering::Relaxed)
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}

struct RawFile {
    file: File,
    may_block: bool,
    position: Arc<AtomicU64>,
    cancel: Cancel,
}

impl Read for RawFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.cancel.check().map_err(io::Error::other)?;
            if self.may_block && !wait_for(&mut [PollFd::new(&self.file, PollFlags::IN)], TICK)? {
                continue;
            }
            match self.file.read(buffer) {
                Err(error) if is_transient(&error) => {}
                read => {
                    return read
                        .inspect(|n| _ = self.position.fetch_add(*n as u64, Ordering::Relaxed));
                }
            }
        }
    }
}

fn inflate_if_gzip(mut file: RawFile) -> io::Result<Box<dyn Read + Send>> {
    let mut magic = Vec::new();
    file.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic)?;
    let compressed = magic == GZIP_MAGIC;
    let whole = Cursor::new(magic).chain(file);
    if compressed {
        Ok(Box::new(Inflated(MultiGzDecoder::new(BufReader::with_capacity(128 << 10, whole)))))
    } else {
        Ok(Box::new(whole))
    }
}

/// Gives gzip's errors a cause that a user can act on.
struct Inflated<R>(R);

impl<R: Read> Read for Inflated<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
        self.0.read(buffer).map_err(|error| match error.kind() {
            UnexpectedEof | InvalidInput | InvalidData => io::Error::other(Error::new(
                ErrorKind::Data,
                format!("the gzip data is truncated or damaged ({error}); copy the file again"),
            )),
            _ => error,
        })
    }
}

/// A command's output. Reading it also feeds the command, so no second thread is needed.
struct Piped {
    source: Box<dyn Read + Send>,
    unsent: Cursor<Vec<u8>>,
    stdin: Feed,
    stdout: PipeReader,
    command: ShellCommand,
    cancel: Cancel,
}

impl Piped {
    fn start(source: Box<dyn Read + Send>, line: &str, cancel: &Cancel) -> Result<Self> {
        let (stdin, stdin_end) = Feed::new()?;
        let (stdout, stdout_end) = io::pipe()?;
        rustix::io::ioctl_fionbio(&stdout, true).map_err(io::Error::from)?;
        let command = ShellCommand::start("pipe_command", line, stdin_end, stdout_end.into())?;
        Ok(Self {
            source,
            unsent: Cursor::default(),
            stdin,
            stdout,
            command,
            cancel: cancel.clone(),
        })
    }

    /// Passes on some of the file. Returns whether any moved.
    fn feed(&mut self) -> Result<bool> {
        if !self.stdin.is_open() {
            return Ok(false);
        }
        if self.unsent.position() as usize == self.unsent.get_ref().len() {
            self.unsent.set_position(0);
            self.unsent.get_mut().clear();
            if self.source.by_ref().take(64 << 10).read_to_end(self.unsent.get_mut())? == 0 {
                self.stdin.close();
                return Ok(true);
            }
        }
        let sent =
            self.stdin.try_write(&self.unsent.get_ref()[self.unsent.position() as usize..])?;
        self.unsent.set_position(self.unsent.position() + sent as u64);
        Ok(sent > 0)
    }

    fn next(&mut self, buffer: &mut [u8]) -> Result<usize> {
        loop {
            self.cancel.check()?;
            let fed = self.feed()?;
            match self.stdout.read(buffer) {
                Ok(0) => {
                    self.stdin.close();
                    return self.command.finish(&self.cancel, |_| Ok(())).map(|()| 0);
                }
                Ok(count) => return Ok(count),
                Err(error) if !is_transient(&error) => return Err(error.into()),
                Err(_) if fed => {}
                Err(_) => {
                    let output = PollFd::new(&self.stdout, PollFlags::IN);
                    self.command.wait_for([Some(output), self.stdin.writable()])?;
                }
            }
        }
    }
}

impl Read for Piped {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.next(buffer).map_err(io::Error::other)
    }
}
