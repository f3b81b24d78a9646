//! The trainer that an application holds between runs, and the runs themselves.

mod builder;
mod cancel_handle;
mod check;
mod checkpoint_writer;
mod context;
mod datasets;
mod distributed;
mod early_stopping;
pub mod follow;
mod gate;
pub mod heter;
mod init_vectors;
mod inputs;
pub mod lifecycle;
mod memory;
mod mirror;
mod output_folder;
mod outputs;
mod rejects;
mod resume;
mod stages;
mod step_schedule;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxteam_base::{Cancel, Error, Pool, Result, catch_panic};
use oxteam_dataset::{Data, Reader, Row, Shuffles, Source};
use oxteam_dump::DumpDesc;
use oxteam_engine::{OpRegistry, RootScope, Scope, WarmStart};
use oxteam_workers::{BatchCallback, WorkerRegistry, WorkerScopes};

pub use self::builder::TrainerBuilder;
pub use self::cancel_handle::CancelHandle;
pub use self::check::CheckReport;
use self::context::RunContext;
use self::datasets::Datasets;
use self::distributed::Distributed;
pub(crate) use self::early_stopping::is_better;
use self::lifecycle::evaluation::evaluate_between_runs;
use self::lifecycle::{Initialized, Mode};
use self::mirror::Mirror;
use self::output_folder::OutputFolder;
use self::resume::ResumePoint;
use self::stages::Stages;
use crate::config::TrainerDesc;
use crate::report::{EpochEvent, Metrics, Report};
use crate::store::{
    DeltaBase, InputProfiles, LoadReport, SavedModel, Storage, load_weights, load_weights_with,
};

