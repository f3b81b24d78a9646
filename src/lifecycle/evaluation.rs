//! Scoring the held-out rows.

use oxteam_base::{Cancel, catch_panic};
use oxteam_engine::Wanted;
use oxteam_workers::{Epoch, EpochRun, Line, WorkerRegistry};

use super::Mode;
use crate::{Error, Metrics, MultiTrainer, Result};

/// None if the run has no evaluation.
pub(super) fn new_line(
    trainer: &mut MultiTrainer,
    mode: Mode,
    readers: &[usize],
) -> Result<Option<Line>> {
    if trainer.datasets.eval(mode).is_none() {
        return Ok(None);
    }
    let line = trainer.new_line(&trainer.stages.partition.plans(Wanted::default())?, readers);
    line.map(Some).map_err(|error| error.context("cannot set up the evaluation"))
}

/// An evaluation outside any run.
pub(crate) fn evaluate(trainer: &mut MultiTrainer) -> Result<Metrics> {
    let cancel = trainer.cancel.current();
    let metrics = catch_panic(|| {
        if trainer.job.reads() {
            trainer
                .datasets
                .prepare_eval(1, &cancel)
                .map_err(|error| trainer.desc.annotate(error))?;
        }
        let readers = trainer.count_readers(&cancel)?;
        let mut line = new_line(trainer, Mode::Train, &readers)?;
        run(trainer, line.as_mut(), 0, &cancel)
    });
    trainer.cancel.end_run();
    metrics?.ok_or_else(|| {
        Error::config("there is nothing to evaluate on; add [eval] or Builder::eval_rows")
    })
}

pub(super) fn run(
    trainer: &mut MultiTrainer,
    line: Option<&mut Line>,
    number: usize,
    run: &Cancel,
) -> Result<Option<Metrics>> {
    let Some((eval, line)) = trainer.datasets.eval(Mode::Train).zip(line) else { return Ok(None) };
    // Its own signal, so that a bad evaluation row does not spoil a finished dump.
    let ((cancel, _follows_run), workers) = (run.child(), WorkerRegistry::default());
    let epoch = Epoch {
        number,
        kind: workers.get("sync")?,
        batches_per_step: 1,
        staleness: None,
        batch_size: trainer.desc.dataset.batch_size,
        dump: None,
        fetch: &[],
        on_batch: &[],
        thread_barrier: false,
        profiled: false,
        team: &trainer.job.team,
        cancel: &cancel,
    };
    let pass = trainer.job.reads().then(|| eval.open(number, &cancel)).transpose();
    let totals = pass.and_then(|pass| {
        let mut run = EpochRun::new(&epoch, pass.as_ref(), line);
        run.run(u64::MAX, &|| false).and_then(|_| run.finish())
    });
    let totals = totals.and_then(|totals| trainer.job.transfers.drain().map(|()| totals));
    run.check()?;
    let mut totals = totals.map_err(|error| error.context("the evaluation failed"))?;
    if let skipped @ 1.. = totals.tally.skipped() {
        tracing::warn!("the evaluation skipped {skipped} bad row(s) of {}", totals.tally.read);
    }
    Ok(Some(Metrics::new(totals.rows_used, &mut totals.stats, &trainer.program)))
}
