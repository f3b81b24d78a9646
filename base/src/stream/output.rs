//! Writing a file, local or remote, directly or through a converter command.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;

use super::command::{CommandSpec, ShellCommand, StdinPipe};
use super::copier::OutputCopier;
use super::remote::Writer;
use super::s3::Upload;
use super::{Remote, TICK, is_transient, wait_for};
use crate::cancel::Cancel;
use crate::error::{Error, ErrorKind, IoContext, Result};

const LOCK_ATTEMPTS: usize = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// A locked file that is written in segments. If it has a converter command, each segment goes
/// through a new process of it, so that the file is valid at the end of every segment.
pub struct Output {
    path: PathBuf,
    file: File,
    regular: bool,
    /// The length that a regular file has unless another process has changed it.
    expected: Arc<AtomicU64>,
    /// What the bytes go through: a converter, a remote system's client, or both.
    converter: Option<CommandSpec>,
    /// The bytes written to a remote file, whose length cannot be queried.
    sent: Option<u64>,
    /// Where the bytes go in place of the file, with the built-in client of S3.
    upload: Option<Arc<Mutex<Upload>>>,
    has_begun: bool,
    running: Option<Converter>,
    cancel: Cancel,
}

struct Converter {
    command: ShellCommand,
    stdin: StdinPipe,
    /// Only for a regular file or an upload. It is declared after the command, which must be dropped first.
    _copier: Option<OutputCopier>,
}

impl Output {
    /// Opens or creates `path` without changing it, and keeps other runs out of it.
    pub fn open(path: &Path, cancel: &Cancel) -> Result<Self> {
        let mut options = File::options();
        options.append(true).create(true).custom_flags(OFlags::NONBLOCK.bits() as i32);
        let file = options.open(path).cannot("create", path)?;
        let regular = file.metadata().cannot("create", path)?.is_file();
        if regular && !try_lock(&file) {
            return Err(Error::config(format!(
                "another run is writing {}; give each run its own folder",
                path.display()
            )));
        }
        Ok(Self {
            path: path.to_owned(),
            expected: Arc::new(file.metadata().cannot("create", path)?.len().into()),
            file,
            regular,
            converter: None,
            sent: None,
            upload: None,
            has_begun: false,
            running: None,
            cancel: cancel.clone(),
        })
    }

    /// A remote file, which can take only one segment. It is not created unless that begins.
    pub fn remote(path: &Path, remote: &Remote, cancel: &Cancel) -> Result<Self> {
        let mut output = Self::open(Path::new("/dev/null"), cancel)?;
        (output.path, output.sent) = (path.into(), Some(0));
        match remote.writer(path, cancel)? {
            Writer::Command(client) => output.converter = Some(client),
            Writer::S3(upload) => output.upload = Some(Arc::new(Mutex::new(*upload))),
        }
        Ok(output)
    }

    /// Sends everything through the shell command `line`, which may be idle for `timeout` at most.
    pub fn convert_with(&mut self, line: &str, timeout: Duration) -> Result<()> {
        // The command may share this descriptor, and expects writes that block.
        rustix::io::ioctl_fionbio(&self.file, false)
            .map_err(io::Error::from)
            .cannot("write", &self.path)?;
        let text = match &self.converter {
            // A shell without `pipefail` would hide the converter's failure, and so must refuse.
            Some(client) => format!("set -o pipefail; ({line}\n) | ({}\n)", client.text),
            None => line.to_owned(),
        };
        let (role, timeout_key) = ("converter", "dump.converter_timeout");
        self.converter = Some(CommandSpec { role, text, timeout, timeout_key });
        Ok(())
    }

    /// The file's length in bytes; for a remote file, before any converter.
    pub fn length(&self) -> Result<u64> {
        Ok(self.sent.unwrap_or(self.file.metadata().cannot("read", &self.path)?.len()))
    }

    /// Up to `count` bytes before the offset `end`. `None` if the file is shorter or not regular.
    pub fn bytes_before(&self, end: u64, count: u64) -> Result<Option<Vec<u8>>> {
        if !self.regular || self.length()? < end {
            return Ok(None);
        }
        let mut bytes = vec![0; count.min(end) as usize];
        let read = |file: File| file.read_exact_at(&mut bytes, end.saturating_sub(count));
        File::open(&self.path).and_then(read).cannot("read", &self.path).map(|()| Some(bytes))
    }

    /// Truncates a regular file to `length` bytes.
    pub fn truncate(&mut self, length: u64) -> Result<()> {
        if self.regular {
            self.file.set_len(length).cannot("truncate", &self.path)?;
            self.file.seek(SeekFrom::End(0)).cannot("truncate", &self.path)?;
            self.expected.store(length, Ordering::Release);
        }
        Ok(())
    }

    /// Whether any segment has begun.
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Starts the converter, unless there is none or it is running.
    pub fn begin_segment(&mut self) -> Result<()> {
        self.has_begun = true;
        if let (Some(spec), None) = (&self.converter, &self.running) {
            let start = || -> Result<Converter> {
                let (stdin, from) = StdinPipe::new()?;
                let (mut file, upload) = (self.file.try_clone()?, self.upload.clone());
                let (copier, to) = if self.regular || upload.is_some() {
                    let write = move |bytes: &[u8]| match &upload {
                        Some(upload) => upload.lock().write(bytes),
                        None => Ok(file.write_all(bytes)?),
                    };
                    let expected = Arc::clone(&self.expected);
                    let (copier, to) =
                        OutputCopier::start(write, &self.path, expected, &self.cancel)?;
                    (Some(copier), to)
                } else {
                    (None, file.into())
                };
                let command = ShellCommand::start(spec, &self.path, from, to)?;
                Ok(Converter { command, stdin, _copier: copier })
            };
            self.running = Some(start().cannot("write", &self.path)?);
        }
        Ok(())
    }

