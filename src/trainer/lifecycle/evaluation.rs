//! Scoring the held-out rows.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use oxteam_base::{Error, Result, catch_panic};
use oxteam_dataset::{Dataset, InputProfile, Observer};
use oxteam_engine::{Health, Probes, Ranking, Stats, Wanted};
use oxteam_workers::{
    BatchCallback, Epoch, EpochRun, EpochTotals, HogwildOptions, StepSize, WorkerRegistry,
    WorkerScopes,
};

use super::Mode;
use super::ranking::{Ranker, VectorCollector};
use crate::report::{Metrics, enforce_strict};
use crate::store::{InputProfiles, SavedModel, load_weights};
use crate::trainer::{MultiTrainer, RunContext, Weights, inputs};

/// The outcome of one pass over the held-out rows.
pub(super) struct Evaluation {
    pub metrics: Metrics,
    pub stats: Stats,
    pub health: Health,
    pub seconds: f64,
    /// Warnings about columns that are unlike those of the training rows.
    pub warnings: Vec<String>,
    /// Other warnings, which `trainer.strict` lets pass.
    pub notes: Vec<String>,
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
    forward_scopes(trainer, readers).map(Some)
}

fn forward_scopes(trainer: &MultiTrainer, readers: &[usize]) -> Result<WorkerScopes> {
    let partition = &trainer.stages.partition;
    let shown = partition.whole.ranking().map_or(&[][..], |ranking| &ranking.towers);
    let plans = partition.plans(Wanted { shown, ..Wanted::default() })?;
    let scopes = trainer.stages.new_scopes(&trainer.root, &plans, readers);
    scopes.map_err(|error| error.context("cannot set up the evaluation"))
}

/// Scores the events of `eval.last_item`. The trainer first takes the weights of the `best` model, if
/// it has gone on beyond that.
pub(super) fn test_last_items(
    trainer: &mut MultiTrainer,
    best: Option<&Path>,
    readers: &[usize],
    context: &RunContext,
) -> Result<Evaluation> {
    if let Some(path) = best {
        let (group, pool) = (context.dist.group(&context.cancel), &context.pool);
        let open = || SavedModel::open_path(path, &context.storage);
        let saved = SavedModel::open_on_all_ranks(open, &group, pool)??;
        load_weights(&saved, &context.root, &group, pool)?;
    }
    let (mut rows, mut scopes) =
        (trainer.datasets.main.last_items()?, forward_scopes(trainer, readers)?);
    Evaluation::run(&mut rows, &mut scopes, 0, &InputProfiles::default(), &[], context)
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
        context.warn(&[evaluation.warnings, evaluation.notes].concat());
        Ok(evaluation.metrics)
    });
    trainer.cancel.end_run();
    metrics
}

/// Scores a period before it is trained on, and shows its rows to the `observer`.
pub(in crate::trainer) fn score_period(
    trainer: &MultiTrainer,
    rows: &mut Dataset,
    observer: Option<&Observer>,
    context: &RunContext,
) -> Result<Metrics> {
    let scopes = &mut forward_scopes(trainer, &trainer.count_readers(&context.cancel)?)?;
    let mut pass = ForwardPass { scopes, epoch: 0, context, failure: "it cannot be scored" };
    let (mut totals, _) = pass.run(rows, observer, &[])?;
    Ok(Metrics::new(totals.rows_used, &mut totals.stats, &context.program))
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
        let (RunContext { desc, program, .. }, started) = (context, Instant::now());
        // Rows that a column has set apart are meant to differ from those of the training.
        let is_compared = !rows.is_held_out_by_a_column();
        let observer = inputs::observer(desc, rows.schema(), &trained.merged().before)?
            .filter(|_| is_compared);
        let mut pass = ForwardPass { scopes, epoch, context, failure: "the evaluation failed" };
        let (ranker, callback) =
            program.ranking().map(|it| pass.start_ranking(it, rows)).transpose()?.unzip();
        let ranks_rows = Vec::from_iter(callback.flatten());
        if ranker.is_some() && !on_batch.is_empty() {
            pass.run(rows, None, on_batch)?;
        }
        let on_batch = if ranker.is_some() { &ranks_rows } else { on_batch };
        let (mut totals, health) = pass.run(rows, observer.as_ref(), on_batch)?;
        if let skipped @ 1.. = totals.tally.skipped() {
            tracing::warn!("the evaluation skipped {skipped} bad row(s) of {}", totals.tally.read);
        }
        let (mut seen, mut warnings) = (InputProfile::default(), Vec::new());
        if let Some(observer) = &observer {
            inputs::collect(observer, &mut seen, context)?;
            warnings =
                inputs::warnings("the evaluation's rows", observer, &seen, rows, &context.cancel);
        }
        let mut metrics = Metrics::new(totals.rows_used, &mut totals.stats, program);
        let notes = ranker.map_or(Ok(Vec::new()), |it| it.finish(&mut metrics, context))?;
        let seconds = started.elapsed().as_secs_f64();
        Ok(Self { metrics, stats: totals.stats, health, seconds, warnings, notes })
    }
}

/// Runs the model forward on all ranks.
struct ForwardPass<'a> {
    scopes: &'a mut WorkerScopes,
    epoch: usize,
    context: &'a RunContext,
    /// The start of its errors' messages.
    failure: &'static str,
}

impl ForwardPass<'_> {
    fn run(
        &mut self,
        rows: &mut Dataset,
        observer: Option<&Observer>,
        on_batch: &[Box<BatchCallback>],
    ) -> Result<(EpochTotals, Health)> {
        let Self { epoch, context, .. } = *self;
        let RunContext { desc, program, dist, .. } = context;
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
        let mut health = Health::default();
        let mut score = || {
            let pass = dist.reads().then(|| rows.open(epoch, &cancel)).transpose()?;
            let pass = pass.map(|pass| pass.observed_by(observer));
            let mut run = EpochRun::new(&settings, pass.as_ref(), self.scopes);
            run.run(u64::MAX, &|| false)?;
            run.collect_health(&mut health);
            run.finish(false)
        };
        let totals = score().and_then(|totals| dist.transfers.drain().map(|()| totals));
        context.cancel.check()?;
        Ok((totals.map_err(|error| error.context(self.failure))?, health))
    }

    /// Computes the vectors of all items. A rank that reads `rows` also gets a callback that ranks them.
    fn start_ranking(
        &mut self,
        ranking: &Ranking,
        rows: &Dataset,
    ) -> Result<(Arc<Ranker>, Option<Box<BatchCallback>>)> {
        let (context, collector, vectors) =
            (self.context, VectorCollector::default(), ranking.towers[1]);
        self.run(&mut rows.all_items()?, None, &[collector.callback(vectors)])?;
        let items = collector.share(context.program.value_type(vectors).width(), context)?;
        let ranker =
            Ranker::new(ranking, items, context.desc.eval.as_ref().is_some_and(|it| it.repeats));
        let callback = rows.pasts(&context.cancel)?.map(|pasts| ranker.callback(pasts));
        Ok((ranker, callback))
    }
}
