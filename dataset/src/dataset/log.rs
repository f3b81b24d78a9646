//! Reading the log of `dataset.history`, once for all the datasets that take their examples from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use oxteam_base::{Batch, Cancel, Error, Result, run_scoped};
use parking_lot::Mutex;

use super::{Dataset, Settings};
use crate::files::DataFile;
use crate::order::Part;
use crate::schema::Schema;
use crate::source::BatchSource;
use crate::source::history::{
    Catalogue, CatalogueSource, EventLog, Examples, Histories, HistorySource, Past, Split,
};

/// The catalogue of the log that a trainer has read last, for the models that it saves.
pub type LatestCatalogue = Arc<Mutex<Option<Arc<Catalogue>>>>;

/// A log, which is read when its histories are first needed.
#[derive(Clone)]
pub(super) struct Log(Arc<LogState>);

struct LogState {
    schema: Arc<Schema>,
    /// A dataset with the log's input and files.
    origin: Dataset,
    split: Split,
    /// For the files of `[eval]`, the log that is trained on.
    trained: Option<Log>,
    bad_rows_known: AtomicBool,
    keeps_rejects: AtomicBool,
    histories: Mutex<Option<Arc<Histories>>>,
}

/// What a dataset takes from a log.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum View {
    Examples(Examples),
    Catalogue,
}

impl Log {
    fn histories(&self, cancel: &Cancel) -> Result<Arc<Histories>> {
        let mut histories = self.0.histories.lock();
        match &*histories {
            Some(histories) => Ok(Arc::clone(histories)),
            None => Ok(Arc::clone(histories.insert(Arc::new(self.read(cancel)?)))),
        }
    }

    fn read(&self, cancel: &Cancel) -> Result<Histories> {
        let LogState { schema, origin, split, trained, bad_rows_known, keeps_rejects, .. } =
            &*self.0;
        let (layout, log_schema, mut split) =
            (schema.layout()?, schema.log_schema()?, split.clone());
        if let Some(trained) = trained.as_ref().filter(|_| layout.desc.retrieves()) {
            split.known = Some(Arc::clone(&trained.histories(cancel)?.catalogue));
        }
        let events = EventLog::new(layout, &log_schema);
        // Every rank reads all of the log, and only the first reports on it.
        let mut log = origin.sibling(Arc::new(log_schema.schema));
        log.settings = Settings { ranks: None, ..log.settings };
        log.settings.rejects.take_if(|_| !keeps_rejects.load(Ordering::Relaxed));
        log.rereads = origin.rereads;
        *log.bad_rows_known.get_mut() =
            bad_rows_known.load(Ordering::Relaxed) || !origin.is_first_rank();
        let (mut pass, good) = (log.open(0, cancel)?, AtomicU64::new(0));
        pass.bad_rows.known_files = split.first_held_file.unwrap_or(0);
        let read = || {
            let (mut reader, mut batch, mut errors) = (pass.reader(), pass.new_batch(), Vec::new());
            while reader.read_keeping_texts(&mut batch, &|_| false)? {
                events.add(&batch, &mut errors)?;
                reader.reject(&mut batch, &errors)?;
                good.fetch_add(batch.rows() as u64, Ordering::Relaxed);
            }
            Ok(())
        };
        run_scoped(cancel, "loader", (0..schema.readers()).map(|_| read))?;
        let (tally, reports) = (pass.finish(good.into_inner())?, origin.is_first_rank());
        let histories = Histories::new(events, &split, tally, reports, cancel)?;
        if trained.is_none() {
            *origin.settings.catalogue.lock() = Some(Arc::clone(&histories.catalogue));
        }
        Ok(histories)
    }

    pub(super) fn keep_no_rejects(&self) {
        self.0.keeps_rejects.store(false, Ordering::Relaxed);
    }

    pub(super) fn assume_bad_rows_known(&self) {
        self.0.bad_rows_known.store(true, Ordering::Relaxed);
    }
}

/// Tells what the user of each row of an unshuffled dataset had before it.
#[derive(Clone)]
pub struct Pasts(Arc<Histories>, Examples);

impl Pasts {
    /// For each row of one of its batches.
    pub fn of_batch(&self, batch: &Batch) -> Result<Vec<Past>> {
        batch.origins.iter().map(|origin| self.0.past(self.1, origin.number)).collect()
    }

    /// Whether most events have an item that the model does not know.
    pub fn is_mostly_unknown(&self) -> bool {
        self.0.is_mostly_unknown
    }

    /// The rows of the whole dataset.
    pub fn rows(&self) -> u64 {
        self.0.count(self.1)
    }
}

impl Dataset {
    /// A dataset with the same input and files, and nothing else of this one's state.
    fn sibling(&self, schema: Arc<Schema>) -> Self {
        let mut sibling =
            Self::new(Schema::clone(&schema), super::Source::Files, self.settings.clone());
        (sibling.input, sibling.files) = (self.input.clone(), Arc::clone(&self.files));
        sibling.titles_warned = self.titles_warned.clone();
        sibling
    }

