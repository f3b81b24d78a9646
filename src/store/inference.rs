//! A model as scoring needs it.

use std::sync::Arc;

use oxteam_base::{Error, Pool, Result, names};
use oxteam_collective::{Cluster, Group, GroupOptions};
use oxteam_dataset::{Catalogue, DatasetDesc, GivenHistories, Schema, SlotType};
use oxteam_engine::{Devices, ModelDesc, OpRegistry, OptimizerDesc, Program, RootScope, TableDesc};

use super::{SavedModel, load_weights};
use crate::config::TrainerDesc;

/// The layers that the outputs need, and the layout of the rows with all other slots skipped.
#[derive(Clone)]
pub(crate) struct InferenceModel {
    /// The slots that only training reads, such as labels. A file to score has all of them or none.
    pub optional_slots: Vec<String>,
    pub dataset: DatasetDesc,
    pub model: ModelDesc,
}

impl InferenceModel {
    /// The model of `desc`, cut down as by [`pruned`](Self::pruned).
    pub fn of(desc: &TrainerDesc, outputs: &[String]) -> Result<Self> {
        // The recorded folders of tables on disk hold from anywhere.
        let (dataset, model) =
            (desc.dataset.layout(), desc.recorded().model.unwrap_or_default().unplaced());
        Self { optional_slots: Vec::new(), dataset, model }.pruned(outputs)
    }

    /// Cuts it down to `outputs`, or else to the model's own. With neither, nothing is left out.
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
            let nearest = names::suggest(name, layers());
            return Err(Error::config(format!("the saved model has no layer `{name}`; {nearest}")));
        }
        let (model, used) = self.model.pruned(outputs)?;
        let metrics = self.model.metrics.iter().flat_map(|metric| &metric.inputs);
        let measured: Vec<String> = self.model.loss.iter().chain(metrics).cloned().collect();
        let (_, read_in_training) = self.model.pruned(&measured)?;
        let mut optional_slots = self.optional_slots.clone();
        for slot in &self.dataset.slots {
            let is_target = matches!(slot.kind, SlotType::Label | SlotType::Weight);
            let mut unused = names::expand(&slot.name)?;
            unused.retain(|name| {
                (is_target || read_in_training.contains(name)) && !used.contains(name)
            });
            optional_slots.extend(unused);
        }
        let mut dataset = self.dataset.clone();
        dataset.slots = Schema::new(&dataset)?.slots_using(&used)?;
        Ok(Self { optional_slots, dataset, model })
    }

    /// What makes batches of rows with their own histories, and the catalogue, if it has `dataset.history`.
    pub fn histories(
        &self,
        saved: &SavedModel,
        schema: &Schema,
    ) -> Result<Option<(GivenHistories, Arc<Catalogue>)>> {
        let Some(catalogue) = saved.catalogue(schema)? else { return Ok(None) };
        let (_, used) = self.model.pruned(&self.model.outputs)?;
        Ok(Some((GivenHistories::new(schema, &used, Arc::clone(&catalogue))?, catalogue)))
    }

    /// Whether the parameter of this name belongs to one of its layers or tables.
    pub fn uses(&self, parameter: &str) -> bool {
        let in_layer =
            |layer: &str| parameter.strip_prefix(layer).is_some_and(|rest| rest.starts_with('.'));
        self.model.tables.iter().any(|table| {
            table.name == parameter || (table.min_count.is_some() && in_layer(&table.name))
        }) || self.model.layers.iter().any(|layer| in_layer(layer.owner()))
    }

    /// Builds it on the CPU with the weights of `saved`. Given an `optimizer`, its state is loaded
    /// too.
    pub fn load(
        &self,
        saved: &SavedModel,
        ops: &OpRegistry,
        optimizer: Option<&OptimizerDesc>,
        pool: &Pool,
    ) -> Result<(Schema, Arc<Program>, Arc<RootScope>)> {
        let schema = Schema::new(&self.dataset).map_err(|error| error.at("dataset"))?;
        let mut model = self.model.clone();
        for TableDesc { name, memory_gb, disk, .. } in &mut model.tables {
            match disk {
                // A table's budget is for one rank's share, but here it holds the rows of all ranks.
                None => *memory_gb = memory_gb.and(Some(1e9)),
                Some(folder) if tempfile::tempfile_in(&folder).is_ok() => {}
                // It was trained on another machine, or by another user.
                Some(folder) => {
                    let lost = std::mem::replace(folder, std::env::temp_dir());
                    let (lost, folder) = (lost.display(), folder.display());
                    tracing::warn!(
                        "there is no folder {lost} to write to, so table `{name}` keeps its cold rows in {folder}; choose another with TMPDIR, or in scoring with --disk"
                    );
                }
            }
        }
        let program = Arc::new(Program::new(&model, schema.slots(), ops, optimizer)?);
        saved.verify_share(0, 1, pool)?;
        let mut cpu = Devices::default();
        cpu.pool = pool.clone();
        let root = RootScope::new(&program, 0, &cpu)?;
        load_weights(saved, &root, &single_rank()?, pool)?.require_all(saved)?;
        let schema = schema.with_rules(program.rules()).for_scoring(&self.optional_slots);
        Ok((schema, program, Arc::new(root)))
    }
}

/// The group of a process that works by itself.
pub(super) fn single_rank() -> Result<Group> {
    Cluster::threads(1).remove(0).init(GroupOptions::default())
}
