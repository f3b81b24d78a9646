//! One batch's memory, on the host and on a GPU. A scope has two frames, and fills one while the
//! device works on the other.

use std::sync::Arc;

use oxteam_base::{Batch, Dtype, Result, Tensor};

use super::driver::{Context, Event, Graph, Memory, Pinned, Stream};
use super::launch::Views;
use super::staging::{Packer, StagedTable, Use};
use super::{DeviceDense, DeviceTable, View};
use crate::ops::Pooling;
use crate::plan::{Extent, Location};
use crate::root::TableStore;
use crate::table::WorkingSet;
use crate::{Plan, RootScope};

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
pub(super) struct Needs {
    /// The slots that ops and metrics read, those of fixed width first. Their places, and so a
    /// captured graph, then do not depend on how many ids a batch has.
    slots: Vec<usize>,
    pub uses: Vec<Vec<Use>>,
    /// The buffers that are copied back on every step.
    shown: Vec<usize>,
}

impl Needs {
    pub fn new(plan: &Plan) -> Self {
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
        Self {
            slots,
            uses: (0..program.tables.len()).map(|table| Use::all(plan, table)).collect(),
            shown,
        }
    }
}

/// The parts of a scope that filling a frame uses.
pub(super) struct Setting<'a> {
    pub root: &'a RootScope,
    pub dense: &'a DeviceDense,
    pub plan: &'a Plan,
    pub needs: &'a Needs,
    /// The scope's copy of the dense weights.
    pub weights: u64,
    /// The scope is on another GPU than the parameters.
    pub away: bool,
    pub stream: &'a Stream,
}

pub(super) struct Frame {
    pub batch: Batch,
    pub progress: Progress,
    pub views: Views,
    pub tables: Vec<StagedTable>,
    /// Room for one contribution to a gradient that has several.
    pub partial: u64,
    pub staging: Pinned,
    pub staged_bytes: usize,
    /// The part of the input that says which rows of the device tables the batch uses.
    pub located: std::ops::Range<usize>,
    pub input: Memory,
    arena: Memory,
    /// The loss's sum as a double, then from `Frame::GRADIENTS` on the dense gradients.
    pub outbox: Memory,
    /// The loss's sum, then the shown buffers.
    results: Pinned,
    /// Host copies of the shown buffers, by buffer.
    pub copies: Vec<Tensor>,
    pub done: Event,
    /// The captured ops, with the addresses and sizes that they were captured for.
    pub graph: Option<(Graph, Vec<u64>)>,
    /// The same, for this batch and for the frame's previous one.
    pub signatures: [Vec<u64>; 2],
}

impl Frame {
    pub const GRADIENTS: u64 = 256;

    pub fn new(plan: &Plan, dense: &DeviceDense, stream: &Stream) -> Result<Self> {
        let context: &Arc<Context> = &stream.context;
        let words = Self::GRADIENTS as usize / 4 + if plan.training { dense.trained } else { 0 };
        let outbox = Memory::new(context, 4 * words)?;
        // The padding between parameters is updated along with them, and must stay zero.
        stream.fill(outbox.address(), words, 0)?;
        Ok(Self {
            batch: Batch::new(&plan.program.slots),
            progress: Progress::Settled,
            views: Views::default(),
            tables: plan.program.tables.iter().map(|_| StagedTable::default()).collect(),
            partial: 0,
            staging: Pinned::empty(context)?,
            staged_bytes: 0,
            located: 0..0,
            input: Memory::empty(context),
            arena: Memory::empty(context),
            outbox,
            results: Pinned::empty(context)?,
            copies: plan.buffers.iter().map(|(value_type, _)| Tensor::empty(value_type)).collect(),
            done: Event::new(context)?,
            graph: None,
            signatures: Default::default(),
        })
    }

    /// Places the batch's values on the device, and packs its inputs for one copy. The working
    /// sets have the batch's ids, and a host table's also its rows.
    pub fn fill(&mut self, setting: &Setting<'_>, sets: &mut [WorkingSet]) -> Result<()> {
        let end = self.place(setting, sets, 0)?;
        self.arena.reserve(end as usize, setting.stream)?;
        self.place(setting, sets, self.arena.address())?;
        let bytes = self.packed_bytes(setting, sets);
        self.staging.reserve(bytes)?;
        self.input.reserve(bytes, setting.stream)?;
        self.pack(setting, sets)
    }

