//! A batch's look-ups in the tables on GPUs. The host only copies their ids, and the kernels of
//! lookups.cu find the distinct ones and group their occurrences, for all tables at once.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use oxteam_base::{Batch, Result};

use super::frame::FrameContext;
use crate::device::cuda::{Arena, BLOCK, Context, Memory, Packer, Pinned, Queue, Sort, View, WARP};
use crate::graph::{Pooling, Views};
use crate::params::{GpuIds, lane_shift};

/// `Lookup` in update.cu: a `TableUse` in one batch.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Lookup {
    /// 0 if every row has `ids_per_row` ids.
    offsets: u64,
    output: u64,
    gradient: u64,
    winners: u64,
    /// A float for each row, or 0.
    clicks: u64,
    /// What its ids are taken modulo, or 0.
    modulus: u64,
    /// The number of its first occurrence.
    first: u32,
    rows: u32,
    ids_per_row: u32,
    outputs: u32,
    stride: u32,
    dim: u32,
    pooling: u32,
    lane_shift: u32,
    /// Its table's place among those on GPUs, and that table's occurrences.
    table: u32,
    table_first: u32,
    table_end: u32,
    /// Its ids count as shown. A slot that several layers look up counts once.
    is_counted: u16,
    is_fixed: u16,
}

const _: () = assert!(size_of::<Lookup>() == 96, "the size in update.cu");

/// `Grouping` in lookups.cu.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Grouping {
    lookups: u64,
    ids: u64,
    buckets: u64,
    keys: u64,
    sorted: u64,
    positions: u64,
    distinct: u64,
    starts: u64,
    shares: u64,
    bounds: u64,
    count: u32,
    lookup_count: u32,
    tables: u32,
    shards: u32,
}

/// Where the ids of one table's shard begin: at which distinct id, and at which share.
pub(super) type Bound = [u32; 2];

/// One frame's look-ups.
pub(super) struct Lookups {
    batch: Grouping,
    /// The threads of the lookup that needs the most.
    most_threads: usize,
    memory: Memory,
    bounds: Pinned,
}

