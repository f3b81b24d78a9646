//! One pass over a dataset: handing its batches to readers, and accounting for every row.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use oxteam_base::{Cancel, Error, Result, TimedMutex};
use serde::{Deserialize, Serialize};

use super::Dataset;
use crate::bad_rows::{BadRows, Tally};
use crate::features::KeyCounts;
use crate::order::{BatchShard, SAME_ORDER};
use crate::profile::Observer;
use crate::source::{BatchSource, Counted, Position, Scratch};

/// What a checkpoint keeps of a paused pass, totalled over all ranks.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct PassState {
    skipped_by_reason: BTreeMap<String, u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    joins: Vec<KeyCounts>,
    hash: u64,
}

/// How far a pass has come.
#[derive(Default)]
pub(super) struct Progress {
    /// The position in the source, which counts the batches of other ranks too.
    pub seen: Position,
    /// The batches that this rank has taken.
    pub own: Position,
    /// The source's number for this rank's next batch, if batches are dealt out as the pass goes on.
    assigned: Option<u64>,
    has_ended: bool,
    /// The readers that have let go of the lock to wait for input.
    pub waiting: usize,
}

/// One pass over a dataset, which its readers share.
pub struct Pass<'a> {
    pub(super) dataset: &'a Dataset,
    pub(super) source: Box<dyn BatchSource>,
    pub(super) progress: TimedMutex<Progress>,
    /// Which of the source's batches are this rank's.
    pub(super) shard: BatchShard,
    pub(super) bad_rows: BadRows<'a>,
    pub(super) observer: Option<&'a Observer>,
    pub(super) cancel: Cancel,
}

impl<'a> Pass<'a> {
    /// Shows each batch to `observer`.
    #[must_use]
    pub fn observed_by(self, observer: Option<&'a Observer>) -> Self {
        Self { observer, ..self }
    }

    /// Ends a pass in which this rank's readers got `rows` rows, and returns the tally of all
    /// ranks. It fails if there were no rows, if too many were skipped, or if any is missing.
    pub fn finish(&self, rows: u64) -> Result<Tally> {
        let (dataset, seen) = (self.dataset, self.progress.lock().seen);
        dataset.bad_rows_known.store(true, Ordering::Relaxed);
        dataset.compare_orders(seen.hash, &self.cancel)?;
        let total = dataset.check_total(dataset.total(self.own_tally(rows), &self.cancel)?)?;
        dataset.warn_of_missing_keys(&total);
        Ok(total)
    }

    /// Replaces [`finish`](Self::finish) for a pass that stops early. Only the `rows` that were
    /// used and the rows that were skipped count as read.
    pub fn cut_short(&self, rows: u64) -> Result<Tally> {
        let PassState { skipped_by_reason, joins, .. } = self.state()?;
        let read = rows + skipped_by_reason.values().sum::<u64>();
        let tally = Tally { read, used: rows, skipped_by_reason, joins };
        let max_bad_share = match self.source.counted() {
            // Loading has already checked the share of bad rows among all rows.
            Counted::Parsed { .. } => 1.0,
            Counted::Read(_) => self.dataset.schema.desc.max_bad_share,
        };
        self.dataset.warn_of_missing_keys(&tally);
        tally.check(max_bad_share).map(|()| tally)
    }

    /// Starts or stops timing the lock under which batches are taken, and returns how long it was
    /// held since the last start. Readers wait for input outside it, except at a file's end.
    pub fn time_lock(&self, timed: bool) -> Duration {
        self.progress.set_timed(timed)
    }

    /// Whether this rank has no batch left.
    pub fn has_ended(&self) -> bool {
        self.progress.lock().has_ended
    }

    /// Whether this rank goes through the batches of all ranks, and so could take any of them.
    pub fn has_all_batches(&self) -> bool {
        self.shard.size > 1
    }

    /// If it [has all batches](Self::has_all_batches), makes its next ones those from `first` on.
    pub(super) fn assign(&self, first: u64) {
        if self.has_all_batches() {
            self.progress.lock().assigned = Some(first);
        }
    }

