//! A run from start to end: it opens its outputs, loops over the epochs, and makes its report.

use std::path::PathBuf;
use std::time::Instant;

use oxteam_base::{Error, ErrorKind, Result, catch_panic};
use oxteam_collective::Group;
use oxteam_dataset::{Dataset, Rejects};
use oxteam_dump::{Destination, Dump, PartState};
use oxteam_engine::Stats;
use oxteam_workers::{Profile, WorkerScopes};

use super::Mode;
use super::diagnosis::{diagnose_model, diagnose_retrieval};
use super::epoch::run_epoch;
use super::evaluation::{Evaluation, new_eval_scopes, test_last_items};
use super::monitor::TrainingMonitor;
use super::setup::Setup;
use crate::config::write_resolved;
use crate::report::{EpochEvent, History, Metrics, Report, enforce_strict};
use crate::store::{CheckpointDir, Progress};
use crate::trainer::checkpoint_writer::CheckpointWriter;
use crate::trainer::gate::Gate;
use crate::trainer::rejects::open_rejects;
use crate::trainer::{MultiTrainer, ResumePoint, RunContext};

/// The run behind the public steps. Dropping it ends the run.
pub(super) struct Run<'a> {
    pub trainer: &'a mut MultiTrainer,
    pub context: RunContext,
    pub setup: Setup,
    pub dump: Option<Dump>,
    pub state: RunState,
    /// An error of the last evaluation. It is returned only once the outputs are finished.
    late_error: Option<Error>,
    outputs_finished: bool,
    finished: bool,
}

/// The parts of a run that change in the pauses of an epoch.
pub(super) struct RunState {
    pub progress: Progress,
    /// `None` in a run that cannot take checkpoints.
    pub checkpoints: Option<CheckpointWriter>,
    pub monitor: TrainingMonitor,
    pub report: Report,
    eval_scopes: Option<WorkerScopes>,
    /// The latest evaluation's warnings about its columns.
    pub eval_warnings: Vec<String>,
}

impl RunState {
    fn is_best_saved(&self) -> bool {
        self.monitor.stopping.is_some() && self.progress.best.is_some()
    }

    /// The gate that the last weights must pass to be saved. A saved best model has passed already.
    fn last_gate(&self) -> Option<&Gate> {
        self.monitor.gate.as_ref().filter(|_| !self.is_best_saved())
    }

    /// `None` if the run has nothing to evaluate on.
    pub fn evaluate(
        &mut self,
        rows: Option<&mut Dataset>,
        context: &RunContext,
    ) -> Result<Option<Evaluation>> {
        let Some((rows, scopes)) = rows.zip(self.eval_scopes.as_mut()) else { return Ok(None) };
        Evaluation::run(rows, scopes, self.progress.epoch, &self.progress.inputs, &[], context)
            .map(Some)
    }
}

impl<'a> Run<'a> {
    pub fn new(
        trainer: &'a mut MultiTrainer,
        context: RunContext,
        (mut setup, mut progress, checkpoints): (Setup, Progress, Option<CheckpointWriter>),
    ) -> Self {
        let workers =
            setup.readers.iter().sum::<usize>().max(progress.batches_per_step.min(1 << 20));
        let monitor = match setup.mode {
            Mode::Train => TrainingMonitor::new(&context.desc, &mut setup.outputs, workers),
            Mode::Infer => TrainingMonitor::default(),
        };
        progress.window_start.get_or_insert(progress.seconds);
        let (report, eval_warnings) = (Report::default(), Vec::new());
        let state =
            RunState { progress, checkpoints, monitor, report, eval_scopes: None, eval_warnings };
        Self {
            trainer,
            context,
            setup,
            dump: None,
            state,
            late_error: None,
            outputs_finished: false,
            finished: false,
        }
    }

