//! A dataset from pass to pass: its files, its rows in memory, and the source of each pass.

mod holdout_by;
mod load;
mod log;
mod pass;
mod preload;
mod reader;
mod trial;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use oxteam_base::config::require;
use oxteam_base::stream::StorageDesc;
use oxteam_base::{Batch, Cancel, Error, Origin, Pool, Result, run_scoped};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::holdout_by::HoldoutBy;
pub use self::log::{LatestCatalogue, Pasts};
use self::log::{Log, View};
pub use self::pass::{Pass, PassState};
pub use self::preload::Preload;
pub use self::reader::BatchReader;
use crate::bad_rows::{BadRows, Rejects, Tally};
use crate::features::KeyCounts;
use crate::files::{self, Data, DataFile, EMPTY_FRAME, Fingerprint, Fingerprinter};
use crate::order::{BatchShard, HeldOutLines, Part, Permutation, Ranks, derive_key};
use crate::parse::block::{Block, RawRow};
use crate::parse::{DataFrame, Row};
use crate::schema::{DatasetDesc, Schema, Shard, Shuffle};
use crate::source::application::{ListSource, ReaderSource, SharedReader};
use crate::source::history::Examples;
use crate::source::memory::{Loaded, MemorySource};
use crate::source::stream::{BlockReader, Cursor, StreamSource, cache};
use crate::source::{BatchSource, Reader};
use crate::warning::Warning;

/// Where a dataset's rows come from.
#[derive(Default)]
pub enum Source {
    /// The files that the description lists.
    #[default]
    Files,
    /// A data frame that is read as one file, and what messages call it.
    Frame(DataFrame, &'static str),
    /// The application's rows.
    Rows(Vec<Row>),
    /// The application's reader.
    Reader(Box<dyn Reader>),
}

impl Source {
    /// The source for the training's data, and the files that it reads.
    pub fn of(data: Data) -> (Self, Vec<PathBuf>) {
        Self::named(data, Data::NAME)
    }

    /// The same for an evaluation's data.
    pub fn of_eval(data: Data) -> (Self, Vec<PathBuf>) {
        Self::named(data, "<eval_data>")
    }

    fn named(data: Data, name: &'static str) -> (Self, Vec<PathBuf>) {
        match data {
            Data::Files(files) => (Self::Files, files),
            Data::Frame(frame) => (Self::Frame(frame, name), Vec::new()),
        }
    }
}

/// A [`Source`] in a form that the dataset can share with a pass.
#[derive(Clone)]
enum Input {
    Files,
    Rows(Arc<Vec<Row>>),
    Reader(SharedReader),
}

/// What a dataset takes from the rest of a run's description.
#[derive(Clone, Default)]
pub struct Settings {
    /// The seed of all shuffles.
    pub seed: u64,
    /// How remote files are reached.
    pub storage: StorageDesc,
    /// Where skipped rows go.
    pub rejects: Option<Arc<Rejects>>,
    /// The ranks that share the rows, if there are several.
    pub ranks: Option<Ranks>,
    /// The threads for bulk work.
    pub pool: Pool,
    /// The column that chooses the held-out rows, if one does.
    pub holdout_by: Option<HoldoutBy>,
    /// Gets the items of `dataset.history`.
    pub catalogue: LatestCatalogue,
}

/// The state of a dataset's shuffling, which a checkpoint keeps.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Shuffles {
    /// The passes so far. Each pass derives its shuffle key from its number.
    pub passes: u64,
    /// How many of the latest passes have moved the rows in memory between ranks.
    pub spreads: u64,
}

/// Rows that can be read any number of times, as numbered batches that no thread count changes.
pub struct Dataset {
    schema: Arc<Schema>,
    input: Input,
    settings: Settings,
    files: Arc<[DataFile]>,
    /// What [`Input::Files`] reads in place of the files that the description lists.
    frame: Option<DataFile>,
    part: Part,
    held_out: Option<Arc<HeldOutLines>>,
    shard: Shard,
    /// Each file will be read more than once, so a pipe has to be copied.
    rereads: bool,
    loaded: Option<Loaded>,
    log: Option<(Log, View)>,
    /// The passes so far, from which the next shuffle's key is derived.
    passes: u64,
    /// The global shuffles of an earlier run, which the next pass repeats first.
    shuffles_due: u64,
    bad_rows_known: AtomicBool,
    titles_warned: Warning,
    /// The missing keys that the last warning was about.
    missing_keys_warned: Mutex<Vec<KeyCounts>>,
}

