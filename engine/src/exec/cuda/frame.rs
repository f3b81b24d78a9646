//! One batch's memory, on the host and on a GPU. A scope has two frames, and fills one while the
//! device works on the other.

use std::sync::Arc;

use oxteam_base::{Batch, Dtype, Result, Tensor};

use super::host_tables::StagedTable;
use super::lookups::Lookups;
use super::table_use::TableUse;
use crate::device::cuda::{Context, Event, Graph, Memory, Packer, Pinned, Stream, View};
use crate::exec::{Extent, Parameters, Plan};
use crate::graph::{Location, Views};
use crate::params::{GpuDense, WorkingSet};

/// How far a frame's batch has come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    /// Nothing of it is queued, or all of it has ended.
    Settled,
    /// Its gather, and perhaps its ops, are queued.
    Started,
    /// As `Started`, and its update is to be queued.
    UpdateDue,
    /// All of it is queued, up to the event `done`.
    Submitted,
}

/// What a plan needs on the device, worked out once.
pub(super) struct GpuInputs {
    /// The slots that ops and metrics read, those of fixed width first. Their places, and so a
    /// captured graph, then do not depend on how many ids a batch has.
    slots: Vec<usize>,
    /// By table.
    pub uses: Vec<Vec<TableUse>>,
    /// The numbers of the tables that are on the GPUs, and of those in host memory.
    pub gpu_tables: Vec<usize>,
    pub host_tables: Vec<usize>,
    /// The buffers that are copied back after every step.
    shown: Vec<usize>,
}

impl GpuInputs {
    pub fn new(plan: &Plan, params: &Parameters) -> Self {
        let program = plan.program();
        let ops = plan
            .tasks
            .iter()
            .filter(|task| !task.looks_up())
            .flat_map(|task| task.inputs.iter().copied());
        let metrics = program
            .metrics
            .iter()
            .flat_map(|metric| &metric.inputs)
            .filter_map(|id| plan.readable[id.0]);
        // A variable-length buffer has its slot's offsets.
        let runs = plan.buffers.iter().filter_map(|(_, extent)| {
            if let Extent::Like(like) = extent { Some(*like) } else { None }
        });
        let mut slots: Vec<usize> =
            ops.chain(metrics).chain(runs).filter_map(Location::slot).collect();
        slots.sort_unstable_by_key(|slot| {
            (program.slots[*slot].value_type.is_variable_length(), *slot)
        });
        slots.dedup();
        let mut shown: Vec<usize> =
            plan.shown.iter().filter_map(|id| plan.readable[id.0]?.buffer()).collect();
        shown.sort_unstable();
        shown.dedup();
        let (gpu_tables, host_tables) =
            (0..program.tables.len()).partition(|table| params.tables[*table].on_gpu().is_some());
        Self {
            slots,
            gpu_tables,
            host_tables,
            uses: (0..program.tables.len()).map(|table| TableUse::all(plan, table)).collect(),
            shown,
        }
    }

    /// The uses of the tables on GPUs, table after table.
    pub fn gpu_uses(&self) -> impl Iterator<Item = &TableUse> {
        self.gpu_tables.iter().flat_map(|table| &self.uses[*table])
    }
}

/// The parts of a scope that filling a frame uses.
pub(super) struct FrameContext<'a> {
    pub params: &'a Parameters,
    pub dense: &'a GpuDense,
    pub plan: &'a Plan,
    pub inputs: &'a GpuInputs,
    /// The scope's copy of the dense weights.
    pub weights: u64,
    pub stream: &'a Stream,
}

pub(super) struct Frame {
    pub batch: Batch,
    pub progress: Progress,
    pub views: Views,
    pub lookups: Lookups,
    /// One for each of `GpuInputs::host_tables`.
    pub host_tables: Vec<StagedTable>,
    /// For each table, where its uses note the winners of max pooling.
    winners: Vec<u64>,
    /// Room for one contribution to a gradient that has several.
    pub partial: u64,
    pub staging: Pinned,
    pub staged_bytes: usize,
    pub input: Memory,
    arena: Memory,
    /// The sum of the losses as a double and, from byte `Frame::GRADIENTS` on, the dense gradients.
    pub output: Memory,
    /// The loss's sum, then the shown buffers.
    results: Pinned,
    /// Host copies of the shown buffers, by buffer.
    pub copies: Vec<Tensor>,
    /// Recorded after its upload and the grouping of its ids, and after all of its work.
    pub uploaded: Event,
    pub done: Event,
    /// The captured ops, with the addresses and sizes that they were captured for.
    pub graph: Option<(Graph, Vec<u64>)>,
    /// The addresses and sizes of this batch, and of the frame's previous one.
    pub signatures: [Vec<u64>; 2],
}

