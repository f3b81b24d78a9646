//! One epoch. It runs in segments, between which the workers pause for a point on the charts, an
//! evaluation, a checkpoint or a change of the step size.

use std::time::Instant;

use oxteam_base::Result;
use oxteam_dataset::{Dataset, Observer};
use oxteam_dump::{Dump, DumpEpochs};
use oxteam_engine::Probes;
use oxteam_workers::{Epoch, EpochRun, EpochTotals, HogwildOptions, StepSize};

use super::Mode;
use super::run::{Run, RunState};
use crate::config::TrainerDesc;
use crate::report::enforce_strict;
use crate::store::{DeltaBase, Progress};
use crate::trainer::checkpoint_writer::CheckpointWriter;
use crate::trainer::step_schedule::StepSchedule;
use crate::trainer::{RunContext, Weights, inputs};

/// Runs the rest of the current epoch, and takes the checkpoint that is due after it.
pub(super) fn run_epoch(run: &mut Run<'_>, is_last: bool) -> Result<()> {
    let Run { trainer, context, setup, state, dump, .. } = run;
    let (context, RunContext { desc, program, dist, cancel, .. }) = (&*context, &*context);
    let (options, training) = (&desc.trainer, setup.mode == Mode::Train);
    let is_dumped = is_last || desc.dump.as_ref().is_some_and(|it| it.epochs == DumpEpochs::All);
    let worker = match options.worker_name() {
        // Only `sync` can fetch other ranks' rows. Training has refused Hogwild by now.
        "hogwild" if dist.comm.has_peers() => "sync",
        worker => worker,
    };
    let settings = Epoch {
        number: state.progress.epoch,
        kind: trainer.workers.get(worker)?,
        step: StepSize::fixed(state.progress.batches_per_step),
        staleness: options.staleness,
        hogwild: HogwildOptions {
            plain: options.plain_hogwild,
            deterministic: options.deterministic,
        },
        probes: &if training { Probes::new(program) } else { Probes::default() },
        batch_size: desc.dataset.batch_size,
        dump: if is_dumped { setup.outputs.values.dump.as_ref().zip(dump.as_ref()) } else { None },
        fetch: &setup.outputs.values.fetch,
        on_batch: &trainer.on_batch,
        thread_barrier: options.thread_barrier,
        profiled: options.debug,
        comm: &dist.comm,
        cancel,
    };
    let scopes = trainer.scopes.as_mut().expect("the steps of a run come in order");
    let ((main, held_out), started) = (trainer.datasets.both(), Instant::now());
    let observer = first_epoch_observer(desc, main, &state.progress, training)?;
    let (observer, dump, base) = (observer.as_ref(), dump.as_ref(), &mut trainer.base);
    let mut epoch = EpochLoop { context, state, held_out, observer, dump, base, started };

    let all_ranks_read = scopes.all_read();
    epoch.state.progress.shuffles = main.shuffles();
    let pass = dist.reads().then(|| main.open(settings.number, cancel)).transpose()?;
    let pass = pass.map(|pass| pass.observed_by(observer));
    let mut workers = EpochRun::new(&settings, pass.as_ref(), scopes);
    epoch.seek(&mut workers)?;
    if training {
        trainer.weights = Weights::Trained;
    }
    if epoch.state.checkpoints.is_some() {
        trainer.cancel.allow_checkpoint();
    }
    epoch.run_segments(&mut workers, &setup.steps)?;
    let mut totals = workers.finish(epoch.state.report.stopped_early)?;
    drop(pass);

    epoch.flush(settings.dump.is_some(), is_last, training)?;
    if trainer.follows { epoch.collect_inputs() } else { epoch.check_inputs(main) }?;
    if training {
        trainer.inputs = epoch.state.progress.inputs.clone();
        context.check_replicas(&format!("after epoch {}", settings.number + 1))?;
    }
    if !all_ranks_read {
        totals.tally = context.all_gather("the counting of rows", &totals.tally)?.swap_remove(0);
    }
    epoch.state.progress.shuffles = main.shuffles();
    epoch.finish(totals)
}

