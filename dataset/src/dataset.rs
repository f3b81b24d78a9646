//! A dataset: its source, its files and its rows in memory, from pass to pass.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Instant;

use oxteam_base::config::require;
use oxteam_base::stream::{STDIN, StorageDesc};
use oxteam_base::{Cancel, Origin, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::bad_rows::BadRows;
use crate::files::{self, DataFile};
use crate::memory::{Loaded, Order};
use crate::pass::{self, Feed};
use crate::permutation::{Permutation, derive_key};
use crate::rows::Supply;
use crate::sharing::Turns;
use crate::streaming::block::{Block, Pool, RawRow};
use crate::streaming::{Cursor, Reading};
use crate::{
    DatasetDesc, Part, Pass, Ranks, Reader, Rejects, Row, Schema, Shard, Shuffle, Stamp, Stamper,
};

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

/// What a dataset takes from the rest of a run's description.
#[derive(Clone, Default)]
pub struct Settings {
    /// Decides the shuffles.
    pub seed: u64,
    /// How remote files are reached.
    pub storage: StorageDesc,
    /// Where skipped rows go.
    pub rejects: Option<Arc<Rejects>>,
    /// The ranks that share the rows, if there are several.
    pub ranks: Option<Ranks>,
    /// The threads for bulk work.
    pub pool: oxteam_base::Pool,
}

/// The shuffles so far.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Shuffles {
    /// Each has a key of its own.
    pub passes: u64,
    /// Of the last passes, those that have moved the rows in memory between ranks.
    pub spreads: u64,
}

/// Rows that can be read any number of times, as numbered batches that no thread count changes.
pub struct Dataset {
    schema: Arc<Schema>,
    source: Source,
    settings: Settings,
    files: Arc<[DataFile]>,
    part: Part,
    shard: Shard,
    /// Each file is read more than once.
    again: bool,
    loaded: Option<Loaded>,
    /// Each has a shuffle of its own.
    pub(crate) passes: u64,
    /// The global shuffles of an earlier run, which the next pass repeats first.
    spreads_due: u64,
    bad_rows_known: AtomicBool,
    titles_told: Arc<Once>,
}

impl Dataset {
    /// Nothing is opened yet.
    pub fn new(schema: Schema, source: Source, settings: Settings) -> Self {
        Self {
            schema: Arc::new(schema),
            source,
            settings,
            files: Arc::default(),
            part: Part::All,
            shard: Shard::None,
            again: false,
            loaded: None,
            passes: 0,
            spreads_due: 0,
            bad_rows_known: AtomicBool::new(false),
            titles_told: Arc::new(Once::new()),
        }
    }

    /// A dataset that is laid out alike, and has other rows. `files` counts only for
    /// [`Source::Files`].
    #[must_use]
    pub fn with_source(&self, source: Source, files: Vec<PathBuf>) -> Self {
        let mut schema = Schema::clone(&self.schema);
        schema.desc.files = files;
        Self { passes: self.passes, ..Self::new(schema, source, self.settings.clone()) }
    }

    /// The layout of its rows.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Changes keys that say how rows are dealt, and keeps any rows in memory. Error keys are
    /// relative to the section.
    pub fn change(&mut self, change: impl FnOnce(&mut DatasetDesc)) -> Result<()> {
        let mut desc = self.schema.desc.clone();
        change(&mut desc);
        self.schema = Arc::new(Schema::new(&desc)?.with_rules(&self.schema.rules));
        Ok(())
    }

