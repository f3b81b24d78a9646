//! The `[trainer]` section, and the checks of its keys.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oxteam_base::config::{is_default, require};
use oxteam_base::stream::{duration_of, real_path};
use oxteam_base::{Result, setters};
use oxteam_engine::{Precision, Wire};
use serde::{Deserialize, Serialize};

use super::VectorsDesc;

/// The `[trainer]` section, which describes the run as a whole.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainerOptions {
    /// The kind of worker: `hogwild`, `sync`, `downpour`, `heter`, or one that the application has registered.
    /// The default is `hogwild`; on several ranks `sync`; with layers on several devices `heter`.
    pub worker: Option<String>,
    /// Where workers compute: `cpu`, `cuda` for all GPUs, or a list such as `cuda:0,2`.
    pub device: String,
    /// Let GPUs multiply matrices in TensorFloat-32, which keeps 10 bits of each factor's mantissa.
    pub tf32: bool,
    /// The workers on each GPU, each with a CUDA stream, for which `dataset.readers` threads parse.
    /// The default is 2, or 4 if a table is in host memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub streams: Option<usize>,
    /// Leave GPUs only the layers' arithmetic, done in the simplest way, and keep all tables in host
    /// memory. It is slower, and meant for a card on which `oxteam doctor` finds a fault.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub plain_gpu: bool,
    /// The number format in which the layers' matrices are multiplied.
    #[serde(skip_serializing_if = "is_default")]
    pub precision: Precision,
    /// The number format in which table rows and their gradients travel between ranks in training.
    #[serde(skip_serializing_if = "is_default")]
    pub wire: Wire,
    /// On several ranks with GPUs, sum the layers' gradients in GPU memory with NCCL. With false,
    /// they go through host memory.
    pub nccl: bool,
    /// The number of passes over the data in one training run.
    pub epochs: usize,
    /// Decides the initial weights, the shuffles and the random samples of a dump.
    pub seed: u64,
    /// The run's folder, here or on another system. Without it, no model, checkpoint or report is saved.
    pub output: Option<PathBuf>,
    /// Let training replace an earlier run's model and checkpoints in the output folder.
    pub overwrite: bool,
    /// Go on from the newest intact checkpoint in the output folder, or start afresh if it has
    /// none.
    pub resume: bool,
    /// Start from the weights of a saved model, a checkpoint or a folder of PaddlePaddle's files,
    /// and from their optimizer state if they have one.
    pub init_from: Option<PathBuf>,
    /// Start rows of tables from pretrained vectors, unless `init_from` has those tables.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub init_vectors: Vec<VectorsDesc>,
    /// Let a forward-only run use weights that were never trained or loaded.
    pub untrained: bool,
    /// Fail if a column is unlike what the model was trained on, where the default is to warn.
    pub strict: bool,
    /// Time the reading, each op and the dumping, and report where the time went.
    pub debug: bool,
    /// The names of the values and metrics that worker 0 logs as it goes.
    pub fetch: Vec<String>,
    /// The number of worker 0's batches between two log lines of `fetch`.
    pub print_period: u64,
    /// The number of batches for each point on the charts, and each line of `metrics.jsonl`. By
    /// default the interval grows as the run goes on, so that long runs stay readable.
    pub log_every: Option<u64>,
    /// Gradients, such as `hidden@GRAD`, that the application wants to read after a batch. Others
    /// may be overwritten, or not computed at all.
    pub keep: Vec<String>,
    /// Make Hogwild workers that still have data wait for one another after each batch.
    pub thread_barrier: bool,
    /// Start all Hogwild workers at once, and let each batch update the layers by itself. With more
    /// than a few readers, that makes a worse model.
    pub plain_hogwild: bool,
    /// Make Hogwild workers read and update the weights in a fixed order, so that a run with any
    /// number of readers repeats exactly on the same kind of processor. It is slower.
    pub deterministic: bool,
    /// For the `sync` and `heter` workers: the number of consecutive batches that make one update.
    /// By default it starts at 1, and doubles as the model trains.
    pub batches_per_step: Option<usize>,
    /// The weights that a batch sees lack the updates of at most this many earlier batches. It makes
    /// the `heter` worker update after each batch. For `downpour` the default is 16 for each worker.
    pub staleness: Option<u64>,
    /// The ranks and threads for each stage of a model whose layers are on several devices.
    pub stages: Vec<StageDesc>,
    /// Seconds that a rank waits for another before the job fails.
    pub timeout: f64,
    /// For separate trainers that share a dump folder: this one's number, from 0.
    pub mpi_rank: Option<usize>,
    /// The number of separate trainers that share a dump folder. If set, an MPI launcher is
    /// ignored.
    pub mpi_size: Option<usize>,
}

impl Default for TrainerOptions {
    fn default() -> Self {
        Self {
            worker: None,
            device: "cpu".to_owned(),
            tf32: false,
            streams: None,
            plain_gpu: false,
            precision: Precision::F32,
            wire: Wire::F32,
            nccl: true,
            timeout: 600.0,
            epochs: 1,
            seed: 0,
            output: None,
            overwrite: false,
            resume: false,
            init_from: None,
            init_vectors: Vec::new(),
            untrained: false,
            strict: false,
            debug: false,
            fetch: Vec::new(),
            print_period: 100,
            log_every: None,
            keep: Vec::new(),
            thread_barrier: false,
            plain_hogwild: false,
            deterministic: false,
            batches_per_step: None,
            staleness: None,
            stages: Vec::new(),
            mpi_rank: None,
            mpi_size: None,
        }
    }
}

