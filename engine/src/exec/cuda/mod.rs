//! A worker's step on a GPU. Its phases only queue work, and the host runs one batch ahead.

mod clip;
mod compute;
mod frame;
mod host_tables;
mod lookups;
mod parts;
mod peer;
mod pull;
mod table_use;
mod update;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use oxteam_base::{Batch, Result, Tensor};

use self::frame::{Frame, GpuInputs, Progress, copy_offsets};
use self::parts::BatchParts;
use self::peer::Peer;
use crate::device::cuda::{Event, Memory, ParamGpu, Pinned, Queue};
use crate::exec::{
    Backend, Direction, Gradients, MetricBuffers, OnBucket, Parameters, Plan, Stats, first_lock,
};
use crate::graph::{Location, ValueId, Workspace};
use crate::params::{GpuDense, TableGradient, WorkingSet};

/// The kernels between a batch's ids and its embedding layers, and those that clip its gradients.
pub(super) const STEP_KERNELS: [&str; 3] =
    [include_str!("lookups.cu"), include_str!("host_tables.cu"), include_str!("clip.cu")];

pub(crate) struct CudaScope {
    // The streams come first: dropping them waits for the work that uses the memory below.
    queue: Queue,
    /// Uploads the next batch and groups its ids while `queue` computes.
    uploader: Queue,
    /// For each GPU in the list, the way there if it is another one that holds parameters.
    peers: Vec<Option<Peer>>,
    frames: [Frame; 2],
    current: usize,
    parts: BatchParts,
    /// How many more times a capture may fail before the scope does without graphs.
    captures_left: usize,
    workspace: Workspace,
    metrics: MetricBuffers,
    /// This scope's copy of the dense weights, and the version that it is of.
    weights: Memory,
    weights_version: u64,
    /// The sums on the way to the gradients' norm.
    norm: Memory,
    sets: Vec<WorkingSet>,
    /// The gradients of a table on the host, in pinned memory and then in a list that it can take.
    arrived: Pinned,
    host_gradients: Vec<f32>,
    /// One before each task and one after the last, made when a step is first timed.
    timers: Vec<Event>,
    inputs: GpuInputs,
    /// The `group_size` of the update that is due.
    group_size: usize,
    first_lock: usize,
    /// Its GPU's place in the list.
    gpu: usize,
    dense: Arc<GpuDense>,
    params: Arc<Parameters>,
    plan: Arc<Plan>,
}

impl CudaScope {
    pub fn new(
        params: &Arc<Parameters>,
        dense: &Arc<GpuDense>,
        plan: &Arc<Plan>,
        worker: usize,
    ) -> Result<Self> {
        let gpus = &dense.gpus;
        let (place, program) = (worker % gpus.all.len(), plan.program());
        let (gpu, inputs) = (&gpus.all[place].gpu, GpuInputs::new(plan, params));
        let queue = Queue::new(gpu)?;
        let stream = &queue.stream;
        let frames =
            [Frame::new(plan, &inputs, dense, stream)?, Frame::new(plan, &inputs, dense, stream)?];
        let peer = |(other, holder): (usize, &Arc<ParamGpu>)| {
            let is_needed = other != place && (other == 0 || !inputs.gpu_tables.is_empty());
            let gradients = if other == 0 && plan.training { 4 * dense.trained } else { 0 };
            let bytes = Frame::GRADIENTS as usize + gradients;
            is_needed.then(|| Peer::new(&gpu.context, &holder.gpu, bytes)).transpose()
        };
        // If a later allocation fails, the frames are dropped before the stream.
        stream.synchronize()?;
        Ok(Self {
            uploader: Queue::urgent(gpu)?,
            peers: gpus.all.iter().enumerate().map(peer).collect::<Result<_>>()?,
            frames,
            current: 0,
            parts: BatchParts::new(&gpu.context),
            captures_left: if gpus.is_plain { 0 } else { 3 },
            workspace: Workspace::new(&queue, gpus.products)?,
            metrics: MetricBuffers::new(program),
            weights: Memory::new(&gpu.context, 4 * dense.len)?,
            weights_version: 0,
            norm: Memory::empty(&gpu.context),
            sets: plan.working_sets(),
            arrived: Pinned::empty(&gpu.context)?,
            host_gradients: Vec::new(),
            timers: Vec::new(),
            inputs,
            group_size: 1,
            first_lock: first_lock(worker),
            gpu: place,
            dense: Arc::clone(dense),
            params: Arc::clone(params),
            plan: Arc::clone(plan),
            queue,
        })
    }

    fn settle_frame(&mut self, frame: usize) -> Result<()> {
        self.submit(frame)?;
        let frame = &mut self.frames[frame];
        if std::mem::replace(&mut frame.progress, Progress::Settled) == Progress::Submitted {
            frame.done.synchronize()?;
            frame.unpack_results(&self.plan, &self.inputs)?;
        }
        Ok(())
    }
}

impl Backend for CudaScope {
    fn batch(&self) -> &Batch {
        &self.frames[self.current].batch
    }

    /// The other frame's batch, once that frame is free.
    fn next_batch(&mut self) -> Result<&mut Batch> {
        self.settle_frame(1 - self.current)?;
        Ok(&mut self.frames[1 - self.current].batch)
    }

    fn switch_batch(&mut self) {
        self.current = 1 - self.current;
    }

    fn working_sets(&mut self) -> (&Batch, &mut [WorkingSet]) {
        (&self.frames[self.current].batch, &mut self.sets)
    }

