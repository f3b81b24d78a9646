//! A slot as the SIMD reader sees it. All rows of the tile need the same count and single spaces.

use super::Lines;
use crate::parse::TILE;
use crate::parse::numbers::{PerRow, ValueOffsets, word};

pub(super) struct UniformSlot<'l, 'a> {
    pub lines: &'l mut Lines<'a>,
    pub width: usize,
}

impl ValueOffsets for UniformSlot<'_, '_> {
    #[inline(always)]
    fn text(&self) -> &[u8] {
        self.lines.text
    }

    #[inline(always)]
    fn first_starts(&self) -> Option<PerRow<u32>> {
        let Lines { text, starts: mut at, len, .. } = *self.lines;
        at[len..].fill(self.lines.starts[0]);
        skip_count(text, &mut at, self.width).then_some(at)
    }

    #[inline(always)]
    fn ends_at(&self, _: usize, at: &PerRow<u32>, next: &PerRow<u32>) -> bool {
        let (ends, mut plain) = (&self.lines.ends, true);
        for row in 0..TILE {
            plain &=
                (at[row] == ends[row]) | ((at[row] < ends[row]) & (next[row] == u32::from(b' ')));
        }
        plain
    }

    #[inline(always)]
    fn finish(self, following: PerRow<u32>) {
        self.lines.starts = following;
    }
}

/// Moves each offset past `count` and a space. Returns whether every row had those there.
#[inline(always)]
fn skip_count(text: &[u8], at: &mut PerRow<u32>, count: usize) -> bool {
    let (mut spelt, mut length, mut left) = (u64::from(b' '), 1, count as u64);
    while left > 0 {
        (spelt, length, left) = (spelt << 8 | (u64::from(b'0') + left % 10), length + 1, left / 10);
    }
    let mut differences = 0;
    for at in at.iter() {
        differences |= word(text, *at) ^ spelt;
    }
    at.iter_mut().for_each(|at| *at += length);
    length < 8 && differences << (64 - 8 * length) == 0
}