impl Frame {
    pub const GRADIENTS: u64 = 256;

    pub fn new(plan: &Plan, inputs: &GpuInputs, dense: &GpuDense, stream: &Stream) -> Result<Self> {
        let context: &Arc<Context> = &stream.context;
        let words = Self::GRADIENTS as usize / 4 + if plan.training { dense.trained } else { 0 };
        let output = Memory::new(context, 4 * words)?;
        // The padding between parameters is updated along with them, and must stay zero.
        stream.fill(output.address(), words, 0)?;
        Ok(Self {
            batch: Batch::new(&plan.program.slots),
            progress: Progress::Settled,
            views: Views::default(),
            lookups: Lookups::new(context)?,
            host_tables: inputs.host_tables.iter().map(|_| StagedTable::default()).collect(),
            winners: vec![0; plan.program.tables.len()],
            partial: 0,
            staging: Pinned::empty(context)?,
            staged_bytes: 0,
            input: Memory::empty(context),
            arena: Memory::empty(context),
            output,
            results: Pinned::empty(context)?,
            copies: plan.buffers.iter().map(|(value_type, _)| Tensor::empty(value_type)).collect(),
            uploaded: Event::new(context)?,
            done: Event::new(context)?,
            graph: None,
            signatures: Default::default(),
        })
    }

    /// Places the batch's values on the device, and packs its inputs for one copy. The working
    /// sets of the tables on the host have the batch's ids and rows.
    pub fn fill(&mut self, context: &FrameContext<'_>, sets: &[WorkingSet]) -> Result<()> {
        let end = self.place(context, sets, 0)?;
        self.arena.reserve(end as usize, context.stream)?;
        self.place(context, sets, self.arena.address())?;
        let bytes = self.packed_bytes(context, sets);
        self.staging.reserve(bytes)?;
        self.input.reserve(bytes, context.stream)?;
        self.pack(context, sets)
    }

    /// Lays the buffers out from `start`, and returns their end.
    fn place(
        &mut self,
        context: &FrameContext<'_>,
        sets: &[WorkingSet],
        start: u64,
    ) -> Result<u64> {
        let FrameContext { plan, dense, inputs, .. } = context;
        let mut end = start;
        let mut take = |items: usize, width: usize| {
            let view = View::new(end, items, width)?;
            end += (4 * view.len).next_multiple_of(256) as u64;
            Result::<View>::Ok(view)
        };
        self.views.params.clear();
        self.views
            .params
            .extend((0..plan.program.params.len()).map(|param| dense.view(param, context.weights)));
        self.views.buffers.clear();
        for (value_type, extent) in &plan.buffers {
            self.views.buffers.push(match extent {
                Extent::Like(Location::Param(param)) => {
                    dense.view(*param, self.output.address() + Self::GRADIENTS)
                }
                Extent::Like(Location::Slot(slot)) => {
                    take(self.batch.columns[*slot].items(), value_type.width())?
                }
                _ => take(self.batch.rows(), value_type.width())?,
            });
        }
        let accumulated = plan
            .tasks
            .iter()
            .filter(|task| task.node.backward.is_some_and(|backward| backward.accumulate));
        self.partial = take(
            accumulated.map(|task| self.views.buffers[task.buffer].len).max().unwrap_or(0),
            1,
        )?
        .address;
        for ((winners, uses), set) in self.winners.iter_mut().zip(&inputs.uses).zip(sets) {
            let words =
                uses.iter().map(|one| one.winner_words(self.batch.rows(), set.rows.width()));
            *winners = take(words.sum(), 1)?.address;
        }
        for (staged, table) in self.host_tables.iter_mut().zip(&inputs.host_tables) {
            staged.gradients = take(sets[*table].ids().len(), sets[*table].rows.width())?;
        }
        Ok(end)
    }

