//! Finding the checkpoint to resume from, and checking that it belongs to this run.

use std::path::{Path, PathBuf};

use oxteam_base::stream::scheme_of;
use oxteam_base::{Cancel, Error, ErrorKind, Pool, Result};
use oxteam_dataset::Fingerprint;
use oxteam_dump::{DumpDesc, DumpEpochs, PartState};
use serde::de::IgnoredAny;

use super::Distributed;
use crate::config::{FlatConfig, TrainerDesc};
use crate::store::{CheckpointDir, Progress, SavedModel, Storage};

/// Keys that may change, as neither the order of the rows nor the meaning of the weights depends on
/// them. Those that choose rows are checked later, by their effect.
const CHANGEABLE_KEYS: [&str; 41] = [
    "checkpoint",
    "dataset.cache",
    "dataset.files",
    "dataset.max_bad_share",
    "dataset.on_bad_row",
    "dataset.pipe_timeout",
    "dataset.readers",
    "dataset.rejects",
    "dataset.shard",
    "dump.converter_timeout",
    "dump.path",
    "eval",
    "follow",
    "model.outputs",
    "storage",
    "trainer.batches_per_step",
    "trainer.debug",
    "trainer.deterministic",
    "trainer.epochs",
    "trainer.fetch",
    "trainer.init_from",
    "trainer.init_vectors",
    "trainer.keep",
    "trainer.log_every",
    "trainer.nccl",
    "trainer.output",
    "trainer.overwrite",
    "trainer.plain_gpu",
    "trainer.plain_hogwild",
    "trainer.precision",
    "trainer.print_period",
    "trainer.resume",
    "trainer.stages",
    "trainer.staleness",
    "trainer.streams",
    "trainer.strict",
    "trainer.tf32",
    "trainer.thread_barrier",
    "trainer.timeout",
    "trainer.untrained",
    "trainer.wire",
];

/// A table's keys that may change, so that one which has filled its budget can go on.
const EVICTION_KEYS: [&str; 9] = [
    ".min_count",
    ".decay",
    ".min_score",
    ".max_age",
    ".shrink_every",
    ".show_score",
    ".memory_gb",
    ".when_full",
    ".disk",
];

/// The intact checkpoint that the next training run goes on from.
pub(super) struct ResumePoint {
    pub checkpoint: SavedModel,
    /// The description of the run that saved it.
    pub before: TrainerDesc,
    pub progress: Progress,
    /// The newer checkpoints, which are all damaged.
    pub damaged: Vec<PathBuf>,
}