    /// Takes one of the public steps, and tells any other ranks if it fails.
    pub fn step<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = catch_panic(|| step(self));
        self.context.dist.propagate(outcome)
    }

    pub fn make_scopes(&mut self) -> Result<()> {
        let (Setup { plans, readers, mode, .. }, trainer) = (&self.setup, &mut *self.trainer);
        // The last run's scopes go first, so that both are never in memory at once.
        trainer.scopes = None;
        trainer.scopes = Some(trainer.stages.new_scopes(&trainer.root, plans, readers)?);
        self.state.eval_scopes = new_eval_scopes(trainer, *mode, readers)?;
        Ok(())
    }

    pub fn open_outputs(&mut self) -> Result<()> {
        let RunContext { desc, dist, cancel, .. } = &self.context;
        cancel.check()?;
        let training = self.setup.mode == Mode::Train;
        let resumed = if training { self.trainer.resume_point.take() } else { None };
        if training && dist.is_rank_zero() {
            let taken = self.trainer.output_folder.take_over(&desc.trainer, resumed.is_some());
            taken.map_err(|error| desc.annotate(error))?;
            // The dump is about to be cut back to before these, so repairing them would be no use.
            for path in resumed.iter().flat_map(|point| &point.damaged) {
                CheckpointDir::mark_damaged(path, &self.context.storage)?;
            }
        }
        let storage = &self.context.storage;
        let claims =
            dist.comm.share("the claiming of the output folder", storage.claim_id(), cancel)?;
        if let Some(mirror) = &self.context.mirror {
            mirror.share_claim(&claims[0]);
            mirror.open();
        }
        if dist.reads() {
            let output = self.trainer.output_folder.local(&desc.trainer);
            let lengths = resumed.is_some().then_some(&self.state.progress.rejects[..]);
            open_rejects(&self.trainer.datasets, (desc, output), dist.file_ranks, lengths)?;
        }
        // Whatever is saved from now on has the log's catalogue.
        self.trainer.datasets.main.pasts(cancel)?;
        self.open_dump(resumed.as_ref())?;
        self.open_history(resumed.is_some())?;
        if let Some(checkpoints) = &mut self.state.checkpoints {
            checkpoints.restart_periods();
        }
        Ok(())
    }

    fn open_dump(&mut self, resumed: Option<&ResumePoint>) -> Result<()> {
        let RunContext { desc, dist, cancel, .. } = &self.context;
        let (Some(dump), Some(path)) = (&desc.dump, &self.setup.outputs.dump_path) else {
            return Ok(());
        };
        let (ranks, inputs) = (dist.file_ranks, &self.trainer.datasets.inputs());
        let to = Destination { path, ranks, storage: &desc.storage, inputs };
        let kept = resumed.and_then(|point| point.kept_dump(dump, self.setup.epochs));
        let open = |readers: &Group| {
            let own = match kept {
                Some(all) if all.len() == readers.size() => Some(all[readers.rank()].clone()),
                Some(all) => Some(ranks.parts_to_resume(dump, &all.concat())?),
                None => None,
            };
            dist.clear_dump(dump, &to, &kept.unwrap_or_default().concat(), cancel)?;
            Dump::open(dump, &to, own.as_deref(), cancel)
        };
        if let Some(readers) = &dist.readers {
            self.dump = Some(open(&readers.group).map_err(|error| desc.annotate(error))?);
        }
        if kept.is_none() {
            let own = self.dump.as_ref().map(|dump| dump.first_states().to_vec());
            let all = self.context.all_gather("the opening of the dump", &own)?;
            self.state.progress.first_dump = all.into_iter().flatten().collect();
        }
        Ok(())
    }

    /// On rank 0, writes the resolved config and, in training, opens `metrics.jsonl`.
    fn open_history(&mut self, is_resumed: bool) -> Result<()> {
        let RunContext { desc, dist, .. } = &self.context;
        let is_first = dist.is_rank_zero() && dist.file_ranks.rank == 0;
        let folder = self.trainer.output_folder.local(&desc.trainer);
        let (true, Some(folder)) = (is_first, folder) else { return Ok(()) };
        if self.setup.mode == Mode::Infer {
            // The folder of a trained model keeps its training's config, and may be read-only.
            let name = if self.context.has_model()? { "infer-config" } else { "config" };
            write_resolved(desc, folder, name).unwrap_or_else(|error| tracing::warn!("{error}"));
            return Ok(());
        }
        write_resolved(desc, folder, "config")?;
        let RunState { progress, monitor, .. } = &mut self.state;
        let kept = if is_resumed { progress.records } else { self.trainer.records_so_far };
        let history = History::open(folder, kept, desc.trainer.resume)?;
        progress.records = monitor.history.insert(history).count;
        self.context.push_outputs()
    }

    pub fn run_epochs(&mut self) -> Result<()> {
        self.state.monitor.set_rates(&self.state.progress, &self.context);
        self.state.report.stopped_early = self.state.monitor.should_stop(&self.state.progress);
        loop {
            let Progress { epoch, epoch_ended, seconds: seconds_before, .. } = self.state.progress;
            let is_last = epoch + 1 == self.setup.epochs;
            if !epoch_ended {
                run_epoch(self, is_last)?;
            }
            let (so_far, program) = (&self.state.progress.so_far, &self.context.program);
            let mut stats = Stats::from_words(program, &so_far.stats);
            self.state.report.train = Metrics::new(so_far.rows_used, &mut stats, program);
            // An evaluation that fails on one rank fails on all, so the model is saved first.
            if is_last
                && self.context.dist.comm.has_peers()
                && self.state.monitor.stopping.is_none()
                && self.state.monitor.gate.is_none()
            {
                self.finish_outputs()?;
            }
            self.evaluate_after_epoch(is_last)?;
            if self.late_error.is_some() {
                return Ok(());
            }

            let RunState { progress, report, .. } = &mut self.state;
            let (train, eval, seconds) =
                (&report.train, report.eval.as_ref(), progress.seconds - seconds_before);
            let event = EpochEvent { epoch, seconds, train, eval, root: &self.context.root };
            self.trainer.on_epoch.iter_mut().try_for_each(|callback| callback(&event))?;
            self.context.cancel.check()?;
            if is_last || report.stopped_early {
                return Ok(());
            }
            progress.start_next_epoch();
        }
    }

    fn evaluate_after_epoch(&mut self, is_last: bool) -> Result<()> {
        let (state, context) = (&mut self.state, &self.context);
        // The evaluation that has stopped the run was of these very weights.
        if state.report.stopped_early && state.report.eval.is_some() {
            return Ok(());
        }
        let outcome = state.evaluate(self.trainer.datasets.both().1, context).transpose();
        let Some(outcome) = outcome else { return Ok(()) };
        let strict = context.desc.trainer.strict;
        let mut evaluation =
            match outcome.and_then(|it| enforce_strict(strict, &it.warnings).map(|()| it)) {
                Err(error) if is_last && error.kind() != ErrorKind::Cancelled => {
                    self.late_error = Some(error);
                    return Ok(());
                }
                outcome => outcome?,
            };
        let RunState { progress, checkpoints, monitor, report, .. } = state;
        if !report.stopped_early {
            let stops = monitor.add_evaluation(&mut evaluation, progress, context)?;
            report.stopped_early = stops && !is_last;
            if report.stopped_early
                && let Some(checkpoints) = checkpoints
                && checkpoints.saves_at_end()
            {
                checkpoints.save(progress, self.dump.as_ref(), &mut self.trainer.base, context)?;
            }
        }
        (report.eval, state.eval_warnings) =
            (Some(evaluation.metrics), [evaluation.warnings, evaluation.notes].concat());
        Ok(())
    }

    /// Saves the model and completes the dump, each even if the other fails. It ends with an
    /// exchange, so no rank goes on before all have finished their dumps.
    fn finish_outputs(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.outputs_finished, true) {
            return Ok(());
        }
        if let Some((gate, metrics)) = self.state.last_gate().zip(self.state.report.eval.as_ref()) {
            let refusal = |why| Error::data(format!("the model does not pass eval.gate: {why}"));
            self.late_error = self.late_error.take().or(gate.objection(metrics).map(refusal));
        }
        let saves = !self.state.is_best_saved() && !self.is_refused();
        let (RunState { progress, monitor, report, .. }, started) =
            (&mut self.state, Instant::now());
        let saved = match &self.setup.outputs.model_path {
            Some(path) if saves => self.trainer.save_inference_model(path),
            _ => Ok(()),
        };
        monitor.saving_seconds += started.elapsed().as_secs_f64();
        self.context.storage.check_claim()?;
        let dumped = self.dump.take().map_or(Ok(Vec::new()), Dump::finish);
        let lines = |files: &[PartState]| files.iter().map(|file| file.lines).sum::<u64>();
        let own = (lines(&saved.and(dumped)?), progress.seconds);
        let all = self.context.all_gather("the end of the run", &own)?;
        let total: u64 = all.iter().map(|(lines, _)| lines).sum();
        report.dump_lines = total.saturating_sub(lines(&progress.first_dump.concat()));
        report.seconds = all.iter().map(|(_, seconds)| *seconds).fold(0.0, f64::max);
        Ok(())
    }

    /// The last weights have not passed their gate, or could not be evaluated for it.
    fn is_refused(&self) -> bool {
        self.state.last_gate().is_some() && self.late_error.is_some()
    }

    pub fn finalize(&mut self) -> Result<Report> {
        self.context.cancel.check()?;
        self.finish_outputs()?;
        let is_refused = self.is_refused();
        if let Some(error) = self.late_error.take() {
            return Err(match &self.setup.outputs.model_path {
                Some(path) if is_refused => {
                    error.context(format!("no model is saved, and {} is as it was", path.display()))
                }
                Some(path) if error.kind() != ErrorKind::Collective => {
                    error.context(format!("the model is saved in {}", path.display()))
                }
                _ => error,
            });
        }
        let mut report = self.take_report()?;
        report.test = self.test()?;
        report.rejects_path = self.first_rejects_path(report.rows_skipped)?;
        self.add_warnings(&mut report)?;

        let RunState { progress, monitor, .. } = &mut self.state;
        let how = if report.stopped_early { "Stopped early" } else { "Finished" };
        let status =
            format!("{how} at batch {}, in epoch {}.", progress.batches, progress.epoch + 1);
        report.page_path =
            monitor.write_page(&status, progress, &self.context.desc, Some(&report))?;
        self.push_last_outputs(&mut report)?;
        self.finished = true;
        Ok(report)
    }

    /// Uploads a remote output folder's small files, and makes the report name them there.
    fn push_last_outputs(&self, report: &mut Report) -> Result<()> {
        let Some(mirror) = &self.context.mirror else { return Ok(()) };
        for path in [&mut report.page_path, &mut report.rejects_path] {
            *path = path.take().map(|path| mirror.remote_path(path));
        }
        match mirror.push() {
            // A trained model's folder may be read-only, and then only the config is lost.
            Err(error) if self.setup.mode == Mode::Infer && report.rows_skipped == 0 => {
                tracing::warn!("{error}");
            }
            pushed => pushed?,
        }
        self.context.all_gather("the uploading of the last files", &()).map(drop)
    }

    fn test(&mut self) -> Result<Option<Metrics>> {
        let Self { trainer, context, setup, state, .. } = self;
        if setup.mode != Mode::Train || !context.desc.holds_last_items() {
            return Ok(None);
        }
        state.eval_scopes = None;
        let has_gone_on = state.progress.best.as_ref().is_some_and(|(_, since)| *since > 0);
        let best = setup.outputs.model_path.as_deref().filter(|_| has_gone_on);
        let test = test_last_items(trainer, best, &setup.readers, context)?;
        if state.eval_warnings.is_empty() {
            state.eval_warnings = test.notes;
        }
        Ok(Some(test.metrics))
    }

    /// The report, completed with the run's totals and paths.
    fn take_report(&mut self) -> Result<Report> {
        let RunState { progress, checkpoints, monitor, report, .. } = &mut self.state;
        // A resumed run may have dropped `eval.patience`, and then the last model is the saved one.
        if monitor.stopping.is_none() {
            progress.best = None;
        }
        if self.context.stages.partition.is_split()
            && let Some(own) = report.profile.take()
        {
            let all = self.context.all_gather("the profiles of the stages", &own.into_stages())?;
            report.profile.insert(Profile::default()).add(all.into_iter().flatten());
        }
        let Progress { tally, sampled_out, best, .. } = &*progress;
        Ok(Report {
            rows_read: tally.read,
            rows_used: tally.used - sampled_out,
            rows_skipped: tally.skipped(),
            skipped_by_reason: tally.skipped_by_reason.clone(),
            joins: tally.joins.clone(),
            rows_sampled_out: *sampled_out,
            rows_per_s: tally.used as f64 / report.seconds,
            best: best.as_ref().map(|(record, _)| record.to_metrics()),
            dump_path: self.setup.outputs.dump_path.clone(),
            model_path: self.setup.outputs.model_path.clone(),
            checkpoint_path: checkpoints.take().and_then(|checkpoints| checkpoints.newest),
            ..std::mem::take(report)
        })
    }

    /// The file of bad rows of the first rank that has written one.
    fn first_rejects_path(&self, rows_skipped: u64) -> Result<Option<PathBuf>> {
        let rejects = self.trainer.datasets.rejects.as_deref();
        if rows_skipped > 0 && rejects.is_none() && self.context.dist.reads() {
            tracing::warn!(
                "the bad rows were not kept; to keep them, set dataset.rejects or trainer.output"
            );
        }
        let own = rejects.filter(|file| file.written().is_some()).map(Rejects::name);
        let first =
            self.context.all_gather("the naming of rejects", &own)?.into_iter().flatten().next();
        Ok(rejects.zip(first).map(|(own, name)| own.path().with_file_name(name)))
    }

    /// Adds the warnings about the evaluation's rows, the model and its metrics, and logs them all.
    fn add_warnings(&mut self, report: &mut Report) -> Result<()> {
        let (progress, program) = (&self.state.progress, &self.context.program);
        report.warnings.append(&mut self.state.eval_warnings);
        if self.setup.mode == Mode::Train && !self.trainer.follows {
            let workers = self.setup.readers.iter().sum();
            let found = diagnose_model(progress, report, workers, &self.context)?;
            report.warnings.extend(found.or_else(|| diagnose_retrieval(report, program)));
        }
        for name in
            Stats::from_words(program, &progress.so_far.stats).areas_with_soft_labels(program)
        {
            report.warnings.push(format!(
                "metric `{name}` has labels between 0 and 1, and counts a label y as y of a positive and 1 - y of a negative, so even a perfect model scores below 1; for the usual figure, give it labels of 0 and 1"
            ));
        }
        self.context.warn(&report.warnings);
        Ok(())
    }
}

impl Drop for Run<'_> {
    /// Cancels the run before the dump is dropped, which wakes any writer that it would wait for.
    fn drop(&mut self) {
        if !self.finished {
            let cause = Error::new(ErrorKind::Cancelled, "its run was dropped before the end");
            self.context.dist.fail(&cause);
            self.context.mirror.iter().for_each(|mirror| mirror.push_after_failure());
        }
        if self.setup.mode == Mode::Train {
            self.trainer.batches_so_far = self.state.progress.batches;
            if let Some(history) = self.state.monitor.history.take() {
                self.trainer.records_so_far = history.count;
            }
        }
        self.trainer.end_run();
    }
}
