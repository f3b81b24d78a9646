//! Everything that can be checked and planned before a run touches anything.

use std::sync::Arc;

use oxteam_base::Cancel;
use oxteam_base::config::require;
use oxteam_engine::Plan;

use super::{Mode, Outputs};
use crate::checkpoint::{Keeper, Progress};
use crate::trainer::Weights;
use crate::{Error, MultiTrainer, Result, RootScope};

pub(super) struct Setup {
    pub mode: Mode,
    /// By stage.
    pub plans: Vec<Arc<Plan>>,
    pub epochs: usize,
    /// Each rank's.
    pub readers: Vec<usize>,
    pub outputs: Outputs,
}

pub(super) fn prepare(
    trainer: &mut MultiTrainer,
    mode: Mode,
) -> Result<(Setup, Progress, Option<Keeper>)> {
    let training = mode == Mode::Train;
    let mut outputs = Outputs::new(&trainer.desc, &trainer.stages.partition, mode)?;
    let (cancel, reading) = (trainer.cancel.current(), trainer.stages.all[0].ranks.len());
    if trainer.job.team.has_peers() {
        trainer.job.check_run(&trainer.desc, mode, &cancel)?;
    }
    if let Some(tap) = outputs.taps.dump.as_mut().filter(|_| reading > 1) {
        tap.share_with_ranks(&trainer.program, trainer.job.ranks.rank)
            .map_err(|error| error.at("dump"))?;
    }
    if training && trainer.job.team.group.rank() == 0 {
        trainer.claim.check(&trainer.desc.trainer, trainer.resumption.is_some())?;
    }
    let readers = trainer.count_readers(&cancel)?;
    let batches_per_step = if training { batches_per_step(trainer, &readers)? } else { 1 };
    ready_gpus(trainer, training, &readers)?;
    if let (Weights::Partial(missing), true) = (&trainer.weights, training) {
        tracing::warn!(
            "trainer.init_from has no values for {}, which start afresh",
            missing.join(", ")
        );
    }
    let setup = Setup {
        mode,
        plans: outputs.taps.plans(&trainer.stages.partition)?,
        epochs: if training { trainer.desc.trainer.epochs } else { 1 },
        readers,
        outputs,
    };
    if trainer.job.reads() {
        trainer.datasets.prepare(mode, setup.epochs, &cancel)?;
    }
    if let Some(eval) = trainer.desc.eval.as_ref().filter(|_| training) {
        let key = if eval.patience.is_some() { "eval.patience" } else { "eval.every_batches" };
        let has_rows = trainer.datasets.eval(mode).is_some();
        require(
            has_rows || (eval.every_batches, eval.patience) == (None, None),
            key,
            "needs eval.files or eval.holdout",
        )?;
        if eval.every_batches.is_some() && trainer.job.reads() {
            trainer.datasets.prepare_eval(2, &cancel)?;
        }
    }
    if !training {
        find_weights(trainer)?;
    }
    trainer.stages.check_replicas(&trainer.root, "at the start", &cancel)?;
    let mut progress = Progress {
        batches_per_step,
        batches: trainer.history.1,
        ranks: reading,
        uneven_sharing: trainer.datasets.main.uneven_sharing(),
        holdout: trainer.datasets.holdout,
        ..Progress::default()
    };
    let keeper =
        if training { prepare_checkpoints(trainer, &setup, &mut progress, &cancel)? } else { None };
    Ok((setup, progress, keeper))
}

fn ready_gpus(trainer: &MultiTrainer, training: bool, readers: &[usize]) -> Result<()> {
    for (stage, team) in trainer.stages.own() {
        let root = RootScope::of_stage(&trainer.root, stage);
        if training {
            let advice = "set trainer.nccl = false to sum gradients through the host instead";
            team.connect_gpus(root)
                .map_err(|error| Error::new(error.kind(), format!("{error}; or {advice}")))?;
        }
        let (workers, gpus) = (
            trainer.stages.workers(stage, trainer.job.team.group.rank(), readers),
            root.gpus().len(),
        );
        if workers < gpus {
            tracing::warn!("{} of {gpus} GPUs will idle; raise dataset.readers", gpus - workers);
        }
    }
    Ok(())
}

