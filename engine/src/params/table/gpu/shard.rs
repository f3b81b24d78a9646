//! The memory of a table's share on one GPU, and how it grows.
//!
//! Kernels add ids, so the host does not know how many there are. It keeps room for all that it has
//! offered since it last read the tally, and reads that again, without waiting, as room gets short.
//! Rows lie in segments, so that they never move.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use oxteam_base::Result;

use crate::device::cuda::{Context, Memory, Pinned, Queue, device_error};
use crate::params::table::locks::STRIPES;
use crate::params::table::policy::Retention;
use crate::params::table::storage::RowLayout;

const SEGMENT_BYTES: usize = 16 << 20;
const MOST_SEGMENTS: usize = 1 << 16;
/// The numbers above this mark entries that have no row.
const MOST_ROWS: usize = u32::MAX as usize - 2;
/// The size of an entry of the index, and of an id's counts.
const ENTRY_BYTES: usize = 16;
const FEWEST_SLOTS: usize = 1024;
/// The tally is read when there is no room for this many more writes like the last one.
const WRITES_AHEAD: usize = 4;

/// `Layout` in table.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Layout {
    /// A growing table's index, which is a hash table, and the counts of each of its slots.
    entries: u64,
    counts: u64,
    /// For each row of a fixed table, the number of the last write that changed it.
    stamps: u64,
    segments: u64,
    /// A stack of the rows below `high_water` that evicted ids have left.
    spare_rows: u64,
    key: u64,
    /// The size of the index, or the rows of a fixed table.
    slots: u32,
    dim: u32,
    stride: u32,
    segment_shift: u32,
    high_water: u32,
    shard: u32,
    shards: u32,
    /// The floats of the optimizer's first array of state.
    state_width: u32,
    unit: f32,
    first_states: [f32; 2],
    min_count: f32,
}

/// `Tally` in table.cu. Only a table with counts keeps those of each stripe.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tally {
    pub rows: u32,
    pub admitted: [u32; STRIPES],
    pub waiting: [u32; STRIPES],
}

impl Tally {
    pub fn all_waiting(&self) -> usize {
        self.waiting.iter().map(|count| *count as usize).sum()
    }

    pub fn ids(&self) -> usize {
        self.rows as usize + self.all_waiting()
    }
}

/// What a table has in common with all its shards.
#[derive(Clone, Copy)]
pub(super) struct Shape<'a> {
    pub layout: &'a RowLayout,
    pub fixed_rows: Option<u64>,
    /// `None` unless it keeps counts.
    pub min_count: Option<f32>,
    pub shards: usize,
}

/// Methods that take a queue must be called inside its GPU's `read`, or `write` if they change it.
pub(super) struct Shard {
    /// The `Layout` and then the `Tally`, for kernels.
    header: Memory,
    layout: Layout,
    is_counted: bool,
    /// The entries and then the counts, or a fixed table's stamps.
    index: Memory,
    segments: Vec<Memory>,
    directory: Memory,
    spare_rows: Memory,
    /// The last tally that was read, and the ids that writes have been given since it was taken.
    pub tally: Tally,
    pub offered: usize,
    /// A later tally on its way, and what `offered` was when that was taken.
    report: Pinned,
    reported: Option<usize>,
    /// The number of the last write, and of the last one before changes were forgotten.
    pub stamp: u32,
    pub unchanged_at: Option<u32>,
    pub has_shrunk: bool,
    pub evicted: u64,
    context: Arc<Context>,
}

