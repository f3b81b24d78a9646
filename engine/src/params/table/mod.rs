//! Embedding tables.
//!
//! A table is divided into stripes, which a worker locks one at a time. Each stripe has an index
//! from ids to rows, unless the table is fixed, and storage for those rows. A table on GPUs
//! leaves its stripes empty.
//! A table may also have a [`Policy`] that admits and evicts ids by how often they are shown,
//! and files for the rows that its memory has no room for.

mod bulk;
mod changes;
mod disk;
mod distinct;
mod gpu;
mod half;
mod index;
mod locks;
mod memory_limit;
mod merge;
mod policy;
mod size;
mod storage;
mod stripe;
mod working_set;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use oxteam_base::{Pool, Result};

pub(crate) use self::bulk::{BULK, Which};
pub use self::disk::SortedIds;
use self::disk::{CALM_BATCHES, Disk, TableFile, Wait};
pub(crate) use self::distinct::Distinct;
pub(crate) use self::gpu::{GpuIds, GpuTable, Part, TABLE_KERNELS, lane_shift};
use self::half::Rounding;
pub use self::index::INDEX_BYTES;
use self::locks::{STRIPES, Stripes, Sweep};
pub(crate) use self::merge::{Merger, TableGradient, WeightedGradient};
use self::policy::Policy;
pub use self::size::TableSize;
use self::storage::{RowLayout, Storage, copy_rows};
use self::stripe::{Stripe, Unseen};
pub(crate) use self::working_set::{Lookup, WorkingSet};
use crate::device::cuda::Gpus;
use crate::device::simd::{prefetch, prefetch_row};
use crate::device::{Devices, Shard};
use crate::params::{
    Clock, Decay, Optimizer, PREFETCH_DISTANCE, RowRef, Rows, TableSpec, UpdateInfo,
};

/// The row of an id that a table does not hold.
const ABSENT: u32 = u32::MAX;

pub(crate) struct Table {
    layout: Arc<RowLayout>,
    /// `None` for a growing table.
    fixed_rows: Option<u64>,
    shard: Shard,
    optimizer: Option<Optimizer>,
    clock: Arc<Clock>,
    stripes: Stripes<Stripe>,
    policy: Option<Policy>,
    /// Where the rows are, if the stripes do not hold them.
    gpu: Option<GpuTable>,
    /// Where the stripes keep their cold rows.
    files: Vec<Arc<TableFile>>,
    batches_to_fetch_ahead: AtomicU32,
    pool: Pool,
}

/// One stripe's part of an update. The positions in `refs` index the other three.
struct StripeUpdate<'a> {
    refs: &'a mut [RowRef],
    /// The stripe's generation when a pull found those rows, if one did.
    found_in: Option<u64>,
    ids: &'a [u64],
    counts: &'a [[f32; 2]],
    gradients: &'a [f32],
}

impl Table {
    /// The rows go on `gpus` if those are given.
    pub fn new(
        spec: &TableSpec,
        seed: u64,
        devices: &Devices,
        gpus: Option<&Gpus>,
    ) -> Result<Self> {
        let (layout, fixed_rows) = (Arc::new(RowLayout::new(spec, seed)), spec.desc.rows);
        let gpu = gpus.map(|gpus| GpuTable::new(spec, &layout, gpus)).transpose()?;
        let storages = match (fixed_rows, &gpu) {
            (Some(rows), None) => Storage::fixed(rows, &layout, devices)?,
            _ => (0..STRIPES).map(|_| Storage::growing(&layout)).collect(),
        };
        let policy = Policy::of(spec);
        let files = match (&spec.desc.disk, spec.desc.memory_gb) {
            (Some(folder), Some(gb)) => TableFile::create_all(&layout.table, folder, gb)?,
            _ => Vec::new(),
        };
        let stripes = storages.into_iter().enumerate().map(|(number, storage)| {
            let disk =
                files.iter().cycle().nth(number).zip(policy.as_ref()).map(|(file, policy)| {
                    Disk::new(file, layout.stride(), policy.limit_of(number) as usize)
                });
            Stripe::new(number, &layout, storage, fixed_rows.is_none(), devices.memory_limit, disk)
        });
        Ok(Self {
            stripes: Stripes::new(stripes),
            layout,
            fixed_rows,
            shard: devices.shard,
            optimizer: spec.optimizer,
            clock: Arc::default(),
            policy,
            gpu,
            batches_to_fetch_ahead: AtomicU32::new(if files.is_empty() { 0 } else { CALM_BATCHES }),
            files,
            pool: devices.pool.clone(),
        })
    }

