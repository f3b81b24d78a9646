//! A run in progress.

use std::sync::Arc;
use std::time::Instant;

use oxteam_base::{Cancel, IoContext, catch_panic};
use oxteam_dataset::Tally;
use oxteam_dump::{Destination, Dump};
use oxteam_engine::Plan;
use oxteam_workers::{Crew, Epoch, WorkerRegistry};

use super::Mode;
use super::setup::Setup;
use crate::trainer::Weights;
use crate::{DumpEpochs, EpochEvent, Error, Metrics, MultiTrainer, Report, Result, Scope};

pub(super) struct Run<'a> {
    trainer: &'a mut MultiTrainer,
    setup: Setup,
    cancel: Cancel,
    dump: Option<Dump>,
    eval_scopes: Vec<Scope>,
    tally: Tally,
    report: Report,
    /// The last evaluation's error. It waits until the finished training is safe on disk.
    late_error: Option<Error>,
    saved: bool,
    finished: bool,
}

impl<'a> Run<'a> {
    pub fn new(trainer: &'a mut MultiTrainer, setup: Setup) -> Self {
        Self {
            cancel: trainer.cancel.current(),
            trainer,
            setup,
            dump: None,
            eval_scopes: Vec::new(),
            tally: Tally::default(),
            report: Report::default(),
            late_error: None,
            saved: false,
            finished: false,
        }
    }

    /// Takes one of the steps, and tells any other ranks if it fails.
    pub fn step<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = catch_panic(|| step(self));
        self.trainer.job.watch(outcome)
    }

    pub fn make_scopes(&mut self) -> Result<()> {
        self.trainer.scopes.clear();
        self.trainer.scopes = new_scopes(self.trainer, &self.setup.plan)?;
        self.eval_scopes = new_eval_scopes(self.trainer, self.setup.mode)?;
        Ok(())
    }

    pub fn open_outputs(&mut self) -> Result<()> {
        self.cancel.check()?;
        let MultiTrainer { desc, datasets, job, .. } = &*self.trainer;
        if let Some(output) = self.setup.outputs.model_path.as_ref().and_then(|path| path.parent())
        {
            std::fs::create_dir_all(output).cannot("create the output folder", output)?;
        }
        if let (Some(dump), Some((_, path))) = (&desc.dump, &self.setup.outputs.dump) {
            let to = Destination {
                path,
                ranks: job.ranks,
                storage: &desc.storage,
                inputs: &datasets.inputs(),
            };
            let opened = job
                .clear_dump(dump, &to, &self.cancel)
                .and_then(|()| Dump::open(dump, &to, None, &self.cancel));
            self.dump = Some(opened.map_err(|error| desc.annotate(error))?);
        }
        Ok(())
    }

    pub fn run_epochs(&mut self) -> Result<()> {
        for epoch in 0..self.setup.epochs {
            let last = epoch + 1 == self.setup.epochs;
            let seconds = self.run_epoch(epoch, last)?;
            self.report.seconds += seconds;
            // An evaluation that fails on one rank leaves them no way to gather the tables.
            if last && self.trainer.job.team.has_peers() {
                self.save()?;
            }
            self.report.eval =
                match run_eval(self.trainer, &mut self.eval_scopes, epoch, &self.cancel) {
                    Err(error) if last && error.kind() != crate::ErrorKind::Cancelled => {
                        self.late_error = Some(error);
                        return Ok(());
                    }
                    outcome => outcome?,
                };
            let (train, eval) = (&self.report.train, self.report.eval.as_ref());
            let event = EpochEvent { epoch, seconds, train, eval, root: &self.trainer.root };
            self.trainer.on_epoch.iter_mut().try_for_each(|callback| callback(&event))?;
            self.cancel.check()?;
        }
        Ok(())
    }

    /// Returns the seconds from its first read to its last dump byte.
    fn run_epoch(&mut self, number: usize, last: bool) -> Result<f64> {
        let Self { trainer, setup, cancel, dump, tally, report, .. } = self;
        let options = &trainer.desc.trainer;
        let dumped =
            last || trainer.desc.dump.as_ref().is_some_and(|dump| dump.epochs == DumpEpochs::All);
        let dump =
            setup.outputs.dump.as_ref().map(|(tap, _)| tap).zip(dump.as_ref()).filter(|_| dumped);
        let crew = Crew {
            workers: trainer.scopes.len(),
            batches_per_step: setup.batches_per_step,
            batch_size: trainer.desc.dataset.batch_size,
            training: setup.plan.is_training(),
            team: &trainer.job.team,
            cancel,
        };
        let workers = trainer.workers.get(if crew.team.has_peers() {
            "sync"
        } else {
            options.worker_name()
        })?(&crew);
        let epoch = Epoch {
            number,
            dump,
            fetch: Some(&setup.outputs.fetch),
            on_batch: &trainer.on_batch,
            thread_barrier: options.thread_barrier,
            profiled: options.debug,
            team: crew.team,
            cancel,
        };

        let started = Instant::now();
        let mut totals = epoch.run(
            &trainer.datasets.main.open(number, cancel)?,
            workers,
            &mut trainer.scopes,
        )?;
        trainer.job.transfers.drain()?;
        if let Some((_, dump)) = dump {
            report.dump_lines = dump.end_epoch()?;
            if last {
                dump.end_segment()?;
            }
        }
        let seconds = started.elapsed().as_secs_f64();

        if setup.plan.is_training() {
            trainer.weights = Weights::Trained;
            trainer.job.team.check_replicas(
                &trainer.root,
                &format!("after epoch {}", number + 1),
                cancel,
            )?;
        }
        tally.add(&totals.tally);
        report.train = Metrics::new(&mut totals, &trainer.program);
        match (&mut report.profile, totals.profile) {
            (Some(earlier), Some(profile)) => earlier.merge(&profile),
            (none, profile) => *none = profile,
        }
        Ok(seconds)
    }

    pub fn finalize(&mut self) -> Result<Report> {
        self.cancel.check()?;
        let mut report = std::mem::take(&mut self.report);
        let (tally, rejects) = (std::mem::take(&mut self.tally), &self.trainer.datasets.rejects);
        (report.rows_read, report.rows_used, report.rows_skipped) =
            (tally.read, tally.used, tally.skipped());
        report.skipped_by_reason = tally.skipped_by_reason;
        report.rejects_path =
            rejects.as_ref().and_then(|rejects| Some(rejects.written()?.to_owned()));
        if report.rows_skipped > 0 && rejects.is_none() {
            tracing::warn!(
                "the bad rows were not kept; to keep them, set dataset.rejects or trainer.output"
            );
        }

        report.model_path = self.setup.outputs.model_path.clone();
        report.dump_path = self.setup.outputs.dump.as_ref().map(|(_, path)| path.clone());
        // Each is finished even if the other fails.
        let saved = self.save();
        let dumped = self.dump.take().map_or(Ok(()), Dump::finish);
        saved.and(dumped)?;
        match (self.late_error.take(), &report.model_path) {
            (Some(error), Some(path)) => {
                Err(error.context(format!("the model is saved in {}", path.display())))
            }
            (Some(error), None) => Err(error),
            (None, _) => self.total(report),
        }
    }

    fn save(&mut self) -> Result<()> {
        let path = self
            .setup
            .outputs
            .model_path
            .as_ref()
            .filter(|_| !std::mem::replace(&mut self.saved, true));
        path.map_or(Ok(()), |path| self.trainer.save_model(path))
    }

    /// Adds what only each rank knows. So no rank ends before all have finished their dumps.
    fn total(&mut self, mut report: Report) -> Result<Report> {
        let all = self.trainer.job.team.share(
            "the end of the run",
            vec![report.dump_lines, report.seconds.to_bits()],
            &self.cancel,
        )?;
        report.dump_lines = all.iter().map(|own| own.view::<u64>()[0]).sum();
        report.seconds = all.iter().map(|own| f64::from_bits(own.view()[1])).fold(0.0, f64::max);
        report.rows_per_s = report.rows_used as f64 / report.seconds;
        self.finished = true;
        Ok(report)
    }
}

