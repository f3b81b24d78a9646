//! A growing stripe's map from ids to rows.
//!
//! It is a hash table of our own because a look-up's one cache miss must be prefetched long
//! before, which general hash maps do not offer. A large one is many buckets, each of which grows
//! or splits by itself, so no rehash takes more than milliseconds.

use std::hint::select_unpredictable;

use bytemuck::{Pod, Zeroable};
use oxteam_base::{Pages, mix64};

use super::ABSENT;
use super::locks::STRIPES;
use crate::device::simd::prefetch;
use crate::params::RowRef;

/// The most that the index takes for each id, which is just after it has grown.
pub const INDEX_BYTES: usize = 22;
/// While a roomy index has fewer ids than this, it takes more, and so is rehashed far less often.
const FEW_IDS: usize = 1 << 16;
const ROOMY_BYTES: usize = 36;
/// The look-ups whose cache misses are under way together.
const GROUP: usize = 128;
const WAYS: usize = 5;
/// A bucket with more ids is split.
const BUCKET_IDS: usize = if cfg!(test) { 100 } else { 1 << 18 };
/// Rows are numbered below this, which leaves the top bit free to mark an id that waits.
const MOST_ROWS: usize = (1 << 31) - 1;

/// One cache line of entries. An id lies in the line of its hash or, if that is full, in the next.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Line {
    ids: [u64; WAYS],
    /// Inverted, so that an entry of zeros is vacant.
    rows: [u32; WAYS],
    len: u16,
    /// Whether an id has gone on to the next line.
    has_overflowed: u16,
}

impl Line {
    /// `ABSENT` if the id is not here. It has no branch, as none could be predicted.
    #[inline(always)]
    fn row_of(&self, id: u64) -> u32 {
        // A vacant entry has the id 0, but comes after any entry that really has it.
        let mut way = WAYS;
        for other in (0..WAYS).rev() {
            way = select_unpredictable(self.ids[other] == id, other, way);
        }
        select_unpredictable(way < WAYS, !self.rows[way.min(WAYS - 1)], ABSENT)
    }
}

/// There was no memory, or no row number, for another id.
#[derive(Debug)]
pub(super) struct Full;

/// The entries of the ids whose hashes agree in `depth` bits, as in extendible hashing.
struct Bucket {
    /// Not from the heap, which would keep the memory of each size that a bucket has outgrown.
    pages: Pages,
    /// Its ids, and the `removed` ones, whose lines stay marked as overflowed until it is rebuilt.
    len: usize,
    removed: usize,
    /// It grows when it has more ids than this.
    limit: usize,
    depth: u32,
}

impl Bucket {
    /// All buckets fill at one pace, and would all grow within one batch. So `salt` picks a limit
    /// for each, between two thirds full and four fifths.
    fn of_size(bytes: usize, depth: u32, salt: u64) -> Result<Self, Full> {
        let lines = (bytes / size_of::<Line>()).max(4);
        let pages = Pages::exactly(lines * size_of::<Line>()).map_err(|_| Full)?;
        let limit = lines * WAYS * (170 + (mix64(salt) % 35) as usize) / 256;
        Ok(Self { pages, len: 0, removed: 0, limit, depth })
    }

    #[inline]
    fn lines(&self) -> &[Line] {
        bytemuck::cast_slice(&self.pages)
    }

    /// Each id and its row.
    fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        let of_line = |line: &Line| line.ids.into_iter().zip(line.rows).take(line.len.into());
        self.lines().iter().flat_map(of_line).map(|(id, row)| (id, !row))
    }

    /// Entries lie nearly in the order of their hashes, so this also writes nearly in order.
    fn copy_where(
        &self,
        wanted: impl Fn(u64) -> bool,
        bytes: usize,
        depth: u32,
    ) -> Result<Self, Full> {
        let salt = self.entries().next().map_or(0, |(id, _)| id) ^ bytes as u64;
        let mut copy = Self::of_size(bytes, depth, salt)?;
        self.entries().for_each(|(id, row)| {
            if wanted(mix64(id)) {
                copy.insert(id, mix64(id), row);
            }
        });
        Ok(copy)
    }

    #[inline]
    fn start(&self, hash: u64) -> usize {
        ((u128::from(hash) * (self.pages.len() / size_of::<Line>()) as u128) >> 64) as usize
    }

    /// The line at which the search for `id` ends, and its row.
    #[inline]
    fn probe(&self, id: u64, hash: u64) -> (usize, u32) {
        let (lines, mut at) = (self.lines(), self.start(hash));
        loop {
            let row = lines[at].row_of(id);
            if row != ABSENT || lines[at].has_overflowed == 0 {
                return (at, row);
            }
            at = if at + 1 == lines.len() { 0 } else { at + 1 };
        }
    }

    /// Adds an id that it does not have.
    #[inline]
    fn insert(&mut self, id: u64, hash: u64, row: u32) {
        let mut at = self.start(hash);
        let lines: &mut [Line] = bytemuck::cast_slice_mut(&mut self.pages);
        while usize::from(lines[at].len) >= WAYS {
            lines[at].has_overflowed = 1;
            at = if at + 1 == lines.len() { 0 } else { at + 1 };
        }
        let (way, line) = (usize::from(lines[at].len), &mut lines[at]);
        (line.ids[way], line.rows[way], line.len) = (id, !row, line.len + 1);
        self.len += 1;
    }
}

