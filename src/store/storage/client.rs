//! Whole files to and from another system. Unlike a stream, such a transfer can be tried again.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error as _;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use oxteam_base::stream::{Input, Output, Remote, split_remote};
use oxteam_base::{Cancel, Error, ErrorKind, IoContext, Result, Subscription};

use crate::store::format::{MANIFEST, MODEL_FILE};

/// The waits before a command that has failed is run again. The client of S3 has its own.
const PAUSES: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(2)];
const CHUNK_BYTES: usize = 1 << 20;

/// The files below a folder, by their paths from it, each with its size if the client gives that.
pub(crate) struct Listing(pub BTreeMap<String, Option<u64>>);

impl Listing {
    pub fn has(&self, file: &str) -> bool {
        self.0.contains_key(file)
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The files and folders that are directly in it.
    pub fn names(&self) -> BTreeSet<&str> {
        self.files().filter_map(|file| file.split('/').next()).collect()
    }

    /// The folders in it that have a manifest.
    pub fn saves(&self) -> impl Iterator<Item = &str> {
        self.files().filter_map(|file| Some(file.split_once('/').filter(|it| it.1 == MANIFEST)?.0))
    }
}

pub(crate) struct Client {
    remote: Remote,
    cancel: Cancel,
    _follows_run: Subscription,
}

impl Client {
    pub(super) fn new(remote: Remote, cancel: &Cancel) -> Self {
        let (cancel, _follows_run) = cancel.patient_child();
        Self { remote: remote.replacing(), cancel, _follows_run }
    }

    pub fn check_writable(&self) -> Result<()> {
        self.remote.check_writable()
    }

    /// A command's last failure becomes an I/O error, as a save on this machine would have had.
    fn retried<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let mut pauses = PAUSES.into_iter();
        loop {
            match (attempt(), pauses.next()) {
                (Err(error), Some(pause)) if error.kind() == ErrorKind::Command => {
                    tracing::warn!("{error}; trying again");
                    let _ = self.cancel.closed().recv_timeout(pause);
                    self.cancel.check()?;
                }
                (Err(error), None) if error.kind() == ErrorKind::Command => {
                    return Err(Error::new(ErrorKind::Io, error.to_string()));
                }
                (outcome, _) => return outcome,
            }
        }
    }

    pub fn list(&self, folder: &Path) -> Result<Listing> {
        let text = folder.to_string_lossy();
        let start = format!("{}/", split_remote(&text).1.trim_end_matches('/'));
        // A client may answer a relative path with absolute ones.
        let below = |file: &Path| Some(split_remote(file.to_str()?).1.split_once(&start)?.1.into());
        let files = self.retried(|| self.remote.list_folder(folder, &self.cancel))?;
        Ok(Listing(files.iter().filter_map(|(file, size)| Some((below(file)?, *size))).collect()))
    }

    /// `None` if the file does not exist.
    pub fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        self.fetch(path, || Ok(Vec::new()))
    }

    /// Returns whether the file exists.
    pub fn download(&self, path: &Path, to: &Path) -> Result<bool> {
        let create = || File::create(to).cannot("keep a copy in TMPDIR,", to);
        Ok(self.fetch(path, create)?.is_some())
    }

    fn fetch<W: Write>(&self, path: &Path, new: impl Fn() -> Result<W>) -> Result<Option<W>> {
        let is_listed = || {
            let (folder, name) = (path.parent().unwrap_or(path), path.file_name());
            Ok::<_, Error>(self.list(folder)?.has(&name.unwrap_or_default().to_string_lossy()))
        };
        self.retried(|| {
            let mut to = new()?;
            let input = Input::remote(path, &self.remote, &self.cancel);
            let keep = |bytes: &[u8]| {
                to.write_all(bytes).map_err(|it| Error::from(it).context("its copy in TMPDIR"))
            };
            // Commands do not say why they fail, and some print nothing for a file that is missing.
            match input.and_then(|input| copy(input, keep)) {
                Err(error) if is_not_found(&error) => Ok(None),
                Err(error) if error.kind() == ErrorKind::Command && !is_listed()? => Ok(None),
                Ok(0) if !is_listed()? => Ok(None),
                copied => copied.cannot("read", path).map(|_| Some(to)),
            }
        })
    }

    pub fn create_folder(&self, folder: &Path) -> Result<()> {
        self.retried(|| self.remote.create_folder(folder, &self.cancel).cannot("create", folder))
    }

    /// Also makes the file's folder.
    pub fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.create_folder(path.parent().unwrap_or(path))?;
        self.retried(|| self.send(bytes, path))
    }

    pub fn upload(&self, file: &Path, to: &Path) -> Result<()> {
        self.retried(|| self.send(File::open(file).cannot("read", file)?, to))
    }

    fn send(&self, bytes: impl Read, to: &Path) -> Result<()> {
        let mut output = Output::remote(to, &self.remote, &self.cancel)?;
        output.begin_segment()?;
        copy(bytes, |bytes| output.write(bytes))?;
        output.end_segment()
    }

    pub fn remove(&self, path: &Path) -> Result<()> {
        self.retried(|| self.remote.remove(path, &self.cancel).cannot("remove", path))
    }

    /// Removes these files of a folder, with any manifest first, and the folder if it is then empty.
    pub fn remove_all<'a>(
        &self,
        folder: &Path,
        files: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let mut files = Vec::from_iter(files);
        files.sort_by_key(|file| !file.ends_with(MANIFEST) && !file.ends_with(MODEL_FILE));
        files.iter().try_for_each(|file| self.remove(&folder.join(file)))?;
        if !files.is_empty() {
            // It fails if there is more in the folder.
            let _ = self.remote.remove_empty_folder(folder, &self.cancel);
        }
        Ok(())
    }
}

fn is_not_found(error: &Error) -> bool {
    let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    source.is_some_and(|source| source.kind() == io::ErrorKind::NotFound)
}

/// Returns the number of bytes.
fn copy(mut from: impl Read, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
    let (mut buffer, mut total) = (vec![0; CHUNK_BYTES], 0);
    while let count @ 1.. = from.read(&mut buffer)? {
        write(&buffer[..count])?;
        total += count as u64;
    }
    Ok(total)
}
