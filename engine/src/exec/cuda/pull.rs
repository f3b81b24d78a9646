//! Uploading a batch, and queueing the copies of the weights that it needs.

use std::sync::atomic::Ordering;

use oxteam_base::Result;

use super::frame::{Frame, FrameContext, Progress};
use crate::device::cuda::Stream;
use crate::exec::CudaScope;

impl CudaScope {
    pub(super) fn queue_pull(&mut self) -> Result<()> {
        let Self { params, plan, dense, inputs, sets, queue, .. } = self;
        let (frame, param_gpu) = (&mut self.frames[self.current], &dense.gpus.first);
        params.pull_batch(plan, &frame.batch, sets, self.first_lock)?;
        let (weights, is_remote, stream) =
            (self.weights.address(), self.peer.is_some(), &queue.stream);
        frame.fill(
            &FrameContext { params, dense, plan, inputs, weights, is_remote, stream },
            sets,
        )?;
        frame.progress = Progress::Started;
        self.copier.upload(frame.input.address(), &mut frame.staging, frame.staged_bytes)?;
        stream.wait(&frame.staging.copied)?;

        let (here, there) = (&*queue.gpu.context, &*param_gpu.gpu.context);
        let mut refresh_weights = |stream: &Stream| {
            let version = dense.version.load(Ordering::Relaxed);
            let is_stale = std::mem::replace(&mut self.weights_version, version) != version;
            let bytes = if is_stale { 4 * dense.len } else { 0 };
            stream.copy((here, weights), (there, dense.weights()), bytes)
        };
        let gather = |frame: &Frame| frame.tables.iter().try_for_each(|table| table.gather(queue));
        let Some(peer) = &mut self.peer else {
            return param_gpu.read(queue, || refresh_weights(stream).and_then(|()| gather(frame)));
        };

        // From another GPU, only the dense weights and the batch's distinct ids and rows travel.
        let bytes = |table: usize| 4 * frame.tables[table].located.count * sets[table].rows.width();
        peer.located.reserve(frame.located.len(), &peer.queue.stream)?;
        for (index, _) in params.gpu_tables() {
            peer.tables[index].reserve(bytes(index), &peer.queue.stream)?;
        }
        peer.run(stream, |peer, remote| {
            let located = frame.input.address() + frame.located.start as u64;
            remote.copy((there, peer.located.address()), (here, located), frame.located.len())?;
            param_gpu.read(&peer.queue, || {
                refresh_weights(remote)?;
                params.gpu_tables().try_for_each(|(index, table)| {
                    let (located, out) =
                        (&frame.tables[index].located, peer.tables[index].address());
                    table.queue_read(&peer.queue, located, peer.base(frame), 0, out)
                })
            })?;
            params.gpu_tables().try_for_each(|(index, _)| {
                let (to, from) = (frame.tables[index].pulled, peer.tables[index].address());
                remote.copy((here, to), (there, from), bytes(index))
            })
        })?;
        gather(frame)
    }
}
