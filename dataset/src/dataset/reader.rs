//! One thread's reader of a pass.

use oxteam_base::{Batch, Origin, Result};

use super::{Dataset, Input, Pass};
use crate::error::RowError;
use crate::profile::{Observer, RowLookup};
use crate::source::Scratch;

/// Takes batches from a pass, and parses them on the calling thread.
pub struct BatchReader<'a> {
    pass: &'a Pass<'a>,
    scratch: Scratch,
}

impl Pass<'_> {
    /// A reader for one thread. Together, a pass's readers get each batch once.
    pub fn reader(&self) -> BatchReader<'_> {
        BatchReader { pass: self, scratch: Scratch::default() }
    }

    /// An empty batch for a reader to fill.
    pub fn new_batch(&self) -> Batch {
        Batch::new(self.dataset.schema.slots())
    }
}

impl BatchReader<'_> {
    /// Replaces `batch` with the next one, which is empty if all its rows were skipped.
    /// At the end of the pass it returns false and leaves `batch` as it is.
    pub fn read(&mut self, batch: &mut Batch) -> Result<bool> {
        self.read_unless(batch, &|_| false)
    }

    /// Like `read`, but first asks `pauses` whether to stop before this rank's batch of that
    /// number, and returns false if so. No other reader takes a batch during that call.
    pub fn read_unless(&mut self, batch: &mut Batch, pauses: &dyn Fn(u64) -> bool) -> Result<bool> {
        let has_read = self.read_keeping_texts(batch, pauses)?;
        self.scratch.raw.clear();
        Ok(has_read)
    }

    /// Keeps the rows as they are written until the next call, which holds up the reuse of their buffers.
    pub(super) fn read_keeping_texts(
        &mut self,
        batch: &mut Batch,
        pauses: &dyn Fn(u64) -> bool,
    ) -> Result<bool> {
        let pass = self.pass;
        let own_number = self.take(pauses)?;
        if let Some(own_number) = own_number {
            pass.source.fill(&mut self.scratch, batch, &pass.bad_rows)?;
            if let Some(observer) = pass.observer {
                self.observe(observer, batch);
            }
            batch.number = own_number;
        }
        Ok(own_number.is_some())
    }

    /// Takes a batch, and returns its number on this rank.
    fn take(&mut self, pauses: &dyn Fn(u64) -> bool) -> Result<Option<u64>> {
        let (pass, mut progress) = (self.pass, self.pass.progress.lock());
        let taken = loop {
            let own_number = progress.own.batch;
            if pauses(own_number) {
                break None;
            } else if pass.poll(&mut progress, &mut self.scratch)? {
                break pass.take(&mut progress, &mut self.scratch)?.then_some(own_number);
            }
            progress.waiting += 1;
            drop(progress);
            self.scratch.raw.release_permits();
            pass.source.wait()?;
            progress = pass.progress.lock();
            progress.waiting -= 1;
        };
        // The next reader may now have a batch, a pause or the end to find.
        let others_wait = progress.waiting > 0;
        drop(progress);
        if others_wait {
            pass.source.wake();
        }
        self.scratch.raw.release_permits();
        Ok(taken)
    }

    /// Removes from the batch that it has just read the rows that have `errors`, as bad rows.
    pub(super) fn reject(&self, batch: &mut Batch, errors: &[Option<RowError>]) -> Result<()> {
        if errors.iter().all(Option::is_none) {
            return Ok(());
        }
        let (origins, Pass { source, bad_rows, .. }) = (batch.origins.clone(), self.pass);
        let text = |row: usize| source.row_text(origins[row], &self.scratch).unwrap_or_default();
        bad_rows.remove_from(batch, errors, text)
    }

    /// The batches that this rank's readers have taken.
    pub fn batches(&self) -> u64 {
        self.pass.progress.lock().own.batch
    }

    /// See [`Pass::has_ended`].
    pub fn has_ended(&self) -> bool {
        self.pass.has_ended()
    }

    /// Where all ranks go through all batches, makes this rank's next ones those from `first` on.
    pub fn assign(&self, first: u64) {
        self.pass.assign(first);
    }

    /// A row's file and line, for messages.
    pub fn locate(&self, origin: Origin) -> String {
        self.pass.bad_rows.locate(origin)
    }

    fn observe(&self, observer: &Observer, batch: &Batch) {
        let Dataset { schema, input, loaded, .. } = self.pass.dataset;
        let (Some(first), desc) = (batch.origins.first(), &schema.desc) else { return };
        let number = first.number / desc.batch_size as u64;
        observer.note(batch, (number, number * desc.batch_size as u64), self);
        if desc.format.separator().is_none() || !observer.compares() {
            return;
        }
        for row in self.scratch.raw.rows().filter(|row| row.is_blank()) {
            let is_it = |it: &&Origin| (it.file, it.line) == (row.block.file, row.span.line);
            if let Some(origin) = batch.origins.iter().find(is_it) {
                observer.note_blank(*origin, self);
            }
        }
        if !desc.header && (loaded.is_some() || matches!(input, Input::Files)) {
            let firsts = (0..batch.rows()).filter(|row| batch.origins[*row].line == 1);
            firsts.for_each(|row| observer.note_first(batch, row, self));
        }
    }
}

impl RowLookup for BatchReader<'_> {
    fn locate(&self, origin: Origin) -> String {
        self.pass.bad_rows.locate(origin)
    }

    fn text(&self, origin: Origin) -> Option<Vec<u8>> {
        self.pass.source.row_text(origin, &self.scratch)
    }
}
