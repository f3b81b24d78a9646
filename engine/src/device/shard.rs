//! A rank's place among the ranks, and the ids that belong to it.

use oxteam_base::mix64;

/// One of several ranks that divide something between them, such as a table's rows.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    /// From 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
}

impl Default for Shard {
    fn default() -> Self {
        Self { rank: 0, size: 1 }
    }
}

impl Shard {
    /// The rank that holds an id of a fixed table, or of a growing one.
    #[inline]
    pub fn owner(self, id: u64, fixed: bool) -> usize {
        // With the hash that picks a table's stripes, a rank's ids would all fall into a few of them.
        (if fixed { id % self.size as u64 } else { ((mix64(!id) >> 32) * self.size as u64) >> 32 })
            as usize
    }
}
