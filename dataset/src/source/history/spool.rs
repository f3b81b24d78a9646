//! A temporary file that is written once, and then read anywhere by any number of threads.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytemuck::Pod;
use oxteam_base::{Error, Result};

const BUFFER_BYTES: usize = 1 << 20;

/// Its latest bytes stay in memory, so a small one needs no file. The file has no name, and
/// disappears with the process.
#[derive(Default)]
pub(super) struct Spool {
    file: Option<File>,
    written: u64,
    latest: Vec<u8>,
}

fn failed(error: std::io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::from(error).context(format!(
        "cannot keep the histories in {}; set TMPDIR to a folder with more room",
        folder.display()
    ))
}

impl Spool {
    /// How many values of this type it has.
    pub fn len<T>(&self) -> u64 {
        (self.written + self.latest.len() as u64) / size_of::<T>() as u64
    }

    pub fn append<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        for part in bytemuck::cast_slice(values).chunks(BUFFER_BYTES) {
            if self.latest.len() >= BUFFER_BYTES {
                let file = match &self.file {
                    Some(file) => file,
                    None => self.file.insert(tempfile::tempfile().map_err(failed)?),
                };
                file.write_all_at(&self.latest, self.written).map_err(failed)?;
                self.written += self.latest.len() as u64;
                self.latest.clear();
            }
            self.latest.extend_from_slice(part);
        }
        Ok(())
    }

    /// Appends to `to` the `count` values from number `first` on.
    pub fn read<T: Pod>(&self, first: u64, count: usize, to: &mut Vec<T>) -> Result<()> {
        let (start, before) = (first * size_of::<T>() as u64, to.len());
        to.resize(before + count, T::zeroed());
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut to[before..]);
        let in_file = self.written.saturating_sub(start).min(bytes.len() as u64);
        let (old, new) = bytes.split_at_mut(in_file as usize);
        if let Some(file) = &self.file {
            file.read_exact_at(old, start).map_err(failed)?;
        }
        new.copy_from_slice(
            &self.latest[start.saturating_sub(self.written) as usize..][..new.len()],
        );
        Ok(())
    }
}
