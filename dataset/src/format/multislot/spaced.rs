//! A slot that every row of a tile spells with the same count and single spaces.

use super::Lines;
use crate::format::TILE;
use crate::format::numbers::{Each, Numbers, Places, word};

/// Fills `values` with `width` for each line, or returns false and leaves the lines alone.
#[inline(always)]
pub(super) fn read<N: Numbers>(
    numbers: N,
    lines: &mut Lines<'_>,
    width: usize,
    values: &mut [N::Value],
) -> bool {
    let mut slot = Spaced { text: lines.text, at: lines.starts, ends: lines.ends, width };
    slot.at[lines.len..].fill(lines.starts[0]);
    slot.ends[lines.len..].fill(lines.ends[0]);
    let is_read = numbers.abreast(&mut slot, width, values);
    if is_read {
        lines.starts = slot.at;
    }
    is_read
}

struct Spaced<'a> {
    text: &'a [u8],
    at: Each<u32>,
    ends: Each<u32>,
    width: usize,
}

impl Places for Spaced<'_> {
    #[inline(always)]
    fn text(&self) -> &[u8] {
        self.text
    }

    #[inline(always)]
    fn starts(&mut self, place: usize) -> Option<Each<u32>> {
        (place > 0 || skip_count(self.text, &mut self.at, self.width)).then_some(self.at)
    }

    #[inline(always)]
    fn ends_at(&mut self, _: usize, at: &Each<u32>, next: &Each<u32>) -> bool {
        let (ends, mut plain) = (&self.ends, true);
        for row in 0..TILE {
            plain &=
                (at[row] == ends[row]) | ((at[row] < ends[row]) & (next[row] == u32::from(b' ')));
            self.at[row] = at[row] + 1;
        }
        plain
    }
}

/// Moves past `count` and a space, if every row goes on with them.
#[inline(always)]
fn skip_count(text: &[u8], at: &mut Each<u32>, count: usize) -> bool {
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
