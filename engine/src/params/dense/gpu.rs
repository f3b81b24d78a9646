//! The dense parameters in GPU memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use oxteam_base::Result;
use parking_lot::Mutex;

use super::accumulation::Accumulation;
use crate::device::cuda::{Gpus, Memory, Queue, Utility, View};
use crate::params::{GpuRule, Optimizer, ParamSpec, UpdateInfo};

/// How dense gradients travel between GPUs and between ranks.
pub trait GpuRoutes {
    /// Copies `floats` floats to the first GPU for each of `moves`, which is another GPU's place in
    /// the list, an address there, and an address on the first.
    fn gather(&self, moves: &[(usize, u64, u64)], floats: usize) -> Result<()>;

    /// Sums the floats at an address of the first GPU over all ranks.
    fn sum_over_ranks(&self, address: u64, floats: usize) -> Result<()>;
}

/// All dense parameters as one array, so that a pull is one copy and an update one launch.
pub(crate) struct GpuDense {
    /// The weights, then each array of optimizer state.
    store: Memory,
    /// The last step's mean gradient, then room for those that come from other GPUs.
    sum: Mutex<Memory>,
    /// The batches whose update is still to be made, and the running mean of gradients.
    waiting: Mutex<Accumulation>,
    mean: Memory,
    pub gpus: Gpus,
    /// Each parameter's place in an array of `len` floats.
    places: Vec<View>,
    /// The ranges of those floats that share an optimizer, and so one launch.
    runs: Vec<(Range<usize>, Optimizer)>,
    /// What clipping multiplies the gradient by, passed from one launch to the next.
    scale: Memory,
    pub len: usize,
    /// The parameters that the loss depends on come first, and take up this many floats.
    pub trained: usize,
    /// Counts changes, so that a worker can skip a copy. It is used only under `ParamGpu`'s lock.
    pub version: AtomicU64,
}

impl GpuDense {
    pub fn new(gpus: Gpus, specs: &[(&ParamSpec, bool)], seed: u64) -> Result<Self> {
        let param_gpu = Arc::clone(&gpus.all[0]);
        let (mut places, mut len, mut trained) = (vec![View::default(); specs.len()], 0, 0);
        for wanted in [true, false] {
            for ((spec, _), place) in specs.iter().zip(&mut places).filter(|(it, _)| it.1 == wanted)
            {
                *place =
                    View::new(4 * len as u64, spec.shape[0], spec.shape[1..].iter().product())?;
                // cuBLAS is fastest on aligned matrices.
                len += place.len.next_multiple_of(64);
            }
            trained = if wanted { len } else { trained };
        }
        let mut weights = vec![0.0; View::new(0, len, 1)?.len];
        for ((spec, _), place) in specs.iter().zip(&places) {
            spec.initialize(seed, 0, &mut weights[place.address as usize / 4..][..place.len]);
        }
        let states = specs.iter().map(|(spec, _)| spec.state().len()).max().unwrap_or(0);
        let store = Memory::new(&param_gpu.gpu.context, 4 * len * (1 + states))?;
        let (utility, mut runs) = (param_gpu.utility(), Vec::<(Range<usize>, Optimizer)>::new());
        let stream = &utility.queue.stream;
        for ((spec, is_trained), place) in specs.iter().zip(&places) {
            let (start, padded) = (place.address as usize / 4, place.len.next_multiple_of(64));
            for (number, array) in (1..).zip(spec.state()) {
                stream.fill(
                    store.address() + 4 * (len * number + start) as u64,
                    padded,
                    array.first.to_bits(),
                )?;
            }
            let (Some(own), true) = (spec.optimizer, is_trained) else { continue };
            match runs.last_mut() {
                Some((run, last)) if *last == own && !own.clips_norm() => run.end += padded,
                _ => runs.push((start..start + padded, own)),
            }
        }
        let mean = Memory::new(&param_gpu.gpu.context, 4 * trained)?;
        stream.fill(mean.address(), trained, 0)?;
        stream.write(store.address(), &weights)?;
        let sum = Mutex::new(Memory::empty(&param_gpu.gpu.context));
        Ok(Self {
            store,
            sum,
            waiting: Mutex::default(),
            mean,
            gpus,
            places,
            runs,
            scale: Memory::new(&param_gpu.gpu.context, 4)?,
            len,
            trained,
            version: AtomicU64::new(1),
        })
    }

