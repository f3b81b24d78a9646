//! Queueing a batch's update.
//!
//! That happens when the next batch is pulled. Queued at once, the update would hold the parameters
//! while its gradients are still being computed, and all workers' steps would run one after another.

use std::sync::Arc;

use oxteam_base::Result;

use super::frame::{Frame, Progress};
use crate::device::cuda::Queue;
use crate::exec::CudaScope;
use crate::params::{GpuTable, UpdateInfo};

impl CudaScope {
    /// Queues what is left of a frame's batch.
    pub(super) fn submit(&mut self, frame: usize) -> Result<()> {
        let progress = self.frames[frame].progress;
        if matches!(progress, Progress::Settled | Progress::Submitted) {
            return Ok(());
        }
        self.frames[frame].progress = Progress::Submitted;
        if progress == Progress::UpdateDue {
            let info = self.queue_update(frame)?;
            self.update_host_tables(frame, info)?;
        }
        self.queue.stream.record(&self.frames[frame].done)
    }

    /// Queues the update of the parameters that are on a GPU.
    fn queue_update(&mut self, frame: usize) -> Result<UpdateInfo> {
        let Self { params, plan, dense, queue, group_size, .. } = self;
        let (frame, param_gpu, is_local) =
            (&self.frames[frame], &dense.gpus.first, self.peer.is_none());
        let trained = || params.gpu_tables().filter(|(index, _)| plan.trains(*index));
        // One kernel can both sum each id's gradients and apply them.
        let is_fused = |table: GpuTable<'_>| is_local && table.table.is_lazy();
        for (index, _) in trained().filter(|(_, table)| !is_fused(*table)) {
            frame.tables[index].merge(queue, None)?;
        }
        // The addresses are on the parameters' GPU. `sums` gives that of a table's summed gradients.
        let update = |queue: &Queue, input: u64, output: u64, sums: &dyn Fn(usize) -> u64| {
            param_gpu.write(queue, || {
                let info = params.next_update(1, frame.batch.rows());
                dense.take_batch(queue, info, *group_size, output + Frame::GRADIENTS, output)?;
                for (index, table) in trained() {
                    let (staged, Some(update)) = (&frame.tables[index], table.update(info, output))
                    else {
                        continue;
                    };
                    if is_fused(table) {
                        staged.merge(queue, Some(&update))?;
                    } else {
                        table.queue_update(queue, &update, &staged.located, input, sums(index))?;
                    }
                }
                Ok(info)
            })
        };
        let Some(peer) = &mut self.peer else {
            let sums = |index: usize| frame.tables[index].gradients.address;
            return update(queue, frame.input.address(), frame.output.address(), &sums);
        };
        let (here, there) = (&*queue.gpu.context, &*param_gpu.gpu.context);
        let bytes = Frame::GRADIENTS as usize + 4 * dense.trained;
        peer.output.reserve(bytes, &peer.queue.stream)?;
        peer.run(&queue.stream, |peer, remote| {
            let sums = |index: usize| peer.tables[index].address();
            remote.copy((there, peer.output.address()), (here, frame.output.address()), bytes)?;
            for (index, _) in trained() {
                let own = frame.tables[index].gradients;
                remote.copy((there, sums(index)), (here, own.address), 4 * own.len)?;
            }
            update(&peer.queue, peer.base(frame), peer.output.address(), &sums)
        })
    }

    /// This is the one place where a step waits for the GPU, as the next pull must see the update.
    fn update_host_tables(&mut self, frame: usize, info: UpdateInfo) -> Result<()> {
        for (index, table) in Arc::clone(&self.params).tables.iter().enumerate() {
            if table.on_gpu().is_some() || !self.plan.trains(index) {
                continue;
            }
            self.download_table_gradients(frame, index)?;
            if self.plan.program.loss.is_none() || self.frames[frame].loss_sum()?.is_finite() {
                table.apply(
                    info,
                    &mut self.sets[index],
                    &mut self.host_gradients,
                    self.first_lock,
                )?;
            }
        }
        Ok(())
    }

    pub(super) fn download_table_gradients(&mut self, frame: usize, table: usize) -> Result<()> {
        let (staged, queue) = (&self.frames[frame].tables[table], &self.queue);
        let bytes = 4 * staged.gradients.len;
        staged.merge(queue, None)?;
        self.arrived.reserve(bytes)?;
        queue
            .stream
            .download(&mut self.arrived, [(0, staged.gradients.address, bytes)].into_iter())?;
        self.host_gradients.clear();
        self.host_gradients
            .extend_from_slice(bytemuck::cast_slice(&self.arrived.bytes()?[..bytes]));
        Ok(())
    }
}
