//! A table in device memory.
//!
//! Rows lie in segments, so that a table grows without moving. A new segment is filled with a
//! mark, and a kernel that meets the mark computes the row's first value from its id: so a row
//! needs no initialising, and no worker has to wait for another's new rows. The map from a growing
//! table's ids to its rows stays on the host, where the workers' idle cores look ids up.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};
use oxteam_base::Result;
use parking_lot::Mutex;

use super::driver::Memory;
use super::home::{Errands, Home};
use super::staging::Packer;
use super::{Lane, View, device_error};
use crate::optimizer::{DeviceRule, Tick};
use crate::program::TableSpec;
use crate::root::Initializer;
use crate::table::{ABSENT, BULK, Changes, RowMap, WorkingSet};
use crate::{INDEX_BYTES, Optimizer, TableSize};

const SEGMENT_BYTES: usize = 16 << 20;
const MAX_SEGMENTS: usize = 1 << 16;
/// `UNWRITTEN` in table.cu: a NaN that no arithmetic on a GPU produces.
const UNWRITTEN: u32 = u32::MAX;

/// `Rows` in table.cu: a batch's distinct rows, wherever they are.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rows {
    segments: u64,
    /// For each distinct id: its row in the table, and the id.
    pub rows: u64,
    pub ids: u64,
    /// If not 0, copies of the rows, and the table itself is elsewhere.
    pub pulled: u64,
    key: u64,
    pub count: u32,
    pub dim: u32,
    stride: u32,
    segment_shift: u32,
    unit: f32,
    first_state: [f32; 2],
    growing: u32,
}

/// Where a batch's distinct ids were packed, as offsets.
#[derive(Clone, Copy, Default)]
pub(super) struct Located {
    pub count: usize,
    rows: u64,
    ids: u64,
    /// For an update of every row: `row << 32 | position`, ascending.
    by_row: u64,
}

pub(crate) struct DeviceTable {
    segments: Mutex<Vec<Memory>>,
    /// The rows that are known to have a segment.
    room: AtomicU64,
    /// The segments' addresses, for kernels.
    directory: Memory,
    home: Arc<Home>,
    name: String,
    fixed_rows: Option<u64>,
    optimizer: Option<Optimizer>,
    map: RowMap,
    changes: Mutex<Changes>,
    template: Rows,
}

impl DeviceTable {
    pub fn new(home: &Arc<Home>, spec: &TableSpec, seed: u64) -> Result<Self> {
        let (dim, fixed_rows, state) = (spec.desc.dim, spec.desc.rows, spec.state());
        let stride = dim * (1 + state.len());
        let directory = Memory::new(&home.gpu.context, 8 * MAX_SEGMENTS)?;
        let (key, unit) = Initializer::new(seed, &spec.desc.name, spec.init_range).constants();
        let template = Rows {
            segments: directory.address(),
            key,
            dim: dim as u32,
            stride: stride as u32,
            segment_shift: (SEGMENT_BYTES / (4 * stride)).ilog2(),
            unit,
            first_state: [0, 1].map(|array| state.get(array).map_or(0.0, |array| array.first)),
            growing: fixed_rows.is_none().into(),
            ..Rows::default()
        };
        let (segments, name) = (Mutex::default(), spec.desc.name.clone());
        let table = Self {
            segments,
            room: AtomicU64::new(0),
            directory,
            home: Arc::clone(home),
            name,
            fixed_rows,
            optimizer: spec.optimizer,
            map: RowMap::default(),
            changes: Mutex::default(),
            template,
        };
        table.make_room(fixed_rows.unwrap_or(0))?;
        Ok(table)
    }

    pub(super) fn is_lazy(&self) -> bool {
        self.optimizer.is_none_or(|optimizer| optimizer.lazy)
    }

    /// `loss` is the address of a double, or 0. If that is not finite, the update is left out.
    pub(super) fn update_at(&self, tick: Tick, loss: u64) -> Option<Update> {
        Some(Update { rule: self.optimizer?.device_rule(tick), lazy: self.is_lazy(), loss })
    }

    pub fn size(&self) -> Option<TableSize> {
        let (ids, each) =
            (self.map.len(), INDEX_BYTES as u64 + 4 * u64::from(self.template.stride));
        self.fixed_rows.is_none().then(|| TableSize {
            ids,
            bytes: ids * each,
            ..TableSize::default()
        })
    }

    fn dim(&self) -> usize {
        self.template.dim as usize
    }