    /// Passes over the batches that are left, which other ranks have taken.
    pub fn skip_to_end(&self) -> Result<()> {
        self.assign(u64::MAX);
        self.take(&mut self.progress.lock(), &mut Scratch::default()).map(drop)
    }

    /// The state for a checkpoint. All ranks must call this, while no batch is in progress.
    pub fn state(&self) -> Result<PassState> {
        let Tally { skipped_by_reason, joins, .. } =
            self.dataset.total(self.own_tally(0), &self.cancel)?;
        Ok(PassState { skipped_by_reason, joins, hash: self.total_hash()? })
    }

    /// Skips this rank's first `batches` without parsing them, and checks that they are the ones
    /// which led to `state`.
    pub fn resume(&self, batches: u64, state: &PassState) -> Result<()> {
        let (mut progress, mut scratch) = (self.progress.lock(), Scratch::default());
        while progress.own.batch < batches && self.take(&mut progress, &mut scratch)? {}
        drop(progress);
        if self.total_hash()? != state.hash {
            return Err(Error::config(format!(
                "the data has changed: the rows up to the checkpoint are not the same; {SAME_ORDER}"
            )));
        }
        if self.dataset.is_first_rank() {
            self.bad_rows.assume_skipped(&state.skipped_by_reason);
            self.bad_rows.missing_keys.add_all(&state.joins);
        }
        Ok(())
    }

    /// The source's number for this rank's next batch. A rank that owns none still reads to the end,
    /// so that the ranks' hashes agree.
    fn next_number(&self, progress: &Progress) -> u64 {
        progress.assigned.or_else(|| self.shard.nth(progress.own.batch)).unwrap_or(u64::MAX)
    }

    /// Whether this rank's next batch can be taken without waiting for input.
    pub(super) fn poll(&self, progress: &mut Progress, scratch: &mut Scratch) -> Result<bool> {
        self.cancel.check()?;
        let number = self.next_number(progress);
        self.source.poll(&mut progress.seen, number, scratch)
    }

    /// Takes this rank's next batch into `scratch`. Returns false if there is none.
    pub(super) fn take(&self, progress: &mut Progress, scratch: &mut Scratch) -> Result<bool> {
        self.cancel.check()?;
        scratch.number = self.next_number(progress);
        self.source.seek(&mut progress.seen, scratch.number, scratch)?;
        let is_there = progress.seen.batch == scratch.number;
        let hash = if is_there { self.source.next(scratch.number, scratch)? } else { None };
        if let Some(hash) = hash {
            progress.seen.advance(hash);
            progress.own.advance(hash);
            progress.assigned = progress.assigned.map(|number| number + 1);
        }
        progress.has_ended = hash.is_none();
        Ok(hash.is_some())
    }

    /// This rank's part of the tally, if its readers got so many `rows`. Of the ranks that go
    /// through the same input, only the first counts it as read.
    pub(super) fn own_tally(&self, rows: u64) -> Tally {
        let is_first = self.shard.rank == 0;
        match self.source.counted() {
            Counted::Parsed { tally, .. } if is_first => tally.with_used(rows),
            Counted::Parsed { .. } => Tally::default().with_used(rows),
            Counted::Read(read) => Tally {
                read: if is_first { read } else { 0 },
                used: rows,
                skipped_by_reason: self.bad_rows.skipped_by_reason(),
                joins: self.bad_rows.missing_keys.counts(),
            },
        }
    }

    /// Rows in memory were hashed while loading. If all ranks hold them, only the first counts
    /// them.
    pub(super) fn own_hash(&self) -> u64 {
        match self.source.counted() {
            Counted::Parsed { hash, .. } if self.shard.rank == 0 => hash,
            _ => self.progress.lock().own.hash,
        }
    }

    fn total_hash(&self) -> Result<u64> {
        let Some(ranks) = &self.dataset.settings.ranks else { return Ok(self.own_hash()) };
        let all = ranks.all_gather("the hashing of rows", &self.own_hash(), &self.cancel)?;
        Ok(all.into_iter().fold(0, u64::wrapping_add))
    }
}
