//! The files of a dataset: finding them, and opening them.

mod data;
mod delta;
mod fingerprint;
mod local;
mod periods;
mod remote;
mod tables;

use std::collections::HashSet;
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};

use oxteam_base::config::require;
use oxteam_base::stream::{Input, Remote, STDIN, StorageDesc, duration_of};
use oxteam_base::{Cancel, Error, Result};
use parking_lot::Mutex;

pub use self::data::Data;
pub(crate) use self::data::{EMPTY_FRAME, check_for_frame};
pub use self::fingerprint::{Fingerprint, Fingerprinter};
pub use self::periods::{
    Period, PeriodFolders, compare_periods, is_written_like, missing_periods, stamp_files,
};
use self::tables::LakeTables;
use crate::parse::DataFrame;
use crate::schema::{DatasetDesc, Format};

const WILDCARDS: [char; 3] = ['*', '?', '['];

pub(crate) struct DataFile {
    pub path: PathBuf,
    /// The stored size in bytes, if it is known.
    pub size: Option<u64>,
    /// It is standard input or a pipe, which gives its bytes only once.
    pub is_stream: bool,
    /// The temporary copy of a stream that is read more than once.
    copy: Mutex<Option<File>>,
    /// The data frame that stands in for a file, whose `path` is then only a name.
    pub frame: Option<DataFrame>,
}

impl DataFile {
    pub fn new(path: PathBuf, size: Option<u64>, is_stream: bool) -> Self {
        Self { path, size, is_stream, copy: Mutex::default(), frame: None }
    }

    pub fn of_frame(frame: &DataFrame, name: &str) -> Self {
        let size = frame.bytes_per_row() * frame.rows() as u64;
        Self { frame: Some(frame.clone()), ..Self::new(name.into(), Some(size), false) }
    }

    /// The same file, to be opened anew.
    pub fn again(&self) -> Self {
        Self {
            frame: self.frame.clone(),
            ..Self::new(self.path.clone(), self.size, self.is_stream)
        }
    }

    /// A file that is read through this handle, even if its path has been replaced.
    pub fn opened(path: PathBuf, file: File) -> Self {
        Self { copy: Mutex::new(Some(file)), ..Self::new(path, None, false) }
    }

    fn local(path: PathBuf) -> Self {
        let size = path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
        Self::new(path, size, size.is_none())
    }

    /// Opens the file, decompressed and through any `pipe_command`. With `rereads`, a stream is
    /// first copied to a temporary file, which later calls read. Up to so many `threads` decompress.
    /// A data frame has no bytes.
    pub fn open(
        &self,
        desc: &DatasetDesc,
        storage: &StorageDesc,
        (rereads, threads): (bool, usize),
        cancel: &Cancel,
    ) -> Result<Input> {
        if self.frame.is_some() {
            return Ok(Input::from_bytes(Vec::new()));
        }
        let mut copy = self.copy.lock();
        if self.is_stream && rereads && copy.is_none() {
            *copy = Some(Input::open(&self.path, storage, cancel)?.into_file()?);
        }
        let stored = match &*copy {
            Some(copy) => Input::from_file(copy.try_clone()?),
            None => Input::open(&self.path, storage, cancel)?,
        };
        match &desc.pipe_command {
            Some(line) => stored.decompressed_on(threads)?.piped(
                line,
                &self.path,
                duration_of(desc.pipe_timeout),
                cancel,
            ),
            None => stored.decompressed_on(threads),
        }
    }

    pub fn cannot_read(&self, error: Error) -> Error {
        error.context(format!("cannot read {self}"))
    }

    /// Names one of its lines, or one of its rows in a columnar format, for a message.
    pub fn locate(&self, line: u64, format: Format) -> String {
        let between = if format.is_columnar() || self.frame.is_some() { ", row " } else { ":" };
        format!("{self}{between}{line}")
    }
}

impl fmt::Display for DataFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.path == Path::new(STDIN) {
            f.write_str("<stdin>")
        } else {
            self.path.display().fmt(f)
        }
    }
}

