//! A batch's look-ups in one table, packed for the two fused kernels that gather rows and sum
//! their gradients.

use bytemuck::{Pod, Zeroable};
use oxteam_base::{Batch, Result};

use crate::device::cuda::{BLOCK, Packer, Queue, View};
use crate::exec::Plan;
use crate::graph::{Location, Pooling, Views};
use crate::params::{GpuRows, GpuUpdate, Located, WorkingSet};

/// `MERGE_BLOCK` and `HEAVY` in table.cu. An id with more occurrences than `HEAVY` gets a whole
/// block to sum them, or the commonest id of a batch would keep one thread busy for milliseconds.
const MERGE_BLOCK: usize = 1024;
const HEAVY: u32 = 64;

/// One slot of one embedding layer.
pub(super) struct TableUse {
    pub slot: usize,
    pub pooling: Pooling,
    /// The layer's output, the slot's first column there, and the output's gradient.
    output: usize,
    column: usize,
    gradient: Option<usize>,
}

impl TableUse {
    /// Every use of a table in a plan.
    pub fn all(plan: &Plan, table: usize) -> Vec<Self> {
        let dim = plan.program.tables[table].1.desc.dim;
        let mut uses = Vec::new();
        for task in
            plan.tasks.iter().filter(|task| task.inputs.last() == Some(&Location::Table(table)))
        {
            let (pooling, gradient) = (
                task.node.op.pooling().unwrap_or(Pooling::Sum),
                plan.gradient_buffer(task.node.result),
            );
            uses.extend(task.inputs.iter().enumerate().filter_map(|(index, input)| match input {
                Location::Slot(slot) => Some(Self {
                    slot: *slot,
                    pooling,
                    output: task.buffer,
                    column: index * dim,
                    gradient,
                }),
                _ => None,
            }));
        }
        uses
    }
}

/// `Lookup` in table.cu: a `TableUse` in one batch.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Lookup {
    positions: u64,
    offsets: u64,
    output: u64,
    gradient: u64,
    winners: u64,
    outputs: u32,
    ids_per_output: u32,
    stride: u32,
    pooling: u32,
}

/// `Merge` in table.cu: for each distinct id, the list of its occurrences.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Merge {
    lookups: u64,
    /// Id `i` has the occurrences from `ends[i - 1]` to `ends[i]`; each is a lookup and an item of it.
    ends: u64,
    occurrences: u64,
    heavy: u64,
    heavy_count: u64,
}

/// One table's part of a batch on the device.
#[derive(Default)]
pub(super) struct StagedTable {
    /// Where the gather finds the rows.
    pub rows: GpuRows,
    pub located: Located,
    /// Room for a copy of the distinct rows, and for their gradients, where those must travel.
    pub pulled: u64,
    pub gradients: View,
    /// For max pooling, which item gave each output: a word per element of each such use.
    pub winners: u64,
    lookups: usize,
    most_outputs: usize,
    merge: Merge,
}

impl StagedTable {
    /// The most that `pack` packs.
    pub fn packed_bytes(uses: &[TableUse], set: &WorkingSet, batch: &Batch) -> usize {
        let occurrences: usize = uses.iter().map(|one| batch.columns[one.slot].ids().len()).sum();
        let offsets = uses.len() * (4 * batch.rows() + Packer::ALIGN + 4);
        uses.len() * size_of::<Lookup>()
            + offsets
            + 4 * set.positions().len()
            + 8 * (set.ids().len() + occurrences)
            + 5 * Packer::ALIGN
    }