impl Shard {
    /// Waits for the queue.
    pub fn new(queue: &Queue, shape: &Shape<'_>, number: usize) -> Result<Self> {
        let (Shape { layout: row, fixed_rows, shards, .. }, context) = (*shape, &queue.gpu.context);
        // Padding keeps every row aligned for loads of four floats.
        let vector = if row.dim.is_multiple_of(4) { 4 } else { 1 };
        let stride = row.widths.iter().sum::<usize>().next_multiple_of(vector);
        let (key, unit) = row.initializer.constants();
        let first_of = |array| row.template.get(array * row.dim).copied().unwrap_or(0.0);
        let directory =
            Memory::new(context, 8 * if fixed_rows.is_some() { 1 } else { MOST_SEGMENTS })?;
        let layout = Layout {
            segments: directory.address(),
            key,
            dim: row.dim as u32,
            stride: stride as u32,
            segment_shift: fixed_rows.map_or((SEGMENT_BYTES / (4 * stride)).ilog2(), |_| 32),
            shard: number as u32,
            shards: shards as u32,
            state_width: row.widths.get(1).map_or(0, |width| *width as u32),
            unit,
            first_states: [1, 2].map(first_of),
            min_count: shape.min_count.unwrap_or(0.0),
            ..Zeroable::zeroed()
        };
        let mut shard = Self {
            header: Memory::new(
                context,
                size_of::<Layout>() + size_of::<Tally>().next_multiple_of(8),
            )?,
            layout,
            is_counted: shape.min_count.is_some(),
            index: Memory::empty(context),
            segments: Vec::new(),
            directory,
            spare_rows: Memory::empty(context),
            tally: Tally::default(),
            offered: 0,
            report: Pinned::empty(context)?,
            reported: None,
            stamp: 0,
            unchanged_at: None,
            has_shrunk: false,
            evicted: 0,
            context: Arc::clone(context),
        };
        shard.report.reserve(size_of::<Tally>())?;
        queue.stream.write(shard.tally_address(), &[Tally::default()])?;
        let made = match fixed_rows {
            Some(rows) => {
                shard.make_fixed(queue, (rows as usize).saturating_sub(number).div_ceil(shards))
            }
            None => shard.rebuild(queue, FEWEST_SLOTS, &Retention::ALL),
        };
        made.and(queue.stream.synchronize()).map(|()| shard)
    }

    fn make_fixed(&mut self, queue: &Queue, rows: usize) -> Result<()> {
        check_size(rows)?;
        self.add_segment(queue, rows)?;
        self.index = Memory::new(&self.context, 4 * rows)?;
        (self.layout.stamps, self.layout.slots) = (self.index.address(), rows as u32);
        queue.stream.fill(self.index.address(), rows, 0)?;
        queue.stream.write(self.address(), &[self.layout])?;
        let floats = rows * self.layout.stride as usize;
        queue.run("table_initialize", floats, &[&floats, &self.address()])
    }

    /// What kernels take as the table.
    pub fn address(&self) -> u64 {
        self.header.address()
    }

    pub fn slots(&self) -> usize {
        self.layout.slots as usize
    }

    fn tally_address(&self) -> u64 {
        self.address() + size_of::<Layout>() as u64
    }

    /// Makes `tally` exact, which waits for the GPU unless it is so already.
    pub fn read_tally(&mut self, queue: &Queue) -> Result<Tally> {
        if self.offered > 0 {
            self.fetch_tally(queue)?;
        }
        Ok(self.tally)
    }

    fn fetch_tally(&mut self, queue: &Queue) -> Result<()> {
        let address = self.tally_address();
        queue.read(std::slice::from_mut(&mut self.tally), address)?;
        (self.offered, self.reported) = (0, None);
        Ok(())
    }

    /// Prepares for a write that may add this many ids.
    pub fn begin_write(&mut self, queue: &Queue, ids: usize) -> Result<()> {
        self.stamp = self.stamp.wrapping_add(1);
        if self.layout.entries == 0 {
            return Ok(());
        }
        if let (Some(offered), true) = (self.reported, self.report.is_ready()?) {
            self.tally = bytemuck::pod_read_unaligned(&self.report.bytes()?[..size_of::<Tally>()]);
            (self.offered, self.reported) = (self.offered - offered, None);
        }
        let ahead = WRITES_AHEAD * ids;
        if !self.has_slots(ids) {
            let wanted = 2 * (self.read_tally(queue)?.ids() + ahead);
            if wanted > self.slots() {
                self.rebuild(queue, wanted.max(self.slots() * 3 / 2), &Retention::ALL)?;
            }
        }
        let is_short = !(self.has_slots(ahead) && self.has_rows(ahead));
        if is_short && self.offered > 0 && self.reported.is_none() {
            let piece = (0, self.tally_address(), size_of::<Tally>());
            queue.stream.download(&mut self.report, [piece])?;
            self.reported = Some(self.offered);
        }
        while !self.has_rows(ids) {
            check_size((self.segments.len() + 1) << self.layout.segment_shift)?;
            self.add_segment(queue, 1 << self.layout.segment_shift)?;
        }
        self.offered += ids;
        Ok(())
    }

