//! How much each row in memory is used, and whether the disk has it as it is.

use crate::params::RowRef;
use crate::params::table::ABSENT;
use crate::params::table::changes::bit_of;

const CLEAN: u8 = 0x80;
const HOTTEST: u8 = CLEAN - 1;
/// The heat that one batch adds.
const USE: u8 = 8;

#[derive(Default)]
pub(in crate::params::table) struct Usage {
    /// For each row, its heat and `CLEAN`. A row beyond the end is cold and not clean.
    marks: Vec<u8>,
    /// The uses since the rows have last cooled.
    uses: usize,
}

impl Usage {
    pub fn memory(&self) -> usize {
        self.marks.capacity()
    }

    fn get(&self, row: u32) -> u8 {
        self.marks.get(bit_of(row)).copied().unwrap_or(0)
    }

    #[inline]
    fn at(&mut self, row: u32) -> &mut u8 {
        if bit_of(row) >= self.marks.len() {
            self.marks.resize(bit_of(row) + 64, 0);
        }
        &mut self.marks[bit_of(row)]
    }

    pub fn note_use(&mut self, refs: &[RowRef]) {
        for at in refs.iter().filter(|at| at.row != ABSENT) {
            let mark = self.at(at.row);
            *mark = *mark & CLEAN | ((*mark & HOTTEST) + USE).min(HOTTEST);
        }
        self.uses += refs.len();
    }

    pub fn note_change(&mut self, refs: &[RowRef]) {
        refs.iter().filter(|at| at.row != ABSENT).for_each(|at| *self.at(at.row) &= HOTTEST);
    }

    /// The row has just come from the disk.
    pub fn note_read(&mut self, row: u32) {
        *self.at(row) = CLEAN;
    }

    /// The row has left memory.
    pub fn forget(&mut self, row: u32) {
        *self.at(row) = 0;
    }

    /// The disk has lost its copies of all rows.
    pub fn note_loss(&mut self) {
        self.marks.iter_mut().for_each(|mark| *mark &= HOTTEST);
    }

    pub fn is_clean(&self, row: u32) -> bool {
        self.get(row) & CLEAN != 0
    }

    /// The lowest leave memory first.
    pub fn priority(&self, row: u32) -> u64 {
        u64::from(self.get(row) & HOTTEST) << 32 | bit_of(row) as u64
    }

    /// Takes the mark of a row that has moved.
    pub fn carry(&mut self, before: &Self, from: u32, to: u32) {
        *self.at(to) = before.get(from);
    }

    /// Lets the uses so far count for less. It waits for batches, so that a save or a load makes no row cold.
    pub fn cool(&mut self) {
        if self.uses > self.marks.len() / 8 {
            self.marks.iter_mut().for_each(|mark| *mark -= (*mark & HOTTEST).div_ceil(8));
            self.uses = 0;
        }
    }
}
