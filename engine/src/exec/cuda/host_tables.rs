//! A batch's look-ups in a table in host memory, packed for the two kernels that pool its rows and
//! sum their gradients.

use bytemuck::{Pod, Zeroable};
use oxteam_base::{Batch, Result};

use super::table_use::TableUse;
use crate::device::cuda::{Argument, BLOCK, Packer, Queue, View};
use crate::graph::{Pooling, Views};
use crate::params::WorkingSet;

/// `HEAVY` in host_tables.cu. An id with more occurrences gets a whole block to sum them, or the
/// commonest id of a batch would keep one thread busy for milliseconds.
const HEAVY: u32 = 64;

/// `HostLookup` in host_tables.cu: a `TableUse` in one batch.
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

/// `Merge` in host_tables.cu: for each distinct id, the list of its occurrences.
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
    /// The copy of the distinct rows, and room for their gradients.
    rows: u64,
    pub gradients: View,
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
            + 4 * (set.positions().len() + set.rows.floats().len())
            + 8 * (set.ids().len() + occurrences)
            + 6 * Packer::ALIGN
    }

    /// Packs the batch's lookups and, if any has a gradient, each id's occurrences. `base` is
    /// where the packed bytes will be.
    pub fn pack(
        &mut self,
        uses: &[TableUse],
        set: &WorkingSet,
        (batch, views): (&Batch, &Views),
        mut winners: u64,
        (base, packer): (u64, &mut Packer<'_>),
    ) {
        let dim = set.rows.width();
        self.rows = base + packer.push(set.rows.floats());
        let positions = base + packer.push(set.positions());
        let (lookups_at, lookups) = packer.take::<Lookup>(uses.len());
        for (lookup, one) in lookups.iter_mut().zip(uses) {
            let column = &batch.columns[one.slot];
            let ([output, gradient], ids) = (one.addresses(views), set.lookup(one.slot, column));
            let unpooled = one.pooling == Pooling::None;
            let offsets = if ids.single || unpooled { None } else { column.offsets() };
            *lookup = Lookup {
                positions: positions + 4 * set.first_position(one.slot) as u64,
                offsets: offsets.map_or(0, |offsets| base + packer.push(offsets)),
                output,
                gradient,
                winners,
                outputs: if unpooled { ids.positions.len() } else { batch.rows() } as u32,
                ids_per_output: if unpooled { 1 } else { column.width() as u32 },
                stride: one.stride(views, dim),
                pooling: one.pooling as u32,
            };
            winners += 4 * one.winner_words(batch.rows(), dim) as u64;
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
        let dim = self.gradients.width;
        // A grid is at most 65,535 high, and the kernel loops over any further lookups.
        let grid = [(self.most_outputs * dim).div_ceil(BLOCK), self.lookups.min(65_535)];
        let arguments: [&dyn Argument; _] = [&self.rows, &dim, &self.merge.lookups, &self.lookups];
        queue.run_grid("host_rows_gather", grid, BLOCK, &arguments)
    }

    /// Queues the one launch that sums each id's gradients into `self.gradients`.
    pub fn merge(&self, queue: &Queue) -> Result<()> {
        let (sums, heavy) = (self.gradients, self.merge.heavy_count as usize);
        let arguments: [&dyn Argument; _] = [&sums.items(), &sums.width, &self.merge, &sums];
        queue.run_grid("host_rows_merge", [heavy + sums.len.div_ceil(BLOCK), 1], BLOCK, &arguments)
    }
}
