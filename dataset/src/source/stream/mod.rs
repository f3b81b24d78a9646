//! Streaming a list of files.
//!
//! Read-ahead threads cut the files into blocks of rows. The cursor hands out ranges of those rows,
//! and the reader that takes them parses them outside any lock.

mod block_reader;
pub(crate) mod cache;
mod parallel;
mod read_ahead;
mod row_stream;
mod shuffle;
mod splitter;
mod text;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxteam_base::{Batch, Cancel, Error, ErrorKind, Origin, Result, Subscription, Threads};
use parking_lot::Mutex;

pub(crate) use self::block_reader::BlockReader;
pub use self::read_ahead::read_ahead_bytes;
use self::read_ahead::{Bell, Permit, ReadAhead, RowRange};
pub use self::row_stream::RowStream;
use self::shuffle::{ShuffleBuffer, WindowRange};
pub(crate) use self::text::TextReader;
use super::{BatchSource, Counted, Position, Scratch};
use crate::bad_rows::BadRows;
use crate::order::{Permutation, derive_key};
use crate::parse::block::RawRow;
use crate::schema::Schema;

pub(crate) struct StreamSource {
    schema: Arc<Schema>,
    bell: Bell,
    stop: Cancel,
    cursor: Mutex<Cursor>,
}

impl StreamSource {
    pub fn new(schema: Arc<Schema>, cursor: Cursor) -> Self {
        let (bell, stop) = (cursor.files.bell.clone(), cursor.stop.clone());
        Self { schema, bell, stop, cursor: Mutex::new(cursor) }
    }
}

impl BatchSource for StreamSource {
    fn next(&self, number: u64, Scratch { raw, .. }: &mut Scratch) -> Result<Option<u64>> {
        self.cursor.lock().next(raw)?;
        Ok(raw.rows().next().map(|row| row.hash(number)))
    }

    fn poll(&self, position: &mut Position, batch: u64, scratch: &mut Scratch) -> Result<bool> {
        while self.cursor.lock().files.has_batch(&mut scratch.raw.permits) {
            if position.batch >= batch {
                return Ok(true);
            }
            let Some(hash) = self.next(position.batch, scratch)? else { return Ok(true) };
            position.advance(hash);
        }
        Ok(false)
    }

    fn wait(&self) -> Result<()> {
        self.bell.wait(&self.stop).inspect_err(|error| self.stop.fail(error.clone()))
    }

    fn wake(&self) {
        self.bell.ring();
    }

    fn fill(&self, scratch: &mut Scratch, batch: &mut Batch, bad_rows: &BadRows) -> Result<()> {
        let Scratch { number, raw, parser, features, errors, .. } = scratch;
        features.fill(&self.schema, (batch, errors), &bad_rows.missing_keys, |batch, errors| {
            parser.parse(&self.schema, raw.rows(), *number, batch, errors)
        });
        batch.progress = raw.progress;
        let text_of_row = |row| raw.rows().nth(row).map(RawRow::to_text).unwrap_or_default();
        bad_rows.remove_from(batch, errors, text_of_row)
    }

    fn row_text(&self, Origin { file, line, .. }: Origin, scratch: &Scratch) -> Option<Vec<u8>> {
        let found = scratch.raw.rows().find(|row| (row.block.file, row.span.line) == (file, line));
        found.map(RawRow::to_text).filter(|text| !text.is_empty())
    }

    fn counted(&self) -> Counted<'_> {
        Counted::Read(self.cursor.lock().files.found.load(Ordering::Relaxed))
    }
}

/// A batch's rows, not yet parsed.
#[derive(Default)]
pub(crate) struct RawBatch {
    runs: Vec<RowRange>,
    /// In a shuffled pass, the rows are a range of a window, and `runs` is empty.
    shuffled: Option<WindowRange>,
    pub progress: Option<f64>,
    permits: Vec<Permit>,
}

impl RawBatch {
    pub fn rows(&self) -> impl Iterator<Item = RawRow<'_>> {
        let in_order = self.runs.iter().flat_map(|(block, range)| {
            block.rows()[range.clone()].iter().map(|span| RawRow { block, span })
        });
        let shuffled = self.shuffled.iter();
        in_order.chain(
            shuffled.flat_map(|(window, places)| places.clone().map(|place| window.row(place))),
        )
    }

    /// Lets the read-ahead threads replace the blocks that were received for this batch.
    pub fn release_permits(&mut self) {
        self.permits.clear();
    }

    /// Releases the blocks, so that their buffers can be reused.
    pub fn clear(&mut self) {
        self.release_permits();
        self.runs.clear();
        self.shuffled = None;
    }
}

pub(crate) struct Cursor {
    files: ReadAhead,
    buffer: Option<ShuffleBuffer>,
    total_bytes: Option<u64>,
    /// Fires with the run's cancel, and also when the cursor is dropped.
    stop: Cancel,
    _follows_run: Subscription,
    _threads: Threads,
}

impl Cursor {
    /// Starts to read the files whose indices `order` lists. A `shuffle` key shuffles both the
    /// files and the rows in the shuffle buffer.
    pub fn open(
        reader: BlockReader,
        order: &[usize],
        shuffle: Option<u64>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let ((stop, follows_run), desc) = (cancel.child(), &reader.schema.desc);
        let permutation = Permutation::new(order.len(), shuffle.map(|key| derive_key(key, 1)));
        let order: Vec<usize> = (0..order.len()).map(|at| order[permutation.at(at)]).collect();
        let buffer =
            shuffle.map(|key| ShuffleBuffer::new(key, desc.shuffle_buffer, desc.batch_size));
        let total_bytes: Option<u64> = order.iter().map(|file| reader.files[*file].size).sum();
        let mut threads = Threads::new(&stop);
        let files = ReadAhead::start(reader, &order, &mut threads, &stop)
            .inspect_err(|error| stop.fail(error.clone()))?;
        Ok(Self {
            files,
            buffer,
            total_bytes: total_bytes.filter(|total| *total > 0),
            stop,
            _follows_run: follows_run,
            _threads: threads,
        })
    }

    /// Takes the rows of the next batch. Returns false at the end of the list.
    pub fn next(&mut self, raw: &mut RawBatch) -> Result<bool> {
        raw.runs.clear();
        raw.shuffled = None;
        // A failure is sticky, so that no other reader mistakes it for the end of a file.
        self.stop.check()?;
        let Self { files, buffer, .. } = self;
        let disk_bytes = match buffer {
            None => files
                .take_batch(&mut raw.runs)
                .map(|(rows, _)| (rows > 0).then_some(files.disk_bytes)),
            Some(buffer) => buffer.next(files).map(|next| {
                let (places, disk_bytes) = next?;
                raw.shuffled = Some(places);
                Some(disk_bytes)
            }),
        };
        let Some(disk_bytes) = disk_bytes.inspect_err(|error| self.stop.fail(error.clone()))?
        else {
            return Ok(false);
        };
        raw.progress = self.total_bytes.map(|total| (disk_bytes / total as f64).min(1.0));
        Ok(true)
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.stop.fail(Error::new(ErrorKind::Cancelled, "the pass has ended"));
    }
}
