//! One model in memory, and how rows and files are scored with it.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use oxteam_base::stream::StorageDesc;
use oxteam_base::{
    Batch, Cancel, Dtype, Error, ErrorKind, Monitor, Pool, Result, Tensor, catch_panic, run_scoped,
};
use oxteam_dataset::{
    Catalogue, Data, Dataset, Given, GivenHistories, InputCheck, InputProfile, KeyCounts, Observer,
    Part, Pasts, RowParser, Schema, Settings, Source,
};
use oxteam_dump::Chunk;
use oxteam_engine::{Direction, Plan, RootScope, Scope, TableChange, ValueId};
use parking_lot::{Mutex, RwLock};

use crate::report::{enforce_strict, truncate_warnings};
use crate::store::is_of_candidates;

/// Changes that the tables may not have had yet, version by version.
pub(super) type Pending = [Vec<TableChange>];

pub(super) struct Scorer {
    pub schema: Schema,
    pub histories: Option<(GivenHistories, Arc<Catalogue>)>,
    pub storage: StorageDesc,
    pub pool: Pool,
    pub root: Arc<RootScope>,
    pub plan: Arc<Plan>,
    pub outputs: Vec<ValueId>,
    /// What no call is using. There are as many as calls have ever run at once.
    pub idle: Mutex<Vec<Buffers>>,
    /// The profile of the rows that the model was trained on.
    pub trained: Mutex<InputProfile>,
    /// The rows that were scored since the last [`take_input_check`](Self::take_input_check).
    pub recent: RwLock<RecentRows>,
    pub strict: bool,
    pub counts_unseen: bool,
}

/// What one call needs.
pub(super) struct Buffers {
    scope: Scope,
    parser: RowParser,
    /// For each slot, its look-ups and those that found nothing. Calls on many cores share no counter.
    pub unseen: Vec<[u64; 2]>,
}

impl AsRef<Self> for Scorer {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// Adds the lines for a scored batch.
pub(super) type Formatter<'a> =
    dyn Fn(&Scope, Option<&Pasts>, &mut Chunk) -> Result<()> + Sync + 'a;

pub(super) struct RecentRows {
    observer: Observer,
    calls: AtomicU64,
    rows: AtomicU64,
    joins: Mutex<Vec<KeyCounts>>,
}

impl RecentRows {
    pub fn new(schema: &Schema, trained: &InputProfile) -> Self {
        let observer = Observer::new(schema, trained, |_| !trained.is_empty());
        Self {
            observer,
            calls: AtomicU64::new(0),
            rows: AtomicU64::new(0),
            joins: Mutex::default(),
        }
    }
}

impl Scorer {
    /// The layout of an application's rows.
    pub fn row_schema(&self) -> &Schema {
        self.histories.as_ref().map_or(&self.schema, |(given, _)| given.row_schema())
    }

    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(|id| self.plan.program().name(*id))
    }

