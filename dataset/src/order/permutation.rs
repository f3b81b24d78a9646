//! Seeded permutations that are computed one index at a time, and so need no memory or lock.

use oxteam_base::mix64;

const ROUNDS: usize = 4;

/// A Feistel network over the smallest power of two that holds `len`, applied again until it gives
/// an index below `len`. Any change to it would change the results of shuffled runs.
#[derive(Clone, Copy)]
pub(crate) struct Permutation {
    len: u64,
    bits: u32,
    /// `None` leaves the order as it is.
    keys: Option<[u64; ROUNDS]>,
}

impl Permutation {
    pub fn new(len: usize, key: Option<u64>) -> Self {
        // Halves of fewer than four bits would favour some orders.
        let bits = len.next_power_of_two().ilog2().max(8);
        let keys = key.map(|key| std::array::from_fn(|round| derive_key(key, round as u64)));
        Self { len: len as u64, bits, keys }
    }

    /// The item that comes at `place`, which is below `len`.
    #[inline]
    pub fn at(&self, place: usize) -> usize {
        let Some(keys) = &self.keys else { return place };
        let (low_bits, high_bits) = (self.bits / 2, self.bits.div_ceil(2));
        let (mut low, mut high) = (place as u64 & ((1 << low_bits) - 1), place as u64 >> low_bits);
        loop {
            for [first, second] in keys.as_chunks().0 {
                high ^= mix64(low ^ first) >> (64 - high_bits);
                low ^= mix64(high ^ second) >> (64 - low_bits);
            }
            let item = high << low_bits | low;
            if item < self.len {
                return item as usize;
            }
        }
    }
}

/// Derives an independent key for each `index` from one key.
pub(crate) fn derive_key(key: u64, index: u64) -> u64 {
    mix64(mix64(key).wrapping_add(index) ^ 0x9E37_79B9_7F4A_7C15)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_comes_once() {
        for len in [1, 2, 255, 256, 257, 5000] {
            let order = Permutation::new(len, Some(len as u64));
            let mut items: Vec<usize> = (0..len).map(|place| order.at(place)).collect();
            items.sort_unstable();
            assert!(items.into_iter().eq(0..len));
        }
    }

    #[test]
    fn the_orders_of_four_items_are_equally_likely() {
        let mut counts = std::collections::HashMap::new();
        for key in 0..24_000 {
            let order = Permutation::new(4, Some(key));
            *counts.entry([0, 1, 2, 3].map(|place| order.at(place))).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (870..1130).contains(count)), "{counts:?}");
    }
}
