//! Scoring the held-out rows.

use oxteam_base::{Cancel, catch_panic};
use oxteam_engine::Plan;
use oxteam_workers::{Crew, Epoch, EpochRun, Segment, WorkerRegistry};

use super::Mode;
use crate::{Error, Metrics, MultiTrainer, Result, Scope};

/// None if the run has no evaluation.
pub(super) fn new_scopes(trainer: &mut MultiTrainer, mode: Mode) -> Result<Vec<Scope>> {
    if trainer.datasets.eval(mode).is_none() {
        return Ok(Vec::new());
    }
    trainer
        .new_scopes(&Plan::new(&trainer.root, false, &[], &[])?)
        .map_err(|error| error.context("cannot set up the evaluation"))
}

/// An evaluation outside any run.
pub(crate) fn evaluate(trainer: &mut MultiTrainer) -> Result<Metrics> {
    let cancel = trainer.cancel.current();
    let metrics = catch_panic(|| {
        trainer.datasets.prepare_eval(1, &cancel).map_err(|error| trainer.desc.annotate(error))?;
        new_scopes(trainer, Mode::Train)
            .and_then(|mut scopes| run(trainer, &mut scopes, 0, &cancel))
    });
    trainer.cancel.end_run();
    metrics?.ok_or_else(|| {
        Error::config("there is nothing to evaluate on; add [eval] or Builder::eval_rows")
    })
}

pub(super) fn run(
    trainer: &mut MultiTrainer,
    scopes: &mut [Scope],
    number: usize,
    run: &Cancel,
) -> Result<Option<Metrics>> {
    let Some(eval) = trainer.datasets.eval(Mode::Train).filter(|_| !scopes.is_empty()) else {
        return Ok(None);
    };
    // Its own signal, so that a bad evaluation row does not spoil a finished dump.
    let (cancel, _follows_run) = run.child();

    let (team, batch_size, cancel) = (&trainer.job.team, trainer.desc.dataset.batch_size, &cancel);
    let crew = Crew {
        workers: scopes.len(),
        batches_per_step: 1,
        first_step: 0,
        batch_size,
        training: false,
        team,
        cancel,
    };
    let workers = WorkerRegistry::default().get("sync")?(&crew);
    let epoch = Epoch {
        number,
        dump: None,
        fetch: None,
        on_batch: &[],
        thread_barrier: false,
        profiled: false,
        team,
        cancel,
    };
    let totals = eval.open(number, cancel).and_then(|pass| {
        let mut run = EpochRun::new(&epoch, &pass, scopes);
        run.run(&Segment::whole(&crew), workers).and_then(|_| run.finish())
    });
    let totals = totals.and_then(|totals| trainer.job.transfers.drain().map(|()| totals));
    run.check()?;
    let mut totals = totals.map_err(|error| error.context("the evaluation failed"))?;
    if let skipped @ 1.. = totals.tally.skipped() {
        tracing::warn!("the evaluation skipped {skipped} bad row(s) of {}", totals.tally.read);
    }
    Ok(Some(Metrics::new(totals.rows_used, &mut totals.stats, &trainer.program)))
}
