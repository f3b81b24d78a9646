//! What loading has restored and what it has not, and the warnings about that.

use std::collections::BTreeSet;

use oxteam_base::stream::real_path;
use oxteam_base::{Error, Result, names};
use oxteam_dataset::{SlotDesc, SlotType};
use oxteam_engine::{LayerDesc, WarmStart, WhenFull};

use super::{DeltaBase, InputProfiles, SavedModel};
use crate::config::TrainerDesc;

/// The outcome of a load.
#[derive(Default)]
pub(crate) struct LoadReport {
    pub loaded: Vec<String>,
    /// The model's parameters that the files lack.
    pub missing: Vec<String>,
    /// The files' parameters that the model lacks.
    pub ignored: Vec<String>,
    /// The number of updates so far, if the optimizer's state was restored.
    pub step: Option<u64>,
    /// The files hold the state of another kind of optimizer.
    pub other_optimizer: bool,
    /// The tables that count their ids, but were saved without counts.
    pub uncounted: BTreeSet<String>,
    /// The tables whose memory budgets were too small, and how many ids all ranks dropped of each.
    pub dropped: Vec<(String, u64)>,
    /// The passes over the data that a checkpoint's run had made.
    pub passes: u64,
    /// The checkpoint, if the parameters now equal it exactly, so that a delta can build on it.
    pub base: Option<DeltaBase>,
    pub inputs: InputProfiles,
    pub warm_start: WarmStart,
}

impl LoadReport {
    pub fn require_all(&self, saved: &SavedModel) -> Result<()> {
        match &self.missing[..] {
            [] => Ok(()),
            new => Err(Error::data(format!("{} lacks {}", saved.path.display(), new.join(", ")))),
        }
    }

    /// Warns of ids that did not fit a table's budget. If the run would go on to replace the files
    /// that still have them, it fails instead, unless the table has `when_full = "evict"`.
    pub fn check_room(&self, saved: &SavedModel, desc: &TrainerDesc, warns: bool) -> Result<()> {
        let output = desc.trainer.output.as_ref().and_then(|path| real_path(path).ok());
        let source = real_path(&saved.path).ok();
        let replaces = source.zip(output).is_some_and(|(source, output)| {
            ["model", "checkpoints", "published"]
                .iter()
                .any(|name| source.starts_with(output.join(name)))
        });
        for (name, count) in &self.dropped {
            let problem = format!(
                "the memory_gb of table `{name}`, which each rank has for its share, leaves no room for {count} of the ids in {}",
                saved.path.display()
            );
            let mut tables = desc.model.iter().flat_map(|model| &model.tables);
            let evicts = tables.any(|it| it.name == *name && it.when_full == Some(WhenFull::Evict));
            if replaces && !evicts {
                return Err(Error::config(format!(
                    "{problem}, and this run would replace that; raise memory_gb, use more ranks, or set the table's when_full = \"evict\" to drop them"
                )));
            } else if warns {
                tracing::warn!("{problem}; those with the lowest scores were dropped");
            }
        }
        Ok(())
    }

    /// Logs what a run of `desc` starts from.
    pub fn log(&self, saved: &SavedModel, desc: &TrainerDesc) {
        let path = saved.path.display();
        let state = match (self.step, &desc.optimizer) {
            (_, None) => String::new(),
            (Some(step), _) => format!(", and the optimizer at step {step}"),
            (None, _) => "; the optimizer starts afresh".to_owned(),
        };
        tracing::info!("restored {} from {path}{state}", self.loaded.join(", "));
        if self.other_optimizer && desc.optimizer.is_some() {
            tracing::warn!("{path} has the state of another optimizer, which is ignored");
        }
        if desc.optimizer.is_some() {
            let tables = || desc.model.iter().flat_map(|model| &model.tables);
            let keeps_all = |name: &String| {
                tables().any(|it| it.name == *name && it.disk.is_some() && it.min_score.is_none())
            };
            for table in self.uncounted.iter().filter(|name| !keeps_all(name)) {
                tracing::warn!(
                    "{path} has no counts for `{table}`, so a `min_score` or a budget drops its ids unless they are shown again first; to keep them, count for a while before adding those keys"
                );
            }
        }
        if !self.ignored.is_empty() {
            let ignored = self.ignored.join(", ");
            tracing::warn!("{path} also has {ignored}, which the model does not use");
        }
        log_warm_start(&self.warm_start);
        warn_of_changes(saved, desc, &self.warm_start);
    }
}

fn log_warm_start(WarmStart { carried, added, removed, in_place_of_others }: &WarmStart) {
    let list = |slots: &BTreeSet<String>| {
        names::as_ranges(&Vec::from_iter(slots.iter().cloned())).join(", ")
    };
    if !carried.is_empty() {
        let params = Vec::from_iter(carried.keys().map(String::as_str)).join(", ");
        let changes = [("new, and at zero weight", added), ("dropped", removed)];
        let changes = changes.iter().filter(|(_, slots)| !slots.is_empty());
        let changes =
            Vec::from_iter(changes.map(|(what, slots)| format!("; {what}: {}", list(slots))));
        tracing::info!(
            "kept the weights of {params} for each input that remains{}",
            changes.concat()
        );
    }
    if !in_place_of_others.is_empty() {
        tracing::warn!(
            "{} took over the weights of slots that were in the same place, as is right for a new name; a new slot starts at zero weight if it is listed in another place",
            list(in_place_of_others)
        );
    }
}

/// Weights load by name and shape, so they would also load under another namespace, scale or
/// activation, and then score nonsense.
fn warn_of_changes(saved: &SavedModel, desc: &TrainerDesc, warm_start: &WarmStart) {
    let Some((dataset, model)) = saved.description() else { return };
    let mut changed = Vec::new();
    let is_read = |slot: &&SlotDesc| slot.kind != SlotType::Skip;
    for new in desc.dataset.slots.iter().filter(is_read) {
        let mut old = dataset.slots.iter().filter(is_read);
        if old.any(|old| old.name == new.name && !new.encodes_like(old)) {
            changed.push(new.name.as_str());
        }
    }
    let [old, new] =
        [model, desc.model.as_ref()].map(|model| model.cloned().unwrap_or_default().unplaced());
    let follows_the_inputs = |old: &LayerDesc, new: &LayerDesc| match new.op.as_str() {
        "linear" if warm_start.carried.contains_key(&format!("{}.w", new.owner())) => {
            (&old.op, old.activation()) == (&new.op, new.activation())
        }
        "embedding" | "concat" if !warm_start.carried.is_empty() => {
            let mut old = old.clone();
            old.inputs.clone_from(&new.inputs);
            old == *new
        }
        _ => false,
    };
    for new in &new.layers {
        let differs = |old: &LayerDesc| old != new && !follows_the_inputs(old, new);
        if old.layers.iter().any(|old| old.name == new.name && differs(old)) {
            changed.push(&new.name);
        }
    }
    if !changed.is_empty() {
        let (path, changed) = (saved.path.display(), changed.join(", "));
        tracing::warn!("{path} was trained with another definition of {changed}");
    }
}
