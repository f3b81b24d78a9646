//! The files of a saved model or checkpoint: their names, their metadata and their tensors' names.

use std::io::Read;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use oxteam_base::config::from_table;
use oxteam_base::{Error, IoContext, Result};
use oxteam_dataset::DatasetDesc;
use oxteam_engine::{ModelDesc, RootScope, StateArray};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::pinned::PinnedFile;
use super::tensor_file::FileRecord;
use super::{InferenceModel, Progress, Storage};

pub(super) const FORMAT_VERSION: u32 = 1;

/// The dense parameters, and the tables that are too small for shard files.
pub(super) const WEIGHTS: &str = "weights.safetensors";
/// The profile of the training rows. It is absent if there were none, and from older saves.
pub(super) const INPUTS: &str = "inputs.json";
/// The items of `dataset.history`.
pub(super) const CATALOGUE: &str = "catalogue.safetensors";
/// Only a model has this file.
pub(super) const MODEL_FILE: &str = "model.toml";

/// A checkpoint and a published version have this file.
pub(super) const MANIFEST: &str = "manifest.json";

// Only a published version has these files.
pub(super) const VERSION: &str = "version.json";
/// In a delta, each table's removed ids.
pub(super) const REMOVED: &str = "removed.safetensors";
/// It takes the place of [`INPUTS`], which would be most of a small delta.
pub(super) const COMPRESSED_INPUTS: &str = "inputs.json.zst";

// Only a checkpoint has these files.
/// The periods that `train --follow` has dealt with.
pub(super) const FOLLOW: &str = "follow.json.zst";
pub(super) const STATE: &str = "state.json";
pub(super) const CONFIG: &str = "config.toml";
pub(super) const METRICS: &str = "metrics.safetensors";

/// The tensor in `metrics.safetensors` that holds the epoch's statistics.
pub(super) const METRIC_WORDS: &str = "words";

/// A `manifest.json`.
#[derive(Deserialize, Serialize)]
pub(super) struct Manifest {
    pub format_version: u32,
    #[serde(default)]
    pub files: Vec<FileRecord>,
}

impl Manifest {
    pub fn read(folder: &Path, storage: &Storage) -> Result<Vec<FileRecord>> {
        let (path, mut bytes) = (folder.join(MANIFEST), Vec::new());
        let file = PinnedFile::anywhere(path.clone(), true, storage)?.open()?;
        (&*file).read_to_end(&mut bytes).cannot("read", &path)?;
        let parse = || {
            let json: serde_json::Value = serde_json::from_slice(&bytes).map_err(as_damage)?;
            check_version(json["format_version"].as_i64())?;
            serde_json::from_slice::<Self>(&bytes).map_err(as_damage)
        };
        Ok(parse().cannot("read", &path)?.files)
    }

    pub fn write(folder: &Path, files: Vec<FileRecord>) -> Result<()> {
        let manifest = Self { format_version: FORMAT_VERSION, files };
        FileRecord::write(&folder.join(MANIFEST), &to_json(&manifest)?).map(drop)
    }
}

/// A model's `model.toml`: a manifest and an [`InferenceModel`]. Their fields are repeated here,
/// because `#[serde(flatten)]` would compile a second deserializer for every config struct.
#[derive(Deserialize, Serialize)]
pub(super) struct ModelFile {
    pub format_version: u32,
    #[serde(default)]
    pub files: Vec<FileRecord>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shards: Vec<ShardFile>,
    #[serde(default)]
    pub optional_slots: Vec<String>,
    pub dataset: DatasetDesc,
    pub model: ModelDesc,
}

impl ModelFile {
    pub fn text(
        inference: &InferenceModel,
        files: Vec<FileRecord>,
        shards: Vec<ShardFile>,
    ) -> Result<String> {
        let InferenceModel { optional_slots, dataset, model } = inference.clone();
        let file =
            Self { format_version: FORMAT_VERSION, files, shards, optional_slots, dataset, model };
        toml::to_string(&file).map_err(Error::other)
    }

