//! Tables beyond memory. A stripe keeps its hot rows as any other does, and the rest in a
//! log-structured merge tree of its own, in one of the table's files.
//!
//! Nothing in a file outlives the process, so it needs no log, no checksums and no syncing. That,
//! and records of one size, make it several times faster than a general store.

mod file;
mod filter;
mod level;
mod levels;
mod listing;
mod record;
mod spill;
#[cfg(test)]
mod tests;
mod usage;

use std::sync::atomic::Ordering;

use oxteam_base::Result;

pub(super) use self::file::{TableFile, Wait};
pub use self::listing::SortedIds;
pub(super) use self::spill::Disk;
use super::{Table, WorkingSet};

/// Rows are fetched ahead until this many batches in a row have not had to wait for the disk.
pub(super) const CALM_BATCHES: u32 = 64;

impl Table {
    pub fn is_on_disk(&self) -> bool {
        !self.files.is_empty()
    }

    /// Whether [`fetch_ahead`](Self::fetch_ahead) would do anything now.
    pub fn fetches_ahead(&self) -> bool {
        self.batches_to_fetch_ahead.load(Ordering::Relaxed) > 0
    }

    pub(super) fn note_wait(&self) {
        self.batches_to_fetch_ahead.store(CALM_BATCHES, Ordering::Relaxed);
    }

    /// Starts to read the rows of a coming batch, whose ids `gather` puts into `set`. While the
    /// system has all of the files in memory that would only double the look-ups, and is left out.
    pub fn fetch_ahead(
        &self,
        set: &mut WorkingSet,
        gather: impl FnOnce(&mut WorkingSet),
        first_lock: usize,
    ) -> Result<()> {
        let (left, order) = (&self.batches_to_fetch_ahead, Ordering::Relaxed);
        if left.try_update(order, order, |batches| batches.checked_sub(1)).is_err() {
            return Ok(());
        }
        gather(set);
        self.sort_by_stripe(set);
        let WorkingSet { distinct, refs, stripe_ends, .. } = set;
        self.stripes.visit(stripe_ends, first_lock, false, |stripe, range| {
            let refs = &mut refs[range];
            if !stripe.fetch(distinct.ids(), refs, Wait::No)? {
                self.note_wait();
            }
            // Otherwise they would be the first to leave again.
            stripe.disk.iter_mut().for_each(|disk| disk.usage.note_use(refs));
            Ok(())
        })
    }
}
