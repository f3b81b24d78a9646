//! One pass over a dataset, with a thread for each worker of each stage.

mod kind;
mod launch;
mod run;
mod scopes;

use std::time::Duration;

use oxteam_base::Cancel;
use oxteam_dataset::Pass;
use oxteam_dump::Dump;
use oxteam_engine::{Probes, Stats};

pub use self::kind::{WorkerKind, WorkerRegistry};
pub use self::run::{EpochProgress, EpochTotals};
pub use self::scopes::{StageScopes, WorkerScopes};
use crate::hogwild::HogwildOptions;
use crate::hooks::{BatchCallback, DumpHook, FetchHook};
use crate::ranks::Communicator;
use crate::step::{StepSize, WorkerTotals};

/// The settings of one epoch.
pub struct Epoch<'a> {
    /// The epoch's number, from 0.
    pub number: usize,
    /// The kind of every stage's workers.
    pub kind: &'a WorkerKind,
    /// The size that steps start with, for the kinds that combine batches.
    pub step: StepSize,
    /// In an asynchronous pipeline, the number of earlier batches whose updates a batch may lack.
    pub staleness: Option<u64>,
    /// The options of Hogwild workers.
    pub hogwild: HogwildOptions,
    /// The values to sample, to tell whether the model learns.
    pub probes: &'a Probes,
    /// The rows of a full batch.
    pub batch_size: usize,
    /// What to dump and where, if this epoch is dumped.
    pub dump: Option<(&'a DumpHook, &'a Dump)>,
    /// For each stage, what its worker 0 logs.
    pub fetch: &'a [FetchHook],
    /// What is called after each batch.
    pub on_batch: &'a [Box<BatchCallback>],
    /// Whether the workers meet after each batch.
    pub thread_barrier: bool,
    /// Whether every part of a step is timed.
    pub profiled: bool,
    /// All ranks of the job.
    pub comm: &'a Communicator,
    /// The run's stop signal.
    pub cancel: &'a Cancel,
}

/// An epoch in progress, which runs in one segment or several.
pub struct EpochRun<'a, 'd> {
    epoch: &'a Epoch<'a>,
    /// Only the ranks of the first stage have one.
    pass: Option<&'a Pass<'d>>,
    scopes: &'a mut WorkerScopes,
    /// By stage of this rank, and then by worker.
    totals: Vec<Vec<WorkerTotals>>,
    /// This rank's statistics from before the window that is open.
    earlier: Stats,
    size: StepSize,
    steps: u64,
    elapsed: Duration,
}
