//! A batch's gradients apart from their scope, for updates that several batches make together.

use std::ops::Range;

use crate::device::cuda::Memory;
use crate::device::simd::zip_row;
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

    /// Adds a range of the dense gradients, bucket after bucket and times `weight`, to `sums`.
    pub fn add_dense(&self, range: Range<usize>, weight: f32, sums: &mut [f32]) {
        let mut end = 0;
        for bucket in &self.dense {
            let start = end;
            end += bucket.len();
            if let (from, to) = (range.start.max(start), range.end.min(end))
                && from < to
            {
                let sums = &mut sums[from - range.start..to - range.start];
                zip_row(sums, &bucket[from - start..to - start], |sum, g| sum + weight * g);
            }
        }
    }

    /// Brings each dense parameter's gradient within its `clip_norm`.
    pub fn clip_dense(&mut self, plan: &Plan) {
        for (bucket, floats) in
            plan.buckets.iter().zip(&mut self.dense).filter(|it| !it.1.is_empty())
        {
            for (param, _, place) in &bucket.params {
                let (optimizer, own) =
                    (plan.program.params[*param].1.optimizer, &mut floats[place.clone()]);
                let scale = optimizer.map_or(1.0, |optimizer| optimizer.clip_scale(own));
                if scale != 1.0 {
                    own.iter_mut().for_each(|g| *g *= scale);
                }
            }
        }
    }

    /// Takes over the gradients that `other` has on a GPU.
    pub fn take_from_gpu(&mut self, other: &mut Self) {
        self.gpu = other.gpu.take();
        std::mem::swap(&mut self.on_gpus, &mut other.on_gpus);
    }
}

/// The merged gradients of one rank's batches, for this rank's shard of the tables.
#[derive(Default)]
pub struct RankGradients {
    /// The rows of those batches.
    pub rows: usize,
    /// The batches that had any.
    pub batches: usize,
    /// The gradients by lane. For an update as a group they are the sum of the batches'. For one large
    /// batch they are their mean over the rows.
    pub lanes: Vec<Gradients>,
}