    /// Packs the batch's lookups and, if any has a gradient, each id's occurrences. `base` is
    /// where the packed bytes will be.
    pub fn pack(
        &mut self,
        uses: &[TableUse],
        set: &WorkingSet,
        batch: &Batch,
        views: &Views,
        base: u64,
        packer: &mut Packer<'_>,
    ) {
        let dim = set.rows.width();
        let positions = base + packer.push(set.positions());
        let (lookups_at, lookups) = packer.take::<Lookup>(uses.len());
        let mut winners = self.winners;
        for (lookup, one) in lookups.iter_mut().zip(uses) {
            let column = &batch.columns[one.slot];
            let (output, ids) = (views.buffers[one.output], set.lookup(one.slot, column));
            let unpooled = one.pooling == Pooling::None;
            let offsets = if ids.single || unpooled { None } else { column.offsets() };
            *lookup = Lookup {
                positions: positions + 4 * set.first_position(one.slot) as u64,
                offsets: offsets.map_or(0, |offsets| base + packer.push(offsets)),
                output: output.starting_at(one.column).address,
                gradient: one
                    .gradient
                    .map_or(0, |buffer| views.buffers[buffer].starting_at(one.column).address),
                winners,
                outputs: if unpooled { ids.positions.len() } else { batch.rows() } as u32,
                ids_per_output: if unpooled { 1 } else { column.width() as u32 },
                stride: if unpooled { dim } else { output.width } as u32,
                pooling: one.pooling as u32,
            };
            winners +=
                if one.pooling == Pooling::Max { (4 * batch.rows() * dim) as u64 } else { 0 };
        }
        self.lookups = uses.len();
        self.most_outputs = lookups.iter().map(|lookup| lookup.outputs as usize).max().unwrap_or(0);
        self.merge = Merge { lookups: base + lookups_at, ..Merge::default() };
        if uses.iter().any(|one| one.gradient.is_some()) {
            self.pack_occurrences(uses, set, batch, base, packer);
        }
    }

    /// A counting sort, which keeps each id's occurrences in the order of the batch.
    fn pack_occurrences(
        &mut self,
        uses: &[TableUse],
        set: &WorkingSet,
        batch: &Batch,
        base: u64,
        packer: &mut Packer<'_>,
    ) {
        let trained = || (0..).zip(uses).filter(|(_, one)| one.gradient.is_some());
        let positions = |one: &TableUse| set.lookup(one.slot, &batch.columns[one.slot]).positions;
        let (ends_at, ends) = packer.take::<u32>(set.ids().len());
        ends.fill(0);
        trained().for_each(|(_, one)| {
            positions(one).iter().for_each(|position| ends[*position as usize] += 1)
        });
        let (heavy_at, heavy) =
            packer.take::<u32>(ends.iter().filter(|count| **count > HEAVY).count());
        heavy
            .iter_mut()
            .zip((0..).zip(&*ends).filter(|(_, count)| **count > HEAVY))
            .for_each(|(to, (position, _))| *to = position);
        let total = ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let (occurrences_at, occurrences) = packer.take::<[u32; 2]>(total as usize);
        for (lookup, one) in trained() {
            for (item, position) in (0..).zip(positions(one)) {
                let next = &mut ends[*position as usize];
                occurrences[*next as usize] = [lookup, item];
                *next += 1;
            }
        }
        let heavy_count = heavy.len() as u64;
        self.merge = Merge {
            ends: base + ends_at,
            occurrences: base + occurrences_at,
            heavy: base + heavy_at,
            heavy_count,
            ..self.merge
        };
    }

    /// Queues the one launch that gathers and pools all of the table's slots.
    pub fn gather(&self, queue: &Queue) -> Result<()> {
        let blocks = (self.most_outputs * self.rows.dim as usize).div_ceil(BLOCK);
        // A grid is at most 65,535 high, and the kernel loops over any further lookups.
        queue.run_grid(
            "table_gather",
            [blocks, self.lookups.min(65_535)],
            BLOCK,
            &[&self.rows, &self.merge.lookups, &self.lookups],
        )
    }

    /// Queues the one launch that sums each id's gradients, and either applies `update` to the
    /// table or leaves the sums in `self.gradients`.
    pub fn merge(&self, queue: &Queue, update: Option<&GpuUpdate>) -> Result<()> {
        let light = View::new(0, self.rows.count as usize, self.rows.dim as usize)?
            .len
            .div_ceil(MERGE_BLOCK);
        let (rule, loss, out) = update
            .map_or((Zeroable::zeroed(), 0, self.gradients.address), |update| {
                (update.rule, update.loss, 0)
            });
        queue.run_grid(
            "table_merge",
            [self.merge.heavy_count as usize + light, 1],
            MERGE_BLOCK,
            &[&self.rows, &self.merge, &rule, &loss, &out],
        )
    }
}
