//! The heter worker's asynchronous pipeline, in which each stage updates after each batch and the
//! pipeline never drains. Without `trainer.staleness`, its stages run the sync worker instead.

use std::collections::BTreeSet;

use oxteam_base::Monitor;

use crate::context::WorkerLoop;
use crate::step::StageRun;

/// The batches whose updates a stage has made.
struct Applied {
    all_before: u64,
    later: BTreeSet<u64>,
}

/// Starts a batch once the weights lack the updates of no more than `staleness` earlier batches.
pub(crate) fn worker_loop(stage: &StageRun<'_>, staleness: u64) -> WorkerLoop {
    let applied = Applied { all_before: stage.segment.first_step, later: BTreeSet::new() };
    let applied = Monitor::new(applied, stage.cancel);
    Box::new(move |context| {
        while context.read()? {
            let batch = context.batch_number();
            let is_due = |applied: &Applied| batch - applied.all_before <= staleness;
            context.wait(|| applied.wait_until(is_due).map(drop))?;
            context.pull()?;
            context.compute()?;
            context.apply()?;
            context.step.synchronize()?;
            applied.update(|applied| {
                applied.later.insert(batch);
                while applied.later.remove(&applied.all_before) {
                    applied.all_before += 1;
                }
            });
            context.finish_batch()?;
        }
        Ok(())
    })
}
