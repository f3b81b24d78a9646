//! A scope's part in the exchange of rows, where ranks divide each table between them by id.
//!
//! A batch asks each owner for its distinct ids' rows, and later sends each their gradients. A
//! request holds the number of each table's ids, and then the ids. Rows, gradients and counts
//! follow in the same order.

use oxteam_base::Result;

use crate::device::simd::specialize_width;
use crate::exec::{Gradients, Plan, Scope, first_lock};
use crate::params::WorkingSet;

pub(super) struct Sharding {
    /// For each owner and table, the positions among the batch's distinct ids of those it was asked for.
    asked: Vec<Vec<Vec<u32>>>,
    /// For answering other ranks' requests.
    served: Vec<WorkingSet>,
    first_lock: usize,
}

impl Sharding {
    pub fn new(plan: &Plan, worker: usize) -> Self {
        Self { asked: Vec::new(), served: plan.working_sets(), first_lock: first_lock(worker) }
    }
}

/// For the workers crate.
#[doc(hidden)]
impl Scope {
    /// Appends what the batch asks of each rank to that rank's entry of `requests`.
    pub fn ask_for_rows(&mut self, requests: &mut [Vec<u64>]) {
        let (program, shard, asked) =
            (self.plan.program(), self.params.shard, &mut self.sharding.asked);
        let (batch, sets) = self.backend.working_sets();
        asked.resize_with(shard.size, || vec![Vec::new(); sets.len()]);
        asked.iter_mut().flatten().for_each(Vec::clear);
        for (table, (set, (_, spec))) in sets.iter_mut().zip(&program.tables).enumerate() {
            set.gather(spec, &program.slots, batch);
            for (id, position) in set.ids().iter().zip(0..) {
                asked[shard.owner(*id, spec.desc.rows.is_some())][table].push(position);
            }
            let floats = set.ids().len() * spec.desc.dim;
            set.rows.floats_mut().resize(floats, 0.0);
        }
        for (request, asked) in requests.iter_mut().zip(&*asked) {
            request.extend(asked.iter().map(|positions| positions.len() as u64));
            for (positions, set) in asked.iter().zip(&*sets) {
                request.extend(positions.iter().map(|position| set.ids()[*position as usize]));
            }
        }
    }

    /// The rows that some rank's batch asks of this one. `part` is where their gradients will go.
    pub fn serve(&mut self, request: &[u64], part: &mut Gradients) -> Result<Vec<f32>> {
        let Sharding { served, first_lock, .. } = &mut self.sharding;
        let ((counts, mut ids), mut rows) = (request.split_at(served.len()), Vec::new());
        for (table, (set, count)) in served.iter_mut().zip(counts).enumerate() {
            let own;
            (own, ids) = ids.split_at(*count as usize);
            set.assume_ids(own);
            self.params.pull(&self.plan, table, set, *first_lock)?;
            rows.extend_from_slice(set.rows.floats());
            if self.plan.trains(table) {
                part.tables[table].locate(set, &self.params.tables[table]);
            }
        }
        Ok(rows)
    }

    /// Takes the rows that `owner` has served.
    pub fn accept_rows(&mut self, owner: usize, mut rows: &[f32]) {
        for (positions, set) in self.sharding.asked[owner].iter().zip(self.backend.working_sets().1)
        {
            let (dim, own) = (set.rows.width(), set.rows.floats_mut());
            let theirs;
            (theirs, rows) = rows.split_at(positions.len() * dim);
            specialize_width!(dim => for (at, row) in positions.iter().zip(theirs.chunks_exact(dim)) {
                own[*at as usize * dim..][..dim].copy_from_slice(row);
            });
        }
    }

    /// Of the batch's exported gradients, those of the rows that `owner` has served.
    pub fn gradients_for(&self, owner: usize, gradients: &Gradients) -> Vec<f32> {
        let (program, mut out) = (self.plan.program(), Vec::new());
        let tables = self.sharding.asked[owner].iter().zip(&gradients.tables).zip(&program.tables);
        for ((positions, table), (_, spec)) in tables.filter(|(_, (id, _))| program.is_trained(*id))
        {
            let (dim, start) = (spec.desc.dim, out.len());
            out.resize(start + positions.len() * dim, 0.0);
            specialize_width!(dim => for (at, row) in positions.iter().zip(out[start..].chunks_exact_mut(dim)) {
                row.copy_from_slice(&table.values[*at as usize * dim..][..dim]);
            });
            if spec.desc.is_counted() {
                out.extend(positions.iter().flat_map(|at| table.counts[*at as usize]));
            }
        }
        out
    }
}
