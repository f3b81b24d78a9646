//! The phases of a step, as a worker sees them.

use std::time::Instant;

use oxteam_base::{Error, ErrorKind, Result};
use oxteam_dataset::BatchReader;
use oxteam_dump::Chunk;
use oxteam_engine::{Gradients, Scope};

use crate::barrier::Barrier;
use crate::profile::Phase;
use crate::{BatchEvent, Epoch, EpochTotals, Profile};

/// How far the current batch has come.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Finished,
    Read,
    Pulled,
    Computed,
    Applied,
}

/// A worker's reader, scope and statistics, and the phases of its step.
///
/// Each batch goes through [`read`](Self::read), [`pull`](Self::pull),
/// [`compute`](Self::compute), [`apply`](Self::apply) if it is to change the weights, and
/// [`finish_batch`](Self::finish_batch). Any other order is an error.
pub struct WorkerContext<'a> {
    epoch: &'a Epoch<'a>,
    barrier: Option<&'a Barrier>,
    index: usize,
    reader: BatchReader<'a>,
    scope: &'a mut Scope,
    totals: &'a mut EpochTotals,
    stage: Stage,
    loss: Option<f64>,
    /// The batches with rows that this worker has finished.
    finished: u64,
    lines: Chunk,
}

impl WorkerContext<'_> {
    /// This worker's number, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The epoch, from 0.
    pub fn epoch(&self) -> usize {
        self.epoch.number
    }

    /// Whether the run computes gradients. If not, `apply` does nothing.
    pub fn is_training(&self) -> bool {
        self.scope.plan().is_training()
    }

    /// The current batch's position in the epoch, from 0.
    pub fn batch_number(&self) -> u64 {
        self.scope.batch().number
    }

    /// This worker's scope.
    pub fn scope(&self) -> &Scope {
        self.scope
    }

    /// The current batch's mean loss, once it is computed.
    pub fn loss(&self) -> Option<f64> {
        self.loss
    }

    /// Adds to a named accumulator. The workers' totals are merged exactly, and reported with
    /// the epoch's metrics.
    pub fn accumulate(&mut self, name: &str, value: f64) {
        self.totals.stats.accumulate(name, value);
    }

    /// Parses the next batch into the scope, or returns false at the end of the epoch. A batch
    /// whose rows were all skipped has none, and passes through the other phases untouched.
    pub fn read(&mut self) -> Result<bool> {
        self.expect(&[Stage::Finished], "read")?;
        if !self.timed(Phase::Read, |this| this.reader.read(this.scope.batch_mut()))? {
            self.totals.reached_end = true;
            return Ok(false);
        }
        (self.stage, self.loss) = (Stage::Read, None);
        Ok(true)
    }

    /// Copies the dense weights and the batch's table rows from the root scope.
    pub fn pull(&mut self) -> Result<()> {
        self.expect(&[Stage::Read], "pull")?;
        self.timed(Phase::Pull, |this| this.scope.pull())?;
        self.stage = Stage::Pulled;
        Ok(())
    }

    /// Runs the forward and backward ops, and counts the batch in the statistics.
    /// A loss that is not finite is an error, so it never reaches the weights.
    pub fn compute(&mut self) -> Result<()> {
        self.expect(&[Stage::Pulled], "compute")?;
        if self.scope.rows() > 0 {
            let times = self.totals.profile.as_mut().map(|profile| &mut profile.ops[..]);
            self.scope.compute(times).map_err(|error| error.context(self.describe_batch(0)))?;
            self.loss = self.timed(Phase::Metrics, |this| this.totals.stats.record(this.scope));
            self.check_loss()?;
        }
        self.stage = Stage::Computed;
        Ok(())
    }

    /// Updates the root scope from this batch's gradients.
    pub fn apply(&mut self) -> Result<()> {
        self.expect(&[Stage::Computed], "apply")?;
        if self.scope.rows() > 0 {
            self.timed(Phase::Apply, |this| this.scope.apply())?;
        }
        self.stage = Stage::Applied;
        Ok(())
    }

    /// Dumps the batch, logs fetches, calls the callback, and meets the others if
    /// `trainer.thread_barrier` is set.
    pub fn finish_batch(&mut self) -> Result<()> {
        self.expect(&[Stage::Computed, Stage::Applied], "finish_batch")?;
        let mut lines = std::mem::take(&mut self.lines);
        self.format_rows(&mut lines);
        if self.index == 0 && self.scope.rows() > 0 {
            self.format_params(&mut lines, self.finished)?;
        }
        self.send(self.batch_number(), &mut lines)?;
        self.lines = lines;
        self.announce_batch()?;
        self.barrier.map_or(Ok(()), |barrier| self.wait(|| barrier.meet()))
    }
}

