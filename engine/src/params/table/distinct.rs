//! Numbering ids in the order in which they first occur.

use std::ops::Range;

use crate::device::simd::prefetch;

const VACANT: u32 = u32::MAX;
/// With more ids than this, the hash table outgrows the second-level cache.
const MANY_IDS: usize = if cfg!(test) { 1 << 9 } else { 1 << 15 };
const RECENT_BITS: u32 = if cfg!(test) { 4 } else { 13 };
const AHEAD: usize = 32;

/// Call [`reset`](Self::reset), then [`add`](Self::add) any number of times, and then
/// [`number`](Self::number).
#[derive(Default)]
pub(crate) struct Distinct {
    /// For many ids: the latest id with each hash, and its place in `candidates`. Ids mostly repeat
    /// within their slot, so this small cache spares the hash table most of them.
    recent: Vec<(u64, u32)>,
    /// The ids that were added and not found in `recent`.
    candidates: Vec<u64>,
    candidate_count: usize,
    /// Open addressing over the candidates, at most half full.
    buckets: Vec<u32>,
    /// For each candidate, its position in `ids`.
    numbers: Vec<u32>,
    /// For each id that was added, its place in `candidates`, and in the end its position in `ids`.
    positions: Vec<u32>,
    added: usize,
    ids: Vec<u64>,
    id_count: usize,
}

#[inline(always)]
fn hash(id: u64, bits: u32) -> usize {
    ((id ^ (id >> 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - bits)) as usize
}

/// Makes `values` at least this long, without the cost of clearing it.
fn make_room<T: Copy + Default>(values: &mut Vec<T>, len: usize) -> &mut [T] {
    values.resize(values.len().max(len), T::default());
    &mut values[..len]
}

impl Distinct {
    /// Starts again, with room for `total` ids.
    pub fn reset(&mut self, total: usize) {
        self.recent.clear();
        if total > MANY_IDS {
            // No entry may match at first, so each gets an id with another hash.
            self.recent.resize(1 << RECENT_BITS, (0, 0));
            self.recent[hash(0, RECENT_BITS)].0 = 1;
        }
        make_room(&mut self.candidates, total);
        make_room(&mut self.positions, total);
        (self.added, self.candidate_count, self.id_count) = (0, 0, 0);
    }

    /// Starts again with ids that are known to be distinct, and have no positions.
    pub fn assume(&mut self, ids: &[u64]) {
        ids.clone_into(&mut self.ids);
        (self.added, self.id_count) = (0, ids.len());
    }

    /// Returns where the ids' positions will be in [`positions`](Self::positions).
    #[inline]
    pub fn add(&mut self, ids: impl ExactSizeIterator<Item = u64>) -> Range<usize> {
        let range = self.added..self.added + ids.len();
        self.added = range.end;
        let Some(recent) = self.recent.first_chunk_mut::<{ 1 << RECENT_BITS }>() else {
            self.candidates[range.clone()].iter_mut().zip(ids).for_each(|(to, id)| *to = id);
            self.candidate_count = range.end;
            return range;
        };
        let (candidates, mut count) = (&mut self.candidates[..], self.candidate_count);
        for (position, id) in self.positions[range.clone()].iter_mut().zip(ids) {
            let entry = &mut recent[hash(id, RECENT_BITS)];
            let is_new = entry.0 != id;
            let place = std::hint::select_unpredictable(is_new, count as u32, entry.1);
            (*entry, *position, candidates[count]) = ((id, place), place, id);
            count += usize::from(is_new);
        }
        self.candidate_count = count;
        range
    }

    pub fn number(&mut self) {
        let bits = (2 * self.candidate_count).next_power_of_two().max(2).ilog2();
        self.buckets.clear();
        self.buckets.resize(1 << bits, VACANT);
        if self.recent.is_empty() { self.number_few(bits) } else { self.number_many(bits) }
    }

    /// Whether an id is new cannot be predicted, so no loop branches on that. Finding each id's
    /// first occurrence is a loop of its own, so that no look-up waits for the count of new ids.
    fn number_few(&mut self, bits: u32) {
        let (buckets, candidates) = (&mut self.buckets[..], &self.candidates[..self.added]);
        let positions = &mut self.positions[..candidates.len()];
        for (place, &id) in candidates.iter().enumerate() {
            let mut bucket = hash(id, bits);
            loop {
                let first = buckets[bucket].min(place as u32);
                if candidates[first as usize] == id {
                    (buckets[bucket], positions[place]) = (first, first);
                    break;
                }
                bucket = (bucket + 1) & (buckets.len() - 1);
            }
        }
        let (ids, mut count) = (make_room(&mut self.ids, candidates.len()), 0);
        for (place, &id) in candidates.iter().enumerate() {
            let first = std::mem::replace(&mut positions[place], count as u32) as usize;
            (ids[count], positions[place]) = (id, positions[first]);
            count += usize::from(first == place);
        }
        self.id_count = count;
    }

    /// Here most candidates are new, and comparing ids would miss the cache. So a bucket has more
    /// bits of the hash above its position.
    fn number_many(&mut self, bits: u32) {
        let (buckets, ids) = (&mut self.buckets[..], &mut self.candidates[..self.candidate_count]);
        let (numbers, mask) = (make_room(&mut self.numbers, ids.len()), buckets.len() - 1);
        let mut count = 0;
        for place in 0..ids.len() {
            if let Some(ahead) = ids.get(place + AHEAD) {
                prefetch(buckets, hash(*ahead, bits));
            }
            let id = ids[place];
            let (mut bucket, tag) = (hash(id, bits), (hash(id, 32) << bits) as u32);
            numbers[place] = loop {
                let found = (buckets[bucket] ^ tag) as usize;
                if buckets[bucket] == VACANT {
                    (buckets[bucket], ids[count], count) = (tag | count as u32, id, count + 1);
                    break count as u32 - 1;
                } else if found <= mask && ids[found] == id {
                    break found as u32;
                }
                bucket = (bucket + 1) & mask;
            };
        }
        self.id_count = count;
        std::mem::swap(&mut self.ids, &mut self.candidates);
        let positions = &mut self.positions[..self.added];
        positions.iter_mut().for_each(|position| *position = numbers[*position as usize]);
    }

    pub fn ids(&self) -> &[u64] {
        &self.ids[..self.id_count]
    }

    pub fn positions(&self) -> &[u32] {
        &self.positions[..self.added]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_numbered_by_first_occurrence_with_and_without_the_cache() {
        assert!([RECENT_BITS, 13].iter().all(|bits| hash(0, *bits) != hash(1, *bits)));
        let (mut rng, mut distinct) = (fastrand::Rng::with_seed(3), Distinct::default());
        for total in [0, 1, MANY_IDS + 1, 7, MANY_IDS, 5000, 2 * MANY_IDS] {
            for spread in [2, 40, 3000] {
                let all: Vec<u64> = (0..total).map(|_| rng.u64(..spread)).collect();
                distinct.reset(total);
                for (index, part) in all.chunks(300).enumerate() {
                    assert_eq!(distinct.add(part.iter().copied()).start, 300 * index);
                }
                distinct.number();
                let mut seen = std::collections::HashSet::new();
                assert!(all.iter().filter(|id| seen.insert(**id)).eq(distinct.ids()));
                let found = distinct.positions().iter().map(|at| &distinct.ids()[*at as usize]);
                assert!(found.eq(&all));
            }
        }
    }
}
