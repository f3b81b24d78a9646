//! A table's rows in GPU memory.
//!
//! Rows lie in segments, so that a table grows without moving. A new segment is filled with a
//! marker, and a kernel that meets the marker computes the row's initial value from its id, so no
//! worker has to wait for another's new rows. The index stays in the stripes on the host, where the
//! workers' idle cores look ids up. Row `r` of stripe `s` is row `r * STRIPES + s` here.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};
use oxteam_base::Result;
use parking_lot::Mutex;

use super::locks::STRIPES;
use super::storage::RowLayout;
use super::stripe::Unseen;
use super::{ABSENT, BULK, Table, WorkingSet};
use crate::desc::TableDesc;
use crate::device::cuda::{Memory, Packer, ParamGpu, Queue, Utility, View, device_error};
use crate::params::{GpuRule, TableSpec, UpdateInfo};

const SEGMENT_BYTES: usize = 16 << 20;
const MAX_SEGMENTS: usize = 1 << 16;
/// `UNWRITTEN` in table.cu: a NaN that no arithmetic on a GPU produces.
const UNWRITTEN: u32 = u32::MAX;

/// `Rows` in table.cu: how a kernel reaches a batch's distinct rows.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuRows {
    segments: u64,
    /// The addresses of each distinct id's row number, and of the ids.
    rows: u64,
    ids: u64,
    /// If the table is not on this GPU, the address of copies of the rows. Otherwise 0.
    pulled: u64,
    key: u64,
    pub count: u32,
    pub dim: u32,
    stride: u32,
    segment_shift: u32,
    unit: f32,
    first_state: [f32; 2],
    growing: u32,
}

impl GpuRows {
    /// For a working set whose rows have been copied to `address`.
    pub fn copies(address: u64, set: &WorkingSet) -> Self {
        let (count, dim) = (set.ids().len() as u32, set.rows.width() as u32);
        Self { pulled: address, count, dim, ..Self::default() }
    }
}

/// Where `locate` has packed a batch's distinct ids and their rows, as offsets into its buffer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Located {
    pub count: usize,
    rows: u64,
    ids: u64,
    /// For an update of every row: `row << 32 | position`, ascending.
    by_row: u64,
}

/// The arguments of the kernels that update a table.
pub(crate) struct GpuUpdate {
    pub rule: GpuRule,
    /// The address of a double, or 0. If that double is not finite, the update is left out.
    pub loss: u64,
}

pub(super) struct GpuStorage {
    segments: Mutex<Vec<Memory>>,
    /// The rows that are known to have a segment.
    capacity: AtomicU64,
    /// The segments' addresses, for kernels.
    directory: Memory,
    param_gpu: Arc<ParamGpu>,
    template: GpuRows,
    desc: TableDesc,
}

impl GpuStorage {
    pub fn new(param_gpu: &Arc<ParamGpu>, spec: &TableSpec, layout: &RowLayout) -> Result<Self> {
        let directory = Memory::new(&param_gpu.gpu.context, 8 * MAX_SEGMENTS)?;
        let (key, unit) = layout.initializer.constants();
        let first_of = |array| layout.template.get(array * layout.dim).copied().unwrap_or(0.0);
        let template = GpuRows {
            segments: directory.address(),
            key,
            dim: layout.dim as u32,
            stride: layout.stride() as u32,
            segment_shift: (SEGMENT_BYTES / (4 * layout.stride())).ilog2(),
            unit,
            first_state: [1, 2].map(first_of),
            growing: spec.desc.rows.is_none().into(),
            ..GpuRows::default()
        };
        let storage = Self {
            segments: Mutex::default(),
            capacity: AtomicU64::new(0),
            directory,
            param_gpu: Arc::clone(param_gpu),
            template,
            desc: spec.desc.clone(),
        };
        storage.reserve(spec.desc.rows.unwrap_or(0))?;
        Ok(storage)
    }

    /// Returns once `rows` rows exist for any kernel that is queued later.
    fn reserve(&self, rows: u64) -> Result<()> {
        self.add_segments(rows).map_err(|error| {
            let gb = 4e-9 * rows as f64 * f64::from(self.template.stride);
            error.context(format!("table `{}`, of {gb:.2} GB", self.desc.name))
        })
    }