    /// Returns once so many rows exist for any kernel that is queued later.
    fn make_room(&self, rows: u64) -> Result<()> {
        let (each, mut segments) = (1u64 << self.template.segment_shift, self.segments.lock());
        let mut grow = || {
            if rows >= ABSENT.into() || rows.div_ceil(each) > MAX_SEGMENTS as u64 {
                return Err(device_error(format!(
                    "{rows} rows are too many for a GPU; give the table device = \"cpu\""
                )));
            }
            while (segments.len() as u64) * each < rows {
                let left = self.fixed_rows.map_or(each, |rows| rows - segments.len() as u64 * each);
                let floats = each.min(left) as usize * self.template.stride as usize;
                let (segment, errands) =
                    (Memory::new(&self.home.gpu.context, 4 * floats)?, self.home.errands());
                let stream = &errands.visitor.lane.stream;
                stream.fill(segment.address(), floats, UNWRITTEN)?;
                stream.write(
                    self.directory.address() + 8 * segments.len() as u64,
                    &[segment.address()],
                )?;
                segments.push(segment);
            }
            self.room.fetch_max(rows, Ordering::Release);
            Ok(())
        };
        grow().map_err(|error| {
            error.context(format!(
                "table `{}`, of {:.2} GB",
                self.name,
                4e-9 * rows as f64 * f64::from(self.template.stride)
            ))
        })
    }

    /// A bound on what `locate` packs.
    pub(super) fn packed_bytes(ids: usize) -> usize {
        20 * ids + 3 * Packer::ALIGN
    }

    /// Finds the rows of the working set's ids, and packs what kernels need to reach them.
    pub(super) fn locate(
        &self,
        set: &mut WorkingSet,
        grow: bool,
        lazy: bool,
        packer: &mut Packer<'_>,
    ) -> Result<Located> {
        let count = set.distinct.ids().len();
        let ids = packer.push(set.distinct.ids());
        let ((rows_at, rows), (by_row_at, by_row)) =
            (packer.take::<u32>(count), packer.take::<u64>(if lazy { 0 } else { count }));
        match self.fixed_rows {
            Some(limit) => rows
                .iter_mut()
                .zip(set.distinct.ids())
                .for_each(|(row, id)| *row = if *id < limit { *id as u32 } else { ABSENT }),
            None => {
                self.map
                    .locate(set, grow, rows)
                    .map_err(|error| error.context(format!("table `{}`", self.name)))?;
                // Even without growing: another worker may have added a row and not yet its segment.
                self.make_room(self.map.len())?;
            }
        }
        if grow {
            self.changes.lock().mark(rows.iter().copied());
        }
        by_row
            .iter_mut()
            .zip(rows.iter().zip(0..))
            .for_each(|(entry, (row, position))| *entry = (u64::from(*row) << 32) | position);
        by_row.sort_unstable();
        Ok(Located { count, rows: rows_at, ids, by_row: by_row_at })
    }

    /// For kernels on the home GPU, where the packed bytes are at `base`.
    pub(super) fn rows(&self, located: &Located, base: u64) -> Rows {
        Rows {
            rows: base + located.rows,
            ids: base + located.ids,
            count: located.count as u32,
            ..self.template
        }
    }

    /// Queues a copy of one array of the rows to `out`, during a turn. The first is the weights.
    pub(super) fn queue_read(
        &self,
        lane: &Lane,
        located: &Located,
        base: u64,
        array: usize,
        out: u64,
    ) -> Result<()> {
        let len = View::new(out, located.count, self.dim())?.len;
        lane.run("table_read", len, &[&len, &self.rows(located, base), &array, &out])
    }

    /// Queues an update from one gradient per distinct id, during a writing turn.
    pub(super) fn queue_update(
        &self,
        lane: &Lane,
        update: &Update,
        located: &Located,
        base: u64,
        gradients: u64,
    ) -> Result<()> {
        let (rows, Update { rule, lazy, loss }) = (self.rows(located, base), update);
        if *lazy {
            let len = located.count * self.dim();
            return lane.run("table_update", len, &[&len, &rows, rule, &gradients, loss]);
        }
        // Rows that have no segment yet have never been updated, and so would not change.
        let all = self.room.load(Ordering::Acquire) as usize * self.dim();
        lane.run(
            "table_update_all",
            all,
            &[&all, &rows, rule, &(base + located.by_row), &gradients, loss],
        )
    }

