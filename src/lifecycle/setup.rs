//! Everything that can be checked and planned before a run touches anything.

use std::path::PathBuf;
use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_engine::{Plan, ValueId};
use oxteam_workers::{DumpTap, FetchTap, keepable};

use super::Mode;
use crate::trainer::Weights;
use crate::{DumpDesc, Error, MultiTrainer, Result, model};

pub(super) struct Setup {
    pub plan: Arc<Plan>,
    pub epochs: usize,
    pub batches_per_step: usize,
    pub fetch: FetchTap,
    pub dump: Option<(DumpTap, PathBuf)>,
    /// Where the model will be saved.
    pub model_path: Option<PathBuf>,
}

pub(super) fn prepare(trainer: &mut MultiTrainer, mode: Mode) -> Result<Setup> {
    let training = mode == Mode::Train;
    if training {
        check_trainable(trainer)?;
    }
    let (desc, program) = (&trainer.desc, &trainer.program);
    let options = &desc.trainer;
    let fetch = FetchTap::new(&options.fetch, options.print_period, program, training)
        .map_err(|error| error.at("trainer"))?;
    let mut keep: Vec<ValueId> =
        keepable(program, &options.keep).map_err(|error| error.at("trainer"))?;
    let dump = prepare_dump(trainer, training)?;
    keep.extend(fetch.values());
    let shown = dump.as_ref().map_or(&[][..], |(tap, _)| tap.fields());
    let (workers, gpus) = (trainer.dataset.schema().readers(), trainer.root.gpu_count());
    if workers < gpus {
        tracing::warn!("{} of {gpus} GPUs will idle; raise dataset.readers", gpus - workers);
    }
    let setup = Setup {
        plan: Plan::new(&trainer.root, training, &keep, shown)?,
        epochs: if training { options.epochs } else { 1 },
        batches_per_step: batches_per_step(trainer, training),
        fetch,
        dump,
        model_path: options.model_path().filter(|_| training),
    };
    setup
        .model_path
        .iter()
        .try_for_each(|path| model::check_replaceable(path))
        .map_err(|error| error.at("trainer.output"))?;
    trainer.dataset.resolve_files(setup.epochs).map_err(|error| error.at("dataset"))?;
    trainer
        .eval
        .iter_mut()
        .try_for_each(|eval| eval.resolve_files(setup.epochs))
        .map_err(|error| error.at("eval"))?;
    if !training {
        find_weights(trainer)?;
    }
    Ok(setup)
}

fn check_trainable(trainer: &MultiTrainer) -> Result<()> {
    let (desc, program) = (&trainer.desc, &trainer.program);
    require(
        desc.model.is_some(),
        "model",
        "training needs a [model]; `infer` can dump slots without one",
    )?;
    require(
        program.loss().is_some(),
        "model.loss",
        "training needs the name of the layer to minimise",
    )?;
    require(
        desc.optimizer.is_some(),
        "optimizer",
        "training needs an [optimizer] with a type and a learning_rate",
    )?;
    let (trained, idle): (Vec<&str>, Vec<&str>) = trainer
        .root
        .names()
        .partition(|name| program.find(name).is_some_and(|id| program.is_trained(id)));
    require(
        !trained.is_empty(),
        "model.loss",
        "the loss depends on no table or layer with weights, so nothing would be trained",
    )?;
    if !idle.is_empty() {
        tracing::warn!(
            "the loss does not depend on {}, which will not be trained",
            idle.join(", ")
        );
    }
    if let Weights::Partial(missing) = &trainer.weights {
        tracing::warn!(
            "trainer.init_from has no values for {}, which start afresh",
            missing.join(", ")
        );
    }
    Ok(())
}

fn prepare_dump(trainer: &MultiTrainer, training: bool) -> Result<Option<(DumpTap, PathBuf)>> {
    let desc = &trainer.desc;
    let Some(dump) = &desc.dump else { return Ok(None) };
    let tap = DumpTap::new(
        dump,
        &desc.dataset,
        &trainer.program,
        &trainer.root,
        training,
        desc.trainer.seed,
    );
    let tap = tap.map_err(|error| error.at("dump"))?;
    let path = dump.path.clone().or_else(|| Some(desc.trainer.output.as_ref()?.join("dump")));
    let remote = |path: &PathBuf| {
        ["hdfs:", "afs:"].iter().any(|scheme| path.to_string_lossy().contains(scheme))
    };
    require(
        !path.as_ref().is_some_and(remote),
        "dump.path",
        "this version dumps to local folders only",
    )?;
    let model = desc
        .trainer
        .model_path()
        .filter(|_| training)
        .and_then(|model| std::path::absolute(model).ok());
    let inside = path
        .as_ref()
        .and_then(|path| std::path::absolute(path).ok())
        .zip(model)
        .is_some_and(|(path, model)| path.starts_with(model));
    require(
        !inside,
        "dump.path",
        "is inside the model's folder, which saving replaces; choose another",
    )?;
    if dump.sample.is_none() && dump.interval != DumpDesc::default().interval {
        tracing::warn!("dump.interval has no effect without dump.sample, so every row is dumped");
    }
    if path.is_none() {
        tracing::warn!(
            "nothing is dumped, because neither dump.path nor trainer.output names a folder"
        );
    }
    Ok(path.map(|path| (tap, path)))
}

fn batches_per_step(trainer: &MultiTrainer, training: bool) -> usize {
    let (options, workers) = (&trainer.desc.trainer, trainer.dataset.schema().readers());
    let batches = options.batches_per_step.unwrap_or(workers);
    if training && options.worker_name() == "sync" {
        tracing::info!("each step takes {batches} batch(es)");
        if batches < workers {
            tracing::warn!(
                "{} of {workers} workers will idle; raise trainer.batches_per_step",
                workers - batches
            );
        }
    } else if training && options.batches_per_step.is_some() {
        tracing::warn!(
            "trainer.batches_per_step has no effect on the `{}` worker",
            options.worker_name()
        );
    }
    batches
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
        Weights::Partial(missing) => format!("the loaded weights lack {}", missing.join(", ")),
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
