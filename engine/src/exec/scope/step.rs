//! The phases of a worker's step: load, pull, compute, measure and apply.

use std::time::Duration;

use oxteam_base::{Batch, Origin, Result, mix64};

use crate::exec::{
    Combine, Direction, Gradients, OnBucket, Plan, RankGradients, Scope, Stats, Update,
};
use crate::graph::{ROW_KEYS, Sampling};
use crate::params::GpuRoutes;

/// For the workers crate.
///
/// A scope that [`is_asynchronous`](Self::is_asynchronous) only queues its phases, and holds two batches:
/// the current one, which every method is about, and the one before it.
#[doc(hidden)]
impl Scope {
    pub fn is_asynchronous(&self) -> bool {
        self.params.dense.on_gpu().is_some()
    }

    /// Lets `read` fill the next batch with the dataset's slots. If it returns true, that batch
    /// becomes the current one, after negative sampling.
    pub fn load(&mut self, read: impl FnOnce(&mut Batch) -> Result<bool>) -> Result<bool> {
        let salt = self.salt();
        let sampled_out = Self::fill(&self.plan, salt, self.backend.next_batch()?, read)?;
        self.sampled_out = sampled_out.unwrap_or(0);
        if sampled_out.is_some() {
            self.switch_batch();
            self.received.iter_mut().for_each(|(_, value)| value.truncate(0));
        }
        Ok(sampled_out.is_some())
    }

    pub(super) fn salt(&self) -> u64 {
        mix64(self.params.seed ^ mix64(self.epoch as u64 + 1))
    }

    /// If `read` has a batch, returns the number of rows that negative sampling took out of it.
    pub(super) fn fill(
        plan: &Plan,
        salt: u64,
        batch: &mut Batch,
        read: impl FnOnce(&mut Batch) -> Result<bool>,
    ) -> Result<Option<usize>> {
        let has_keys = plan.cut_before.is_none()
            && plan.program.slots.last().is_some_and(|slot| slot.name == ROW_KEYS);
        let mut keys = if has_keys { batch.columns.pop() } else { None };
        let loaded = read(batch);
        let rows = batch.rows();
        if let Ok(true) = loaded {
            // A row's random number comes from its file and line, so it is the same whoever reads it.
            let key = |origin: &Origin| mix64(mix64(salt ^ u64::from(origin.file)) ^ origin.line);
            if let (Some(Sampling { label, share }), true) = (plan.program.sampling, plan.training)
            {
                let is_kept = |(row, origin)| {
                    batch.columns[label].number(row) > 0.0
                        || (key(origin) as f64) < share * 2f64.powi(64)
                };
                let kept: Vec<bool> = batch.origins.iter().enumerate().map(is_kept).collect();
                batch.retain(&kept);
            }
            if let Some(keys) = &mut keys {
                keys.ids_mut().clear();
                keys.ids_mut().extend(batch.origins.iter().map(key));
            }
        }
        batch.columns.extend(keys);
        Ok(loaded?.then(|| rows - batch.rows()))
    }

    /// Negative sampling and dropout draw new random numbers in each epoch.
    pub fn set_epoch(&mut self, epoch: usize) {
        self.epoch = epoch;
    }

    /// The rows that negative sampling took out of the last batch that was loaded.
    pub fn sampled_out(&self) -> usize {
        self.sampled_out
    }

    /// Swaps the current batch and the one before it.
    pub fn switch_batch(&mut self) {
        self.backend.switch_batch();
    }

    /// Copies what the batch needs from the root scope: dense weights, and the rows of tables
    /// that are not sharded.
    pub fn pull(&mut self) -> Result<()> {
        self.shown_gradients.clear();
        self.backend.pull()
    }

    /// Runs all or half of the plan on a batch that has rows, touching nothing shared. Each task's
    /// time is added to `times`, if that is given.
    pub fn compute(
        &mut self,
        direction: Direction,
        times: Option<&mut [Duration]>,
        on_bucket: Option<&mut OnBucket<'_>>,
    ) -> Result<()> {
        let Some(limit) = self.plan.clips() else {
            return self.backend.compute(direction, times, on_bucket);
        };
        // No bucket is final before the last gradient is known.
        self.backend.compute(direction, times, None)?;
        self.backend.clip(limit)?;
        let (Some(ready), mut buckets) = (on_bucket, self.plan.buckets.iter().enumerate()) else {
            return Ok(());
        };
        buckets.try_for_each(|(index, bucket)| ready(index, self.backend.read_bucket(bucket)?))
    }

    /// Counts the computed batch, in `stats` or on the device until [`collect`](Self::collect).
    pub fn measure(&mut self, stats: &mut Stats) -> Result<()> {
        self.backend.measure(stats)
    }

    /// Moves the statistics that are on the device into `stats`.
    pub fn collect(&mut self, stats: &mut Stats) -> Result<()> {
        self.backend.collect(stats)
    }

    /// The measured batch's mean loss, once the device has it.
    pub fn loss(&mut self) -> Result<Option<f64>> {
        self.backend.loss()
    }

    /// Updates the tables from the batch's gradients, and the dense parameters once they have those
    /// of `group_size` batches.
    pub fn apply(&mut self, group_size: usize) -> Result<()> {
        self.backend.apply(group_size)
    }

    /// Waits until the measured batch has ended, its update included. Then [`value`](Self::value) works.
    pub fn synchronize(&mut self) -> Result<()> {
        self.backend.synchronize()
    }

    /// Waits for what is queued, so that a phase can be timed.
    pub fn wait(&mut self) -> Result<()> {
        self.backend.wait()
    }

    /// In place of `apply`, moves the batch's gradients out for an update that several batches make
    /// together. The dense ones stay behind unless `dense` is set.
    pub fn export_gradients(&mut self, out: &mut Gradients, dense: bool) -> Result<()> {
        out.reset(&self.plan, self.rows());
        if out.rows == 0 {
            return Ok(());
        }
        if dense {
            self.backend.export_dense(out)?;
        }
        for (table, to) in out.tables.iter_mut().enumerate() {
            if self.plan.trains(table) {
                self.backend.export_table(table, to)?;
            }
        }
        Ok(())
    }

    /// Starts an update from `parts`, which are all the gradients that concern this rank. The last
    /// `batches` of them are one batch's each.
    pub fn start_update(&self, parts: Vec<Gradients>, batches: usize, how: Combine) -> Update {
        Update::new(&self.params, &self.plan, parts, batches, how)
    }

    /// Starts an update from the table gradients that each rank has merged. `dense` has the others.
    pub fn start_update_of_ranks(
        &self,
        dense: Vec<Gradients>,
        ranks: Vec<RankGradients>,
        how: Combine,
    ) -> Update {
        Update::of_ranks(&self.params, &self.plan, Some(dense), ranks, how)
    }

    /// Does the update's jobs until none is left. Returns true to the one caller that ends it.
    pub fn run_update_jobs(&mut self, update: &Update, routes: &dyn GpuRoutes) -> Result<bool> {
        update.run_jobs(&mut self.scratch, routes)
    }

    /// Until the next pull, reading a dense gradient gives the one that `update` has applied.
    pub fn expose_update_gradients(&mut self, update: &Update) -> Result<()> {
        self.shown_gradients = update.means()?;
        Ok(())
    }
}
