//! `optimizer.clip_global_norm` on a GPU, with the kernels of clip.cu.

use oxteam_base::Result;

use crate::device::cuda::{BLOCK, View};
use crate::exec::CudaScope;
use crate::params::Part;

/// `EXPONENTS` in clip.cu. The factor follows that many sums.
const BINS: usize = 256;
/// Each block adds its own sums to the total, so they should not be too many.
const MOST_BLOCKS: usize = 1024;

impl CudaScope {
    /// Sums the tables' gradients by id, which the update would otherwise do in passing, and scales
    /// those sums and the dense gradients.
    pub(super) fn queue_clipping(&mut self, limit: f32) -> Result<()> {
        let Self { queue, plan, parts, inputs, norm, frames, current, .. } = self;
        let frame = &mut frames[*current];
        parts.all.iter_mut().for_each(|it| it.part.mode &= !Part::SUMMED);
        parts.queue_sums(queue, |it| plan.trains(it.table), |_| true)?;
        let mut gradients =
            Vec::from_iter(plan.clipped_layer_gradients().map(|it| frame.views.buffers[it]));
        for it in parts.all.iter_mut().filter(|it| plan.trains(it.table)) {
            it.part.mode |= Part::SUMMED;
            gradients.push(View::new(
                it.part.values,
                it.part.count as usize,
                it.part.dim as usize,
            )?);
        }
        for (staged, _) in
            frame.host_tables.iter().zip(&inputs.host_tables).filter(|(_, it)| plan.trains(**it))
        {
            staged.merge(queue)?;
            gradients.push(staged.gradients);
        }

        norm.reserve(8 * BINS + 4, &queue.stream)?;
        let (bins, factor) = (norm.address(), norm.address() + 8 * BINS as u64);
        queue.stream.fill(bins, 2 * BINS, 0)?;
        for view in &gradients {
            let grid = [view.len.div_ceil(BLOCK).min(MOST_BLOCKS), 1];
            queue.run_grid("add_squares", grid, BLOCK, &[&view.len, view, &bins])?;
        }
        queue.run("factor_for_norm", 1, &[&bins, &limit, &factor])?;
        gradients
            .iter()
            .try_for_each(|view| queue.run("multiply_by", view.len, &[&view.len, view, &factor]))
    }
}