    pub fn weights(&self) -> u64 {
        self.store.address()
    }

    /// A parameter's place in an array that is laid out as the weights are.
    pub fn view(&self, param: usize, array: u64) -> View {
        View { address: array + self.places[param].address, ..self.places[param] }
    }

    /// It copies through the utility buffer, so that it does not wait for the GPU under the lock.
    pub fn get(&self, param: usize, array: usize) -> Result<Vec<f32>> {
        let (Utility { queue, buffer }, view) = (
            &mut *self.gpus.first().utility(),
            self.view(param, self.weights() + (4 * self.len * array) as u64),
        );
        let (stream, gpu, mut values) =
            (&queue.stream, &*self.gpus.first().gpu.context, vec![0.0; view.len]);
        buffer.reserve(4 * view.len, stream)?;
        self.gpus.first().read(queue, || {
            stream.copy((gpu, buffer.address()), (gpu, view.address), 4 * view.len)
        })?;
        stream.read(&mut values, buffer.address()).map(|()| values)
    }

    pub fn set(&self, param: usize, array: usize, values: &[f32]) -> Result<()> {
        let (Utility { queue, buffer }, view) = (
            &mut *self.gpus.first().utility(),
            self.view(param, self.weights() + (4 * self.len * array) as u64),
        );
        let (stream, gpu) = (&queue.stream, &*self.gpus.first().gpu.context);
        buffer.reserve(4 * view.len, stream)?;
        stream.write(buffer.address(), values)?;
        self.gpus.first().write(queue, || {
            self.version.fetch_add(1, Ordering::Relaxed);
            stream.copy((gpu, view.address), (gpu, buffer.address()), 4 * view.len)
        })?;
        stream.synchronize()
    }

    /// Inside [`ParamGpu::write`], queues a batch's share in an update of `group_size` batches. It is
    /// left out if the double at `loss` is not finite.
    pub fn take_batch(
        &self,
        queue: &Queue,
        info: UpdateInfo,
        group_size: usize,
        gradients: u64,
        loss: u64,
    ) -> Result<()> {
        let group = &mut *self.waiting.lock();
        if group.is_bypassed(1, group_size) {
            return self.update(queue, info, gradients, loss);
        }
        group.join(1, info.rows, group_size);
        for (run, optimizer) in &self.runs {
            let [mean, gradients] =
                [self.mean.address(), gradients].map(|array| array + 4 * run.start as u64);
            let (count, rule) = (run.len(), optimizer.gpu_rule(info));
            let weight = group.weight(optimizer);
            let scale = self.clip_scale(queue, optimizer, &rule, gradients, count)?;
            queue.run("join_mean", count, &[&count, &mean, &gradients, &weight, &scale, &loss])?;
        }
        let closed = group.close(group_size, info);
        closed.map_or(Ok(()), |info| self.update(queue, info, self.mean.address(), loss))
    }

    /// Makes the update of a group that is not full, and waits. No worker may be training.
    pub fn flush(&self, latest: UpdateInfo) -> Result<()> {
        let Some(info) = self.waiting.lock().close(1, latest) else { return Ok(()) };
        let Utility { queue, .. } = &*self.gpus.first().utility();
        self.gpus.first().write(queue, || self.update(queue, info, self.mean.address(), 0))?;
        queue.stream.synchronize()
    }

