//! Where batches come from: streamed files, rows in memory, users' histories, or an application.

pub(crate) mod application;
pub(crate) mod history;
pub(crate) mod memory;
mod packed_batch;
pub(crate) mod stream;

use oxteam_base::{Batch, Origin, Result};

pub use self::application::Reader;
use self::stream::RawBatch;
use crate::bad_rows::{BadRows, Tally};
use crate::error::RowError;
use crate::features::FeatureBuffers;
use crate::parse::{Parser, Row};

/// The numbered batches of one pass. A source knows nothing of ranks or checkpoints: the pass
/// skips other ranks' batches, and those before a checkpoint, with [`seek`](Self::seek).
///
/// `next`, `seek` and `poll` run under the pass's lock and should do little. `fill` runs on many threads.
pub(crate) trait BatchSource: Send + Sync {
    /// Takes the next batch, which has this `number`, into `scratch`, or returns `None` at the end.
    /// The result is a hash of its first row, by which ranks and resumed runs notice that rows
    /// have come in another order. It is 0 if that cannot happen.
    fn next(&self, number: u64, scratch: &mut Scratch) -> Result<Option<u64>>;

    /// Moves `position` forward to `batch`, or to the end if that comes first. Nothing is parsed.
    fn seek(&self, position: &mut Position, batch: u64, scratch: &mut Scratch) -> Result<()> {
        while position.batch < batch
            && let Some(hash) = self.next(position.batch, scratch)?
        {
            position.advance(hash);
        }
        Ok(())
    }

    /// Moves `position` towards `batch` as far as that needs no waiting. Returns whether taking that
    /// batch needs none either. If it does, the reader lets go of the lock and calls `wait`.
    fn poll(&self, _position: &mut Position, _batch: u64, _: &mut Scratch) -> Result<bool> {
        Ok(true)
    }

    /// Returns when more input has arrived, or `wake` has been called.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// Ends one reader's wait.
    fn wake(&self) {}

    /// Replaces `batch` with the good rows of the batch that `next` took into `scratch`.
    fn fill(&self, scratch: &mut Scratch, batch: &mut Batch, bad_rows: &BadRows) -> Result<()>;

    /// The text of a row of that batch, for messages, if the source still has it.
    fn row_text(&self, _: Origin, _: &Scratch) -> Option<Vec<u8>> {
        None
    }

    fn counted(&self) -> Counted<'_>;
}

/// A number of batches, and the sum of their hashes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Position {
    pub batch: u64,
    pub hash: u64,
}

impl Position {
    pub fn advance(&mut self, hash: u64) {
        (self.batch, self.hash) = (self.batch + 1, self.hash.wrapping_add(hash));
    }
}

/// What a source has counted of its input.
pub(crate) enum Counted<'a> {
    /// It has read this many rows so far, good or bad.
    Read(u64),
    /// Its rows were parsed and checked by an earlier pass, which had this tally and hash.
    Parsed { tally: &'a Tally, hash: u64 },
}

/// One reader thread's buffers, which hold a batch between `next` and `fill`.
#[derive(Default)]
pub(crate) struct Scratch {
    /// The batch's number in its source.
    pub number: u64,
    pub raw: RawBatch,
    rows: Vec<(u64, Row)>,
    parser: Parser,
    features: FeatureBuffers,
    history: history::HistoryBuffers,
    errors: Vec<Option<RowError>>,
}
