//! What one stripe has on disk. The newest level that has an id holds its row, unless memory does.

use std::sync::Arc;

use oxteam_base::Result;

use super::file::{TableFile, Wait};
use super::level::{Level, LevelWriter, Search, Wanted};
use super::record::{HEAD, Kind, kind_of, merge};

/// The share of a stripe's memory that may go to finding its records.
const SEARCH_SHARE: f64 = 0.35;

pub(super) struct Levels {
    pub file: Arc<TableFile>,
    /// The words of a record.
    pub width: usize,
    /// Oldest first.
    levels: Vec<Level>,
    most_memory: usize,
}

impl Levels {
    pub fn new(file: &Arc<TableFile>, stride: usize, stripe_bytes: usize) -> Self {
        let most_memory = (SEARCH_SHARE * stripe_bytes as f64) as usize;
        Self { file: Arc::clone(file), width: HEAD + stride, levels: Vec::new(), most_memory }
    }

    /// A level is merged with the newer ones once those have this many times its records. Merging
    /// costs by the byte and searching by the level, so wider rows are merged less often.
    fn merge_ratio(&self) -> usize {
        (self.width / 4).clamp(3, 32)
    }

    pub fn is_empty(&self) -> bool {
        self.levels.is_empty()
    }

    pub fn memory(&self) -> usize {
        self.levels.iter().map(Level::memory).sum()
    }

    /// Gives `found` each id's newest record. Returns false if some have yet to come from the disk.
    pub fn search(
        &self,
        search: &mut Search,
        wait: Wait,
        mut found: impl FnMut(Wanted, &[u32]) -> Result<()>,
    ) -> Result<bool> {
        search.wanted.sort_unstable_by_key(|it| it.id);
        let mut levels = self.levels.iter().rev();
        levels.try_fold(true, |is_whole, it| Ok(it.search(search, wait, &mut found)? & is_whole))
    }

    pub fn writer(&self, records: usize) -> Result<LevelWriter> {
        // With more levels, fewer ids may pass each filter in vain: from 1 in 50 to 1 in 400.
        let bits_per_id = 9 + self.merge_ratio() / 3;
        LevelWriter::new(&self.file, self.width, (records, bits_per_id), self.most_memory)
    }

    pub fn add(&mut self, level: LevelWriter) -> Result<()> {
        self.levels.extend(level.finish()?);
        Ok(())
    }

    /// Merges levels, so that they stay few and small beside the stripe's `ids`.
    pub fn compact(&mut self, ids: usize) -> Result<()> {
        let (mut newer, mut first) = (0, None);
        for (place, level) in self.levels.iter().enumerate().rev() {
            // Levels that are written alike differ a little in size.
            if 10 * newer >= 9 * self.merge_ratio() * level.len {
                first = Some(place);
            }
            newer += level.len;
        }
        if newer > ids + ids / 2 {
            first = Some(0);
        }
        match first {
            Some(first) => self.rewrite(first, ids, |_| true),
            None => self.fit_memory(),
        }
    }

    /// Makes one level of those from `first` on, with the records that `keep` wants, as it leaves them.
    /// If that fails, the levels stay as they were.
    pub fn rewrite(
        &mut self,
        first: usize,
        ids: usize,
        mut keep: impl FnMut(&mut [u32]) -> bool,
    ) -> Result<()> {
        let old = &self.levels[first..];
        let mut new = self.writer(ids.min(old.iter().map(|level| level.len).sum()))?;
        merge(old.iter().rev().map(|level| &level.blob), self.width, |record| {
            let is_kept = if kind_of(record) == Kind::Removed { first > 0 } else { keep(record) };
            if is_kept { new.push(record) } else { Ok(()) }
        })?;
        self.levels.splice(first.., new.finish()?);
        self.fit_memory()
    }

    /// The largest level gives way, since a filter spares as many reads whatever its size.
    fn fit_memory(&mut self) -> Result<()> {
        while self.memory() > self.most_memory
            && let Some(largest) = self.levels.iter_mut().max_by_key(|level| level.memory())
            && largest.coarsen()?
        {}
        Ok(())
    }

    /// Each id's newest record, ascending. It may leave out those that have not changed since `period`.
    pub fn scan(&self, period: u32, each: impl FnMut(&mut [u32]) -> Result<()>) -> Result<()> {
        let unchanged = self.levels.iter().take_while(|level| level.changed_in < period).count();
        merge(self.levels[unchanged..].iter().rev().map(|level| &level.blob), self.width, each)
    }
}
