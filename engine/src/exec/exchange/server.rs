//! The owner's side of an exchange: answering requests for rows, and taking in their gradients.

use std::sync::Arc;

use oxteam_base::{Error, ErrorKind, Result};

use super::wire::{Rows, put_rows, take_ids};
use crate::device::Wire;
use crate::exec::{
    Combine, Gradients, Parameters, Plan, RankGradients, Update, UpdateScratch, first_lock,
};
use crate::params::{GpuRoutes, WorkingSet};

/// One thread's access to this rank's shard of the tables.
pub struct RowServer {
    params: Arc<Parameters>,
    plan: Arc<Plan>,
    sets: Vec<WorkingSet>,
    ids: Vec<u64>,
    scratch: UpdateScratch,
    first_lock: usize,
}

impl RowServer {
    pub(crate) fn new(params: &Arc<Parameters>, plan: &Arc<Plan>, thread: usize) -> Self {
        Self {
            params: Arc::clone(params),
            plan: Arc::clone(plan),
            sets: plan.working_sets(),
            ids: Vec::new(),
            scratch: UpdateScratch::default(),
            first_lock: first_lock(thread),
        }
    }

    /// The rows that a request asks for. `lane` is where their gradients will go.
    pub fn serve(&mut self, mut request: &[u32], lane: &mut Gradients) -> Result<Vec<u32>> {
        let (Self { params, plan, sets, ids, first_lock, .. }, mut answer) = (self, Vec::new());
        lane.reset(plan, lane.rows);
        for (table, set) in sets.iter_mut().enumerate() {
            take_ids(&mut request, ids);
            set.assume_ids(ids);
            params.pull(plan, table, set, *first_lock)?;
            put_rows(&mut answer, set.rows.floats(), set.rows.width(), params.wire_of(plan, table));
            if plan.trains(table) {
                lane.tables[table].locate(set, &params.tables[table]);
            }
        }
        Ok(answer)
    }

    /// Starts to read from the disk the rows that a request will ask for.
    pub fn fetch_ahead(&mut self, mut request: &[u32]) -> Result<()> {
        let Self { params, sets, ids, first_lock, .. } = self;
        params.tables.iter().zip(sets).try_for_each(|(table, set)| {
            take_ids(&mut request, ids);
            table.fetch_ahead(set, |set| set.assume_ids(ids), *first_lock)
        })
    }

    /// Takes the gradients of the rows that were served for `lane`.
    pub fn accept(&self, mut message: &[u32], lane: &mut Gradients) {
        let Self { params, plan, .. } = self;
        for (index, table) in lane.tables.iter_mut().enumerate().filter(|it| plan.trains(it.0)) {
            let (desc, rows) = (&plan.program.tables[index].1.desc, table.len());
            table.values.resize(rows * desc.dim, 0.0);
            Rows::take(&mut message, rows, desc.dim, params.wire_of(plan, index))
                .copy_all(desc.dim, &mut table.values);
            table.counts.resize(if desc.is_counted() { rows } else { 0 }, [0.0; 2]);
            Rows::take(&mut message, table.counts.len(), 2, Wire::F32)
                .copy_all(2, table.counts.as_flattened_mut());
        }
    }

    /// Updates the tables from one rank's gradients at once, and returns that update.
    pub fn apply(&mut self, gradients: RankGradients) -> Result<Update> {
        let (params, plan) = (&self.params, &self.plan);
        let update = Update::of_ranks(params, plan, None, vec![gradients], Combine::AsGroup);
        update.run_jobs(&mut self.scratch, &NoGpus).map(|_| update)
    }
}

/// Tables that ranks share are in host memory.
struct NoGpus;

impl GpuRoutes for NoGpus {
    fn gather(&self, _: &[(usize, u64, u64)], _: usize) -> Result<()> {
        self.sum_over_ranks(0, 0)
    }

    fn sum_over_ranks(&self, _: u64, _: usize) -> Result<()> {
        Err(Error::new(ErrorKind::Device, "an update of tables alone has nothing on GPUs"))
    }
}
