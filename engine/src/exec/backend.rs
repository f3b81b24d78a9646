//! What a scope needs of its device.

use std::borrow::Cow;
use std::time::Duration;

use oxteam_base::{Batch, Result, Tensor};

use crate::exec::{Bucket, Direction, Gradients, Stats};
use crate::graph::Location;
use crate::params::{TableGradient, WorkingSet};

/// Gets a bucket's number and its gradients, as soon as they are complete.
pub type OnBucket<'a> = dyn FnMut(usize, Vec<f32>) -> Result<()> + 'a;

/// The stripe or chunk at which a worker starts, so that workers do not queue up behind one lock.
pub(super) fn first_lock(worker: usize) -> usize {
    worker * 13
}

/// A step on the CPU or on a GPU. `Scope` documents the methods that it passes on. The default
/// bodies suit a device that does its work as it is called, and so has nothing to wait for.
pub(super) trait Backend: Send + Sync {
    fn batch(&self) -> &Batch;

    /// The batch to be filled next, which `switch_batch` makes the current one.
    fn next_batch(&mut self) -> Result<&mut Batch>;

    fn switch_batch(&mut self) {}

    fn working_sets(&mut self) -> (&Batch, &mut [WorkingSet]);

    fn pull(&mut self) -> Result<()>;

    fn compute(
        &mut self,
        direction: Direction,
        times: Option<&mut [Duration]>,
        on_bucket: Option<&mut OnBucket<'_>>,
    ) -> Result<()>;

    /// Scales the computed gradients down, so that together they are at most `limit` long.
    fn clip(&mut self, limit: f32) -> Result<()>;

    /// Overwrites a buffer between the two halves of a step.
    fn fill(&mut self, buffer: usize, floats: &[f32]) -> Result<()>;

    fn measure(&mut self, stats: &mut Stats) -> Result<()>;

    fn collect(&mut self, _: &mut Stats) -> Result<()> {
        Ok(())
    }

    fn loss(&mut self) -> Result<Option<f64>>;

    fn apply(&mut self, group_size: usize) -> Result<()>;

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn value(&self, location: Location) -> &Tensor;

    fn read(&self, location: Location) -> Result<Cow<'_, Tensor>> {
        Ok(Cow::Borrowed(self.value(location)))
    }

    fn read_bucket(&self, bucket: &Bucket) -> Result<Vec<f32>> {
        let mut floats = Vec::with_capacity(bucket.len);
        self.append_bucket(bucket, &mut floats)?;
        Ok(floats)
    }

    fn append_bucket(&self, bucket: &Bucket, floats: &mut Vec<f32>) -> Result<()> {
        for (_, buffer, _) in &bucket.params {
            floats.extend_from_slice(self.read(Location::Buffer(*buffer))?.floats());
        }
        Ok(())
    }

    fn export_dense(&mut self, out: &mut Gradients) -> Result<()>;

    /// Moves the gradient of a trained table's pulled rows into `out`, which is empty.
    fn export_table(&mut self, table: usize, out: &mut TableGradient) -> Result<()>;
}
