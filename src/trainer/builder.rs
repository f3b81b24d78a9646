//! Putting a trainer together from a description and the application's own parts.

use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::{Pool, Result, ValueType, catch_panic};
use oxteam_collective::Cluster;
use oxteam_dataset::{Data, Format, JoinLoader, Reader, Row, Schema, Source};
use oxteam_engine::{Devices, LayerSetup, Op, OpRegistry, Partition, Program, builtin_ops};
use oxteam_workers::{BatchCallback, BatchEvent, DeviceWorker, PeerLinks, WorkerRegistry};

use super::check::check_run;
use super::follow::{self, PeriodReport};
use super::heter::Split;
use super::memory::MemoryEstimate;
use super::outputs::RequestedValues;
use super::stages::{choose_worker, warn_of_single_stage};
use super::{
    CancelHandle, CheckReport, Datasets, Distributed, EpochCallback, Mode, MultiTrainer,
    OutputFolder, ResumePoint, Stages, Weights,
};
use crate::config::{TrainerDesc, check_history, config_warnings};
use crate::report::EpochEvent;
use crate::store::{InputProfiles, Storage};

/// Adds to a [`TrainerDesc`] what TOML cannot hold. [`MultiTrainer::builder`] makes one.
#[must_use]
pub struct TrainerBuilder {
    desc: TrainerDesc,
    source: Source,
    eval_source: Option<Source>,
    ops: OpRegistry,
    workers: WorkerRegistry,
    on_batch: Vec<Box<BatchCallback>>,
    on_epoch: Vec<Box<EpochCallback>>,
    cancel: CancelHandle,
    cluster: Option<Cluster>,
}

oxteam_base::opaque_debug!(TrainerBuilder);

impl TrainerBuilder {
    pub(crate) fn new(desc: TrainerDesc) -> Self {
        Self {
            desc,
            source: Source::Files,
            eval_source: None,
            ops: builtin_ops(),
            workers: WorkerRegistry::default(),
            on_batch: Vec::new(),
            on_epoch: Vec::new(),
            cancel: CancelHandle::default(),
            cluster: None,
        }
    }

    /// Takes the dataset's rows from a data frame or from other files, instead of from `dataset.files`.
    pub fn data(mut self, data: impl Into<Data>) -> Self {
        let (data, TrainerDesc { dataset, eval, .. }) = (data.into(), &mut self.desc);
        // A config for frames alone need not name a format, and the default would refuse some keys.
        let has_files =
            !dataset.files.is_empty() || eval.as_ref().is_some_and(|it| !it.files.is_empty());
        if matches!((&data, dataset.format), (Data::Frame(_), Format::MultiSlot)) && !has_files {
            dataset.format = Format::Parquet;
        }
        (self.source, dataset.files) = Source::of(data);
        self
    }

    /// Evaluates on a data frame or on other files, instead of on `eval.files` or a hold-out.
    pub fn eval_data(mut self, data: impl Into<Data>) -> Self {
        let (source, files) = Source::of_eval(data.into());
        self.desc.eval.get_or_insert_default().files = files;
        Self { eval_source: Some(source), ..self }
    }

    /// Takes the dataset's rows from memory, instead of from its files.
    pub fn rows(self, rows: impl IntoIterator<Item = Row>) -> Self {
        Self { source: Source::Rows(rows.into_iter().collect()), ..self }
    }

    /// Takes the dataset's rows from a reader, instead of from its files.
    pub fn reader(self, reader: impl Reader + 'static) -> Self {
        Self { source: Source::Reader(Box::new(reader)), ..self }
    }

    /// Evaluates on rows from memory, instead of on the files of `[eval]`.
    pub fn eval_rows(self, rows: impl IntoIterator<Item = Row>) -> Self {
        Self { eval_source: Some(Source::Rows(rows.into_iter().collect())), ..self }
    }

    /// Evaluates on a reader's rows, instead of on the files of `[eval]`.
    pub fn eval_reader(self, reader: impl Reader + 'static) -> Self {
        Self { eval_source: Some(Source::Reader(Box::new(reader))), ..self }
    }

    /// Registers an op that layers can name. `setup` is its shape rule: it checks one layer, and
    /// returns the kernels and the type of the output.
    pub fn op<O: Op>(
        mut self,
        name: &str,
        setup: impl Fn(&mut LayerSetup<'_>) -> Result<(O, ValueType)> + Send + Sync + 'static,
    ) -> Self {
        self.ops.add(name, setup);
        self
    }

    /// Registers a kind of worker that `trainer.worker` can name. `make` is called once per worker
    /// and epoch, and again after each checkpoint.
    pub fn worker<W: DeviceWorker + 'static>(
        mut self,
        name: &str,
        make: impl Fn() -> W + Send + Sync + 'static,
    ) -> Self {
        self.workers.add(name, make);
        self
    }

