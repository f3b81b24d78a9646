//! The heter worker's asynchronous pipeline, in which each stage updates after each batch and the
//! pipeline never drains. Without `trainer.staleness`, its stages run the sync worker instead.

use std::collections::BTreeSet;
use std::sync::Arc;

use oxteam_base::{Monitor, Result};

use crate::context::{DeviceWorker, WorkerContext};
use crate::step::StageRun;

/// The batches whose updates a stage has made.
struct Applied {
    all_before: u64,
    later: BTreeSet<u64>,
}

/// Starts a batch once the weights lack the updates of no more than `staleness` earlier batches.
#[derive(Clone)]
pub(crate) struct BoundedStalenessWorker {
    applied: Arc<Monitor<Applied>>,
    staleness: u64,
}

impl BoundedStalenessWorker {
    pub fn new(stage: &StageRun<'_>, staleness: u64) -> Self {
        let applied = Applied { all_before: stage.segment.first_step, later: BTreeSet::new() };
        Self { applied: Arc::new(Monitor::new(applied, stage.cancel)), staleness }
    }
}

impl DeviceWorker for BoundedStalenessWorker {
    fn run(&mut self, context: &mut WorkerContext<'_>) -> Result<()> {
        while context.read()? {
            let batch = context.batch_number();
            let is_due = |applied: &Applied| batch - applied.all_before <= self.staleness;
            context.wait(|| self.applied.wait_until(is_due).map(drop))?;
            context.pull()?;
            context.compute()?;
            context.apply()?;
            context.step.synchronize()?;
            self.applied.update(|applied| {
                applied.later.insert(batch);
                while applied.later.remove(&applied.all_before) {
                    applied.all_before += 1;
                }
            });
            context.finish_batch()?;
        }
        Ok(())
    }
}
