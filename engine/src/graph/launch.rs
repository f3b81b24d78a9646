//! What an op's CUDA kernels see of a batch.

use oxteam_base::Result;

use crate::device::cuda::{
    Argument, Epilogue, Factor, Memory, ProductOptions, Products, Queue, View,
};
use crate::graph::Location;

/// The CUDA kernels of an op, under the same rules as those of [`Op`](super::Op). They only queue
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

/// The cuBLAS handle and the memory that ops borrow from their scope. The memory grows only on the
/// first step with new shapes, which is never one that is captured in a CUDA graph.
pub(crate) struct Workspace {
    pub products: Products,
    scratch: Memory,
    ones: Memory,
    ones_len: usize,
}

impl Workspace {
    pub fn new(queue: &Queue, options: ProductOptions) -> Result<Self> {
        let empty = || Memory::empty(&queue.gpu.context);
        Ok(Self {
            products: Products::new(queue, options)?,
            scratch: empty(),
            ones: empty(),
            ones_len: 0,
        })
    }

    /// The addresses that a captured graph depends on.
    pub fn addresses(&self) -> [u64; 3] {
        [self.scratch.address(), self.ones.address(), self.products.address()]
    }
}

/// Where a step's values are, by kind of location.
#[derive(Default)]
pub(crate) struct Views {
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
    pub(crate) queue: &'a Queue,
    pub(crate) workspace: &'a mut Workspace,
    pub(crate) views: &'a Views,
    pub(crate) inputs: &'a [Location],
    pub(crate) backward: Option<(Location, Location)>,
    /// The batch's number, for an op that needs the host.
    pub(crate) batch: u64,
    pub(crate) rows: usize,
    /// Whether the step computes gradients.
    pub(crate) training: bool,
    /// What an op that [`applies_epilogue`](super::Op::applies_epilogue) must do to its result.
    pub(crate) epilogue: Epilogue,
}

impl Launch<'_> {
    pub(crate) fn input(&self, index: usize) -> View {
        self.views.at(self.inputs[index])
    }

    /// An input that the layer may lack, and whose address is then 0.
    pub(crate) fn input_if(&self, index: Option<usize>) -> View {
        index.map(|index| self.input(index)).unwrap_or_default()
    }

    pub(crate) fn output(&self) -> View {
        self.backward.map(|(output, _)| self.views.at(output)).unwrap_or_default()
    }

    pub(crate) fn output_gradient(&self) -> View {
        self.backward.map(|(_, gradient)| self.views.at(gradient)).unwrap_or_default()
    }

    /// Queues a kernel on `threads` threads. The kernel gets that number as its first argument.
    pub(crate) fn run<const N: usize>(
        &self,
        kernel: &str,
        threads: usize,
        arguments: [&dyn Argument; N],
    ) -> Result<()> {
        let mut all: [&dyn Argument; 12] = [&threads; 12];
        all[1..=N].copy_from_slice(&arguments);
        self.queue.run(kernel, threads, &all[..=N])
    }

    /// Copies to the host, and waits for the GPU.
    pub(crate) fn read(&self, to: &mut [f32], from: View) -> Result<()> {
        self.queue.read(to, from.address)
    }

    /// Copies from the host, and waits for the GPU.
    pub(crate) fn write(&self, to: View, from: &[f32]) -> Result<()> {
        self.queue.stream.write(to.address, from)
    }

    pub(crate) fn fill(&self, to: View, value: f32) -> Result<()> {
        self.queue.stream.fill(to.address, to.len, value.to_bits())
    }

    pub(crate) fn copy(&self, to: View, from: View) -> Result<()> {
        let context = &*self.queue.gpu.context;
        self.queue.stream.copy((context, to.address), (context, from.address), 4 * to.len)
    }

    /// Copies the first `columns` columns of each item.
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
    pub(crate) fn product(&mut self, out: View, a: Factor, b: Factor) -> Result<()> {
        self.product_with(out, [a, b], Epilogue::default())
    }

    /// `out = epilogue(a × b)`.
    pub(crate) fn product_with(
        &mut self,
        out: View,
        [a, b]: [Factor; 2],
        epilogue: Epilogue,
    ) -> Result<()> {
        // Only the gradient of weights has no depth, in a batch without items, and it has no epilogue.
        if out.len == 0 || a.shape()[1] == 0 {
            return self.fill(out, 0.0);
        }
        let Workspace { products, scratch, .. } = &mut *self.workspace;
        products.forget(scratch.address(), scratch.bytes());
        products.run(self.queue, out, [a, b], epilogue)
    }

    /// The sum of a matrix's rows, as a product with ones: quick, and in a fixed order.
    pub(crate) fn sum_rows(&mut self, out: View, matrix: Factor) -> Result<()> {
        let (rows, workspace) = (matrix.shape()[0], &mut *self.workspace);
        if rows > workspace.ones_len {
            workspace.ones_len = 2 * rows;
            workspace.ones.reserve(4 * workspace.ones_len, &self.queue.stream)?;
            self.queue.stream.fill(workspace.ones.address(), workspace.ones_len, 1f32.to_bits())?;
        }
        let ones = View::new(workspace.ones.address(), rows, 1)?;
        self.product(out, ones.matrix(1).transpose(), matrix)
    }

    /// Two matrices of working memory for this call, each of `items` rows and of its own width.
    pub(crate) fn scratch(&mut self, items: usize, widths: [usize; 2]) -> Result<[View; 2]> {
        let first_bytes = (4 * View::new(0, items, widths[0])?.len).next_multiple_of(256);
        self.workspace
            .scratch
            .reserve(first_bytes + 4 * View::new(0, items, widths[1])?.len, &self.queue.stream)?;
        let start = self.workspace.scratch.address();
        Ok([
            View::new(start, items, widths[0])?,
            View::new(start + first_bytes as u64, items, widths[1])?,
        ])
    }
}
