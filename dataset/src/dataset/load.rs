//! Loading a dataset's rows into memory.

use std::sync::Arc;
use std::time::Instant;

use oxteam_base::{Batch, Cancel, Pool, Result, run_scoped};

use super::{Dataset, Input};
use crate::bad_rows::{BadRows, Tally};
use crate::order::BatchShard;
use crate::schema::{Shard, Shuffle};
use crate::source::memory::{Loaded, LoadedPart, Store};

impl Dataset {
    /// Parses the rows into memory, unless they are there. Returns the good rows of all ranks.
    pub fn load(&mut self, epoch: usize, cancel: &Cancel) -> Result<u64> {
        self.load_own(epoch, &self.settings.pool.clone(), cancel)?;
        // After a failure below, the rows are not kept.
        let Some(mut loaded) = self.loaded.take() else { return Ok(0) };
        if loaded.total_rows.is_none() {
            let (ranks, rejects) = (self.settings.ranks.as_ref(), self.settings.rejects.as_deref());
            let counts_here = !loaded.has_all_rows || self.is_first_rank();
            self.compare_orders(loaded.seen_hash, cancel)?;
            if self.schema.desc.merge_by_lineid {
                let known = *self.bad_rows_known.get_mut() || !counts_here;
                let bad_rows = BadRows::new(&self.schema, &self.files, rejects, known, cancel);
                loaded.merge(ranks, &bad_rows)?;
            }
            *self.bad_rows_known.get_mut() = true;
            let own = loaded.tally.with_used(loaded.store.rows);
            let total = self.total(if counts_here { own } else { Tally::default() }, cancel)?;
            loaded.total_rows = Some(self.check_total(total)?.used);
        }
        Ok(self.loaded.insert(loaded).total_rows.unwrap_or(0))
    }

    /// The part of loading that needs no other rank. Rows that were packed by batch are packed
    /// again if they are now needed one by one.
    pub(super) fn load_own(&mut self, epoch: usize, pool: &Pool, cancel: &Cancel) -> Result<()> {
        let desc = &self.schema.desc;
        let by_row =
            desc.shuffle != Shuffle::None || desc.merge_by_lineid || !desc.slots_shuffle.is_empty();
        let (repacks, total_rows) = match &self.loaded {
            Some(loaded) if loaded.by_row || !by_row => return Ok(()),
            Some(loaded) => (true, loaded.total_rows),
            None => (false, None),
        };
        // To shuffle as one process would, a rank that takes every n-th batch needs all rows.
        let has_all_rows =
            !repacks && by_row && self.shard == Shard::Batches && desc.shuffle != Shuffle::Global;
        let shard = if repacks || has_all_rows { BatchShard::ALL } else { self.batch_shard() };
        let silent = has_all_rows && !self.is_first_rank();
        let (calls_application, started) = (matches!(self.input, Input::Reader(_)), Instant::now());

        let pass = self.start(epoch, None, Vec::new(), (shard, silent), cancel)?;
        let schema = pass.dataset.schema();
        let load = |part: &mut LoadedPart| {
            let (mut reader, mut batch) = (pass.reader(), Batch::new(schema.slots()));
            while reader.read(&mut batch)? {
                part.push(&batch, by_row)?;
            }
            Ok(())
        };
        let mut parts = Vec::from_iter((0..schema.readers()).map(|_| LoadedPart::default()));
        let jobs = parts.iter_mut().map(|part| || load(part));
        // An application's reader runs under the pass's lock. If it waited in `rayon`, a thread of
        // the pool could start a second job meanwhile, which would wait for that lock for ever.
        if calls_application {
            run_scoped(cancel, "loader", jobs)
        } else {
            pool.run(cancel, jobs)
        }?;

        let seen_hash = pass.progress.lock().seen.hash;
        let (store, seconds) = (Arc::new(Store::join(parts)), started.elapsed().as_secs_f64());
        tracing::info!("loaded {} rows into memory in {seconds:.3} s", store.rows);
        let (tally, own_hash) = (pass.own_tally(0), pass.own_hash());
        self.loaded = Some(Loaded {
            store,
            by_row,
            has_all_rows,
            tally,
            total_rows,
            seen_hash,
            own_hash,
            global_shuffles: 0,
        });
        Ok(())
    }
}