impl Dataset {
    /// Opens no file yet.
    pub fn new(mut schema: Schema, source: Source, settings: Settings) -> Self {
        // A frame that stands for CSV or TSV must give the ids that its cells would.
        let trims = matches!(source, Source::Frame(..)) && schema.desc.format.separator().is_some();
        schema.fields.iter_mut().for_each(|field| field.trims = trims);
        Self {
            schema: Arc::new(schema),
            frame: match &source {
                Source::Frame(frame, name) => Some(DataFile::of_frame(frame, name)),
                _ => None,
            },
            input: match source {
                Source::Files | Source::Frame(..) => Input::Files,
                Source::Rows(rows) => Input::Rows(Arc::new(rows)),
                Source::Reader(reader) => Input::Reader(Arc::new(Mutex::new(reader))),
            },
            settings,
            files: Arc::default(),
            part: Part::All,
            held_out: None,
            shard: Shard::None,
            rereads: false,
            loaded: None,
            log: None,
            passes: 0,
            shuffles_due: 0,
            bad_rows_known: AtomicBool::new(false),
            titles_warned: Warning::default(),
            missing_keys_warned: Mutex::default(),
        }
    }

    /// All rows of files that have been listed.
    pub(crate) fn of_files(schema: Schema, files: Arc<[DataFile]>, settings: Settings) -> Self {
        Self { files, rereads: true, ..Self::new(schema, Source::Files, settings) }
    }

    /// A dataset with the same schema and other rows. Only [`Source::Files`] uses `files`.
    #[must_use]
    pub fn with_source(&self, source: Source, files: Vec<PathBuf>) -> Self {
        let mut schema = Schema::clone(&self.schema);
        schema.desc.files = files;
        schema.desc.cache.take_if(|_| !matches!(source, Source::Files));
        schema.desc.pipe_command.take_if(|_| matches!(source, Source::Frame(..)));
        Self { passes: self.passes, ..Self::new(schema, source, self.settings.clone()) }
    }

    /// Replaces the description's files, before they are listed.
    pub fn set_files(&mut self, files: Vec<PathBuf>) {
        Arc::make_mut(&mut self.schema).desc.files = files;
    }

    /// The layout of its rows.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Changes keys that say how rows are ordered and batched, and keeps any rows in memory. Error
    /// keys are relative to `[dataset]`.
    pub fn change(&mut self, change: impl FnOnce(&mut DatasetDesc)) -> Result<()> {
        let mut desc = self.schema.desc.clone();
        change(&mut desc);
        self.schema = Arc::new(
            Schema::new(&desc)?
                .with_rules(&self.schema.rules)
                .with_tables(self.schema.tables().to_vec()),
        );
        Ok(())
    }

    /// Lists the files, and picks the `part` of their rows that so many `passes` will read. Rows in
    /// memory stay if the part is unchanged. Error keys are relative to `[dataset]`.
    pub fn prepare(&mut self, part: Part, passes: usize, cancel: &Cancel) -> Result<()> {
        let from_files = matches!(self.input, Input::Files);
        let problem = "eval.holdout takes its rows from files; use TrainerBuilder::eval_rows";
        require(from_files || part == Part::All, "files", problem)?;
        if let Some(frame) = &self.frame {
            files::check_for_frame(&self.schema)?;
            // One of several ranks may have no rows of its own.
            if frame.size == Some(0) && self.settings.ranks.is_none() {
                return Err(Error::data(EMPTY_FRAME));
            }
        }
        let problem = "keeps the rows of files, but these come from the application; remove it";
        require(from_files || self.schema.desc.cache.is_none(), "cache", problem)?;
        if from_files && self.loaded.is_none() {
            let files = match &self.frame {
                Some(frame) => vec![frame.again()],
                None => files::resolve(&self.schema.desc.files, &self.settings.storage, cancel)?,
            };
            self.schema.desc.cache.iter().try_for_each(|folder| cache::prepare(folder, &files))?;
            let same = self.paths().eq(files.iter().map(|file| &file.path));
            *self.bad_rows_known.get_mut() &= same;
            (self.files, self.held_out) = (files.into(), None);
        }
        if let Some(ranks) = &self.settings.ranks {
            let files = from_files.then_some(&self.files[..]);
            let of_log = self.schema.history.as_ref().map(|_| Shard::Batches);
            self.shard = ranks.choose_shard(of_log.or(self.schema.desc.shard), files)?;
            if from_files && self.shard != Shard::None {
                ranks.compare_files(&self.files, cancel)?;
            }
        }
        self.take_part(part, passes);
        let rejects = self.settings.rejects.as_ref();
        rejects.map_or(Ok(()), |rejects| rejects.check(self.paths()))
    }

