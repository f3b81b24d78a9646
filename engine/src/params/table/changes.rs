//! Which rows of a stripe have changed and which ids have left it, so that a delta can hold only those.

use super::ABSENT;
use crate::params::RowRef;

#[derive(Default)]
pub(super) struct Changes {
    /// A bit for each row. Until it is first cleared it is `None`, and all rows count as changed.
    bits: Option<Vec<u64>>,
    /// The times that it has been cleared.
    clears: u32,
    /// Rows have been dropped or their counts have decayed, which the bits cannot show.
    pub has_shrunk: bool,
    pub records_removals: bool,
    /// The dropped ids that had weights, and those that waited. `None` if the list is not whole.
    removed: Option<[Vec<u64>; 2]>,
}

impl Changes {
    pub fn clear(&mut self) {
        self.bits.get_or_insert_default().clear();
        self.clears += 1;
        (self.has_shrunk, self.removed) = (false, self.records_removals.then(Default::default));
    }

    /// A number from 1 for the time since it was last cleared, which a changed row takes to the disk.
    pub fn period(&self) -> u32 {
        self.clears + 1
    }

    /// Before rows move: takes the marks, which the caller sets again in the new places.
    pub fn take_marks(&mut self) -> Self {
        Self { bits: self.bits.as_mut().map(std::mem::take), ..Self::default() }
    }

    /// Takes the list of removed ids, for the caller to add to while rows move.
    pub fn take_removals(&mut self) -> Self {
        Self { removed: self.removed.take(), ..Self::default() }
    }

    pub fn put_removals(&mut self, taken: Self) {
        self.removed = taken.removed;
    }

    /// For a row whose place another has had.
    pub fn unmark_row(&mut self, row: u32) {
        if let Some(word) = self.bits.as_mut().and_then(|words| words.get_mut(bit_of(row) / 64)) {
            *word &= !(1 << (bit_of(row) % 64));
        }
    }

    pub fn mark_row(&mut self, row: u32) {
        self.mark(&[RowRef { row, position: 0 }]);
    }

    /// Gives the list up once it is much longer than a stripe with so many `ids`, as a full save is then smaller.
    pub fn note_removal(&mut self, id: u64, was_waiting: bool, ids: usize) {
        self.removed.take_if(|lists| {
            lists[usize::from(was_waiting)].push(id);
            lists[0].len() + lists[1].len() > 2 * ids + 4096
        });
    }

    pub fn removed(&self, with_waiting: bool) -> Option<&[Vec<u64>]> {
        self.removed.as_ref().map(|lists| &lists[..=usize::from(with_waiting)])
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
pub(super) fn bit_of(row: u32) -> usize {
    row.rotate_left(1) as usize
}
