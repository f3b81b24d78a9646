//! Deciding when a run takes a checkpoint, and taking it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use oxteam_base::stream::duration_of;
use oxteam_base::{Error, ErrorKind, Result};
use oxteam_dataset::{Fingerprinter, Rejects};
use oxteam_dump::Dump;
use oxteam_workers::EpochRun;

use super::{MultiTrainer, RunContext};
use crate::config::CheckpointDesc;
use crate::store::{CheckpointDir, DeltaBase, Progress, StatsTracker};

/// Every rank of a training run has one, and they decide and save together.
pub(super) struct CheckpointWriter {
    dir: CheckpointDir,
    desc: CheckpointDesc,
    /// Without a `[checkpoint]` section, none is taken until a stop is asked for.
    has_section: bool,
    /// These identify the training's and the evaluation's files. They are used once.
    fingerprinters: Option<[Fingerprinter; 2]>,
    /// This rank's file of bad rows.
    rejects: Option<Arc<Rejects>>,
    pub statistics: StatsTracker,
    /// The batches until `every_batches` is reached.
    batches_left: u64,
    /// When `every_seconds` is reached.
    deadline: Option<Instant>,
    /// Set by [`CancelHandle::stop`](super::CancelHandle::stop) on this rank.
    stop_requested: Arc<AtomicBool>,
    /// Some rank had asked for a stop at the last pause.
    stops: bool,
    /// The last checkpoint that the run has saved, or else the one that it has resumed from.
    pub newest: Option<PathBuf>,
}

impl CheckpointWriter {
    pub fn new(dir: CheckpointDir, trainer: &MultiTrainer) -> Self {
        let MultiTrainer { desc, datasets, dist, resume_point, cancel, .. } = trainer;
        Self {
            dir,
            desc: desc.checkpoint.clone().unwrap_or_default(),
            has_section: desc.checkpoint.is_some(),
            fingerprinters: Some(datasets.fingerprinters(dist.reads())),
            rejects: if dist.reads() { datasets.rejects.clone() } else { None },
            statistics: StatsTracker::default(),
            batches_left: u64::MAX,
            deadline: None,
            stop_requested: cancel.stop_flag(),
            stops: false,
            newest: resume_point.as_ref().map(|point| point.path().to_owned()),
        }
    }

    /// Starts to count the batches and the seconds until the next checkpoint.
    pub fn restart_periods(&mut self) {
        self.batches_left = self.desc.every_batches.unwrap_or(u64::MAX);
        let period = self.desc.every_seconds.map(duration_of);
        self.deadline = period.and_then(|period| Instant::now().checked_add(period));
    }

    /// Records in `progress` what identifies all ranks' data files, for a resumed run to compare.
    /// A run that may never take a checkpoint puts this off until it does.
    pub fn fingerprint(&mut self, progress: &mut Progress, context: &RunContext) -> Result<()> {
        if let Some([main, eval]) = self.fingerprinters.take() {
            let fingerprint = |fingerprinter: Fingerprinter| {
                context.all_gather("the stamping of the data", &fingerprinter(&context.cancel)?)
            };
            progress.data = fingerprint(main)?.concat();
            progress.eval_data = Some(fingerprint(eval)?.concat());
        }
        Ok(())
    }

    pub fn batches_left(&self) -> u64 {
        self.batches_left
    }

    pub fn count_batches(&mut self, batches: u64) {
        self.batches_left = self.batches_left.saturating_sub(batches);
    }

