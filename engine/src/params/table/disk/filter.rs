//! A Bloom filter, which spares most reads of a level that lacks the id.

use oxteam_base::{Pages, Result, mix64};

use crate::device::simd::prefetch;

/// All bits of an id are in one word, so a test misses the cache once.
pub(super) struct Filter {
    pages: Pages,
    /// Its words before it was first folded, and the number of folds.
    words: usize,
    folds: u32,
}

/// What a filter needs of an id. Other hashes have chosen its rank and its stripe.
#[inline]
pub(super) fn hash_of(id: u64) -> u64 {
    mix64(id ^ 0x5851_F42D_4C95_7F2D)
}

#[inline]
fn bits_of(hash: u64) -> u64 {
    (0..5).fold(0, |bits, index| bits | 1 << (hash >> (6 * index) & 63))
}

impl Filter {
    pub fn new(bits: usize, most_bytes: usize) -> Result<Self> {
        let words = (bits / 64).min(most_bytes / 8).max(1);
        Ok(Self { pages: Pages::exactly(8 * words)?, words, folds: 0 })
    }

    pub fn bytes(&self) -> usize {
        self.pages.len()
    }

    #[inline]
    fn word_of(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.words as u128) >> 64) as usize >> self.folds
    }

    #[inline]
    pub fn insert(&mut self, hash: u64) {
        let word = self.word_of(hash);
        bytemuck::cast_slice_mut::<_, u64>(&mut self.pages)[word] |= bits_of(hash);
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        prefetch(bytemuck::cast_slice::<_, u64>(&self.pages), self.word_of(hash));
    }

    #[inline]
    pub fn may_have(&self, hash: u64) -> bool {
        !bytemuck::cast_slice::<_, u64>(&self.pages)[self.word_of(hash)] & bits_of(hash) == 0
    }

    /// Halves its memory, after which more of the ids that it lacks pass.
    pub fn fold(&mut self) -> Result<()> {
        let pairs = bytemuck::cast_slice::<_, u64>(&self.pages).chunks(2);
        let mut pages = Pages::exactly(8 * pairs.len())?;
        for (word, pair) in bytemuck::cast_slice_mut::<_, u64>(&mut pages).iter_mut().zip(pairs) {
            *word = pair[0] | pair[pair.len() - 1];
        }
        (self.pages, self.folds) = (pages, self.folds + 1);
        Ok(())
    }
}
