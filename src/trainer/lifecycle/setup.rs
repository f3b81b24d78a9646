//! Everything that can be checked and planned before a run touches anything.

use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::{Error, Result};
use oxteam_engine::{Plan, RootScope};

use super::Mode;
use crate::report::no_profile_error;
use crate::store::{CheckpointDir, InputProfiles, Progress};
use crate::trainer::checkpoint_writer::CheckpointWriter;
use crate::trainer::outputs::Outputs;
use crate::trainer::step_schedule::StepSchedule;
use crate::trainer::{Datasets, MultiTrainer, ResumePoint, RunContext, Weights};

/// What a run has settled before it starts.
pub(super) struct Setup {
    pub mode: Mode,
    /// The execution plan of each stage.
    pub plans: Vec<Arc<Plan>>,
    pub epochs: usize,
    /// Each rank's number of readers.
    pub readers: Vec<usize>,
    pub steps: StepSchedule,
    pub outputs: Outputs,
}

/// Checks the run and lists its files. Returns its setup, the progress that it starts from, and a
/// writer if it can take checkpoints.
pub(super) fn prepare_run(
    trainer: &mut MultiTrainer,
    context: &RunContext,
    mode: Mode,
) -> Result<(Setup, Progress, Option<CheckpointWriter>)> {
    let RunContext { desc, program, dist, stages, cancel, .. } = context;
    let (training, reading_ranks) = (mode == Mode::Train, stages.all[0].ranks.len());
    let mut outputs = Outputs::new(desc, &stages.partition, mode, &context.storage)?;
    if dist.comm.has_peers() {
        dist.check_run(desc, mode, cancel)?;
    }
    if reading_ranks > 1
        && let Some(dump) = &mut outputs.values.dump
    {
        dump.share_with_ranks(program, dist.file_ranks.rank).map_err(|error| error.at("dump"))?;
    }
    if training && dist.is_rank_zero() {
        trainer.output_folder.check(&desc.trainer, trainer.resume_point.is_some())?;
    }
    let readers = trainer.count_readers(cancel)?;
    let steps =
        if training { StepSchedule::choose(trainer, &readers)? } else { StepSchedule::SINGLE };
    prepare_gpus(context, training, &readers)?;
    if training && let Weights::Partial(missing) = &trainer.weights {
        let missing = missing.join(", ");
        tracing::warn!("trainer.init_from has no values for {missing}, which start afresh");
    }
    let plans = outputs.values.plans(&stages.partition)?;
    let epochs = if training { desc.trainer.epochs } else { 1 };
    if dist.reads() {
        trainer.datasets.prepare(mode, epochs, cancel)?;
    }
    if training {
        prepare_periodic_evaluation(&mut trainer.datasets, context)?;
    } else {
        find_weights(trainer)?;
    }
    context.check_replicas("at the start")?;

    let mut progress = Progress {
        batches: trainer.batches_so_far,
        ranks: reading_ranks,
        uneven_sharing: trainer.datasets.main.uneven_sharing(),
        holdout: trainer.datasets.holdout,
        ..Progress::default()
    };
    let can_checkpoint = training && outputs.allows_checkpoints;
    let checkpoints =
        if can_checkpoint { prepare_checkpoints(trainer, &mut progress, context)? } else { None };
    progress.inputs = starting_inputs(trainer, training)?;
    steps.start(&mut progress);
    Ok((Setup { mode, plans, epochs, readers, steps, outputs }, progress, checkpoints))
}

fn prepare_gpus(context: &RunContext, training: bool, readers: &[usize]) -> Result<()> {
    for (stage, comm) in context.stages.own() {
        let root = RootScope::of_stage(&context.root, stage);
        if training {
            let advice = "set trainer.nccl = false to sum gradients through the host instead";
            comm.connect_gpus(root)
                .map_err(|error| Error::new(error.kind(), format!("{error}; or {advice}")))?;
        }
        let workers = context.stages.workers(stage, context.dist.comm.group.rank(), readers);
        let gpus = root.gpus().len();
        if workers < gpus {
            let idle = gpus - workers;
            tracing::warn!("{idle} of {gpus} GPUs will compute no batches; raise dataset.readers");
        }
    }
    Ok(())
}

