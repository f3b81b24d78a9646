//! The channels between two neighbouring stages, and which ranks use them for which batch.
//!
//! Messages go through the process group whether or not they leave the rank. They are matched by a
//! batch's global number, which counts the batches of all ranks.

use oxteam_base::Cancel;
use oxteam_collective::Channel;
use oxteam_engine::Partition;

use crate::ranks::Communicator;

/// How a stage's ranks take batches: in turn, starting over with each period.
#[derive(Clone)]
pub(crate) struct RoundRobin {
    pub ranks: Vec<usize>,
    /// It is no less than the number of ranks.
    pub period: u64,
}

impl RoundRobin {
    pub fn owner(&self, global: u64) -> usize {
        self.ranks[(global % self.period) as usize % self.ranks.len()]
    }

    /// A rank's index in the stage, and its number of batches in each period.
    pub fn share_of(&self, rank: usize) -> (u64, u64) {
        let index = self.ranks.partition_point(|other| *other < rank) as u64;
        (index, (self.period - index).div_ceil(self.ranks.len() as u64))
    }

    /// The global number of a rank's batch.
    pub fn global(&self, rank: usize, batch: u64) -> u64 {
        let (index, each) = self.share_of(rank);
        batch / each * self.period + batch % each * self.ranks.len() as u64 + index
    }

    /// The first global number from `start` on that is that rank's.
    pub fn next_of(&self, rank: usize, start: u64) -> u64 {
        (start..u64::MAX).find(|global| self.owner(*global) == rank).unwrap_or(start)
    }
}

#[derive(Clone)]
pub(crate) struct Link {
    pub forward: Channel,
    pub backward: Channel,
    pub senders: RoundRobin,
    pub receivers: RoundRobin,
    pub rank: usize,
}

impl Link {
    /// Links each stage to the next. All ranks of the job call this together.
    pub fn between_stages(
        partition: &Partition,
        stages: &[RoundRobin],
        communicator: &Communicator,
        cancel: &Cancel,
    ) -> Vec<Self> {
        let (group, count) = (communicator.group.until(cancel), stages.len());
        // When a stage stalls, all wait. The one just before it times out first, and so names it.
        let channel = |stage: usize, quarters: usize| {
            let timeout = (communicator.timeout / 8).saturating_mul(8 + 2 * quarters as u32);
            let what = format!("the work of {} on batch", partition.describe(stage));
            group.channel(&what).calm(timeout)
        };
        let link = |stage: usize| Self {
            forward: channel(stage, count + stage),
            backward: channel(stage + 1, count - 2 - stage),
            senders: stages[stage].clone(),
            receivers: stages[stage + 1].clone(),
            rank: group.rank(),
        };
        (0..count - 1).map(link).collect()
    }

    /// For this rank's batch in the later stage, the rank that sends it and its global number.
    pub fn source_of(&self, batch: u64) -> (usize, u64) {
        let global = self.receivers.global(self.rank, batch);
        (self.senders.owner(global), global)
    }

    /// For this rank's batch in the earlier stage, the rank that receives it and its global number.
    pub fn target_of(&self, batch: u64) -> (usize, u64) {
        let global = self.senders.global(self.rank, batch);
        (self.receivers.owner(global), global)
    }
}
