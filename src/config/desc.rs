//! The description of a run, which composes the sections that the other crates own.

use std::path::Path;
use std::sync::Arc;

use oxteam_base::stream::{STDIN, StorageDesc, scheme_of};
use oxteam_base::{Error, Result, names, setters};
use oxteam_dataset::{DatasetDesc, Schema, SlotType};
use oxteam_dump::DumpDesc;
use oxteam_engine::{ModelDesc, OptimizerDesc, Preset};
use serde::{Deserialize, Serialize};

use super::lint::preset_warnings;
use super::options::TrainerOptions;
use super::parse::{parse_config, read_config};
use super::print::print_sections;
use super::sections::{CheckpointDesc, EvalDesc};
use super::text::ConfigText;

/// Everything about a run that a TOML config can say; each field is one section.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainerDesc {
    /// Workers, epochs, the seed and the output folder.
    #[serde(default)]
    pub trainer: TrainerOptions,
    /// The rows.
    pub dataset: DatasetDesc,
    /// Held-out rows, scored after each epoch.
    pub eval: Option<EvalDesc>,
    /// The network. Without one, slots can still be dumped.
    pub model: Option<ModelDesc>,
    /// Needed for training.
    pub optimizer: Option<OptimizerDesc>,
    /// What to write while the run goes.
    pub dump: Option<DumpDesc>,
    /// When training saves all that it needs to go on.
    pub checkpoint: Option<CheckpointDesc>,
    /// How files on other systems are reached.
    #[serde(default)]
    pub storage: StorageDesc,
    #[serde(skip)]
    pub(crate) text: Option<Arc<ConfigText>>,
    /// The one that has been written out.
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
        let overrides: Vec<String> =
            overrides.into_iter().map(|text| text.as_ref().to_owned()).collect();
        read_config(path.as_ref(), &overrides)
    }

    /// Reads TOML text, whose paths are relative to the working directory.
    pub fn from_toml(text: &str) -> Result<Self> {
        parse_config(Path::new("config"), text, &[])
    }

    setters! {
        value trainer: TrainerOptions,
        value dataset: DatasetDesc,
        some eval: EvalDesc,
        some model: ModelDesc,
        some optimizer: OptimizerDesc,
        some dump: DumpDesc,
        some checkpoint: CheckpointDesc,
        value storage: StorageDesc,
    }

    /// With `model.preset` written out as ordinary layers, and with the optimizer that suits it if
    /// there is none. A trainer does this by itself.
    pub fn expanded(mut self) -> Result<Self> {
        self.expand().map_err(|error| self.annotate(error)).map(|()| self)
    }

    pub(crate) fn expand(&mut self) -> Result<()> {
        let warnings = preset_warnings(self);
        self.expand_quietly()?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(())
    }

    pub(crate) fn expand_quietly(&mut self) -> Result<()> {
        let Some(model) = &mut self.model else { return Ok(()) };
        let schema = Schema::new(&self.dataset).map_err(|error| error.at("dataset"))?;
        let labels = self.dataset.slots.iter().filter(|slot| slot.kind == SlotType::Label);
        let labels =
            labels.map(|slot| names::expand(&slot.name)).collect::<Result<Vec<_>>>()?.concat();
        self.preset = model.preset.or(self.preset);
        let suitable = model.expand(schema.slots(), &labels, self.dataset.batch_size);
        self.optimizer = self.optimizer.take().or(suitable.map_err(|error| error.at("model"))?);
        Ok(())
    }

    /// As text can hold it: with paths that hold from anywhere, and a seed that fits.
    pub(crate) fn recorded(&self) -> Self {
        let mut desc = self.clone();
        let Self { trainer, dataset, eval, dump, .. } = &mut desc;
        trainer.seed &= i64::MAX as u64;
        let files =
            dataset.files.iter_mut().chain(eval.iter_mut().flat_map(|eval| &mut eval.files));
        let others = [&mut dataset.rejects, &mut trainer.output, &mut trainer.init_from]
            .into_iter()
            .chain(dump.iter_mut().map(|dump| &mut dump.path));
        for path in files.chain(others.flatten()) {
            let is_local = *path != Path::new(STDIN) && scheme_of(path).is_none();
            if is_local && let Ok(absolute) = std::path::absolute(&path) {
                *path = absolute;
            }
            *path = path.to_string_lossy().into_owned().into();
        }
        desc
    }

    /// These of its sections, as TOML that is meant to be edited.
    #[doc(hidden)]
    pub fn sections_as_toml(&self, names: &[&str]) -> Result<String> {
        print_sections(&self.recorded(), names)
    }

    /// Adds the config's own line to an error about one of its keys.
    pub(crate) fn annotate(&self, error: Error) -> Error {
        match &self.text {
            Some(text) => text.annotate(error),
            None => error,
        }
    }
}
