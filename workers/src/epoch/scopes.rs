//! The workers' scopes, which outlive an epoch.

use std::sync::Arc;

use oxteam_engine::{Partition, RootScope, Scope};

use crate::ranks::Communicator;

/// A scope for each of this rank's workers, by stage. A program that is not split has one stage,
/// which every rank runs.
pub struct WorkerScopes {
    /// The program, split into stages.
    pub partition: Arc<Partition>,
    /// Each stage's ranks, ascending. Those of the first read the data, and rank 0 is among them.
    pub ranks: Vec<Vec<usize>>,
    /// The stages that this rank runs, in order. There is at least one.
    pub stages: Vec<StageScopes>,
    /// The number of workers or readers in the first stage, on the rank that has the most.
    pub most_workers: usize,
    /// Their number on all ranks together.
    pub all_workers: usize,
}

/// The scopes of one stage on this rank.
pub struct StageScopes {
    /// The stage's number, from 0.
    pub stage: usize,
    /// The ranks that share the stage's batches and tables.
    pub comm: Arc<Communicator>,
    /// How many workers compute at once. If there are fewer workers than this, which is so on GPUs,
    /// it is the number of reader threads that parse for them.
    pub threads: usize,
    /// One scope for each worker.
    pub scopes: Vec<Scope>,
}

impl WorkerScopes {
    /// The root scope of this rank's first stage.
    pub(super) fn root(&self) -> &RootScope {
        self.stages[0].scopes[0].root()
    }

    pub(super) fn is_training(&self) -> bool {
        self.stages[0].scopes[0].plan().is_training()
    }

    /// Whether every rank reads data.
    pub fn all_read(&self) -> bool {
        self.ranks.iter().flatten().all(|rank| self.ranks[0].contains(rank))
    }
}