    pub fn parse(text: &str) -> Result<(InferenceModel, Vec<FileRecord>, Vec<ShardFile>)> {
        let table: toml::Table = text.parse().map_err(as_damage)?;
        check_version(table.get("format_version").and_then(toml::Value::as_integer))?;
        let Self { files, shards, optional_slots, dataset, model, .. } =
            from_table(table).map_err(as_damage)?;
        Ok((InferenceModel { optional_slots, dataset, model }, files, shards))
    }
}

/// A checkpoint's `state.json`.
#[derive(Deserialize, Serialize)]
pub(super) struct CheckpointState {
    /// A random number, by which a delta recognises its base.
    pub id: u64,
    pub updates: u64,
    /// The exact seed. The one in `config.toml` is cut to the 63 bits that TOML can hold.
    pub seed: u64,
    /// The number of passes over the data so far, which seeds the next shuffle.
    pub passes: u64,
    /// The names of the optimizer's state arrays.
    pub optimizer_state: Vec<String>,
    pub shards: Vec<ShardFile>,
    /// In a delta, the relative path and the id of the checkpoint that has the other rows.
    pub base: Option<(PathBuf, u64)>,
    /// `None` in a checkpoint that was saved between runs.
    pub progress: Option<Progress>,
}

/// A file with part of one large table. Its tensors are named as in `weights.safetensors`.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct ShardFile {
    pub table: String,
    pub file: String,
    /// The index of its first row among the table's saved rows, which are sorted by id.
    pub first_row: u64,
    pub rows: u64,
}

/// The file with the table of the join that has this place in `dataset.joins`.
pub(super) fn join_name(join: usize) -> String {
    format!("join-{join}.parquet")
}

/// Whether it is a side table or the catalogue.
pub(super) fn is_side_file(name: &str) -> bool {
    name == CATALOGUE || (name.starts_with("join-") && name.ends_with(".parquet"))
}

pub(super) fn keys_name(table: &str) -> String {
    format!("{table}.keys")
}

pub(super) fn values_name(table: &str) -> String {
    format!("{table}.values")
}

/// The name of a tensor of weights, followed by those of its state arrays.
pub(super) fn array_names(weights: &str, state: &[StateArray]) -> Vec<String> {
    let state = state.iter().map(|array| format!("{weights}@{}", array.name));
    [weights.to_owned()].into_iter().chain(state).collect()
}

/// The distinct names of the optimizer's state arrays, over all parameters.
pub(super) fn optimizer_state(root: &RootScope) -> Vec<String> {
    let arrays = root.names().flat_map(|name| root.state(name)).filter(is_optimizer_state);
    let names: IndexSet<&str> = arrays.map(|array| array.name).collect();
    names.into_iter().map(str::to_owned).collect()
}

/// The only other kind of state is a table's counts of its ids.
pub(super) fn is_optimizer_state(array: &StateArray) -> bool {
    array.name != "counts"
}

pub(super) fn check_version(version: Option<i64>) -> Result<()> {
    match version {
        Some(version) if version > FORMAT_VERSION.into() => Err(Error::config(format!(
            "it has format version {version}, and this oxteam reads up to {FORMAT_VERSION}; upgrade oxteam"
        ))),
        Some(1..) => Ok(()),
        _ => Err(Error::data("it has no format version")),
    }
}

pub(super) fn as_damage(error: impl std::fmt::Display) -> Error {
    Error::data(error.to_string())
}

/// The error for a file that cannot be parsed although its checksum is right.
pub(super) fn too_new(error: impl std::fmt::Display) -> Error {
    Error::config(format!("{error}; a newer oxteam may have written it"))
}

pub(super) fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok((serde_json::to_string_pretty(value).map_err(Error::other)? + "\n").into_bytes())
}

pub(super) fn to_compressed_json(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(zstd::encode_all(&serde_json::to_vec(value).map_err(Error::other)?[..], 1)?)
}

pub(super) fn from_compressed_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(&zstd::decode_all(bytes).map_err(as_damage)?).map_err(too_new)
}
