//! A table whose ids, rows and counts are all in GPU memory, with a shard on each GPU.
//!
//! A pull changes nothing. It is the update that adds ids, and it finds them again, so a shard can
//! grow or evict while other workers' batches are under way.

mod bulk;
mod parts;
mod shard;

use std::sync::Arc;

use oxteam_base::{Error, Result, mix64};
use parking_lot::Mutex;

pub(crate) use self::parts::{GpuIds, Part, lane_shift};
use self::shard::{Shape, Shard};
use super::locks::STRIPES;
use super::policy::{Policy, Retention};
use super::storage::RowLayout;
use crate::device::cuda::{Gpus, ParamGpu, Queue};
use crate::params::{Optimizer, TableSpec, UpdateInfo};

pub(crate) const TABLE_KERNELS: [&str; 2] = [include_str!("table.cu"), include_str!("update.cu")];

pub(crate) struct GpuTable {
    /// A shard is locked only inside its GPU's `read` or `write`, or for what the host alone knows.
    shards: Vec<Mutex<Shard>>,
    /// The address of each one's header.
    headers: Vec<u64>,
    gpus: Vec<Arc<ParamGpu>>,
    layout: Arc<RowLayout>,
    fixed_rows: Option<u64>,
    optimizer: Option<Optimizer>,
    policy: Option<Policy>,
}

impl GpuTable {
    pub(super) fn new(spec: &TableSpec, layout: &Arc<RowLayout>, gpus: &Gpus) -> Result<Self> {
        let (fixed_rows, policy) = (spec.desc.rows, Policy::of(spec));
        let fixed_bytes = fixed_rows.map(|rows| 4.0 * rows as f64 * layout.stride() as f64);
        let min_count = policy.as_ref().map(Policy::min_count);
        let shape = Shape { layout, fixed_rows, min_count, shards: gpus.all.len() };
        let shard = |(number, gpu): (usize, &Arc<ParamGpu>)| {
            Shard::new(&gpu.utility().queue, &shape, number).map_err(|error| {
                let size = fixed_bytes.map(|bytes| format!(", of {:.2} GB", bytes / 1e9));
                error.context(format!("table `{}`{}", layout.table, size.unwrap_or_default()))
            })
        };
        let shards: Vec<_> = gpus.all.iter().enumerate().map(shard).collect::<Result<_>>()?;
        Ok(Self {
            headers: shards.iter().map(Shard::address).collect(),
            shards: shards.into_iter().map(Mutex::new).collect(),
            gpus: gpus.all.clone(),
            layout: Arc::clone(layout),
            fixed_rows,
            optimizer: spec.optimizer,
            policy,
        })
    }

    /// As `ids_key` in lookups.cu. A stripe lies on one GPU, which can so keep it to its budget.
    fn shard_of(&self, id: u64) -> usize {
        (if self.fixed_rows.is_some() { id } else { mix64(id) % STRIPES as u64 }) as usize
            % self.shards.len()
    }

    /// The flags of a part that reads its weights, or whose gradients it takes.
    pub fn mode(&self, is_trained: bool) -> u32 {
        match (&self.policy, is_trained) {
            (_, false) => 0,
            (None, _) => Part::INITIAL,
            (Some(policy), _) => {
                Part::COUNTED | if policy.admits_all() { Part::INITIAL } else { 0 }
            }
        }
    }

    /// A part for kernels on the GPU at this place in the list.
    pub fn on(&self, gpu: usize, part: Part) -> Part {
        Part { table: self.headers[gpu], ..part }
    }

    /// Inside a GPU's `write`, queues the updates of its shards of several tables.
    pub fn queue_updates<'a>(
        (gpu, queue): (usize, &Queue),
        ids: &GpuIds,
        parts: impl Iterator<Item = (&'a Self, Part)> + Clone,
        info: UpdateInfo,
    ) -> Result<()> {
        for (table, part) in parts.clone() {
            table.begin_write(gpu, queue, part)?;
        }
        let parts = parts.filter_map(|(table, part)| {
            let (rule, stamp) = (table.optimizer?.gpu_rule(info), table.shards[gpu].lock().stamp);
            Some((table, Part { rule, stamp, ..table.on(gpu, part) }))
        });
        let growing = parts.clone().filter(|(table, _)| table.fixed_rows.is_none());
        ids.launch(queue, "table_find", growing.map(|(_, part)| part.by_id()))?;
        ids.launch(queue, "table_update", parts.clone().map(|(_, part)| part.by_row()))?;
        let eager = parts.clone().filter(|(table, _)| !table.is_lazy());
        let every_slot =
            |(table, part): (&Self, Part)| part.with_rows(table.shards[gpu].lock().slots());
        ids.launch(queue, "table_update_rest", eager.map(every_slot))?;
        for (table, _) in parts {
            let Some(policy) = &table.policy else { continue };
            if policy.shrinks_at(info) {
                table.retain(gpu, queue, &policy.shrinking())?;
            }
            table.keep_to_budget(gpu, queue, info.step)?;
        }
        Ok(())
    }

    fn is_lazy(&self) -> bool {
        self.policy.is_some() || self.optimizer.is_none_or(|optimizer| optimizer.lazy)
    }

    fn begin_write(&self, gpu: usize, queue: &Queue, part: Part) -> Result<()> {
        let begun = self.shards[gpu].lock().begin_write(queue, part.count as usize);
        begun.map_err(|error| self.named(error))
    }

    fn retain(&self, gpu: usize, queue: &Queue, rule: &Retention) -> Result<()> {
        self.shards[gpu].lock().retain(queue, rule).map_err(|error| self.named(error))
    }

    fn named(&self, error: Error) -> Error {
        error.context(format!("table `{}`", self.layout.table))
    }

    /// Evicts the ids that the host would. It waits for the GPU if any stripe may be over its share.
    fn keep_to_budget(&self, gpu: usize, queue: &Queue, salt: u64) -> Result<()> {
        let Some(policy) = &self.policy else { return Ok(()) };
        let stripes = (gpu..STRIPES).step_by(self.shards.len());
        for stripe in stripes.clone() {
            let bytes = |shard: &Shard| {
                // A hash spreads ids over the stripes. The odds that one gets more are below e^-100.
                let added = shard.offered.min(2 * shard.offered / stripes.len() + 256);
                let admitted = shard.tally.admitted[stripe] as usize + added;
                self.layout.size_of(admitted, shard.tally.waiting[stripe] as usize).bytes
            };
            loop {
                let mut shard = self.shards[gpu].lock();
                if !policy.is_within_budget(stripe, bytes(&shard)) {
                    shard.read_tally(queue)?;
                }
                let Some(share) = policy.share_to_evict(stripe, bytes(&shard))? else { break };
                let mut rule = policy.evicting(stripe, salt);
                rule.evict_share(
                    bulk::list(queue, &shard, bulk::Listing::Priorities, &rule)?,
                    share,
                );
                drop(shard);
                self.retain(gpu, queue, &rule)?;
            }
        }
        Ok(())
    }
}