    /// Fixes the file list, and the part of it that so many passes will read. Rows in memory stay
    /// if they are that part. Error keys are relative to the section.
    pub fn prepare(&mut self, part: Part, passes: usize, cancel: &Cancel) -> Result<()> {
        let from_files = matches!(self.source, Source::Files);
        require(
            from_files || part == Part::All,
            "files",
            "eval.holdout takes its rows from files; use TrainerBuilder::eval_rows",
        )?;
        if from_files && self.loaded.is_none() {
            let files = files::resolve(&self.schema.desc.files, &self.settings.storage, cancel)?;
            let same =
                files.iter().map(|file| &file.path).eq(self.files.iter().map(|file| &file.path));
            *self.bad_rows_known.get_mut() &= same;
            self.files = files.into();
        }
        if let Some(ranks) = &self.settings.ranks {
            self.shard = ranks.choose(self.schema.desc.shard, from_files.then_some(&self.files))?;
            if from_files && self.shard != Shard::None {
                ranks.compare(&self.files, cancel)?;
            }
        }
        self.take_part(part, passes);
        let rejects = self.settings.rejects.as_ref();
        rejects.map_or(Ok(()), |rejects| rejects.check(self.paths()))
    }

    /// Takes the rows that `training` leaves out.
    pub fn hold_out_of(&mut self, training: &Self, share: f64) {
        if !Arc::ptr_eq(&self.files, &training.files) {
            self.files = Arc::clone(&training.files);
            self.loaded = None;
            *self.bad_rows_known.get_mut() &= training.bad_rows_known.load(Ordering::Relaxed);
        }
        (self.shard, self.titles_told) = (training.shard, Arc::clone(&training.titles_told));
        self.take_part(Part::HeldOut(share), 1);
    }

    fn take_part(&mut self, part: Part, passes: usize) {
        if std::mem::replace(&mut self.part, part) != part {
            self.loaded = None;
        }
        self.again = part != Part::All || (passes > 1 && !self.schema.desc.in_memory);
    }