    /// Ascending. With `changed`, only those that may have since [`forget_changes`](Self::forget_changes).
    pub fn ids(&self, changed: bool) -> Vec<u64> {
        let changes = self.changes.lock();
        let wanted = |row: u32| !changed || !self.is_lazy() || changes.has(row);
        let fixed = |rows: u64| (0..rows).filter(|id| wanted(*id as u32)).collect();
        self.fixed_rows.map_or_else(|| self.map.ids(wanted), fixed)
    }

    pub fn forget_changes(&self) {
        self.changes.lock().clear();
    }

    /// Uploads some ids and a list of floats for each, and runs `work` on the located ids, their
    /// base address and the floats' address.
    fn errand(
        &self,
        set: &mut WorkingSet,
        grow: bool,
        lazy: bool,
        floats: &[f32],
        work: impl FnOnce(&Errands, &Located, u64, u64) -> Result<()>,
    ) -> Result<()> {
        let count = set.distinct.ids().len();
        let mut words = vec![
            0u64;
            (Self::packed_bytes(count) + 4 * count * self.dim() + Packer::ALIGN)
                .div_ceil(8)
        ];
        let mut packer = Packer::new(bytemuck::cast_slice_mut(&mut words));
        let located = self.locate(set, grow, lazy, &mut packer)?;
        let floats = packer.push(floats);
        let (used, errands) = (packer.used(), &mut *self.home.errands());
        errands.buffer.reserve(8 * words.len(), &errands.visitor.lane.stream)?;
        let base = errands.buffer.address();
        errands.visitor.lane.stream.write(base, &words[..used.div_ceil(8)])?;
        work(errands, &located, base, base + floats)?;
        errands.visitor.lane.stream.synchronize()
    }

    /// As a table on the host does.
    pub fn read_rows(&self, ids: &[u64], arrays: &mut [&mut [f32]]) -> Result<()> {
        let (mut set, dim) = (WorkingSet::new(self.dim(), 0), self.dim());
        for (ids, first) in ids.chunks(BULK).zip((0..).step_by(BULK * dim)) {
            set.assume_ids(ids);
            self.errand(
                &mut set,
                false,
                true,
                &[],
                |Errands { visitor, .. }, located, base, out| {
                    arrays.iter_mut().enumerate().try_for_each(|(array, values)| {
                        self.home.turn(visitor, false, || {
                            self.queue_read(&visitor.lane, located, base, array, out)
                        })?;
                        visitor.lane.read(&mut values[first..][..ids.len() * dim], out)
                    })
                },
            )?;
        }
        Ok(())
    }

    pub fn write_rows(&self, ids: &[u64], arrays: &[&[f32]]) -> Result<()> {
        let mut set = WorkingSet::new(self.dim(), 0);
        for (array, values) in arrays.iter().enumerate() {
            for (ids, values) in ids.chunks(BULK).zip(values.chunks(BULK * self.dim())) {
                set.gather_ids(ids);
                set.replace_rows(values);
                let rows = std::mem::take(set.rows.floats_mut());
                self.errand(
                    &mut set,
                    true,
                    true,
                    &rows,
                    |Errands { visitor, .. }, located, base, from| {
                        let (len, table) = (rows.len(), self.rows(located, base));
                        self.home.turn(visitor, true, || {
                            visitor.lane.run("table_write", len, &[&len, &table, &array, &from])
                        })
                    },
                )?;
            }
        }
        Ok(())
    }

    /// Updates the working set's rows from gradients on the host, and waits.
    pub fn apply(&self, tick: Tick, set: &mut WorkingSet, gradients: &[f32]) -> Result<()> {
        let Some(update) = self.update_at(tick, 0) else { return Ok(()) };
        self.errand(
            set,
            true,
            update.lazy,
            gradients,
            |Errands { visitor, .. }, located, base, gradients| {
                self.home.turn(visitor, true, || {
                    self.queue_update(&visitor.lane, &update, located, base, gradients)
                })
            },
        )
    }
}

/// One update's settings.
pub(super) struct Update {
    pub rule: DeviceRule,
    pub lazy: bool,
    pub loss: u64,
}

impl Rows {
    /// The working set's rows have been copied to this address.
    pub fn use_copies(&mut self, address: u64, set: &WorkingSet) {
        *self = Self {
            pulled: address,
            count: set.distinct.ids().len() as u32,
            dim: set.rows.width() as u32,
            ..Self::default()
        };
    }
}
