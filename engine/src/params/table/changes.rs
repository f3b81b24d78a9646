//! Which rows of a stripe have changed, so that a delta checkpoint can hold only those.

use super::ABSENT;
use crate::params::RowRef;

#[derive(Default)]
pub(super) struct Changes {
    /// A bit for each row. Until it is first cleared it is `None`, and all rows count as changed.
    bits: Option<Vec<u64>>,
    /// Rows have been dropped or their counts have decayed, which the bits cannot show.
    pub has_shrunk: bool,
}

impl Changes {
    pub fn clear(&mut self) {
        self.bits.get_or_insert_default().clear();
        self.has_shrunk = false;
    }

    #[inline]
    pub fn mark(&mut self, refs: &[RowRef]) {
        let Some(words) = &mut self.bits else { return };
        for bit in refs.iter().filter(|at| at.row != ABSENT).map(|at| bit_of(at.row)) {
            if bit / 64 >= words.len() {
                words.resize(bit / 64 + 1, 0);
            }
            words[bit / 64] |= 1 << (bit % 64);
        }
    }

    pub fn has(&self, row: u32) -> bool {
        let bit = bit_of(row);
        let is_set = |word: &u64| word >> (bit % 64) & 1 == 1;
        self.bits.as_ref().is_none_or(|words| words.get(bit / 64).is_some_and(is_set))
    }
}

/// Rows with weights get the even bits, and those that wait, whose top bit is set, the odd ones.
fn bit_of(row: u32) -> usize {
    row.rotate_left(1) as usize
}