    /// Rows that catch up need to know how far training has come.
    #[must_use]
    pub fn with_clock(self, clock: &Arc<Clock>) -> Self {
        Self { clock: Arc::clone(clock), ..self }
    }

    /// If rows catch up, their decay up to this update, or else up to now.
    fn decay(&self, update: Option<UpdateInfo>) -> Option<Decay> {
        let optimizer = self.optimizer.as_ref().filter(|it| it.catches_up)?;
        optimizer.decay(
            update.unwrap_or_else(|| self.clock.latest()),
            self.layout.dim,
            self.fixed_rows.is_some(),
        )
    }

    pub fn on_gpu(&self) -> Option<&GpuTable> {
        self.gpu.as_ref()
    }

    /// Whether an update changes only the rows that have a gradient.
    fn is_lazy(&self) -> bool {
        self.policy.is_some() || self.optimizer.is_none_or(|optimizer| optimizer.lazy)
    }

    /// Copies the weights of the working set's ids into it, from a table on the host. An unseen id
    /// gives zeros, unless it is about to be `trained` and needs no admission.
    pub fn pull(&self, set: &mut WorkingSet, trained: bool, first_lock: usize) -> Result<()> {
        let dim = self.layout.dim;
        // Under a policy it is the update that adds ids, once it has counted them.
        let (unseen, admits_all) = match &self.policy {
            None if trained => (Unseen::Initialized, false),
            policy => (Unseen::Absent, trained && policy.as_ref().is_some_and(Policy::admits_all)),
        };
        let decay = self.decay(None);
        self.pull_with(set, unseen, first_lock, |stripe, refs, ids, weights| {
            stripe.with_rows(refs, None, |store, stride, refs| {
                copy_rows(store, stride, refs, weights, dim)
            });
            if let Some(decay) = decay {
                stripe.catch_up_copies(decay, refs, weights);
            }
            if admits_all {
                for at in refs.iter().filter(|at| at.row == ABSENT) {
                    let position = at.position as usize;
                    self.layout
                        .initial_weights(ids[position], &mut weights[position * dim..][..dim]);
                }
            }
        })
    }

    /// Copies the shows and clicks of the working set's ids into it, in place of weights.
    pub fn pull_counts(&self, set: &mut WorkingSet, first_lock: usize) -> Result<()> {
        self.pull_with(set, Unseen::Absent, first_lock, |stripe, refs, _, counts| {
            stripe.copy_counts(refs, counts)
        })
    }

