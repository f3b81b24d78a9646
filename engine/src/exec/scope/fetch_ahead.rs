//! Fetching the rows of tables on disk for batches that no worker has yet.

use std::sync::Arc;

use oxteam_base::{Batch, Result};

use crate::exec::{Parameters, Scope, first_lock};
use crate::params::{Table, WorkingSet};

/// What one reader thread fetches rows with. Each clone has memory of its own.
pub struct RowFetcher {
    params: Arc<Parameters>,
    set: WorkingSet,
}

/// For the workers crate.
#[doc(hidden)]
impl Scope {
    /// `None` without a table on disk, and where ranks share the tables, as most of a batch's rows
    /// are then elsewhere.
    pub fn row_fetcher(&self) -> Option<RowFetcher> {
        let is_useful =
            self.params.shard.size == 1 && self.params.distinct_tables().any(Table::is_on_disk);
        is_useful.then(|| RowFetcher::new(&self.params))
    }

    /// Whether a table's disk has lately been too slow for rows to be asked for when they are needed.
    pub fn fetches_ahead(&self) -> bool {
        self.params.distinct_tables().any(Table::fetches_ahead)
    }
}

impl RowFetcher {
    fn new(params: &Arc<Parameters>) -> Self {
        Self { params: Arc::clone(params), set: WorkingSet::new(1, params.program.slots.len()) }
    }

    /// Starts to read a batch's rows from the disk, without waiting for them.
    pub fn fetch(&mut self, batch: &Batch) -> Result<()> {
        let program = &self.params.program;
        for (table, (_, spec)) in self.params.tables.iter().zip(&program.tables) {
            let gather = |set: &mut WorkingSet| set.gather_ids(spec, &program.slots, batch);
            table.fetch_ahead(&mut self.set, gather, first_lock(batch.number as usize))?;
        }
        Ok(())
    }
}

impl Clone for RowFetcher {
    fn clone(&self) -> Self {
        Self::new(&self.params)
    }
}
