//! One data file's entry in the cache folder.
//!
//! An entry is a header and then records, of which an empty one is the last. Its name is a hash of
//! the file's path and of how its rows are parsed. The header has a hash of the file's state, which
//! also seeds every checksum, together with the record's offset.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::{bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use oxteam_base::{Error, Result};
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::files::DataFile;
use crate::parse::partitions::Partitions;
use crate::schema::{DatasetDesc, Schema};
use crate::warning::Warning;

const MAGIC: u64 = u64::from_le_bytes(*b"oxcache\n");
/// Raise it when the layout changes, or when some text is parsed to other values than before.
const VERSION: u64 = 1;
/// So much of a file's start and end is hashed, since its times may be too coarse to show a change.
const SAMPLE: u64 = 64 << 10;

/// The magic, the version and the key. Before a record: its length, and checksums of that and of it.
type Header = [u64; 3];
const HEADER: u64 = size_of::<Header>() as u64;

pub(super) struct Entry {
    path: PathBuf,
    source: PathBuf,
    /// What the name is a hash of, as a hash.
    name: u128,
    key: u64,
}

impl Entry {
    pub fn of(folder: &Path, schema: &Schema, file: &DataFile) -> Result<Self> {
        let (source, mut hash) = (file.path.canonicalize()?, Xxh3::new());
        let fields: Vec<_> =
            schema.fields.iter().map(|it| (&it.heading, &it.kind, it.optional)).collect();
        // The rules decide which rows keep their text. Unlike JSON, `Debug` shows every float.
        let parsing = (
            parsing_keys(&schema.desc),
            &schema.rules,
            schema.is_scored,
            fields,
            Partitions::of(&file.path),
        );
        hash.update(format!("{:?}", (env!("CARGO_PKG_VERSION"), &source, parsing)).as_bytes());
        let name = hash.digest128();
        // Lists of data files leave out names that start with an underscore.
        let path = folder.join(format!("_{name:032x}.cache"));
        Ok(Self { key: key_of(&source, name, file.size)?, path, source, name })
    }

    /// `None` unless there is an entry for the file as it is now.
    pub fn open(&self) -> Option<EntryReader> {
        let (file, mut header) = (File::open(&self.path).ok()?, Header::default());
        // With a header that is cut short, reading the first record fails too.
        let is_current = read_at(&file, bytes_of_mut(&mut header), 0).is_err()
            || header == [MAGIC, VERSION, self.key];
        if !is_current {
            tracing::info!("the cache of {} is out of date", self.source.display());
        }
        is_current.then(|| EntryReader { file: Arc::new(file), key: self.key, offset: HEADER })
    }

    pub fn create(self, failure: &Warning) -> EntryWriter {
        let partial = self.path.with_extension("partial");
        let mut writer = EntryWriter {
            entry: self,
            partial,
            file: None,
            offset: HEADER,
            failure: failure.clone(),
        };
        let started = writer.start();
        writer.give_up_on(started);
        writer
    }
}

/// The description without the keys that only order, batch or skip the parsed rows.
fn parsing_keys(desc: &DatasetDesc) -> DatasetDesc {
    let usual = DatasetDesc::default();
    DatasetDesc {
        batch_size: usual.batch_size,
        in_memory: usual.in_memory,
        shuffle: usual.shuffle,
        shuffle_buffer: usual.shuffle_buffer,
        interleave: usual.interleave,
        merge_size: usual.merge_size,
        pipe_timeout: usual.pipe_timeout,
        on_bad_row: usual.on_bad_row,
        max_bad_share: usual.max_bad_share,
        ..desc.layout()
    }
}

/// A hash of the file's state. One that is shorter than it was `listed` gets no valid key, so that
/// it is read, and reported.
fn key_of(source: &Path, name: u128, listed: Option<u64>) -> io::Result<u64> {
    let (file, mut hash) = (File::open(source)?, Xxh3::new());
    let state = file.metadata()?;
    hash.update(bytes_of(&name));
    hash.update(bytes_of(&[state.len(), state.ino(), listed.unwrap_or(0).max(state.len())]));
    hash.update(bytes_of(&[state.mtime(), state.mtime_nsec(), state.ctime(), state.ctime_nsec()]));
    let mut sample = vec![0; SAMPLE.min(state.len()) as usize];
    for offset in [0, state.len() - sample.len() as u64] {
        file.read_exact_at(&mut sample, offset)?;
        hash.update(&sample);
    }
    Ok(hash.digest())
}

