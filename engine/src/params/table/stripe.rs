//! One stripe of a table: its index, its rows, and the counts of the ids that wait for a row.

use std::sync::Arc;

use oxteam_base::Result;

use super::changes::Changes;
use super::disk::Disk;
use super::half::{Rounding, WideRows};
use super::index::Index;
use super::locks::VISIT_IDS;
use super::memory_limit::MemoryLimit;
use super::storage::{RowLayout, Storage};
use super::{ABSENT, TableSize};
use crate::device::simd::{prefetch, prefetch_row};
use crate::params::{Decay, RowRef};

/// The index's entry for an id that has no weights yet is this bit and its place in `waiting`.
pub(super) const WAITING: u32 = 1 << 31;
/// An id's shows, its clicks, and its age: the number of shrinks since it was last shown.
pub(super) type Counts = [f32; 3];

/// What looking up an id that the stripe has not seen does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unseen {
    /// Nothing: its row is `ABSENT`.
    Absent,
    /// It gets a row with its initial weights.
    Initialized,
    /// It gets a row whose weights the caller sees to.
    Blank,
    /// It gets counts, and waits to be admitted.
    Waiting,
}

pub(super) struct Stripe {
    /// Its place among the table's stripes.
    pub number: usize,
    /// `None` in a fixed table, where a row follows from its id.
    pub index: Option<Index>,
    pub storage: Storage,
    /// The rows that a growing stripe has in its storage.
    pub len: usize,
    /// Counts the times that rows have moved, or left memory.
    pub generation: u64,
    waiting: Vec<Counts>,
    /// The places in `waiting` that admitted ids have left.
    vacated: Vec<u32>,
    /// The rows that [`remove`](Self::remove) has left unused.
    freed: Vec<u32>,
    pub changes: Changes,
    /// The ids that are not in memory, if the table has a `disk`.
    pub disk: Option<Box<Disk>>,
    wide: WideRows,
    evicted: u64,
    memory_limit: MemoryLimit,
    layout: Arc<RowLayout>,
}

impl Stripe {
    pub fn new(
        number: usize,
        layout: &Arc<RowLayout>,
        storage: Storage,
        grows: bool,
        memory_limit: Option<f64>,
        disk: Option<Box<Disk>>,
    ) -> Self {
        Self {
            number,
            index: grows.then(Index::default),
            storage,
            len: 0,
            generation: 0,
            waiting: Vec::new(),
            vacated: Vec::new(),
            freed: Vec::new(),
            changes: Changes::default(),
            disk,
            wide: WideRows::default(),
            evicted: 0,
            memory_limit: MemoryLimit::new(memory_limit, number),
            layout: Arc::clone(layout),
        }
    }

    /// Fills in the rows of `refs`, whose positions index `ids`. If unseen ids get rows, all of the
    /// rows are about to change, and are marked so. Those on disk must have been [fetched](Self::fetch).
    pub fn find(&mut self, ids: &[u64], refs: &mut [RowRef], unseen: Unseen) -> Result<()> {
        let Self { index, storage, len, waiting, vacated, freed, layout, .. } = self;
        if let Some(index) = index {
            // The caller is about to use the rows, unless they are too many to stay in the cache.
            let floats = if refs.len() <= 2 * VISIT_IDS { &*storage.floats() } else { &[] };
            let (stride, last) = (layout.stride(), floats.len().saturating_sub(1));
            let last_weight = layout.weight_words - 1;
            index.look_up(ids, refs, |row| {
                let start = last.min(row as usize * stride);
                prefetch(floats, start);
                // Rows that are not whole cache lines often have their weights in two.
                if !stride.is_multiple_of(16) {
                    prefetch(floats, start + last_weight);
                }
            });
        }
        if let (Some(index), false) = (index, unseen == Unseen::Absent) {
            storage.reserve(refs.len(), layout)?;
            if unseen == Unseen::Waiting {
                waiting.try_reserve(refs.len()).map_err(|_| layout.out_of_memory())?;
            }
            let mut add = |id: u64| match unseen {
                Unseen::Absent => ABSENT,
                Unseen::Initialized | Unseen::Blank => {
                    let id = (unseen == Unseen::Initialized).then_some(id);
                    new_row(storage, (len, freed), id, layout)
                }
                Unseen::Waiting => new_place(waiting, vacated),
            };
            for at in refs.iter_mut().filter(|at| at.row == ABSENT) {
                let id = ids[at.position as usize];
                // A saved table's ids may repeat.
                at.row = match index.get(id) {
                    ABSENT => index.insert(id, layout.is_roomy, || add(id)),
                    row => Ok(row),
                }
                .map_err(|_| layout.out_of_memory())?;
            }
        }
        if matches!(unseen, Unseen::Initialized | Unseen::Blank) {
            self.mark(refs);
        }
        if unseen == Unseen::Absent {
            return Ok(());
        }
        let bytes = self.size_in_memory().bytes;
        self.memory_limit.check(bytes).map_err(|usage| self.layout.out_of_memory().context(usage))
    }