    /// Inside [`ParamGpu::write`], queues an update, unless the double at `loss` is not finite.
    fn update(&self, queue: &Queue, info: UpdateInfo, gradients: u64, loss: u64) -> Result<()> {
        self.version.fetch_add(1, Ordering::Relaxed);
        for (run, optimizer) in &self.runs {
            let (count, rule) = (run.len(), optimizer.gpu_rule(info));
            let [weights, gradients] =
                [self.weights(), gradients].map(|array| array + 4 * run.start as u64);
            let scale = self.clip_scale(queue, optimizer, &rule, gradients, count)?;
            queue.run(
                "dense_update",
                count,
                &[&count, &rule, &weights, &self.len, &gradients, &scale, &loss],
            )?;
        }
        Ok(())
    }

    /// Queues the computation of the factor for `clip_norm`. Returns its address, or 0 if there is none.
    fn clip_scale(
        &self,
        queue: &Queue,
        optimizer: &Optimizer,
        rule: &GpuRule,
        gradients: u64,
        count: usize,
    ) -> Result<u64> {
        if !optimizer.clips_norm() {
            return Ok(0);
        }
        let scale = self.scale.address();
        queue.run("clip_scale", 1, &[&count, rule, &gradients, &scale]).map(|()| scale)
    }

    /// Updates from the weighted sum of gradients on GPUs, in their order and then over all ranks,
    /// and waits. Each part is a GPU's place in the list, an address there, and a weight.
    pub fn apply_parts(
        &self,
        info: UpdateInfo,
        parts: &[(usize, u64, f32)],
        routes: &dyn GpuRoutes,
    ) -> Result<()> {
        let (Utility { queue, .. }, mut sum) = (&mut *self.gpus.first().utility(), self.sum.lock());
        let (queue, bytes) = (queue, 4 * self.trained);
        sum.reserve(
            bytes * (1 + parts.iter().filter(|(gpu, ..)| *gpu > 0).count()),
            &queue.stream,
        )?;
        let (mut moves, mut terms) = (Vec::new(), Vec::new());
        for &(gpu, address, weight) in parts {
            let landing = sum.address() + (bytes * (1 + moves.len())) as u64;
            moves.extend((gpu > 0).then_some((gpu, address, landing)));
            terms.push((if gpu > 0 { landing } else { address }, weight));
        }
        if !moves.is_empty() {
            routes.gather(&moves, self.trained)?;
        }
        let add = |(address, weight): &(u64, f32)| {
            queue.run(
                "add_weighted",
                self.trained,
                &[&self.trained, &sum.address(), address, weight],
            )
        };
        let queued = queue
            .stream
            .fill(sum.address(), self.trained, 0)
            .and_then(|()| terms.iter().try_for_each(add));
        queued.and(queue.stream.synchronize())?;
        routes.sum_over_ranks(sum.address(), self.trained)?;
        let queued = self.gpus.first().write(queue, || self.update(queue, info, sum.address(), 0));
        queued.and(queue.stream.synchronize())
    }

    /// A parameter's part of the gradient that `apply_parts` last updated with.
    pub fn last_sum(&self, param: usize) -> Result<Vec<f32>> {
        let (utility, sum) = (self.gpus.first().utility(), self.sum.lock());
        let view = self.view(param, sum.address());
        let mut values = vec![0.0; view.len];
        utility.queue.read(&mut values, view.address).map(|()| values)
    }

    /// Updates from gradients on the host, one list per parameter, and waits.
    pub fn apply(&self, info: UpdateInfo, gradients: &[Vec<f32>]) -> Result<()> {
        let mut flat = vec![0.0; self.trained];
        for (place, gradient) in
            self.places.iter().zip(gradients).filter(|(_, gradient)| !gradient.is_empty())
        {
            flat[place.address as usize / 4..][..place.len].copy_from_slice(gradient);
        }
        let Utility { queue, buffer } = &mut *self.gpus.first().utility();
        buffer.reserve(4 * flat.len(), &queue.stream)?;
        queue.stream.write(buffer.address(), &flat)?;
        self.gpus.first().write(queue, || self.update(queue, info, buffer.address(), 0))?;
        queue.stream.synchronize()
    }
}
