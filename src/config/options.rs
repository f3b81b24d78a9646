//! The `[trainer]` section.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oxteam_base::config::require;
use oxteam_base::stream::{duration_of, scheme_of};
use oxteam_base::{Result, setters};
use serde::{Deserialize, Serialize};

/// The `[trainer]` section.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainerOptions {
    /// `hogwild`, `sync`, `heter`, or a kind that the application has registered. By default
    /// `hogwild`, on several ranks `sync`, and with layers on several devices `heter`.
    pub worker: Option<String>,
    /// Where workers compute: `cpu`, `cuda` for all GPUs, or a list such as `cuda:0,2`.
    pub device: String,
    /// Let GPUs multiply matrices in TensorFloat-32, which keeps 10 bits of each factor's mantissa.
    pub tf32: bool,
    /// The `sync` worker sums the layers' gradients in GPU memory, and moves them with NCCL.
    /// Without it they go through the host.
    pub nccl: bool,
    /// Passes over the data in one training run.
    pub epochs: usize,
    /// Decides the first weights, shuffles and random dump samples.
    pub seed: u64,
    /// The run's folder. Nothing is saved without one.
    pub output: Option<PathBuf>,
    /// Let training replace an earlier run's model and checkpoints in that folder.
    pub overwrite: bool,
    /// The first training run goes on from the folder's newest whole checkpoint, if there is one.
    pub resume: bool,
    /// Start from the weights of a saved model, a checkpoint or a folder of PaddlePaddle's files,
    /// and from their optimizer state if they have one.
    pub init_from: Option<PathBuf>,
    /// Let a forward-only run use weights that were never trained or loaded.
    pub untrained: bool,
    /// Fail, and not only warn, if a column is far from what the model was trained on.
    pub strict: bool,
    /// Time every op, the reader and the dump.
    pub debug: bool,
    /// Values and metrics that worker 0 logs.
    pub fetch: Vec<String>,
    /// The number of worker 0's batches between those log lines.
    pub print_period: u64,
    /// The batches in each window of `OUTPUT/metrics.jsonl`. By default windows grow with the run.
    pub log_every: Option<u64>,
    /// Gradients that stay readable in the workers' scopes.
    pub keep: Vec<String>,
    /// Hogwild workers meet after each batch; one that runs out of data leaves the barrier.
    pub thread_barrier: bool,
    /// Hogwild workers all start at once, and each batch updates the layers by itself. With more
    /// than a few readers, that makes a worse model.
    pub plain_hogwild: bool,
    /// Hogwild workers pull and update in the order that equally fast cores would give, so that a
    /// run with any number of readers repeats on any machine. It is slower.
    pub deterministic: bool,
    /// The `sync` and `heter` workers: consecutive batches that act as one. By default, steps start
    /// with one batch and grow as the model trains.
    pub batches_per_step: Option<usize>,
    /// The `heter` worker updates after each batch instead. A batch's weights then lack the updates
    /// of at most this many earlier ones.
    pub staleness: Option<u64>,
    /// The ranks and threads of each stage.
    pub stages: Vec<StageDesc>,
    /// Seconds that a rank waits for another before the job fails.
    pub timeout: f64,
    /// Set by hand: this trainer's number among separate ones that share a dump folder.
    pub mpi_rank: Option<usize>,
    /// Set by hand: the number of those trainers. A launcher is then ignored.
    pub mpi_size: Option<usize>,
}

impl Default for TrainerOptions {
    fn default() -> Self {
        Self {
            worker: None,
            device: "cpu".to_owned(),
            tf32: false,
            nccl: true,
            timeout: 600.0,
            epochs: 1,
            seed: 0,
            output: None,
            overwrite: false,
            resume: false,
            init_from: None,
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
        value nccl: bool,
        value timeout: f64,
        value epochs: usize,
        value seed: u64,
        some_into output: PathBuf,
        value overwrite: bool,
        value resume: bool,
        some_into init_from: PathBuf,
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

    /// Whether an update is made of a step's batches together.
    pub(crate) fn combines_batches(&self) -> bool {
        matches!((self.worker_name(), self.staleness), ("sync", _) | ("heter", None))
    }

    /// `timeout`, or its default where it is no length of time.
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
        require(self.log_every != Some(0), "log_every", "must be 1 or more")?;
        require(self.batches_per_step != Some(0), "batches_per_step", "must be 1 or more")?;
        require(
            self.staleness.is_none() || self.batches_per_step.is_none(),
            "staleness",
            "makes an update after each batch; remove it or trainer.batches_per_step",
        )?;
        require(
            !(self.deterministic && self.thread_barrier),
            "deterministic",
            "decides by itself when workers meet; remove it or trainer.thread_barrier",
        )?;
        for (index, StageDesc { ranks, threads }) in self.stages.iter().enumerate() {
            let key = |key: &str| format!("stages[{index}].{key}");
            let usable = threads.is_none_or(|threads| (1..=1024).contains(&threads));
            require(usable, &key("threads"), "must be from 1 to 1024")?;
            let distinct = ranks.iter().collect::<BTreeSet<_>>().len() == ranks.len();
            require(distinct, &key("ranks"), "lists a rank twice")?;
            require(
                ranks.iter().all(|rank| *rank < 1 << 20),
                &key("ranks"),
                "has a number that no rank has",
            )?;
            let leads = index > 0 || ranks.is_empty() || ranks.contains(&0);
            require(leads, &key("ranks"), "must include rank 0, which reads data and saves")?;
        }
        require(
            self.output.as_deref() != Some(Path::new("")),
            "output",
            "is empty; name a folder",
        )?;
        for (key, path) in [("output", &self.output), ("init_from", &self.init_from)] {
            require(path.as_deref().and_then(scheme_of).is_none(), key, "must be on this machine")?;
        }
        require(
            !self.resume || self.output.is_some(),
            "resume",
            "there is no folder of checkpoints; set trainer.output",
        )?;
        require(self.timeout > 0.0, "timeout", "must be above 0; `inf` waits for ever")?;
        let (rank, size) = (self.mpi_rank.unwrap_or(0), self.mpi_size.unwrap_or(1));
        require(size > 0, "mpi_size", "must be 1 or more")?;
        require(rank < size, "mpi_rank", format!("must be below trainer.mpi_size, which is {size}"))
    }
}

/// Where a stage runs: an entry of `trainer.stages`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct StageDesc {
    /// The ranks that share its batches; by default all. A process on its own runs every stage.
    pub ranks: Vec<usize>,
    /// The threads that compute for it on each of them; by default `dataset.readers`.
    pub threads: Option<usize>,
}

impl StageDesc {
    /// A stage on these ranks.
    pub fn on(ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { ranks: ranks.into_iter().collect(), threads: None }
    }

    setters! { some threads: usize }
}