    fn start_log(&mut self, split: Split, trained: Option<Log>, kind: Examples) {
        let (schema, bad_rows_known) =
            (Arc::clone(&self.schema), AtomicBool::new(*self.bad_rows_known.get_mut()));
        let origin = Self { rereads: self.rereads, ..self.sibling(Arc::clone(&schema)) };
        let state = LogState {
            schema,
            origin,
            split,
            trained,
            bad_rows_known,
            keeps_rejects: true.into(),
            histories: Mutex::default(),
        };
        self.log = Some((Log(Arc::new(state)), View::Examples(kind)));
    }

    /// With `dataset.history`, makes the next pass read the log anew. Each user's `last_item` may be
    /// held out, besides the part that is.
    pub fn take_examples(&mut self, last_item: bool) {
        if self.schema.history.is_some() {
            let share = if let Part::Training(share) = self.part { Some(share) } else { None };
            let split =
                Split { share, chosen: self.held_out.clone(), last_item, ..Split::default() };
            self.start_log(split, None, Examples::Main);
        }
    }

    /// With `dataset.history`, gives it a row for each user, or for `ranking` each event. `known` are
    /// the items of the model.
    pub fn take_examples_to_score(&mut self, known: Option<Arc<Catalogue>>) {
        if let Some(layout) = &self.schema.history {
            let known = known.filter(|_| layout.desc.retrieves());
            self.start_log(
                Split { is_scored: true, known, ..Split::default() },
                None,
                Examples::Main,
            );
        }
    }

    /// With `dataset.history`, makes its own events the examples, whose histories reach back into the
    /// files of `training`.
    pub fn continue_log_of(&mut self, training: &Self) -> Result<()> {
        let Some((trained, _)) = &training.log else { return Ok(()) };
        if self.files.is_empty()
            || training.files.is_empty()
            || training.files.iter().any(|it| it.is_stream)
        {
            return Err(Error::config(
                "its histories reach back into the training's log, so both must be in files; use eval.holdout",
            ));
        }
        let files: Vec<DataFile> =
            training.files.iter().chain(&*self.files).map(DataFile::again).collect();
        // A batch may span two files, and cannot have both lines and columns.
        let frames = files.iter().filter(|file| file.frame.is_some()).count();
        if (1..files.len()).contains(&frames) && !self.schema.desc.format.is_columnar() {
            return Err(Error::config(
                "its histories reach back into the training's log, so a data frame can go only with another, or with Parquet or Arrow files",
            ));
        }
        let split =
            Split { first_held_file: Some(training.files.len() as u32), ..Split::default() };
        self.files = files.into();
        self.start_log(split, Some(trained.clone()), Examples::HeldOut);
        Ok(())
    }

    fn view(&self, view: View) -> Result<Self> {
        let mut other = self.sibling(Arc::clone(&self.schema));
        other.change(|desc| desc.shuffle = crate::schema::Shuffle::None)?;
        (other.shard, other.log) = (self.shard, self.log.clone().map(|(log, _)| (log, view)));
        Ok(other)
    }

    /// Whether it has `dataset.history`, but has not been told which examples to take.
    pub fn lacks_log(&self) -> bool {
        self.schema.history.is_some() && self.log.is_none()
    }

    /// The examples that `eval.last_item` holds out of this dataset.
    pub fn last_items(&self) -> Result<Self> {
        self.view(View::Examples(Examples::Last))
    }

    /// Batches whose candidates are together the whole catalogue.
    pub fn all_items(&self) -> Result<Self> {
        self.view(View::Catalogue)
    }

    /// Reads the log, if it has one and has not done so.
    pub fn pasts(&self, cancel: &Cancel) -> Result<Option<Pasts>> {
        let Some((log, View::Examples(kind))) = &self.log else { return Ok(None) };
        Ok(Some(Pasts(log.histories(cancel)?, *kind)))
    }

    /// The source of a pass, if the dataset is made from a log.
    pub(super) fn log_source(
        &self,
        shuffle: Option<u64>,
        cancel: &Cancel,
    ) -> Result<Option<Box<dyn BatchSource>>> {
        let (Some((log, view)), schema) = (&self.log, Arc::clone(&self.schema)) else {
            return Ok(None);
        };
        let histories = log.histories(cancel)?;
        Ok(Some(match *view {
            View::Catalogue => {
                Box::new(CatalogueSource { schema, catalogue: Arc::clone(&histories.catalogue) })
            }
            View::Examples(kind) => {
                // Evaluations meet the same random items each time, so that they compare.
                let pass = if kind == Examples::Main { self.passes } else { 0 };
                let key = crate::order::derive_key(!self.settings.seed, pass);
                Box::new(HistorySource::new(schema, (histories, kind), shuffle, key)?)
            }
        }))
    }
}