    /// Notes that these rows change.
    #[inline]
    pub fn mark(&mut self, refs: &[RowRef]) {
        self.changes.mark(refs);
        self.disk.iter_mut().for_each(|disk| disk.usage.note_change(refs));
    }

    /// Adds an id that has been on disk with its row, or only with the counts that end that.
    pub fn restore(&mut self, id: u64, waits: bool, words: &[u32]) -> Result<u32> {
        let Self { index, storage, len, waiting, vacated, freed, layout, .. } = self;
        storage.reserve(1, layout)?;
        let add = || match waits {
            true => new_place(waiting, vacated),
            false => new_row(storage, (len, freed), None, layout),
        };
        let row = index.get_or_insert_default().insert(id, layout.is_roomy, add);
        let (row, floats) = (row.map_err(|_| layout.out_of_memory())?, bytemuck::cast_slice(words));
        match self.row(row) {
            Some(row) => row.copy_from_slice(floats),
            None => self.counts(row).copy_from_slice(&floats[floats.len() - 3..]),
        }
        Ok(row)
    }

    /// Gives an id that waits a row with its initial weights and its counts, and points `at` there.
    /// The `find` that it came from has made room.
    pub fn admit(&mut self, id: u64, at: &mut RowRef) {
        let counts = *self.counts(at.row);
        self.vacated.push(at.row - WAITING);
        at.row =
            new_row(&mut self.storage, (&mut self.len, &mut self.freed), Some(id), &self.layout);
        *self.counts(at.row) = counts;
        self.index.iter_mut().for_each(|index| index.move_to(id, at.row));
    }

    /// Drops an id, and moves no other.
    pub fn remove(&mut self, id: u64) {
        match self.index.as_mut().map_or(ABSENT, |index| index.remove(id)) {
            ABSENT => {}
            row @ WAITING.. => self.vacated.push(row - WAITING),
            row => self.freed.push(row),
        }
    }

    /// `None` for a row that is absent or waits.
    #[inline]
    pub fn row(&mut self, row: u32) -> Option<&mut [f32]> {
        let stride = self.layout.stride();
        self.storage.floats().get_mut(row as usize * stride..(row as usize + 1) * stride)
    }

    /// As [`WideRows::visit`]. Rows of floats are not copied for it.
    #[inline]
    pub fn with_rows(
        &mut self,
        refs: &[RowRef],
        rounding: Option<Rounding>,
        each: impl FnMut(&mut [f32], usize, &[RowRef]),
    ) {
        self.wide.visit((&mut self.storage, &self.layout), refs, rounding, each);
    }

    /// Applies the decay that each row has missed to the copy of its weights at its position.
    pub fn catch_up_copies(&mut self, decay: Decay, refs: &[RowRef], copies: &mut [f32]) {
        let dim = self.layout.dim;
        self.with_rows(refs, None, |store, stride, refs| {
            for at in refs {
                if let Some(row) =
                    store.get(at.row as usize * stride..(at.row as usize + 1) * stride)
                {
                    decay.read(row, &mut copies[at.position as usize * dim..][..dim]);
                }
            }
        });
    }

