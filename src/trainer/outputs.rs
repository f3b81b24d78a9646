//! What a run is asked to produce, checked against its program.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::{Error, Result};
use oxteam_dump::DumpDesc;
use oxteam_engine::{Partition, Plan, Program, ValueId, Wanted};
use oxteam_workers::{DumpHook, FetchHook, kept_values};

use super::Mode;
use super::early_stopping::EarlyStopping;
use super::gate::Gate;
use crate::config::TrainerDesc;
use crate::store::{FolderKind, Storage, check_parameter_names, check_replaceable};

/// The values that a run fetches, keeps or dumps, and that its plans must therefore compute.
pub(super) struct RequestedValues {
    training: bool,
    /// One for each stage.
    pub fetch: Vec<FetchHook>,
    /// Values that stay readable after a step.
    keep: Vec<ValueId>,
    pub dump: Option<DumpHook>,
}

impl RequestedValues {
    pub fn new(desc: &TrainerDesc, partition: &Partition, training: bool) -> Result<Self> {
        let (options, program) = (&desc.trainer, &*partition.whole);
        let fetch = FetchHook::new(&options.fetch, options.print_period, program, training)
            .map_err(|error| error.at("trainer"))?;
        let keep = kept_values(program, &options.keep).map_err(|error| error.at("trainer"))?;
        let new_hook = |dump: &DumpDesc| {
            let hook = DumpHook::new(dump, &desc.dataset, program, training, options.seed)?;
            hook.check_stages(partition).map(|()| hook)
        };
        let dump =
            desc.dump.as_ref().map(new_hook).transpose().map_err(|error| error.at("dump"))?;
        let fetch =
            (0..partition.stages.len()).map(|stage| fetch.of_stage(partition, stage)).collect();
        Ok(Self { training, fetch, keep, dump })
    }

    /// The execution plan of each stage.
    pub fn plans(&self, partition: &Partition) -> Result<Vec<Arc<Plan>>> {
        let fetched: Vec<ValueId> = self.fetch.iter().flat_map(FetchHook::values).collect();
        let shown = self.dump.as_ref().map_or(&[][..], DumpHook::fields);
        let (training, kept) = (self.training, &self.keep);
        partition.plans(Wanted { training, kept, shown, fetched: &fetched })
    }
}

/// Everything that a run is to write.
pub(super) struct Outputs {
    pub values: RequestedValues,
    /// The folder of the dump, if there is one.
    pub dump_path: Option<PathBuf>,
    pub stopping: Option<EarlyStopping>,
    pub gate: Option<Gate>,
    /// Where the model will be saved.
    pub model_path: Option<PathBuf>,
    /// Whether the run could be resumed from a checkpoint.
    pub allows_checkpoints: bool,
}

impl Outputs {
    pub fn new(
        desc: &TrainerDesc,
        partition: &Partition,
        mode: Mode,
        storage: &Storage,
    ) -> Result<Self> {
        let (program, training) = (&partition.whole, mode == Mode::Train);
        if training {
            check_trainable(desc, program)?;
        }
        let mut values = RequestedValues::new(desc, partition, training)?;
        let model_path = if training { desc.trainer.model_path() } else { None };
        let dump_path = dump_path(desc, model_path.as_deref())?;
        if dump_path.is_none() {
            values.dump = None;
        }
        if let Some(path) = &model_path {
            check_replaceable(path, FolderKind::Model, storage)
                .map_err(|error| error.at("trainer.output"))?;
            let deltas = desc.checkpoint.as_ref().is_some_and(|section| section.deltas > 0);
            check_parameter_names(program, deltas).map_err(|error| error.at("model.tables"))?;
        }
        if let Some(section) = &desc.checkpoint {
            section.check().map_err(|error| error.at("checkpoint"))?;
        }
        let obstacle = obstacle_to_checkpoints(desc);
        let wants_checkpoints = training && (desc.checkpoint.is_some() || desc.trainer.resume);
        if wants_checkpoints && let Some(obstacle) = obstacle {
            let key = if desc.checkpoint.is_some() { "checkpoint" } else { "trainer.resume" };
            return Err(
                Error::config(format!("this run cannot have checkpoints: {obstacle}")).at(key)
            );
        }
        let stopping = if training { EarlyStopping::of(desc)? } else { None };
        let gate = desc.eval.as_ref().and_then(|eval| eval.gate.as_ref()).filter(|_| training);
        let problem = "compares a period with those before it, and so belongs in follow.gate";
        require(gate.is_none_or(|gate| gate.max_drop.is_none()), "eval.gate.max_drop", problem)?;
        if training && desc.follow.is_some() {
            tracing::warn!(
                "[follow] has no effect without --follow, so all files are trained on as one dataset"
            );
        }
        let gate = gate
            .map(|it| Gate::new(it, program).map_err(|error| error.at("eval.gate")))
            .transpose()?;
        Ok(Self {
            values,
            dump_path,
            stopping,
            gate,
            model_path,
            allows_checkpoints: obstacle.is_none(),
        })
    }
}

/// Why the run could not be resumed from a checkpoint, if it could not.
fn obstacle_to_checkpoints(desc: &TrainerDesc) -> Option<&'static str> {
    if desc.trainer.output.is_none() {
        Some("there is no folder for them; set trainer.output")
    } else if desc.has_peer_layers() {
        Some("the other side of a `send` or `recv` layer would not go back to the same batch")
    } else {
        None
    }
}

fn check_trainable(desc: &TrainerDesc, program: &Program) -> Result<()> {
    let problem = "training needs a [model]; `infer` can dump slots without one";
    require(desc.model.is_some(), "model", problem)?;
    let problem = "training needs the name of the layer to minimise";
    require(program.loss().is_some(), "model.loss", problem)?;
    let problem = "training needs an [optimizer] with a type and a learning_rate";
    require(desc.optimizer.is_some(), "optimizer", problem)?;
    let parameters = program.value_ids().filter(|id| program.param_kind(*id).is_some());
    let (trained, idle): (Vec<_>, Vec<_>) = parameters.partition(|id| program.is_trained(*id));
    let idle: Vec<&str> =
        idle.into_iter().filter(|id| !program.is_frozen(*id)).map(|id| program.name(id)).collect();
    require(
        !trained.is_empty(),
        "model.loss",
        "the loss depends on no table or layer with weights that is not frozen, so nothing would be trained",
    )?;
    if !idle.is_empty() {
        let idle = idle.join(", ");
        tracing::warn!("the loss does not depend on {idle}, which will not be trained");
    }
    Ok(())
}

fn dump_path(desc: &TrainerDesc, model_path: Option<&Path>) -> Result<Option<PathBuf>> {
    let Some(dump) = &desc.dump else { return Ok(None) };
    let path = dump.path.clone().or_else(|| Some(desc.trainer.output.as_ref()?.join("dump")));
    let [folder, model] = [path.as_deref(), model_path].map(|it| std::path::absolute(it?).ok());
    let inside = folder.zip(model).is_some_and(|(folder, model)| folder.starts_with(model));
    let problem = "is inside the model's folder, which saving replaces; choose another";
    require(!inside, "dump.path", problem)?;
    if dump.sample.is_none() && dump.interval != DumpDesc::default().interval {
        tracing::warn!("dump.interval has no effect without dump.sample, so every row is dumped");
    }
    if path.is_none() {
        tracing::warn!(
            "nothing is dumped, because neither dump.path nor trainer.output names a folder"
        );
    }
    Ok(path)
}
