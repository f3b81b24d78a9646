//! The file that skipped rows go to.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use oxteam_base::stream::Output;
use oxteam_base::{Cancel, Error, IoContext, Result};
use parking_lot::Mutex;

const HEADER: &[u8] = b"file\tline\tcomplaint\trow\n";

/// A TSV file of bad rows that all datasets of a trainer share. Its first row creates it.
pub struct Rejects {
    path: PathBuf,
    cleared: Mutex<bool>,
    written: AtomicBool,
}

impl Rejects {
    /// Does not touch the file yet.
    pub fn new(path: PathBuf) -> Self {
        Self { path, cleared: Mutex::new(false), written: AtomicBool::new(false) }
    }

    /// The file, if any row went to it.
    pub fn written(&self) -> Option<&Path> {
        self.written.load(Ordering::Relaxed).then_some(&self.path)
    }

    /// Refuses to replace an input, or any file that is not an earlier run's rejects.
    pub(crate) fn check<'a>(&self, mut inputs: impl Iterator<Item = &'a Path>) -> Result<()> {
        let Ok(own) = self.path.canonicalize() else { return Ok(()) };
        let refuse = |what: &str| {
            let problem = format!("{} {what}; name another file", self.path.display());
            Err(Error::config(problem).at("rejects"))
        };
        let same_name = |input: &Path| input.file_name() == own.file_name() || input.is_symlink();
        if inputs.any(|input| same_name(input) && input.canonicalize().is_ok_and(|it| it == own)) {
            return refuse("is among the input files");
        }
        let mut start = Vec::new();
        if own.is_file() {
            let read = |file: File| file.take(HEADER.len() as u64).read_to_end(&mut start);
            File::open(&own).and_then(read).cannot("read", &self.path)?;
        }
        if own.is_dir() {
            return refuse("is a folder");
        }
        if HEADER.starts_with(&start) {
            Ok(())
        } else {
            refuse("exists, and holds no rejected rows")
        }
    }

    /// The file's path, whether or not it exists.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file's name in its folder.
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Syncs the file, and returns its length.
    pub fn sync(&self) -> Result<u64> {
        let Some(file) = self.written().filter(|path| path.is_file()) else { return Ok(0) };
        let sync = |file: File| file.sync_data().and_then(|()| file.metadata());
        Ok(File::open(file).and_then(sync).cannot("write", file)?.len())
    }

    /// Continues an earlier run's file, which is truncated to `length`, or removed if that is 0.
    pub fn resume(&self, length: u64) -> Result<()> {
        let (path, is_intact) = (&self.path, |it: fs::Metadata| it.is_file() && it.len() >= length);
        if length > 0 && path.metadata().is_ok_and(is_intact) {
            let file = File::options().write(true).open(path);
            file.and_then(|file| file.set_len(length)).cannot("cut", path)?;
            *self.cleared.lock() = true;
            self.written.store(true, Ordering::Relaxed);
            return Ok(());
        } else if length > 0 {
            tracing::warn!("{} has lost the bad rows before the checkpoint", path.display());
        }
        self.check([].into_iter()).and_then(|()| self.clear())
    }

    /// Removes an earlier run's file, once.
    pub(crate) fn clear(&self) -> Result<()> {
        let mut cleared = self.cleared.lock();
        if !*cleared && self.path.is_file() {
            fs::remove_file(&self.path).cannot("remove", &self.path)?;
        }
        *cleared = true;
        Ok(())
    }

    /// Appends lines that [`push_line`] made.
    pub(crate) fn append(&self, lines: &[u8], cancel: &Cancel) -> Result<()> {
        let _one_writer = self.cleared.lock();
        let first = !self.written.swap(true, Ordering::Relaxed);
        if first && let Some(folder) = self.path.parent() {
            fs::create_dir_all(folder).cannot("create the folder of", &self.path)?;
        }
        let mut output = Output::open(&self.path, cancel)?;
        output.write(if first { HEADER } else { b"" })?;
        output.write(lines)
    }
}

/// Appends one line of the file. The row's text is the last cell, so its tabs need no escaping.
pub(crate) fn push_line(lines: &mut Vec<u8>, [file, line, error]: [&str; 3], row: &[u8]) {
    let mut push = |text: &[u8], end: u8| {
        for byte in text {
            match byte {
                b'\n' => lines.extend(br"\n"),
                b'\t' if end == b'\t' => lines.extend(br"\t"),
                _ => lines.push(*byte),
            }
        }
        lines.push(end);
    };
    [file, line, error].into_iter().for_each(|cell| push(cell.as_bytes(), b'\t'));
    push(row, b'\n');
}
