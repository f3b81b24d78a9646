//! What watches a finished batch: the dump, `trainer.fetch`, the health checks and the callbacks.

mod callback;
mod dump;
mod fetch;
mod health;
mod values;

use oxteam_base::Result;
use oxteam_dump::{Chunk, Dump};
use oxteam_engine::Probes;

pub use self::callback::{BatchCallback, BatchEvent};
pub use self::dump::DumpHook;
pub use self::fetch::FetchHook;
pub use self::values::kept_values;
use crate::step::{BatchState, WorkerStep};

/// The hooks of one stage. Only the first stage has a dump and callbacks.
pub(crate) struct Hooks<'a> {
    pub dump: Option<(&'a DumpHook, &'a Dump)>,
    pub fetch: Option<&'a FetchHook>,
    pub callbacks: &'a [Box<BatchCallback>],
    pub probes: &'a Probes,
}

impl Hooks<'_> {
    /// Whether this worker's hooks read anything that the next batch would change.
    pub fn read_shared_state(&self, step: &WorkerStep<'_>) -> bool {
        let fetches = |fetch: &FetchHook| fetch.reads_shared_state(step.scope.plan().program());
        self.dumps_params() || (step.worker == 0 && self.fetch.is_some_and(fetches))
    }

    /// Runs all hooks on a batch whose update has been applied. `lines` is the worker's buffer.
    pub fn run(&self, step: &mut WorkerStep<'_>, lines: &mut Chunk) -> Result<()> {
        step.synchronize()?;
        self.format_rows(step, lines);
        if step.worker == 0 && step.scope.rows() > 0 {
            self.format_params(step, lines, step.totals.finished)?;
        }
        self.send_lines(step, step.batch_number(), lines)?;
        self.finish_batch(step)
    }

    /// Counts the batch as finished, and runs every hook but the dump.
    pub fn finish_batch(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        let (loss, rows) = (step.checked_loss()?, step.scope.rows());
        step.state = BatchState::Finished;
        if rows == 0 {
            return Ok(());
        }
        if step.stage.index == 0 {
            step.totals.rows_used += rows as u64;
        }
        step.totals.finished += 1;
        if let Some(times) = &mut step.totals.times {
            times.batches += 1;
            times.rows += rows as u64;
        }
        self.sample_health(step, loss)?;
        if let Some(fetch) = self.fetch {
            fetch.log_if_due(step, loss)?;
        }
        let event = BatchEvent {
            epoch: step.stage.epoch,
            worker: step.worker,
            batch: step.batch_number(),
            rows,
            loss,
            progress: step.scope.batch().progress,
            scope: step.scope,
        };
        self.callbacks.iter().try_for_each(|callback| callback(&event))
    }
}
