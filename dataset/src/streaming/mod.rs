//! The cursor that deals a file list out as raw batches.
//!
//! It deals only ranges of rows; parsing happens on the worker that takes them, outside any lock.

pub(crate) mod block;
mod lanes;
mod reading;
mod splitter;
mod stretches;
pub(crate) mod text;
mod window;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxteam_base::{Cancel, Error, ErrorKind, Result, Subscription, Threads};

use self::block::{Block, RawRow};
pub use self::lanes::read_ahead_bytes;
use self::lanes::{Lanes, Permit, Run};
pub(crate) use self::reading::Reading;
use self::window::{Places, ShuffleBuffer};
use crate::permutation::{Permutation, derive_key};

/// A batch's rows, not yet parsed.
#[derive(Default)]
pub(crate) struct RawBatch {
    runs: Vec<Run>,
    /// Instead of runs, places in a shuffled window.
    shuffled: Option<Places>,
    pub progress: Option<f64>,
    permits: Vec<Permit>,
}

impl RawBatch {
    /// All of one block.
    pub fn of(block: Block) -> Self {
        let rows = 0..block.rows().len();
        Self { runs: vec![(Arc::new(block), rows)], ..Self::default() }
    }

    pub fn rows(&self) -> impl Iterator<Item = RawRow<'_>> {
        let in_order = self.runs.iter().flat_map(|(block, range)| {
            block.rows()[range.clone()].iter().map(|span| RawRow { block, span })
        });
        let shuffled = self.shuffled.iter();
        in_order.chain(
            shuffled.flat_map(|(window, places)| places.clone().map(|place| window.row(place))),
        )
    }

    /// Lets the files be read on, in place of the blocks that this batch has begun.
    pub fn make_way(&mut self) {
        self.permits.clear();
    }

    /// Lets go of the blocks.
    pub fn clear(&mut self) {
        self.make_way();
        self.runs.clear();
        self.shuffled = None;
    }
}

pub(crate) struct Cursor {
    lanes: Lanes,
    buffer: Option<ShuffleBuffer>,
    total_bytes: Option<u64>,
    /// Fires with the run's cancel, and also when the cursor is dropped.
    stop: Cancel,
    _follows_run: Subscription,
    _threads: Threads,
}

impl Cursor {
    /// Reads the files that `order` numbers. With a `shuffle` key, they and the rows of the shuffle
    /// buffer come in its order.
    pub fn open(
        reading: Reading,
        order: &[usize],
        shuffle: Option<u64>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let ((stop, follows_run), desc) = (cancel.child(), &reading.schema.desc);
        let permutation = shuffle.map(|key| Permutation::new(order.len(), derive_key(key, 1)));
        let order: Vec<usize> = (0..order.len())
            .map(|place| order[permutation.map_or(place, |order| order.at(place))])
            .collect();
        let buffer =
            shuffle.map(|key| ShuffleBuffer::new(key, desc.shuffle_buffer, desc.batch_size));
        let total_bytes: Option<u64> = order.iter().map(|file| reading.files[*file].size).sum();
        let mut threads = Threads::new(&stop);
        let lanes = Lanes::start(reading, &order, &mut threads, &stop)
            .inspect_err(|error| stop.fail(error.clone()))?;
        Ok(Self {
            lanes,
            buffer,
            total_bytes: total_bytes.filter(|total| *total > 0),
            stop,
            _follows_run: follows_run,
            _threads: threads,
        })
    }

    /// Takes the rows of the next batch. Returns false at the end of the list.
    pub fn next(&mut self, raw: &mut RawBatch) -> Result<bool> {
        raw.clear();
        // A failure is sticky, so that no other reader mistakes it for the end of a file.
        self.stop.check()?;
        let Self { lanes, buffer, .. } = self;
        let disk_bytes = match buffer {
            None => {
                lanes.deal(&mut raw.runs).map(|(rows, _)| (rows > 0).then_some(lanes.disk_bytes))
            }
            Some(buffer) => buffer.next(lanes).map(|next| {
                let (places, disk_bytes) = next?;
                raw.shuffled = Some(places);
                Some(disk_bytes)
            }),
        };
        raw.permits.append(&mut lanes.spent);
        let Some(disk_bytes) = disk_bytes.inspect_err(|error| self.stop.fail(error.clone()))?
        else {
            return Ok(false);
        };
        raw.progress = self.total_bytes.map(|total| (disk_bytes / total as f64).min(1.0));
        Ok(true)
    }

    /// The rows found in the files so far.
    pub fn rows_found(&self) -> u64 {
        self.lanes.found.load(Ordering::Relaxed)
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.stop.fail(Error::new(ErrorKind::Cancelled, "the pass has ended"));
    }
}