type EpochCallback = dyn FnMut(&EpochEvent<'_>) -> Result<()> + Send;

/// Where the parameters' values come from.
enum Weights {
    Fresh,
    /// They were loaded from files that lack these parameters.
    Partial(Vec<String>),
    Trained,
}

/// Runs one [`DeviceWorker`](crate::DeviceWorker) thread per dataset reader, each in its own
/// [`Scope`] under one [`RootScope`].
///
/// The parameters and the optimizer's state last as long as the trainer, which can run any
/// number of times, with other files, readers and dumps each time.
///
/// On several ranks, all must make the same calls to run, load rows and save. After one of them has
/// failed, so does every later one.
pub struct MultiTrainer {
    desc: TrainerDesc,
    root: Arc<RootScope>,
    weights: Weights,
    /// The profile of the rows that the weights have been trained on.
    inputs: InputProfiles,
    datasets: Datasets,
    dist: Arc<Distributed>,
    stages: Arc<Stages>,
    /// The threads for bulk work, which the datasets and the root scope share.
    pool: Pool,
    storage: Storage,
    output_folder: OutputFolder,
    /// The checkpoint that the first training run is to go on from.
    resume_point: Option<ResumePoint>,
    /// The checkpoint that the next delta would build on.
    base: Option<DeltaBase>,
    /// The workers' scopes of the last run.
    scopes: Option<WorkerScopes>,
    /// The lines of `metrics.jsonl` that earlier runs have written, and that the next one keeps.
    records_so_far: usize,
    /// The batches of earlier training runs, from which the next one counts on.
    batches_so_far: u64,
    /// Each run is one period of `train --follow`, which judges the rows and the model itself.
    follows: bool,
    workers: WorkerRegistry,
    on_batch: Vec<Box<BatchCallback>>,
    on_epoch: Vec<Box<EpochCallback>>,
    cancel: CancelHandle,
}

oxteam_base::opaque_debug!(MultiTrainer);

impl MultiTrainer {
    /// Checks the description, builds the model, and gives the parameters their first values.
    pub fn new(desc: TrainerDesc) -> Result<Self> {
        Self::builder(desc).build()
    }

    /// For a trainer with rows, readers, ops, workers or callbacks of the application's own.
    pub fn builder(desc: TrainerDesc) -> TrainerBuilder {
        TrainerBuilder::new(desc)
    }

    /// Trains for `trainer.epochs`, evaluating after each, dumps, and saves the model if
    /// `trainer.output` is set.
    pub fn train(&mut self) -> Result<Report> {
        self.initialize(Mode::Train)?.init_trainer_env()?.init_other_env()?.run()?.finalize()
    }

    /// Runs the model forward over the dataset once, and dumps. No parameter changes.
    ///
    /// A trainer that has neither trained nor loaded weights takes those of `OUTPUT/model`. With
    /// none there either, it refuses, unless `trainer.untrained` is set.
    pub fn infer(&mut self) -> Result<Report> {
        self.initialize(Mode::Infer)?.init_trainer_env()?.init_other_env()?.run()?.finalize()
    }

    /// The first of the [`lifecycle`] steps that `train` and `infer` go through: checks the run
    /// and lists its files. Nothing is written yet.
    pub fn initialize(&mut self, mode: Mode) -> Result<Initialized<'_>> {
        Initialized::new(self, mode)
    }

    /// Scores the evaluation rows with the weights as they are.
    pub fn evaluate(&mut self) -> Result<Metrics> {
        self.evaluate_with(&[])
    }

    /// As [`evaluate`](Self::evaluate), with functions that see each batch.
    pub(crate) fn evaluate_with(&mut self, on_batch: &[Box<BatchCallback>]) -> Result<Metrics> {
        let metrics = evaluate_between_runs(self, on_batch);
        self.dist.propagate(metrics)
    }

    /// Writes what `model.outputs` needs to a folder, replacing an older model. A
    /// [`Predictor`](crate::Predictor) loads it, and `trainer.init_from` can name it.
    pub fn save_inference_model(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.dist.propagate(RunContext::new(self).save_model(folder.as_ref(), &self.inputs))
    }

    /// Writes a checkpoint of all parameters and the optimizer's state to a folder, replacing an
    /// older one. `trainer.init_from` goes on from it.
    pub fn save_persistables(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_checkpoint(folder.as_ref(), None)
    }

    /// As [`save_persistables`](Self::save_persistables), with only the table rows that have
    /// changed since the last checkpoint was saved or loaded. That checkpoint must stay where it
    /// is. After a table has shrunk or evicted rows, all rows are saved. So they are on another
    /// system, unless both checkpoints are in one folder.
    pub fn save_delta(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, Some(base)) = (folder.as_ref(), self.base.clone()) else {
            return Err(Error::config(
                "a delta needs a base; call save_persistables first, or start from a checkpoint of the same model",
            ));
        };
        if self.storage.has_save(folder)? {
            let problem = "exists, and may be a base; give each delta a new folder";
            return Err(Error::config(format!("{} {problem}", folder.display())));
        }
        self.save_checkpoint(folder, Some(&base))
    }

    fn save_checkpoint(&mut self, folder: &Path, base: Option<&DeltaBase>) -> Result<()> {
        let (context, passes) = (RunContext::new(self), self.datasets.main.shuffles().passes);
        let saved =
            context.saver(&self.inputs).save_checkpoint(folder, &self.desc, passes, None, base);
        self.base = Some(self.dist.propagate(saved)?);
        Ok(())
    }

    /// This trainer's rank, from 0.
    pub fn rank(&self) -> usize {
        self.dist.rank()
    }

    /// The description, with any changes made through this trainer.
    pub fn desc(&self) -> &TrainerDesc {
        &self.desc
    }

    /// The parameters.
    pub fn root_scope(&self) -> &RootScope {
        &self.root
    }

    /// The scope of worker `index` as the last run left it, with that worker's last batch. In a
    /// split model, the worker is of the first stage that this rank runs.
    /// On GPUs, where readers outnumber workers, a reader's number counts round the workers.
    pub fn worker_scope(&self, index: usize) -> Result<&Scope> {
        let first = self.scopes.as_ref().map(|all| &all.stages[0]);
        let (scopes, readers) = first.map_or((&[][..], 0), |it| (&it.scopes, it.threads));
        let index = if index < readers { index % scopes.len() } else { index };
        let missing = || {
            Error::config(format!("there is no worker {index}; the last run had {}", scopes.len()))
        };
        scopes.get(index).ok_or_else(missing)
    }

    /// A handle that stops a run from another thread.
    pub fn cancel_handle(&self) -> CancelHandle {
        self.cancel.clone()
    }

    /// Sets the number of readers, and so of workers, for later runs.
    pub fn set_readers(&mut self, readers: usize) -> Result<()> {
        self.datasets.change(|dataset| dataset.readers = Some(readers))?;
        self.desc.dataset.readers = Some(readers);
        Ok(())
    }

    /// Makes later runs read these files, folders or glob patterns.
    pub fn set_files(&mut self, files: impl IntoIterator<Item = impl Into<PathBuf>>) {
        self.set_source(Source::Files, files.into_iter().map(Into::into).collect());
    }

    /// Makes later runs read this data frame, or these files.
    pub fn set_data(&mut self, data: impl Into<Data>) {
        let (source, files) = Source::of(data.into());
        self.set_source(source, files);
    }

    /// Makes later runs read these rows.
    pub fn set_rows(&mut self, rows: impl IntoIterator<Item = Row>) {
        self.set_source(Source::Rows(rows.into_iter().collect()), Vec::new());
    }

    /// Makes later runs read from this reader.
    pub fn set_rows_from(&mut self, reader: impl Reader + 'static) {
        self.set_source(Source::Reader(Box::new(reader)), Vec::new());
    }

    /// Parses the dataset into memory now, instead of at the start of the next run, and returns the
    /// number of good rows. It needs `dataset.in_memory`.
    pub fn load_into_memory(&mut self) -> Result<u64> {
        self.between_runs(Datasets::load)
    }

    /// Starts to load these files in the background, for a later pass. Runs go on with
    /// the present rows until [`wait_preload_done`](Self::wait_preload_done).
    pub fn preload_into_memory(
        &mut self,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
    ) -> Result<()> {
        if !self.dist.reads() {
            return Ok(());
        }
        self.datasets.start_preload(files.into_iter().map(Into::into).collect())
    }

    /// Waits for the preload, makes its rows the dataset, and returns the number of good ones. If
    /// it has failed, the dataset stays as it was.
    pub fn wait_preload_done(&mut self) -> Result<u64> {
        let rows = self.between_runs(Datasets::finish_preload)?;
        self.desc.dataset.files = self.datasets.main.schema().desc().files.clone();
        self.desc.text = None;
        Ok(rows)
    }

    /// Frees the rows in memory. A later run loads them again.
    pub fn release_memory(&mut self) {
        self.datasets.release();
    }

    /// Sets `dataset.slots_shuffle` for later runs and evaluations, which keep the rows in memory.
    /// Each call starts from the true rows, and an empty list restores them.
    pub fn slots_shuffle(
        &mut self,
        slots: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        let slots: Vec<String> = slots.into_iter().map(Into::into).collect();
        self.datasets.change(|dataset| dataset.slots_shuffle = slots.clone())?;
        self.desc.dataset.slots_shuffle = slots;
        Ok(())
    }

    /// Sets what later runs dump; `None` turns dumping off.
    pub fn set_dump(&mut self, dump: impl Into<Option<DumpDesc>>) {
        self.desc.dump = dump.into();
        self.desc.text = None;
    }

    /// Does `work` on the datasets, which the cancel handle can stop as it stops a run. A rank that
    /// reads no data does nothing.
    fn between_runs(&mut self, work: fn(&mut Datasets, &Cancel) -> Result<u64>) -> Result<u64> {
        if !self.dist.reads() {
            return Ok(0);
        }
        let outcome = catch_panic(|| work(&mut self.datasets, &self.cancel.current()));
        self.cancel.end_run();
        self.dist.propagate(outcome.map_err(|error| self.desc.annotate(error)))
    }

    fn set_source(&mut self, source: Source, files: Vec<PathBuf>) {
        self.datasets.main = self.datasets.main.with_source(source, files.clone());
        self.desc.dataset.files = files;
        // The config's lines no longer say what the run does.
        self.desc.text = None;
    }

    /// Starts from the weights at `path`, and from their optimizer state if it fits. Given the
    /// `ops` to build their model with, it may have other inputs.
    fn init_from(&mut self, path: &Path, ops: Option<&OpRegistry>) -> Result<()> {
        let group = self.dist.group(&self.cancel.current());
        let open = || SavedModel::open_path(path, &self.storage);
        let saved = SavedModel::open_on_all_ranks(open, &group, &self.pool)??;
        let report = self.load(&saved, ops)?;
        if self.dist.is_rank_zero() {
            report.log(&saved, &self.desc);
        }
        self.note_loaded(report);
        Ok(())
    }

    fn load(&self, saved: &SavedModel, ops: Option<&OpRegistry>) -> Result<LoadReport> {
        let (group, pool) = (self.dist.group(&self.cancel.current()), &self.pool);
        let warm_start = match ops.zip(self.desc.model.as_ref()) {
            Some((ops, model)) => saved.warm_start((model, &self.stages.partition.whole), ops)?,
            None => WarmStart::default(),
        };
        let optimizer = self.desc.optimizer.as_ref();
        let report = load_weights_with(saved, &self.root, &group, pool, optimizer, warm_start)?;
        report.check_room(saved, &self.desc, self.dist.is_rank_zero()).map(|()| report)
    }

    /// Takes the weights of `trainer.init_from`, if that is set.
    fn init_as_described(&mut self, ops: &OpRegistry) -> Result<()> {
        let Some(path) = self.desc.trainer.init_from.clone() else { return Ok(()) };
        self.init_from(&path, Some(ops)).map_err(|error| error.at("trainer.init_from"))
    }

    /// Reads `trainer.init_vectors` into the tables that have not been loaded.
    fn init_vectors(&self) -> Result<()> {
        let weights = &self.weights;
        let is_loaded = |table: &str| match weights {
            Weights::Partial(missing) => missing.iter().all(|name| name != table),
            weights => !matches!(weights, Weights::Fresh),
        };
        let (model, cancel) =
            ((self.datasets.main.schema(), &*self.stages.partition.whole), self.cancel.current());
        let notes = init_vectors::load(&self.desc, model, Some(&self.root), &is_loaded, &cancel)?;
        if self.dist.is_rank_zero() {
            notes.iter().for_each(|note| tracing::info!("{note}"));
        }
        Ok(())
    }

    /// Loads a checkpoint whole, for the first training run to go on from.
    fn resume_from(&mut self, point: ResumePoint) -> Result<()> {
        let (group, saved) = (self.dist.group(&self.cancel.current()), &point.checkpoint);
        let report = load_weights(saved, &self.root, &group, &self.pool)?;
        report.require_all(saved)?;
        report.check_room(saved, &self.desc, self.dist.is_rank_zero())?;
        self.note_loaded(report);
        self.resume_point = Some(point);
        Ok(())
    }

    fn note_loaded(&mut self, LoadReport { missing, passes, base, inputs, .. }: LoadReport) {
        self.weights =
            if missing.is_empty() { Weights::Trained } else { Weights::Partial(missing) };
        (self.base, self.inputs) = (base, inputs);
        self.datasets.main.restore(Shuffles { passes, spreads: 0 });
    }

    /// Each rank's number of readers.
    fn count_readers(&self, cancel: &Cancel) -> Result<Vec<usize>> {
        let own = self.datasets.main.schema().readers();
        self.dist.all_gather("the counting of workers", &own, cancel)
    }

    fn end_run(&mut self) {
        self.cancel.end_run();
        // The lock stays while there is a checkpoint to resume from, which must remain the newest.
        if self.resume_point.is_none() && !self.follows {
            self.output_folder.unlock();
        }
    }
}
