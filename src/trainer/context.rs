//! What every part of a run needs to know.

use std::path::Path;
use std::sync::Arc;

use oxteam_base::{Cancel, Pool, Result};
use oxteam_dataset::{LatestCatalogue, SideTable};
use oxteam_engine::{Program, RootScope};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Distributed, Mirror, MultiTrainer, Stages};
use crate::config::TrainerDesc;
use crate::store::{InferenceModel, InputProfiles, Saver, Storage};

/// The parts of a trainer that stay the same throughout a run. It borrows nothing, so that the
/// rest of the trainer can be changed beside it.
pub(super) struct RunContext {
    pub desc: TrainerDesc,
    pub program: Arc<Program>,
    pub root: Arc<RootScope>,
    pub dist: Arc<Distributed>,
    pub stages: Arc<Stages>,
    pub pool: Pool,
    pub cancel: Cancel,
    pub storage: Storage,
    /// Only an output folder on another system has one.
    pub mirror: Option<Arc<Mirror>>,
    tables: Vec<Arc<SideTable>>,
    catalogue: LatestCatalogue,
}

impl RunContext {
    pub fn new(trainer: &MultiTrainer) -> Self {
        Self {
            desc: trainer.desc.clone(),
            program: Arc::clone(&trainer.stages.partition.whole),
            root: Arc::clone(&trainer.root),
            dist: Arc::clone(&trainer.dist),
            stages: Arc::clone(&trainer.stages),
            pool: trainer.pool.clone(),
            cancel: trainer.cancel.current(),
            storage: trainer.storage.clone(),
            mirror: trainer.output_folder.mirror.clone(),
            tables: trainer.datasets.main.schema().tables().to_vec(),
            catalogue: Arc::clone(&trainer.datasets.catalogue),
        }
    }

    /// [`Distributed::all_gather`], which ends early if the run is cancelled.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        what: &str,
        own: &T,
    ) -> Result<Vec<T>> {
        self.dist.all_gather(what, own, &self.cancel)
    }

    pub fn saver<'a>(&'a self, inputs: &'a InputProfiles) -> Saver<'a> {
        Saver::new(&self.root, (inputs, &self.tables), self.dist.group(&self.cancel), &self.pool)
            .with_catalogue(self.catalogue.lock().clone())
            .with_storage(&self.storage)
    }

    /// Brings a remote output folder's small files up to date, and fails if another run has taken
    /// it. This comes before each save.
    pub fn push_outputs(&self) -> Result<()> {
        self.mirror.as_deref().map_or(Ok(()), Mirror::push)
    }

    /// Whether `OUTPUT/model` exists.
    pub fn has_model(&self) -> Result<bool> {
        self.desc.trainer.model_path().map_or(Ok(false), |path| self.storage.has_save(&path))
    }

    /// Saves the inference model, with `inputs` as the profile of its training rows.
    pub fn save_model(&self, folder: &Path, inputs: &InputProfiles) -> Result<()> {
        self.push_outputs()?;
        self.saver(inputs).save_model(folder, &InferenceModel::of(&self.desc, &[])?)
    }

    /// Fails unless each stage's ranks have the same bits in its dense parameters.
    pub fn check_replicas(&self, when: &str) -> Result<()> {
        self.stages.own().try_for_each(|(stage, comm)| {
            comm.check_replicas(RootScope::of_stage(&self.root, stage), when, &self.cancel)
        })
    }

    /// Logs the warnings on rank 0 only, as all ranks have the same ones.
    pub fn warn(&self, warnings: &[String]) {
        if self.dist.is_rank_zero() {
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }
    }
}