    fn packed_bytes(&self, context: &FrameContext<'_>, sets: &[WorkingSet]) -> usize {
        let slot = |column: &Tensor| {
            4 * (column.floats().len() + column.rows() + 1)
                + 8 * column.ids().len()
                + 2 * Packer::ALIGN
        };
        let table = |table: &usize| {
            StagedTable::packed_bytes(&context.inputs.uses[*table], &sets[*table], &self.batch)
        };
        let slots: usize =
            context.inputs.slots.iter().map(|index| slot(&self.batch.columns[*index])).sum();
        let host_tables: usize = context.inputs.host_tables.iter().map(table).sum();
        slots + host_tables + Lookups::packed_bytes(context, &self.batch)
    }

    fn pack(&mut self, context: &FrameContext<'_>, sets: &[WorkingSet]) -> Result<()> {
        let FrameContext { plan, inputs, .. } = context;
        let (base, mut packer) = (self.input.address(), Packer::new(self.staging.bytes()?));
        self.views.slots.resize(self.batch.columns.len(), View::default());
        for &slot in &inputs.slots {
            let column = &self.batch.columns[slot];
            let values = if column.dtype() == Dtype::F32 {
                packer.push(column.floats())
            } else {
                packer.push(column.ids())
            };
            let offsets = column.offsets().map_or(0, |offsets| base + packer.push(offsets));
            self.views.slots[slot] =
                View { offsets, ..View::new(base + values, column.items(), column.width())? };
        }
        for (view, (_, extent)) in self.views.buffers.iter_mut().zip(&plan.buffers) {
            if let Extent::Like(Location::Slot(slot)) = extent {
                view.offsets = self.views.slots[*slot].offsets;
            }
        }
        let values = (&self.batch, &self.views);
        self.lookups.pack(context, values, &self.winners, (base, &mut packer))?;
        for (staged, &table) in self.host_tables.iter_mut().zip(&inputs.host_tables) {
            let (uses, winners) = (&inputs.uses[table], self.winners[table]);
            staged.pack(uses, &sets[table], values, winners, (base, &mut packer));
        }
        self.staged_bytes = packer.used();
        Ok(())
    }

    /// Queues the copy of the loss and of the shown buffers to the host.
    pub fn queue_results(
        &mut self,
        inputs: &GpuInputs,
        has_loss: bool,
        stream: &Stream,
    ) -> Result<()> {
        let shown = || inputs.shown.iter().map(|buffer| self.views.buffers[*buffer]);
        self.results.reserve(8 + 4 * shown().map(|view| view.len).sum::<usize>())?;
        let loss = (0, self.output.address(), if has_loss { 8 } else { 0 });
        let pieces = shown().scan(8, |offset, view| {
            Some((std::mem::replace(offset, *offset + 4 * view.len), view.address, 4 * view.len))
        });
        stream.download(&mut self.results, [loss].into_iter().chain(pieces))
    }

    /// Waits for the results, and returns the sum of the batch's losses.
    pub fn loss_sum(&mut self) -> Result<f64> {
        Ok(bytemuck::pod_read_unaligned(&self.results.bytes()?[..8]))
    }

    /// Waits for the results, and turns the shown buffers into tensors.
    pub fn unpack_results(&mut self, plan: &Plan, inputs: &GpuInputs) -> Result<()> {
        let mut floats: &[f32] = bytemuck::cast_slice(&self.results.bytes()?[8..]);
        for &buffer in &inputs.shown {
            let values;
            (values, floats) = floats.split_at(self.views.buffers[buffer].len);
            let copy = &mut self.copies[buffer];
            copy.floats_mut().clear();
            copy.floats_mut().extend(values);
            copy_offsets(copy, plan.buffers[buffer].1, &self.batch);
        }
        Ok(())
    }
}

/// Gives a variable-length buffer's host copy its run lengths.
pub(super) fn copy_offsets(copy: &mut Tensor, extent: Extent, batch: &Batch) {
    if let Extent::Like(Location::Slot(slot)) = extent {
        copy.offsets_mut().clear();
        copy.offsets_mut().extend(batch.columns[slot].offsets().unwrap_or_default());
    }
}
