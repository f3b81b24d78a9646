//! A growing stripe's map from ids to rows.
//!
//! It is an open-addressing table of our own because a look-up's one cache miss must be
//! prefetched a dozen ids ahead, which general hash maps do not offer. A large one is many
//! buckets, each of which grows or splits by itself, so no rehash takes more than milliseconds.

use bytemuck::{Pod, Zeroable};
use oxteam_base::{Pages, mix64};

use super::ABSENT;
use super::locks::STRIPES;
use crate::device::simd::prefetch;
use crate::params::{PREFETCH_DISTANCE, RowRef};

/// The most that the index takes for each id, which is just after it has grown.
pub const INDEX_BYTES: usize = 22;
/// A bucket with more ids is split.
const BUCKET_IDS: usize = if cfg!(test) { 100 } else { 1 << 18 };
/// Rows are numbered below this, which leaves the top bit free to mark an id that waits.
const MOST_ROWS: usize = (1 << 31) - 1;

/// Twelve bytes: the id is split so that the entry needs no padding. One of zeros is vacant.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    id: [u32; 2],
    inverted_row: u32,
}

impl Entry {
    fn id(&self) -> u64 {
        bytemuck::cast(self.id)
    }

    /// `ABSENT` if it is vacant.
    fn row(&self) -> u32 {
        !self.inverted_row
    }
}

/// There was no memory, or no row number, for another id.
#[derive(Debug)]
pub(super) struct Full;

/// The entries of the ids whose hashes agree in `depth` bits, as in extendible hashing.
struct Bucket {
    /// Not from the heap, which would keep the memory of each size that a bucket has outgrown.
    pages: Pages,
    size: usize,
    len: usize,
    /// It grows when it has more ids than this.
    limit: usize,
    depth: u32,
}

impl Bucket {
    /// All buckets fill at one pace, and would all grow within one batch. So `salt` picks a limit
    /// for each, between two thirds full and four fifths.
    fn for_ids(ids: usize, depth: u32, salt: u64) -> Result<Self, Full> {
        let size = (ids * INDEX_BYTES / size_of::<Entry>()).max(16);
        let pages = Pages::exactly(size * size_of::<Entry>()).map_err(|_| Full)?;
        Ok(Self {
            pages,
            size,
            len: 0,
            limit: size * (170 + (mix64(salt) % 35) as usize) / 256,
            depth,
        })
    }

    #[inline]
    fn entries(&self) -> &[Entry] {
        bytemuck::cast_slice(&self.pages[..self.size * size_of::<Entry>()])
    }

    #[inline]
    fn put(&mut self, at: usize, id: u64, row: u32) {
        bytemuck::cast_slice_mut(&mut self.pages)[at] =
            Entry { id: bytemuck::cast(id), inverted_row: !row };
    }

    fn occupied(&self) -> impl Iterator<Item = &Entry> {
        self.entries().iter().filter(|entry| entry.row() != ABSENT)
    }

    /// Entries lie nearly in the order of their hashes, so this also writes nearly in order.
    fn copy_where(
        &self,
        wanted: impl Fn(u64) -> bool,
        ids: usize,
        depth: u32,
    ) -> Result<Self, Full> {
        let salt = self.occupied().next().map_or(0, Entry::id) ^ ids as u64;
        let mut copy = Self::for_ids(ids, depth, salt)?;
        for (entry, hash) in self.occupied().map(|entry| (entry, mix64(entry.id()))) {
            if wanted(hash) {
                copy.put(copy.probe(entry.id(), hash).0, entry.id(), entry.row());
                copy.len += 1;
            }
        }
        Ok(copy)
    }

    #[inline]
    fn start(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.size as u128) >> 64) as usize
    }

    /// The entry that holds `id`, or the vacant one where it belongs, and its row.
    #[inline]
    fn probe(&self, id: u64, hash: u64) -> (usize, u32) {
        let (entries, mut at) = (self.entries(), self.start(hash));
        while entries[at].id() != id && entries[at].row() != ABSENT {
            at = if at + 1 == entries.len() { 0 } else { at + 1 };
        }
        (at, entries[at].row())
    }
}

/// It has no bucket until it is first searched.
#[derive(Default)]
pub(super) struct Index {
    buckets: Vec<Bucket>,
    /// The bucket for each value of the hash's bits above those that choose the stripe.
    directory: Vec<u32>,
    len: usize,
}

impl Index {
    /// An index with room for about `ids` ids.
    pub fn for_ids(ids: usize) -> Result<Self, Full> {
        let count = ids.div_ceil(BUCKET_IDS).next_power_of_two();
        let buckets = (0..count)
            .map(|bucket| Bucket::for_ids(ids / count, count.ilog2(), (ids + bucket) as u64));
        Ok(Self {
            buckets: buckets.collect::<Result<_, _>>()?,
            directory: (0..count as u32).collect(),
            len: 0,
        })
    }

