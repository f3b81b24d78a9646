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
use crate::sharing::Turns;
use crate::streaming::{Cursor, RawBatch};
use crate::{Part, Ranks, Row, Schema, Tally};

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
    pub(crate) ranks: Option<&'a Ranks>,
    pub(crate) turns: Turns,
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

    /// Accounts for a pass whose readers got `rows` rows, over all ranks. It fails if there were
    /// none, if too many were skipped, or if any is missing.
    pub fn finish(&self, rows: u64) -> Result<Tally> {
        self.bad_rows_known.store(true, Ordering::Relaxed);
        account(self.own_tally(rows), self.schema, self.part, self.ranks, &self.cancel)
    }

    /// Of rows that all ranks go through, only the first counts them as read.
    pub(crate) fn own_tally(&self, rows: u64) -> Tally {
        let read = match &self.feed {
            Feed::Files(cursor) => cursor.rows_found(),
            Feed::Rows(all, _) => all.len() as u64,
            Feed::Reader(supply) => supply.lock().read,
            Feed::Loaded(loaded, _) => return loaded.own_tally(rows, self.turns.is_first()),
        };
        let read = if self.turns.is_first() { read } else { 0 };
        Tally { read, used: rows, skipped_by_reason: self.bad_rows.skipped_by_reason() }
    }
}

/// Adds the other ranks' tallies, and checks the total.
pub(crate) fn account(
    own: Tally,
    schema: &Schema,
    part: Part,
    ranks: Option<&Ranks>,
    cancel: &Cancel,
) -> Result<Tally> {
    let tally = ranks.map(|ranks| ranks.total(&own, cancel)).transpose()?.unwrap_or(own);
    match part {
        _ if tally.read > 0 || tally.used > 0 => {
            tally.check(schema.desc.max_bad_share).map(|()| tally)
        }
        Part::HeldOut(_) => {
            Err(Error::data("no row is held out; raise eval.holdout, or give more rows"))
        }
        _ => Err(Error::data(
            "the dataset has no rows; check its files, `header` and `pipe_command`",
        )),
    }
}

/// What a [`BatchReader`] needs of its pass, without the pass's own lifetime.
trait Deal: Sync {
    fn deal(&self, scratch: &mut Scratch, batch: &mut Batch) -> Result<bool>;
    fn locate(&self, origin: Origin) -> String;
    fn batches(&self) -> u64;
}

impl Deal for Pass<'_> {
    fn deal(&self, scratch: &mut Scratch, batch: &mut Batch) -> Result<bool> {
        self.cancel.check()?;
        let Scratch { raw, parser, rows, complaints } = scratch;
        let next_number = || self.next_batch.fetch_add(1, Ordering::Relaxed);
        let batch_size = self.schema.desc.batch_size;
        match &self.feed {
            Feed::Loaded(loaded, order) => {
                let found = self
                    .turns
                    .nth(next_number())
                    .is_some_and(|number| order.get(loaded, self.schema, number, batch));
                found.then(|| batch.number = self.turns.before(batch.number));
                return Ok(found);
            }
            Feed::Files(cursor) => {
                if !cursor.next(raw)? {
                    return Ok(false);
                }
                parser.parse(self.schema, raw, batch, complaints);
            }
            Feed::Rows(all, order) => {
                let Some(number) = self.turns.nth(next_number()) else { return Ok(false) };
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
                let number = loop {
                    supply.take(batch_size, rows, &self.cancel)?;
                    if rows.is_empty() {
                        return Ok(false);
                    }
                    if let number = next_number()
                        && self.turns.owns(number)
                    {
                        break number;
                    }
                };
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
        batch.number = self.turns.before(batch.number);
        Ok(true)
    }

    fn batches(&self) -> u64 {
        let batch_size = self.schema.desc.batch_size;
        self.turns.before(match &self.feed {
            Feed::Files(cursor) => cursor.batches(),
            Feed::Loaded(loaded, _) => loaded.batches(batch_size),
            Feed::Rows(all, _) => all.len().div_ceil(batch_size) as u64,
            Feed::Reader(supply) => supply.lock().read.div_ceil(batch_size as u64),
        })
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

    /// The batches that this rank's readers get in all. It is known once a read has returned false.
    pub fn batches(&self) -> u64 {
        self.pass.batches()
    }

    /// A row's file and line, for messages.
    pub fn locate(&self, origin: Origin) -> String {
        self.pass.locate(origin)
    }
}