impl ResumePoint {
    /// Finds the newest checkpoint that is not damaged. `desc` takes its kind of worker and its
    /// step size from that, unless it sets its own.
    pub fn find(
        desc: &mut TrainerDesc,
        storage: &Storage,
        dist: &Distributed,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<Option<Self>> {
        let Some(dir) = desc.trainer.output.as_deref().map(|it| CheckpointDir::of(it, storage))
        else {
            return Ok(None);
        };
        let found = newest_whole(&dir, desc.trainer.overwrite, dist, pool, cancel)?;
        found.map(|(checkpoint, damaged)| Self::new(checkpoint, damaged, desc)).transpose()
    }

    fn new(checkpoint: SavedModel, damaged: Vec<PathBuf>, desc: &mut TrainerDesc) -> Result<Self> {
        let Some((before, Some(progress))) = checkpoint.run() else {
            if checkpoint.follow_state::<IgnoredAny>()?.is_some() {
                let path = checkpoint.path().display();
                return Err(Error::config(format!(
                    "{path} was saved by `train --follow`; go on with --follow"
                )));
            }
            return Err(Error::config(format!(
                "{} was saved between runs, and has none to resume; name it in trainer.init_from",
                checkpoint.path().display()
            )));
        };
        let (options, earlier) = (&mut desc.trainer, &before.trainer);
        let worker = if earlier.combines_batches() { "sync" } else { earlier.worker_name() };
        options.worker.get_or_insert_with(|| worker.to_owned());
        if options.combines_batches() && !progress.steps_grow {
            options.batches_per_step.get_or_insert(progress.batches_per_step);
        }
        let this = Self { before: before.clone(), progress: progress.clone(), checkpoint, damaged };
        this.check_config(desc)?;
        Ok(this)
    }

    pub fn path(&self) -> &Path {
        self.checkpoint.path()
    }

    /// Fails if `desc` differs from the checkpoint's config in a key that must stay the same.
    pub fn check_config(&self, desc: &TrainerDesc) -> Result<()> {
        let Progress { batches_per_step, steps_grow, .. } = self.progress;
        let before = fixed_keys(&self.before, (!steps_grow).then_some(batches_per_step))?;
        let now = fixed_keys(desc, desc.trainer.batches_per_step)?;
        // A change of the step size may only follow from another one, so it is reported last.
        let first =
            before.differences(&now).min_by_key(|(key, ..)| *key == "trainer.batches_per_step");
        if let Some((key, was, is)) = first {
            return Err(self.refusal(format!("it was {was}, and is {is} now")).at(key));
        }
        let epochs = self.before.trainer.epochs;
        if desc.trainer.epochs < epochs {
            let problem = format!("it was {epochs}, and can only be raised");
            return Err(self.refusal(problem).at("trainer.epochs"));
        }
        Ok(())
    }

    /// Fails unless the rest of the run would get the same rows. `fresh` is the progress of a run
    /// that would start now.
    pub fn check_rows(&self, fresh: &Progress, desc: &TrainerDesc) -> Result<()> {
        let (before, appends) =
            (&self.progress, desc.dump.as_ref().is_some_and(|dump| dump.append));
        Fingerprint::compare(&before.data, &fresh.data)
            .map_err(|error| self.refusal(error.to_string()).at("dataset.files"))?;
        let is_chosen_alike =
            self.is_unchanged(desc, "eval.by")? && self.is_unchanged(desc, "eval.split")?;
        if before.holdout != fresh.holdout
            || self.before.holds_last_items() != desc.holds_last_items()
            || (fresh.holdout.is_some() && !is_chosen_alike)
        {
            return Err(self.refusal("other rows would be held out".to_owned()).at("eval"));
        }
        let same_batches = before.uneven_sharing == fresh.uneven_sharing
            && (before.ranks == fresh.ranks || fresh.uneven_sharing.is_none());
        if !(same_batches || before.epoch_ended) {
            let problem = format!(
                "within an epoch, {} rank(s) can take over from {} only if both shard by \"batches\", with no global shuffle in memory",
                fresh.ranks, before.ranks
            );
            return Err(self.refusal(problem).at("dataset.shard"));
        }
        let dumps_remotely = |desc: &TrainerDesc| {
            let own = desc.dump.as_ref().and_then(|dump| dump.path.as_ref());
            own.or(desc.trainer.output.as_ref()).is_some_and(|path| scheme_of(path).is_some())
        };
        if !before.dump.is_empty() && dumps_remotely(&self.before) != dumps_remotely(desc) {
            let problem = "a dump cannot move between this machine and another system";
            return Err(self.refusal(problem.to_owned()).at("dump.path"));
        }
        if appends && before.ranks != fresh.ranks {
            let problem = format!("{} rank(s) were appending", before.ranks);
            return Err(self.refusal(problem).at("dump.append"));
        }
        Ok(())
    }

    /// Whether new evaluations have the same rows and metric as the earlier ones, and so compare.
    pub fn has_same_criterion(&self, fresh: &Progress, desc: &TrainerDesc) -> Result<bool> {
        Ok(self.has_same_eval_rows(fresh, desc)?
            && self.is_unchanged(desc, "eval.metric")?
            && self.is_unchanged(desc, "eval.gate")?
            && self.is_unchanged(desc, "eval.repeats")?)
    }

    /// Whether its evaluations read the same rows.
    pub fn has_same_eval_rows(&self, fresh: &Progress, desc: &TrainerDesc) -> Result<bool> {
        let mut fingerprints = self.progress.eval_data.iter().zip(&fresh.eval_data);
        Ok(self.is_unchanged(desc, "eval.files")?
            && fingerprints.all(|(before, now)| Fingerprint::compare(before, now).is_ok()))
    }

    fn is_unchanged(&self, desc: &TrainerDesc, key: &str) -> Result<bool> {
        let (before, now) = (FlatConfig::of(&self.before, &[])?, FlatConfig::of(desc, &[])?);
        Ok(!before.differences(&now).any(|(changed, ..)| changed.starts_with(key)))
    }

    /// Logs where the run goes on, and which hyperparameters have changed.
    pub fn log(&self, desc: &TrainerDesc) -> Result<()> {
        tracing::info!("resuming from {} at {}", self.path().display(), self.progress);
        let (before, now) = (FlatConfig::of(&self.before, &[])?, FlatConfig::of(desc, &[])?);
        for (key, was, is) in before.differences(&now) {
            if key.starts_with("optimizer.") || key.starts_with("model.tables") {
                tracing::warn!("{key} was {was}, and is {is} from here on");
            }
        }
        Ok(())
    }

    /// Each rank's dump files as the resumed run keeps them, or `None` if it dumps afresh.
    pub fn kept_dump(&self, dump: &DumpDesc, epochs: usize) -> Option<&[Vec<PartState>]> {
        // With more epochs, the one that was dumped as the last is no longer that.
        let is_outdated = dump.epochs == DumpEpochs::Last && epochs != self.before.trainer.epochs;
        let kept = match (is_outdated, dump.append) {
            (false, _) => &self.progress.dump,
            (true, true) => &self.progress.first_dump,
            (true, false) => return None,
        };
        (!kept.is_empty()).then_some(kept)
    }

    fn refusal(&self, problem: String) -> Error {
        Error::config(format!(
            "cannot resume from {}: {problem}. Undo that, or start a new run with trainer.init_from and another trainer.output",
            self.path().display()
        ))
    }
}

/// The keys of `desc` that a resumed run must not change.
fn fixed_keys(desc: &TrainerDesc, batches_per_step: Option<usize>) -> Result<FlatConfig> {
    let (options, mut keys) = (&desc.trainer, FlatConfig::of(desc, &CHANGEABLE_KEYS)?);
    // Of the optimizer, only the keys that decide which state arrays exist are fixed.
    let is_hyperparameter = |key: &str| {
        key.starts_with("optimizer.") && !key.ends_with(".type") && !key.contains(".frozen[")
    };
    let is_eviction = |key: &str| {
        key.starts_with("model.tables") && EVICTION_KEYS.iter().any(|end| key.ends_with(end))
    };
    // A table's contents are compared with the data's.
    keys.retain(|key| !(key.starts_with("dataset.joins") && key.contains(".files[")));
    keys.retain(|key| !key.ends_with("device") && !is_hyperparameter(key) && !is_eviction(key));
    // A pipeline that combines batches makes the updates of `sync`, however it is split.
    let worker = options.worker_name();
    keys.set("trainer.worker", if worker == "heter" { "sync" } else { worker });
    // The folder may move. But with a cache, the rows so far are hashed in another way.
    keys.set("dataset.cache", desc.dataset.cache.as_ref().map(|_| "set"));
    keys.set(
        "trainer.staleness",
        options.staleness.filter(|_| worker != "downpour").map(|_| "set"),
    );
    if options.combines_batches() {
        keys.set("trainer.batches_per_step", batches_per_step);
    }
    Ok(keys)
}

/// The newest checkpoint that is not damaged, and the newer ones. If all are, that is an error unless
/// the run `overwrites` them.
pub(super) fn newest_whole(
    dir: &CheckpointDir,
    overwrites: bool,
    dist: &Distributed,
    pool: &Pool,
    cancel: &Cancel,
) -> Result<Option<(SavedModel, Vec<PathBuf>)>> {
    let listed = if dist.is_rank_zero() { dir.list()? } else { Vec::new() };
    let name = |path: &PathBuf| path.file_name().unwrap_or_default().display().to_string();
    let names: Vec<String> = listed.iter().map(name).collect();
    let names = dist.all_gather("the listing of checkpoints", &names, cancel)?.swap_remove(0);

    let mut damaged = Vec::new();
    for path in names.iter().rev().map(|name| dir.folder.join(name)) {
        match open_unless_damaged(&path, &dir.storage, dist, pool, cancel)? {
            Some(checkpoint) => return Ok(Some((checkpoint, damaged))),
            None => damaged.push(path),
        }
    }
    if damaged.is_empty() || overwrites {
        return Ok(None);
    }
    Err(Error::data(format!(
        "no checkpoint in {} is whole; repair one, or start afresh with --overwrite",
        dir.folder.display()
    )))
}

/// Opens and verifies a checkpoint on all ranks. If it is damaged, this warns and returns `None`.
fn open_unless_damaged(
    path: &Path,
    storage: &Storage,
    dist: &Distributed,
    pool: &Pool,
    cancel: &Cancel,
) -> Result<Option<SavedModel>> {
    let open = || SavedModel::open_checkpoint(path, storage);
    let error = match SavedModel::open_on_all_ranks(open, &dist.group(cancel), pool)? {
        Ok(checkpoint) => return Ok(Some(checkpoint)),
        Err(error) => error,
    };
    match error.kind() {
        ErrorKind::Data => {}
        ErrorKind::Config => return Err(error),
        _ => return Err(error.context(format!("cannot resume from {}", path.display()))),
    }
    // Another rank may merely not see the files, so rank 0 must find the damage too.
    let verify = || open()?.verify_share(0, 1, pool);
    let is_intact = dist.comm.has_peers()
        && dist.is_rank_zero()
        && !verify().is_err_and(|error| error.kind() == ErrorKind::Data);
    if dist.all_gather("the checking of saved files", &is_intact, cancel)?[0] {
        let problem = format!(
            "cannot resume from {}: {error}, and rank 0 finds no damage; trainer.output must be on a file system that all ranks share",
            path.display()
        );
        return Err(Error::new(ErrorKind::Io, problem));
    }
    if dist.is_rank_zero() {
        tracing::warn!("{} cannot be used, so the one before is tried: {error}", path.display());
    }
    Ok(None)
}