    /// Writes a buffer after all that is queued, and waits.
    fn fill(&mut self, buffer: usize, floats: &[f32]) -> Result<()> {
        let to = self.frames[self.current].views.buffers[buffer];
        self.queue.stream.write(to.address, floats)
    }

    /// Queues the metrics, and the copy of the loss and the shown values to the host.
    fn measure(&mut self, stats: &mut Stats) -> Result<()> {
        let (frame, queue) = (&mut self.frames[self.current], &self.queue);
        let view =
            |id: ValueId| self.plan.readable[id.0].map(|at| frame.views.at(at)).unwrap_or_default();
        self.metrics.record(
            (self.plan.program(), &frame.batch),
            queue,
            view,
            frame.output.address(),
            stats,
        )?;
        frame.queue_results(&self.inputs, self.plan.program.loss.is_some(), &queue.stream)
    }

    fn collect(&mut self, stats: &mut Stats) -> Result<()> {
        self.metrics.drain(&self.queue, stats)
    }

    /// Waits until the current batch, with its update, has ended.
    fn synchronize(&mut self) -> Result<()> {
        self.settle_frame(self.current)
    }

    /// Waits for everything that is queued.
    fn wait(&self) -> Result<()> {
        self.queue.stream.synchronize()
    }

    /// A slot, or a shown buffer of a settled batch.
    fn value(&self, location: Location) -> &Tensor {
        let frame = &self.frames[self.current];
        match location {
            Location::Slot(slot) => &frame.batch.columns[slot],
            Location::Buffer(buffer) => &frame.copies[buffer],
            _ => unreachable!("parameters are read from the root scope"),
        }
    }

    /// Any slot or buffer of the current batch. It waits for everything that is queued.
    fn read(&self, location: Location) -> Result<Cow<'_, Tensor>> {
        let frame = &self.frames[self.current];
        let Location::Buffer(buffer) = location else {
            return Ok(Cow::Borrowed(self.value(location)));
        };
        let (value_type, extent) = &self.plan.buffers[buffer];
        let mut copy = Tensor::empty(value_type);
        if frame.batch.rows() > 0
            && let Some(view) = frame.views.buffers.get(buffer)
        {
            copy.floats_mut().resize(view.len, 0.0);
            self.queue.read(copy.floats_mut(), view.address)?;
            copy_offsets(&mut copy, *extent, &frame.batch);
        }
        Ok(Cow::Owned(copy))
    }

    /// Copies them to the host or, if the GPUs sum them, to memory of their own on this GPU.
    fn export_dense(&mut self, out: &mut Gradients) -> Result<()> {
        if !self.params.sums_on_gpus() {
            for (bucket, to) in self.plan.buckets.iter().zip(&mut out.dense) {
                *to = self.read_bucket(bucket)?;
            }
            return Ok(());
        }
        let (queue, bytes) = (&self.queue, 4 * self.dense.trained);
        out.on_gpus.resize_with(out.on_gpus.len().max(self.gpu + 1), || None);
        let to = match &mut out.on_gpus[self.gpu] {
            Some(memory) => memory,
            none => none.insert(queue.allocate(bytes)?),
        };
        let (context, from) =
            (&*queue.gpu.context, self.frames[self.current].output.address() + Frame::GRADIENTS);
        out.gpu = Some(self.gpu);
        queue
            .stream
            .copy((context, to.address()), (context, from), bytes)
            .and(queue.stream.synchronize())
    }

    fn pull(&mut self) -> Result<()> {
        let (before, has_rows) = (1 - self.current, self.batch().rows() > 0);
        // The rows of a table on the host are part of the upload, and must have had their update.
        if !has_rows || !self.inputs.host_tables.is_empty() {
            self.submit(before)?;
        }
        if has_rows {
            self.upload()?;
            self.submit(before)?;
            self.queue_pull()?;
        }
        Ok(())
    }

    fn compute(
        &mut self,
        direction: Direction,
        times: Option<&mut [Duration]>,
        on_bucket: Option<&mut OnBucket<'_>>,
    ) -> Result<()> {
        match times {
            Some(times) => self.compute_timed(direction, times)?,
            None if direction == Direction::Both => self.queue_step()?,
            None => self.queue_tasks(direction, false)?,
        }
        let Some(ready) = on_bucket else { return Ok(()) };
        let mut buckets = self.plan.buckets.iter().enumerate();
        buckets.try_for_each(|(index, bucket)| ready(index, self.read_bucket(bucket)?))
    }

    fn clip(&mut self, limit: f32) -> Result<()> {
        self.queue_clipping(limit)
    }

    fn loss(&mut self) -> Result<Option<f64>> {
        let frame = &mut self.frames[self.current];
        let rows = frame.batch.rows() as f64;
        self.plan.program.loss.map(|_| Ok(frame.loss_sum()? / rows)).transpose()
    }

    fn apply(&mut self, group_size: usize) -> Result<()> {
        self.group_size = group_size;
        let frame = &mut self.frames[self.current];
        if frame.progress == Progress::Started && self.plan.training {
            frame.progress = Progress::UpdateDue;
        }
        Ok(())
    }

    fn export_table(&mut self, table: usize, out: &mut TableGradient) -> Result<()> {
        if self.params.tables[table].on_gpu().is_some() {
            return self.parts.download(&self.queue, table, out);
        }
        self.download_table_gradients(self.current, table)?;
        std::mem::swap(&mut out.values, &mut self.host_gradients);
        out.locate(&self.sets[table], &self.params.tables[table]);
        Ok(())
    }
}