    /// Writes all of `bytes`.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.begin_segment()?;
        self.sent = self.sent.map(|sent| sent + bytes.len() as u64);
        let written = match (&mut self.running, &self.upload) {
            (Some(converter), _) => converter.write(bytes, &self.cancel),
            (None, Some(upload)) => upload.lock().write(bytes),
            (None, None) => write_file(&self.file, bytes, &self.cancel)
                .map(|()| _ = self.expected.fetch_add(bytes.len() as u64, Ordering::Release)),
        };
        self.explain(written)
    }

    /// Fails if the converter has ended before its input.
    pub fn check(&mut self) -> Result<()> {
        let Some(converter) = &mut self.running else { return Ok(()) };
        let checked = converter.check(&self.cancel);
        self.explain(checked)
    }

    /// Adds the file's name to an error. An earlier failure of the run, such as the copier's, is
    /// returned instead, because it is the real cause.
    fn explain(&self, outcome: Result<()>) -> Result<()> {
        self.cancel.check().and(outcome.cannot("write", &self.path))
    }

    /// Ends the converter's input without waiting for it, so that several can finish at once.
    pub fn close_input(&mut self) {
        if let Some(converter) = &mut self.running {
            converter.stdin.close();
        }
    }

    /// Waits for the converter to succeed. The next write starts a new segment.
    pub fn end_segment(&mut self) -> Result<()> {
        if let Some(converter) = self.running.take() {
            let finished = converter.finish(&self.expected, &self.cancel);
            self.explain(finished)?;
        }
        if self.has_begun
            && let Some(upload) = self.upload.take()
        {
            self.explain(upload.lock().finish())?;
        }
        self.check_untouched().cannot("write", &self.path)
    }

    /// Fails if another process has removed or replaced the file, or changed its length.
    fn check_untouched(&self) -> Result<()> {
        if !self.regular {
            return Ok(());
        }
        let (own, expected) = (self.file.metadata()?, self.expected.load(Ordering::Acquire));
        let change = match self.path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => "removed it".to_owned(),
            Err(error) => return Err(error.into()),
            Ok(named) if named.ino() != own.ino() => "replaced it".to_owned(),
            Ok(_) if own.len() == expected => return Ok(()),
            Ok(_) => {
                format!("left it with {} bytes of the {expected} that were written", own.len())
            }
        };
        let problem = format!("another process has {change}; keep others away from a run's files");
        Err(Error::new(ErrorKind::Io, problem))
    }

    /// Waits until what was written is on the disk.
    pub fn sync(&self) -> Result<()> {
        if self.regular { self.file.sync_data().cannot("write", &self.path) } else { Ok(()) }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.running = None;
        // Closing is not enough while another thread's new child briefly shares the descriptor.
        let _ = self.file.unlock();
    }
}

/// Locks a file, and returns false if the lock is taken. On a file system without locks it
/// returns true.
pub fn try_lock(file: &File) -> bool {
    // Retry, because a child that a killed run had forked holds the lock until it calls `exec`.
    for _ in 0..LOCK_ATTEMPTS {
        match file.try_lock() {
            Err(std::fs::TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
            _ => return true,
        }
    }
    false
}

fn write_file(mut file: &File, mut bytes: &[u8], cancel: &Cancel) -> Result<()> {
    let mut last_progress = Instant::now();
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(io::Error::from(io::ErrorKind::WriteZero).into()),
            Ok(count) => (bytes, last_progress) = (&bytes[count..], Instant::now()),
            Err(error) if is_transient(&error) => {
                cancel.check_idle("its reader", last_progress)?;
                wait_for(&mut [PollFd::new(file, PollFlags::OUT)], TICK)?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

impl Converter {
    fn write(&mut self, mut bytes: &[u8], cancel: &Cancel) -> Result<()> {
        let mut last_progress = Instant::now();
        while !bytes.is_empty() {
            let sent = self.stdin.try_write(bytes)?;
            bytes = &bytes[sent..];
            if sent > 0 {
                last_progress = Instant::now();
                continue;
            }
            cancel.check_idle("its converter", last_progress)?;
            self.check(cancel)?;
            self.command.check_idle(last_progress)?;
            self.command.wait_for([self.stdin.writable()])?;
        }
        Ok(())
    }

    fn check(&mut self, cancel: &Cancel) -> Result<()> {
        if !self.command.has_exited()? {
            return Ok(());
        }
        self.command.finish(cancel, |_| Ok(()))?;
        Err(self.stopped_early())
    }

    fn finish(mut self, copied: &AtomicU64, cancel: &Cancel) -> Result<()> {
        self.stdin.close();
        let (mut seen, mut last_progress) = ((0, 0), Instant::now());
        self.command.finish(cancel, |command| {
            let now = (self.stdin.unread()?, copied.load(Ordering::Acquire));
            if now != seen {
                (seen, last_progress) = (now, Instant::now());
            }
            cancel.check_idle("its converter", last_progress)?;
            command.check_idle(last_progress)
        })?;
        if self.stdin.unread()? > 0 { Err(self.stopped_early()) } else { Ok(()) }
    }

    fn stopped_early(&self) -> Error {
        self.command.error("exited before the end of its input, so rows would be lost")
    }
}
