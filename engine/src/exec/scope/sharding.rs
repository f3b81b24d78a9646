//! A scope's part in the exchange of rows, where ranks divide each table between them by id.

use std::ops::Range;

use oxteam_base::{Batch, Result};

use crate::exec::{BatchIds, DenseShard, Gradients, MergedIds, Plan, Routes, RowServer, Scope};
use crate::params::{Distinct, WorkingSet};

/// A worker's memory for the exchange.
pub(super) struct Sharding {
    pub server: RowServer,
    pub distinct: Distinct,
    pub sums: Vec<f32>,
}

/// A batch that was read ahead, and that any worker's scope can take over.
pub struct LoadedBatch {
    batch: Batch,
    sets: Vec<WorkingSet>,
    /// The rows that negative sampling has taken out of it.
    pub sampled_out: usize,
}

impl LoadedBatch {
    /// One without rows.
    pub fn new(plan: &Plan) -> Self {
        Self { batch: Batch::new(&plan.program.slots), sets: plan.working_sets(), sampled_out: 0 }
    }

    /// The batch, until a scope has taken it over.
    pub fn batch(&self) -> &Batch {
        &self.batch
    }
}

/// For the workers crate.
#[doc(hidden)]
impl Scope {
    /// Divides the current batch's ids among the routes.
    pub fn split_ids(&mut self, routes: Routes, ids: &mut BatchIds) {
        let (batch, sets) = self.backend.working_sets();
        ids.split(&self.plan, routes, batch, sets);
    }

    /// As [`load`](Self::load), for a batch that is not to be the current one yet.
    pub fn load_ahead(
        &self,
        loaded: &mut LoadedBatch,
        read: impl FnOnce(&mut Batch) -> Result<bool>,
    ) -> Result<bool> {
        let sampled_out = Self::fill(&self.plan, self.salt(), &mut loaded.batch, read)?;
        loaded.sampled_out = sampled_out.unwrap_or(0);
        Ok(sampled_out.is_some())
    }

    pub fn split_ids_ahead(&self, loaded: &mut LoadedBatch, routes: Routes, ids: &mut BatchIds) {
        ids.split(&self.plan, routes, &loaded.batch, &mut loaded.sets);
    }

    /// Makes it the current batch, and leaves an old one's memory in its place.
    pub fn take_over(&mut self, loaded: &mut LoadedBatch) -> Result<()> {
        std::mem::swap(self.backend.next_batch()?, &mut loaded.batch);
        self.switch_batch();
        self.backend.working_sets().1.swap_with_slice(&mut loaded.sets);
        Ok(())
    }

    /// Merges the batches' ids on one route, and returns the request for their rows.
    pub fn merge_ids(
        &mut self,
        route: usize,
        batches: &[&BatchIds],
        merged: &mut MergedIds,
    ) -> Vec<u32> {
        merged.merge(&self.plan, route, batches, &mut self.sharding.distinct)
    }

    /// Takes the current batch's rows from the answer to that request. The batch comes with its
    /// place among those that were merged.
    pub fn accept_rows(&mut self, merged: &MergedIds, answer: &[u32], batch: (usize, &BatchIds)) {
        merged.hand_out((&self.params, &self.plan), answer, batch, self.backend.working_sets().1);
    }

    /// Appends the weighted sum of the merged batches' table gradients to `message`.
    pub fn sum_gradients(
        &mut self,
        merged: &MergedIds,
        batches: &[(&BatchIds, &Gradients, f32)],
        message: &mut Vec<u32>,
    ) {
        merged.sum_gradients((&self.params, &self.plan), batches, &mut self.sharding.sums, message);
    }

    pub fn server(&mut self) -> &mut RowServer {
        &mut self.sharding.server
    }

    /// A server for a thread that has no scope.
    pub fn new_server(&self, thread: usize) -> RowServer {
        RowServer::new(&self.params, &self.plan, thread)
    }

    pub fn new_dense_shard(&self, range: Range<usize>) -> Result<DenseShard> {
        DenseShard::new(&self.params, &self.plan, range)
    }
}
