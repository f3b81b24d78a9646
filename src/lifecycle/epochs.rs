//! A run's epochs, and the pauses in them.

use std::time::Instant;

use oxteam_engine::Stats;
use oxteam_workers::{Epoch, EpochRun, SoFar};

use super::run::Run;
use super::{Mode, evaluation};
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
                match evaluation::run(self.trainer, self.eval_line.as_mut(), epoch, &self.cancel) {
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
            line,
            stages,
            workers,
            on_batch,
            base,
            weights,
            cancel: handle,
            ..
        } = &mut **trainer;
        let (options, team, training) = (&desc.trainer, &*job.team, setup.mode == Mode::Train);
        let line = line.as_mut().expect("the steps of a run come in order");
        let dumped = last || desc.dump.as_ref().is_some_and(|dump| dump.epochs == DumpEpochs::All);
        let dump = setup.outputs.taps.dump.as_ref().zip(open_dump.as_ref()).filter(|_| dumped);
        let kind = match options.worker_name() {
            "hogwild" if team.has_peers() => "sync",
            kind => kind,
        };
        let epoch = Epoch {
            number: progress.epoch,
            kind: workers.get(kind)?,
            batches_per_step: progress.batches_per_step,
            staleness: options.staleness,
            batch_size: desc.dataset.batch_size,
            dump,
            fetch: &setup.outputs.taps.fetch,
            on_batch,
            thread_barrier: options.thread_barrier,
            profiled: options.debug,
            team,
            cancel,
        };
        let all_read = line.all_read();
        let mut pause = |keeper: &mut Option<Keeper>, progress: &mut Progress| {
            let (dump, rejects) = (open_dump.as_ref(), datasets.rejects.as_deref());
            let snapshot = Snapshot { desc, root, job, stages, dump, rejects, base, cancel };
            keeper.as_mut().map_or(Ok(()), |keeper| keeper.pause(progress, snapshot))
        };

        let mut started = Instant::now();
        progress.shuffles = datasets.main.shuffles();
        let pass = job.reads().then(|| datasets.main.open(progress.epoch, cancel)).transpose()?;
        let mut run = EpochRun::new(&epoch, pass.as_ref(), line);
        if progress.steps > 0 {
            run.resume(progress.steps, &progress.so_far)?;
            started = Instant::now();
        }
        if training {
            *weights = Weights::Trained;
            keeper.iter().for_each(|_| handle.allow_checkpoint());
        }
        loop {
            let wants_pause = || keeper.as_ref().is_some_and(Keeper::wants_pause);
            let steps = keeper.as_ref().map_or(u64::MAX, |keeper| keeper.steps_left(progress));
            let ended = run.run(steps, &wants_pause)?;
            keeper
                .iter_mut()
                .for_each(|keeper| keeper.count(run.steps() - progress.steps, progress));
            progress.steps = run.steps();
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
            stages.check_replicas(root, &format!("after epoch {}", progress.epoch + 1), cancel)?;
        }
        if !all_read {
            totals.tally =
                job.gather("the counting of rows", &totals.tally, cancel)?.swap_remove(0);
        }
        progress.tally.add(&totals.tally);
        (progress.so_far.stats, progress.so_far.rows_used) =
            (totals.stats.to_words(), totals.rows_used);
        (progress.epoch_ended, progress.shuffles) = (true, datasets.main.shuffles());
        if let Some(profile) = totals.profile {
            report.profile.get_or_insert_default().add(profile.into_stages());
        }
        pause(keeper, progress)
    }
}