impl Lookups {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (memory, bounds) = (Memory::empty(context), Pinned::empty(context)?);
        Ok(Self { batch: Grouping::default(), most_threads: 0, memory, bounds })
    }

    /// The most that `pack` packs.
    pub fn packed_bytes(context: &FrameContext<'_>, batch: &Batch) -> usize {
        // A lookup may have offsets, and its table clicks.
        let per_lookup = size_of::<Lookup>() + 2 * (4 * batch.rows() + 4 + Packer::ALIGN);
        let uses = context.inputs.gpu_uses();
        let bytes = uses.map(|one| 8 * batch.columns[one.slot].ids().len() + per_lookup);
        bytes.sum::<usize>() + 2 * Packer::ALIGN
    }

    /// `winners` gives each table's room for those, and `base` is where the packed bytes will be.
    pub fn pack(
        &mut self,
        context: &FrameContext<'_>,
        (batch, views): (&Batch, &Views),
        winners: &[u64],
        (base, packer): (u64, &mut Packer<'_>),
    ) -> Result<()> {
        let FrameContext { plan, inputs, dense, .. } = context;
        let ids_of = |slot: usize| batch.columns[slot].ids();
        let (count, shards) =
            (inputs.gpu_uses().map(|one| ids_of(one.slot).len()).sum(), dense.gpus.all.len());
        // Each occurrence's key must fit in 32 bits.
        View::new(0, count, shards)?;
        let (ids_at, ids) = packer.take::<u64>(count);
        let (lookups_at, lookups) = packer.take::<Lookup>(inputs.gpu_uses().count());
        let (mut places, mut first, rows) = (lookups.iter_mut(), 0, batch.rows());
        for (number, &table) in inputs.gpu_tables.iter().enumerate() {
            let (spec, uses) = (&plan.program.tables[table].1, &inputs.uses[table]);
            let (dim, is_counted) = (spec.desc.dim, spec.desc.is_counted() && plan.trains(table));
            let clicks = spec.clicks.filter(|_| is_counted).map_or(0, |slot| {
                let (at, clicks) = packer.take::<f32>(rows);
                (0..rows).zip(clicks).for_each(|(row, to)| *to = batch.columns[slot].number(row));
                base + at
            });
            let (table_first, mut winners) = (first, winners[table]);
            let table_end = first + uses.iter().map(|one| ids_of(one.slot).len()).sum::<usize>();
            for ((index, one), place) in uses.iter().enumerate().zip(&mut places) {
                let (column, [output, gradient]) = (&batch.columns[one.slot], one.addresses(views));
                let offsets = column.offsets().filter(|_| !column.has_one_value_per_row());
                let is_repeat = || uses[..index].iter().any(|other| other.slot == one.slot);
                let len = column.ids().len();
                *place = Lookup {
                    offsets: offsets.map_or(0, |offsets| base + packer.push(offsets)),
                    output,
                    gradient,
                    winners,
                    clicks,
                    modulus: spec.desc.rows.unwrap_or(0)
                        * u64::from(plan.program.slots[one.slot].hashed),
                    first: first as u32,
                    rows: rows as u32,
                    ids_per_row: column.width() as u32,
                    outputs: if one.pooling == Pooling::None { len } else { rows } as u32,
                    stride: one.stride(views, dim),
                    dim: dim as u32,
                    pooling: one.pooling as u32,
                    lane_shift: lane_shift(dim),
                    table: number as u32,
                    table_first: table_first as u32,
                    table_end: table_end as u32,
                    is_counted: (is_counted && !is_repeat()).into(),
                    is_fixed: spec.desc.rows.is_some().into(),
                };
                ids[first..first + len].copy_from_slice(column.ids());
                (first, winners) = (first + len, winners + 4 * one.winner_words(rows, dim) as u64);
            }
        }
        let threads = lookups.iter().map(|lookup| (lookup.outputs as usize) << lookup.lane_shift);
        self.most_threads = threads.max().unwrap_or(0);
        self.batch = Grouping {
            lookups: base + lookups_at,
            ids: base + ids_at,
            count: count as u32,
            lookup_count: lookups.len() as u32,
            tables: inputs.gpu_tables.len() as u32,
            shards: shards as u32,
            ..Grouping::default()
        };
        Ok(())
    }

    fn bounds_bytes(&self) -> usize {
        size_of::<Bound>() * (self.batch.shards * self.batch.tables + 1) as usize
    }

    /// Queues the grouping of the uploaded ids, and the copy of its bounds to the host.
    pub fn queue_grouping(&mut self, queue: &Queue) -> Result<()> {
        let (count, bytes) = (self.batch.count as usize, self.bounds_bytes());
        self.bounds.reserve(bytes)?;
        if count == 0 {
            return self.bounds.bytes().map(|bounds| bounds.fill(0));
        }
        let (mut sort, [buckets, positions, distinct, starts, shares, bounds]) =
            Arena::lay_out(&mut self.memory, &queue.stream, |arena| {
                let sizes = [8 * count, 4 * count, 8 * count, 4 * count + 4, 16 * count, bytes];
                (Sort::new(count, arena), sizes.map(|size| arena.take(size)))
            })?;
        let (batch, keys) = (&mut self.batch, sort.items[0]);
        *batch = Grouping { buckets, keys, positions, distinct, starts, shares, bounds, ..*batch };
        queue.run("ids_prepare", count, &[batch])?;
        queue.run("ids_key", count, &[batch])?;
        sort.queue(queue, count * batch.shards as usize)?;
        [batch.keys, batch.sorted] = sort.items;
        queue.run_grid(
            "ids_count",
            [sort.tiles, 1],
            WARP,
            &[batch, &sort.tile_size, &sort.counts],
        )?;
        sort.sum_counts(queue, 1)?;
        queue.run_grid(
            "ids_number",
            [sort.tiles, 1],
            WARP,
            &[batch, &sort.tile_size, &sort.before],
        )?;
        queue.run("ids_describe", count, &[batch])?;
        queue.stream.download(&mut self.bounds, [(0, bounds, bytes)])
    }

    /// Waits for the grouping. Returns the bound of each shard's each table, and then the end.
    pub fn bounds(&mut self) -> Result<&[Bound]> {
        let bytes = self.bounds_bytes();
        Ok(bytemuck::cast_slice(&self.bounds.bytes()?[..bytes]))
    }

    /// What the grouping has made, for the tables' kernels.
    pub fn ids(&self) -> GpuIds {
        let Grouping { distinct, starts, shares, sorted, positions, lookups, .. } = self.batch;
        let lookup_count = self.batch.lookup_count.into();
        GpuIds {
            ids: distinct,
            starts,
            shares,
            sorted,
            positions,
            lookups,
            lookup_count,
            ..GpuIds::default()
        }
    }

    /// Queues the one launch that pools every slot, given the address of each distinct id's floats.
    pub fn queue_pooling(&self, queue: &Queue, sources: u64) -> Result<()> {
        let Grouping { lookups, lookup_count, positions, .. } = self.batch;
        // A grid is at most 65,535 high, and the kernel loops over any further lookups.
        let grid = [self.most_threads.div_ceil(BLOCK), (lookup_count as usize).min(65_535)];
        queue.run_grid(
            "pool_lookups",
            grid,
            BLOCK,
            &[&lookups, &lookup_count, &positions, &sources],
        )
    }
}
