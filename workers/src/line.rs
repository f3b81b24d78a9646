//! The stages of a program, and the scopes of those that this rank runs.

use std::sync::Arc;

use oxteam_engine::{Partition, Scope};

use crate::Team;

/// A program that is not split has one stage, which every rank runs.
pub struct Line {
    /// The stages.
    pub partition: Arc<Partition>,
    /// Each one's ranks, ascending. Those of the first read the data, and rank 0 is among them.
    pub ranks: Vec<Vec<usize>>,
    /// This rank's stages, in order; one at least.
    pub stations: Vec<Station>,
    /// The first stage's workers, on the rank that has the most.
    pub most_workers: usize,
}

/// One stage on one rank.
pub struct Station {
    /// From 0.
    pub stage: usize,
    /// The ranks that share the stage's batches and tables.
    pub team: Arc<Team>,
    /// How many workers compute at once.
    pub threads: usize,
    /// One for each worker.
    pub scopes: Vec<Scope>,
}

impl Line {
    pub(crate) fn is_training(&self) -> bool {
        self.stations[0].scopes[0].plan().is_training()
    }

    /// Whether every rank reads data.
    pub fn all_read(&self) -> bool {
        self.ranks.iter().flatten().all(|rank| self.ranks[0].contains(rank))
    }
}
