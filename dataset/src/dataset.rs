//! A dataset, its passes, and the readers of a pass.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use oxteam_base::{Batch, Cancel, Error, Origin, Result, Rule, run_scoped};
use parking_lot::Mutex;

use crate::bad_rows::BadRows;
use crate::cursor::{Cursor, RawBatch};
use crate::field::Complaint;
use crate::format::Parser;
use crate::memory::{Loaded, Store};
use crate::{Reader, Row, Schema, files, rows};

/// Where a dataset's rows come from.
#[derive(Default)]
pub enum Source {
    /// The files of its description.
    #[default]
    Files,
    /// The application's rows.
    Rows(Vec<Row>),
    /// The application's reader.
    Reader(Box<dyn Reader>),
}

/// Rows that can be read any number of times, always as the same numbered batches.
pub struct Dataset {
    schema: Arc<Schema>,
    source: Source,
    /// The slot that each of the model's rules applies to.
    rules: Vec<(usize, Rule)>,
    files: Arc<[PathBuf]>,
    loaded: Option<Loaded>,
}

impl Dataset {
    /// Nothing is opened yet.
    pub fn new(schema: Schema, source: Source, rules: Vec<(usize, Rule)>) -> Self {
        Self { schema: Arc::new(schema), source, rules, files: Arc::default(), loaded: None }
    }

    /// The layout of its rows.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Changes the number of readers, keeping any rows in memory.
    pub fn set_readers(&mut self, readers: usize) -> Result<()> {
        self.schema = Arc::new(Schema::new(&self.schema.desc.clone().readers(readers))?);
        Ok(())
    }

    /// Takes other rows from now on. `files` counts only for [`Source::Files`].
    pub fn set_source(&mut self, source: Source, files: Vec<PathBuf>) {
        Arc::make_mut(&mut self.schema).desc.files = files;
        (self.source, self.files, self.loaded) = (source, Arc::default(), None);
    }

    /// Fixes the file list for so many passes. Error keys are relative to the section.
    pub fn resolve_files(&mut self, passes: usize) -> Result<()> {
        if matches!(self.source, Source::Files) && self.loaded.is_none() {
            self.files = files::resolve(&self.schema.desc.files)?.into();
        }
        match self
            .files
            .iter()
            .find(|file| passes > 1 && !self.schema.desc.in_memory && !file.is_file())
        {
            Some(pipe) => {
                let problem = format!(
                    "{} can be read only once, and the run has {passes} epochs; set dataset.in_memory = true",
                    pipe.display()
                );
                Err(Error::config(problem).at("files"))
            }
            None => Ok(()),
        }
    }

    /// The list that [`resolve_files`](Self::resolve_files) made.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Starts a pass, loading the rows first if they are to be in memory and are not yet.
    pub fn open(&mut self, epoch: usize, cancel: &Cancel) -> Result<Pass<'_>> {
        if self.schema.desc.in_memory && self.loaded.is_none() {
            let mut stores: Vec<Store> =
                (0..self.schema.readers()).map(|_| Store::default()).collect();
            let pass = self.start(epoch, cancel)?;
            let load = |store: &mut Store| {
                let (mut reader, mut batch) = (pass.reader(), Batch::new(pass.schema.slots()));
                while reader.read(&mut batch)? {
                    store.push(&batch)?;
                }
                Ok(())
            };
            run_scoped(cancel, "loader", stores.iter_mut().map(|store| || load(store)))?;
            drop(pass);
            self.loaded = Some(Loaded::new(stores));
        }
        self.start(epoch, cancel)
    }

    fn start(&mut self, epoch: usize, cancel: &Cancel) -> Result<Pass<'_>> {
        let feed = match (&self.loaded, &mut self.source) {
            (Some(loaded), _) => Feed::Loaded(loaded),
            (None, Source::Files) => {
                Feed::Files(Box::new(Cursor::open(&self.schema, &self.files, cancel)?))
            }
            (None, Source::Rows(rows)) => Feed::Rows(rows),
            (None, Source::Reader(reader)) => {
                reader.start(epoch)?;
                Feed::Reader(Mutex::new(Some(reader.as_mut())))
            }
        };
        let bad_rows = BadRows::new(&self.schema, Arc::clone(&self.files), &self.rules);
        Ok(Pass {
            schema: &self.schema,
            feed,
            bad_rows,
            next_batch: AtomicU64::new(0),
            cancel: cancel.clone(),
        })
    }
}

enum Feed<'a> {
    Files(Box<Cursor>),
    Loaded(&'a Loaded),
    Rows(&'a [Row]),
    /// `None` once the reader has ended, failed or panicked.
    Reader(Mutex<Option<&'a mut dyn Reader>>),
}

/// One reading of a dataset, shared by its readers.
pub struct Pass<'a> {
    schema: &'a Schema,
    feed: Feed<'a>,
    bad_rows: BadRows<'a>,
    next_batch: AtomicU64,
    cancel: Cancel,
}

impl Pass<'_> {
    /// A reader for one thread. Together, a pass's readers get each batch once.
    pub fn reader(&self) -> BatchReader<'_> {
        BatchReader { pass: self, scratch: Scratch::default() }
    }

    /// Fails a finished pass that had no rows, or skipped too many.
    pub fn check_totals(&self, used: u64, skipped: u64) -> Result<()> {
        let (read, limit) = (used + skipped, self.schema.desc.max_bad_share);
        if read == 0 {
            return Err(Error::data(
                "the dataset has no rows; check its files, `header` and `pipe_command`",
            ));
        }
        if used == 0 || skipped as f64 > limit * read as f64 {
            let advice = if used == 0 {
                "check dataset.slots"
            } else {
                "fix them, or raise dataset.max_bad_share"
            };
            return Err(Error::data(format!(
                "{skipped} of {read} rows are bad, and the limit is a share of {limit}; {advice}"
            )));
        }
        Ok(())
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
            Feed::Loaded(loaded) => return Ok(loaded.get(next_number(), batch)),
            Feed::Files(cursor) => {
                if !cursor.next(raw)? {
                    return Ok(false);
                }
                parser.parse(self.schema, raw, batch, complaints);
                raw.pieces.clear();
            }
            Feed::Rows(all) => {
                let (number, mut chunks) = (next_number(), all.chunks(batch_size));
                let batches = chunks.len();
                let Some(rows) = chunks.nth(number as usize) else { return Ok(false) };
                rows::fill(self.schema, rows, number, batch, complaints);
                batch.progress = Some((number + 1) as f64 / batches as f64);
            }
            Feed::Reader(shared) => {
                rows.clear();
                let mut shared = shared.lock();
                let Some(reader) = shared.take() else { return Ok(false) };
                while rows.len() < batch_size
                    && let Some(row) = reader.next_row()?
                {
                    self.cancel.check()?;
                    rows.push(row);
                }
                if rows.is_empty() {
                    return Ok(false);
                }
                let number = next_number();
                *shared = (rows.len() == batch_size).then_some(reader);
                drop(shared);
                rows::fill(self.schema, rows, number, batch, complaints);
            }
        }
        self.bad_rows.sift(batch, complaints)?;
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
    rows: Vec<Row>,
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