    /// Adds a callback that runs on the worker's thread after each batch of the dataset (not of
    /// the evaluation). Its error ends the run.
    pub fn on_batch(
        mut self,
        callback: impl Fn(&BatchEvent<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.on_batch.push(Box::new(callback));
        self
    }

    /// Adds a callback that runs on the caller's thread after each epoch. Its error ends the run.
    pub fn on_epoch(
        mut self,
        callback: impl FnMut(&EpochEvent<'_>) -> Result<()> + Send + 'static,
    ) -> Self {
        self.on_epoch.push(Box::new(callback));
        self
    }

    /// Makes the trainer one rank of this cluster, instead of the launcher's. All ranks of the
    /// cluster must then build a trainer, and make the same calls on it.
    pub fn cluster(self, cluster: &Cluster) -> Self {
        Self { cluster: Some(cluster.clone()), ..self }
    }

    /// The cancel handle of the trainer that will be built, for callbacks that want to stop it.
    pub fn cancel_handle(&self) -> CancelHandle {
        self.cancel.clone()
    }

    /// Checks the description, builds the model, and gives the parameters their first values.
    /// Under a launcher it starts MPI, and waits for the other ranks.
    pub fn build(self) -> Result<MultiTrainer> {
        self.on_cluster(|this, cluster| {
            let (mut trainer, ops) = this.assemble(cluster)?;
            match trainer.resume_point.take() {
                Some(point) => trainer.resume_from(point)?,
                None => trainer.init_as_described(&ops).and_then(|()| trainer.init_vectors())?,
            }
            Ok(trainer)
        })
    }

    /// Trains on each period that appears under `dataset.files`, and publishes each new model, as
    /// `oxteam train --follow` does. It goes on from the checkpoints in `trainer.output`, if there are any.
    ///
    /// `on_period` is told of each period once its outcome is saved. The call returns after
    /// `follow.idle_seconds` without a period, at the end of standard input, or after the current period
    /// once [`CancelHandle::stop`] has been called.
    pub fn follow(self, mut on_period: impl FnMut(&PeriodReport) -> Result<()>) -> Result<()> {
        self.cancel.start_following();
        self.on_cluster(|mut this, cluster| {
            let problem = "periods are read from files; leave out the application's rows";
            require(
                matches!(
                    (&this.source, &this.eval_source),
                    (Source::Files, None | Some(Source::Files))
                ),
                "follow",
                problem,
            )?;
            follow::adapt(&mut this.desc, cluster.rank() == 0)?;
            let (trainer, ops) = this.assemble(cluster)?;
            follow::run(trainer, &ops, &mut on_period)
        })
    }

    /// Tells the other ranks if `job` fails.
    fn on_cluster<T>(mut self, job: impl FnOnce(Self, &Cluster) -> Result<T>) -> Result<T> {
        let desc = self.desc.clone();
        let cluster = match self.cluster.take() {
            Some(cluster) => cluster,
            None if desc.trainer.mpi_size.is_some() => Cluster::threads(1).remove(0),
            None => Cluster::launched_within(desc.trainer.rank_timeout())?,
        };
        job(self, &cluster)
            .map_err(|error| desc.annotate(error))
            .inspect_err(|error| cluster.fail(error))
    }

    /// Checks the description and reads all its rows, as `oxteam check` does. It fails where a run
    /// would, but allocates no parameter, opens no GPU, starts no MPI and writes nothing.
    pub fn check(mut self) -> Result<CheckReport> {
        let (parts, cancel) = (self.parts(None), self.cancel.current());
        let report = parts.and_then(|parts| catch_panic(|| check_run(&self.desc, parts, &cancel)));
        report.map_err(|error| self.desc.annotate(error))
    }

    /// The stages that the layers' devices make, as with [`heter::split`](crate::heter::split).
    pub fn split(mut self) -> Result<Split> {
        let split = self.partition().and_then(|(partition, _)| {
            if !partition.is_split() {
                warn_of_single_stage();
            }
            let training = partition.whole.loss().is_some();
            let plans =
                RequestedValues::new(&self.desc, &partition, training)?.plans(&partition)?;
            Ok(Split::new(&partition, &plans))
        });
        split.map_err(|error| self.desc.annotate(error))
    }

    fn partition(&mut self) -> Result<(Partition, Arc<PeerLinks>)> {
        let Self { desc, ops, cancel, .. } = self;
        desc.expand()?;
        Devices::parse(&desc.trainer.device, false).map_err(|error| error.at("trainer.device"))?;
        let schema = Schema::new(&desc.dataset).map_err(|error| error.at("dataset"))?;
        let handle = cancel.clone();
        let transfers = Arc::new(PeerLinks::new(Arc::new(move || handle.current())));
        ops.add_transfers(&(Arc::clone(&transfers) as _));
        let model = desc.model.clone().unwrap_or_default();
        let program = Program::new(&model, schema.slots(), ops, desc.optimizer.as_ref())?;
        check_history(desc, &program)?;
        let partition = Partition::new(Arc::new(program), &desc.trainer.device)
            .map_err(|error| error.at("model"))?;
        require(
            transfers.is_empty() || !partition.is_split(),
            "model.layers",
            "`send` and `recv` layers need all layers on one device; stages pass their values on by themselves",
        )?;
        let clips = desc.optimizer.as_ref().is_some_and(|it| it.clip_global_norm.is_some());
        let problem = "needs all gradients at once, and each stage of a pipeline has only its own; use `clip_norm`";
        require(!clips || !partition.is_split(), "optimizer.clip_global_norm", problem)?;
        Ok((partition, transfers))
    }

    /// Checks the description and joins the other ranks. Without a cluster, as for `oxteam check`,
    /// it connects to nobody and looks for no checkpoint.
    fn parts(&mut self, cluster: Option<&Cluster>) -> Result<TrainerParts> {
        self.desc.trainer.check().map_err(|error| error.at("trainer"))?;
        self.desc.storage.check().map_err(|error| error.at("storage"))?;
        let handle = self.cancel.clone();
        let storage = Storage::new(&self.desc.storage, move || handle.current());
        if let Some(client) = self.desc.trainer.output.as_ref().and_then(|it| storage.client(it)) {
            client.check_writable().map_err(|error| error.at("trainer.output"))?;
        }
        let worker = self.workers.get(self.desc.trainer.worker_name());
        worker.map_err(|error| error.at("trainer.worker"))?;
        let (partition, transfers) = self.partition()?;
        let (desc, cancel, pool) = (&mut self.desc, &self.cancel.current(), Pool::default());
        choose_worker(&mut desc.trainer, &partition)?;
        let program = Arc::clone(&partition.whole);
        let named_worker = desc.trainer.worker.clone();
        let mut dist = Distributed::join(desc, cluster, transfers, cancel)?;
        if dist.is_rank_zero() {
            config_warnings(desc, &program)?.iter().for_each(|it| tracing::warn!("{it}"));
        }

        let (mut output_folder, mut resume_point) = (OutputFolder::new(&storage), None);
        if cluster.is_some() && desc.trainer.resume {
            if dist.is_rank_zero() {
                output_folder.lock(&desc.trainer)?;
            }
            // The checkpoint's kind of worker goes before the default for several ranks.
            let default = std::mem::replace(&mut desc.trainer.worker, named_worker);
            resume_point = ResumePoint::find(desc, &storage, &dist, &pool, cancel)?;
            desc.trainer.worker = desc.trainer.worker.take().or(default);
        }
        let stages = Stages::new(&desc.trainer, partition, &dist, &pool)?;
        dist.set_readers(stages.readers());
        output_folder.fetch(desc, &dist)?;

        // Joining the other ranks may have set the number of readers, so the schema is made anew.
        let schema = Schema::new(&desc.dataset)?.with_rules(program.rules());
        let loader = JoinLoader { storage: &desc.storage, cancel, for_saving: true };
        let schema = loader.load(schema, |_| Ok(None)).map_err(|error| error.at("dataset"))?;
        dist.compare_tables(&schema, cancel)?;
        let resumed = resume_point.as_ref().map(|point| &point.progress);
        let locked_step_size =
            resumed.and_then(|it| it.locked_step_size(stages.all[0].ranks.len()));
        let sources = (std::mem::take(&mut self.source), self.eval_source.take());
        let mut datasets =
            Datasets::new((desc, &output_folder), &dist, &pool, locked_step_size, schema, sources)?;
        let measures = program.loss().is_some()
            || program.metric_names().next().is_some()
            || program.ranking().is_some();
        let problem = "there is nothing to evaluate; give the model a loss or metrics";
        require(measures || datasets.eval(Mode::Train).is_none(), "eval", problem)?;
        MemoryEstimate::new(desc, &stages, datasets.main.schema().readers()).check()?;
        Ok(TrainerParts { stages, datasets, dist, pool, storage, output_folder, resume_point })
    }

    /// A trainer whose parameters have their initial values, and its ops.
    fn assemble(mut self, cluster: &Cluster) -> Result<(MultiTrainer, OpRegistry)> {
        let TrainerParts { stages, datasets, dist, pool, storage, output_folder, resume_point } =
            self.parts(Some(cluster))?;
        let Self { desc, ops, workers, on_batch, on_epoch, cancel, .. } = self;
        let trainer = MultiTrainer {
            root: stages.new_root(desc.trainer.seed, &dist)?,
            desc,
            weights: Weights::Fresh,
            inputs: InputProfiles::default(),
            datasets,
            dist: Arc::new(dist),
            stages: Arc::new(stages),
            pool,
            storage,
            output_folder,
            resume_point,
            base: None,
            scopes: None,
            records_so_far: 0,
            batches_so_far: 0,
            follows: false,
            workers,
            on_batch,
            on_epoch,
            cancel,
        };
        Ok((trainer, ops))
    }
}

/// What a valid description turns into, before any parameter is allocated or any device is opened.
pub(super) struct TrainerParts {
    pub stages: Stages,
    pub datasets: Datasets,
    pub dist: Distributed,
    pool: Pool,
    pub storage: Storage,
    output_folder: OutputFolder,
    resume_point: Option<ResumePoint>,
}