/// `eval.every_batches`, `eval.patience` and `eval.gate` need rows, and the first reads them more than once.
fn prepare_periodic_evaluation(datasets: &mut Datasets, context: &RunContext) -> Result<()> {
    let Some(eval) = &context.desc.eval else { return Ok(()) };
    let has_rows = datasets.eval(Mode::Train).is_some();
    for (key, is_set) in [
        ("eval.patience", eval.patience.is_some()),
        ("eval.every_batches", eval.every_batches.is_some()),
        ("eval.gate", eval.gate.is_some()),
    ] {
        require(has_rows || !is_set, key, "needs eval.files or eval.holdout")?;
    }
    if eval.every_batches.is_some() && context.dist.reads() {
        datasets.prepare_eval(2, &context.cancel)?;
    }
    Ok(())
}

/// Makes the run's writer. A resumed run also gets the `progress` of its checkpoint.
fn prepare_checkpoints(
    trainer: &mut MultiTrainer,
    progress: &mut Progress,
    context: &RunContext,
) -> Result<Option<CheckpointWriter>> {
    let Some(output) = &context.desc.trainer.output else { return Ok(None) };
    let mut writer = CheckpointWriter::new(CheckpointDir::of(output, &context.storage), trainer);
    if context.desc.checkpoint.is_some() || trainer.resume_point.is_some() {
        writer.fingerprint(progress, context)?;
    }
    if let Some(point) = &trainer.resume_point {
        *progress = resume(point, std::mem::take(progress), &mut trainer.datasets, context)?;
        writer.statistics.resume(progress, &context.program);
    }
    Ok(Some(writer))
}

/// Checks that the run can go on from `point`, and returns the progress there. `fresh` is the
/// progress of a run that would start now.
fn resume(
    point: &ResumePoint,
    fresh: Progress,
    datasets: &mut Datasets,
    context: &RunContext,
) -> Result<Progress> {
    let RunContext { desc, dist, .. } = context;
    point.check_config(desc)?;
    if dist.reads() {
        point.check_rows(&fresh, desc)?;
    }
    if dist.is_rank_zero() {
        point.log(desc)?;
    }
    let Progress { ranks, uneven_sharing, data, eval_data, .. } = fresh;
    let mut progress =
        Progress { ranks, uneven_sharing, data, eval_data, ..point.progress.clone() };
    datasets.resume(&progress, point.has_same_eval_rows(&progress, desc)?);

    let has_model = dist.is_rank_zero() && context.has_model()?;
    let best_still_holds = context.all_gather("the search for the best model", &has_model)?[0]
        && point.has_same_criterion(&progress, desc)?;
    if !best_still_holds && progress.best.is_some() {
        (progress.best, progress.evaluated_at) = (None, 0);
        tracing::warn!(
            "[eval] or its files have changed, or the best model is gone, so the search for the best starts again"
        );
    }
    Ok(progress)
}

/// The profiles that the run adds its rows to, and checks them against.
fn starting_inputs(trainer: &MultiTrainer, training: bool) -> Result<InputProfiles> {
    if training && trainer.resume_point.is_some() {
        return Ok(trainer.inputs.clone());
    }
    let (inputs, has_weights) =
        (trainer.inputs.merged(), !matches!(trainer.weights, Weights::Fresh));
    if trainer.desc.trainer.strict && has_weights && inputs.before.is_empty() {
        if !training {
            return Err(no_profile_error().at("trainer.strict"));
        }
        tracing::warn!(
            "the loaded weights have no profile of their inputs, so trainer.strict checks only the evaluation"
        );
    }
    Ok(inputs)
}

/// A forward-only run on random weights would look like a result, so it must be asked for.
fn find_weights(trainer: &mut MultiTrainer) -> Result<()> {
    if !trainer.stages.partition.whole.has_parameters() {
        return Ok(());
    }
    let saved = trainer.desc.trainer.model_path();
    if let (Weights::Fresh, Some(path)) = (&trainer.weights, &saved)
        && trainer.storage.has_save(path)?
    {
        trainer.init_from(path, None).map_err(|error| error.at("trainer.output"))?;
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