/// Of a run that can take checkpoints. One that is resumed gets its checkpoint's progress.
fn prepare_checkpoints(
    trainer: &mut MultiTrainer,
    setup: &Setup,
    progress: &mut Progress,
    cancel: &Cancel,
) -> Result<Option<Keeper>> {
    let MultiTrainer { desc, datasets, job, resumption, .. } = trainer;
    let shelf = desc.trainer.shelf().filter(|_| setup.outputs.obstacle_to_checkpoints.is_none());
    let Some(shelf) = shelf else { return Ok(None) };
    let resumed_from = resumption.as_ref().map(|resumption| resumption.path().to_owned());
    let mut keeper = Keeper::new(
        shelf,
        desc.checkpoint.as_ref(),
        if job.reads() { datasets.main.stamper() } else { Box::new(|_| Ok(Vec::new())) },
        resumed_from,
        trainer.cancel.stop_flag(),
    );
    if desc.checkpoint.is_some() || resumption.is_some() {
        keeper.stamp(progress, job, cancel)?;
    }
    if let Some(resumption) = resumption {
        resumption.check_config(desc)?;
        job.reads().then(|| resumption.check_rows(progress, desc)).transpose()?;
        (job.team.group.rank() == 0).then(|| resumption.report(desc)).transpose()?;
        let Progress { ranks, uneven_sharing, data, .. } = std::mem::take(progress);
        *progress = Progress { ranks, uneven_sharing, data, ..resumption.progress.clone() };
        datasets.resume(progress, resumption.evaluates_alike(desc)?);
        let has_model = setup.outputs.model_path.as_ref().is_some_and(|path| path.exists());
        let still_holds = job.gather("the search for the best model", &has_model, cancel)?[0]
            && resumption.judges_alike(desc)?;
        if progress.best.take_if(|_| !still_holds).is_some() {
            progress.evaluated_at = 0;
            tracing::warn!(
                "[eval] has changed or the best model is gone, so the search for the best starts again"
            );
        }
    }
    Ok(Some(keeper))
}

/// One, unless the worker combines batches.
fn batches_per_step(trainer: &MultiTrainer, readers: &[usize]) -> Result<usize> {
    let (options, stages) = (&trainer.desc.trainer, &trainer.stages);
    if !options.combines_batches() {
        if options.batches_per_step.is_some() {
            let worker = options.worker_name();
            tracing::warn!("trainer.batches_per_step has no effect on the `{worker}` worker");
        }
        return stages.check_steps(options, None).map(|()| 1);
    }
    // Every rank that reads takes as many batches of a step as the one with the most threads.
    let reading = &stages.all[0].ranks;
    let most = reading.iter().map(|rank| stages.threads(0, readers[*rank])).max().unwrap_or(1);
    let least = stages.all.iter().map(|stage| stage.ranks.len()).fold(stages.all.len(), usize::max);
    let workers = reading.len() * most;
    let batches =
        options.batches_per_step.unwrap_or(workers.max(least.next_multiple_of(reading.len())));
    stages.check_steps(options, Some(batches))?;
    tracing::info!("each step takes {batches} batch(es)");
    // The pipeline fills and drains in each step, which takes as long as a batch per later stage.
    let (rounds, later) = (batches.div_ceil(workers), stages.all.len() - 1);
    match trainer.job.team.group.rank() {
        0 if batches < workers => {
            tracing::warn!(
                "{} of {workers} workers will idle; raise trainer.batches_per_step",
                workers - batches
            )
        }
        0 if rounds <= later => tracing::warn!(
            "the stages will mostly wait for each other; raise trainer.batches_per_step to {} or so, or set trainer.staleness",
            4 * later * workers
        ),
        _ => {}
    }
    Ok(batches)
}

/// A forward-only run on random weights would look like a result, so it must be asked for.
fn find_weights(trainer: &mut MultiTrainer) -> Result<()> {
    if !trainer.program.has_parameters() {
        return Ok(());
    }
    let saved = trainer.desc.trainer.model_path();
    if let (Weights::Fresh, Some(path)) =
        (&trainer.weights, saved.as_ref().filter(|path| path.exists()))
    {
        trainer.load_weights(path).map_err(|error| error.at("trainer.output"))?;
    }
    let problem = match &trainer.weights {
        _ if trainer.desc.trainer.untrained => return Ok(()),
        Weights::Trained => return Ok(()),
        Weights::Partial(missing) => format!(
            "the loaded weights lack {} (a saved model has only what model.outputs needs, and a checkpoint has all)",
            missing.join(", ")
        ),
        Weights::Fresh => match saved {
            Some(path) => {
                format!("there are no weights to run with, as {} does not exist", path.display())
            }
            None => "there are no weights to run with".to_owned(),
        },
    };
    let advice =
        "train with trainer.output first, set trainer.init_from, or set trainer.untrained = true";
    Err(Error::config(format!("{problem}; {advice}")))
}
