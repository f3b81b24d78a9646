//! Fingerprints of the data, by which a resumed run knows that its rows are still the same.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use oxteam_base::stream::{StorageDesc, scheme_of};
use oxteam_base::{Cancel, Error, IoContext, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::files::{DataFile, resolve};
use crate::parse::Row;

/// Files are hashed whole if they all fit in this many bytes, and else in evenly spaced pieces.
const BUDGET: u64 = 256 << 20;
const PIECE: u64 = 64 << 10;

/// A job that fingerprints a dataset. It reads the files, so it is run only when needed.
pub type Fingerprinter = Box<dyn FnOnce(&Cancel) -> Result<Vec<Fingerprint>> + Send + Sync>;

/// The fingerprint of one file, or of an application's rows.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Fingerprint {
    /// The file's name without its folder, so that the data may move.
    name: String,
    size: Option<u64>,
    hash: Option<u64>,
    /// The time of the last change in seconds since 1970. It is kept only if the hash skips bytes.
    modified: Option<i64>,
}

impl Fingerprint {
    /// Those of the files that some entries of a config name, which must be there to read again.
    pub fn of_entries(entries: &[PathBuf], storage: &StorageDesc) -> Result<Vec<Self>> {
        let cancel = Cancel::default();
        let files =
            if entries.is_empty() { Vec::new() } else { resolve(entries, storage, &cancel)? };
        if let Some(stream) = files.iter().find(|file| file.is_stream) {
            return Err(Error::config(format!(
                "{stream} can be read only once; save it to a file"
            )));
        }
        Self::of_files(&files, &cancel)
    }

    pub(crate) fn of_files(files: &[DataFile], cancel: &Cancel) -> Result<Vec<Self>> {
        let total: u64 = files.iter().filter_map(|file| file.size).sum();
        let stride = PIECE * total.div_ceil(BUDGET).max(1);
        let of_file = |file| Self::of_file(file, stride, cancel);
        files.iter().map(|file| of_file(file).cannot("read", &file.path)).collect()
    }

    fn of_file(file: &DataFile, stride: u64, cancel: &Cancel) -> Result<Self> {
        if let Some(frame) = &file.frame {
            return Ok(Self {
                name: file.to_string(),
                hash: Some(frame.hash()),
                ..Self::default()
            });
        }
        // A shell gives its pipes other names in each run, such as `/dev/fd/63`.
        let name = if file.is_stream { None } else { file.path.file_name() };
        let name = name.map_or("a pipe".into(), |name| name.to_string_lossy().into_owned());
        let fingerprint = Self { name, size: file.size, ..Self::default() };
        let (Some(size), None) = (file.size, scheme_of(&file.path)) else { return Ok(fingerprint) };
        let (input, mut hash, mut bytes) =
            (File::open(&file.path)?, Xxh3::new(), vec![0; PIECE as usize]);
        for start in (0..size).step_by(stride as usize) {
            cancel.check()?;
            let piece = &mut bytes[..PIECE.min(size - start) as usize];
            input.read_exact_at(piece, start)?;
            hash.update(piece);
        }
        let modified = (stride > PIECE && size > PIECE).then_some(input.metadata()?.mtime());
        Ok(Self { hash: Some(hash.digest()), modified, ..fingerprint })
    }

    pub(crate) fn of_rows(rows: &[Row]) -> Self {
        let hash = rows.iter().fold(0, |hash, row| row.hash(hash));
        Self { name: "the application's rows".to_owned(), hash: Some(hash), ..Self::default() }
    }

    pub(crate) fn of_table(on: &str, hash: u64) -> Self {
        Self { name: format!("the table joined on `{on}`"), hash: Some(hash), ..Self::default() }
    }

    /// Fails with a description of the first difference.
    pub fn compare(before: &[Self], now: &[Self]) -> Result<()> {
        let absent_from = |all: &[Self], fingerprint: &Self| {
            all.iter().all(|other| other.name != fingerprint.name)
        };
        for place in 0..before.len().max(now.len()) {
            let change = match (before.get(place), now.get(place)) {
                (Some(old), Some(new)) if old.name == new.name => match (old.size, new.size) {
                    (Some(was), Some(is)) if was != is => {
                        format!("{} had {was} bytes, and has {is}", new.name)
                    }
                    _ if old.hash.zip(new.hash).is_some_and(|(old, new)| old != new) => {
                        format!("the content of {} is not the same", new.name)
                    }
                    _ => continue,
                },
                (Some(old), new) if new.is_none() || absent_from(now, old) => {
                    format!("{} is gone", old.name)
                }
                (old, Some(new)) if old.is_none() || absent_from(before, new) => {
                    format!("{} is new", new.name)
                }
                _ => "the files come in another order".to_owned(),
            };
            return Err(Error::config(format!("the data has changed: {change}")));
        }
        if let Some((_, new)) =
            before.iter().zip(now).find(|(old, new)| old.modified != new.modified)
        {
            tracing::warn!(
                "{} has been written or copied since the checkpoint; only its size and samples of it were compared",
                new.name
            );
        }
        Ok(())
    }
}