    fn add_segments(&self, rows: u64) -> Result<()> {
        let (each, mut segments) = (1u64 << self.template.segment_shift, self.segments.lock());
        if rows >= ABSENT.into() || rows.div_ceil(each) > MAX_SEGMENTS as u64 {
            return Err(device_error(format!(
                "{rows} rows are too many for a GPU; give the table device = \"cpu\""
            )));
        }
        while (segments.len() as u64) * each < rows {
            let left = self.desc.rows.map_or(each, |rows| rows - segments.len() as u64 * each);
            let floats = each.min(left) as usize * self.template.stride as usize;
            let segment = Memory::new(&self.param_gpu.gpu.context, 4 * floats)?;
            let stream = &self.param_gpu.utility().queue.stream;
            stream.fill(segment.address(), floats, UNWRITTEN)?;
            stream.write(
                self.directory.address() + 8 * segments.len() as u64,
                &[segment.address()],
            )?;
            segments.push(segment);
        }
        self.capacity.fetch_max(rows, Ordering::Release);
        Ok(())
    }
}

/// A table whose rows are on a GPU. `base` is always the address of the buffer that `locate` packed.
#[derive(Clone, Copy)]
pub(crate) struct GpuTable<'a> {
    pub table: &'a Table,
    pub(super) storage: &'a GpuStorage,
}

