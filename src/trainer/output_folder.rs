//! Keeping two runs out of one output folder, and one run from destroying another's results.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::stream::{scheme_of, try_lock};
use oxteam_base::{Error, ErrorKind, IoContext, Result};
use oxteam_dump::new_run_id;

use super::Distributed;
use super::mirror::{Mirror, is_run_file};
use super::rejects::rejects_path;
use crate::config::{TrainerDesc, TrainerOptions};
use crate::store::{CheckpointDir, PublishedDir, Storage};

/// A trainer's hold on its output folder. With several ranks, rank 0 has it for all.
pub(super) struct OutputFolder {
    /// Held during a run. The system frees it however the process ends.
    lock: Option<Lock>,
    /// What the folder holds was written by this trainer, which may therefore replace it.
    is_own: bool,
    /// On another system, the name that the next checkpoint would have got when the run first looked.
    next_checkpoint: Option<String>,
    storage: Storage,
    /// Each rank has one, if the folder is on another system.
    pub mirror: Option<Arc<Mirror>>,
}

struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while another thread's new child briefly shares the descriptor.
        let _ = self.0.unlock();
    }
}

impl OutputFolder {
    pub fn new(storage: &Storage) -> Self {
        Self {
            lock: None,
            is_own: false,
            next_checkpoint: None,
            storage: storage.clone(),
            mirror: None,
        }
    }

    /// Of a remote folder, it fetches the small files that this rank may change.
    pub fn fetch(&mut self, desc: &TrainerDesc, dist: &Distributed) -> Result<()> {
        let is_first = dist.is_rank_zero() && dist.file_ranks.rank == 0;
        let rejects = rejects_path(desc, Some(Path::new("")), dist.file_ranks);
        let is_own = |name: &str| dist.reads() && rejects.as_deref() == Some(Path::new(name));
        let wanted = |name: &str| is_run_file(name) && (is_first || is_own(name));
        let mirror =
            desc.trainer.output.as_ref().map(|output| Mirror::of(output, &self.storage, wanted));
        let mirror = mirror.transpose().map_err(|error| error.at("trainer.output"))?;
        self.mirror = mirror.flatten().map(Arc::new);
        Ok(())
    }

    /// Where the run writes its small files.
    pub fn local<'a>(&'a self, options: &'a TrainerOptions) -> Option<&'a Path> {
        let output = options.output.as_deref()?;
        Some(self.mirror.as_deref().map_or(output, Mirror::local))
    }

    /// Keeps other runs out of the folder, if it exists.
    pub fn lock(&mut self, options: &TrainerOptions) -> Result<()> {
        let Some(output) = &options.output else { return Ok(()) };
        if scheme_of(output).is_some() && self.next_checkpoint.is_none() {
            self.next_checkpoint = Some(
                CheckpointDir::of(output, &self.storage)
                    .next_name()
                    .map_err(|error| error.at("trainer.output"))?,
            );
        }
        if self.lock.is_some() || scheme_of(output).is_some() || !output.is_dir() {
            return Ok(());
        }
        let path = output.join(".lock");
        let file = File::options().append(true).create(true).open(&path).cannot("create", &path)?;
        if !try_lock(&file) {
            let output = output.display();
            let problem = format!("another run is using {output}; give each run its own folder");
            return Err(Error::config(problem).at("trainer.output"));
        }
        self.lock = Some(Lock(file));
        Ok(())
    }

    /// Takes over a folder on another system. A run that goes on from its checkpoints fails if
    /// another has saved there since [`lock`](Self::lock), as that may have removed what it has loaded.
    pub fn claim(&mut self, output: &Path, resumes: bool) -> Result<()> {
        let Some(expected) = self.next_checkpoint.take() else { return Ok(()) };
        self.storage.claim(output, new_run_id()).map_err(|error| error.at("trainer.output"))?;
        if !resumes || CheckpointDir::of(output, &self.storage).next_name()? == expected {
            return Ok(());
        }
        let problem = format!(
            "another run has saved in {} while this one was starting, and will now stop; start this one again",
            output.display()
        );
        Err(Error::new(ErrorKind::Io, problem))
    }

    pub fn unlock(&mut self) {
        (self.lock, self.next_checkpoint) = (None, None);
        self.mirror.iter().for_each(|mirror| mirror.close());
    }

    /// Fails if the run would destroy another run's results, and was not told to.
    pub fn check(&mut self, options: &TrainerOptions, resumes: bool) -> Result<()> {
        let Some(output) = &options.output else { return Ok(()) };
        let checkpoint_dir = CheckpointDir::of(output, &self.storage);
        self.lock(options)?;
        if self.is_own || resumes {
            return Ok(());
        }
        let (has_model, has_checkpoints) =
            (self.has_model(options)?, !checkpoint_dir.list()?.is_empty());
        // Its checkpoints alone say which periods it has trained on, so not even `overwrite` may take them.
        let follows =
            has_checkpoints && !PublishedDir::of(output, &self.storage).numbers()?.is_empty();
        let problem = format!(
            "{} holds a run of `train --follow`; go on with --follow, or name another folder",
            output.display()
        );
        require(!follows, "trainer.output", problem)?;
        require(
            !options.starts_in(&checkpoint_dir.folder),
            "trainer.init_from",
            "is among the checkpoints that this run would replace; give it another trainer.output",
        )?;
        require(
            !(options.resume
                && options.model_path().is_some_and(|model| options.starts_in(&model))),
            "trainer.init_from",
            "is the model that this run replaces, so a repeated run would train its rows twice; give it another trainer.output, or do not resume",
        )?;
        let may_replace = options.overwrite || (options.resume && !has_checkpoints);
        let held = if has_checkpoints { "checkpoints" } else { "model" };
        let resume = if has_checkpoints { "go on with --resume, " } else { "" };
        let problem = format!(
            "{} holds an earlier run's {held}; replace that run with --overwrite, {resume}or name another folder",
            output.display()
        );
        require(may_replace || !(has_model || has_checkpoints), "trainer.output", problem)
    }

    /// Makes the folder this trainer's. A run that starts afresh removes another's checkpoints,
    /// which would not fit its dump.
    pub fn take_over(&mut self, options: &TrainerOptions, resumes: bool) -> Result<()> {
        let Some(output) = &options.output else { return Ok(()) };
        let mut checkpoint_dir = CheckpointDir::of(output, &self.storage);
        if self.mirror.is_none() {
            fs::create_dir_all(output).cannot("create the output folder", output)?;
        }
        self.check(options, resumes)?;
        self.claim(output, options.resume)?;
        checkpoint_dir.remove_leftovers()?;
        if !std::mem::replace(&mut self.is_own, true) && !resumes {
            checkpoint_dir.clear()?;
            if !options.overwrite && self.has_model(options)? {
                tracing::warn!(
                    "{} has no checkpoint to resume, so this run starts afresh and will replace the model there",
                    output.display()
                );
            }
        }
        Ok(())
    }

    pub fn has_model(&self, options: &TrainerOptions) -> Result<bool> {
        let Some(model) = options.model_path() else { return Ok(false) };
        if self.mirror.is_some() {
            return self.storage.has_save(&model);
        }
        Ok(model.read_dir().is_ok_and(|mut files| files.next().is_some()))
    }
}
