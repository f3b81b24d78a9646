//! One reading of a dataset, and its readers.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use oxteam_base::{Batch, Cancel, Error, Origin, Result};
use parking_lot::Mutex;

use crate::bad_rows::BadRows;
use crate::complaint::Complaint;
use crate::format::Parser;
use crate::memory::{Loaded, Order};
use crate::permutation::Permutation;
use crate::rows::{self, Supply};
use crate::streaming::{Cursor, RawBatch};
use crate::{Part, Row, Schema, Tally};

pub(crate) enum Feed<'a> {
    Files(Box<Cursor>),
    Loaded(&'a Loaded, Order),
    Rows(&'a [Row], Option<Permutation>),
    Reader(Mutex<Supply<'a>>),
}

/// One reading of a dataset, shared by its readers.
pub struct Pass<'a> {
    pub(crate) schema: &'a Schema,
    pub(crate) feed: Feed<'a>,
    pub(crate) part: Part,
    pub(crate) bad_rows: BadRows<'a>,
    /// Set once a pass has logged and written all bad rows.
    pub(crate) bad_rows_known: &'a AtomicBool,
    pub(crate) next_batch: AtomicU64,
    pub(crate) cancel: Cancel,
}

impl Pass<'_> {
    /// A reader for one thread. Together, a pass's readers get each batch once.
    pub fn reader(&self) -> BatchReader<'_> {
        BatchReader { pass: self, scratch: Scratch::default() }
    }

    /// Accounts for a pass whose readers got `rows` rows. It fails if there were none, if too many
    /// were skipped, or if any is missing.
    pub fn finish(&self, rows: u64) -> Result<Tally> {
        let of_input =
            |read| Tally { read, used: rows, skipped_by_reason: self.bad_rows.skipped_by_reason() };
        let tally = match &self.feed {
            Feed::Files(cursor) => of_input(cursor.rows_found()),
            Feed::Rows(all, _) => of_input(all.len() as u64),
            Feed::Reader(supply) => of_input(supply.lock().read),
            Feed::Loaded(loaded, _) => {
                Tally { used: loaded.tally.used - loaded.rows + rows, ..loaded.tally.clone() }
            }
        };
        self.bad_rows_known.store(true, Ordering::Relaxed);
        match self.part {
            _ if tally.read > 0 => tally.check(self.schema.desc.max_bad_share).map(|()| tally),
            Part::HeldOut(_) => {
                Err(Error::data("no row is held out; raise eval.holdout, or give more rows"))
            }
            _ => Err(Error::data(
                "the dataset has no rows; check its files, `header` and `pipe_command`",
            )),
        }
    }
}

/// What a [`BatchReader`] needs of its pass, without the pass's own lifetime.
trait Deal: Sync {
    fn deal(&self, scratch: &mut Scratch, batch: &mut Batch) -> Result<bool>;
    fn locate(&self, origin: Origin) -> String;
}

impl Deal for Pass<'_> {
    fn deal(&self, scratch: &mut Scratch, batch: &mut Batch) -> Result<bool> {
        self.cancel.check()?;
        let Scratch { raw, parser, rows, complaints } = scratch;
        let next_number = || self.next_batch.fetch_add(1, Ordering::Relaxed);
        let batch_size = self.schema.desc.batch_size;
        match &self.feed {
            Feed::Loaded(loaded, order) => {
                return Ok(order.get(loaded, self.schema, next_number(), batch));
            }
            Feed::Files(cursor) => {
                if !cursor.next(raw)? {
                    return Ok(false);
                }
                parser.parse(self.schema, raw, batch, complaints);
            }
            Feed::Rows(all, order) => {
                let number = next_number();
                let places =
                    number as usize * batch_size..all.len().min((number as usize + 1) * batch_size);
                if places.is_empty() {
                    return Ok(false);
                }
                let progress = places.end as f64 / all.len() as f64;
                let indices = places.map(|place| order.map_or(place, |order| order.at(place)));
                rows::fill(
                    self.schema,
                    indices.map(|row| (row as u64, &all[row])),
                    number,
                    batch,
                    complaints,
                );
                batch.progress = Some(progress);
            }
            Feed::Reader(supply) => {
                let mut supply = supply.lock();
                supply.take(batch_size, rows, &self.cancel)?;
                if rows.is_empty() {
                    return Ok(false);
                }
                let number = next_number();
                drop(supply);
                rows::fill(
                    self.schema,
                    rows.iter().map(|(place, row)| (*place, row)),
                    number,
                    batch,
                    complaints,
                );
            }
        }
        let text_of_row =
            |row: usize| raw.rows().nth(row).map(|row| row.to_text()).unwrap_or_default();
        self.bad_rows.sift(batch, complaints, text_of_row)?;
        raw.clear();
        Ok(true)
    }

    fn locate(&self, origin: Origin) -> String {
        self.bad_rows.locate(origin)
    }
}

/// One thread's reader, which parses on that thread.
pub struct BatchReader<'a> {
    pass: &'a dyn Deal,
    scratch: Scratch,
}

#[derive(Default)]
struct Scratch {
    raw: RawBatch,
    parser: Parser,
    rows: Vec<(u64, Row)>,
    complaints: Vec<Option<Complaint>>,
}

impl BatchReader<'_> {
    /// Replaces `batch` with the next one, which is empty if all its rows were skipped.
    /// At the end of the pass it returns false and leaves `batch` as it is.
    pub fn read(&mut self, batch: &mut Batch) -> Result<bool> {
        self.pass.deal(&mut self.scratch, batch)
    }

    /// A row's file and line, for messages.
    pub fn locate(&self, origin: Origin) -> String {
        self.pass.locate(origin)
    }
}
