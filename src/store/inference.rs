//! A model as scoring needs it.

use std::sync::Arc;

use oxteam_base::{Error, Pool, Result, names};
use oxteam_collective::{Cluster, Group, GroupOptions};
use oxteam_dataset::{DatasetDesc, Schema, SlotType};
use oxteam_engine::{Devices, ModelDesc, OpRegistry, OptimizerDesc, Program, RootScope};

use super::load::load_weights;
use super::saved::SavedModel;
use crate::config::TrainerDesc;

/// The layers that the outputs need, and the layout of the rows, in which all other slots are skipped.
#[derive(Clone)]
pub(crate) struct InferenceModel {
    /// The skipped slots that only training reads. A file has all of them or none.
    pub optional_slots: Vec<String>,
    pub dataset: DatasetDesc,
    pub model: ModelDesc,
}

impl InferenceModel {
    /// Without `outputs` of its own or given ones, nothing is left out.
    pub fn of(desc: &TrainerDesc, outputs: &[String]) -> Result<Self> {
        let (dataset, model) =
            (desc.dataset.layout(), desc.model.clone().unwrap_or_default().unplaced());
        Self { optional_slots: Vec::new(), dataset, model }.pruned(outputs)
    }

    pub fn pruned(&self, outputs: &[String]) -> Result<Self> {
        let outputs = if outputs.is_empty() { &self.model.outputs } else { outputs };
        if outputs.is_empty() {
            return Ok(self.clone());
        }
        let layers = || self.model.layers.iter().map(|layer| &layer.name);
        let is_slot = |name: &String| {
            self.dataset.slots.iter().any(|slot| slot.kind != SlotType::Skip && slot.name == *name)
        };
        let is_known = |name: &&String| {
            layers().any(|layer| layer == *name)
                || is_slot(name)
                || self.model.outputs.contains(name)
        };
        if let Some(name) = outputs.iter().find(|name| !is_known(name)) {
            return Err(Error::config(format!(
                "the saved model has no layer `{name}`; {}",
                names::suggest(name, layers())
            )));
        }
        let (model, used) = self.model.pruned(outputs)?;
        let judges = self
            .model
            .loss
            .iter()
            .chain(self.model.metrics.iter().flat_map(|metric| &metric.inputs));
        let (_, judged) = self.model.pruned(&judges.cloned().collect::<Vec<_>>())?;
        let mut optional_slots = self.optional_slots.clone();
        for slot in &self.dataset.slots {
            let is_target = |name: &String| {
                matches!(slot.kind, SlotType::Label | SlotType::Weight) || judged.contains(name)
            };
            optional_slots.extend(
                names::expand(&slot.name)?
                    .into_iter()
                    .filter(|name| is_target(name) && !used.contains(name)),
            );
        }
        let mut dataset = self.dataset.clone();
        dataset.slots = Schema::new(&dataset)?.slots_using(&used)?;
        Ok(Self { optional_slots, dataset, model })
    }

    /// Whether a parameter is one of its own.
    pub fn uses(&self, parameter: &str) -> bool {
        let in_layer =
            |layer: &str| parameter.strip_prefix(layer).is_some_and(|rest| rest.starts_with('.'));
        self.model.tables.iter().any(|table| {
            table.name == parameter || (table.min_count.is_some() && in_layer(&table.name))
        }) || self.model.layers.iter().any(|layer| in_layer(&layer.name))
    }

    /// Builds it on the CPU, with the weights of `saved`, and with an `optimizer` its state too.
    pub fn load(
        &self,
        saved: &SavedModel,
        ops: &OpRegistry,
        optimizer: Option<&OptimizerDesc>,
        pool: &Pool,
    ) -> Result<(Schema, Arc<Program>, Arc<RootScope>)> {
        let schema = Schema::new(&self.dataset).map_err(|error| error.at("dataset"))?;
        let mut model = self.model.clone();
        // A budget is one rank's, and here are all ranks' rows.
        for table in model.tables.iter_mut().filter(|table| table.memory_gb.is_some()) {
            table.memory_gb = Some(1e9);
        }
        let program = Arc::new(Program::new(&model, schema.slots(), ops, optimizer)?);
        saved.verify_share(0, 1, pool)?;
        let mut cpu = Devices::default();
        cpu.pool = pool.clone();
        let root = RootScope::new(&program, 0, &cpu)?;
        load_weights(saved, &root, &single_rank()?, pool, None)?.require_all(saved)?;
        Ok((
            schema.with_rules(program.rules()).for_scoring(&self.optional_slots),
            program,
            Arc::new(root),
        ))
    }
}

/// The group of a process that works by itself.
pub(super) fn single_rank() -> Result<Group> {
    Cluster::threads(1).remove(0).init(GroupOptions::default())
}
