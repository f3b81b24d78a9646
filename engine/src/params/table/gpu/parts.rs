//! The arguments of the tables' kernels, each of which serves many tables in one launch.

use bytemuck::{Pod, Zeroable};
use oxteam_base::Result;

use crate::device::cuda::{BLOCK, Queue, WARP};
use crate::params::GpuRule;

/// As many as fit among a kernel's parameters; `MOST_PARTS` in table.cu.
const MOST_PARTS: usize = 30;

/// `Ids` in table.cu: the addresses of arrays that all parts of a launch share.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuIds {
    /// By distinct id: the id, its slot in the index, and the address of its floats.
    pub ids: u64,
    pub slots: u64,
    pub sources: u64,
    /// Distinct id `i` has the shares from `starts[i]` to `starts[i + 1]`, one for each occurrence.
    pub starts: u64,
    pub shares: u64,
    /// Each share's occurrence, and each occurrence's distinct id.
    pub sorted: u64,
    pub positions: u64,
    pub lookups: u64,
    pub lookup_count: u64,
    /// A double, or 0. If that double is not finite, an update is left out.
    pub loss: u64,
}

/// `Part` in table.cu: some distinct ids, all of one table and of one shard.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Part {
    /// The shard's header, or 0 if that is on another GPU.
    pub(super) table: u64,
    /// `dim` floats for each id. In a gradient that is `COUNTED`, a pair for each id follows them.
    pub values: u64,
    /// Room for the sums of chunks of shares.
    pub partials: u64,
    /// The number of the first id, and how many there are.
    pub first: u32,
    pub count: u32,
    pub dim: u32,
    /// Where in a row those floats start.
    pub(super) column: u32,
    pub(super) lane_shift: u32,
    pub mode: u32,
    /// The number of this write to the shard.
    pub(super) stamp: u32,
    /// The blocks of this part and of all before it.
    pub(super) end_block: u32,
    pub(super) rule: GpuRule,
}

impl Part {
    /// An id that the table lacks reads as its initial weights, and not as zeros.
    pub const INITIAL: u32 = 1;
    /// The floats are the id's counts, not its row.
    pub const COUNTS: u32 = 2;
    /// A pull copies all rows to `values`.
    pub const COPIES: u32 = 4;
    /// The gradients are in `values`, and not in shares.
    pub const SUMMED: u32 = 8;
    /// A write gives its ids rows.
    pub(super) const ADMITS: u32 = 16;
    /// The table keeps counts.
    pub const COUNTED: u32 = 32;

    pub fn new(count: usize, dim: usize, values: u64, mode: u32) -> Self {
        let (count, lane_shift, dim) = (count as u32, lane_shift(dim), dim as u32);
        Self { count, dim, values, mode, lane_shift, ..Self::zeroed() }
    }

    /// The bytes of `values`.
    pub fn bytes(&self) -> usize {
        let counts = if self.mode & Self::COUNTED == 0 { 0 } else { 2 };
        4 * self.count as usize * (self.dim as usize + counts)
    }

    /// For a kernel with a thread for each id.
    pub fn by_id(self) -> (Self, usize) {
        (self, self.count as usize)
    }

    /// For a kernel with some lanes for each id.
    pub fn by_row(self) -> (Self, usize) {
        self.with_rows(self.count as usize)
    }

    pub fn with_rows(self, rows: usize) -> (Self, usize) {
        (self, rows << self.lane_shift)
    }
}

/// A row of `dim` floats gets two to this power of lanes, as `Lanes` in table.cu.
pub(crate) fn lane_shift(dim: usize) -> u32 {
    let vectors = if dim.is_multiple_of(4) { dim / 4 } else { dim };
    vectors.next_power_of_two().min(WARP).ilog2()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parts {
    ids: GpuIds,
    of: [Part; MOST_PARTS],
}

const _: () = assert!(size_of::<Parts>() == 80 + 128 * MOST_PARTS, "the size in table.cu");

impl GpuIds {
    /// Queues a kernel for parts, each of which comes with its number of threads.
    pub fn launch(
        &self,
        queue: &Queue,
        kernel: &str,
        parts: impl IntoIterator<Item = (Part, usize)>,
    ) -> Result<()> {
        let mut rest = parts.into_iter().filter(|(_, threads)| *threads > 0).peekable();
        while rest.peek().is_some() {
            let (mut all, mut blocks) = (Parts { ids: *self, ..Zeroable::zeroed() }, 0);
            for (place, (part, threads)) in all.of.iter_mut().zip(&mut rest) {
                blocks += threads.div_ceil(BLOCK);
                *place = Part { end_block: blocks as u32, ..part };
            }
            queue.run_grid(kernel, [blocks, 1], BLOCK, &[&all])?;
        }
        Ok(())
    }
}
