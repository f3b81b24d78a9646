//! A growing stripe's map from ids to rows.
//!
//! It is an open-addressing table of our own because a look-up's one cache miss must be
//! prefetched a dozen ids ahead, which general hash maps do not offer.

use oxteam_base::{mix64, prefer_huge_pages};

use super::ABSENT;
use crate::optimizer::{PREFETCH_DISTANCE, RowRef};
use crate::simd::prefetch;

/// Twelve bytes: the id is split so that the entry needs no padding.
#[derive(Clone, Copy)]
struct Entry {
    id: [u32; 2],
    row: u32,
}

const VACANT: Entry = Entry { id: [0; 2], row: ABSENT };

impl Entry {
    fn id(&self) -> u64 {
        bytemuck::cast(self.id)
    }
}

#[derive(Default)]
pub(super) struct Index {
    entries: Vec<Entry>,
    len: usize,
}

impl Index {
    /// Makes room for `more` ids, keeping at most three quarters full. False if there is none.
    pub fn reserve(&mut self, more: usize) -> bool {
        let needed = self.len + more;
        if 4 * needed <= 3 * self.entries.len() {
            return true;
        }
        let (size, mut entries) = ((2 * needed).max(64), Vec::new());
        if needed >= ABSENT as usize || entries.try_reserve_exact(size).is_err() {
            return false;
        }
        prefer_huge_pages(&mut entries);
        entries.resize(size, VACANT);
        for entry in std::mem::replace(&mut self.entries, entries)
            .into_iter()
            .filter(|entry| entry.row != ABSENT)
        {
            let at = self.probe(entry.id());
            self.entries[at] = entry;
        }
        true
    }

    #[inline]
    fn prefetch(&self, id: u64) {
        prefetch(&self.entries, self.home(id));
    }

    /// Fills in the rows of `refs`, whose ids are in `ids`. An unseen id is `ABSENT` or, with
    /// `grow`, gets the row that `append` makes for it. Growing needs room from `reserve`.
    #[inline]
    pub fn find_rows(
        &mut self,
        ids: &[u64],
        refs: &mut [RowRef],
        grow: bool,
        mut append: impl FnMut(u64) -> u32,
    ) {
        if self.entries.is_empty() {
            return;
        }
        let id_of = |at: &RowRef| ids[at.position as usize];
        refs.iter().take(PREFETCH_DISTANCE).for_each(|at| self.prefetch(id_of(at)));
        for next in 0..refs.len() {
            refs.get(next + PREFETCH_DISTANCE).inspect(|ahead| self.prefetch(id_of(ahead)));
            let id = id_of(&refs[next]);
            let at = self.probe(id);
            if grow && self.entries[at].row == ABSENT {
                self.entries[at] = Entry { id: bytemuck::cast(id), row: append(id) };
                self.len += 1;
            }
            refs[next].row = self.entries[at].row;
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Each id and its row.
    pub fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.entries.iter().filter(|entry| entry.row != ABSENT).map(|entry| (entry.id(), entry.row))
    }

    #[inline]
    fn home(&self, id: u64) -> usize {
        ((u128::from(mix64(id)) * self.entries.len() as u128) >> 64) as usize
    }

    /// The entry that holds `id`, or the vacant one where it belongs.
    #[inline]
    fn probe(&self, id: u64) -> usize {
        let mut at = self.home(id);
        while self.entries[at].id() != id && self.entries[at].row != ABSENT {
            at = if at + 1 == self.entries.len() { 0 } else { at + 1 };
        }
        at
    }
}
