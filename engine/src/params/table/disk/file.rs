//! A file of a table on disk, and the sequences of bytes that share it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use oxteam_base::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rustix::io::Errno;

/// In one file, all workers would meet at the system's lock for writing to it and its count of
/// readers. But many small tables must not use up the descriptors.
const FILES_PER_GB: f64 = 8.0;
const MOST_FILES: usize = 8;
/// A file is handed out in extents of this many bytes, which are used again once they are free.
const EXTENT: usize = if cfg!(test) { 256 } else { 1 << 20 };
/// Writes are whole multiples of this, since the system would read a page before it changed a part.
const WRITE: usize = EXTENT / 16;

/// It has no name, so ranks and runs can share its folder, and no kill leaves it behind.
pub(in crate::params::table) struct TableFile {
    file: File,
    /// The table and the folder, for errors.
    place: String,
    /// The free extents, and the number of all.
    extents: Mutex<(Vec<u32>, u32)>,
}

impl TableFile {
    pub fn create_all(table: &str, folder: &Path, memory_gb: f64) -> Result<Vec<Arc<Self>>> {
        let count = ((FILES_PER_GB * memory_gb).ceil() as usize).clamp(1, MOST_FILES);
        (0..count).map(|_| Self::create(table, folder)).collect()
    }

    fn create(table: &str, folder: &Path) -> Result<Arc<Self>> {
        let place = format!("table `{table}` in {}", folder.display());
        let file = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        let file = file.map_err(|error| {
            let advice = match Errno::from_io_error(&error) {
                Some(Errno::MFILE) => "raise the limit with `ulimit -n`",
                _ => "set its `disk` to a folder that this process may write to",
            };
            Error::config(format!("cannot keep {place}: {error}; {advice}"))
        })?;
        // Only hints, which keep the system from reading each row's neighbours and noting the time.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random)
            .and(rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::NOATIME));
        Ok(Arc::new(Self { file, place, extents: Mutex::default() }))
    }

    fn failure(&self, action: &str, error: &io::Error) -> Error {
        let advice = "make room there, or choose another `disk`";
        Error::new(ErrorKind::Io, format!("cannot {action} {}: {error}; {advice}", self.place))
    }

    /// Reads what the system has in memory. If that is not all, it asks for the rest and returns false.
    #[cfg(target_os = "linux")]
    fn read_without_waiting(&self, bytes: &mut [u8], offset: u64) -> io::Result<bool> {
        use rustix::io::{IoSliceMut, ReadWriteFlags, preadv2};
        match preadv2(&self.file, &mut [IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT) {
            Ok(read) if read == bytes.len() => return Ok(true),
            Ok(_) | Err(Errno::AGAIN) => self.request(offset, bytes.len()),
            // Not every file system can do this. A real failure shows again in the plain read.
            Err(_) => return self.file.read_exact_at(bytes, offset).map(|()| true),
        }
        Ok(false)
    }

    #[cfg(not(target_os = "linux"))]
    fn read_without_waiting(&self, bytes: &mut [u8], offset: u64) -> io::Result<bool> {
        self.file.read_exact_at(bytes, offset).map(|()| true)
    }

    /// Makes the system read these bytes in the background. It is only a hint.
    fn request(&self, _offset: u64, _len: usize) {
        #[cfg(target_os = "linux")]
        if let len @ Some(_) = std::num::NonZero::new(_len as u64) {
            let _ = rustix::fs::fadvise(&self.file, _offset, len, rustix::fs::Advice::WillNeed);
        }
    }
}

/// Whether a read may wait for the disk.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::params::table) enum Wait {
    Yes,
    No,
}

/// Bytes in the file that are written once. Dropping them frees their extents.
pub(super) struct Blob {
    file: Arc<TableFile>,
    extents: Vec<u32>,
    len: u64,
}

impl Blob {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The place in the file of the byte at `offset`, and how many of `len` bytes lie together there.
    fn locate(&self, offset: u64, len: usize) -> (u64, usize) {
        let (extent, within) = (offset / EXTENT as u64, offset % EXTENT as u64);
        let start = u64::from(self.extents[extent as usize]) * EXTENT as u64 + within;
        (start, len.min(EXTENT - within as usize))
    }

    /// Returns false if it would have had to wait. The bytes are then on their way.
    pub fn read(&self, mut offset: u64, mut bytes: &mut [u8], wait: Wait) -> Result<bool> {
        let mut is_whole = true;
        while !bytes.is_empty() {
            let (start, len) = self.locate(offset, bytes.len());
            let (piece, rest) = bytes.split_at_mut(len);
            is_whole &= match wait {
                Wait::Yes => self.file.file.read_exact_at(piece, start).map(|()| true),
                // The tests of this crate take the path of a slow disk for most reads.
                Wait::No if cfg!(test) && !offset.is_multiple_of(3) => Ok(false),
                Wait::No => self.file.read_without_waiting(piece, start),
            }
            .map_err(|error| self.file.failure("read", &error))?;
            (offset, bytes) = (offset + len as u64, rest);
        }
        Ok(is_whole)
    }

    /// For one who reads in order, and has just read `range`: asks for the extent after each that it has entered.
    pub fn request_after(&self, range: std::ops::Range<u64>) {
        for extent in range.start.div_ceil(EXTENT as u64)..range.end.div_ceil(EXTENT as u64) {
            let first = if extent == 0 { 0 } else { extent + 1 };
            for extent in self.extents.iter().take(extent as usize + 2).skip(first as usize) {
                self.file.request(u64::from(*extent) * EXTENT as u64, EXTENT);
            }
        }
    }

    fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.len == self.extents.len() as u64 * EXTENT as u64 {
                let (free, count) = &mut *self.file.extents.lock();
                self.extents
                    .push(free.pop().unwrap_or_else(|| std::mem::replace(count, *count + 1)));
            }
            let (start, len) = self.locate(self.len, bytes.len());
            let written = self.file.file.write_all_at(&bytes[..len], start);
            written.map_err(|error| self.file.failure("write", &error))?;
            (self.len, bytes) = (self.len + len as u64, &bytes[len..]);
        }
        Ok(())
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        self.file.extents.lock().0.extend(self.extents.iter().rev());
    }
}

pub(super) struct BlobWriter {
    blob: Blob,
    buffer: Vec<u8>,
}

impl BlobWriter {
    pub fn new(file: &Arc<TableFile>) -> Self {
        let blob = Blob { file: Arc::clone(file), extents: Vec::new(), len: 0 };
        Self { blob, buffer: Vec::with_capacity(WRITE) }
    }

    #[inline]
    pub fn push(&mut self, words: &[u32]) -> Result<()> {
        let mut bytes: &[u8] = bytemuck::cast_slice(words);
        while let Some(piece) = bytes.split_off(..WRITE - self.buffer.len()) {
            self.buffer.extend_from_slice(piece);
            self.blob.append(&self.buffer)?;
            self.buffer.clear();
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Blob> {
        self.blob.append(&self.buffer)?;
        Ok(self.blob)
    }
}
