//! What an op sees of a GPU: views of device memory, and a lane to queue kernels on.

use std::sync::Arc;

use oxteam_base::Result;

use super::Gpu;
use super::blas::Blas;
use super::driver::{Argument, Memory, Stream};
use crate::plan::Location;

/// Threads per block; `BLOCK` in common.cu.
pub(crate) const BLOCK: usize = 256;
/// Kernels index with 32 bits, as division in 64 is slow on a GPU.
const MAX_ELEMENTS: usize = 1 << 31;

/// The CUDA kernels of an op, under the same rules as those of [`Op`](crate::Op). They only queue
/// work, and what they queue may be recorded and replayed, so it must depend on nothing but the views.
pub trait CudaOp {
    /// Queues the computation of the output.
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()>;

    /// Queues the computation of one input's gradient.
    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()>;

    /// Whether it does more than queue work, and so cannot be recorded.
    fn needs_the_host(&self) -> bool {
        false
    }
}

/// A row-major value in device memory. As a kernel's argument it is its address.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct View {
    pub(crate) address: u64,
    /// Elements in all, and per item.
    pub(crate) len: usize,
    pub(crate) width: usize,
    /// The address of a variable-length value's offsets, or 0.
    pub(crate) offsets: u64,
}

impl Argument for View {
    fn bytes(&self) -> &[u8] {
        self.address.bytes()
    }
}

impl View {
    pub(crate) fn new(address: u64, items: usize, width: usize) -> Result<Self> {
        let len = items.checked_mul(width).filter(|len| *len < MAX_ELEMENTS);
        let len = len.ok_or_else(|| {
            super::device_error(
                "a value has 2^31 elements or more, too many for a GPU; lower dataset.batch_size",
            )
        })?;
        Ok(Self { address, len, width, offsets: 0 })
    }

    pub(crate) fn items(self) -> usize {
        self.len / self.width
    }

    /// The same items, from this column on.
    pub(crate) fn starting_at(self, column: usize) -> Self {
        Self { address: self.address + 4 * column as u64, ..self }
    }

    /// As a matrix with this many columns.
    pub(crate) fn matrix(self, columns: usize) -> Operand {
        Operand { view: Self { width: columns, ..self }, transposed: false }
    }
}

/// A factor of a product.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub(super) view: View,
    pub(super) transposed: bool,
}

impl Operand {
    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub(super) fn shape(self) -> [usize; 2] {
        let (rows, columns) = (self.view.items(), self.view.width);
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }
}

/// A stream on a GPU that has the kernels.
pub(crate) struct Lane {
    /// Declared first, so that it is drained before the kernels can be unloaded.
    pub(super) stream: Stream,
    pub(super) gpu: Arc<Gpu>,
}

impl Lane {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { stream: Stream::new(&gpu.context)?, gpu: Arc::clone(gpu) })
    }

    /// Queues a kernel with at least so many threads.
    pub fn run(&self, kernel: &str, threads: usize, arguments: &[&dyn Argument]) -> Result<()> {
        self.run_grid(kernel, [threads.div_ceil(BLOCK), 1], BLOCK, arguments)
    }

    pub(super) fn run_grid(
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

/// What ops borrow from their scope. Its memory grows only on a shape's first step, which is
/// never the one that is captured.
pub(super) struct Workbench {
    blas: Blas,
    scratch: Memory,
    ones: Memory,
    ones_len: usize,
}

impl Workbench {
    pub fn new(lane: &Lane, tf32: bool) -> Result<Self> {
        let empty = || Memory::empty(&lane.gpu.context);
        Ok(Self {
            blas: Blas::new(&lane.stream, tf32)?,
            scratch: empty(),
            ones: empty(),
            ones_len: 0,
        })
    }

    /// What a captured graph depends on.
    pub fn addresses(&self) -> [u64; 2] {
        [self.scratch.address(), self.ones.address()]
    }
}

/// Where a step's values are, by kind of location.
#[derive(Default)]
pub(super) struct Views {
    pub slots: Vec<View>,
    pub params: Vec<View>,
    pub buffers: Vec<View>,
}

impl Views {
    pub fn at(&self, location: Location) -> View {
        match location {
            Location::Slot(slot) => self.slots[slot],
            Location::Param(param) => self.params[param],
            Location::Buffer(buffer) => self.buffers[buffer],
            Location::Table(_) => unreachable!("only the fused table kernels read a table"),
        }
    }
}

/// The values of one batch on a GPU, and the means to queue work on them.
pub struct Launch<'a> {
    pub(super) lane: &'a Lane,
    pub(super) bench: &'a mut Workbench,
    pub(super) views: &'a Views,
    pub(super) inputs: &'a [Location],
    pub(super) backward: Option<(Location, Location)>,
    /// The batch's number, for an op that needs the host.
    pub(crate) batch: u64,
    /// Whether the step computes gradients.
    pub(crate) training: bool,
}