/// Later epochs have the same rows, and a forward-only run profiles them only to compare them.
fn first_epoch_observer(
    desc: &TrainerDesc,
    rows: &Dataset,
    progress: &Progress,
    training: bool,
) -> Result<Option<Observer>> {
    if progress.epoch > 0 {
        return Ok(None);
    }
    let observer = inputs::observer(desc, rows.schema(), &progress.inputs.before)?;
    Ok(observer.filter(|observer| training || observer.compares()))
}

/// What the segments of an epoch and the pauses between them work with.
struct EpochLoop<'a> {
    context: &'a RunContext,
    state: &'a mut RunState,
    held_out: Option<&'a mut Dataset>,
    observer: Option<&'a Observer>,
    dump: Option<&'a Dump>,
    base: &'a mut Option<DeltaBase>,
    /// The start of the training time that is not yet in `progress.seconds`. That time runs from
    /// the first read to the last byte of the dump, without evaluations and checkpoints.
    started: Instant,
}

impl EpochLoop<'_> {
    /// Skips the steps that a resumed run has already taken.
    fn seek(&mut self, workers: &mut EpochRun<'_, '_>) -> Result<()> {
        let progress = &mut self.state.progress;
        if progress.steps > 0 {
            workers.resume(progress.steps, &progress.so_far)?;
            self.started = Instant::now();
        } else {
            progress.epoch_start = progress.seconds;
        }
        Ok(())
    }

    /// Alternates segments and pauses, until the data ends or training stops early.
    fn run_segments(
        &mut self,
        workers: &mut EpochRun<'_, '_>,
        schedule: &StepSchedule,
    ) -> Result<()> {
        while !self.state.report.stopped_early {
            let stops = self.state.monitor.next_stops(self.state.progress.batches);
            let ended = self.run_segment(workers, schedule, stops[0].min(stops[1]))?;
            let [window_is_due, eval_is_due] =
                stops.map(|stop| stop < u64::MAX && self.state.progress.batches >= stop);
            if self.state.monitor.has_history() && (window_is_due || eval_is_due || ended) {
                self.end_window(workers, ended)?;
            }
            if ended {
                break;
            }
            self.count_time();
            if eval_is_due {
                self.evaluate()?;
            }
            if self.checkpoint_is_due()? {
                self.save_checkpoint(Some(workers))?;
            }
            self.started = Instant::now();
        }
        Ok(())
    }

    /// Runs the workers up to the batch `stop` at most. Returns whether the data has ended.
    fn run_segment(
        &mut self,
        workers: &mut EpochRun<'_, '_>,
        schedule: &StepSchedule,
        stop: u64,
    ) -> Result<bool> {
        let RunState { progress, checkpoints, .. } = self.state;
        let (step, steps_at_this_size) = schedule.next(progress, self.context.root.updates());
        workers.resize_steps(step);
        let (size, steps_before) = (step.batches as u64, workers.steps());
        let until_checkpoint = checkpoints.as_ref().map_or(u64::MAX, |it| it.batches_left());
        let batches = until_checkpoint.min(stop - progress.batches);
        let wants_pause = || checkpoints.as_ref().is_some_and(CheckpointWriter::wants_pause);
        let ended = workers.run(steps_at_this_size.min(batches.div_ceil(size)), &wants_pause)?;

        workers.collect_health(&mut progress.health[0]);
        workers.collect_update_stats(&mut progress.update_stats);
        (progress.batches_per_step, progress.steps) = (step.batches, workers.steps());
        let batches = (progress.steps - steps_before).saturating_mul(size);
        progress.batches = progress.batches.saturating_add(batches);
        if let Some(checkpoints) = checkpoints {
            checkpoints.count_batches(batches);
        }
        Ok(ended)
    }

    fn count_time(&mut self) {
        let since = std::mem::replace(&mut self.started, Instant::now());
        self.state.progress.seconds += since.elapsed().as_secs_f64();
    }

    /// Records the metrics of the batches since the last point on the charts.
    fn end_window(&mut self, workers: &mut EpochRun<'_, '_>, ends_epoch: bool) -> Result<()> {
        self.count_time();
        let mut window = workers.close_window()?;
        if let Some(checkpoints) = &mut self.state.checkpoints {
            checkpoints.statistics.end_window(&mut window, ends_epoch);
        }
        self.state.monitor.end_window(window, &mut self.state.progress, self.context)
    }

    fn evaluate(&mut self) -> Result<()> {
        self.collect_inputs()?;
        let (state, context) = (&mut *self.state, self.context);
        let Some(mut evaluation) = state.evaluate(self.held_out.as_deref_mut(), context)? else {
            return Ok(());
        };
        tracing::info!("eval at batch {}: {}", state.progress.batches, evaluation.metrics);
        state.report.stopped_early =
            state.monitor.add_evaluation(&mut evaluation, &mut state.progress, context)?;
        (state.report.eval, state.eval_warnings) = (Some(evaluation.metrics), evaluation.warnings);
        Ok(())
    }

    fn checkpoint_is_due(&mut self) -> Result<bool> {
        let RunState { progress, checkpoints: Some(checkpoints), report, .. } = self.state else {
            return Ok(false);
        };
        Ok((report.stopped_early && checkpoints.saves_at_end())
            || checkpoints.is_due(progress, self.context)?)
    }

    /// Within an epoch it needs the `workers`, which know the position and the metrics so far.
    fn save_checkpoint(&mut self, workers: Option<&mut EpochRun<'_, '_>>) -> Result<()> {
        if workers.is_some() {
            self.collect_inputs()?;
        }
        let RunState { progress, checkpoints: Some(checkpoints), monitor, .. } = self.state else {
            return Ok(());
        };
        if let Some(workers) = workers {
            checkpoints.record(workers, progress, self.context)?;
        }
        let started = Instant::now();
        checkpoints.save(progress, self.dump, self.base, self.context)?;
        monitor.saving_seconds += started.elapsed().as_secs_f64();
        Ok(())
    }

    /// Waits for the epoch's transfers and dump lines, and lets the tables do their end-of-epoch
    /// work. All of this counts as training time.
    fn flush(&mut self, is_dumped: bool, is_last: bool, training: bool) -> Result<()> {
        self.context.dist.transfers.drain()?;
        if is_dumped && let Some(dump) = self.dump {
            dump.end_epoch()?;
            if is_last {
                dump.end_segment()?;
            }
        }
        if training {
            self.context.root.end_epoch()?;
        }
        self.count_time();
        Ok(())
    }

    fn collect_inputs(&mut self) -> Result<()> {
        let Some(observer) = self.observer else { return Ok(()) };
        inputs::collect(observer, &mut self.state.progress.inputs.run, self.context)
    }

    /// Compares the epoch's rows with those that the weights had been trained on.
    fn check_inputs(&mut self, rows: &Dataset) -> Result<()> {
        let Some(observer) = self.observer else { return Ok(()) };
        self.collect_inputs()?;
        let RunState { progress, report, .. } = self.state;
        let (seen, cancel) = (&progress.inputs.run, &self.context.cancel);
        report.warnings = inputs::warnings("the dataset", observer, seen, rows, cancel);
        enforce_strict(self.context.desc.trainer.strict, &report.warnings)
    }

    /// Adds the epoch's totals to the progress and the history, and saves any checkpoint due.
    fn finish(mut self, mut totals: EpochTotals) -> Result<()> {
        let RunState { progress, monitor, report, .. } = self.state;
        progress.tally.add(&totals.tally);
        if self.context.program.loss().is_some() {
            progress.sampled_out += totals.rows_used.saturating_sub(totals.stats.rows());
        }
        progress.so_far.stats = totals.stats.to_words();
        progress.so_far.rows_used = totals.rows_used;
        progress.epoch_ended = true;
        monitor.end_epoch(&mut totals.stats, progress, self.context)?;
        if let Some(profile) = totals.profile {
            report.profile.get_or_insert_default().add(profile.into_stages());
        }
        // A run that has stopped early saved its checkpoint when it stopped.
        if !report.stopped_early && self.checkpoint_is_due()? {
            self.save_checkpoint(None)?;
        }
        Ok(())
    }
}
