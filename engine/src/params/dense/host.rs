//! A dense parameter in host memory, shared in chunks that workers lock one at a time.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use oxteam_base::{Pages, Result, Tensor, TimedMutex};

use super::accumulation::Accumulation;
use crate::device::simd::{vectorized, zip_row};
use crate::params::{Optimizer, ParamSpec, RowRef, Rows, UpdateInfo};

/// Floats per lock: a few microseconds of work.
const CHUNK: usize = 8192;

#[repr(align(128))]
struct Chunk {
    range: Range<usize>,
    store: TimedMutex<Store>,
    /// Counts changes. It is written under the lock, and read without it to skip a copy.
    version: AtomicU64,
}

struct Store {
    /// The weights, then each array of optimizer state.
    arrays: Pages,
    group: Accumulation,
    /// The running mean of the groups' gradients. It is empty until there has been a group.
    mean: Vec<f32>,
}

pub(crate) struct HostDense {
    shape: Vec<usize>,
    optimizer: Option<Optimizer>,
    chunks: Vec<Chunk>,
}

/// A worker's private copy of a parameter.
pub(crate) struct Replica {
    pub tensor: Tensor,
    versions: Vec<u64>,
}

impl HostDense {
    pub fn new(spec: &ParamSpec, seed: u64) -> Result<Self> {
        let (len, arrays) = (spec.shape.iter().product::<usize>(), spec.state());
        let count = len.div_ceil(CHUNK);
        let size = len.div_ceil(count).next_multiple_of(16);
        let stores = Pages::several(len.div_ceil(size), 4 * size * (1 + arrays.len()))?;
        let chunks = stores.into_iter().enumerate().map(|(index, mut store)| {
            let range = index * size..len.min((index + 1) * size);
            let (weights, state) = bytemuck::cast_slice_mut(&mut store).split_at_mut(range.len());
            spec.initialize(seed, range.start, weights);
            state
                .chunks_mut(range.len())
                .zip(&arrays)
                .for_each(|(values, array)| values.fill(array.first));
            let store = Store { arrays: store, group: Accumulation::default(), mean: Vec::new() };
            Chunk { range, store: TimedMutex::new(store), version: AtomicU64::new(1) }
        });
        Ok(Self { shape: spec.shape.clone(), optimizer: spec.optimizer, chunks: chunks.collect() })
    }

    pub fn replica(&self) -> Replica {
        let tensor = Tensor::from_floats(&self.shape, vec![0.0; self.shape.iter().product()]);
        let mut replica = Replica { tensor, versions: vec![0; self.chunks.len()] };
        self.refresh(&mut replica);
        replica
    }

    /// Copies the chunks that others have changed.
    pub fn refresh(&self, replica: &mut Replica) {
        for (index, chunk) in self.chunks.iter().enumerate() {
            if chunk.version.load(Ordering::Acquire) != replica.versions[index] {
                chunk.copy_out(&chunk.store.lock().arrays, index, replica);
            }
        }
    }

    /// Takes a batch's gradient. Each chunk is updated, and copied back, once it has the gradients
    /// of `group_size` batches. Workers start at different chunks, given by `first_lock`.
    pub fn apply(
        &self,
        info: UpdateInfo,
        group_size: usize,
        gradient: &[f32],
        replica: &mut Replica,
        first_lock: usize,
    ) {
        let Some(optimizer) = &self.optimizer else { return };
        let scale = optimizer.clip_scale(gradient);
        for offset in 0..self.chunks.len() {
            let index = (first_lock + offset) % self.chunks.len();
            let chunk = &self.chunks[index];
            let gradient = &gradient[chunk.range.clone()];
            let store = &mut *chunk.store.lock();
            if chunk.take(optimizer, (info, group_size), store, gradient, scale) {
                chunk.copy_out(&store.arrays, index, replica);
            }
        }
    }

    /// As `apply`, for the mean gradient of `info.batches` batches, which has been clipped.
    pub fn apply_mean(&self, info: UpdateInfo, group_size: usize, gradient: &[f32]) {
        let Some(optimizer) = &self.optimizer else { return };
        for chunk in &self.chunks {
            let gradient = &gradient[chunk.range.clone()];
            chunk.take(optimizer, (info, group_size), &mut chunk.store.lock(), gradient, 1.0);
        }
    }

