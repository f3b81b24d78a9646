//! Which rank owns which file or batch.

use std::path::Path;

use oxteam_base::stream::STDIN;
use oxteam_base::{Error, Result};

use super::{Permutation, Ranks};
use crate::files::DataFile;
use crate::schema::Shard;

/// One rank's share of the batches that all ranks see. Ranks take them round-robin, and each
/// period starts again with rank 0.
#[derive(Clone, Copy)]
pub struct BatchShard {
    /// This rank's number, from 0.
    pub rank: u64,
    /// The number of ranks.
    pub size: u64,
    /// The batches in one period, which is one step of training.
    pub period: u64,
}

impl BatchShard {
    /// Every batch.
    pub const ALL: Self = Self { rank: 0, size: 1, period: 1 };

    /// The rank that owns a batch.
    pub fn owner(self, batch: u64) -> u64 {
        batch % self.period % self.size
    }

    /// How many batches of each period this rank owns.
    pub fn per_period(self) -> u64 {
        self.period.saturating_sub(self.rank).div_ceil(self.size)
    }

    /// The number, among all batches, of this rank's batch number `own`. `None` if it owns none.
    pub fn nth(self, own: u64) -> Option<u64> {
        let each = self.per_period();
        Some(own.checked_div(each)? * self.period + self.rank + own % each * self.size)
    }
}

impl Ranks {
    /// Checks `dataset.shard`, or picks its default. `files` is `None` for an application's rows.
    pub(crate) fn choose_shard(
        &self,
        asked: Option<Shard>,
        files: Option<&[DataFile]>,
    ) -> Result<Shard> {
        let has_stream = files.is_some_and(|files| files.iter().any(|file| file.is_stream));
        let has_turns = self.period >= self.size;
        let shard = asked.unwrap_or(match files {
            Some(_) if has_stream => Shard::Files,
            Some(files) if files.len() >= self.size && has_turns && !self.are_asynchronous => {
                Shard::Files
            }
            Some(_) => Shard::Batches,
            None => Shard::None,
        });
        let problem = match shard {
            Shard::Files if files.is_none() => "these rows come from no files".to_owned(),
            Shard::Batches if has_stream => {
                "standard input and pipes reach only one rank; use \"files\"".to_owned()
            }
            Shard::Files | Shard::None if !has_turns => format!(
                "each of the {} ranks has rows of its own, and so needs a batch in every step; raise trainer.batches_per_step, or shard files by \"batches\"",
                self.size
            ),
            _ => return Ok(shard),
        };
        Err(Error::config(problem).at("shard"))
    }

    pub(crate) fn batch_shard(&self) -> BatchShard {
        BatchShard { rank: self.rank as u64, size: self.size as u64, period: self.period as u64 }
    }

    /// The numbers of this rank's files. The key of a `global_shuffle` assigns them anew, unless
    /// one of them is a pipe.
    pub(crate) fn own_files(&self, files: &[DataFile], global_shuffle: Option<u64>) -> Vec<usize> {
        let can_move = self.size > 1 && files.iter().all(|file| !file.is_stream);
        let order = Permutation::new(files.len(), if can_move { global_shuffle } else { None });
        // A launcher gives its standard input to the first rank.
        let owner = |at: usize| if files[at].path == Path::new(STDIN) { 0 } else { at % self.size };
        (0..files.len()).filter(|at| owner(*at) == self.rank).map(|at| order.at(at)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_batch_has_one_owner_who_counts_it_in_order() {
        for (size, period) in [(1, 1), (3, 3), (2, 5), (4, 2), (3, 6)] {
            let mut taken = vec![0; size as usize];
            for batch in 0..40 {
                let owners: Vec<BatchShard> = (0..size)
                    .map(|rank| BatchShard { rank, size, period })
                    .filter(|shard| shard.nth(taken[shard.rank as usize]) == Some(batch))
                    .collect();
                assert_eq!(owners.len(), 1);
                assert_eq!(owners[0].owner(batch), owners[0].rank);
                taken[owners[0].rank as usize] += 1;
            }
        }
    }
}
