//! Loading a saved model for scoring.

use std::path::{Path, PathBuf};

use oxteam_base::config::require;
use oxteam_base::{Cancel, Error, Pool, Result, ValueType, names};
use oxteam_dataset::{DatasetDesc, JoinDesc, OnBadRow, Shuffle};
use oxteam_engine::{LayerSetup, ModelDesc, Op, OpRegistry, Plan, builtin_ops};
use parking_lot::{Mutex, RwLock};

use super::Predictor;
use super::scorer::{RecentRows, Scorer};
use crate::config::{TrainerDesc, parse_config, storage_from};
use crate::report::no_profile_error;
use crate::store::{SavedModel, Storage};

/// Loads a [`Predictor`] with more than its defaults. [`Predictor::builder`] makes one.
#[must_use]
pub struct PredictorBuilder {
    pub(super) path: PathBuf,
    outputs: Vec<String>,
    overrides: Vec<String>,
    tables: Vec<(String, Vec<PathBuf>)>,
    ops: OpRegistry,
    strict: bool,
    /// Ends the waits for a folder on another system.
    pub(super) cancel: Cancel,
    disk: Option<PathBuf>,
    memory_gb: Option<f64>,
}

oxteam_base::opaque_debug!(PredictorBuilder);

impl PredictorBuilder {
    pub(super) fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            outputs: Vec::new(),
            overrides: Vec::new(),
            tables: Vec::new(),
            ops: builtin_ops(),
            strict: false,
            cancel: Cancel::default(),
            disk: None,
            memory_gb: None,
        }
    }

    /// Makes the predictor return these layers, in place of the model's `outputs`.
    pub fn outputs(self, layers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { outputs: layers.into_iter().map(Into::into).collect(), ..self }
    }

    /// Overrides a key of `[dataset]` or `[storage]`, as `--set` does, for files whose layout
    /// differs from that of the training files, or for a model or files on another system.
    pub fn set(mut self, change: impl Into<String>) -> Self {
        self.overrides.push(change.into());
        self
    }

    /// Reads the table of the join whose `on` this is from these files, in place of the one that was
    /// saved. If the model has just one join, `on` may be empty.
    pub fn join(
        mut self,
        on: impl Into<String>,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
    ) -> Self {
        self.tables.push((on.into(), files.into_iter().map(Into::into).collect()));
        self
    }

    /// Makes [`Predictor::predict_files`] fail, and not only warn, if a column is far from what the
    /// model was trained on.
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Makes the tables that were trained with a `disk` keep their cold rows in this folder.
    pub fn disk(self, folder: impl Into<PathBuf>) -> Self {
        Self { disk: Some(folder.into()), ..self }
    }

    /// Gives each table that was trained with a `disk` this much memory, in place of its `memory_gb`.
    pub fn memory_gb(self, gigabytes: f64) -> Self {
        Self { memory_gb: Some(gigabytes), ..self }
    }

    /// Registers an op that the model was trained with, as
    /// [`TrainerBuilder::op`](crate::TrainerBuilder::op) does.
    pub fn op<O: Op>(
        mut self,
        name: &str,
        setup: impl Fn(&mut LayerSetup<'_>) -> Result<(O, ValueType)> + Send + Sync + 'static,
    ) -> Self {
        self.ops.add(name, setup);
        self
    }

    /// Verifies the files and reads the weights.
    pub fn build(self) -> Result<Predictor> {
        Predictor::new(self)
    }

    pub(super) fn cancelled_by(self, cancel: &Cancel) -> Self {
        Self { cancel: cancel.clone(), ..self }
    }

    pub(super) fn storage(&self) -> Result<Storage> {
        let own = self.overrides.iter().filter(|change| change.starts_with("storage."));
        let cancel = self.cancel.clone();
        Ok(Storage::new(&storage_from(&Vec::from_iter(own.cloned()))?, move || cancel.clone()))
    }

    pub(super) fn load(&self, saved: &SavedModel) -> Result<Scorer> {
        let mut inference = saved.inference(&self.outputs)?;
        if inference.model.outputs.is_empty() {
            return Err(Error::config(
                "the model was trained without model.outputs; name the layers to give, as with --outputs",
            ));
        }
        let TrainerDesc { dataset, storage, .. } = self.scoring_layout(inference.dataset)?;
        inference.dataset = dataset;
        self.name_tables(&mut inference.dataset)?;
        self.place_tables(&mut inference.model)?;
        let pool = Pool::default();

        let (schema, program, root) = inference.load(saved, &self.ops, None, &pool)?;
        let schema = saved.load_side_tables(schema, &storage, false)?;
        let histories = inference.histories(saved, &schema)?;
        let find = |name: &str| {
            program.find(name).ok_or_else(|| Error::data(format!("the model has no `{name}`")))
        };
        let outputs = names::resolve(&inference.model.outputs, "outputs", find)?;
        let plan = Plan::new(&root, false, &[], &outputs)?;
        let trained = saved.inputs()?.merged().before;
        if self.strict && trained.is_empty() && histories.is_none() {
            return Err(no_profile_error());
        }
        Ok(Scorer {
            recent: RwLock::new(RecentRows::new(&schema, &trained)),
            schema,
            histories,
            storage,
            pool,
            root,
            plan,
            outputs,
            idle: Mutex::default(),
            trained: Mutex::new(trained),
            strict: self.strict,
            counts_unseen: false,
        })
    }

    fn place_tables(&self, model: &mut ModelDesc) -> Result<()> {
        let mut tables = model.tables.iter_mut().filter(|table| table.disk.is_some()).peekable();
        if tables.peek().is_none() && (self.disk.is_some() || self.memory_gb.is_some()) {
            return Err(Error::config(
                "--disk and --memory-gb are for tables that were trained with a `disk`, and this model uses none; leave them out",
            ));
        }
        for table in tables {
            table.memory_gb = self.memory_gb.or(table.memory_gb);
            if let Some(folder) = &self.disk {
                require(
                    folder.is_dir(),
                    "--disk",
                    format!("{} is not a folder", folder.display()),
                )?;
                table.disk = Some(folder.clone());
            }
        }
        Ok(())
    }

    /// Gives the joins the files that replace their saved tables.
    fn name_tables(&self, dataset: &mut DatasetDesc) -> Result<()> {
        let known: Vec<String> = dataset.joins.iter().map(|join| join.on.clone()).collect();
        for (on, files) in &self.tables {
            let is_meant =
                |join: &&mut JoinDesc| join.on == *on || (on.is_empty() && known.len() == 1);
            let mut meant = dataset.joins.iter_mut().filter(is_meant);
            let problem = match (meant.next(), meant.next()) {
                (Some(join), None) if !files.is_empty() => {
                    join.files.extend_from_slice(files);
                    continue;
                }
                (Some(_), None) => format!("the join on `{on}` is given no files"),
                (Some(_), Some(_)) => format!(
                    "several joins are on `{on}`; set dataset.joins.N.files, with N counted from 0"
                ),
                _ if known.is_empty() => "the model has no join to give a table to".to_owned(),
                _ => format!(
                    "say which join a table is for, as in --join {}=FILE; the model's are on {}",
                    known[0],
                    known.join(", ")
                ),
            };
            return Err(Error::config(problem));
        }
        Ok(())
    }

    /// The saved layout of the rows with the overrides applied, set to read every row in order.
    fn scoring_layout(&self, mut saved: DatasetDesc) -> Result<TrainerDesc> {
        let is_about_files =
            |change: &&String| change.starts_with("dataset.") || change.starts_with("storage.");
        if let Some(change) = self.overrides.iter().find(|change| !is_about_files(change)) {
            return Err(Error::config(format!(
                "{change}: only keys of dataset and storage can be set for scoring"
            )));
        }
        // Scores must match the rows line by line, but a user's lines do not.
        let mut on_bad_row = OnBadRow::Fail;
        if let Some(history) = saved.history.as_ref().filter(|it| it.retrieves()) {
            (saved.ins_id, saved.content) =
                (history.user.as_str().into(), saved.content.unless_named());
            on_bad_row = saved.on_bad_row;
        }
        let merges = saved.merge_by_lineid;
        let layout =
            saved.shuffle(Shuffle::None).interleave(1).on_bad_row(on_bad_row).in_memory(merges);
        let text = toml::to_string(&TrainerDesc::new(layout)).map_err(Error::other)?;
        let desc = parse_config(Path::new("the model's layout"), &text, &self.overrides)?;
        let problem = "scores come in the order of the rows; leave it out";
        require(desc.dataset.shuffle == Shuffle::None, "dataset.shuffle", problem)?;
        desc.storage.check().map_err(|error| error.at("storage"))?;
        Ok(desc)
    }
}
