//! Records on disk, and reading several sorted sequences of them as one.
//!
//! A record is words: two for its id, and in a level a tag and then the row as it lies in memory.

use oxteam_base::Result;

use super::file::{Blob, Wait};

/// The words before the row.
pub(super) const HEAD: usize = 3;
/// What each sequence reads at a time.
const READ_WORDS: usize = if cfg!(test) { 50 } else { 8 << 10 };

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Admitted,
    /// Of its row, only the counts mean anything.
    Waiting,
    /// It hides the id's records in older levels.
    Removed,
}

/// `changed_in` is the period of `Changes` in which the row has last changed.
pub(super) fn head(id: u64, kind: Kind, changed_in: u32) -> [u32; HEAD] {
    [id as u32, (id >> 32) as u32, changed_in << 2 | kind as u32]
}

#[inline]
pub(super) fn id_of(record: &[u32]) -> u64 {
    u64::from(record[0]) | u64::from(record[1]) << 32
}

#[inline]
pub(super) fn kind_of(record: &[u32]) -> Kind {
    match record[2] & 3 {
        0 => Kind::Admitted,
        1 => Kind::Waiting,
        _ => Kind::Removed,
    }
}

#[inline]
pub(super) fn changed_in(record: &[u32]) -> u32 {
    record[2] >> 2
}

struct Reader<'a> {
    blob: &'a Blob,
    /// The bytes that it has read, the last of which are in `words`.
    offset: u64,
    words: Vec<u32>,
    at: usize,
}

impl Reader<'_> {
    /// Returns the id of the record that is now at `at`, unless there is none.
    #[inline]
    fn advance(&mut self, width: usize) -> Result<Option<u64>> {
        self.at += width;
        if self.at >= self.words.len() {
            let left = (self.blob.len() - self.offset) as usize / 4;
            self.words.resize(left.min(READ_WORDS.next_multiple_of(width)), 0);
            let end = self.offset + 4 * self.words.len() as u64;
            self.blob.request_after(self.offset..end);
            self.blob.read(self.offset, bytemuck::cast_slice_mut(&mut self.words), Wait::Yes)?;
            (self.offset, self.at) = (end, 0);
        }
        Ok(self.words.get(self.at..self.at + 2).map(id_of))
    }
}

/// Gives `each` the records in the order of their ids. Of those with one id, it gets only that of the
/// earliest blob.
pub(super) fn merge<'a>(
    blobs: impl Iterator<Item = &'a Blob>,
    width: usize,
    mut each: impl FnMut(&mut [u32]) -> Result<()>,
) -> Result<()> {
    let (mut readers, mut ids, mut last) = (Vec::new(), Vec::new(), None);
    for blob in blobs {
        let mut reader = Reader { blob, offset: 0, words: Vec::new(), at: 0 };
        if let Some(id) = reader.advance(width)? {
            readers.push(reader);
            ids.push(id);
        }
    }
    while let Some((least, &id)) = ids.iter().enumerate().min_by_key(|(_, id)| **id) {
        let reader = &mut readers[least];
        if last.replace(id) != Some(id) {
            each(&mut reader.words[reader.at..][..width])?;
        }
        if let Some(next) = reader.advance(width)? {
            ids[least] = next;
        } else {
            readers.remove(least);
            ids.remove(least);
        }
    }
    Ok(())
}