    /// Whether this rank's workers should pause, for a stop or because `every_seconds` is up.
    pub fn wants_pause(&self) -> bool {
        self.stop_requested.load(Ordering::Relaxed)
            || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// A run that has any checkpoint saves at its end, or `--resume` would go back to an older one.
    pub fn saves_at_end(&self) -> bool {
        self.has_section || self.newest.is_some()
    }

    /// Whether any rank wants a checkpoint now. All call it, in a pause or after an epoch.
    pub fn is_due(&mut self, progress: &Progress, context: &RunContext) -> Result<bool> {
        let own = [self.wants_pause(), self.stop_requested.load(Ordering::Relaxed)];
        let all = context.all_gather("the pause for a checkpoint", &own)?;
        self.stops = all.iter().any(|[_, stops]| *stops);
        let is_wanted = self.stops || all.iter().any(|[pauses, _]| *pauses);

        let has_period = self.desc.every_batches.is_some() || self.desc.every_seconds.is_some();
        let is_last = progress.epoch + 1 == context.desc.trainer.epochs;
        let after_this_epoch =
            (self.has_section && !has_period) || (is_last && self.saves_at_end());
        Ok(is_wanted || self.batches_left == 0 || (after_this_epoch && progress.epoch_ended))
    }

    /// Before a save within an epoch, copies the position and the statistics into `progress`.
    pub fn record(
        &mut self,
        run: &mut EpochRun<'_, '_>,
        progress: &mut Progress,
        context: &RunContext,
    ) -> Result<()> {
        let evicted = context.all_gather("the choice of a delta", &context.root.has_shrunk())?;
        let is_delta = self.statistics.has_base && !evicted.contains(&true);
        progress.stats_pieces = self.statistics.pieces(run.close_window()?, is_delta);
        progress.so_far = run.progress(!is_delta)?;
        Ok(())
    }

    /// Takes a checkpoint while no worker runs, and makes it the `base` of the next. If any rank
    /// has asked for a stop, it then returns the error that ends the run.
    pub fn save(
        &mut self,
        progress: &mut Progress,
        dump: Option<&Dump>,
        base: &mut Option<DeltaBase>,
        context: &RunContext,
    ) -> Result<()> {
        let started = Instant::now();
        self.fingerprint(progress, context)?;
        context.check_replicas("at a checkpoint")?;
        let path = self.sync_files(progress, dump, context)?;

        let delta_on = base.as_ref().filter(|base| base.depth < self.desc.deltas);
        let (saver, passes) = (context.saver(&progress.inputs), progress.shuffles.passes);
        let saved =
            saver.save_checkpoint(&path, &context.desc, passes, Some(progress), delta_on)?;
        progress.stats_pieces.clear();
        self.statistics.has_base = saved.depth < self.desc.deltas && !progress.epoch_ended;
        let kind = if saved.depth > 0 { ", a delta," } else { "" };
        *base = Some(saved);
        if context.dist.is_rank_zero() {
            self.dir.prune(self.desc.keep);
        }
        self.restart_periods();

        let (path, seconds) = (self.newest.insert(path).display(), started.elapsed().as_secs_f64());
        tracing::info!("saved {path}{kind} at {progress}, in {seconds:.2} s");
        if self.stops {
            let message =
                format!("the run was stopped at {progress}, and can be resumed from {path}");
            return Err(Error::new(ErrorKind::Cancelled, message));
        }
        Ok(())
    }

    /// Flushes all ranks' dumps and files of bad rows, and records their lengths in `progress`.
    /// Returns the new checkpoint's path, which rank 0 chooses and sends in the same exchange.
    fn sync_files(
        &self,
        progress: &mut Progress,
        dump: Option<&Dump>,
        context: &RunContext,
    ) -> Result<PathBuf> {
        let rejects = match &self.rejects {
            Some(file) => Some((file.name(), file.sync()?)),
            None => None,
        };
        context.push_outputs()?;
        let dump = dump.map(Dump::sync).transpose()?;
        let name = if context.dist.is_rank_zero() { self.dir.next_name()? } else { String::new() };
        let all = context.all_gather("the lengths of dump files", &(dump, rejects, name))?;
        progress.dump = all.iter().filter_map(|(dump, ..)| dump.clone()).collect();
        let rejects: Vec<_> = all.iter().filter_map(|(_, rejects, _)| rejects.clone()).collect();
        // The entries of ranks that only an earlier run had stay as they are.
        progress.rejects.retain(|(name, _)| rejects.iter().all(|(own, _)| own != name));
        progress.rejects.extend(rejects);
        Ok(self.dir.folder.join(&all[0].2))
    }
}
