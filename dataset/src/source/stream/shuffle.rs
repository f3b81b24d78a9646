//! The shuffle buffer of a streamed dataset.
//!
//! It has two windows of whole batches. For each batch that is taken from one, in a seeded order, a
//! batch is added to the other, so that reading never pauses.

use std::ops::Range;
use std::sync::Arc;

use oxteam_base::Result;

use super::read_ahead::{ReadAhead, RowRange};
use crate::order::{Permutation, derive_key};
use crate::parse::block::RawRow;

/// A window of long rows ends early, once it holds this many bytes.
const MAX_WINDOW_BYTES: usize = 512 << 20;

pub(super) struct Window {
    runs: Vec<RowRange>,
    /// For each of `runs`, the number of rows up to its end.
    ends: Vec<usize>,
    order: Permutation,
}

impl Window {
    #[inline]
    pub fn row(&self, place: usize) -> RawRow<'_> {
        let row = self.order.at(place);
        let run = self.ends.partition_point(|end| *end <= row);
        let (block, range) = &self.runs[run];
        RawRow { block, span: &block.rows()[range.end - (self.ends[run] - row)] }
    }
}

/// A range of positions in a window's shuffled order.
pub(super) type WindowRange = (Arc<Window>, Range<usize>);

pub(super) struct ShuffleBuffer {
    key: u64,
    capacity: usize,
    batch_size: usize,
    /// The window that batches are taken from, and its remaining positions.
    current: Option<WindowRange>,
    filling: Vec<RowRange>,
    /// The rows and the bytes of `filling`.
    filled: (usize, usize),
    /// The stored bytes up to the start and the end of the current window.
    disk_bytes: Range<f64>,
}

impl ShuffleBuffer {
    pub fn new(key: u64, capacity: usize, batch_size: usize) -> Self {
        let (current, filling, filled, disk_bytes) = Default::default();
        Self { key, capacity, batch_size, current, filling, filled, disk_bytes }
    }

    /// The next batch, and roughly how many stored bytes have been consumed up to its end.
    pub fn next(&mut self, files: &mut ReadAhead) -> Result<Option<(WindowRange, f64)>> {
        if self.current.as_ref().is_none_or(|(_, left)| left.is_empty()) {
            self.current = None;
            while self.fill(files)? {}
            let (runs, (rows, _)) =
                (std::mem::take(&mut self.filling), std::mem::take(&mut self.filled));
            let running_total = |total: &mut usize, (_, range): &RowRange| {
                *total += range.len();
                Some(*total)
            };
            self.key = derive_key(self.key, 0);
            let (ends, order) = (
                runs.iter().scan(0, running_total).collect(),
                Permutation::new(rows, Some(self.key)),
            );
            self.current = (rows > 0).then(|| (Arc::new(Window { runs, ends, order }), 0..rows));
            self.disk_bytes = self.disk_bytes.end..files.disk_bytes;
        }
        self.fill(files)?;
        Ok(self.current.as_mut().map(|(window, left)| {
            let places = left.start..left.end.min(left.start + self.batch_size);
            left.start = places.end;
            let Range { start, end } = self.disk_bytes;
            let disk_bytes = start + (end - start) * left.start as f64 / left.end as f64;
            ((Arc::clone(window), places), disk_bytes)
        }))
    }

    /// Adds a batch to the next window. Returns false if that is full, or the files have ended.
    fn fill(&mut self, files: &mut ReadAhead) -> Result<bool> {
        if self.filled.0 >= self.capacity || self.filled.1 >= MAX_WINDOW_BYTES {
            return Ok(false);
        }
        let (rows, bytes) = files.take_batch(&mut self.filling)?;
        self.filled = (self.filled.0 + rows, self.filled.1 + bytes);
        Ok(rows > 0)
    }
}