/// It has no bucket until it gets its first id.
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
        let buckets = (0..count).map(|bucket| {
            Bucket::of_size(ids / count * INDEX_BYTES, count.ilog2(), (ids + bucket) as u64)
        });
        Ok(Self {
            buckets: buckets.collect::<Result<_, _>>()?,
            directory: (0..count as u32).collect(),
            len: 0,
        })
    }

    /// Fills in the rows of `refs`, whose ids are in `ids`. `found` gets most of the rows as soon
    /// as they are known.
    #[inline]
    pub fn look_up(&self, ids: &[u64], refs: &mut [RowRef], found: impl Fn(u32)) {
        let Some(first) = self.buckets.first() else {
            return refs.iter_mut().for_each(|at| at.row = ABSENT);
        };
        let (mut wanted, mut lines, mut unsure) =
            ([0; GROUP], [&first.lines()[0]; GROUP], [0; GROUP]);
        for refs in refs.chunks_mut(GROUP) {
            refs.iter().zip(&mut wanted).for_each(|(at, id)| *id = ids[at.position as usize]);
            for (id, line) in wanted[..refs.len()].iter().zip(&mut lines) {
                let hash = mix64(*id);
                let bucket = if self.buckets.len() == 1 { first } else { self.bucket_of(hash) };
                *line = &bucket.lines()[bucket.start(hash)];
                prefetch(std::slice::from_ref(*line), 0);
            }
            let mut count = 0;
            for (index, (at, (id, line))) in
                refs.iter_mut().zip(wanted.iter().zip(&lines)).enumerate()
            {
                at.row = line.row_of(*id);
                found(at.row);
                let goes_on = usize::from((at.row == ABSENT) & (line.has_overflowed != 0));
                prefetch(std::slice::from_ref(*line), goes_on);
                (unsure[count % GROUP], count) = (index, count + goes_on);
            }
            for &index in &unsure[..count] {
                let hash = mix64(wanted[index]);
                refs[index].row = self.bucket_of(hash).probe(wanted[index], hash).1;
            }
        }
    }

    /// Gives an id that it does not have the row that `append` makes.
    #[inline]
    pub fn insert(
        &mut self,
        id: u64,
        is_roomy: bool,
        append: impl FnOnce() -> u32,
    ) -> Result<u32, Full> {
        if self.buckets.is_empty() {
            *self = Self::for_ids(0)?;
        }
        let (hash, number) = (mix64(id), self.number_of(mix64(id)));
        let bucket = &mut self.buckets[number];
        // A bucket that could not grow keeps a vacant entry, which ends every search.
        if bucket.len + 2 > bucket.lines().len() * WAYS || self.len >= MOST_ROWS {
            return Err(Full);
        }
        let row = append();
        bucket.insert(id, hash, row);
        self.len += 1;
        if bucket.len > bucket.limit {
            self.grow(number, is_roomy && self.len < FEW_IDS)?;
        }
        Ok(row)
    }

    /// `ABSENT` for an id that it does not have.
    #[inline]
    pub fn get(&self, id: u64) -> u32 {
        if self.buckets.is_empty() {
            ABSENT
        } else {
            self.bucket_of(mix64(id)).probe(id, mix64(id)).1
        }
    }

    /// Gives an id that it has another row.
    pub fn move_to(&mut self, id: u64, row: u32) {
        let number = self.number_of(mix64(id));
        let (at, before) = self.buckets[number].probe(id, mix64(id));
        let line = &mut bytemuck::cast_slice_mut::<_, Line>(&mut self.buckets[number].pages)[at];
        line.rows.iter_mut().filter(|known| **known == !before).for_each(|known| *known = !row);
    }

    /// Returns the row that the id had, or `ABSENT`.
    pub fn remove(&mut self, id: u64) -> u32 {
        if self.buckets.is_empty() {
            return ABSENT;
        }
        let number = self.number_of(mix64(id));
        let bucket = &mut self.buckets[number];
        let (at, row) = bucket.probe(id, mix64(id));
        let line = &mut bytemuck::cast_slice_mut::<_, Line>(&mut bucket.pages)[at];
        if let Some(way) = line.ids[..line.len.into()].iter().position(|known| *known == id) {
            line.len -= 1;
            let last = usize::from(line.len);
            (line.ids[way], line.rows[way]) = (line.ids[last], line.rows[last]);
            (line.ids[last], line.rows[last]) = (0, 0);
            (bucket.removed, self.len) = (bucket.removed + 1, self.len - 1);
        }
        row
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Each id and its row.
    pub fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.buckets.iter().flat_map(Bucket::entries)
    }

    /// Asks for the line where the search for `id` starts.
    #[inline]
    pub fn prefetch(&self, id: u64) {
        if self.buckets.is_empty() {
            return;
        }
        let bucket = self.bucket_of(mix64(id));
        prefetch(bucket.lines(), bucket.start(mix64(id)));
    }

    #[inline]
    fn bucket_of(&self, hash: u64) -> &Bucket {
        &self.buckets[self.number_of(hash)]
    }

    #[inline]
    fn number_of(&self, hash: u64) -> usize {
        self.directory[(hash as usize / STRIPES) & (self.directory.len() - 1)] as usize
    }

    #[cold]
    fn grow(&mut self, number: usize, is_roomy: bool) -> Result<(), Full> {
        let (full, high) = (&self.buckets[number], self.buckets.len() as u32);
        let (len, depth) = (full.len - full.removed, full.depth);
        let each = if is_roomy { ROOMY_BYTES } else { INDEX_BYTES };
        let is_high = |hash: u64| (hash as usize / STRIPES) >> depth & 1 == 1;
        // Ids that were chosen for their hashes must not blow the directory up.
        if len <= BUCKET_IDS || depth >= 16 {
            self.buckets[number] = full.copy_where(|_| true, len * each, depth)?;
            return Ok(());
        }
        let highs = full.entries().filter(|(id, _)| is_high(mix64(*id))).count();
        let upper = full.copy_where(is_high, highs * each, depth + 1)?;
        self.buckets[number] =
            full.copy_where(|hash| !is_high(hash), (len - highs) * each, depth + 1)?;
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
    fn ids_that_come_and_go_take_no_more_room() {
        let (mut rng, mut index) = (fastrand::Rng::with_seed(3), Index::default());
        let mut held = vec![0];
        index.insert(0, false, || 0).unwrap();
        for id in 1..30_000 {
            index.insert(id, false, || id as u32).unwrap();
            held.push(id);
            if held.len() > 500 {
                let gone = held.swap_remove(rng.usize(..held.len()));
                assert_eq!([index.remove(gone), index.remove(gone)], [gone as u32, ABSENT]);
            }
        }
        assert!(index.len() == 500 && held.iter().all(|id| index.get(*id) == *id as u32));
        assert!(
            index.buckets.iter().map(|it| it.pages.len()).sum::<usize>() < 500 * 2 * INDEX_BYTES
        );
    }

    #[test]
    fn it_maps_as_a_hash_map_does_and_no_bucket_grows_large() {
        let mut rng = fastrand::Rng::with_seed(8);
        for mut index in [0, 700].map(|ids| Index::for_ids(ids).unwrap()) {
            let mut expected = HashMap::new();
            for row in 0..20_000 {
                let id = rng.u64(..9000).wrapping_mul(0x1234_5678_9ABC_DEF1);
                assert_eq!(index.get(id), expected.get(&id).copied().unwrap_or(ABSENT));
                if expected.contains_key(&id) {
                    index.move_to(id, row);
                } else {
                    index.insert(id, false, || row).unwrap();
                }
                expected.insert(id, row);
            }
            let ids: Vec<u64> = expected.keys().flat_map(|id| [*id, id ^ 2]).collect();
            let mut refs =
                Vec::from_iter((0..ids.len() as u32).map(|position| RowRef { row: 7, position }));
            index.look_up(&ids, &mut refs, drop);
            let rows = ids.iter().map(|id| expected.get(id).copied().unwrap_or(ABSENT));
            assert!(rows.eq(refs.iter().map(|at| at.row)));
            assert_eq!(
                (index.len(), index.entries().collect::<HashMap<_, _>>()),
                (expected.len(), expected)
            );
            assert!(index.buckets.iter().all(|bucket| bucket.len < 2 * BUCKET_IDS));
            let bytes: usize = index.buckets.iter().map(|bucket| bucket.pages.len()).sum();
            assert!(bytes <= INDEX_BYTES * index.len());
        }
    }
}