    /// Spares an empty index its growth towards about this many ids.
    pub fn expect(&mut self, queue: &Queue, ids: usize) -> Result<()> {
        if self.layout.entries == 0 || self.has_slots(ids) || self.read_tally(queue)?.ids() > 0 {
            return Ok(());
        }
        self.rebuild(queue, 2 * ids, &Retention::ALL)
    }

    /// Searches get slow in an index that is more than two thirds full.
    fn has_slots(&self, more: usize) -> bool {
        3 * (self.tally.ids() + self.offered + more) <= 2 * self.slots()
    }

    fn has_rows(&self, more: usize) -> bool {
        self.tally.rows as usize + self.offered + more
            <= self.segments.len() << self.layout.segment_shift
    }

    fn add_segment(&mut self, queue: &Queue, rows: usize) -> Result<()> {
        if self.segments.len() == MOST_SEGMENTS {
            return check_size(usize::MAX);
        }
        let segment = Memory::new(&self.context, 4 * rows * self.layout.stride as usize)?;
        let (address, place) = (segment.address(), 8 * self.segments.len() as u64);
        self.segments.push(segment);
        // Unlike a copy from the host, these need no wait.
        queue.stream.fill(self.directory.address() + place, 1, address as u32)?;
        queue.stream.fill(self.directory.address() + place + 4, 1, (address >> 32) as u32)
    }

    /// Drops the ids that `rule` does not keep, and waits.
    pub fn retain(&mut self, queue: &Queue, rule: &Retention) -> Result<()> {
        let before = self.read_tally(queue)?;
        if before.rows > self.layout.high_water {
            // No row is spare now, so the stack has no content to lose.
            self.spare_rows.reserve(4 * before.rows as usize, &queue.stream)?;
            (self.layout.spare_rows, self.layout.high_water) =
                (self.spare_rows.address(), before.rows);
        }
        self.rebuild(queue, self.slots(), rule)?;
        self.fetch_tally(queue)?;
        self.evicted += (before.ids() - self.tally.ids()) as u64;
        self.has_shrunk = true;
        Ok(())
    }

    /// Moves the ids that `rule` keeps into a new index, and waits.
    fn rebuild(&mut self, queue: &Queue, slots: usize, rule: &Retention) -> Result<()> {
        check_size(slots)?;
        let (old, bytes) = (self.layout, ENTRY_BYTES * slots);
        let index = Memory::new(&self.context, if self.is_counted { 2 * bytes } else { bytes })?;
        let counts = if self.is_counted { index.address() + bytes as u64 } else { 0 };
        self.layout = Layout { entries: index.address(), counts, slots: slots as u32, ..old };
        let _old_index = std::mem::replace(&mut self.index, index);
        let queued = queue.stream.fill(self.layout.entries, bytes / 4, u32::MAX).and_then(|()| {
            queue.stream.write(self.address(), &[self.layout])?;
            let arguments: [&dyn crate::device::cuda::Argument; _] =
                [&old.slots, &old.entries, &old.counts, rule, &self.address()];
            queue.run("table_retain", old.slots as usize, &arguments)
        });
        queued.and(queue.stream.synchronize())
    }
}

fn check_size(rows: usize) -> Result<()> {
    if rows > MOST_ROWS {
        let advice = "use more GPUs, or give the table device = \"cpu\"";
        return Err(device_error(format!("it has too many rows for one GPU; {advice}")));
    }
    Ok(())
}
