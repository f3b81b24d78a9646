//! Queueing a batch's update.
//!
//! That happens when the next batch has been uploaded. An update holds the parameters from the time
//! that it is queued, and so should not be queued long before its gradients are there.

use std::sync::Arc;

use oxteam_base::Result;

use super::frame::{Frame, Progress};
use crate::exec::CudaScope;
use crate::params::{GpuIds, GpuTable, Part, UpdateInfo};

impl CudaScope {
    /// Queues what is left of a frame's batch.
    pub(super) fn submit(&mut self, frame: usize) -> Result<()> {
        let progress = self.frames[frame].progress;
        if matches!(progress, Progress::Settled | Progress::Submitted) {
            return Ok(());
        }
        self.frames[frame].progress = Progress::Submitted;
        if progress == Progress::UpdateDue {
            // A single GPU is kept busy meanwhile by this stream itself, but others would stand idle.
            if self.peers.len() > 1 {
                self.frames[frame].loss_sum()?;
            }
            let info = self.queue_update(frame)?;
            self.update_host_tables(frame, info)?;
        }
        self.queue.stream.record(&self.frames[frame].done)
    }

    /// Queues the update of the parameters that are on GPUs.
    fn queue_update(&mut self, frame: usize) -> Result<UpdateInfo> {
        let Self { params, plan, dense, queue, parts, peers, .. } = &*self;
        let frame = &self.frames[frame];
        parts.queue_sums(queue, |it| plan.trains(it.table), |it| it.gpu != self.gpu)?;
        for peer in peers.iter().flatten() {
            peer.follow(&queue.stream)
                .and_then(|()| peer.send_gradients(frame.output.address()))?;
        }
        // Updates are numbered in the order in which they reach the first GPU.
        let mut numbered = None;
        let mut info =
            || *numbered.get_or_insert_with(|| params.next_update(1, frame.batch.rows()));
        for (gpu, peer) in peers.iter().enumerate() {
            let (queue, ids, output) = match peer {
                Some(peer) => (&peer.queue, peer.ids, peer.output.address()),
                None if gpu == self.gpu => (queue, parts.ids, frame.output.address()),
                None => continue,
            };
            let its_own = parts.all.iter().filter(|it| it.gpu == gpu && plan.trains(it.table));
            let its_own = its_own.map(|it| {
                let part =
                    peer.as_ref().map_or(it.part, |peer| peer.translate(it.part, Part::SUMMED));
                (params.gpu_table(it.table), part)
            });
            dense.gpus.all[gpu].write(queue, || {
                if gpu == 0 {
                    dense.take_batch(
                        queue,
                        info(),
                        self.group_size,
                        output + Frame::GRADIENTS,
                        output,
                    )?;
                }
                GpuTable::queue_updates(
                    (gpu, queue),
                    &GpuIds { loss: output, ..ids },
                    its_own,
                    info(),
                )
            })?;
        }
        peers.iter().flatten().try_for_each(|peer| peer.join(&queue.stream)).map(|()| info())
    }

    /// This waits for the GPU, as the next pull must see the update.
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

    /// Fills `host_gradients` for a table on the host.
    pub(super) fn download_table_gradients(&mut self, frame: usize, table: usize) -> Result<()> {
        let place = self.inputs.host_tables.partition_point(|other| *other < table);
        let (staged, queue) = (&self.frames[frame].host_tables[place], &self.queue);
        let bytes = 4 * staged.gradients.len;
        if self.plan.clips().is_none() {
            staged.merge(queue)?;
        }
        self.arrived.reserve(bytes)?;
        queue.stream.download(&mut self.arrived, [(0, staged.gradients.address, bytes)])?;
        self.host_gradients.clear();
        self.host_gradients
            .extend_from_slice(bytemuck::cast_slice(&self.arrived.bytes()?[..bytes]));
        Ok(())
    }
}
