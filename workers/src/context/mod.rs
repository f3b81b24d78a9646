//! The phases of a step, as a worker sees them.

mod pipeline;

use std::sync::Arc;
use std::time::Instant;

use oxteam_base::{Error, ErrorKind, Result};
use oxteam_dataset::BatchReader;
use oxteam_dump::{Chunk, Dump};
use oxteam_engine::{Gradients, Half, OnBucket, Scope, Update};

use crate::barrier::Barrier;
use crate::epoch::Totals;
use crate::heter::{Relay, Verdict};
use crate::profile::Phase;
use crate::{BatchEvent, DumpTap, Epoch, Segment, Team};

/// What the workers of one stage share during a segment.
pub(crate) struct Shift<'a> {
    pub epoch: &'a Epoch<'a>,
    pub stage: usize,
    pub team: Arc<Team>,
    pub segment: Segment<'a>,
    pub barrier: Option<Barrier>,
    /// If there are other stages.
    pub relay: Option<Relay>,
}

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
///
/// On a GPU the phases only queue work. A batch's update is then made by the next `pull`, and its
/// dump lines and callback come with the next `finish_batch`, or at the end of the epoch.
pub struct WorkerContext<'a> {
    epoch: &'a Epoch<'a>,
    shift: &'a Shift<'a>,
    index: usize,
    /// In the first stage, which also dumps.
    reader: Option<BatchReader<'a>>,
    dump: Option<(&'a DumpTap, &'a Dump)>,
    scope: &'a mut Scope,
    totals: &'a mut Totals,
    /// The batch's loss, if a later stage has it.
    verdict: Option<Verdict>,
    stage: Stage,
    /// Batches are shown one late, while the device works on the next.
    lagging: bool,
    /// A finished batch is still to be shown.
    unshown: bool,
    lines: Chunk,
}

oxteam_base::opaque_debug!(WorkerContext<'a>);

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

    /// The current batch's mean loss, once it is computed. On a GPU, this waits for the device.
    pub fn loss(&mut self) -> Result<Option<f64>> {
        if matches!(self.stage, Stage::Computed | Stage::Applied) {
            self.checked_loss()
        } else {
            Ok(None)
        }
    }

    /// Adds to a named accumulator. The workers' totals are merged exactly, and reported with
    /// the epoch's metrics.
    pub fn accumulate(&mut self, name: &str, value: f64) {
        self.totals.stats.accumulate(name, value);
    }

    /// Parses the next batch into the scope, or returns false at the end of the epoch or before a
    /// checkpoint. A batch
    /// whose rows were all skipped has none, and passes through the other phases untouched.
    pub fn read(&mut self) -> Result<bool> {
        self.expect(&[Stage::Finished], "read")?;
        let segment = self.segment();
        let pauses = |batch: u64| segment.pauses_before(batch);
        let loaded = match self.inlet() {
            Some(inlet) => self.receive(inlet)?,
            None => self.timed(Phase::Read, |Self { scope, reader, .. }| {
                let Some(reader) = reader else { return Ok(false) };
                scope.load(|batch| reader.read_unless(batch, &pauses))
            })?,
        };
        if let Some(outlet) = self.outlet().filter(|_| !loaded && !self.shift.team.has_peers()) {
            outlet.close_after(self.batches())?;
        }
        self.totals.reached_end |= !loaded;
        self.totals.rows_used += self.scope.left_out() as u64;
        self.stage = if loaded { Stage::Read } else { Stage::Finished };
        Ok(loaded)
    }

    /// Copies the dense weights and the batch's table rows from the root scope.
    pub fn pull(&mut self) -> Result<()> {
        self.expect(&[Stage::Read], "pull")?;
        self.timed_on_device(Phase::Pull, |this| this.scope.pull())?;
        self.stage = Stage::Pulled;
        Ok(())
    }

    /// Runs the forward and backward ops, and counts the batch in the statistics.
    /// A loss that is not finite is an error, and never reaches the weights.
    pub fn compute(&mut self) -> Result<()> {
        self.compute_with(None)
    }

    fn compute_with(&mut self, on_bucket: Option<&mut OnBucket<'_>>) -> Result<()> {
        self.expect(&[Stage::Pulled], "compute")?;
        if self.scope.rows() > 0 {
            match self.outlet() {
                Some(outlet) => self.compute_around(outlet, on_bucket)?,
                None => self.compute_half(Half::Both, on_bucket)?,
            }
            self.timed_on_device(Phase::Metrics, |this| {
                this.scope.measure(&mut this.totals.stats)
            })?;
            self.inlet().map_or(Ok(()), |inlet| self.answer(inlet))?;
        } else if let Some(outlet) = self.outlet() {
            outlet.send_no_rows(self.batch_number())?;
        }
        // A GPU checks the loss itself before it updates, and the error follows.
        if !self.scope.runs_ahead() {
            self.checked_loss()?;
        }
        self.stage = Stage::Computed;
        Ok(())
    }

    fn compute_half(&mut self, half: Half, on_bucket: Option<&mut OnBucket<'_>>) -> Result<()> {
        let times = self.totals.times.as_mut().map(|times| &mut times.ops[..]);
        self.scope
            .compute(half, times, on_bucket)
            .map_err(|error| error.context(self.describe_batch(0)))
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
        if !self.lagging {
            self.show_batch()?;
            return self
                .shift
                .barrier
                .as_ref()
                .map_or(Ok(()), |barrier| self.wait(|| barrier.meet()));
        }
        self.stage = Stage::Finished;
        if std::mem::replace(&mut self.unshown, true) {
            self.scope.switch_batch();
            let shown = self.show_batch();
            self.scope.switch_batch();
            shown?;
        }
        Ok(())
    }
}

