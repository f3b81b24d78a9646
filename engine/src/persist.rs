//! The root scope as checkpoints see it: each parameter is its weights and then each array of the
//! optimizer's state, all of one shape.

use std::sync::atomic::Ordering;

use oxteam_base::{Error, Result};

use crate::root::TableStore;
use crate::{Optimizer, RootScope};

/// For the crate that saves and loads, which checks sizes and ids first.
#[doc(hidden)]
impl RootScope {
    /// The names of the arrays that follow the weights.
    pub fn state_names(&self) -> &'static [&'static str] {
        self.optimizer.as_ref().map_or(&[], Optimizer::state_names)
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

    /// Of this rank's ids, those whose rows may have changed since the last `forget_changes`.
    pub fn changed_ids(&self, table: &str) -> Result<Vec<u64>> {
        let lazy = self.optimizer.is_none_or(|optimizer| optimizer.lazy);
        Ok(self.store(table)?.map_or_else(Vec::new, |store| store.ids(lazy)))
    }

    pub fn forget_changes(&self) {
        self.parts().flat_map(|part| &part.tables).for_each(|store| match store {
            TableStore::Host(table) => table.forget_changes(),
            TableStore::Device(table) => table.forget_changes(),
        });
    }
}
