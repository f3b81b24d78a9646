//! Scoring the held-out rows.

use std::time::Instant;

use oxteam_base::{Error, Result, catch_panic};
use oxteam_dataset::{Dataset, InputProfile};
use oxteam_engine::{Health, Probes, Stats, Wanted};
use oxteam_workers::{
    BatchCallback, Epoch, EpochRun, HogwildOptions, StepSize, WorkerRegistry, WorkerScopes,
};

use super::Mode;
use crate::report::{Metrics, enforce_strict};
use crate::store::InputProfiles;
use crate::trainer::{MultiTrainer, RunContext, Weights, inputs};

/// The outcome of one pass over the held-out rows.
pub(super) struct Evaluation {
    pub metrics: Metrics,
    pub stats: Stats,
    pub health: Health,
    pub seconds: f64,
    /// Warnings about columns that are unlike those of the training rows.
    pub warnings: Vec<String>,
}

/// Scopes for the forward pass alone, or `None` if a run in this mode has nothing to evaluate on.
pub(super) fn new_eval_scopes(
    trainer: &mut MultiTrainer,
    mode: Mode,
    readers: &[usize],
) -> Result<Option<WorkerScopes>> {
    if trainer.datasets.eval(mode).is_none() {
        return Ok(None);
    }
    let plans = trainer.stages.partition.plans(Wanted::default())?;
    let scopes = trainer.stages.new_scopes(&trainer.root, &plans, readers);
    scopes.map(Some).map_err(|error| error.context("cannot set up the evaluation"))
}

/// [`MultiTrainer::evaluate`].
pub(in crate::trainer) fn evaluate_between_runs(
    trainer: &mut MultiTrainer,
    on_batch: &[Box<BatchCallback>],
) -> Result<Metrics> {
    let context = RunContext::new(trainer);
    let metrics = catch_panic(|| {
        if let Weights::Partial(missing) = &trainer.weights {
            let missing = missing.join(", ");
            tracing::warn!("{missing} were not loaded, and are scored with their first values");
        }
        if context.dist.reads() {
            let prepared = trainer.datasets.prepare_eval(1, &context.cancel);
            prepared.map_err(|error| context.desc.annotate(error))?;
        }
        let readers = trainer.count_readers(&context.cancel)?;
        let mut scopes = new_eval_scopes(trainer, Mode::Train, &readers)?;
        let Some((rows, scopes)) = trainer.datasets.eval(Mode::Train).zip(scopes.as_mut()) else {
            return Err(Error::config(
                "there is nothing to evaluate on; add [eval] or TrainerBuilder::eval_rows",
            ));
        };
        let evaluation = Evaluation::run(rows, scopes, 0, &trainer.inputs, on_batch, &context)?;
        enforce_strict(context.desc.trainer.strict, &evaluation.warnings)?;
        context.warn(&evaluation.warnings);
        Ok(evaluation.metrics)
    });
    trainer.cancel.end_run();
    metrics
}

impl Evaluation {
    /// Scores `rows` on all ranks, and compares them with those that the model was `trained` on.
    pub fn run(
        rows: &mut Dataset,
        scopes: &mut WorkerScopes,
        epoch: usize,
        trained: &InputProfiles,
        on_batch: &[Box<BatchCallback>],
        context: &RunContext,
    ) -> Result<Self> {
        let (RunContext { desc, program, dist, .. }, started) = (context, Instant::now());
        // It has a signal of its own, so that a bad evaluation row does not spoil a finished dump.
        let ((cancel, _follows_run), workers) = (context.cancel.child(), WorkerRegistry::default());
        let settings = Epoch {
            number: epoch,
            kind: workers.get("sync")?,
            step: StepSize::fixed(1),
            staleness: None,
            hogwild: HogwildOptions::default(),
            probes: &Probes::new(program),
            batch_size: desc.dataset.batch_size,
            dump: None,
            fetch: &[],
            on_batch,
            thread_barrier: false,
            profiled: false,
            comm: &dist.comm,
            cancel: &cancel,
        };
        // Rows that a column has set apart are meant to differ from those of the training.
        let is_compared = !rows.is_held_out_by_a_column();
        let observer = inputs::observer(desc, rows.schema(), &trained.merged().before)?
            .filter(|_| is_compared);
        let mut health = Health::default();
        let mut score = || {
            let pass = dist.reads().then(|| rows.open(epoch, &cancel)).transpose()?;
            let pass = pass.map(|pass| pass.observed_by(observer.as_ref()));
            let mut run = EpochRun::new(&settings, pass.as_ref(), scopes);
            run.run(u64::MAX, &|| false)?;
            run.collect_health(&mut health);
            run.finish(false)
        };
        let totals = score().and_then(|totals| dist.transfers.drain().map(|()| totals));
        context.cancel.check()?;
        let mut totals = totals.map_err(|error| error.context("the evaluation failed"))?;
        if let skipped @ 1.. = totals.tally.skipped() {
            tracing::warn!("the evaluation skipped {skipped} bad row(s) of {}", totals.tally.read);
        }
        let (mut seen, mut warnings) = (InputProfile::default(), Vec::new());
        if let Some(observer) = &observer {
            inputs::collect(observer, &mut seen, context)?;
            warnings =
                inputs::warnings("the evaluation's rows", observer, &seen, rows, &context.cancel);
        }
        let metrics = Metrics::new(totals.rows_used, &mut totals.stats, program);
        let seconds = started.elapsed().as_secs_f64();
        Ok(Self { metrics, stats: totals.stats, health, seconds, warnings })
    }
}