impl Launch<'_> {
    pub(crate) fn input(&self, index: usize) -> View {
        self.views.at(self.inputs[index])
    }

    pub(crate) fn output(&self) -> View {
        self.backward.map(|(output, _)| self.views.at(output)).unwrap_or_default()
    }

    pub(crate) fn output_gradient(&self) -> View {
        self.backward.map(|(_, gradient)| self.views.at(gradient)).unwrap_or_default()
    }

    /// Queues a kernel with so many threads, which it gets as its first argument.
    pub(crate) fn run<const N: usize>(
        &self,
        kernel: &str,
        threads: usize,
        arguments: [&dyn Argument; N],
    ) -> Result<()> {
        let mut all: [&dyn Argument; 12] = [&threads; 12];
        all[1..=N].copy_from_slice(&arguments);
        self.lane.run(kernel, threads, &all[..=N])
    }

    /// Waits for the device.
    pub(crate) fn read(&self, to: &mut [f32], from: View) -> Result<()> {
        self.lane.read(to, from.address)
    }

    /// Waits for the device.
    pub(crate) fn write(&self, to: View, from: &[f32]) -> Result<()> {
        self.lane.stream.write(to.address, from)
    }

    pub(crate) fn fill(&self, to: View, value: f32) -> Result<()> {
        self.lane.stream.fill(to.address, to.len, value.to_bits())
    }

    pub(crate) fn copy(&self, to: View, from: View) -> Result<()> {
        let context = &*self.lane.gpu.context;
        self.lane.stream.copy((context, to.address), (context, from.address), 4 * to.len)
    }

    /// Copies so many columns of each item.
    pub(crate) fn copy_columns(&self, to: View, from: View, columns: usize) -> Result<()> {
        self.run(
            "copy_columns",
            to.items() * columns,
            [&to, &to.width, &from, &from.width, &columns],
        )
    }

    pub(crate) fn add_to(&self, to: View, from: View) -> Result<()> {
        self.run("add_to", to.len, [&to, &from])
    }

    /// `out = a × b`.
    pub(crate) fn product(&mut self, out: View, a: Operand, b: Operand) -> Result<()> {
        if out.len == 0 || a.shape()[1] == 0 {
            self.fill(out, 0.0)
        } else {
            self.bench.blas.product(out, a, b)
        }
    }

    /// The sum of a matrix's rows, as a product with ones: quick, and in a fixed order.
    pub(crate) fn sum_rows(&mut self, out: View, matrix: Operand) -> Result<()> {
        let (rows, bench) = (matrix.shape()[0], &mut *self.bench);
        if rows > bench.ones_len {
            bench.ones_len = 2 * rows;
            bench.ones.reserve(4 * bench.ones_len, &self.lane.stream)?;
            self.lane.stream.fill(bench.ones.address(), bench.ones_len, 1f32.to_bits())?;
        }
        let ones = View::new(bench.ones.address(), rows, 1)?;
        self.product(out, ones.matrix(1).transpose(), matrix)
    }

    /// Two matrices of working memory for this call, each of so many items and of its own width.
    pub(crate) fn scratch(&mut self, items: usize, widths: [usize; 2]) -> Result<[View; 2]> {
        let first_bytes = (4 * View::new(0, items, widths[0])?.len).next_multiple_of(256);
        self.bench
            .scratch
            .reserve(first_bytes + 4 * View::new(0, items, widths[1])?.len, &self.lane.stream)?;
        let start = self.bench.scratch.address();
        Ok([
            View::new(start, items, widths[0])?,
            View::new(start + first_bytes as u64, items, widths[1])?,
        ])
    }
}
