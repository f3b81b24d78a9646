//! A table's ids in order, which for a table on disk are too many for memory.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use oxteam_base::{Cancel, Result};

use super::file::{Blob, BlobWriter, TableFile, Wait};
use super::record::{Kind, changed_in, id_of, kind_of, merge};
use crate::params::table::index::Index;
use crate::params::table::locks::STRIPES;
use crate::params::table::stripe::{Stripe, WAITING};
use crate::params::table::{Table, Which};

/// Distinct ids, ascending, in memory or in a table's file.
pub struct SortedIds(Place);

enum Place {
    Memory(Vec<u64>),
    Disk(Blob),
}

impl Default for SortedIds {
    fn default() -> Self {
        Self(Place::Memory(Vec::new()))
    }
}

impl SortedIds {
    /// How many there are.
    pub fn count(&self) -> usize {
        match &self.0 {
            Place::Memory(ids) => ids.len(),
            Place::Disk(blob) => blob.len() as usize / 8,
        }
    }

    /// The ids at these places.
    pub fn get(&self, places: Range<usize>) -> Result<Cow<'_, [u64]>> {
        match &self.0 {
            Place::Memory(ids) => Ok(ids[places].into()),
            Place::Disk(blob) => {
                let mut ids = vec![0; places.len()];
                blob.read(8 * places.start as u64, bytemuck::cast_slice_mut(&mut ids), Wait::Yes)?;
                Ok(ids.into())
            }
        }
    }

    /// How many are below `id`.
    pub fn count_below(&self, id: u64) -> Result<usize> {
        let mut range = 0..self.count();
        while range.len() > 256 {
            let middle = range.start.midpoint(range.end);
            let is_below = self.get(middle..middle + 1)?[0] < id;
            range = if is_below { middle + 1..range.end } else { range.start..middle };
        }
        Ok(range.start + self.get(range)?.partition_point(|other| *other < id))
    }
}

impl Table {
    /// As [`ids`](Self::ids), in bounded memory if the table is on disk.
    pub fn sorted_ids(&self, which: Which) -> Result<SortedIds> {
        let Some(file) = self.files.first() else {
            return Ok(SortedIds(Place::Memory(self.ids(which)?)));
        };
        let mut lists: [Option<Blob>; STRIPES] = Default::default();
        let jobs = lists.iter_mut().enumerate().map(|(stripe, list)| {
            move || self.stripes.lock(stripe).list(file, which).map(|ids| *list = Some(ids))
        });
        self.pool.run(&Cancel::default(), jobs)?;
        let mut all = BlobWriter::new(file);
        merge(lists.iter().flatten(), 2, |id| all.push(id))?;
        Ok(SortedIds(Place::Disk(all.finish()?)))
    }
}

impl Stripe {
    fn list(&self, file: &Arc<TableFile>, which: Which) -> Result<Blob> {
        let (only_changed, only_admitted) = (which.is_only_changed(), which.is_only_admitted());
        let is_wanted = |row: u32| {
            (!only_changed || self.changes.has(row)) && (!only_admitted || row < WAITING)
        };
        let entries = self.index.iter().flat_map(Index::entries);
        let mut in_memory = Vec::from_iter(entries.map(|(id, row)| (id, is_wanted(row))));
        in_memory.sort_unstable_by_key(|(id, _)| *id);
        let (mut in_memory, mut list) = (in_memory.into_iter().peekable(), BlobWriter::new(file));
        let mut push = |(id, is_wanted): (u64, bool)| {
            if is_wanted { list.push(&[id as u32, (id >> 32) as u32]) } else { Ok(()) }
        };
        if let Some(disk) = &self.disk {
            let period = if only_changed { self.changes.period() } else { 0 };
            disk.levels.scan(period, |record| {
                let id = id_of(record);
                while let Some(earlier) = in_memory.next_if(|(other, _)| *other < id) {
                    push(earlier)?;
                }
                let is_wanted = changed_in(record) >= period
                    && match kind_of(record) {
                        Kind::Admitted => true,
                        Kind::Waiting => !only_admitted,
                        Kind::Removed => false,
                    };
                push(in_memory.next_if(|(other, _)| *other == id).unwrap_or((id, is_wanted)))
            })?;
        }
        in_memory.try_for_each(push)?;
        list.finish()
    }
}
