//! Numbering ids in the order in which they first occur.

use std::ops::Range;

const VACANT: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Distinct {
    /// Open addressing over places in `added`, at most half full.
    buckets: Vec<u32>,
    /// Every id that was added.
    added: Vec<u64>,
    /// For each of those, its position in `ids`.
    positions: Vec<u32>,
    ids: Vec<u64>,
    id_count: usize,
}

impl Distinct {
    /// Starts again, with room for `total` ids.
    pub fn reset(&mut self, total: usize) {
        self.buckets.clear();
        self.buckets.resize((2 * total).next_power_of_two().max(2), VACANT);
        self.ids.resize(self.ids.len().max(total), 0);
        self.positions.resize(self.positions.len().max(total), 0);
        self.added.clear();
        self.id_count = 0;
    }

    /// Starts again with ids that are known to be distinct, and have no positions.
    pub fn assume(&mut self, ids: &[u64]) {
        ids.clone_into(&mut self.ids);
        self.added.clear();
        self.id_count = ids.len();
    }

    /// Returns where the ids' positions are in [`positions`](Self::positions).
    #[inline]
    pub fn add(&mut self, ids: impl Iterator<Item = u64>) -> Range<usize> {
        let start = self.added.len();
        self.added.extend(ids);
        self.number_from(start);
        start..self.added.len()
    }

    /// Whether an id is new cannot be predicted, so neither loop branches on that. Finding each id's
    /// first occurrence is a loop of its own, so that no look-up waits for the count of new ids.
    fn number_from(&mut self, start: usize) {
        let (buckets, added) = (&mut self.buckets[..], &self.added[..]);
        let (positions, ids) = (&mut self.positions[..added.len()], &mut self.ids[..]);
        let (shift, mask) = (64 - buckets.len().trailing_zeros(), buckets.len() - 1);
        for (place, &id) in added.iter().enumerate().skip(start) {
            let mut bucket =
                ((id ^ (id >> 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> shift) as usize;
            loop {
                let first = buckets[bucket].min(place as u32);
                if added[first as usize] == id {
                    (buckets[bucket], positions[place]) = (first, first);
                    break;
                }
                bucket = (bucket + 1) & mask;
            }
        }
        let mut count = self.id_count;
        for (place, &id) in added.iter().enumerate().skip(start) {
            let first = std::mem::replace(&mut positions[place], count as u32) as usize;
            (ids[count], positions[place]) = (id, positions[first]);
            count += usize::from(first == place);
        }
        self.id_count = count;
    }

    pub fn ids(&self) -> &[u64] {
        &self.ids[..self.id_count]
    }

    pub fn positions(&self) -> &[u32] {
        &self.positions[..self.added.len()]
    }
}
