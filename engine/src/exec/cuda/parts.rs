//! A batch's distinct ids by shard and table, with room for their rows and gradients.

use std::sync::Arc;

use oxteam_base::Result;

use super::frame::FrameContext;
use super::lookups::Lookups;
use super::peer::Peer;
use crate::device::cuda::{Arena, Context, Memory, Queue};
use crate::params::{GpuIds, Part, TableGradient};

/// `CHUNK` in update.cu.
const CHUNK: u32 = 64;

/// One table's ids on one GPU.
#[derive(Clone, Copy)]
pub(super) struct TablePart {
    /// The GPU's place in the list, and the table's number in the program.
    pub gpu: usize,
    pub table: usize,
    /// Its addresses are on the scope's own GPU.
    pub part: Part,
    /// The most chunks of shares that it can have.
    chunks: usize,
}

/// The parts of the batch that a scope has last pulled.
pub(super) struct BatchParts {
    pub all: Vec<TablePart>,
    pub ids: GpuIds,
    memory: Memory,
}

impl BatchParts {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { all: Vec::new(), ids: GpuIds::default(), memory: Memory::empty(context) }
    }

    /// Waits for the grouping, and lays its parts out. `peers` has one for each other GPU.
    pub fn lay_out(
        &mut self,
        context: &FrameContext<'_>,
        lookups: &mut Lookups,
        peers: &mut [Option<Peer>],
    ) -> Result<()> {
        let (FrameContext { params, plan, inputs, stream, .. }, ids) = (context, lookups.ids());
        let (bounds, all) = (lookups.bounds()?, &mut self.all);
        let places = (0..peers.len())
            .flat_map(|gpu| inputs.gpu_tables.iter().map(move |table| (gpu, *table)));
        all.clear();
        all.extend(places.zip(bounds.array_windows()).map(|((gpu, table), [begin, end])| {
            let spec = &plan.program.tables[table].1;
            let mode = if spec.is_counts {
                Part::COUNTS
            } else {
                params.gpu_table(table).mode(plan.trains(table))
            };
            let mut part = Part::new((end[0] - begin[0]) as usize, spec.desc.dim, 0, mode);
            part.first = begin[0];
            let chunks = if plan.trains(table) { end[1] / CHUNK - begin[1] / CHUNK } else { 0 };
            TablePart { gpu, table, part, chunks: chunks as usize }
        }));

        let distinct = bounds[bounds.len() - 1][0] as usize;
        let [slots, sources] = Arena::lay_out(&mut self.memory, stream, |arena| {
            for TablePart { gpu, part, chunks, .. } in all.iter_mut() {
                part.partials = arena.take(4 * *chunks * (part.dim as usize + 4));
                part.values = arena.take(if peers[*gpu].is_none() { part.bytes() } else { 0 });
            }
            [4, 8].map(|each| arena.take(each * distinct))
        })?;
        self.ids = GpuIds { slots, sources, ..ids };
        for parts in all.chunk_by_mut(|a, b| a.gpu == b.gpu) {
            peers[parts[0].gpu].iter_mut().try_for_each(|peer| peer.lay_out(parts, stream))?;
        }
        Ok(())
    }

    /// Queues the summing of some parts' gradients: of their chunks, and for those whose sums must be
    /// `stored` in their values, of all. Those that are `SUMMED` already stay as they are.
    pub fn queue_sums(
        &self,
        queue: &Queue,
        is_wanted: impl Fn(&TablePart) -> bool,
        is_stored: impl Fn(&TablePart) -> bool,
    ) -> Result<()> {
        let parts = self.all.iter().filter(|it| is_wanted(it) && it.part.mode & Part::SUMMED == 0);
        let chunks = parts.clone().map(|it| it.part.with_rows(it.chunks));
        self.ids.launch(queue, "table_sum_chunks", chunks)?;
        self.ids.launch(
            queue,
            "table_sum",
            parts.filter(|it| is_stored(it)).map(|it| it.part.by_row()),
        )
    }

    /// Appends a table's distinct ids to `out`, with their gradients and counts. It waits for the GPU.
    pub fn download(&self, queue: &Queue, table: usize, out: &mut TableGradient) -> Result<()> {
        fn append<T: bytemuck::Pod>(
            queue: &Queue,
            to: &mut Vec<T>,
            len: usize,
            from: u64,
        ) -> Result<()> {
            let start = to.len();
            to.resize(start + len, T::zeroed());
            queue.read(&mut to[start..], from)
        }
        self.queue_sums(queue, |it| it.table == table, |_| true)?;
        for TablePart { part, .. } in self.all.iter().filter(|it| it.table == table) {
            let (count, floats) = (part.count as usize, part.count as usize * part.dim as usize);
            append(queue, &mut out.ids, count, self.ids.ids + 8 * u64::from(part.first))?;
            append(queue, &mut out.values, floats, part.values)?;
            if part.mode & Part::COUNTED != 0 {
                append(queue, &mut out.counts, count, part.values + 4 * floats as u64)?;
            }
        }
        Ok(())
    }
}
