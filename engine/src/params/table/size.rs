//! How much a growing table holds.

use serde::{Deserialize, Serialize};

/// What a growing table holds on one rank, or on all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct TableSize {
    /// Ids with weights.
    pub ids: u64,
    /// Ids that are counted and not yet admitted.
    pub waiting: u64,
    /// Ids that it has dropped since the process started.
    pub evicted: u64,
    /// The memory of its rows and counts, and of its index as large as that can be.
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
