//! Batches of an application's own rows, from a list or from its reader.

use std::sync::Arc;

use oxteam_base::{Batch, Cancel, Origin, Result};
use parking_lot::Mutex;

use super::{BatchSource, Counted, Position, Scratch};
use crate::bad_rows::BadRows;
use crate::order::{Permutation, derive_key};
use crate::parse::Row;
use crate::schema::Schema;

/// An application's own source of rows.
///
/// The workers share one reader and take a batch's worth of rows from it at a time, so the order
/// of batches does not depend on their number. A call that blocks delays cancellation.
pub trait Reader: Send {
    /// Called before each pass over the data; epochs count from 0 in each run.
    fn start(&mut self, epoch: usize) -> Result<()>;

    /// The next row, or `None` at the end of the pass.
    fn next_row(&mut self) -> Result<Option<Row>>;
}

pub(crate) type SharedReader = Arc<Mutex<Box<dyn Reader>>>;

/// A list of rows, in the order of one pass.
pub(crate) struct ListSource {
    pub schema: Arc<Schema>,
    pub rows: Arc<Vec<Row>>,
    pub order: Permutation,
}

impl BatchSource for ListSource {
    fn next(&self, number: u64, _: &mut Scratch) -> Result<Option<u64>> {
        Ok((number < self.rows.len().div_ceil(self.schema.desc.batch_size) as u64).then_some(0))
    }

    fn seek(&self, position: &mut Position, batch: u64, _: &mut Scratch) -> Result<()> {
        position.batch = batch;
        Ok(())
    }

    fn fill(&self, scratch: &mut Scratch, batch: &mut Batch, bad_rows: &BadRows) -> Result<()> {
        let Self { schema, rows, order } = self;
        let first = scratch.number as usize * schema.desc.batch_size;
        let end = rows.len().min(first + schema.desc.batch_size);
        let taken = (first..end).map(|at| order.at(at)).map(|row| (row as u64, &rows[row]));
        scratch.features.fill(
            schema,
            (batch, &mut scratch.errors),
            &bad_rows.missing_keys,
            |batch, errors| schema.parse_rows(taken, scratch.number, batch, errors),
        );
        batch.progress = Some(end as f64 / rows.len() as f64);
        bad_rows.remove_from(batch, &scratch.errors, |_| Vec::new())
    }

    fn row_text(&self, origin: Origin, _: &Scratch) -> Option<Vec<u8>> {
        self.rows.get(origin.line as usize - 1).map(Row::to_text)
    }

    fn counted(&self) -> Counted<'_> {
        Counted::Read(self.rows.len() as u64)
    }
}

/// A [`Reader`]'s rows, which go through a shuffle buffer if the pass is shuffled.
pub(crate) struct ReaderSource {
    schema: Arc<Schema>,
    shuffle: Option<u64>,
    buffer: Mutex<Buffer>,
    cancel: Cancel,
}

#[derive(Default)]
struct Buffer {
    /// `None` once the reader has ended, failed or panicked.
    reader: Option<SharedReader>,
    /// Each row with its index among the reader's rows. Batches are taken from the end.
    rows: Vec<(u64, Row)>,
    rows_read: u64,
}

impl ReaderSource {
    pub fn new(
        schema: Arc<Schema>,
        reader: SharedReader,
        shuffle: Option<u64>,
        cancel: &Cancel,
    ) -> Self {
        let buffer = Mutex::new(Buffer { reader: Some(reader), ..Buffer::default() });
        Self { schema, shuffle, buffer, cancel: cancel.clone() }
    }

    /// Fills the empty `buffer`. The rows wait in `unshuffled` until their number is known.
    fn refill(&self, buffer: &mut Buffer, unshuffled: &mut Vec<(u64, Row)>) -> Result<()> {
        let (Some(shared), desc) = (buffer.reader.take(), &self.schema.desc) else { return Ok(()) };
        let wanted = if self.shuffle.is_some() { desc.shuffle_buffer } else { 1 };
        let (capacity, mut reader) = (wanted.next_multiple_of(desc.batch_size), shared.lock());
        while unshuffled.len() < capacity
            && let Some(row) = reader.next_row()?
        {
            self.cancel.check()?;
            unshuffled.push((buffer.rows_read, row));
            buffer.rows_read += 1;
        }
        buffer.reader = (unshuffled.len() == capacity).then(|| Arc::clone(&shared));
        let key = self.shuffle.map(|key| derive_key(key, buffer.rows_read));
        let order = Permutation::new(unshuffled.len(), key);
        let reversed = (0..unshuffled.len()).rev();
        buffer.rows.extend(reversed.map(|at| std::mem::take(&mut unshuffled[order.at(at)])));
        unshuffled.clear();
        Ok(())
    }
}

impl BatchSource for ReaderSource {
    fn next(&self, number: u64, Scratch { rows, .. }: &mut Scratch) -> Result<Option<u64>> {
        let buffer = &mut *self.buffer.lock();
        rows.clear();
        if buffer.rows.is_empty() {
            self.refill(buffer, rows)?;
        }
        let left = buffer.rows.len().saturating_sub(self.schema.desc.batch_size);
        rows.extend(buffer.rows.drain(left..).rev());
        Ok(rows.first().map(|(_, row)| row.hash(number)))
    }

    fn fill(&self, scratch: &mut Scratch, batch: &mut Batch, bad_rows: &BadRows) -> Result<()> {
        let rows = scratch.rows.iter().map(|(index, row)| (*index, row));
        scratch.features.fill(
            &self.schema,
            (batch, &mut scratch.errors),
            &bad_rows.missing_keys,
            |batch, errors| self.schema.parse_rows(rows, scratch.number, batch, errors),
        );
        bad_rows.remove_from(batch, &scratch.errors, |_| Vec::new())
    }

    fn row_text(&self, origin: Origin, scratch: &Scratch) -> Option<Vec<u8>> {
        let found = scratch.rows.iter().find(|(index, _)| index + 1 == origin.line);
        found.map(|(_, row)| row.to_text())
    }

    fn counted(&self) -> Counted<'_> {
        Counted::Read(self.buffer.lock().rows_read)
    }
}
