//! How many batches make a step of the workers that combine them.

use oxteam_collective::Group;
use oxteam_dataset::BatchShard;
use oxteam_engine::Combine;

/// The size of each step of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepSize {
    /// The batches of a step, over all ranks.
    pub batches: usize,
    /// The batches of one update. Early in training this may be fewer than there are ranks. Each
    /// rank then has one batch in a step, and the step is several updates, one for each turn.
    pub per_update: usize,
    /// How an update combines its batches.
    pub how: Combine,
}

impl StepSize {
    /// Steps whose batches act as one large batch.
    pub fn fixed(batches: usize) -> Self {
        Self { batches, per_update: batches, how: Combine::AsOne }
    }

    /// Which batches belong to one of that many ranks.
    pub(crate) fn shard(self, rank: usize, ranks: usize) -> BatchShard {
        BatchShard { rank: rank as u64, size: ranks as u64, period: self.batches as u64 }
    }

    /// This rank's batches in each step, or one if it has none.
    pub(crate) fn own_batches(self, group: &Group) -> u64 {
        self.shard(group.rank(), group.size()).per_period().max(1)
    }

    /// The number of updates in a step.
    pub(crate) fn turns(self) -> u64 {
        self.batches.div_ceil(self.per_update) as u64
    }

    /// The number, in the epoch, of the update that a rank's batches of that step take part in.
    pub(crate) fn update_of(self, step: u64, rank: usize) -> u64 {
        if self.turns() == 1 { step } else { step * self.turns() + (rank / self.per_update) as u64 }
    }

    /// The number under which the parameters are dumped after that update. Where steps grow, their
    /// own numbers would repeat, so it is the number of the step's first batch.
    pub(crate) fn dump_label(self, update: u64) -> u64 {
        match self.how {
            Combine::AsOne => update,
            Combine::AsGroup => update / self.turns() * self.batches as u64,
        }
    }
}