    /// After [`prepare`](Self::prepare), reads the column that chooses the held-out rows, if there is
    /// one. Errors have no key.
    pub fn split(&mut self, cancel: &Cancel) -> Result<()> {
        if let (Part::Training(share), Some(by), None) =
            (self.part, &self.settings.holdout_by, &self.held_out)
        {
            self.held_out = Some(Arc::new(
                self.choose_held_out(by, share, cancel).map_err(Error::without_key)?,
            ));
        }
        Ok(())
    }

    /// Makes this the hold-out of `training`: the same files, and the rows that it leaves out.
    pub fn hold_out_of(&mut self, training: &Self, share: f64) {
        if !Arc::ptr_eq(&self.files, &training.files) {
            self.files = Arc::clone(&training.files);
            self.loaded = None;
            *self.bad_rows_known.get_mut() &= training.bad_rows_known.load(Ordering::Relaxed);
        }
        (self.shard, self.titles_warned) = (training.shard, training.titles_warned.clone());
        self.held_out.clone_from(&training.held_out);
        self.log = training.log.clone().map(|(log, _)| (log, View::Examples(Examples::HeldOut)));
        self.take_part(Part::HeldOut(share), 1);
    }

    /// Whether its rows are those that `eval.by` has chosen.
    pub fn is_held_out_by_a_column(&self) -> bool {
        matches!(self.part, Part::HeldOut(_)) && self.held_out.is_some()
    }

    fn take_part(&mut self, part: Part, passes: usize) {
        if std::mem::replace(&mut self.part, part) != part {
            self.loaded = None;
        }
        self.rereads = part != Part::All
            || (passes > 1 && !self.schema.desc.in_memory && self.schema.history.is_none());
    }

