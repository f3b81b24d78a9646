//! What loading has restored and what it has not, and the warnings about that.

use std::collections::BTreeSet;

use oxteam_base::{Error, Result};
use oxteam_dataset::{SlotDesc, SlotType};
use oxteam_engine::WhenFull;

use super::saved::Metadata;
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
        let output = desc.trainer.output.as_ref().and_then(|path| path.canonicalize().ok());
        let source = saved.path.canonicalize().ok();
        let replaces = source.zip(output).is_some_and(|(source, output)| {
            ["model", "checkpoints"].iter().any(|name| source.starts_with(output.join(name)))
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
            for table in &self.uncounted {
                tracing::warn!(
                    "{path} has no counts for `{table}`, so a `min_score` or a budget drops its ids unless they are shown again first; to keep them, count for a while before adding those keys"
                );
            }
        }
        if !self.ignored.is_empty() {
            let ignored = self.ignored.join(", ");
            tracing::warn!("{path} also has {ignored}, which the model does not use");
        }
        warn_of_changes(saved, desc);
    }
}

/// Weights load by name and shape, so they would also load under another namespace, scale or
/// activation, and then score nonsense.
fn warn_of_changes(saved: &SavedModel, desc: &TrainerDesc) {
    let (dataset, model) = match &saved.metadata {
        Metadata::Model(inference) => (&inference.dataset, Some(&inference.model)),
        Metadata::Checkpoint { desc, .. } => (&desc.dataset, desc.model.as_ref()),
        _ => return,
    };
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
    for new in &new.layers {
        if old.layers.iter().any(|old| old.name == new.name && old != new) {
            changed.push(&new.name);
        }
    }
    if !changed.is_empty() {
        let (path, changed) = (saved.path.display(), changed.join(", "));
        tracing::warn!("{path} was trained with another definition of {changed}");
    }
}
