//! A dense parameter, shared in chunks that workers lock one at a time.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use oxteam_base::{Pages, Result, Tensor, TimedMutex};

use crate::Optimizer;
use crate::optimizer::{RowRef, Rows, Tick};
use crate::program::ParamSpec;

/// Floats per lock: a few microseconds of work.
const CHUNK: usize = 8192;

#[repr(align(128))]
struct Chunk {
    range: Range<usize>,
    /// The weights, then each array of optimizer state.
    store: TimedMutex<Pages>,
    /// Counts changes. It is written under the lock, and read without it to skip a copy.
    version: AtomicU64,
}

pub(crate) struct Dense {
    shape: Vec<usize>,
    optimizer: Option<Optimizer>,
    chunks: Vec<Chunk>,
}

/// A worker's private copy of a parameter.
pub(crate) struct Replica {
    pub tensor: Tensor,
    versions: Vec<u64>,
}

impl Dense {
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
                chunk.copy_out(&chunk.store.lock(), index, replica);
            }
        }
    }

    /// Updates each chunk and copies it back. Workers start at different chunks, by `turn`.
    pub fn apply(&self, tick: Tick, gradient: &[f32], replica: &mut Replica, turn: usize) {
        let Some(optimizer) = &self.optimizer else { return };
        let scale = optimizer.clip_scale(gradient);
        for offset in 0..self.chunks.len() {
            let index = (turn + offset) % self.chunks.len();
            let chunk = &self.chunks[index];
            let mut store = chunk.store.lock();
            chunk.update(optimizer, tick, &mut store, &gradient[chunk.range.clone()], scale);
            chunk.copy_out(&store, index, replica);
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
    pub fn apply_chunk(&self, tick: Tick, index: usize, gradient: &[f32], scale: f32) {
        let chunk = &self.chunks[index];
        self.optimizer.inspect(|optimizer| {
            chunk.update(optimizer, tick, &mut chunk.store.lock(), gradient, scale)
        });
    }

    /// The weights, which are array 0, or an array of the optimizer's state.
    pub fn get(&self, array: usize) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.shape.iter().product());
        for Chunk { range, store, .. } in &self.chunks {
            values.extend_from_slice(
                &bytemuck::cast_slice(&store.lock())[array * range.len()..][..range.len()],
            );
        }
        values
    }

    pub fn set(&self, array: usize, values: &[f32]) {
        for Chunk { range, store, version } in &self.chunks {
            let mut store = store.lock();
            bytemuck::cast_slice_mut(&mut store)[array * range.len()..][..range.len()]
                .copy_from_slice(&values[range.clone()]);
            version.fetch_add(1, Ordering::Release);
        }
    }
}

impl Chunk {
    fn update(
        &self,
        optimizer: &Optimizer,
        tick: Tick,
        store: &mut Pages,
        gradients: &[f32],
        scale: f32,
    ) {
        let (store, rows) = (bytemuck::cast_slice_mut(store), &[RowRef::default()]);
        optimizer
            .update(tick, Rows { store, stride: 0, dim: gradients.len(), rows, gradients, scale });
        self.version.fetch_add(1, Ordering::Release);
    }

    fn copy_out(&self, store: &Pages, index: usize, replica: &mut Replica) {
        let weights = &bytemuck::cast_slice(store)[..self.range.len()];
        replica.tensor.floats_mut()[self.range.clone()].copy_from_slice(weights);
        replica.versions[index] = self.version.load(Ordering::Relaxed);
    }
}