    /// Lays the buffers out from `start`, and returns their end.
    fn place(&mut self, setting: &Setting<'_>, sets: &[WorkingSet], start: u64) -> Result<u64> {
        let Setting { plan, dense, root, needs, .. } = setting;
        let mut end = start;
        let mut take = |items: usize, width: usize| {
            View::new(end, items, width)
                .inspect(|view| end += (4 * view.len).next_multiple_of(256) as u64)
        };
        self.views.params.clear();
        self.views
            .params
            .extend((0..plan.program.params.len()).map(|param| dense.view(param, setting.weights)));
        self.views.buffers.clear();
        for (value_type, extent) in &plan.buffers {
            self.views.buffers.push(match extent {
                Extent::Like(Location::Param(param)) => {
                    dense.view(*param, self.outbox.address() + Self::GRADIENTS)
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
        for (index, (staged, set)) in self.tables.iter_mut().zip(sets).enumerate() {
            let (ids, dim) = (set.distinct.ids().len(), set.rows.width());
            let max_pooled =
                needs.uses[index].iter().filter(|one| one.pooling == Pooling::Max).count();
            let travels = setting.away && matches!(root.tables[index], TableStore::Device(_));
            staged.winners = take(max_pooled * self.batch.rows(), dim)?.address;
            staged.pulled = take(if travels { ids } else { 0 }, dim)?.address;
            staged.gradients = take(if plan.training { ids } else { 0 }, dim)?;
        }
        Ok(end)
    }

    fn packed_bytes(&self, setting: &Setting<'_>, sets: &[WorkingSet]) -> usize {
        let slot = |column: &Tensor| {
            4 * (column.floats().len() + column.rows() + 1)
                + 8 * column.ids().len()
                + 2 * Packer::ALIGN
        };
        let table = |(set, uses): (&WorkingSet, &Vec<Use>)| {
            let rows =
                DeviceTable::packed_bytes(set.distinct.ids().len()) + 4 * set.rows.floats().len();
            rows + StagedTable::packed_bytes(uses, set, &self.batch)
        };
        let slots: usize =
            setting.needs.slots.iter().map(|index| slot(&self.batch.columns[*index])).sum();
        slots + sets.iter().zip(&setting.needs.uses).map(table).sum::<usize>()
    }

    fn pack(&mut self, setting: &Setting<'_>, sets: &mut [WorkingSet]) -> Result<()> {
        let Setting { root, plan, needs, .. } = setting;
        let (base, mut packer) = (self.input.address(), Packer::new(self.staging.bytes()?));
        self.views.slots.resize(self.batch.columns.len(), View::default());
        for &slot in &needs.slots {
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
        let start = packer.used();
        for (index, (staged, set)) in self.tables.iter_mut().zip(&mut *sets).enumerate() {
            if let TableStore::Device(table) = &root.tables[index] {
                staged.located = table.locate(
                    set,
                    plan.trains(plan.program.tables[index].value),
                    table.is_lazy() || !plan.training,
                    &mut packer,
                )?;
            }
        }
        self.located = start..packer.used();
        for (index, (staged, set)) in self.tables.iter_mut().zip(&*sets).enumerate() {
            match &root.tables[index] {
                TableStore::Host(_) => {
                    staged.rows.use_copies(base + packer.push(set.rows.floats()), set)
                }
                TableStore::Device(_) if setting.away => staged.rows.use_copies(staged.pulled, set),
                TableStore::Device(table) => staged.rows = table.rows(&staged.located, base),
            }
            staged.pack(&needs.uses[index], set, &self.batch, &self.views, base, &mut packer);
        }
        self.staged_bytes = packer.used();
        Ok(())
    }

    /// Queues the copy of the loss and of the shown buffers to the host.
    pub fn queue_results(&mut self, needs: &Needs, has_loss: bool, stream: &Stream) -> Result<()> {
        let shown = || needs.shown.iter().map(|buffer| self.views.buffers[*buffer]);
        self.results.reserve(8 + 4 * shown().map(|view| view.len).sum::<usize>())?;
        let loss = (0, self.outbox.address(), if has_loss { 8 } else { 0 });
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
    pub fn unpack_results(&mut self, plan: &Plan, needs: &Needs) -> Result<()> {
        let mut floats: &[f32] = bytemuck::cast_slice(&self.results.bytes()?[8..]);
        for &buffer in &needs.shown {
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