    /// Calls `copy` with each stripe, the rows of its ids, all the ids, and the floats to fill.
    fn pull_with(
        &self,
        set: &mut WorkingSet,
        unseen: Unseen,
        first_lock: usize,
        copy: impl Fn(&mut Stripe, &[RowRef], &[u64], &mut [f32]),
    ) -> Result<()> {
        self.sort_by_stripe(set);
        let WorkingSet { distinct, refs, stripe_ends, generations, rows, .. } = set;
        let (ids, width, floats) = (distinct.ids(), rows.width(), rows.floats_mut());
        floats.resize(ids.len() * width, 0.0);
        // If rows must come from the disk, the first round asks for all, and the second waits for them.
        for wait in [Wait::No, Wait::Yes] {
            let mut is_whole = true;
            *generations = [u64::MAX; STRIPES];
            for sweep in Sweep::all(ids.len()) {
                sweep.part_of(0..ids.len()).step_by(8).for_each(|at| prefetch(ids, at));
                self.stripes.visit_part(
                    stripe_ends,
                    sweep,
                    first_lock,
                    false,
                    |stripe, range| {
                        let (refs, generation) =
                            (&mut refs[range], &mut generations[stripe.number]);
                        if self.is_on_disk() {
                            is_whole &= stripe.fetch(ids, refs, wait)?;
                            stripe.disk.iter_mut().for_each(|disk| disk.usage.note_use(refs));
                        } else {
                            stripe.find(ids, refs, unseen)?;
                        }
                        *generation = stripe.generation.min(*generation);
                        if is_whole {
                            copy(stripe, refs, ids, floats);
                        }
                        Ok(())
                    },
                )?;
            }
            if is_whole {
                break;
            }
            self.note_wait();
        }
        Ok(())
    }

    /// Updates the rows of a working set that was pulled to be trained.
    pub fn apply(
        &self,
        info: UpdateInfo,
        set: &mut WorkingSet,
        gradients: &mut Vec<f32>,
        first_lock: usize,
    ) -> Result<()> {
        let WorkingSet { distinct, refs, stripe_ends, generations, counts, updated, .. } = set;
        let len = gradients.len();
        gradients.resize(len + self.layout.dim, 0.0);
        // An update that is not lazy changes a stripe all at once.
        let mut sweeps = Sweep::all(if self.is_lazy() { refs.len() } else { 0 });
        let result = sweeps.try_for_each(|sweep| {
            let shrinks = self.policy.as_ref().is_some_and(|policy| policy.shrinks_at(info));
            let all = !self.is_lazy() || (sweep.is_last() && shrinks);
            self.stripes.visit_part(stripe_ends, sweep, first_lock, all, |stripe, range| {
                let (refs, found_in) = (&mut refs[range], Some(generations[stripe.number]));
                let update =
                    StripeUpdate { refs, found_in, ids: distinct.ids(), counts, gradients };
                self.update_stripe(stripe, info, update, updated)?;
                if sweep.is_last() { self.evict(stripe, info) } else { Ok(()) }
            })
        });
        gradients.truncate(len);
        result
    }

    /// The number of jobs into which [`apply_sum`](Self::apply_sum) is divided.
    pub fn jobs(&self) -> usize {
        if self.gpu.is_some() { 1 } else { STRIPES }
    }