fn read_at(file: &File, to: &mut [u8], offset: u64) -> Result<()> {
    file.read_exact_at(to, offset).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::data("it is cut short"),
        _ => error.into(),
    })
}

fn header_of(record: &[u64], seed: u64) -> Header {
    let len = record.len() as u64;
    [len, xxh3_64_with_seed(bytes_of(&len), seed), xxh3_64_with_seed(cast_slice(record), seed)]
}

pub(super) struct EntryReader {
    file: Arc<File>,
    key: u64,
    offset: u64,
}

/// Where a record is, so that any thread can read it.
pub(super) struct Place {
    file: Arc<File>,
    header: Header,
    offset: u64,
    seed: u64,
}

impl EntryReader {
    /// `None` at the end.
    pub fn next_record(&mut self) -> Result<Option<Place>> {
        let (mut header, seed) = (Header::default(), self.key ^ self.offset);
        read_at(&self.file, bytes_of_mut(&mut header), self.offset)?;
        if header[1] != xxh3_64_with_seed(bytes_of(&header[0]), seed) {
            return Err(Error::data("a record's length is wrong"));
        }
        let offset = self.offset + HEADER;
        self.offset = offset + 8 * header[0];
        Ok((header[0] > 0).then(|| Place { file: Arc::clone(&self.file), header, offset, seed }))
    }
}

impl Place {
    /// Reads the record into `memory`, and verifies it.
    pub fn read<'a>(&self, memory: &'a mut Vec<u64>) -> Result<&'a [u64]> {
        let len = self.header[0] as usize;
        memory.resize(memory.len().max(len), 0);
        let record = &mut memory[..len];
        read_at(&self.file, cast_slice_mut(record), self.offset)?;
        if header_of(record, self.seed) != self.header {
            return Err(Error::data("a checksum is wrong"));
        }
        Ok(record)
    }
}

/// Writes an entry under another name, and renames it when it is whole. If that fails, the run
/// goes on with a warning, as it has its rows anyway.
pub(super) struct EntryWriter {
    entry: Entry,
    partial: PathBuf,
    /// It is locked. `None` after a failure, or if another reader is writing the same entry.
    file: Option<File>,
    offset: u64,
    failure: Warning,
}

impl EntryWriter {
    /// A killed run's partial entry is no longer locked, and is taken over.
    fn start(&mut self) -> io::Result<()> {
        self.partial.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options().write(true).create(true).truncate(false).open(&self.partial)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(()),
            locked => locked?,
        }
        // The last holder may have renamed or removed it just before it let go.
        let inode = file.metadata()?.ino();
        if fs::metadata(&self.partial).is_ok_and(|named| named.ino() == inode) {
            let file = self.file.insert(file);
            file.set_len(0)?;
            file.write_all(bytes_of(&[MAGIC, VERSION, self.entry.key]))?;
        }
        Ok(())
    }

    pub fn append(&mut self, record: &[u64]) {
        let Some(file) = &mut self.file else { return };
        let header = header_of(record, self.entry.key ^ self.offset);
        self.offset += HEADER + 8 * record.len() as u64;
        let written =
            file.write_all(bytes_of(&header)).and_then(|()| file.write_all(cast_slice(record)));
        self.give_up_on(written);
    }

    /// Publishes the entry, unless the file has changed while it was read. The checksums make a
    /// sync needless.
    pub fn finish(mut self) {
        self.append(&[]);
        let Entry { path, source, name, key } = &self.entry;
        if self.file.is_some() && key_of(source, *name, None).is_ok_and(|now| now == *key) {
            let renamed = fs::rename(&self.partial, path).map(|()| self.file = None);
            self.give_up_on(renamed);
        }
    }

    fn give_up_on(&mut self, outcome: io::Result<()>) {
        let Err(error) = outcome else { return };
        self.failure.give(|| format!(
            "{} and perhaps other files are not being cached, as {} cannot be written: {error}; check the space and permissions of dataset.cache",
            self.entry.source.display(),
            self.partial.display()
        ));
        self.discard();
    }

    fn discard(&mut self) {
        if let Some(_locked) = self.file.take() {
            let _ = fs::remove_file(&self.partial);
        }
    }
}

impl Drop for EntryWriter {
    fn drop(&mut self) {
        self.discard();
    }
}