impl TrainerOptions {
    setters! {
        some_into worker: String,
        into device: String,
        value tf32: bool,
        some streams: usize,
        value plain_gpu: bool,
        value precision: Precision,
        value wire: Wire,
        value nccl: bool,
        value timeout: f64,
        value epochs: usize,
        value seed: u64,
        some_into output: PathBuf,
        value overwrite: bool,
        value resume: bool,
        some_into init_from: PathBuf,
        list init_vectors: VectorsDesc,
        value untrained: bool,
        value strict: bool,
        value debug: bool,
        list fetch: String,
        value print_period: u64,
        some log_every: u64,
        list keep: String,
        value thread_barrier: bool,
        value plain_hogwild: bool,
        value deterministic: bool,
        some batches_per_step: usize,
        some staleness: u64,
        list stages: StageDesc,
        some mpi_rank: usize,
        some mpi_size: usize,
    }

    pub(crate) fn worker_name(&self) -> &str {
        self.worker.as_deref().unwrap_or("hogwild")
    }

    pub(crate) fn is_downpour(&self) -> bool {
        self.worker_name() == "downpour"
    }

    /// Whether `init_from` lies in this folder.
    #[doc(hidden)]
    pub fn starts_in(&self, folder: &Path) -> bool {
        let start = self.init_from.as_ref().and_then(|path| real_path(path).ok());
        start.is_some_and(|start| real_path(folder).is_ok_and(|it| start.starts_with(it)))
    }

    /// Whether `streams` applies. Other kinds have a worker for each reader.
    pub(crate) fn has_streams(&self) -> bool {
        matches!(self.worker_name(), "hogwild" | "sync" | "heter")
    }

    /// Whether the batches of a step make one update together.
    pub(crate) fn combines_batches(&self) -> bool {
        matches!((self.worker_name(), self.staleness), ("sync", _) | ("heter", None))
    }

    /// `timeout` as a duration. An invalid one, which is reported later, gives the default.
    #[doc(hidden)]
    pub fn rank_timeout(&self) -> Duration {
        duration_of(if self.timeout > 0.0 { self.timeout } else { Self::default().timeout })
    }

    pub(crate) fn model_path(&self) -> Option<PathBuf> {
        self.output.as_ref().map(|output| output.join("model"))
    }

    /// Error keys are relative to the section.
    pub(crate) fn check(&self) -> Result<()> {
        require(self.epochs > 0, "epochs", "must be 1 or more")?;
        let has_streams = self.streams.is_none_or(|streams| (1..=1024).contains(&streams));
        require(has_streams, "streams", "must be from 1 to 1024")?;
        require(self.log_every != Some(0), "log_every", "must be 1 or more")?;
        require(self.batches_per_step != Some(0), "batches_per_step", "must be 1 or more")?;
        let problem = "makes an update after each batch; remove it or trainer.batches_per_step";
        require(self.staleness.is_none() || self.batches_per_step.is_none(), "staleness", problem)?;
        let problem = "does not apply to `downpour`, which has no steps; remove it, or use `sync`";
        let is_downpour = self.is_downpour();
        require(!is_downpour || self.batches_per_step.is_none(), "batches_per_step", problem)?;
        let problem = "decides by itself when workers meet; remove it or trainer.thread_barrier";
        require(!(self.deterministic && self.thread_barrier), "deterministic", problem)?;
        for (index, StageDesc { ranks, threads }) in self.stages.iter().enumerate() {
            let key = |key: &str| format!("stages[{index}].{key}");
            let usable = threads.is_none_or(|threads| (1..=1024).contains(&threads));
            require(usable, &key("threads"), "must be from 1 to 1024")?;
            let distinct = ranks.iter().collect::<BTreeSet<_>>().len() == ranks.len();
            require(distinct, &key("ranks"), "lists a rank twice")?;
            let in_range = ranks.iter().all(|rank| *rank < 1 << 20);
            require(in_range, &key("ranks"), "has a number that no rank has")?;
            let leads = index > 0 || ranks.is_empty() || ranks.contains(&0);
            require(leads, &key("ranks"), "must include rank 0, which reads data and saves")?;
        }
        let is_empty = self.output.as_deref() == Some(Path::new(""));
        require(!is_empty, "output", "is empty; name a folder")?;
        let lacks_folder = self.resume && self.output.is_none();
        require(!lacks_folder, "resume", "there is no folder of checkpoints; set trainer.output")?;
        require(self.timeout > 0.0, "timeout", "must be above 0; `inf` waits for ever")?;
        let (rank, size) = (self.mpi_rank.unwrap_or(0), self.mpi_size.unwrap_or(1));
        require(size > 0, "mpi_size", "must be 1 or more")?;
        require(rank < size, "mpi_rank", format!("must be below trainer.mpi_size, which is {size}"))
    }
}

/// An entry of `trainer.stages`: where one stage of a split model runs.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct StageDesc {
    /// The ranks that share the stage's batches; by default all. A single process runs every stage.
    pub ranks: Vec<usize>,
    /// The number of threads for the stage on each of its ranks; by default `dataset.readers`.
    pub threads: Option<usize>,
}

impl StageDesc {
    /// A stage on these ranks.
    pub fn on(ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { ranks: ranks.into_iter().collect(), threads: None }
    }

    setters! { some threads: usize }
}
