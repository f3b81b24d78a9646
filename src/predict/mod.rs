//! Scoring rows with a saved model.

mod builder;
mod recommender;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use oxteam_base::stream::StorageDesc;
use oxteam_base::{
    Batch, Cancel, Dtype, Error, ErrorKind, Monitor, Pool, Result, Tensor, catch_panic, run_scoped,
};
use oxteam_dataset::{
    Catalogue, Dataset, GivenHistories, InputCheck, InputProfile, KeyCounts, Observer, Part, Pasts,
    Row, RowParser, Schema, Settings, Source,
};
use oxteam_dump::Chunk;
use oxteam_engine::{Direction, Plan, RootScope, Scope, ValueId};
use parking_lot::{Mutex, RwLock};

pub use self::builder::PredictorBuilder;
pub use self::recommender::{Recommendation, Recommender};
use crate::report::{enforce_strict, truncate_warnings};
use crate::store::is_of_candidates;

/// A saved model in memory, which any number of threads can score rows with on the CPU.
///
/// It never changes: an id that a growing table has not met gives zeros.
pub struct Predictor {
    schema: Schema,
    histories: Option<(GivenHistories, Arc<Catalogue>)>,
    storage: StorageDesc,
    pool: Pool,
    root: Arc<RootScope>,
    plan: Arc<Plan>,
    outputs: Vec<ValueId>,
    /// Scopes that no call is using. There are as many as calls have ever run at once.
    idle: Mutex<Vec<(Scope, RowParser)>>,
    /// The profile of the rows that the model was trained on.
    trained: InputProfile,
    /// The rows that were scored since the last [`take_input_check`](Self::take_input_check).
    recent: RwLock<RecentRows>,
    strict: bool,
}

/// Adds the lines for a scored batch.
type Formatter<'a> = dyn Fn(&Scope, Option<&Pasts>, &mut Chunk) -> Result<()> + Sync + 'a;

struct RecentRows {
    observer: Observer,
    calls: AtomicU64,
    rows: AtomicU64,
    joins: Mutex<Vec<KeyCounts>>,
}

impl RecentRows {
    fn new(schema: &Schema, trained: &InputProfile) -> Self {
        let observer = Observer::new(schema, trained, |_| !trained.is_empty());
        Self {
            observer,
            calls: AtomicU64::new(0),
            rows: AtomicU64::new(0),
            joins: Mutex::default(),
        }
    }
}

oxteam_base::opaque_debug!(Predictor);

