//! Finding out whether a dataset can be read, before ranks depend on each other to read it.

use std::sync::atomic::{AtomicU64, Ordering};

use oxteam_base::{Cancel, Result, run_scoped};

use super::{Dataset, Settings};
use crate::bad_rows::Tally;
use crate::files;
use crate::schema::{Schema, Shuffle};

impl Dataset {
    /// Parses this rank's share of the files, without a word to any other rank.
    pub fn try_share(&self, cancel: &Cancel) -> Result<Tally> {
        let (rank, size) = self.settings.ranks.as_ref().map_or((0, 1), |it| (it.rank, it.size));
        let all = files::resolve(&self.schema.desc.files, &self.settings.storage, cancel)?;
        let mut schema = Schema::clone(&self.schema);
        let desc = &mut schema.desc;
        (desc.in_memory, desc.merge_by_lineid, desc.shuffle) = (false, false, Shuffle::None);
        let settings = Settings { ranks: None, rejects: None, ..self.settings.clone() };
        let mut own =
            Self::of_files(schema, all.into_iter().skip(rank).step_by(size).collect(), settings);
        if own.files.is_empty() {
            return Ok(Tally::default());
        }
        own.assume_bad_rows_known();
        let ((cancel, _follows), rows) = (cancel.child(), AtomicU64::new(0));
        let pass = own.open(0, &cancel)?;
        let read = || {
            let (mut reader, mut batch) = (pass.reader(), pass.new_batch());
            while reader.read(&mut batch)? {
                rows.fetch_add(batch.rows() as u64, Ordering::Relaxed);
            }
            Ok(())
        };
        run_scoped(&cancel, "reader", (0..self.schema.readers()).map(|_| read))?;
        Ok(pass.own_tally(rows.into_inner()))
    }

    /// Fails where a pass would, given all ranks' tallies from [`try_share`](Self::try_share).
    pub fn check_shares(&self, shares: &[Tally]) -> Result<()> {
        let mut total = Tally::default();
        shares.iter().for_each(|share| total.add(share));
        self.check_total(total).map(drop)
    }
}
