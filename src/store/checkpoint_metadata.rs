//! A checkpoint's small files, which can be read without touching its weights.

use std::path::{Path, PathBuf};

use oxteam_base::config::from_table;
use oxteam_base::{Error, IoContext, Result};

use super::format::{
    CONFIG, CheckpointState, FOLLOW, INPUTS, MANIFEST, METRICS, Manifest, STATE, WEIGHTS,
    as_damage, too_new,
};
use super::pinned::PinnedFile;
use super::tensor_file::{FileRecord, TensorFile};
use super::weight_set::WeightSet;
use super::{Progress, Storage};
use crate::config::TrainerDesc;

/// A checkpoint's manifest and state. Each small file's checksum is verified before it is parsed.
/// Only an error of the kind `Data` means that the checkpoint is damaged.
pub(super) struct CheckpointMetadata {
    pub path: PathBuf,
    records: Vec<FileRecord>,
    pub state: CheckpointState,
    storage: Storage,
}

impl CheckpointMetadata {
    pub fn open(folder: &Path, storage: &Storage) -> Result<Self> {
        let records = Manifest::read(folder, storage)?;
        let parse = |text: String| {
            let state: CheckpointState =
                serde_json::from_slice(text.as_bytes()).map_err(too_new)?;
            let is_possible = state.progress.as_ref().is_none_or(Progress::is_possible);
            if is_possible { Ok(state) } else { Err(as_damage("its counts do not add up")) }
        };
        let state = read_text(folder, &records, STATE, storage, parse)?;
        Ok(Self { path: folder.to_owned(), records, state, storage: storage.clone() })
    }

    pub fn config(&self) -> Result<TrainerDesc> {
        let parse = |text: String| from_table(text.parse().map_err(too_new)?).map_err(too_new);
        read_text(&self.path, &self.records, CONFIG, &self.storage, parse)
    }

    pub fn metrics(&self) -> Result<TensorFile> {
        TensorFile::of(&verified(&self.path, &self.records, METRICS, &self.storage)?)
    }

    pub fn weight_set(&self, held: &mut usize) -> Result<WeightSet> {
        let shards = self.state.shards.clone();
        let mut records = Vec::new();
        for name in shards.iter().map(|shard| shard.file.as_str()).chain([WEIGHTS]) {
            records.push(listed(&self.path, &self.records, name)?.clone());
        }
        records.extend(
            self.records
                .iter()
                .filter(|it| {
                    [INPUTS, FOLLOW].contains(&&*it.name) || super::format::is_side_file(&it.name)
                })
                .cloned(),
        );
        WeightSet::open(&self.path, records, shards, held, &self.storage)
    }
}

pub(super) fn listed<'a>(
    folder: &Path,
    records: &'a [FileRecord],
    name: &str,
) -> Result<&'a FileRecord> {
    records.iter().find(|record| record.name == name).ok_or_else(|| {
        let manifest = folder.join(MANIFEST);
        Error::data(format!("{} is damaged: it does not list {name}", manifest.display()))
    })
}

fn verified(
    folder: &Path,
    records: &[FileRecord],
    name: &str,
    storage: &Storage,
) -> Result<PinnedFile> {
    let (record, file) =
        (listed(folder, records, name)?, PinnedFile::anywhere(folder.join(name), true, storage)?);
    record.verify(&file).map(|()| file)
}

pub(super) fn read_text<T>(
    folder: &Path,
    records: &[FileRecord],
    name: &str,
    storage: &Storage,
    parse: impl FnOnce(String) -> Result<T>,
) -> Result<T> {
    let file = verified(folder, records, name, storage)?;
    let read = || parse(std::io::read_to_string(&*file.open()?)?);
    read().cannot("read", &file.path)
}