    /// Does one job of an update from the weighted sum of several batches' gradients.
    pub fn apply_sum(
        &self,
        info: UpdateInfo,
        job: usize,
        parts: &[WeightedGradient<'_>],
        merger: &mut Merger,
    ) -> Result<()> {
        let dim = self.layout.dim;
        if let Some(gpu) = self.on_gpu() {
            merger.sum_by_id(parts, dim);
            return gpu.apply(info, merger.distinct.ids(), &merger.sums, &merger.counts);
        }
        if self.policy.is_some() {
            merger.sum_stripe(parts, job, dim, |part, at| part.ids[at.position as usize]);
            merger.sum_stripe_counts(parts, job);
        } else if let [(part, 1.0)] = parts
            && self.is_lazy()
        {
            // The rows of a single batch are distinct already.
            self.optimize(&mut self.stripes.lock(job), info, part.in_stripe(job), &part.values);
            return Ok(());
        } else {
            merger.sum_stripe(parts, job, dim, |_, at| at.row.into());
        }
        let Merger { distinct, sums, counts, refs, updated } = merger;
        sums.resize(sums.len() + dim, 0.0);
        let update =
            StripeUpdate { refs, found_in: None, ids: distinct.ids(), counts, gradients: sums };
        let mut stripe = self.stripes.lock(job);
        self.update_stripe(&mut stripe, info, update, updated)?;
        self.evict(&mut stripe, info)
    }

    fn evict(&self, stripe: &mut Stripe, info: UpdateInfo) -> Result<()> {
        self.policy.as_ref().map_or(Ok(()), |policy| policy.evict(stripe, info))
    }

    /// The gradients end in a row of zeros, which an update that is not lazy gives to all rows that
    /// have none. `updated` is scratch space.
    fn update_stripe(
        &self,
        stripe: &mut Stripe,
        info: UpdateInfo,
        mut update: StripeUpdate<'_>,
        updated: &mut Vec<RowRef>,
    ) -> Result<()> {
        updated.clear();
        if let Some(policy) = &self.policy {
            policy.count_and_admit(stripe, &mut update, updated)?;
            self.optimize(stripe, info, updated, update.gradients);
            return Ok(());
        }
        if self.is_lazy() {
            self.optimize(stripe, info, update.refs, update.gradients);
            return Ok(());
        }
        let position = (update.gradients.len() / self.layout.dim - 1) as u32;
        let rows = (stripe.storage.floats().len() / self.layout.stride()) as u32;
        updated.extend((0..rows).map(|row| RowRef { row, position }));
        update.refs.iter().for_each(|at| updated[at.row as usize] = *at);
        self.optimize(stripe, info, updated, update.gradients);
        Ok(())
    }

    fn optimize(&self, stripe: &mut Stripe, info: UpdateInfo, rows: &[RowRef], gradients: &[f32]) {
        let Some(optimizer) = &self.optimizer else { return };
        let (dim, decay) = (self.layout.dim, self.decay(Some(info)));
        stripe.with_rows(rows, Some(Rounding::Stochastic(info.step)), |store, stride, rows| {
            for at in rows.iter().take(PREFETCH_DISTANCE) {
                prefetch_row(store, at.row as usize * stride, stride);
                prefetch_row(gradients, at.position as usize * dim, dim);
            }
            if let Some(decay) = decay {
                rows.iter()
                    .for_each(|at| decay.prepare_update(&mut store[at.row as usize * stride..]));
            }
            optimizer.update(info, Rows { store, stride, dim, rows, gradients, scale: 1.0 });
        });
    }

    /// Groups the working set's ids by stripe. In a fixed table, that also finds their rows: this
    /// rank's `i`-th id is row `i / STRIPES` of stripe `i % STRIPES`.
    fn sort_by_stripe(&self, set: &mut WorkingSet) {
        let Some(rows) = self.fixed_rows else { return set.sort_by_hash() };
        let place = |id: u64, own: u64| {
            (own as usize % STRIPES, if id < rows { (own / STRIPES as u64) as u32 } else { ABSENT })
        };
        match self.shard.size as u64 {
            1 => set.sort_by_stripe(|id| place(id, id)),
            ranks => set.sort_by_stripe(|id| place(id, id / ranks)),
        }
    }

    /// Decays the counts, and drops the ids that are too old or score too low.
    pub fn shrink(&self) -> Result<()> {
        let (Some(policy), None) = (&self.policy, &self.gpu) else {
            return self.gpu.as_ref().map_or(Ok(()), GpuTable::shrink);
        };
        self.stripes.each().try_for_each(|mut stripe| policy.shrink(&mut stripe))
    }

    /// Shrinks a table that has no `shrink_every` of its own.
    pub fn end_epoch(&self) -> Result<()> {
        if self.policy.as_ref().is_some_and(Policy::shrinks_by_epoch) {
            self.shrink()
        } else {
            Ok(())
        }
    }

    /// `None` for a fixed table.
    pub fn size(&self) -> Option<TableSize> {
        let sizes = self.stripes.each().map(|stripe| stripe.size());
        let on_host = || sizes.fold(TableSize::default(), |a, b| a + b);
        self.fixed_rows.is_none().then(|| self.gpu.as_ref().map_or_else(on_host, GpuTable::size))
    }

    /// Starts or stops timing the locks, and returns the time of the stripe that was held longest.
    pub fn set_timed(&self, timed: bool) -> Duration {
        self.stripes.set_timed(timed)
    }
}
