//! The map from ids to rows of a growing table whose rows are on a GPU.

use std::sync::atomic::{AtomicU64, Ordering};

use oxteam_base::{Error, ErrorKind, Result};

use super::index::Index;
use super::stripes::{STRIPES, Stripes};
use super::{ABSENT, WorkingSet};

pub(crate) struct RowMap {
    stripes: Stripes<Index>,
    len: AtomicU64,
}

impl Default for RowMap {
    fn default() -> Self {
        Self {
            stripes: Stripes::new((0..STRIPES).map(|_| Index::default())),
            len: AtomicU64::new(0),
        }
    }
}

impl RowMap {
    /// At least as many as any row that `locate` has given to this thread.
    pub fn len(&self) -> u64 {
        self.len.load(Ordering::Relaxed)
    }

    /// Writes the row of each distinct id of `set`. With `grow`, unseen ids get the next rows.
    pub fn locate(&self, set: &mut WorkingSet, grow: bool, rows: &mut [u32]) -> Result<()> {
        set.sort_by_hash();
        let WorkingSet { distinct, refs, stripe_ends, .. } = set;
        self.stripes.visit(stripe_ends, 0, false, |index, range| {
            let append =
                |_| if grow { self.len.fetch_add(1, Ordering::Relaxed) as u32 } else { ABSENT };
            let found = index.find_rows(distinct.ids(), &mut refs[range], append);
            found.map_err(|_| Error::new(ErrorKind::Io, "out of host memory for its ids"))
        })?;
        refs.iter().for_each(|at| rows[at.position as usize] = at.row);
        Ok(())
    }

    /// Those with a `wanted` row, ascending.
    pub fn ids(&self, wanted: impl Fn(u32) -> bool) -> Vec<u64> {
        let mut ids = Vec::new();
        self.stripes.each().for_each(|index| {
            ids.extend(index.entries().filter(|(_, row)| wanted(*row)).map(|(id, _)| id))
        });
        ids.sort_unstable();
        ids
    }
}