impl Drop for Run<'_> {
    /// Runs before the dump is dropped, and so wakes any writer that the dump would wait for.
    fn drop(&mut self) {
        if !self.finished {
            self.trainer.job.fail(&Error::new(
                crate::ErrorKind::Cancelled,
                "its run was dropped before the end",
            ));
        }
        self.trainer.cancel.end_run();
    }
}

fn new_scopes(trainer: &MultiTrainer, plan: &Arc<Plan>) -> Result<Vec<Scope>> {
    (0..trainer.datasets.main.schema().readers())
        .map(|worker| Scope::new(&trainer.root, plan, worker))
        .collect()
}

/// None if the run has no evaluation.
fn new_eval_scopes(trainer: &mut MultiTrainer, mode: Mode) -> Result<Vec<Scope>> {
    if trainer.datasets.eval(mode).is_none() {
        return Ok(Vec::new());
    }
    new_scopes(trainer, &Plan::new(&trainer.root, false, &[], &[])?)
        .map_err(|error| error.context("cannot set up the evaluation"))
}

/// An evaluation outside any run.
pub(crate) fn evaluate(trainer: &mut MultiTrainer) -> Result<Metrics> {
    let cancel = trainer.cancel.current();
    let metrics = catch_panic(|| {
        trainer.datasets.prepare_eval(1, &cancel).map_err(|error| trainer.desc.annotate(error))?;
        new_eval_scopes(trainer, Mode::Train)
            .and_then(|mut scopes| run_eval(trainer, &mut scopes, 0, &cancel))
    });
    trainer.cancel.end_run();
    metrics?.ok_or_else(|| {
        Error::config("there is nothing to evaluate on; add [eval] or Builder::eval_rows")
    })
}

fn run_eval(
    trainer: &mut MultiTrainer,
    scopes: &mut [Scope],
    epoch: usize,
    run: &Cancel,
) -> Result<Option<Metrics>> {
    let Some(eval) = trainer.datasets.eval(Mode::Train).filter(|_| !scopes.is_empty()) else {
        return Ok(None);
    };
    // Its own signal, so that a bad evaluation row does not spoil a finished dump.
    let (cancel, _follows_run) = run.child();

    let (team, batch_size) = (&trainer.job.team, trainer.desc.dataset.batch_size);
    let crew = Crew {
        workers: scopes.len(),
        batches_per_step: 1,
        batch_size,
        training: false,
        team,
        cancel: &cancel,
    };
    let workers = WorkerRegistry::default().get("sync")?(&crew);
    let pass = Epoch {
        number: epoch,
        dump: None,
        fetch: None,
        on_batch: &[],
        thread_barrier: false,
        profiled: false,
        team,
        cancel: &cancel,
    };
    let totals = eval.open(epoch, &cancel).and_then(|rows| pass.run(&rows, workers, scopes));
    let totals = totals.and_then(|totals| trainer.job.transfers.drain().map(|()| totals));
    run.check()?;
    let mut totals = totals.map_err(|error| error.context("the evaluation failed"))?;
    if let skipped @ 1.. = totals.tally.skipped() {
        tracing::warn!("the evaluation skipped {skipped} bad row(s) of {}", totals.tally.read);
    }
    Ok(Some(Metrics::new(&mut totals, &trainer.program)))
}
