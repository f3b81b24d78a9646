//! The description of a run, which composes the sections that the other crates own.

use std::path::Path;
use std::sync::Arc;

use oxteam_base::stream::{STDIN, StorageDesc, scheme_of};
use oxteam_base::{Error, Result, names, setters};
use oxteam_dataset::{DatasetDesc, Schema, SlotType, resolve_joins};
use oxteam_dump::DumpDesc;
use oxteam_engine::{LayerDesc, MetricOp, ModelDesc, OptimizerDesc, Preset};
use serde::{Deserialize, Serialize};

use super::history::connect_history;
use super::lint::preset_warnings;
use super::parse::read_config;
use super::print::{SECTIONS, print_sections};
use super::text::ConfigText;
use super::{CheckpointDesc, EvalDesc, FollowDesc, TrainerOptions, parse_config};

/// The description of a run: everything that a TOML config can say. Each field is one section.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainerDesc {
    /// The run as a whole: its workers, epochs, seed and output folder.
    #[serde(default)]
    pub trainer: TrainerOptions,
    /// Where the rows are, and how they are read.
    pub dataset: DatasetDesc,
    /// The held-out rows that the model is evaluated on, after each epoch by default.
    pub eval: Option<EvalDesc>,
    /// The layers, embedding tables and metrics. A run without a model can still dump its slots.
    pub model: Option<ModelDesc>,
    /// How the weights are updated. Training needs this section, unless a preset supplies it.
    pub optimizer: Option<OptimizerDesc>,
    /// The values to write to files for each row while the run goes on.
    pub dump: Option<DumpDesc>,
    /// When training saves a checkpoint that it can be resumed from.
    pub checkpoint: Option<CheckpointDesc>,
    /// How `train --follow` finds, judges and publishes periods of data.
    pub follow: Option<FollowDesc>,
    /// The commands that reach files on other systems, such as HDFS or S3.
    #[serde(default)]
    pub storage: StorageDesc,
    /// The text that it was read from, for errors to point into.
    #[serde(skip)]
    pub(crate) text: Option<Arc<ConfigText>>,
    /// The preset that the model's layers were expanded from.
    #[serde(skip)]
    pub(crate) preset: Option<Preset>,
}

impl TrainerDesc {
    /// A run over this dataset, with no model yet.
    pub fn new(dataset: DatasetDesc) -> Self {
        Self { dataset, ..Self::default() }
    }

