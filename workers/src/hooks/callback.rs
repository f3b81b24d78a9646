//! The callback that an application gets after each batch.

use oxteam_base::Result;
use oxteam_engine::Scope;

/// A batch that a worker has just finished.
#[derive(Debug)]
#[non_exhaustive]
pub struct BatchEvent<'a> {
    /// The epoch, from 0.
    pub epoch: usize,
    /// The worker, from 0.
    pub worker: usize,
    /// The batch's position in the epoch, from 0.
    pub batch: u64,
    /// The rows that were used.
    pub rows: usize,
    /// Their mean loss, before this batch's update.
    pub loss: Option<f64>,
    /// The share of the epoch's input that ends with this batch, where that is known.
    pub progress: Option<f64>,
    /// The worker's scope, which holds this batch's values.
    pub scope: &'a Scope,
}

/// A function that is called after each batch, on the worker's thread.
pub type BatchCallback = dyn Fn(&BatchEvent<'_>) -> Result<()> + Send + Sync;
