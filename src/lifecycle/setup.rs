//! Everything that can be checked and planned before a run touches anything.

use std::sync::Arc;

use oxteam_base::Cancel;
use oxteam_engine::Plan;

use super::{Mode, Outputs};
use crate::checkpoint::{Keeper, Progress};
use crate::trainer::Weights;
use crate::{Error, MultiTrainer, Result};

pub(super) struct Setup {
    pub mode: Mode,
    pub plan: Arc<Plan>,
    pub epochs: usize,
    /// Of any rank.
    pub most_workers: usize,
    pub outputs: Outputs,
}

pub(super) fn prepare(
    trainer: &mut MultiTrainer,
    mode: Mode,
) -> Result<(Setup, Progress, Option<Keeper>)> {
    let training = mode == Mode::Train;
    let mut outputs = Outputs::new(&trainer.desc, &trainer.program, mode)?;
    let cancel = trainer.cancel.current();
    if trainer.job.team.has_peers() {
        trainer.job.check_run(&trainer.desc, mode, &cancel)?;
        let mut taps = outputs.dump.iter_mut();
        taps.try_for_each(|(tap, _)| {
            tap.share_with_ranks(&trainer.program, trainer.job.ranks.rank)
        })
        .map_err(|error| error.at("dump"))?;
    }
    if training && trainer.job.team.group.rank() == 0 {
        trainer.claim.check(&trainer.desc.trainer, trainer.resumption.is_some())?;
    }
    if training {
        let advice = "set trainer.nccl = false to sum gradients through the host instead";
        trainer
            .job
            .team
            .connect_gpus(&trainer.root)
            .map_err(|error| Error::new(error.kind(), format!("{error}; or {advice}")))?;
    }
    if let (Weights::Partial(missing), true) = (&trainer.weights, training) {
        tracing::warn!(
            "trainer.init_from has no values for {}, which start afresh",
            missing.join(", ")
        );
    }
    let shown = outputs.dump.as_ref().map_or(&[][..], |(tap, _)| tap.fields());
    let (workers, gpus) = (trainer.datasets.main.schema().readers(), trainer.root.gpus().len());
    if workers < gpus {
        tracing::warn!("{} of {gpus} GPUs will idle; raise dataset.readers", gpus - workers);
    }
    let most_workers = trainer
        .job
        .gather("the counting of workers", &workers, &cancel)?
        .into_iter()
        .max()
        .unwrap_or(1);
    let setup = Setup {
        mode,
        plan: Plan::new(&trainer.root, training, &outputs.keep, shown)?,
        epochs: if training { trainer.desc.trainer.epochs } else { 1 },
        most_workers,
        outputs,
    };
    trainer.datasets.prepare(mode, setup.epochs, &cancel)?;
    if !training {
        find_weights(trainer)?;
    }
    trainer.job.team.check_replicas(&trainer.root, "at the start", &cancel)?;
    let mut progress = Progress {
        batches_per_step: batches_per_step(trainer, training, most_workers),
        ranks: trainer.job.team.group.size(),
        uneven_sharing: trainer.datasets.main.uneven_sharing(),
        holdout: trainer.datasets.holdout,
        ..Progress::default()
    };
    let keeper =
        if training { prepare_checkpoints(trainer, &setup, &mut progress, &cancel)? } else { None };
    Ok((setup, progress, keeper))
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
        datasets.main.stamper(),
        resumed_from,
        trainer.cancel.stop_flag(),
    );
    if desc.checkpoint.is_some() || resumption.is_some() {
        keeper.stamp(progress, job, cancel)?;
    }
    if let Some(resumption) = resumption {
        resumption.check_config(desc).and_then(|()| resumption.check_rows(progress, desc))?;
        (job.team.group.rank() == 0).then(|| resumption.report(desc)).transpose()?;
        let Progress { ranks, uneven_sharing, data, .. } = std::mem::take(progress);
        *progress = Progress { ranks, uneven_sharing, data, ..resumption.progress.clone() };
        datasets.resume(progress);
    }
    Ok(Some(keeper))
}

/// One, unless the worker combines batches.
fn batches_per_step(trainer: &MultiTrainer, training: bool, most_workers: usize) -> usize {
    let (options, group) = (&trainer.desc.trainer, &trainer.job.team.group);
    // Every rank takes as many batches of a step as the one with the most workers.
    let workers = group.size() * most_workers;
    let batches = options.batches_per_step.unwrap_or(workers);
    if training && options.worker_name() == "sync" {
        tracing::info!("each step takes {batches} batch(es)");
        if batches < workers && group.rank() == 0 {
            tracing::warn!(
                "{} of {workers} workers will idle; raise trainer.batches_per_step",
                workers - batches
            );
        }
        return batches;
    }
    if training && options.batches_per_step.is_some() {
        tracing::warn!(
            "trainer.batches_per_step has no effect on the `{}` worker",
            options.worker_name()
        );
    }
    1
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
