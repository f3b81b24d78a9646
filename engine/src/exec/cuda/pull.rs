//! Uploading a batch, and queueing the copies of the weights that it needs.

use std::sync::atomic::Ordering;

use oxteam_base::Result;

use super::frame::{FrameContext, Progress};
use crate::device::cuda::Stream;
use crate::exec::CudaScope;
use crate::params::Part;

impl CudaScope {
    /// Uploads the current batch and groups its ids, beside whatever the main stream does.
    pub(super) fn upload(&mut self) -> Result<()> {
        let Self { params, plan, dense, inputs, sets, queue, uploader, .. } = self;
        let (frame, weights) = (&mut self.frames[self.current], self.weights.address());
        params.pull_batch(plan, &frame.batch, sets, self.first_lock)?;
        frame.fill(
            &FrameContext { params, dense, plan, inputs, weights, stream: &queue.stream },
            sets,
        )?;
        frame.progress = Progress::Started;
        uploader.stream.upload(frame.input.address(), &mut frame.staging, frame.staged_bytes)?;
        frame.lookups.queue_grouping(uploader)?;
        uploader.stream.record(&frame.uploaded)
    }

    pub(super) fn queue_pull(&mut self) -> Result<()> {
        let Self { params, plan, dense, inputs, queue, parts, peers, .. } = self;
        let (frame, weights, stream) =
            (&mut self.frames[self.current], self.weights.address(), &queue.stream);
        let context = FrameContext { params, dense, plan, inputs, weights, stream };
        parts.lay_out(&context, &mut frame.lookups, peers)?;
        stream.wait(&frame.uploaded)?;

        let (here, first_gpu) = (&*queue.gpu.context, &*dense.gpus.first().gpu.context);
        let mut refresh_weights = |gpu: usize, stream: &Stream| {
            let version =
                if gpu == 0 { dense.version.load(Ordering::Relaxed) } else { return Ok(()) };
            let is_stale = std::mem::replace(&mut self.weights_version, version) != version;
            let bytes = if is_stale { 4 * dense.len } else { 0 };
            stream.copy((here, weights), (first_gpu, dense.weights()), bytes)
        };
        // From other GPUs, only the dense weights and the batch's distinct rows travel.
        for (gpu, peer) in
            peers.iter().enumerate().filter_map(|(gpu, it)| Some((gpu, it.as_ref()?)))
        {
            let its_own = parts.all.iter().filter(|it| it.gpu == gpu).map(|it| {
                params.gpu_table(it.table).on(gpu, peer.translate(it.part, Part::COPIES)).by_id()
            });
            peer.follow(stream).and_then(|()| peer.send_ids(parts.ids.ids))?;
            dense.gpus.all[gpu].read(&peer.queue, || {
                refresh_weights(gpu, &peer.queue.stream)?;
                peer.ids.launch(&peer.queue, "table_pull", its_own)
            })?;
            peer.fetch_rows()?;
        }
        peers.iter().flatten().try_for_each(|peer| peer.join(stream))?;

        let all = parts.all.iter().map(|it| match it.gpu == self.gpu {
            true => params.gpu_table(it.table).on(it.gpu, it.part).by_id(),
            false => it.part.by_id(),
        });
        dense.gpus.all[self.gpu].read(queue, || {
            refresh_weights(self.gpu, stream)?;
            parts.ids.launch(queue, "table_pull", all)?;
            frame.lookups.queue_pooling(queue, parts.ids.sources)
        })?;
        frame.host_tables.iter().try_for_each(|table| table.gather(queue))
    }
}
