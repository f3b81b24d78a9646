//! A run's epochs, and the pauses in them.

use std::time::Instant;

use oxteam_engine::Stats;
use oxteam_workers::{Crew, Epoch, EpochRun, Segment, SoFar};

use super::evaluation;
use super::run::Run;
use crate::checkpoint::{Keeper, Progress, Snapshot};
use crate::trainer::Weights;
use crate::{DumpEpochs, EpochEvent, ErrorKind, Metrics, MultiTrainer, Result};

impl Run<'_> {
    pub fn run_epochs(&mut self) -> Result<()> {
        loop {
            let (epoch, before) = (self.progress.epoch, self.progress.seconds);
            let last = epoch + 1 == self.setup.epochs;
            if !self.progress.epoch_ended {
                self.run_epoch(last)?;
            }
            let (SoFar { stats, rows_used, .. }, program) =
                (&self.progress.so_far, &self.trainer.program);
            self.report.train =
                Metrics::new(*rows_used, &mut Stats::from_words(program, stats), program);
            // An evaluation that fails on one rank ends the others' calls, so the results go first.
            if last && self.trainer.job.team.has_peers() {
                self.finish_outputs()?;
            }
            self.report.eval =
                match evaluation::run(self.trainer, &mut self.eval_scopes, epoch, &self.cancel) {
                    Err(error) if last && error.kind() != ErrorKind::Cancelled => {
                        self.late_error = Some(error);
                        return Ok(());
                    }
                    outcome => outcome?,
                };
            let (train, eval, seconds) =
                (&self.report.train, self.report.eval.as_ref(), self.progress.seconds - before);
            let event = EpochEvent { epoch, seconds, train, eval, root: &self.trainer.root };
            self.trainer.on_epoch.iter_mut().try_for_each(|callback| callback(&event))?;
            self.cancel.check()?;
            if last {
                return Ok(());
            }
            let progress = &mut self.progress;
            (progress.epoch, progress.epoch_ended, progress.steps, progress.so_far) =
                (epoch + 1, false, 0, SoFar::default());
        }
    }

    /// From where the progress stands. The clock runs from the first read to the last dump byte,
    /// and stops for checkpoints.
    fn run_epoch(&mut self, last: bool) -> Result<()> {
        let Self { trainer, setup, cancel, dump: open_dump, progress, keeper, report, .. } = self;
        let MultiTrainer {
            desc,
            root,
            datasets,
            job,
            scopes,
            workers,
            on_batch,
            base,
            weights,
            cancel: handle,
            ..
        } = &mut **trainer;
        let (options, team, training) = (&desc.trainer, &job.team, setup.plan.is_training());
        let dumped = last || desc.dump.as_ref().is_some_and(|dump| dump.epochs == DumpEpochs::All);
        let dump = setup
            .outputs
            .dump
            .as_ref()
            .map(|(tap, _)| tap)
            .zip(open_dump.as_ref())
            .filter(|_| dumped);
        let epoch = Epoch {
            number: progress.epoch,
            dump,
            fetch: Some(&setup.outputs.fetch),
            on_batch,
            thread_barrier: options.thread_barrier,
            profiled: options.debug,
            team,
            cancel,
        };
        let mut crew = Crew {
            workers: scopes.len(),
            batches_per_step: progress.batches_per_step,
            first_step: progress.steps,
            batch_size: desc.dataset.batch_size,
            training,
            team,
            cancel,
        };
        let make_workers =
            workers.get(if team.has_peers() { "sync" } else { options.worker_name() })?;
        let mut pause = |keeper: &mut Option<Keeper>, progress: &mut Progress| {
            let (dump, rejects) = (open_dump.as_ref(), datasets.rejects.as_deref());
            let snapshot = Snapshot { desc, root, job, dump, rejects, base, cancel };
            keeper.as_mut().map_or(Ok(()), |keeper| keeper.pause(progress, snapshot))
        };

        let mut started = Instant::now();
        progress.shuffles = datasets.main.shuffles();
        let pass = datasets.main.open(progress.epoch, cancel)?;
        let mut run = EpochRun::new(&epoch, &pass, scopes);
        if progress.steps > 0 {
            run.resume(progress.steps * Segment::whole(&crew).own_batches, &progress.so_far)?;
            started = Instant::now();
        }
        if training {
            *weights = Weights::Trained;
            keeper.iter().for_each(|_| handle.allow_checkpoint());
        }
        loop {
            let wants_pause = || keeper.as_ref().is_some_and(Keeper::wants_pause);
            let steps = keeper.as_ref().map_or(u64::MAX, |keeper| keeper.steps_left(progress));
            let segment = Segment::new(&crew, steps, setup.most_workers, &wants_pause);
            let (ended, end) = (run.run(&segment, make_workers(&crew))?, segment.end());
            keeper.iter_mut().for_each(|keeper| keeper.count(end - progress.steps, progress));
            (progress.steps, crew.first_step) = (end, end);
            if ended {
                break;
            }
            progress.so_far = run.so_far()?;
            progress.seconds += started.elapsed().as_secs_f64();
            pause(keeper, progress)?;
            started = Instant::now();
        }
        let mut totals = run.finish()?;
        drop(pass);
        job.transfers.drain()?;
        if let Some((_, dump)) = dump {
            dump.end_epoch()?;
            last.then(|| dump.end_segment()).transpose()?;
        }
        progress.seconds += started.elapsed().as_secs_f64();

        if training {
            team.check_replicas(root, &format!("after epoch {}", progress.epoch + 1), cancel)?;
        }
        progress.tally.add(&totals.tally);
        (progress.so_far.stats, progress.so_far.rows_used) =
            (totals.stats.to_words(), totals.rows_used);
        (progress.epoch_ended, progress.shuffles) = (true, datasets.main.shuffles());
        match (&mut report.profile, totals.profile) {
            (Some(earlier), Some(profile)) => earlier.merge(&profile),
            (none, profile) => *none = profile,
        }
        pause(keeper, progress)
    }
}