/// The pieces of the phases, for the kinds of worker that route them differently.
impl<'a> WorkerContext<'a> {
    pub(crate) fn new(
        shift: &'a Shift<'a>,
        index: usize,
        reader: Option<BatchReader<'a>>,
        scope: &'a mut Scope,
        totals: &'a mut Totals,
    ) -> Self {
        scope.set_epoch(shift.epoch.number);
        let (epoch, program) = (shift.epoch, scope.plan().program());
        let dump = epoch.dump.filter(|_| shift.stage == 0);
        // These need each update to have ended before the next batch starts.
        let in_step = shift.barrier.is_some()
            || shift.relay.is_some()
            || epoch.staleness.is_some()
            || epoch.profiled
            || dump.is_some_and(|(tap, _)| tap.has_params());
        let fetches =
            index == 0 && epoch.fetch.iter().any(|fetch| fetch.has_running_values(program));
        let context = Self {
            lagging: scope.runs_ahead() && !in_step && !fetches,
            epoch,
            shift,
            index,
            reader,
            dump,
            scope,
            totals,
            verdict: None,
            stage: Stage::Finished,
            unshown: false,
            lines: Chunk::default(),
        };
        context.enter_gate();
        context
    }

    /// Called when the worker has returned.
    pub(crate) fn close(mut self) -> Result<()> {
        self.expect(&[Stage::Finished], "its return")?;
        self.shift.barrier.iter().for_each(Barrier::leave);
        self.leave_gate();
        if self.unshown {
            self.show_batch()?;
        }
        self.scope.collect(&mut self.totals.stats)
    }

    pub(crate) fn segment(&self) -> &'a Segment<'a> {
        &self.shift.segment
    }

    fn show_batch(&mut self) -> Result<()> {
        self.settle()?;
        self.dump_batch(self.index == 0 && self.scope.rows() > 0)?;
        self.announce_batch()
    }

    /// Waits for the device to end the batch, and checks its loss.
    pub(crate) fn settle(&mut self) -> Result<()> {
        self.timed(Phase::Apply, |this| this.scope.settle())?;
        self.checked_loss().map(drop)
    }

    pub(crate) fn scope_mut(&mut self) -> &mut Scope {
        self.scope
    }

    pub(crate) fn rank(&self) -> usize {
        self.shift.team.group.rank()
    }

    /// This rank's batches in the epoch so far.
    pub(crate) fn batches(&self) -> u64 {
        let received = || self.inlet().map_or(0, |inlet| inlet.batches());
        self.reader.as_ref().map_or_else(received, BatchReader::batches)
    }

    pub(crate) fn compute_in_buckets(&mut self, on_bucket: &mut OnBucket<'_>) -> Result<()> {
        self.compute_with(Some(on_bucket))
    }

    pub(crate) fn export_gradients(&mut self, out: &mut Gradients, dense: bool) -> Result<()> {
        self.applying(|scope| scope.export_gradients(out, dense))
    }

    /// Returns true to the one worker that ends the update.
    pub(crate) fn help(&mut self, update: &Update) -> Result<bool> {
        let routes = self.shift.team.gpu_routes(self.epoch.cancel);
        self.applying(|scope| scope.help(update, &routes))
    }

    pub(crate) fn dumps_params(&self) -> bool {
        self.dump.is_some_and(|(tap, _)| tap.has_params())
    }

    pub(crate) fn dump_rows(&mut self) -> Result<()> {
        self.dump_batch(false)
    }

    fn dump_batch(&mut self, with_params: bool) -> Result<()> {
        let mut lines = std::mem::take(&mut self.lines);
        self.format_rows(&mut lines);
        if with_params {
            self.format_params(&mut lines, self.totals.finished)?;
        }
        self.send(self.batch_number(), &mut lines)?;
        self.lines = lines;
        Ok(())
    }

    pub(crate) fn format_rows(&mut self, lines: &mut Chunk) {
        if let Some((tap, _)) = self.dump {
            self.timed(Phase::Format, |this| tap.format_rows(this.scope, lines));
        }
    }

