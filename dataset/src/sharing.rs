//! How several ranks share one dataset.

use std::sync::Arc;

use oxteam_base::{Cancel, Error, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::files::DataFile;
use crate::{Shard, Tally};

pub(crate) const SAME_ORDER: &str =
    "a pipe_command or a reader must give the same rows in the same order each time";

/// The other ranks.
pub trait Exchange: Send + Sync {
    /// Gives each rank its entry of `parts`, and returns what each has given. `what` names the call.
    fn exchange(&self, what: &str, parts: Vec<Vec<u8>>, cancel: &Cancel) -> Result<Vec<Vec<u8>>>;
}

/// A rank's place among several that train together.
#[derive(Clone)]
pub struct Ranks {
    /// From 0.
    pub rank: usize,
    /// Their number.
    pub size: usize,
    /// The ranks take turns within each run of so many batches, which is one step.
    pub period: usize,
    /// The way to the others.
    pub peers: Arc<dyn Exchange>,
}

impl Ranks {
    /// Ranks that have no turn in a step could never train on files of their own.
    pub(crate) fn choose(&self, asked: Option<Shard>, files: Option<&[DataFile]>) -> Result<Shard> {
        let has_stream = files.is_some_and(|files| files.iter().any(|file| file.is_stream));
        let has_turns = self.period >= self.size;
        let shard = asked.unwrap_or(match files {
            Some(files) if has_stream || (files.len() >= self.size && has_turns) => Shard::Files,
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

    /// Fails unless all ranks have seen the rows in one order.
    pub(crate) fn compare_orders(&self, seen_hash: u64, cancel: &Cancel) -> Result<()> {
        let all = self.share("the comparison of rows", seen_hash, cancel)?;
        let Some(rank) = all.iter().position(|hash| *hash != all[0]) else { return Ok(()) };
        Err(Error::data(format!(
            "ranks 0 and {rank} share the batches, but have not read the same rows; {SAME_ORDER}, or dataset.shard must be \"files\""
        )))
    }

    /// Every rank's number.
    pub(crate) fn share(&self, what: &str, number: u64, cancel: &Cancel) -> Result<Vec<u64>> {
        Ok(self
            .to_all(what, number.to_string(), cancel)?
            .iter()
            .map(|text| text.parse().unwrap_or(0))
            .collect())
    }

    /// Fails unless all ranks have found the same files, going by their names and sizes.
    pub(crate) fn compare(&self, files: &[DataFile], cancel: &Cancel) -> Result<()> {
        let add = |hash: u64, file: &DataFile| {
            xxh3_64_with_seed(
                file.path.file_name().unwrap_or_default().as_encoded_bytes(),
                hash ^ file.size.unwrap_or(0),
            )
        };
        let bytes: u64 = files.iter().filter_map(|file| file.size).sum();
        let found = format!(
            "{} file(s) of {bytes} bytes (hash {:08x})",
            files.len(),
            files.iter().fold(0, add) as u32
        );
        let all = self.to_all("the comparison of file lists", found, cancel)?;
        let Some(rank) = all.iter().position(|found| *found != all[0]) else { return Ok(()) };
        Err(Error::config(format!(
            "rank 0 finds {}, but rank {rank} finds {}; give all ranks the same files, or set dataset.shard = \"none\" if each has its own",
            all[0], all[rank]
        ))
        .at("files"))
    }

    /// The sum of all ranks' tallies.
    pub(crate) fn total(&self, own: &Tally, cancel: &Cancel) -> Result<Tally> {
        let reasons =
            own.skipped_by_reason.iter().map(|(reason, count)| format!("\0{count} {reason}"));
        let text = format!("{}\0{}{}", own.read, own.used, reasons.collect::<String>());
        let mut total = Tally::default();
        for text in self.to_all("the counting of rows", text, cancel)? {
            let mut entries = text
                .split('\0')
                .map(|entry| entry.split_once(' ').unwrap_or((entry, "")))
                .map(|(count, reason)| (reason.to_owned(), count.parse().unwrap_or(0)));
            let mut count = || entries.next().map_or(0, |(_, count)| count);
            total.add(&Tally {
                read: count(),
                used: count(),
                skipped_by_reason: entries.collect(),
            });
        }
        Ok(total)
    }

    fn to_all(&self, what: &str, text: String, cancel: &Cancel) -> Result<Vec<String>> {
        let all = self.peers.exchange(what, vec![text.into_bytes(); self.size], cancel)?;
        Ok(all.iter().map(|text| String::from_utf8_lossy(text).into_owned()).collect())
    }
}

/// Which batches of an order that all ranks see are this rank's.
#[derive(Clone, Copy)]
pub(crate) struct Turns {
    rank: u64,
    size: u64,
    period: u64,
}

impl Turns {
    pub const ALL: Self = Self { rank: 0, size: 1, period: 1 };

    pub fn of(ranks: &Ranks) -> Self {
        Self { rank: ranks.rank as u64, size: ranks.size as u64, period: ranks.period as u64 }
    }

    /// Whether this rank is the one to count the rows that all see.
    pub fn is_first(self) -> bool {
        self.rank == 0
    }

    pub fn owns(self, batch: u64) -> bool {
        batch % self.period % self.size == self.rank
    }

    /// How many of the batches below `batch` it owns.
    fn before(self, batch: u64) -> u64 {
        let within = |batches: u64| batches.saturating_sub(self.rank).div_ceil(self.size);
        batch / self.period * within(self.period) + within(batch % self.period)
    }

    /// Its batch number `own`, if it has turns at all.
    pub fn nth(self, own: u64) -> Option<u64> {
        let each = self.before(self.period);
        Some(own.checked_div(each)? * self.period + self.rank + own % each * self.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_batch_has_one_owner_who_counts_it_in_order() {
        for (size, period) in [(1, 1), (3, 3), (2, 5), (4, 2), (3, 6)] {
            for batch in 0..40 {
                let owners: Vec<Turns> = (0..size)
                    .map(|rank| Turns { rank, size, period })
                    .filter(|turns| turns.owns(batch))
                    .collect();
                assert_eq!(owners.len(), 1);
                assert_eq!(owners[0].nth(owners[0].before(batch)), Some(batch));
                assert_eq!(owners[0].before(batch + 1), owners[0].before(batch) + 1);
            }
        }
    }
}
