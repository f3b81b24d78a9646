//! The asynchronous pipeline: each stage updates after each batch, and never drains.

use std::collections::BTreeSet;
use std::sync::Arc;

use oxteam_base::{Monitor, Result};

use crate::{Crew, DeviceWorker, WorkerContext};

/// The batches whose updates a stage has made.
struct Applied {
    all_before: u64,
    later: BTreeSet<u64>,
}

/// A batch starts once the weights lack the updates of no more than `staleness` earlier batches.
pub(super) struct StaleWorker {
    applied: Arc<Monitor<Applied>>,
    staleness: u64,
}

impl StaleWorker {
    pub fn crew(crew: &Crew<'_>, staleness: u64) -> Vec<Box<dyn DeviceWorker>> {
        let applied = Applied { all_before: crew.first_step, later: BTreeSet::new() };
        let applied = Arc::new(Monitor::new(applied, crew.cancel));
        (0..crew.workers)
            .map(|_| Box::new(Self { applied: Arc::clone(&applied), staleness }) as _)
            .collect()
    }
}

impl DeviceWorker for StaleWorker {
    fn run(&mut self, context: &mut WorkerContext<'_>) -> Result<()> {
        while context.read()? {
            let batch = context.batch_number();
            let is_due = |applied: &Applied| batch - applied.all_before <= self.staleness;
            context.wait(|| self.applied.wait_until(is_due).map(drop))?;
            context.pull()?;
            context.compute()?;
            context.apply()?;
            context.settle()?;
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
