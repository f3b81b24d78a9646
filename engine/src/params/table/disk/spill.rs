//! Moving a stripe's rows between memory and the disk.
//!
//! Rows are only ever used in memory, so where they have been changes no result.

use std::sync::Arc;

use oxteam_base::Result;

use super::file::{TableFile, Wait};
use super::level::{Search, Wanted};
use super::levels::Levels;
use super::record::{HEAD, Kind, changed_in, head, id_of, kind_of};
use super::usage::Usage;
use crate::params::RowRef;
use crate::params::table::ABSENT;
use crate::params::table::index::Index;
use crate::params::table::stripe::{Counts, Stripe, Unseen, WAITING};

/// A spill leaves a stripe's memory this full.
const AFTER_SPILL: f64 = 0.7;

/// A stripe's part on disk.
pub(in crate::params::table) struct Disk {
    pub(super) levels: Levels,
    pub usage: Usage,
    /// The ids that are not in memory: those with weights, and those that wait.
    pub ids: [usize; 2],
    /// The bytes of memory that the stripe may take.
    limit: usize,
    search: Search,
}

impl Disk {
    pub fn new(file: &Arc<TableFile>, stride: usize, limit: usize) -> Box<Self> {
        let levels = Levels::new(file, stride, limit);
        Box::new(Self {
            levels,
            usage: Usage::default(),
            ids: [0; 2],
            limit,
            search: Search::default(),
        })
    }

    pub fn memory(&self) -> usize {
        self.levels.memory() + self.usage.memory()
    }
}

impl Stripe {
    /// Makes room, and then finds the rows of `refs` as `Unseen::Absent` does, in memory or on disk.
    /// Returns false if some have yet to come, for which it has not waited.
    pub fn fetch(&mut self, ids: &[u64], refs: &mut [RowRef], wait: Wait) -> Result<bool> {
        self.make_room()?;
        self.find(ids, refs, Unseen::Absent)?;
        let Some(mut disk) = self.disk.take_if(|disk| !disk.levels.is_empty()) else {
            return Ok(true);
        };
        let Disk { levels, usage, ids: on_disk, search, .. } = &mut *disk;
        let absent = refs.iter().zip(0..).filter(|(at, _)| at.row == ABSENT);
        search.wanted.clear();
        search.wanted.extend(absent.map(|(at, it)| Wanted::new(ids[at.position as usize], it)));
        self.index
            .iter()
            .for_each(|index| search.wanted.iter().for_each(|it| index.prefetch(it.id)));
        let mut last = None;
        let outcome = levels.search(search, wait, |Wanted { id, number, .. }, record| {
            let row = match (kind_of(record), last) {
                (Kind::Removed, _) => return Ok(()),
                // The ids of a bulk read or write may repeat.
                (_, Some((before, row))) if before == id => row,
                (kind, _) => {
                    let row = self.restore(id, kind == Kind::Waiting, &record[HEAD..])?;
                    on_disk[kind as usize] -= 1;
                    usage.note_read(row);
                    if changed_in(record) == self.changes.period() {
                        self.changes.mark_row(row);
                    } else {
                        self.changes.unmark_row(row);
                    }
                    row
                }
            };
            (refs[number as usize].row, last) = (row, Some((id, row)));
            Ok(())
        });
        self.disk = Some(disk);
        outcome
    }

    /// As [`fetch`](Self::fetch) with waiting, for which all reads are under way together.
    pub fn fetch_all(&mut self, ids: &[u64], refs: &mut [RowRef]) -> Result<()> {
        if !self.fetch(ids, refs, Wait::No)? {
            self.fetch(ids, refs, Wait::Yes)?;
        }
        Ok(())
    }