    /// Reads a TOML config. Its paths are relative to its folder, and errors about it, now or
    /// when a run starts, show the line.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_file_with(path, [""; 0])
    }

    /// As [`from_file`](Self::from_file), with `section.key=VALUE` overrides as `--set` takes
    /// them. Their paths are relative to the working directory.
    pub fn from_file_with(
        path: impl AsRef<Path>,
        overrides: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        let overrides = overrides.into_iter().map(|text| text.as_ref().to_owned());
        read_config(path.as_ref(), &overrides.collect::<Vec<_>>())
    }

    /// Reads TOML text, whose paths are relative to the working directory.
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::from_toml_with(text, &[])
    }

    /// As [`from_toml`](Self::from_toml), with overrides.
    #[doc(hidden)]
    pub fn from_toml_with(text: &str, overrides: &[String]) -> Result<Self> {
        parse_config(Path::new("config"), text, overrides)
    }

    setters! {
        value trainer: TrainerOptions,
        value dataset: DatasetDesc,
        some eval: EvalDesc,
        some model: ModelDesc,
        some optimizer: OptimizerDesc,
        some dump: DumpDesc,
        some checkpoint: CheckpointDesc,
        some follow: FollowDesc,
        value storage: StorageDesc,
    }

    /// Replaces `model.preset` by ordinary layers, adds the preset's optimizer if there is
    /// none, and finds each join's key and columns in its files. A trainer does this by itself.
    pub fn expanded(mut self) -> Result<Self> {
        self.expand().map_err(|error| self.annotate(error)).map(|()| self)
    }

    pub(crate) fn expand(&mut self) -> Result<()> {
        let mut warnings = preset_warnings(self);
        let normalizes = self.model.as_ref().is_some_and(|model| model.settings.normalize);
        self.expand_quietly()?;
        if normalizes && self.layers().iter().all(|layer| layer.op != "data_norm") {
            warnings.push("model.settings.normalize has no effect without a dense input".into());
        }
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(())
    }

    pub(crate) fn expand_quietly(&mut self) -> Result<()> {
        resolve_joins(&mut self.dataset, &self.storage).map_err(|error| error.at("dataset"))?;
        let Some(model) = &mut self.model else { return Ok(()) };
        let schema = Schema::new(&self.dataset).map_err(|error| error.at("dataset"))?;
        let labels = self.dataset.slots.iter().filter(|slot| slot.kind == SlotType::Label);
        let mut labels =
            labels.map(|slot| names::expand(&slot.name)).collect::<Result<Vec<_>>>()?.concat();
        labels.splice(..0, schema.made_label().map(str::to_owned));
        self.preset = model.preset.or(self.preset);
        let history = self.dataset.history.as_ref();
        connect_history(model, history)?;
        let suitable = model.expand(
            schema.slots(),
            &labels,
            self.dataset.batch_size,
            history.map(|it| it.max_len),
        );
        self.optimizer = self.optimizer.take().or(suitable.map_err(|error| error.at("model"))?);
        Ok(())
    }

    /// What `oxteam infer` makes of a config, which may be one for training.
    #[doc(hidden)]
    pub fn for_inference(self) -> Result<Self> {
        let mut desc = self.expanded()?;
        // The optimizer's state would only take up memory.
        (desc.optimizer, desc.trainer.resume) = (None, false);
        desc.leave_out_gradients();
        Ok(desc)
    }

    /// Drops the gradients that the config names, so that a training config serves for `infer` too.
    fn leave_out_gradients(&mut self) {
        let dumped = self.dump.iter_mut().flat_map(|dump| [&mut dump.fields, &mut dump.params]);
        let lists = dumped.chain([&mut self.trainer.fetch, &mut self.trainer.keep]);
        let gradients = lists.flat_map(|list| list.extract_if(.., |name| name.ends_with("@GRAD")));
        let gradients: Vec<String> = gradients.collect();
        if !gradients.is_empty() {
            let rest = self.dump.take_if(|dump| dump.fields.is_empty() && dump.params.is_empty());
            tracing::warn!(
                "only training computes gradients, so this run leaves out {}{}",
                gradients.join(", "),
                if rest.is_some() { ", and has nothing to dump" } else { "" }
            );
        }
    }

    /// A copy that is fit for saving: its paths are absolute and UTF-8, and its seed fits the 63
    /// bits of a TOML integer.
    #[doc(hidden)]
    pub fn recorded(&self) -> Self {
        let mut desc = self.clone();
        let Self { trainer, dataset, eval, dump, model, .. } = &mut desc;
        trainer.seed &= i64::MAX as u64;
        let files =
            dataset.files.iter_mut().chain(eval.iter_mut().flat_map(|eval| &mut eval.files));
        let files = files.chain(dataset.joins.iter_mut().flat_map(|join| &mut join.files));
        let files = files.chain(trainer.init_vectors.iter_mut().flat_map(|it| &mut it.files));
        let others =
            [&mut dataset.cache, &mut dataset.rejects, &mut trainer.output, &mut trainer.init_from]
                .into_iter()
                .chain(dump.iter_mut().map(|dump| &mut dump.path))
                .chain(model.iter_mut().flat_map(|it| &mut it.tables).map(|it| &mut it.disk));
        for path in files.chain(others.flatten()) {
            let is_local = *path != Path::new(STDIN) && scheme_of(path).is_none();
            if is_local && let Ok(absolute) = std::path::absolute(&path) {
                *path = absolute;
            }
            *path = path.to_string_lossy().into_owned().into();
        }
        desc
    }

    /// The sections of these names, as TOML that is meant to be edited.
    #[doc(hidden)]
    pub fn sections_as_toml(&self, names: &[&str]) -> Result<String> {
        print_sections(&self.recorded(), names)
    }

    /// All of it, as TOML that works from any folder.
    #[doc(hidden)]
    pub fn to_toml(&self) -> Result<String> {
        self.sections_as_toml(&SECTIONS)
    }

    /// Whether `[eval]` names files, or holds out a share of the dataset.
    #[doc(hidden)]
    pub fn has_held_out_rows(&self) -> bool {
        self.eval.as_ref().is_some_and(|eval| !eval.files.is_empty() || eval.holdout > Some(0.0))
    }

    pub(crate) fn holds_last_items(&self) -> bool {
        self.eval.as_ref().is_some_and(|eval| eval.last_item)
    }

    /// The name of the metric that decides which evaluation is the best.
    #[doc(hidden)]
    pub fn deciding_metric(&self) -> &str {
        self.eval.as_ref().and_then(|eval| eval.metric.as_deref()).unwrap_or("loss")
    }

    /// The op that says which values of a metric, or of `loss`, are better. Any preset must be expanded.
    #[doc(hidden)]
    pub fn ordered_metric(&self, name: &str) -> Result<MetricOp> {
        let metrics = self.model.iter().flat_map(|model| &model.metrics);
        let metrics =
            metrics.filter(|it| it.op.merit(0.0).is_some()).map(|it| (&it.name[..], it.op));
        // Any loss is better when it is lower, as log loss is.
        let all = [("loss", MetricOp::LogLoss)].into_iter().chain(metrics);
        all.clone().find(|(known, _)| *known == name).map(|(_, op)| op).ok_or_else(|| {
            let known = names::suggest(name, all.map(|(known, _)| known));
            Error::config(format!("`{name}` is no metric that can be better or worse; {known}"))
        })
    }

    pub(crate) fn layers(&self) -> &[LayerDesc] {
        self.model.as_ref().map_or(&[], |model| &model.layers)
    }

    /// Whether it has `send` or `recv` layers, with which each rank trains a model of its own.
    #[doc(hidden)]
    pub fn has_peer_layers(&self) -> bool {
        self.layers().iter().any(|layer| ["send", "recv"].contains(&layer.op.as_str()))
    }

    /// Adds the config's own line to an error about one of its keys.
    pub(crate) fn annotate(&self, error: Error) -> Error {
        match &self.text {
            Some(text) => text.annotate(error),
            None => error,
        }
    }
}
