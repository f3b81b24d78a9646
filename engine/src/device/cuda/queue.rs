//! Launching kernels.

use std::sync::Arc;

use oxteam_base::Result;

use super::{Argument, Event, Gpu, Memory, Stream};

/// Threads per block; `BLOCK` in common.cu.
pub(crate) const BLOCK: usize = 256;
pub(crate) const WARP: usize = 32;

/// A CUDA stream, with the GPU whose kernels it launches.
pub(crate) struct Queue {
    /// Declared first, so that it is drained before the kernels can be unloaded.
    pub stream: Stream,
    /// Recorded after each of its accesses to the parameters.
    pub(super) accessed: Arc<Event>,
    pub gpu: Arc<Gpu>,
}

impl Queue {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Self::on(Stream::new(&gpu.context)?, gpu)
    }

    /// A queue for short work that the host waits for.
    pub fn urgent(gpu: &Arc<Gpu>) -> Result<Self> {
        Self::on(Stream::urgent(&gpu.context)?, gpu)
    }

    fn on(stream: Stream, gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { stream, accessed: Arc::new(Event::new(&gpu.context)?), gpu: Arc::clone(gpu) })
    }

    /// Queues a kernel with at least `threads` threads.
    pub fn run(&self, kernel: &str, threads: usize, arguments: &[&dyn Argument]) -> Result<()> {
        self.run_grid(kernel, [threads.div_ceil(BLOCK), 1], BLOCK, arguments)
    }

    pub fn run_grid(
        &self,
        kernel: &str,
        grid: [usize; 2],
        block: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        self.stream.launch(&self.gpu.module, kernel, grid, block, arguments)
    }

    pub fn allocate(&self, bytes: usize) -> Result<Memory> {
        Memory::new(&self.gpu.context, bytes)
    }

    /// Waits for everything that is queued, and then for this copy.
    pub fn read<T: bytemuck::Pod>(&self, to: &mut [T], from: u64) -> Result<()> {
        self.stream.read(to, from)
    }
}