    /// Fills in the rows of `refs`, whose ids are in `ids`. An unseen id gets the row that `append`
    /// makes for it, unless that is `ABSENT`.
    #[inline]
    pub fn find_rows(
        &mut self,
        ids: &[u64],
        refs: &mut [RowRef],
        mut append: impl FnMut(u64) -> u32,
    ) -> Result<(), Full> {
        if self.buckets.is_empty() {
            *self = Self::for_ids(0)?;
        }
        // Known ids first, in a loop that changes nothing and so keeps many cache misses in flight.
        let id_of = |at: &RowRef| ids[at.position as usize];
        let mut ahead = [0; PREFETCH_DISTANCE];
        for next in 0..refs.len() + PREFETCH_DISTANCE {
            let hash = refs.get(next).map_or(0, |at| self.prefetch(id_of(at)));
            let hash = std::mem::replace(&mut ahead[next % PREFETCH_DISTANCE], hash);
            if let Some(at) = refs.get_mut(next.wrapping_sub(PREFETCH_DISTANCE)) {
                at.row = self.buckets[self.bucket_of(hash)].probe(id_of(at), hash).1;
            }
        }
        for at in refs.iter_mut().filter(|at| at.row == ABSENT) {
            let id = id_of(at);
            at.row = self.row_of(id, || append(id))?;
        }
        Ok(())
    }

    /// Adds an id, or moves it to another row, in an index that has buckets.
    pub fn set(&mut self, id: u64, row: u32) -> Result<(), Full> {
        if self.row_of(id, || row)? != row {
            let number = self.bucket_of(mix64(id));
            let (at, _) = self.buckets[number].probe(id, mix64(id));
            self.buckets[number].put(at, id, row);
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Each id and its row.
    pub fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.buckets.iter().flat_map(Bucket::occupied).map(|entry| (entry.id(), entry.row()))
    }

    /// Prefetches the entries where the search for `id` starts, and returns its hash.
    #[inline]
    pub fn prefetch(&self, id: u64) -> u64 {
        let (hash, bucket) = (mix64(id), &self.buckets[self.bucket_of(mix64(id))]);
        let start = bucket.start(hash) * size_of::<Entry>();
        prefetch(&bucket.pages, start);
        prefetch(&bucket.pages, start + 48);
        hash
    }

    #[inline]
    fn row_of(&mut self, id: u64, append: impl FnOnce() -> u32) -> Result<u32, Full> {
        let (hash, number) = (mix64(id), self.bucket_of(mix64(id)));
        let bucket = &mut self.buckets[number];
        let (at, known) = bucket.probe(id, hash);
        if known != ABSENT {
            return Ok(known);
        }
        // A bucket that could not grow keeps a vacant entry, which ends every probe.
        if bucket.len + 2 > bucket.size || self.len >= MOST_ROWS {
            return Err(Full);
        }
        let row = append();
        if row != ABSENT {
            bucket.put(at, id, row);
            (bucket.len, self.len) = (bucket.len + 1, self.len + 1);
            if bucket.len > bucket.limit {
                self.grow(number)?;
            }
        }
        Ok(row)
    }

    #[inline]
    fn bucket_of(&self, hash: u64) -> usize {
        self.directory[(hash as usize / STRIPES) & (self.directory.len() - 1)] as usize
    }

    #[cold]
    fn grow(&mut self, number: usize) -> Result<(), Full> {
        let (full, high) = (&self.buckets[number], self.buckets.len() as u32);
        let (len, depth) = (full.len, full.depth);
        let is_high = |hash: u64| (hash as usize / STRIPES) >> depth & 1 == 1;
        // Ids that were chosen for their hashes must not blow the directory up.
        if len <= BUCKET_IDS || depth >= 16 {
            self.buckets[number] = full.copy_where(|_| true, len, depth)?;
            return Ok(());
        }
        let highs = full.occupied().filter(|entry| is_high(mix64(entry.id()))).count();
        let upper = full.copy_where(is_high, highs, depth + 1)?;
        self.buckets[number] = full.copy_where(|hash| !is_high(hash), len - highs, depth + 1)?;
        self.buckets.push(upper);
        if self.directory.len() == 1 << depth {
            self.directory.extend_from_within(..);
        }
        for (bits, bucket) in self.directory.iter_mut().enumerate() {
            if *bucket as usize == number && bits >> depth & 1 == 1 {
                *bucket = high;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_maps_as_a_hash_map_does_and_no_bucket_grows_large() {
        let mut rng = fastrand::Rng::with_seed(8);
        for mut index in [0, 700].map(|ids| Index::for_ids(ids).unwrap()) {
            let mut expected = HashMap::new();
            for row in 0..20_000 {
                let id = rng.u64(..9000).wrapping_mul(0x1234_5678_9ABC_DEF1);
                assert_eq!(
                    index.row_of(id, || ABSENT).unwrap(),
                    expected.get(&id).copied().unwrap_or(ABSENT)
                );
                index.set(id, row).unwrap();
                expected.insert(id, row);
            }
            assert_eq!(
                (index.len(), index.entries().collect::<HashMap<_, _>>()),
                (expected.len(), expected)
            );
            assert!(index.buckets.iter().all(|bucket| bucket.len < 2 * BUCKET_IDS));
            let entries: usize = index.buckets.iter().map(|bucket| bucket.size).sum();
            assert!(entries * size_of::<Entry>() <= INDEX_BYTES * index.len());
        }
    }
}
