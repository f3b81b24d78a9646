//! The root scope as checkpoints see it: each parameter is its weights and then each array of the
//! state that it keeps beside them.

use std::sync::atomic::Ordering;

use oxteam_base::{Error, Result};

use crate::root::TableStore;
use crate::table::{Counted, Which};
use crate::{RootScope, StateArray, TableSize};

/// For the crate that saves and loads, which checks sizes and ids first.
#[doc(hidden)]
impl RootScope {
    /// The arrays that follow a parameter's weights.
    pub fn state(&self, name: &str) -> Vec<StateArray> {
        self.program.find(name).map(|id| self.program.state_of(id)).unwrap_or_default()
    }

    /// The updates that have been applied.
    pub fn updates(&self) -> u64 {
        self.parts().next().map_or(0, |part| part.steps.load(Ordering::Relaxed))
    }

    pub fn set_updates(&self, updates: u64) {
        self.parts().for_each(|part| part.steps.store(updates, Ordering::Relaxed));
    }

    /// One array of a layer's parameter.
    pub fn array(&self, name: &str, array: usize) -> Result<Vec<f32>> {
        let Some(part) = self.part_with(name)? else {
            let rank = self.other_holder(name)?.unwrap_or_default();
            return Err(Error::config(format!("`{name}` is in a stage on rank {rank}")));
        };
        let param = part.layer_param(name)?;
        match &part.gpus {
            Some((_, dense)) => dense.get(param, array),
            None => Ok(part.dense[param].get(array)),
        }
    }

    /// A parameter of other ranks' stages is passed over.
    pub fn set_array(&self, name: &str, array: usize, values: &[f32]) -> Result<()> {
        let Some(part) = self.part_with(name)? else { return Ok(()) };
        let param = part.layer_param(name)?;
        match &part.gpus {
            Some((_, dense)) => dense.set(param, array, values)?,
            None => part.dense[param].set(array, values),
        }
        Ok(())
    }

    /// Fills the first so many arrays of this rank's rows for these ids.
    pub fn read_rows(&self, table: &str, ids: &[u64], arrays: &mut [&mut [f32]]) -> Result<()> {
        match self.store(table)? {
            Some(TableStore::Host(table)) => table.read_rows(ids, arrays),
            Some(TableStore::Device(table)) => table.read_rows(ids, arrays),
            None => Ok(()),
        }
    }

    pub fn write_rows(&self, table: &str, ids: &[u64], arrays: &[&[f32]]) -> Result<()> {
        match self.store(table)? {
            Some(TableStore::Host(table)) => table.write_rows(ids, arrays),
            Some(TableStore::Device(table)) => table.write_rows(ids, arrays),
            None => Ok(()),
        }
    }

    /// Says that about so many rows are coming, over all ranks.
    pub fn expect_rows(&self, table: &str, rows: usize) -> Result<()> {
        let ranks = self.part_with(table)?.map_or(1, |part| part.shard.size);
        let on_host = self.store(table)?.and_then(TableStore::on_host);
        on_host.map_or(Ok(()), |table| table.reserve(rows / ranks))
    }

    /// This rank's ids, with those that wait to be admitted. With `changed`, only those whose rows
    /// may have since the last `forget_changes`.
    pub fn known_ids(&self, table: &str, changed: bool) -> Result<Vec<u64>> {
        let which = if changed { Which::Changed } else { Which::All };
        Ok(self.store(table)?.map_or_else(Vec::new, |store| store.ids(which)))
    }

    /// Whether a table has shrunk or evicted since then, which its changed rows do not tell.
    pub fn has_been_swept(&self) -> bool {
        self.counted_tables().any(Counted::has_been_swept)
    }

    /// Shrinks the tables that have no period of their own.
    pub fn end_epoch(&self) -> Result<()> {
        self.counted_tables().filter(|table| table.shrinks_by_epoch()).try_for_each(Counted::shrink)
    }

    /// What this rank has of a table, if it grows and any of it is here.
    pub fn table_size(&self, table: &str) -> Option<TableSize> {
        match self.store(table).ok()?? {
            TableStore::Host(table) => table.size(),
            TableStore::Device(table) => table.size(),
        }
    }

    fn counted_tables(&self) -> impl Iterator<Item = &Counted> {
        self.parts().flat_map(|part| &part.tables).filter_map(|store| store.on_host()?.counted())
    }

    pub fn forget_changes(&self) {
        self.parts().flat_map(|part| &part.tables).for_each(|store| match store {
            TableStore::Host(table) => table.forget_changes(),
            TableStore::Device(table) => table.forget_changes(),
        });
    }
}
