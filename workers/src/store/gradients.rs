//! How gradients travel between ranks.
//!
//! A table's gradients go to the owners of its rows, batch by batch. Dense gradients are summed on
//! each rank and then over the ranks, a bucket at a time. Every sum has a fixed order.

use oxteam_base::Result;
use oxteam_collective::Sum;
use oxteam_engine::Gradients;

use super::{Contribution, Sharded};
use crate::step::{Phase, WorkerStep};

/// One bucket of the dense gradients of the step that is running.
#[derive(Default)]
pub(super) struct Bucket {
    /// The index, weight and gradients of each position that has arrived.
    positions: Vec<(u64, f32, Vec<f32>)>,
    /// The sum over the ranks, which starts when the last position arrives.
    sum: Option<Sum>,
}

impl Sharded {
    /// Takes one bucket of a batch's dense gradients. The step's total of rows is not known yet,
    /// so they are weighted by the batch's rows over those of a full batch.
    pub fn push_bucket(
        &self,
        [update, index]: [u64; 2],
        bucket: usize,
        rows: usize,
        floats: Vec<f32>,
    ) -> Result<()> {
        let mut buckets = self.buckets.lock();
        let count = buckets.len().max(bucket + 1);
        buckets.resize_with(count, Bucket::default);
        buckets[bucket].positions.push((index, rows as f32 / self.batch_size as f32, floats));
        if buckets[bucket].positions.len() < self.positions {
            return Ok(());
        }
        let mut positions = std::mem::take(&mut buckets[bucket].positions);
        drop(buckets);
        positions.sort_unstable_by_key(|(index, ..)| *index);
        let (_, weight, mut sum) = positions.remove(0);
        if weight != 1.0 {
            sum.iter_mut().for_each(|g| *g *= weight);
        }
        for (_, weight, floats) in positions {
            sum.iter_mut().zip(floats).for_each(|(sum, g)| *sum += weight * g);
        }
        let started = self.channels.dense.start_sum([update, bucket as u64], sum)?;
        self.buckets.lock()[bucket].sum = Some(started);
        Ok(())
    }

    /// Pushes zeros for a position without rows. Gradients that are summed on GPUs need none.
    pub fn push_zeros(&self, step: &WorkerStep<'_>, tag: [u64; 2]) -> Result<()> {
        if step.scope.sums_on_gpus() {
            return Ok(());
        }
        let mut sizes = step.scope.plan().bucket_sizes().enumerate();
        sizes.try_for_each(|(bucket, size)| self.push_bucket(tag, bucket, 0, vec![0.0; size]))
    }

    /// Sends the computed batch's table gradients to their owners. Dense gradients that are to be
    /// summed on GPUs go into `own`, this rank's part of the contribution.
    pub fn push(&self, step: &mut WorkerStep<'_>, own: &mut Gradients) -> Result<()> {
        let tag = self.tag_of_batch(step);
        if step.scope.rows() == 0 {
            self.push_zeros(step, tag)?;
        }
        let on_gpus = step.scope.sums_on_gpus();
        step.timed(Phase::Apply, |step| {
            step.scope.export_gradients(&mut step.outgoing.gradients, on_gpus)
        })?;
        // No rank can update before it has these gradients, so a loss that is not finite stops all.
        step.synchronize()?;
        for owner in (1..=self.ranks).map(|offset| (self.rank + offset) % self.ranks) {
            let mut words = Vec::new();
            step.timed(Phase::Apply, |WorkerStep { scope, outgoing, .. }| {
                let batch = (&outgoing.ids, &outgoing.gradients, 1.0);
                scope.sum_gradients(&outgoing.requests[owner], &[batch], &mut words);
            });
            self.channels.gradients.post(owner, tag, words.into())?;
        }
        own.take_from_gpu(&mut step.outgoing.gradients);
        Ok(())
    }

    /// Waits for the table gradients, which go into the contributions, and for the sum of the
    /// dense gradients, which it returns in `dense`.
    pub fn collect(
        &self,
        step: &mut WorkerStep<'_>,
        update: u64,
        contributions: &mut [Contribution],
        mut dense: Gradients,
    ) -> Result<Gradients> {
        let mut sums: Vec<Sum> =
            self.buckets.lock().iter_mut().filter_map(|bucket| bucket.sum.take()).collect();
        step.wait(Phase::WaitForRanks, || sums.iter_mut().try_for_each(Sum::advance))?;
        let parts = contributions.iter_mut().flat_map(|it| it.parts.iter_mut().zip(&it.awaited));
        // There is a part for each rank in each position.
        for (number, (part, _)) in parts.enumerate().filter(|(_, (_, awaited))| **awaited) {
            let (rank, tag) = (number % self.ranks, [update, (number / self.ranks) as u64]);
            let take = || self.channels.gradients.take_from(rank, tag);
            let words = step.wait(Phase::WaitForRanks, take)?;
            step.timed(Phase::Apply, |step| step.scope.server().accept(words.view(), part));
        }
        dense.reset(step.scope.plan(), self.batch_size);
        for (sum, floats) in sums.into_iter().zip(&mut dense.dense) {
            floats.extend_from_slice(step.wait(Phase::WaitForRanks, || sum.finish())?.view());
        }
        Ok(dense)
    }
}
