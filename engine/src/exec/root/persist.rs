//! The root scope as checkpoints see it. Each parameter is a list of arrays: its weights, and then
//! the state that it keeps beside them.

use std::sync::atomic::Ordering;

use oxteam_base::{Error, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::exec::{Parameters, RootScope};
use crate::graph::ParamKind;
use crate::params::{SortedIds, StateArray, Table, TableSize, Which};
use crate::passes::Carried;

/// For the crate that saves and loads, which checks sizes and ids first. What is written to a
/// parameter whose stage is on other ranks is ignored.
#[doc(hidden)]
impl RootScope {
    /// The arrays that follow a parameter's weights.
    pub fn state(&self, name: &str) -> Vec<StateArray> {
        self.program.find(name).map(|id| self.program.state_of(id)).unwrap_or_default()
    }

    /// The number of updates that have been applied.
    pub fn updates(&self) -> u64 {
        self.parts().next().map_or(0, |part| part.updates())
    }

    pub fn set_updates(&self, updates: u64) {
        self.parts().for_each(|part| part.clock.steps.store(updates, Ordering::Relaxed));
    }

    /// A hash of the dense weights and of the number of updates, on which replicas must agree.
    pub fn fingerprint(&self) -> Result<u64> {
        self.program.params.iter().try_fold(self.updates(), |hash, (_, spec)| {
            Ok(xxh3_64_with_seed(bytemuck::cast_slice(&self.array(&spec.name, 0)?), hash))
        })
    }

    /// One array of a dense parameter.
    pub fn array(&self, name: &str, array: usize) -> Result<Vec<f32>> {
        let Some((params, index)) = self.locate_dense(name)? else {
            let rank = self.other_holder(name)?.unwrap_or_default();
            return Err(Error::config(format!("`{name}` is in a stage on rank {rank}")));
        };
        params.dense.get(index, array)
    }

    pub fn set_array(&self, name: &str, array: usize, values: &[f32]) -> Result<()> {
        let found = self.locate_dense(name)?;
        found.map_or(Ok(()), |(params, index)| params.dense.set(index, array, values))
    }

    /// Like `set_array`, for values that were saved by a model with other inputs.
    pub fn carry_array(
        &self,
        name: &str,
        array: usize,
        saved: &[f32],
        how: &Carried,
    ) -> Result<()> {
        let Some((params, index)) = self.locate_dense(name)? else { return Ok(()) };
        let mut values = params.dense.get(index, array)?;
        how.apply(saved, &mut values, array == 0);
        params.dense.set(index, array, &values)
    }

    fn locate_dense(&self, name: &str) -> Result<Option<(&Parameters, usize)>> {
        match self.kind(name)? {
            ParamKind::Dense(_) => self.locate(name),
            _ => Err(Error::config(format!("`{name}` is a table"))),
        }
    }

    /// Fills as many arrays as are given from this rank's rows for these ids.
    pub fn read_rows(&self, name: &str, ids: &[u64], arrays: &mut [&mut [f32]]) -> Result<()> {
        match self.table(name)? {
            Some(table) if self.table_spec(name)?.is_counts => table.read_counts(ids, arrays[0]),
            Some(table) => table.read_rows(ids, arrays),
            None => Ok(()),
        }
    }

    pub fn write_rows(&self, name: &str, ids: &[u64], arrays: &[&[f32]]) -> Result<()> {
        match self.table(name)? {
            Some(table) if self.table_spec(name)?.is_counts => table.write_counts(ids, arrays[0]),
            Some(table) => table.write_rows(ids, arrays),
            None => Ok(()),
        }
    }

    /// Makes room for about `rows` rows over all ranks.
    pub fn expect_rows(&self, name: &str, rows: usize) -> Result<()> {
        self.table_spec(name)?;
        let Some((params, index)) = self.locate(name)? else { return Ok(()) };
        params.tables[index].reserve(rows / params.shard.size)
    }

    /// The ids that this rank has to save. `with_state` adds those that wait to be admitted. With
    /// `changed`, they are only those whose rows may have changed since the last `forget_changes`.
    pub fn ids_to_save(&self, name: &str, with_state: bool, changed: bool) -> Result<SortedIds> {
        let (spec, Some(table)) = (self.table_spec(name)?, self.table(name)?) else {
            return Ok(SortedIds::default());
        };
        // A state says what decay its row still owes, but a weight or a count has changed by it.
        let has_decayed = if spec.is_counts { table.has_shrunk() } else { spec.catches_up() };
        let only_changed = changed && (with_state || !has_decayed);
        table.sorted_ids(match (with_state || spec.is_counts, only_changed) {
            (true, true) => Which::Changed,
            (true, false) => Which::All,
            (false, true) => Which::ChangedAdmitted,
            (false, false) => Which::Admitted,
        })
    }

    pub fn forget_changes(&self) {
        self.tables().for_each(Table::forget_changes);
    }

    /// Whether a table has shrunk or evicted since then, which its changed rows do not tell.
    pub fn has_shrunk(&self) -> bool {
        self.tables().any(Table::has_shrunk)
    }

    /// Shrinks the tables that have no period of their own.
    pub fn end_epoch(&self) -> Result<()> {
        self.tables().try_for_each(Table::end_epoch)
    }

    /// What this rank has of a table, if it grows and any of it is here.
    pub fn table_size(&self, name: &str) -> Option<TableSize> {
        if self.table_spec(name).ok()?.is_counts { None } else { self.table(name).ok()??.size() }
    }

    pub(super) fn tables(&self) -> impl Iterator<Item = &Table> {
        self.parts().flat_map(|part| part.distinct_tables())
    }
}