    /// The files that [`prepare`](Self::prepare) found.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.files.iter().map(|file| file.path.as_path())
    }

    /// The total size of the files as they are stored, if every size is known.
    pub fn stored_bytes(&self) -> Option<u64> {
        self.files.iter().map(|file| file.size).sum()
    }

    /// How the ranks share the rows, if that gives other batches than one process would get.
    pub fn uneven_sharing(&self) -> Option<Shard> {
        let moves_rows = self.schema.desc.in_memory && self.schema.desc.shuffle == Shuffle::Global;
        let is_uneven = self.shard != Shard::Batches || moves_rows;
        (self.settings.ranks.is_some() && is_uneven).then_some(self.shard)
    }

    /// The state that decides the order of the next pass.
    pub fn shuffles(&self) -> Shuffles {
        let done = self.loaded.as_ref().map_or(0, |loaded| loaded.global_shuffles);
        Shuffles { passes: self.passes, spreads: done.max(self.shuffles_due) }
    }

    /// Makes the next pass the one that followed this state.
    pub fn restore(&mut self, shuffles: Shuffles) {
        (self.passes, self.shuffles_due) = (shuffles.passes, shuffles.spreads);
    }

    /// Stops logging and writing bad rows, because an earlier run has done that.
    pub fn assume_bad_rows_known(&mut self) {
        *self.bad_rows_known.get_mut() = true;
        self.log.iter().for_each(|(log, _)| log.assume_bad_rows_known());
    }

    /// A job that fingerprints the files that [`prepare`](Self::prepare) found, or the
    /// application's rows. If ranks share them, only the first gets any fingerprints.
    pub fn fingerprinter(&self) -> Fingerprinter {
        let (files, rows) = match &self.input {
            _ if !self.is_first_rank() && self.shard != Shard::None => (Arc::default(), None),
            Input::Rows(rows) => (Arc::default(), Some(Fingerprint::of_rows(rows))),
            _ => (Arc::clone(&self.files), None),
        };
        let joins = self.schema.desc.joins.iter().zip(self.schema.tables());
        let joins = joins.filter(|_| self.is_first_rank() || self.shard == Shard::None);
        let tables: Vec<_> =
            joins.map(|(join, table)| Fingerprint::of_table(&join.on, table.hash())).collect();
        Box::new(move |cancel| {
            let own =
                rows.map_or_else(|| Fingerprint::of_files(&files, cancel), |rows| Ok(vec![rows]));
            Ok([own?, tables].concat())
        })
    }

    /// Reads a row's text again for a message, if its file is a regular local one or a data frame.
    pub fn reread(&self, origin: Origin, cancel: &Cancel) -> Option<Vec<u8>> {
        let (reader, index, mut text) = (self.block_reader(), origin.file as usize, None);
        let stays =
            |file: &&DataFile| file.frame.is_some() || (!file.is_stream && file.path.is_file());
        self.files.get(index).filter(stays)?;
        let search = |block: Block| {
            text = block.raw_rows().find(|row| row.span.line == origin.line).map(RawRow::to_text);
            Ok(text.is_none())
        };
        let input = reader.open(index, cancel).ok()?;
        reader.read_file(index, input, search).ok()?;
        text
    }

    pub(crate) fn set_readers(&mut self, readers: usize) {
        Arc::make_mut(&mut self.schema).desc.readers = Some(readers);
    }

    /// A row's file and line, for messages.
    pub(crate) fn locate(&self, origin: Origin) -> String {
        self.files[origin.file as usize].locate(origin.line, self.schema.desc.format)
    }

    /// Shows the batches of one pass to `take`, on many threads and in no order. It also gets a way to
    /// name a row's place.
    pub(crate) fn for_each_batch(
        &mut self,
        cancel: &Cancel,
        take: impl Fn(&Batch, &dyn Fn(Origin) -> String) -> Result<()> + Sync,
    ) -> Result<()> {
        let (threads, rows) = (self.schema.readers(), AtomicU64::new(0));
        let pass = self.open(0, cancel)?;
        let read = || {
            let (mut reader, mut batch) = (pass.reader(), pass.new_batch());
            while reader.read(&mut batch)? {
                rows.fetch_add(batch.rows() as u64, Ordering::Relaxed);
                take(&batch, &|origin| reader.locate(origin))?;
            }
            Ok(())
        };
        run_scoped(cancel, "reader", (0..threads).map(|_| read))?;
        pass.finish(rows.into_inner()).map(drop)
    }

    /// From now on, skipped rows go to no file.
    pub fn keep_no_rejects(&mut self) {
        self.settings.rejects = None;
        self.log.iter().for_each(|(log, _)| log.keep_no_rejects());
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
        let (seed, kind) = (self.settings.seed, self.schema.desc.shuffle);
        let shuffle = (kind != Shuffle::None).then(|| derive_key(seed, self.passes));
        let due = std::mem::take(&mut self.shuffles_due);
        if let (Some(loaded), Some(ranks), Shuffle::Global) =
            (&mut self.loaded, &self.settings.ranks, kind)
        {
            for pass in self.passes.saturating_sub(due)..=self.passes {
                loaded.shuffle_globally(&self.schema, ranks, derive_key(seed, pass), cancel)?;
            }
        }
        self.passes += 1;
        let shard = match &self.loaded {
            Some(loaded) if !loaded.has_all_rows => BatchShard::ALL,
            _ => self.batch_shard(),
        };
        self.start(epoch, shuffle, self.schema.shuffled_columns()?, (shard, false), cancel)
    }

    /// Starts a pass with the `shuffle` key and the `permuted` columns of `slots_shuffle`. With
    /// `silent`, another rank logs and writes the same bad rows.
    fn start(
        &mut self,
        epoch: usize,
        shuffle: Option<u64>,
        permuted: Vec<usize>,
        (shard, silent): (BatchShard, bool),
        cancel: &Cancel,
    ) -> Result<Pass<'_>> {
        let (schema, rejects) = (Arc::clone(&self.schema), self.settings.rejects.as_deref());
        rejects.map_or(Ok(()), Rejects::clear)?;
        let of_log = self.log_source(shuffle, cancel)?;
        let source: Box<dyn BatchSource> = match (self.loaded.clone(), &self.input) {
            _ if let Some(source) = of_log => source,
            (Some(loaded), _) => {
                Box::new(MemorySource::new(schema, loaded, shuffle, permuted, self.settings.seed))
            }
            (None, Input::Files) => {
                let order = self.own_files(shuffle);
                let cursor = Cursor::open(self.block_reader(), &order, shuffle, cancel)?;
                Box::new(StreamSource::new(schema, cursor))
            }
            (None, Input::Rows(rows)) => {
                let order = Permutation::new(rows.len(), shuffle);
                Box::new(ListSource { schema, rows: Arc::clone(rows), order })
            }
            (None, Input::Reader(reader)) => {
                reader.lock().start(epoch)?;
                // A reader may give other rows in each pass.
                *self.bad_rows_known.get_mut() = false;
                Box::new(ReaderSource::new(schema, Arc::clone(reader), shuffle, cancel))
            }
        };
        let known = *self.bad_rows_known.get_mut() || silent;
        let bad_rows = BadRows::new(&self.schema, &self.files, rejects, known, cancel);
        let (progress, cancel) = (Default::default(), cancel.clone());
        Ok(Pass { dataset: self, source, progress, shard, bad_rows, observer: None, cancel })
    }

    fn block_reader(&self) -> BlockReader {
        BlockReader {
            part: self.part,
            held_out: self.held_out.clone(),
            rereads: self.rereads,
            titles_warned: self.titles_warned.clone(),
            ..BlockReader::new(self.schema.clone(), self.files.clone(), &self.settings.storage)
        }
    }

    /// The sum of all ranks' tallies.
    fn total(&self, own: Tally, cancel: &Cancel) -> Result<Tally> {
        let Some(ranks) = &self.settings.ranks else { return Ok(own) };
        let mut total = Tally::default();
        ranks.all_gather("the counting of rows", &own, cancel)?.iter().for_each(|it| total.add(it));
        Ok(total)
    }

    /// Returns the `total` of a whole pass, unless that had no rows or fails [`Tally::check`].
    fn check_total(&self, total: Tally) -> Result<Tally> {
        if total.read > 0 || total.used > 0 {
            // The share of bad rows in a log was checked among all its rows.
            let most = if self.log.is_some() { 1.0 } else { self.schema.desc.max_bad_share };
            return total.check(most).map(|()| total);
        }
        Err(Error::data(match self.part {
            Part::HeldOut(_) => "no row is held out; raise eval.holdout, or give more rows",
            _ if self.files.iter().any(|file| file.frame.is_some()) => EMPTY_FRAME,
            _ => "the dataset has no rows; check its files, `header` and `pipe_command`",
        }))
    }

    /// Warns once, however many epochs find the same.
    fn warn_of_missing_keys(&self, total: &Tally) {
        let is_new = std::mem::replace(&mut *self.missing_keys_warned.lock(), total.joins.clone())
            != total.joins;
        let rows =
            if matches!(self.part, Part::HeldOut(_)) { "in the held-out rows, " } else { "" };
        for counts in
            total.joins.iter().filter(|it| it.missing > 0 && is_new && self.is_first_rank())
        {
            tracing::warn!("{rows}{counts}; their slots count as missing values");
        }
    }

    /// Ranks that take turns with the batches of one input must all have seen it in one order.
    fn compare_orders(&self, seen_hash: u64, cancel: &Cancel) -> Result<()> {
        match (&self.settings.ranks, self.shard) {
            (Some(ranks), Shard::Batches) => ranks.compare_orders(seen_hash, cancel),
            _ => Ok(()),
        }
    }

    fn is_first_rank(&self) -> bool {
        self.settings.ranks.as_ref().is_none_or(|ranks| ranks.rank == 0)
    }

    fn batch_shard(&self) -> BatchShard {
        match (&self.settings.ranks, self.shard) {
            (Some(ranks), Shard::Batches) => ranks.batch_shard(),
            _ => BatchShard::ALL,
        }
    }

    fn own_files(&self, shuffle: Option<u64>) -> Vec<usize> {
        let global = if self.schema.desc.shuffle == Shuffle::Global { shuffle } else { None };
        match (&self.settings.ranks, self.shard) {
            (Some(ranks), Shard::Files) => ranks.own_files(&self.files, global),
            _ => (0..self.files.len()).collect(),
        }
    }
}