impl Predictor {
    /// Loads a model folder or a checkpoint.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::builder(path).build()
    }

    /// For other outputs, another layout of files, or ops of the application's own.
    pub fn builder(path: impl AsRef<Path>) -> PredictorBuilder {
        PredictorBuilder::new(path.as_ref())
    }

    /// The slots that each [`Row`] must have, in order. Labels are not among them, nor are slots
    /// that are computed. The columns that those are computed from are. With `dataset.history`, the
    /// row brings its own history.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.histories.as_ref().map_or(&self.schema, |(given, _)| given.row_schema()).input_names()
    }

    /// The layers that [`predict`](Self::predict) gives, in order.
    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(|id| self.plan.program().name(*id))
    }

    /// Scores `rows`, and returns a tensor for each output. Give the values as a file would have
    /// them, before any transform. A bad row is an error that says which row it is, counted from 1.
    pub fn predict(&self, rows: &[Row]) -> Result<Vec<Tensor>> {
        self.check_outputs_are_of_rows()?;
        self.predict_noting_items(rows, &mut Vec::new())
    }

    fn check_outputs_are_of_rows(&self) -> Result<()> {
        let program = self.plan.program();
        let Some(id) = self.outputs.iter().find(|id| is_of_candidates(program, **id, &self.schema))
        else {
            return Ok(());
        };
        Err(Error::config(format!(
            "`{}` has the vectors of items, and no value for a row; use `recommend` for users' items, --outputs for their own vectors, or `export --format parquet` for the items'",
            program.name(*id)
        )))
    }

    /// `had` gets the catalogue's items in each row's history.
    fn predict_noting_items(&self, rows: &[Row], had: &mut Vec<Vec<u32>>) -> Result<Vec<Tensor>> {
        let idle = self.idle.lock().pop();
        let fresh =
            || Ok::<_, Error>((Scope::new(&self.root, &self.plan, 0)?, RowParser::default()));
        let (mut scope, mut parser) = idle.map_or_else(fresh, Ok)?;
        let fill = |batch: &mut Batch| {
            let keys = match &self.histories {
                Some((histories, _)) => histories.fill(&mut parser, rows, batch, had),
                None => parser.fill(&self.schema, rows, batch),
            }?;
            let recent = self.recent.read();
            if !keys.is_empty() {
                KeyCounts::add_all(&mut recent.joins.lock(), &keys);
            }
            let calls = recent.calls.fetch_add(1, Ordering::Relaxed);
            let before = recent.rows.fetch_add(rows.len() as u64, Ordering::Relaxed);
            recent.observer.note_rows(rows, batch, (calls, before));
            Ok(true)
        };
        let scored = catch_panic(|| self.score(&mut scope, fill)).map(|_| {
            let empty = |id: &ValueId| Tensor::empty(self.plan.program().value_type(*id));
            let output = |id| if rows.is_empty() { empty(id) } else { scope.value(*id).clone() };
            self.outputs.iter().map(output).collect()
        });
        // After a panic, the scope's buffers may be in any state.
        if !scored.as_ref().is_err_and(|error| error.kind() == ErrorKind::Panic) {
            self.idle.lock().push((scope, parser));
        }
        scored
    }

    /// How the rows that were scored since the last call compare with the training's. It is empty
    /// for a model that has no profile of its inputs.
    pub fn take_input_check(&self) -> InputCheck {
        let fresh = RecentRows::new(&self.schema, &self.trained);
        let RecentRows { observer, joins, .. } =
            std::mem::replace(&mut *self.recent.write(), fresh);
        let mut check = observer.check(&observer.take_profile(), &|_| None);
        check.joins = joins.into_inner();
        check
    }

    /// Scores files on all cores, and writes a line for each row, in order: its ins_id if it has
    /// one, and then the outputs' values, separated by tabs. Returns the number of lines. At the
    /// end it logs a warning for each column that is unlike what the model was trained on.
    pub fn predict_files(
        &self,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
        mut out: impl Write + Send,
    ) -> Result<u64> {
        self.check_outputs_are_of_rows()?;
        let format = |scope: &Scope, _: Option<&Pasts>, lines: &mut Chunk| {
            self.format_lines(scope, lines);
            Ok(())
        };
        self.score_files(files.into_iter().map(Into::into).collect(), &format, &mut out)
    }

    fn score_files(
        &self,
        files: Vec<PathBuf>,
        format: &Formatter<'_>,
        out: &mut (dyn Write + Send),
    ) -> Result<u64> {
        let program = self.plan.program();
        if let Some(id) =
            self.outputs.iter().find(|id| program.value_type(**id).dtype() != Dtype::F32)
        {
            return Err(Error::config(format!(
                "`{}` holds ids, and only floats are printed; for a key beside each score, make its column the ins_id",
                program.name(*id)
            )));
        }
        let (storage, pool, cancel) = (self.storage.clone(), self.pool.clone(), Cancel::default());
        let settings = Settings { storage, pool, ..Settings::default() };
        let mut dataset = Dataset::new(self.schema.clone(), Source::Files, settings)
            .with_source(Source::Files, files);
        dataset.prepare(Part::All, 1, &cancel).map_err(Error::without_key)?;
        dataset.take_examples_to_score(self.histories.as_ref().map(|(_, known)| Arc::clone(known)));
        let pasts = dataset.pasts(&cancel)?;
        if pasts.as_ref().is_some_and(Pasts::is_mostly_unknown) {
            enforce_strict(
                self.strict,
                &["most events have an item that the model does not know".to_owned()],
            )?;
        }
        let RecentRows { observer, .. } = RecentRows::new(&self.schema, &self.trained);
        let pass = dataset.open(0, &cancel)?.observed_by(Some(&observer));
        // The next batch to be written, and the rows so far.
        let (turn, out) = (Monitor::new((0, 0), &cancel), Mutex::new(out));
        let cannot_write =
            |error: std::io::Error| Error::from(error).context("cannot write the predictions");
        let work = || {
            let (mut scope, mut reader, mut lines) =
                (Scope::new(&self.root, &self.plan, 0)?, pass.reader(), Chunk::default());
            while self.score(&mut scope, |batch| reader.read(batch))? {
                lines.clear();
                format(&scope, pasts.as_ref(), &mut lines)?;
                drop(turn.wait_until(|(next, _)| *next == scope.batch().number)?);
                // Whoever writes to a pipe may be waiting for these lines.
                let mut out = out.lock();
                out.write_all(lines.bytes()).and_then(|()| out.flush()).map_err(cannot_write)?;
                turn.update(|(next, rows)| {
                    (*next, *rows) = (*next + 1, *rows + scope.rows() as u64)
                });
            }
            Ok(())
        };
        run_scoped(&cancel, "predictor", (0..self.schema.readers()).map(|_| work))?;
        let rows = turn.update(|(_, rows)| *rows);
        let tally = pass.finish(rows)?;
        KeyCounts::add_all(&mut self.recent.read().joins.lock(), &tally.joins);
        if let skipped @ 1.. = tally.skipped() {
            tracing::warn!("{skipped} bad row(s) were skipped, and have no line");
        }
        drop(pass);
        let seen = observer.take_profile();
        let check = observer.check(&seen, &|origin| dataset.reread(origin, &cancel));
        self.recent.read().observer.absorb(&observer, &seen);
        let warnings = truncate_warnings(check.warnings);
        enforce_strict(self.strict, &warnings)?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(rows)
    }

    /// Adds a line for each row of the scope's batch.
    fn format_lines(&self, scope: &Scope, lines: &mut Chunk) {
        for row in 0..scope.rows() {
            let outputs = self.outputs.iter().map(|id| scope.value(*id));
            let values = outputs.map(|tensor| &tensor.floats()[tensor.row_range(row)]);
            lines.push_cells(self.schema.desc().has_ins_id().then(|| scope.ins_id(row)), values);
        }
    }

    /// Runs the model on the batch that `read` makes, if it makes one.
    fn score(
        &self,
        scope: &mut Scope,
        read: impl FnOnce(&mut Batch) -> Result<bool>,
    ) -> Result<bool> {
        let loaded = scope.load(read)?;
        if loaded && scope.rows() > 0 {
            scope.pull().and_then(|()| scope.compute(Direction::Both, None, None))?;
        }
        Ok(loaded)
    }
}