    /// If the stripe has a disk and is over its budget, its coldest rows go there. The others may move.
    pub fn make_room(&mut self) -> Result<()> {
        while let Some(disk) = &self.disk {
            // Only in a budget of a few kilobytes does it take more than that to find the records.
            let room = disk.limit.saturating_sub(disk.memory()).max(disk.limit / 2);
            let bytes = self.size_in_memory().bytes as usize;
            if bytes > room {
                self.spill(1.0 - AFTER_SPILL * room as f64 / bytes as f64)?;
            } else if bytes + self.vacant_bytes() > room + disk.limit / 32 {
                // There is less room than there was, or other kinds of id come than have left.
                self.compact(|_, _, _| true)?;
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Takes this share of the ids out of memory. If they cannot be written, they stay.
    fn spill(&mut self, share: f64) -> Result<()> {
        let all_ids = self.id_count();
        let (Some(disk), Some(index)) = (&self.disk, &self.index) else { return Ok(()) };
        let mut priorities = Vec::with_capacity(index.len());
        priorities.extend(index.entries().map(|(_, row)| disk.usage.priority(row)));
        let last = ((share * index.len() as f64) as usize).min(index.len() - 1);
        let threshold = *priorities.select_nth_unstable(last).1;
        drop(priorities);
        let (mut changed, mut leaving) = (Vec::new(), Vec::with_capacity(last + 1));
        leaving.extend(index.entries().filter(|(_, row)| disk.usage.priority(*row) <= threshold));
        changed.extend(leaving.iter().filter(|(_, row)| !disk.usage.is_clean(*row)));
        changed.sort_unstable_by_key(|(id, _): &(u64, u32)| *id);

        let (mut level, mut record) =
            (disk.levels.writer(changed.len())?, vec![0; disk.levels.width]);
        for (place, &(id, row)) in changed.iter().enumerate() {
            if let Some((_, ahead)) = changed.get(place + 8) {
                self.prefetch(*ahead);
            }
            let kind = if row >= WAITING { Kind::Waiting } else { Kind::Admitted };
            let period = if self.changes.has(row) { self.changes.period() } else { 0 };
            record[..HEAD].copy_from_slice(&head(id, kind, period));
            match self.row(row) {
                Some(floats) => record[HEAD..].copy_from_slice(bytemuck::cast_slice(floats)),
                None => *counts_in(&mut record) = *self.counts(row),
            }
            level.push(&record)?;
        }
        drop(changed);
        let Some(disk) = &mut self.disk else { return Ok(()) };
        disk.levels.add(level)?;
        let waiting = leaving.iter().filter(|(_, row)| *row >= WAITING).count();
        disk.ids = [disk.ids[0] + leaving.len() - waiting, disk.ids[1] + waiting];
        leaving.iter().for_each(|(_, row)| disk.usage.forget(*row));
        disk.usage.cool();
        leaving.into_iter().for_each(|(id, _)| self.remove(id));
        self.generation += 1;
        self.disk.as_mut().map_or(Ok(()), |disk| disk.levels.compact(all_ids))
    }

    /// What [`retain`](Self::retain) does, for the ids that are not in memory. Returns how many it has dropped.
    pub fn retain_on_disk(
        &mut self,
        keep: &mut impl FnMut(u64, &mut Counts) -> bool,
    ) -> Result<usize> {
        let Self { disk: Some(disk), index: Some(index), changes, .. } = self else { return Ok(0) };
        let (before, mut kept) = (disk.ids[0] + disk.ids[1], [0; 2]);
        // The rows in memory are about to change, so their copies go.
        disk.usage.note_loss();
        disk.levels.rewrite(0, before, |record| {
            let (id, kind) = (id_of(record), kind_of(record));
            if index.get(id) != ABSENT {
                return false;
            } else if !keep(id, counts_in(record)) {
                changes.note_removal(id, kind == Kind::Waiting, index.len());
                return false;
            }
            kept[kind as usize] += 1;
            true
        })?;
        disk.ids = kept;
        Ok(before - kept[0] - kept[1])
    }

    /// Hides the records of ids that have been fetched and are about to be removed.
    pub fn remove_from_disk(&mut self, ids: &[u64], refs: &[RowRef]) -> Result<()> {
        let all_ids = self.id_count();
        let Some(disk) = self.disk.as_mut().filter(|disk| !disk.levels.is_empty()) else {
            return Ok(());
        };
        let known = refs.iter().filter(|at| at.row != ABSENT);
        let mut ids = Vec::from_iter(known.map(|at| ids[at.position as usize]));
        ids.sort_unstable();
        ids.dedup();
        let (mut level, mut record) = (disk.levels.writer(ids.len())?, vec![0; disk.levels.width]);
        for id in ids {
            record[..HEAD].copy_from_slice(&head(id, Kind::Removed, 0));
            level.push(&record)?;
        }
        disk.levels.add(level).and_then(|()| disk.levels.compact(all_ids))
    }

    fn id_count(&self) -> usize {
        let on_disk = self.disk.as_ref().map_or(0, |disk| disk.ids[0] + disk.ids[1]);
        on_disk + self.index.as_ref().map_or(0, Index::len)
    }
}

fn counts_in(record: &mut [u32]) -> &mut Counts {
    let first = record.len() - 3;
    &mut bytemuck::cast_slice_mut(&mut record[first..]).as_chunks_mut().0[0]
}