    pub fn check_outputs_are_of_rows(&self) -> Result<()> {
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

    /// A tensor for each output. `had` gets the catalogue's items in each row's history.
    pub fn predict(
        &self,
        rows: Given<'_>,
        pending: &Pending,
        had: &mut Vec<Vec<u32>>,
    ) -> Result<Vec<Tensor>> {
        let idle = self.idle.lock().pop();
        let mut buffers = idle.map_or_else(|| self.new_buffers(), Ok)?;
        let Buffers { scope, parser, unseen } = &mut buffers;
        let fill = |batch: &mut Batch| {
            let keys = match &self.histories {
                Some((histories, _)) => histories.fill(parser, rows, batch, had),
                None => parser.fill(&self.schema, rows, batch),
            }?;
            let recent = self.recent.read();
            if !keys.is_empty() {
                KeyCounts::add_all(&mut recent.joins.lock(), &keys);
            }
            let calls = recent.calls.fetch_add(1, Ordering::Relaxed);
            let before = recent.rows.fetch_add(rows.rows() as u64, Ordering::Relaxed);
            recent.observer.note_rows(rows, batch, (calls, before));
            Ok(true)
        };
        let scored = catch_panic(|| self.score(scope, pending, fill)).map(|_| {
            if rows.rows() == 0 {
                let empty = |id: &ValueId| Tensor::empty(self.plan.program().value_type(*id));
                return self.outputs.iter().map(empty).collect();
            } else if self.counts_unseen {
                scope.count_unseen(unseen);
            }
            self.outputs.iter().map(|id| scope.value(*id).clone()).collect()
        });
        // After a panic, the scope's buffers may be in any state.
        if !scored.as_ref().is_err_and(|error| error.kind() == ErrorKind::Panic) {
            self.idle.lock().push(buffers);
        }
        scored
    }

    fn new_buffers(&self) -> Result<Buffers> {
        let (scope, unseen) =
            (Scope::new(&self.root, &self.plan, 0)?, vec![[0; 2]; self.schema.slots().len()]);
        Ok(Buffers { scope, parser: RowParser::default(), unseen })
    }

    pub fn take_input_check(&self) -> InputCheck {
        let fresh = RecentRows::new(&self.schema, &self.trained.lock());
        let RecentRows { observer, joins, .. } =
            std::mem::replace(&mut *self.recent.write(), fresh);
        let mut check = observer.check(&observer.take_profile(), &|_| None);
        check.joins = joins.into_inner();
        check
    }

    pub fn predict_files(
        &self,
        files: Vec<PathBuf>,
        pending: &Pending,
        out: &mut (dyn Write + Send),
    ) -> Result<u64> {
        self.check_outputs_are_of_rows()?;
        let format = |scope: &Scope, _: Option<&Pasts>, lines: &mut Chunk| {
            self.format_lines(scope, lines);
            Ok(())
        };
        self.score_files(files, pending, &format, out)
    }

    pub fn score_files(
        &self,
        files: Vec<PathBuf>,
        pending: &Pending,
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
        let cannot_write =
            |error: std::io::Error| Error::from(error).context("cannot write the predictions");
        let format = |scope: &Scope, pasts: Option<&Pasts>, lines: &mut Chunk| {
            lines.clear();
            format(scope, pasts, lines)
        };
        // Whoever writes to a pipe may be waiting for these lines.
        let write = |_: &Scope, lines: &Chunk| {
            out.write_all(lines.bytes()).and_then(|()| out.flush()).map_err(cannot_write)
        };
        self.score_data(Data::Files(files), pending, &Cancel::default(), format, write)
    }

    /// Scores all rows on all cores, and returns their number. Each thread gets a batch's result ready
    /// with `prepare`, and then gives it to `take` in the order of the rows.
    pub fn score_data<T: Default>(
        &self,
        data: Data,
        pending: &Pending,
        cancel: &Cancel,
        prepare: impl Fn(&Scope, Option<&Pasts>, &mut T) -> Result<()> + Sync,
        take: impl FnMut(&Scope, &T) -> Result<()> + Send,
    ) -> Result<u64> {
        if matches!(&data, Data::Frame(frame) if frame.rows() == 0) {
            return Ok(0);
        }
        let (storage, pool, (source, files)) =
            (self.storage.clone(), self.pool.clone(), Source::of(data));
        let settings = Settings { storage, pool, ..Settings::default() };
        let is_frame = matches!(source, Source::Frame(..));
        let mut dataset = Dataset::new(self.schema.clone(), source, settings);
        dataset.set_files(files);
        // Files are named by the caller here, and not by a key.
        let place = |error: Error| if is_frame { error.at("dataset") } else { error.without_key() };
        dataset.prepare(Part::All, 1, cancel).map_err(place)?;
        dataset.take_examples_to_score(self.histories.as_ref().map(|(_, known)| Arc::clone(known)));
        let pasts = dataset.pasts(cancel)?;
        if pasts.as_ref().is_some_and(Pasts::is_mostly_unknown) {
            enforce_strict(
                self.strict,
                &["most events have an item that the model does not know".to_owned()],
            )?;
        }
        let RecentRows { observer, .. } = RecentRows::new(&self.schema, &self.trained.lock());
        let pass = dataset.open(0, cancel)?.observed_by(Some(&observer));
        // The next batch to be written, and the rows so far.
        let (turn, take) = (Monitor::new((0, 0), cancel), Mutex::new(take));
        let work = || {
            let (mut scope, mut reader, mut result) =
                (Scope::new(&self.root, &self.plan, 0)?, pass.reader(), T::default());
            while self.score(&mut scope, pending, |batch| reader.read(batch))? {
                prepare(&scope, pasts.as_ref(), &mut result)?;
                drop(turn.wait_until(|(next, _)| *next == scope.batch().number)?);
                take.lock()(&scope, &result)?;
                turn.update(|(next, rows)| {
                    (*next, *rows) = (*next + 1, *rows + scope.rows() as u64)
                });
            }
            Ok(())
        };
        run_scoped(cancel, "predictor", (0..self.schema.readers()).map(|_| work))?;
        let rows = turn.update(|(_, rows)| *rows);
        let tally = pass.finish(rows)?;
        KeyCounts::add_all(&mut self.recent.read().joins.lock(), &tally.joins);
        if let skipped @ 1.. = tally.skipped() {
            tracing::warn!("{skipped} bad row(s) were skipped, and have no line");
        }
        drop(pass);
        let seen = observer.take_profile();
        let check = observer.check(&seen, &|origin| dataset.reread(origin, cancel));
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
        pending: &Pending,
        read: impl FnOnce(&mut Batch) -> Result<bool>,
    ) -> Result<bool> {
        let loaded = scope.load(read)?;
        if loaded && scope.rows() > 0 {
            scope.pull()?;
            pending.iter().flatten().for_each(|change| scope.anticipate(change));
            scope.compute(Direction::Both, None, None)?;
        }
        Ok(loaded)
    }
}