/// Expands each entry in turn; the files of one entry come in the byte order of their paths. Error
/// keys are relative to `[dataset]`.
pub(crate) fn resolve(
    entries: &[PathBuf],
    storage: &StorageDesc,
    cancel: &Cancel,
) -> Result<Vec<DataFile>> {
    let problem = "the file list is empty; give files, folders or glob patterns";
    require(!entries.is_empty(), "files", problem)?;
    let (mut files, mut tables) = (Vec::new(), LakeTables::new(storage, cancel));
    for (index, entry) in entries.iter().enumerate() {
        let found = expand(entry, &mut tables, storage, cancel);
        files.extend(found.map_err(|error| error.at(format!("files[{index}]")))?);
    }
    let mut seen = HashSet::new();
    let mut repeated = files.iter().filter(|file| !seen.insert(&file.path)).peekable();
    if let Some(twice) = repeated.peek() {
        tracing::warn!("{twice} is listed more than once, and so is read more than once");
    }
    if let Some(stream) = repeated.find(|file| file.is_stream) {
        return Err(Error::config(format!("{stream} can be listed only once")).at("files"));
    }
    Ok(files)
}

fn expand(
    entry: &Path,
    tables: &mut LakeTables<'_>,
    storage: &StorageDesc,
    cancel: &Cancel,
) -> Result<Vec<DataFile>> {
    let files = match Remote::of(entry, storage) {
        Some(client) => remote::expand(entry, &client, tables, storage, cancel)?,
        None if entry == Path::new(STDIN) => vec![DataFile::new(entry.to_owned(), None, true)],
        None => local::expand(entry)?.into_iter().map(DataFile::local).collect(),
    };
    let mut files = tables.current_files(entry, files)?;
    if files.is_empty() {
        return Err(Error::config(format!("no file matches {}", entry.display())));
    }
    files.sort_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
    // `**` matches a folder and also what is in it.
    files.dedup_by(|a, b| a.path == b.path);
    Ok(files)
}

/// Spark's rule for files that hold no data. It covers `_SUCCESS`, `_temporary`, `.part-0.crc` and
/// a file that `hadoop fs -put` is still writing, but not a partition such as `_day=1`.
fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b".")
        || (name.starts_with(b"_") && !name.contains(&b'='))
        || name.ends_with(b"._COPYING_")
}

fn has_hidden_part(path: &Path) -> bool {
    path.iter().any(|name| is_hidden(Path::new(name)))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn folders_and_globs_expand_in_order_without_markers() {
        let temp = tempfile::tempdir().unwrap();
        let root = temp.path().join("odd [name]");
        fs::create_dir_all(root.join("day2")).unwrap();
        fs::create_dir_all(root.join("_temporary")).unwrap();
        fs::create_dir_all(root.join("_day=1")).unwrap();
        let markers = ["_SUCCESS", ".a.crc", "_temporary/c", "d._COPYING_", "_day=1/_SUCCESS"];
        for name in ["b", "a", "day2/c", "_day=1/e"].into_iter().chain(markers) {
            fs::write(root.join(name), "").unwrap();
        }
        let names = |entries: &[&str]| {
            let entries: Vec<_> = entries.iter().map(|entry| root.join(entry)).collect();
            let files = resolve(&entries, &StorageDesc::default(), &Cancel::default())?;
            let name =
                |file: &DataFile| file.path.strip_prefix(&root).unwrap().display().to_string();
            Ok::<_, Error>(files.iter().map(name).collect::<Vec<_>>())
        };
        assert_eq!(names(&[""]).unwrap(), ["_day=1/e", "a", "b", "day2/c"]);
        assert_eq!(names(&["**/*"]).unwrap(), ["_day=1/e", "a", "b", "day2/c"]);
        assert_eq!(names(&["*/c", "?", "_SUCCESS"]).unwrap(), ["day2/c", "a", "b", "_SUCCESS"]);
        assert_eq!(names(&["_day=*"]).unwrap(), ["_day=1/e"]);
        assert_eq!(names(&["a", "z*"]).unwrap_err().key(), Some("files[1]"));
        assert!(names(&["missing"]).unwrap_err().to_string().contains("No such file"));
        assert!(names(&[]).unwrap_err().to_string().contains("empty"));
    }
}