    /// Asks for the cache lines of a row, which need not exist.
    #[inline]
    pub fn prefetch(&mut self, row: u32) {
        let stride = self.layout.stride();
        prefetch_row(self.storage.floats(), row as usize * stride, stride);
    }

    /// The counts of a row that is not absent, in a table that keeps counts.
    #[inline]
    pub fn counts(&mut self, row: u32) -> &mut Counts {
        if row >= WAITING {
            return &mut self.waiting[(row - WAITING) as usize];
        }
        let end = (row as usize + 1) * self.layout.stride();
        &mut self.storage.floats()[end - 3..end].as_chunks_mut().0[0]
    }

    pub fn counts_or_zeros(&mut self, row: u32) -> Counts {
        if row == ABSENT { Counts::default() } else { *self.counts(row) }
    }

    /// Copies each row's shows and clicks to its position among the pairs in `to`.
    pub fn copy_counts(&mut self, refs: &[RowRef], to: &mut [f32]) {
        for at in refs {
            let [shows, clicks, _] = self.counts_or_zeros(at.row);
            to.as_chunks_mut().0[at.position as usize] = [shows, clicks];
        }
    }

    pub fn size(&self) -> TableSize {
        let Some(disk) = &self.disk else { return self.size_in_memory() };
        let [ids, waiting] = disk.ids.map(|count| count as u64);
        self.size_in_memory() + TableSize { ids, waiting, evicted: 0, bytes: disk.memory() as u64 }
    }

    /// It depends only on which ids there are, and so is the same after a resume.
    pub fn size_in_memory(&self) -> TableSize {
        let waiting = self.waiting.len() - self.vacated.len();
        let size = self.layout.size_of(self.len - self.freed.len(), waiting);
        TableSize { evicted: self.evicted, ..size }
    }

    /// The memory that ids have left, and no others have taken.
    pub fn vacant_bytes(&self) -> usize {
        4 * self.layout.stride() * self.freed.len() + size_of::<Counts>() * self.vacated.len()
    }

    /// Makes room in an empty growing stripe for about `ids` ids, which spares it its rehashing.
    pub fn reserve(&mut self, ids: usize, with_rows: bool) -> Result<()> {
        let Some(index) = self.index.as_mut().filter(|index| index.len() == 0) else {
            return Ok(());
        };
        *index = Index::for_ids(ids).map_err(|_| self.layout.out_of_memory())?;
        self.storage.reserve(if with_rows { ids } else { 0 }, &self.layout)
    }

    /// Maps each id and its counts to a key.
    pub fn keys(&mut self, key: impl Fn(u64, Counts) -> u64) -> Vec<u64> {
        let index = self.index.take();
        let keys = index
            .iter()
            .flat_map(Index::entries)
            .map(|(id, row)| key(id, *self.counts(row)))
            .collect();
        self.index = index;
        keys
    }

    /// Drops the ids that `keep` refuses, and gives their memory back. The other ids' rows move.
    pub fn retain(&mut self, mut keep: impl FnMut(u64, &mut Counts) -> bool) -> Result<()> {
        let Some(before) = self.index.as_ref().map(Index::len) else { return Ok(()) };
        let (mut dropped, mut removed) =
            (self.retain_on_disk(&mut keep)?, self.changes.take_removals());
        let outcome = self.compact(|id, row, counts| {
            let is_kept = keep(id, counts);
            if !is_kept {
                removed.note_removal(id, row >= WAITING, before);
                dropped += 1;
            }
            is_kept
        });
        self.changes.put_removals(removed);
        self.evicted += dropped as u64;
        self.changes.has_shrunk = true;
        outcome
    }