impl GpuTable<'_> {
    /// `None` for a frozen table.
    pub fn update(self, info: UpdateInfo, loss: u64) -> Option<GpuUpdate> {
        Some(GpuUpdate { rule: self.table.optimizer?.gpu_rule(info), loss })
    }

    fn dim(self) -> usize {
        self.table.layout.dim
    }

    /// The most that `locate` packs for `ids` ids.
    pub fn packed_bytes(ids: usize) -> usize {
        20 * ids + 3 * Packer::ALIGN
    }

    /// Finds the rows of the working set's ids, and packs what kernels need to reach them. If the
    /// rows will be `written`, unseen ids get new ones.
    pub fn locate(
        self,
        set: &mut WorkingSet,
        written: bool,
        packer: &mut Packer<'_>,
    ) -> Result<Located> {
        let count = set.ids().len();
        let ids = packer.push(set.ids());
        let (rows_at, rows) = packer.take::<u32>(count);
        let (by_row_at, by_row) =
            packer.take::<u64>(if written && !self.table.is_lazy() { count } else { 0 });

        self.table.sort_by_stripe(set);
        let WorkingSet { distinct, refs, stripe_ends, .. } = set;
        let (unseen, mut longest) = (if written { Unseen::Blank } else { Unseen::Absent }, 0);
        self.table.stripes.visit(stripe_ends, 0, false, |stripe, range| {
            let refs = &mut refs[range];
            stripe.find(distinct.ids(), refs, unseen)?;
            for at in refs {
                // `ABSENT` saturates to itself, and `reserve` refuses any other row that would.
                let row = at.row.saturating_mul(STRIPES as u32);
                rows[at.position as usize] = row.saturating_add(stripe.number as u32);
            }
            longest = longest.max(stripe.len);
            Ok(())
        })?;
        // Even a reader must: another worker may have added a row, and not yet its segment.
        self.storage.reserve((longest * STRIPES) as u64)?;

        for (entry, (row, position)) in by_row.iter_mut().zip(rows.iter().zip(0..)) {
            *entry = (u64::from(*row) << 32) | position;
        }
        by_row.sort_unstable();
        Ok(Located { count, rows: rows_at, ids, by_row: by_row_at })
    }

    /// For kernels on the table's own GPU.
    pub fn rows(self, located: &Located, base: u64) -> GpuRows {
        GpuRows {
            rows: base + located.rows,
            ids: base + located.ids,
            count: located.count as u32,
            ..self.storage.template
        }
    }

    /// Inside [`ParamGpu::read`], queues a copy of one array of the rows to `out`. Array 0 is the weights.
    pub fn queue_read(
        self,
        queue: &Queue,
        located: &Located,
        base: u64,
        array: usize,
        out: u64,
    ) -> Result<()> {
        let len = View::new(out, located.count, self.dim())?.len;
        queue.run("table_read", len, &[&len, &self.rows(located, base), &array, &out])
    }

    /// Inside [`ParamGpu::write`], queues an update from one gradient for each distinct id.
    pub fn queue_update(
        self,
        queue: &Queue,
        update: &GpuUpdate,
        located: &Located,
        base: u64,
        gradients: u64,
    ) -> Result<()> {
        let (rows, GpuUpdate { rule, loss }) = (self.rows(located, base), update);
        if self.table.is_lazy() {
            let len = located.count * self.dim();
            return queue.run("table_update", len, &[&len, &rows, rule, &gradients, loss]);
        }
        // Rows that have no segment yet have never been updated, and so would not change.
        let all = self.storage.capacity.load(Ordering::Acquire) as usize * self.dim();
        let by_row = base + located.by_row;
        queue.run("table_update_all", all, &[&all, &rows, rule, &by_row, &gradients, loss])
    }

    /// Uploads the working set's ids and `floats`, calls `work`, and waits for what that queues. It
    /// gets the base address, and the address of the floats, where there is room for a row of each id.
    fn with_uploaded(
        self,
        set: &mut WorkingSet,
        written: bool,
        floats: &[f32],
        work: impl FnOnce(&Queue, &Located, u64, u64) -> Result<()>,
    ) -> Result<()> {
        let count = set.ids().len();
        let bytes = Self::packed_bytes(count) + 4 * count * self.dim() + Packer::ALIGN;
        let mut words = vec![0u64; bytes.div_ceil(8)];
        let mut packer = Packer::new(bytemuck::cast_slice_mut(&mut words));
        let located = self.locate(set, written, &mut packer)?;
        let (floats, used) = (packer.push(floats), packer.used());
        let Utility { queue, buffer } = &mut *self.storage.param_gpu.utility();
        buffer.reserve(8 * words.len(), &queue.stream)?;
        queue.stream.write(buffer.address(), &words[..used.div_ceil(8)])?;
        work(queue, &located, buffer.address(), buffer.address() + floats)?;
        queue.stream.synchronize()
    }

    pub(super) fn read_rows(self, ids: &[u64], arrays: &mut [&mut [f32]]) -> Result<()> {
        let (mut set, dim) = (WorkingSet::new(self.dim(), 0), self.dim());
        for (ids, first) in ids.chunks(BULK).zip((0..).step_by(BULK * dim)) {
            set.assume_ids(ids);
            self.with_uploaded(&mut set, false, &[], |queue, located, base, out| {
                for (array, values) in arrays.iter_mut().enumerate() {
                    let copy = || self.queue_read(queue, located, base, array, out);
                    self.storage.param_gpu.read(queue, copy)?;
                    queue.read(&mut values[first..][..ids.len() * dim], out)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    pub(super) fn write_rows(self, ids: &[u64], arrays: &[&[f32]]) -> Result<()> {
        let mut set = WorkingSet::new(self.dim(), 0);
        for (array, values) in arrays.iter().enumerate() {
            for (ids, values) in ids.chunks(BULK).zip(values.chunks(BULK * self.dim())) {
                let floats = set.gather_rows(ids, values);
                self.with_uploaded(&mut set, true, &floats, |queue, located, base, from| {
                    let (len, rows) = (floats.len(), self.rows(located, base));
                    let write = || queue.run("table_write", len, &[&len, &rows, &array, &from]);
                    self.storage.param_gpu.write(queue, write)
                })?;
            }
        }
        Ok(())
    }

    /// Updates the rows of distinct ids from gradients on the host, and waits.
    pub(super) fn apply(self, info: UpdateInfo, ids: &[u64], gradients: &[f32]) -> Result<()> {
        let Some(update) = self.update(info, 0) else { return Ok(()) };
        let mut set = WorkingSet::new(self.dim(), 0);
        set.assume_ids(ids);
        self.with_uploaded(&mut set, true, gradients, |queue, located, base, gradients| {
            let write = || self.queue_update(queue, &update, located, base, gradients);
            self.storage.param_gpu.write(queue, write)
        })
    }
}
