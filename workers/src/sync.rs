//! The sync worker: one update per `batches_per_step` consecutive batches, summed in their order,
//! so that the result does not depend on the number of workers.

use std::sync::Arc;

use oxteam_base::{Monitor, Result};
use oxteam_dump::Chunk;
use oxteam_engine::Gradients;

use crate::hogwild::Hogwild;
use crate::{Crew, DeviceWorker, WorkerContext};

/// What one batch brings to its step.
#[derive(Default)]
struct Share {
    batch: u64,
    gradients: Gradients,
    lines: Chunk,
}

struct Ledger {
    /// The step whose batches may run.
    step: u64,
    handed_in: Vec<Share>,
    spare: Vec<Share>,
    /// Workers that may still hand in a share.
    working: usize,
}

pub(crate) struct SyncWorker {
    ledger: Arc<Monitor<Ledger>>,
    batches_per_step: usize,
}

impl SyncWorker {
    pub fn crew(crew: &Crew<'_>) -> Vec<Box<dyn DeviceWorker>> {
        let ledger =
            Ledger { step: 0, handed_in: Vec::new(), spare: Vec::new(), working: crew.workers };
        let ledger = Arc::new(Monitor::new(ledger, crew.cancel));
        let worker = |_| {
            Box::new(Self { ledger: Arc::clone(&ledger), batches_per_step: crew.batches_per_step })
                as _
        };
        (0..crew.workers).map(worker).collect()
    }

    /// Applies a step's shares, dumps their lines, and lets the next step run.
    fn complete(&self, context: &mut WorkerContext<'_>, mut shares: Vec<Share>) -> Result<()> {
        shares.sort_unstable_by_key(|share| share.batch);
        let updated =
            context.apply_mean(&shares.iter().map(|share| &share.gradients).collect::<Vec<_>>())?;
        if let Some(last) = shares.last_mut().filter(|_| updated) {
            context.format_params(&mut last.lines, last.batch / self.batches_per_step as u64)?;
        }
        for share in &mut shares {
            context.send(share.batch, &mut share.lines)?;
        }
        self.ledger.update(|ledger| {
            ledger.spare.append(&mut shares);
            ledger.step += 1;
        });
        Ok(())
    }
}

impl DeviceWorker for SyncWorker {
    fn run(&mut self, context: &mut WorkerContext<'_>) -> Result<()> {
        if !context.is_training() {
            return Hogwild.run(context);
        }
        // A batch is parsed before its step is due. That cannot deadlock: batches are dealt in
        // order, so the earliest unfinished one always belongs to the step that may run.
        while context.read()? {
            let batch = context.batch_number();
            let step = batch / self.batches_per_step as u64;
            let spare = context.wait(|| {
                self.ledger
                    .wait_until(|ledger| ledger.step == step)
                    .map(|mut ledger| ledger.spare.pop())
            })?;
            let mut share = Share { batch, ..spare.unwrap_or_default() };
            context.pull()?;
            context.compute()?;
            context.export_gradients(&mut share.gradients)?;
            context.settle()?;
            context.format_rows(&mut share.lines);
            context.announce_batch()?;
            let full = self.ledger.update(|ledger| {
                ledger.handed_in.push(share);
                (ledger.handed_in.len() == self.batches_per_step)
                    .then(|| std::mem::take(&mut ledger.handed_in))
            });
            full.map_or(Ok(()), |shares| self.complete(context, shares))?;
        }
        // The last worker to leave completes the short last step.
        let short = self.ledger.update(|ledger| {
            ledger.working -= 1;
            (ledger.working == 0).then(|| std::mem::take(&mut ledger.handed_in))
        });
        short.map_or(Ok(()), |shares| self.complete(context, shares))
    }
}