    /// Keeps in memory only the ids that `keep` wants, which gets each with its row and its counts.
    pub fn compact(&mut self, mut keep: impl FnMut(u64, u32, &mut Counts) -> bool) -> Result<()> {
        // The old index is freed before the new one is built, which keeps the peak low.
        let Some(old) = self.index.as_mut().map(std::mem::take) else { return Ok(()) };
        let (mut admitted, mut waiting) = (vec![0; self.len], vec![None; self.waiting.len()]);
        for (id, row) in old.entries() {
            match row.checked_sub(WAITING) {
                Some(place) => waiting[place as usize] = Some(id),
                None => admitted[row as usize] = id,
            }
        }
        drop(old);

        let (marks, stride) = (self.changes.take_marks(), self.layout.stride());
        let usage = self.disk.as_mut().map(|disk| std::mem::take(&mut disk.usage));
        let (usage, mut freed) = (usage.unwrap_or_default(), std::mem::take(&mut self.freed));
        let carry = |changes: &mut Changes, disk: &mut Option<Box<Disk>>, from: u32, to: u32| {
            if marks.has(from) {
                changes.mark_row(to);
            }
            disk.iter_mut().for_each(|disk| disk.usage.carry(&usage, from, to));
        };
        freed.sort_unstable();
        let mut freed = freed.into_iter().peekable();
        (self.len, self.generation) = (0, self.generation + 1);
        for from in 0..admitted.len() {
            let (id, row) = (admitted[from], from as u32);
            if freed.next_if_eq(&row).is_none() && keep(id, row, self.counts(row)) {
                let floats = from * stride..(from + 1) * stride;
                self.storage.floats().copy_within(floats, self.len * stride);
                admitted[self.len] = id;
                carry(&mut self.changes, &mut self.disk, row, self.len as u32);
                self.len += 1;
            }
        }
        admitted.truncate(self.len);
        self.storage.truncate(self.len * stride, &self.layout)?;
        let (mut ids, mut to) = (waiting.iter_mut().zip(WAITING..), WAITING);
        self.waiting.retain_mut(|counts| {
            let Some((id, from)) = ids.next() else { return false };
            id.take_if(|id| !keep(*id, from, counts));
            if id.is_some() {
                carry(&mut self.changes, &mut self.disk, from, to);
                to += 1;
            }
            id.is_some()
        });
        self.waiting.shrink_to_fit();
        self.vacated = Vec::new();

        let out_of_memory = |_| self.layout.out_of_memory();
        let mut index = Index::for_ids(self.len + self.waiting.len()).map_err(out_of_memory)?;
        for (row, id) in admitted.iter().enumerate() {
            if let Some(ahead) = admitted.get(row + 16) {
                index.prefetch(*ahead);
            }
            index.insert(*id, false, || row as u32).map_err(out_of_memory)?;
        }
        for (id, row) in waiting.into_iter().flatten().zip(WAITING..) {
            index.insert(id, false, || row).map_err(out_of_memory)?;
        }
        self.index = Some(index);
        Ok(())
    }
}

/// Takes a vacated place among the ids that wait, or appends one.
#[inline]
fn new_place(waiting: &mut Vec<Counts>, vacated: &mut Vec<u32>) -> u32 {
    let place = vacated.pop().unwrap_or_else(|| {
        waiting.push(Counts::default());
        waiting.len() as u32 - 1
    });
    waiting[place as usize] = Counts::default();
    place | WAITING
}

/// Takes a freed row or appends one, with the initial weights of `id` if one is given.
#[inline]
fn new_row(
    storage: &mut Storage,
    (len, freed): (&mut usize, &mut Vec<u32>),
    id: Option<u64>,
    layout: &RowLayout,
) -> u32 {
    if let Some(row) = freed.pop() {
        if let Some(ahead) = freed.iter().nth_back(3) {
            prefetch_row(storage.floats(), *ahead as usize * layout.stride(), layout.stride());
        }
        layout.start_row(
            &mut storage.floats()[row as usize * layout.stride()..][..layout.stride()],
            id,
        );
        return row;
    }
    storage.push(id, layout);
    *len += 1;
    *len as u32 - 1
}