    /// The files that [`prepare`](Self::prepare) found.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.files.iter().map(|file| file.path.as_path())
    }

    /// Their bytes as they are stored, if all of them say.
    pub fn stored_bytes(&self) -> Option<u64> {
        self.files.iter().map(|file| file.size).sum()
    }

    /// Parses the rows into memory, unless they are there. Returns the good ones, over all ranks.
    pub fn load(&mut self, epoch: usize, cancel: &Cancel) -> Result<u64> {
        self.load_own(epoch, cancel)?;
        let Self { schema, settings, loaded: kept, .. } = self;
        let Some(mut loaded) = kept.take() else { return Ok(0) };
        let ranks = settings.ranks.as_ref();
        let counts_here = !loaded.is_whole || ranks.is_none_or(|ranks| ranks.rank == 0);
        if loaded.settled.is_none() {
            ranks
                .filter(|_| self.shard == Shard::Batches)
                .map_or(Ok(()), |ranks| ranks.compare_orders(loaded.seen_hash, cancel))?;
            if schema.desc.merge_by_lineid {
                let known = *self.bad_rows_known.get_mut() || !counts_here;
                loaded.merge(
                    schema,
                    ranks,
                    &BadRows::new(
                        schema,
                        Arc::clone(&self.files),
                        settings.rejects.as_deref(),
                        known,
                        cancel,
                    ),
                )?;
            }
            *self.bad_rows_known.get_mut() = true;
            let own = loaded.own_tally(if counts_here { loaded.rows } else { 0 }, counts_here);
            loaded.settled = Some(pass::account(own, schema, self.part, ranks, cancel)?.used);
        }
        Ok(kept.insert(loaded).settled.unwrap_or(0))
    }

    /// The part of loading that needs no other rank.
    pub(crate) fn load_own(&mut self, epoch: usize, cancel: &Cancel) -> Result<()> {
        let desc = &self.schema.desc;
        let by_row =
            desc.shuffle != Shuffle::None || desc.merge_by_lineid || !desc.slots_shuffle.is_empty();
        if self.loaded.as_ref().is_some_and(|loaded| loaded.by_row || !by_row) {
            return Ok(());
        }
        // To shuffle as one process would, a rank that takes every n-th batch needs all rows.
        let is_whole = self.loaded.is_none()
            && by_row
            && self.shard == Shard::Batches
            && desc.shuffle != Shuffle::Global;
        let (settled, turns) = match &self.loaded {
            Some(loaded) => (loaded.settled, Turns::ALL),
            None => (None, if is_whole { Turns::ALL } else { self.turns() }),
        };
        let silent = is_whole && !self.turns().is_first();
        let started = Instant::now();
        let loaded = Loaded::load(
            &self.start(epoch, None, Vec::new(), (turns, silent), cancel)?,
            by_row,
            is_whole,
        )?;
        let seconds = started.elapsed().as_secs_f64();
        tracing::info!("loaded {} rows into memory in {seconds:.3} s", loaded.rows);
        self.loaded.insert(loaded).settled = settled;
        Ok(())
    }

    fn turns(&self) -> Turns {
        self.settings
            .ranks
            .as_ref()
            .filter(|_| self.shard == Shard::Batches)
            .map_or(Turns::ALL, Turns::of)
    }

    /// The numbers of this rank's files. A global shuffle deals them anew, unless one is a pipe.
    fn own_files(&self, shuffle: Option<u64>) -> Vec<usize> {
        let ranks = self.settings.ranks.as_ref().filter(|_| self.shard == Shard::Files);
        let (rank, size) = ranks.map_or((0, 1), |ranks| (ranks.rank, ranks.size));
        let can_move = size > 1 && self.files.iter().all(|file| !file.is_stream);
        let global = shuffle.filter(|_| can_move && self.schema.desc.shuffle == Shuffle::Global);
        let order = global.map(|key| Permutation::new(self.files.len(), key));
        // A launcher gives its standard input to the first rank.
        let owner = |place: usize| {
            if self.files[place].path == Path::new(STDIN) { 0 } else { place % size }
        };
        (0..self.files.len())
            .filter(|place| owner(*place) == rank)
            .map(|place| order.map_or(place, |order| order.at(place)))
            .collect()
    }

    /// How ranks share the rows, unless the batches are those of one process.
    pub fn uneven_sharing(&self) -> Option<Shard> {
        let spreads = self.schema.desc.in_memory && self.schema.desc.shuffle == Shuffle::Global;
        self.settings
            .ranks
            .as_ref()
            .map(|_| self.shard)
            .filter(|shard| *shard != Shard::Batches || spreads)
    }

    /// What the next pass's order depends on.
    pub fn shuffles(&self) -> Shuffles {
        Shuffles {
            passes: self.passes,
            spreads: self.loaded.as_ref().map_or(0, |loaded| loaded.spreads).max(self.spreads_due),
        }
    }

    /// Makes the next pass the one that followed these.
    pub fn restore(&mut self, shuffles: Shuffles) {
        (self.passes, self.spreads_due) = (shuffles.passes, shuffles.spreads);
    }

    /// An earlier run has logged and written the bad rows.
    pub fn assume_bad_rows_known(&mut self) {
        *self.bad_rows_known.get_mut() = true;
    }

    /// Of the files that [`prepare`](Self::prepare) found, or the application's rows. Of ranks
    /// that share them, only the first has any.
    pub fn stamper(&self) -> Stamper {
        let is_first = self.settings.ranks.as_ref().is_none_or(|ranks| ranks.rank == 0);
        let (files, rows) = match &self.source {
            _ if !is_first && self.shard != Shard::None => (Arc::default(), None),
            Source::Rows(rows) => (Arc::default(), Some(Stamp::of_rows(rows))),
            _ => (Arc::clone(&self.files), None),
        };
        Box::new(move |cancel| {
            rows.map_or_else(|| Stamp::of_files(&files, cancel), |rows| Ok(vec![rows]))
        })
    }

    /// The text of a row, for a message, if its file is on disk and can simply be read again.
    pub fn reread(&self, origin: Origin, cancel: &Cancel) -> Option<Vec<u8>> {
        let (desc, index) = (&self.schema.desc, origin.file as usize);
        let file = self.files.get(index).filter(|file| !file.is_stream && file.path.is_file())?;
        let input = file.open(desc, &self.settings.storage, false, cancel).ok()?;
        let mut text = None;
        let search = |block: Block| {
            let span = block.rows().iter().find(|span| span.line == origin.line);
            text = span.map(|span| RawRow { block: &block, span }.to_text());
            Ok(text.is_none())
        };
        self.reading().read_file(index, input, &Pool::default(), search).ok()?;
        text
    }

    fn reading(&self) -> Reading {
        Reading {
            schema: Arc::clone(&self.schema),
            files: Arc::clone(&self.files),
            storage: self.settings.storage.clone(),
            part: self.part,
            again: self.again,
            titles_told: Arc::clone(&self.titles_told),
        }
    }

    /// From now on, skipped rows go to no file.
    pub fn keep_no_rejects(&mut self) {
        self.settings.rejects = None;
    }

    /// Frees the rows in memory.
    pub fn release(&mut self) {
        self.loaded = None;
    }

    /// Starts a pass, loading the rows first if they are to be in memory.
    pub fn open(&mut self, epoch: usize, cancel: &Cancel) -> Result<Pass<'_>> {
        if self.schema.desc.in_memory {
            self.load(epoch, cancel)?;
        }
        let shuffled = self.schema.desc.shuffle != Shuffle::None;
        let shuffle = shuffled.then(|| derive_key(self.settings.seed, self.passes));
        let spreads_due = std::mem::take(&mut self.spreads_due);
        if let (Some(loaded), Some(ranks), Shuffle::Global) =
            (&mut self.loaded, &self.settings.ranks, self.schema.desc.shuffle)
        {
            for pass in self.passes.saturating_sub(spreads_due)..=self.passes {
                loaded.shuffle_over(
                    &self.schema,
                    ranks,
                    derive_key(self.settings.seed, pass),
                    cancel,
                )?;
            }
        }
        self.passes += 1;
        let turns = if self.loaded.as_ref().is_some_and(|loaded| !loaded.is_whole) {
            Turns::ALL
        } else {
            self.turns()
        };
        self.start(epoch, shuffle, self.schema.shuffled_columns()?, (turns, false), cancel)
    }

    /// With `silent`, another rank logs and writes the same bad rows.
    fn start(
        &mut self,
        epoch: usize,
        shuffle: Option<u64>,
        borrowed: Vec<usize>,
        (turns, silent): (Turns, bool),
        cancel: &Cancel,
    ) -> Result<Pass<'_>> {
        let (order, reading) = (self.own_files(shuffle), self.reading());
        let Self { schema, settings, files, part, .. } = self;
        let rejects = settings.rejects.as_deref();
        rejects.map_or(Ok(()), Rejects::clear)?;
        let feed = match (&self.loaded, &mut self.source) {
            (Some(loaded), _) => {
                Feed::Loaded(loaded, Order::new(loaded, shuffle, borrowed, settings.seed))
            }
            (None, Source::Files) => {
                Feed::Files(Box::new(Mutex::new(Cursor::open(reading, &order, shuffle, cancel)?)))
            }
            (None, Source::Rows(rows)) => {
                Feed::Rows(rows, shuffle.map(|key| Permutation::new(rows.len(), key)))
            }
            (None, Source::Reader(reader)) => {
                reader.start(epoch)?;
                // It may give other rows each time.
                *self.bad_rows_known.get_mut() = false;
                Feed::Reader(Mutex::new(Supply::new(reader.as_mut(), shuffle, schema)))
            }
        };
        let known = *self.bad_rows_known.get_mut() || silent;
        Ok(Pass {
            ranks: settings.ranks.as_ref(),
            turns,
            schema,
            feed,
            part: *part,
            bad_rows: BadRows::new(schema, Arc::clone(files), rejects, known, cancel),
            bad_rows_known: &self.bad_rows_known,
            dealt: Default::default(),
            is_shared: self.shard == Shard::Batches,
            observer: None,
            cancel: cancel.clone(),
        })
    }
}