    /// Makes the update of a group that is not full.
    pub fn flush(&self, latest: UpdateInfo) {
        for chunk in &self.chunks {
            let Store { arrays, group, mean } = &mut *chunk.store.lock();
            if let Some((optimizer, info)) = self.optimizer.as_ref().zip(group.close(1, latest)) {
                chunk.update(optimizer, info, arrays, mean, 1.0);
            }
        }
    }

    /// As [`TimedMutex::set_timed`], for the chunk that was held longest.
    pub fn set_timed(&self, timed: bool) -> Duration {
        self.chunks.iter().map(|chunk| chunk.store.set_timed(timed)).max().unwrap_or_default()
    }

    pub fn chunks(&self) -> usize {
        self.chunks.len()
    }

    pub fn chunk_range(&self, index: usize) -> Range<usize> {
        self.chunks[index].range.clone()
    }

    /// The gradient is multiplied by `scale`.
    pub fn apply_chunk(&self, info: UpdateInfo, index: usize, gradient: &[f32], scale: f32) {
        let chunk = &self.chunks[index];
        if let Some(optimizer) = &self.optimizer {
            chunk.update(optimizer, info, &mut chunk.store.lock().arrays, gradient, scale);
        }
    }

    /// The weights, which are array 0, or an array of the optimizer's state.
    pub fn get(&self, array: usize) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.shape.iter().product());
        for Chunk { range, store, .. } in &self.chunks {
            values.extend_from_slice(
                &bytemuck::cast_slice(&store.lock().arrays)[array * range.len()..][..range.len()],
            );
        }
        values
    }

    pub fn set(&self, array: usize, values: &[f32]) {
        for Chunk { range, store, version } in &self.chunks {
            let mut store = store.lock();
            bytemuck::cast_slice_mut(&mut store.arrays)[array * range.len()..][..range.len()]
                .copy_from_slice(&values[range.clone()]);
            version.fetch_add(1, Ordering::Release);
        }
    }
}

/// Gives `gradient`, times `scale`, that weight in a running mean.
fn join_mean(mean: &mut Vec<f32>, gradient: &[f32], weight: f32, scale: f32) {
    mean.resize(gradient.len(), 0.0);
    let (keep, take) = (1.0 - weight, weight * scale);
    vectorized(
        #[inline(always)]
        || zip_row(mean, gradient, |mean, g| keep * mean + take * g),
    );
}

impl Chunk {
    /// Adds a gradient to the group of that size, and returns whether that has made an update.
    fn take(
        &self,
        optimizer: &Optimizer,
        (info, group_size): (UpdateInfo, usize),
        Store { arrays, group, mean }: &mut Store,
        gradient: &[f32],
        scale: f32,
    ) -> bool {
        if group.is_bypassed(info.batches, group_size) {
            self.update(optimizer, info, arrays, gradient, scale);
            return true;
        }
        group.join(info.batches, info.rows, group_size);
        join_mean(mean, gradient, group.weight(optimizer), scale);
        let closed = group.close(group_size, info);
        closed.inspect(|info| self.update(optimizer, *info, arrays, mean, 1.0)).is_some()
    }

    fn update(
        &self,
        optimizer: &Optimizer,
        info: UpdateInfo,
        store: &mut Pages,
        gradients: &[f32],
        scale: f32,
    ) {
        let (store, rows) = (bytemuck::cast_slice_mut(store), &[RowRef::default()]);
        optimizer
            .update(info, Rows { store, stride: 0, dim: gradients.len(), rows, gradients, scale });
        self.version.fetch_add(1, Ordering::Release);
    }

    fn copy_out(&self, store: &Pages, index: usize, replica: &mut Replica) {
        let weights = &bytemuck::cast_slice(store)[..self.range.len()];
        replica.tensor.floats_mut()[self.range.clone()].copy_from_slice(weights);
        replica.versions[index] = self.version.load(Ordering::Relaxed);
    }
}
