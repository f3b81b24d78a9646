//! A batch's gradients apart from their scope, for updates that several batches make together.

use crate::device::cuda::Memory;
use crate::exec::Plan;
use crate::params::TableGradient;

/// The gradients of some rows' mean loss. Those of a parameter are empty if it is not trained, or
/// if they reach the update by another route.
#[derive(Default)]
pub struct Gradients {
    /// The number of rows.
    pub rows: usize,
    /// The dense gradients, by bucket.
    pub dense: Vec<Vec<f32>>,
    /// The GPU that has the dense gradients instead, if any.
    pub(crate) gpu: Option<usize>,
    /// Their memory on each GPU that has had them, which is kept for reuse.
    pub(crate) on_gpus: Vec<Option<Memory>>,
    pub(crate) tables: Vec<TableGradient>,
}

impl Gradients {
    /// Empties it for a batch of `rows` rows, keeping its memory.
    pub fn reset(&mut self, plan: &Plan, rows: usize) {
        (self.rows, self.gpu) = (rows, None);
        self.dense.resize_with(plan.buckets.len(), Vec::new);
        self.dense.iter_mut().for_each(Vec::clear);
        self.tables.resize_with(plan.program.tables.len(), Default::default);
        self.tables.iter_mut().for_each(TableGradient::clear);
    }

    /// Takes another rank's gradients of the rows that [`serve`](super::Scope::serve) sent there.
    pub fn accept(&mut self, plan: &Plan, mut values: &[f32]) {
        for (table, (_, spec)) in self.tables.iter_mut().zip(&plan.program.tables) {
            let own;
            (own, values) = values.split_at(table.len() * spec.desc.dim);
            table.values.extend_from_slice(own);
            let counts;
            (counts, values) =
                values.split_at(if spec.desc.is_counted() { 2 * table.len() } else { 0 });
            table.counts.extend_from_slice(counts.as_chunks().0);
        }
    }

    /// Takes over the gradients that `other` has on a GPU.
    pub fn take_from_gpu(&mut self, other: &mut Self) {
        self.gpu = other.gpu.take();
        std::mem::swap(&mut self.on_gpus, &mut other.on_gpus);
    }
}
