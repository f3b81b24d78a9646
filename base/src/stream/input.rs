//! Reading a file: local, remote or standard input, decompressed, and through a command.

use std::fs::File;
use std::io::{self, Cursor, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;

use super::command::CommandSpec;
use super::decode::Codec;
use super::piped::Piped;
use super::{
    Remote, StorageDesc, Stream, TICK, compression, decode, is_transient, parallel, wait_for,
};
use crate::cancel::Cancel;
use crate::error::{Error, ErrorKind, IoContext, Result};

/// The path that stands for standard input.
pub const STDIN: &str = "-";

/// The bytes of one input file. If the file turns out to be truncated, reading fails.
pub struct Input {
    stream: Stream,
    progress: Arc<Progress>,
    /// The local file, if the stream gives its bytes unchanged.
    plain: Option<File>,
    /// The pipe or terminal, if the stream gives its bytes unchanged.
    pipe: Option<File>,
    is_interactive: bool,
}

/// How far the reading has got, in bytes as they are stored.
#[derive(Default)]
struct Progress {
    position: AtomicU64,
    /// The position of a decompressor that reads the file by itself.
    guess: Arc<AtomicU64>,
    /// The file's length when it was opened. An earlier end means that it has shrunk.
    min_length: AtomicU64,
}

impl Input {
    /// The bytes of `path` as they are stored.
    pub fn open(path: &Path, storage: &StorageDesc, cancel: &Cancel) -> Result<Self> {
        if let Some(remote) = Remote::of(path, storage) {
            return Self::remote(path, &remote, cancel);
        }
        let stdin = path == Path::new(STDIN);
        let file = if stdin {
            File::from(io::stdin().as_fd().try_clone_to_owned()?)
        } else {
            // Opening a named pipe would otherwise block, uncancellably, until it has a writer.
            File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?
        };
        let metadata = file.metadata()?;
        let may_block = !metadata.is_file();
        let plain = (!may_block && !stdin).then(|| file.try_clone()).transpose()?;
        let min_length = if plain.is_some() { metadata.len() } else { 0 };
        let pipe = may_block.then(|| file.try_clone()).transpose()?;
        let stream = RawFile { file, may_block, cancel: cancel.clone() };
        let input = Self { pipe, ..Self::counted(stream, plain) };
        input.progress.min_length.store(min_length, Ordering::Relaxed);
        Ok(input)
    }

    /// The bytes of a remote file.
    pub fn remote(path: &Path, remote: &Remote, cancel: &Cancel) -> Result<Self> {
        Ok(Self::counted(remote.read(path, cancel)?, None))
    }

    /// Fails if a file on disk was shorter when it was opened than the `listed` bytes.
    pub fn check_length(&self, listed: u64) -> Result<()> {
        match self.progress.min_length.load(Ordering::Relaxed) {
            length if length < listed => Err(has_shrunk(listed, length)),
            _ => Ok(()),
        }
    }

    /// Reads a file that [`into_file`](Self::into_file) returned, from its start.
    pub fn from_file(file: File) -> Self {
        Self::counted(AtOffset(file, 0), None)
    }

    /// Reads bytes from memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self::counted(Cursor::new(bytes), None)
    }

    fn counted(stream: impl Read + Send + 'static, plain: Option<File>) -> Self {
        let progress = Arc::<Progress>::default();
        let stream = Box::new(Counted(stream, Arc::clone(&progress)));
        Self { stream, progress, plain, pipe: None, is_interactive: false }
    }

    /// Marks an input whose writer may wait for the answers to its lines before it writes more.
    #[must_use]
    pub fn interactive(self, is_interactive: bool) -> Self {
        Self { is_interactive, ..self }
    }

    /// Whether `read` holds a whole line, and this is an interactive pipe that has no more for now.
    pub fn is_idle_after(&self, read: &[u8]) -> io::Result<bool> {
        Ok(self.is_interactive && is_idle_after(self.pipe.as_ref(), read)?)
    }

    /// Replaces the stream. `changed` says that the new one gives other bytes than the old one.
    fn with_stream(self, stream: Stream, changed: bool) -> Self {
        let (plain, pipe) = if changed { (None, None) } else { (self.plain, self.pipe) };
        Self { stream, plain, pipe, ..self }
    }

    fn take_stream(&mut self) -> Stream {
        std::mem::replace(&mut self.stream, Box::new(io::empty()))
    }

    /// Decompresses the input if it is gzip or zstd.
    pub fn decompressed(self) -> Result<Self> {
        self.decompressed_on(1)
    }

    /// As [`decompressed`](Self::decompressed), on up to so many threads for a local file.
    pub fn decompressed_on(mut self, threads: usize) -> Result<Self> {
        let first = decode::peek(&mut self.stream, 4, |_| Ok(false))?;
        let Some(codec) = Codec::of(&first) else { return Ok(self) };
        let stored = self.take_stream();
        let stream = match (codec, self.plain.as_ref().filter(|_| threads > 1)) {
            (Codec::Gzip, None) => compression::gzip(stored),
            (Codec::Zstd, None) => compression::zstd(stored)?,
            (Codec::Gzip, Some(file)) => {
                parallel::gzip(stored, file, threads, Arc::clone(&self.progress.guess))?
            }
            (Codec::Zstd, Some(_)) => parallel::zstd(stored, threads)?,
        };
        Ok(self.with_stream(stream, true))
    }

    /// Pipes the input through the shell command `text`, which gets `path` as `$1`. Reading fails
    /// if the command is idle for `timeout`.
    pub fn piped(
        self,
        text: &str,
        path: &Path,
        timeout: Duration,
        cancel: &Cancel,
    ) -> Result<Self> {
        let (role, timeout_key) = ("pipe_command", "dataset.pipe_timeout");
        let spec = CommandSpec { role, text: text.to_owned(), timeout, timeout_key };
        let stream = Box::new(Piped::start(&spec, path, Some(self.stream), cancel)?);
        Ok(Self { stream, plain: None, pipe: None, ..self })
    }

    /// Decodes UTF-16 and Hadoop's codecs to UTF-8, and refuses binary data.
    pub fn text(mut self) -> Result<Self> {
        let first = self.peek(decode::SNIFF_BYTES)?;
        let (stream, was_decoded) = decode::as_text(self.take_stream(), &first)?;
        Ok(self.with_stream(stream, was_decoded))
    }

    /// The local file, if the stream gives its bytes unchanged.
    pub fn plain(&self) -> Option<&File> {
        self.plain.as_ref()
    }

    /// Continues at this offset of the [`plain`](Self::plain) file, if there is one.
    pub fn move_to(&mut self, offset: u64) -> Result<()> {
        if let Some(file) = &self.plain {
            self.progress.position.store(offset, Ordering::Relaxed);
            self.stream =
                Box::new(Counted(AtOffset(file.try_clone()?, offset), Arc::clone(&self.progress)));
        }
        Ok(())
    }

    /// Returns up to `count` bytes from the start without consuming them.
    pub fn peek(&mut self, count: usize) -> Result<Vec<u8>> {
        let pipe = if self.is_interactive { self.pipe.as_ref() } else { None };
        Ok(decode::peek(&mut self.stream, count, |read| is_idle_after(pipe, read))?)
    }

    /// The input as a seekable file. Unless it is [`plain`](Self::plain), that is a temporary copy.
    pub fn into_file(mut self) -> Result<File> {
        if let Some(file) = self.plain {
            return Ok(file);
        }
        let (folder, mut buffer) = (std::env::temp_dir(), vec![0; 256 << 10]);
        let mut file = tempfile::tempfile().cannot("keep a copy in TMPDIR,", &folder)?;
        while let count @ 1.. = self.stream.read(&mut buffer)? {
            file.write_all(&buffer[..count]).cannot("keep a copy in TMPDIR,", &folder)?;
        }
        Ok(file)
    }

    /// How many bytes have been read, counted before any decompression.
    pub fn position(&self) -> u64 {
        let Progress { position, guess, .. } = &*self.progress;
        position.load(Ordering::Relaxed).max(guess.load(Ordering::Relaxed))
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}

fn is_idle_after(pipe: Option<&File>, read: &[u8]) -> io::Result<bool> {
    /// A writer that is not waiting for an answer writes more within this time.
    const WAIT: Duration = Duration::from_millis(1);
    let Some(pipe) = pipe else { return Ok(false) };
    Ok(read.contains(&b'\n') && !wait_for(&mut [PollFd::new(pipe, PollFlags::IN)], WAIT)?)
}

struct Counted<R>(R, Arc<Progress>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, Progress { position, min_length, .. }) = (self.0.read(buffer)?, &*self.1);
        let before = position.fetch_add(count as u64, Ordering::Relaxed);
        let min_length = min_length.load(Ordering::Relaxed);
        if count == 0 && !buffer.is_empty() && before < min_length {
            return Err(io::Error::other(has_shrunk(min_length, before)));
        }
        Ok(count)
    }
}

fn has_shrunk(had: u64, found: u64) -> Error {
    let problem = format!(
        "the file has changed during the run: it had {had} bytes, and ended after {found}; run again once nothing rewrites it"
    );
    Error::new(ErrorKind::Io, problem)
}

/// Reads a file at an offset of its own, because clones of a `File` share one offset.
struct AtOffset(File, u64);

impl Read for AtOffset {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|count| self.1 += *count as u64)
    }
}

struct RawFile {
    file: File,
    may_block: bool,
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
                read => return read,
            }
        }
    }
}
