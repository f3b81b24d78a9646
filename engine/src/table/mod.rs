//! Embedding tables in host memory, shared through lock stripes that a worker visits one at a time.

mod bulk;
mod ceiling;
mod counted;
mod distinct;
mod index;
mod merge;
mod plain;
mod row_map;
mod stripes;
mod tiers;
mod working_set;

use std::time::Duration;

use oxteam_base::Result;
use serde::{Deserialize, Serialize};

pub(crate) use self::bulk::Changes;
pub(crate) use self::ceiling::Ceiling;
pub(crate) use self::counted::{COUNTS, Counted};
pub(crate) use self::distinct::Distinct;
pub use self::index::INDEX_BYTES;
pub(crate) use self::merge::{Merger, Part, TableGradient};
pub(crate) use self::plain::Table;
pub(crate) use self::row_map::RowMap;
pub(crate) use self::stripes::STRIPES;
pub(crate) use self::working_set::{Lookup, WorkingSet};
use crate::optimizer::Tick;

/// The row of an id that a table does not hold.
pub(crate) const ABSENT: u32 = u32::MAX;
/// How many ids go through one working set when a table is read or written in bulk.
pub(crate) const BULK: usize = 16_384;

/// Some of a table's ids.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Which {
    /// Those that have weights.
    Admitted,
    /// Also those that only have counts.
    All,
    /// Of all, those that may have changed since `forget_changes`.
    Changed,
}

/// What a growing table holds on one rank, or on all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct TableSize {
    /// Ids with weights.
    pub ids: u64,
    /// Ids that are counted and not yet admitted.
    pub waiting: u64,
    /// Ids that it has dropped since the process started.
    pub evicted: u64,
    /// With the index at its largest.
    pub bytes: u64,
}

impl std::ops::Add for TableSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            ids: self.ids + other.ids,
            waiting: self.waiting + other.waiting,
            evicted: self.evicted + other.evicted,
            bytes: self.bytes + other.bytes,
        }
    }
}

/// A row is its weights and then each array of `TableSpec::state`.
pub(crate) trait HostTable: Send + Sync {
    /// Copies the working set's rows into it. An unseen id gives zeros, unless its row is about to be `trained`.
    fn pull(&self, set: &mut WorkingSet, trained: bool, turn: usize) -> Result<()>;

    /// Updates the rows of a working set that was pulled to be trained.
    fn apply(
        &self,
        tick: Tick,
        set: &mut WorkingSet,
        gradients: &mut Vec<f32>,
        turn: usize,
    ) -> Result<()>;

    /// Updates one stripe from the weighted sum of the parts.
    fn apply_parts(
        &self,
        tick: Tick,
        stripe: usize,
        parts: &[Part<'_>],
        merger: &mut Merger,
    ) -> Result<()>;

    /// Ascending.
    fn ids(&self, which: Which) -> Vec<u64>;

    fn forget_changes(&self);

    /// Makes room in an empty table for about so many rows, which spares it its rehashing.
    fn reserve(&self, rows: usize) -> Result<()>;

    /// Fills the first so many arrays for these ids. An id without a row gives zeros.
    fn read_rows(&self, ids: &[u64], arrays: &mut [&mut [f32]]) -> Result<()>;

    /// The opposite, which passes over an empty array. The ids must be rows of a fixed table, and
    /// of a repeated one the last counts.
    fn write_rows(&self, ids: &[u64], arrays: &[&[f32]]) -> Result<()>;

    /// Of a table that grows.
    fn size(&self) -> Option<TableSize>;

    /// As [`Stripes::set_timed`](stripes::Stripes::set_timed), unless its locks are another table's.
    fn set_timed(&self, _: bool) -> Duration {
        Duration::ZERO
    }

    fn counted(&self) -> Option<&Counted> {
        None
    }
}