    pub(crate) fn format_params(&mut self, lines: &mut Chunk, batch: u64) -> Result<()> {
        let Some((tap, _)) = self.dump else { return Ok(()) };
        self.timed(Phase::Format, |this| tap.format_params(this.scope, lines, batch))
    }

    pub(crate) fn send(&mut self, batch: u64, lines: &mut Chunk) -> Result<()> {
        let Some((_, dump)) = self.dump else { return Ok(()) };
        self.idle(Phase::Send, || dump.send(batch, lines))
    }

    /// Counts the batch's rows, and shows it to `fetch` and to the callback.
    pub(crate) fn announce_batch(&mut self) -> Result<()> {
        let (loss, rows, totals) = (self.checked_loss()?, self.scope.rows(), &mut *self.totals);
        self.stage = Stage::Finished;
        totals.rows_used += if self.shift.stage == 0 { rows as u64 } else { 0 };
        if rows == 0 {
            return Ok(());
        }
        totals.finished += 1;
        if let Some(times) = &mut totals.times {
            (times.batches, times.rows) = (times.batches + 1, times.rows + rows as u64);
        }
        if let Some(fetch) = self.epoch.fetch.get(self.shift.stage)
            && self.index == 0
            && totals.finished.is_multiple_of(fetch.period)
        {
            fetch.log(self.scope, totals, loss)?;
        }
        let (scope, batch) = (&*self.scope, self.scope.batch());
        let event = BatchEvent {
            epoch: self.epoch.number,
            worker: self.index,
            batch: batch.number,
            rows,
            loss,
            progress: batch.progress,
            scope,
        };
        let mut callbacks = self.epoch.on_batch.iter().filter(|_| self.shift.stage == 0);
        callbacks.try_for_each(|callback| callback(&event))
    }

    /// Books the time of `wait` as waiting for other workers.
    pub(crate) fn wait<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.idle(Phase::Wait, wait)
    }

    pub(crate) fn wait_for_ranks<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.idle(Phase::WaitForRanks, wait)
    }

    pub(crate) fn pulling<T>(&mut self, work: impl FnOnce(&mut Scope) -> T) -> T {
        self.timed(Phase::Pull, |this| work(this.scope))
    }

    pub(crate) fn applying<T>(&mut self, work: impl FnOnce(&mut Scope) -> T) -> T {
        self.timed(Phase::Apply, |this| work(this.scope))
    }

    pub(crate) fn count_traffic(&mut self, traffic: [[u64; 2]; 4]) {
        self.totals.times.iter_mut().for_each(|times| times.add_traffic(traffic));
    }

    /// In a profile, the phase's time then includes the work that it queues.
    fn timed_on_device(
        &mut self,
        phase: Phase,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.timed(phase, |this| {
            work(this).and_then(|()| if this.epoch.profiled { this.scope.wait() } else { Ok(()) })
        })
    }

    fn timed<T>(&mut self, phase: Phase, work: impl FnOnce(&mut Self) -> T) -> T {
        let started = self.totals.times.is_some().then(Instant::now);
        let result = work(self);
        if let (Some(times), Some(started)) = (&mut self.totals.times, started) {
            times.phases[phase as usize] += started.elapsed();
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

    /// The batch's loss, from this stage or a later one.
    fn judge(&mut self) -> Result<Option<Verdict>> {
        let Some(id) = self.scope.plan().program().loss().filter(|_| self.scope.rows() > 0) else {
            return Ok(self.verdict.filter(|_| self.scope.rows() > 0));
        };
        let mut verdict = Verdict { loss: self.scope.loss()?.unwrap_or_default(), row: 0 };
        if !verdict.loss.is_finite() {
            let losses = self.scope.read(id)?;
            verdict.row = losses.floats().iter().position(|loss| !loss.is_finite()).unwrap_or(0);
        }
        Ok(Some(verdict))
    }

    fn checked_loss(&mut self) -> Result<Option<f64>> {
        match self.judge()? {
            Some(Verdict { loss, row }) if !loss.is_finite() => {
                let advice =
                    "lower optimizer.learning_rate, or give slots with large values a `scale`";
                let place = self.describe_batch(row);
                let problem = format!("{place}: the loss is {loss}, which is not finite; {advice}");
                Err(Error::new(ErrorKind::Numeric, problem))
            }
            verdict => Ok(verdict.map(|verdict| verdict.loss)),
        }
    }

    fn describe_batch(&self, row: usize) -> String {
        let batch = self.scope.batch();
        let place = match (&self.reader, &self.shift.relay) {
            (None, Some(relay)) => format!("in {}", relay.name),
            (reader, _) => {
                reader.iter().map(|it| format!("at {}", it.locate(batch.origins[row]))).collect()
            }
        };
        format!("epoch {}, batch {}, {place}", self.epoch.number + 1, batch.number)
    }
}