/// The pieces of the phases, for the kinds of worker that route them differently.
impl<'a> WorkerContext<'a> {
    pub(crate) fn new(
        epoch: &'a Epoch<'a>,
        barrier: Option<&'a Barrier>,
        index: usize,
        reader: BatchReader<'a>,
        scope: &'a mut Scope,
        totals: &'a mut EpochTotals,
    ) -> Self {
        Self {
            epoch,
            barrier,
            index,
            reader,
            scope,
            totals,
            stage: Stage::Finished,
            loss: None,
            finished: 0,
            lines: Chunk::default(),
        }
    }

    /// Called when the worker has returned.
    pub(crate) fn close(self) -> Result<()> {
        self.expect(&[Stage::Finished], "its return")?;
        self.barrier.inspect(|barrier| barrier.leave());
        Ok(())
    }

    pub(crate) fn apply_mean(&mut self, parts: &[&Gradients]) -> Result<()> {
        self.timed(Phase::Apply, |this| this.scope.apply_mean(parts))
    }

    pub(crate) fn format_rows(&mut self, lines: &mut Chunk) {
        if let Some((tap, _)) = self.epoch.dump {
            self.timed(Phase::Format, |this| tap.format_rows(this.scope, lines));
        }
    }

    pub(crate) fn format_params(&mut self, lines: &mut Chunk, batch: u64) -> Result<()> {
        let Some((tap, _)) = self.epoch.dump else { return Ok(()) };
        self.timed(Phase::Format, |this| tap.format_params(this.scope, lines, batch))
    }

    pub(crate) fn send(&mut self, batch: u64, lines: &mut Chunk) -> Result<()> {
        let Some((_, dump)) = self.epoch.dump else { return Ok(()) };
        self.timed(Phase::Send, |_| dump.send(batch, lines))
    }

    /// Counts the batch's rows, and shows it to `fetch` and to the callback.
    pub(crate) fn announce_batch(&mut self) -> Result<()> {
        let (scope, totals) = (&*self.scope, &mut *self.totals);
        let batch = scope.batch();
        self.stage = Stage::Finished;
        totals.rows_used += batch.rows() as u64;
        totals.rows_skipped += batch.skipped as u64;
        if batch.rows() == 0 {
            return Ok(());
        }
        self.finished += 1;
        if let Some(Profile { batches, rows, .. }) = &mut totals.profile {
            (*batches, *rows) = (self.finished, totals.rows_used);
        }
        if let Some(fetch) = self.epoch.fetch
            && self.index == 0
            && self.finished.is_multiple_of(fetch.period)
        {
            fetch.log(self.finished, scope, &mut totals.stats, self.loss);
        }
        let event = BatchEvent {
            epoch: self.epoch.number,
            worker: self.index,
            batch: batch.number,
            rows: batch.rows(),
            loss: self.loss,
            progress: batch.progress,
            scope,
        };
        self.epoch.on_batch.iter().try_for_each(|callback| callback(&event))
    }

    /// Books the time of `wait` as waiting for other workers.
    pub(crate) fn wait<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.timed(Phase::Wait, |_| wait())
    }

    fn timed<T>(&mut self, phase: Phase, work: impl FnOnce(&mut Self) -> T) -> T {
        let started = self.totals.profile.is_some().then(Instant::now);
        let result = work(self);
        if let (Some(profile), Some(started)) = (&mut self.totals.profile, started) {
            profile.phases[phase as usize] += started.elapsed();
        }
        result
    }

    fn expect(&self, allowed: &[Stage], call: &str) -> Result<()> {
        if allowed.contains(&self.stage) {
            return Ok(());
        }
        let due = match self.stage {
            Stage::Finished => "read",
            Stage::Read => "pull",
            Stage::Pulled => "compute",
            Stage::Computed => "apply or finish_batch",
            Stage::Applied => "finish_batch",
        };
        Err(Error::new(
            ErrorKind::Other,
            format!("worker {} must call {due} before {call}", self.index),
        ))
    }

    fn check_loss(&self) -> Result<()> {
        let (Some(loss), Some(id)) =
            (self.loss.filter(|loss| !loss.is_finite()), self.scope.plan().program().loss())
        else {
            return Ok(());
        };
        let row =
            self.scope.value(id).floats().iter().position(|loss| !loss.is_finite()).unwrap_or(0);
        let advice = "lower optimizer.learning_rate, or give slots with large values a `scale`";
        Err(Error::new(
            ErrorKind::Numeric,
            format!(
                "{}: the loss is {loss}, which is not finite; {advice}",
                self.describe_batch(row)
            ),
        ))
    }

    fn describe_batch(&self, row: usize) -> String {
        let batch = self.scope.batch();
        format!(
            "epoch {}, batch {}, at {}",
            self.epoch.number + 1,
            batch.number,
            self.reader.locate(batch.origins[row])
        )
    }
}
