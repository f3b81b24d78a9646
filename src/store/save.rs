//! Saving a model or a checkpoint.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxteam_base::stream::{real_path, scheme_of};
use oxteam_base::{Error, IoContext, Pool, Result};
use oxteam_collective::{Bytes, Group};
use oxteam_dataset::{Catalogue, SideTable};
use oxteam_dump::new_run_id;
use oxteam_engine::{ParamKind, Program, RootScope};
use safetensors::Dtype;
use serde::Serialize;

use super::deltas::{dependent_of, leave_note, relative};
use super::exchange::GlobalTables;
use super::format::{
    CATALOGUE, CONFIG, CheckpointState, FOLLOW, INPUTS, METRIC_WORDS, METRICS, MODEL_FILE,
    Manifest, ModelFile, STATE, ShardFile, join_name, keys_name, optimizer_state,
    to_compressed_json, to_json, values_name,
};
use super::tensor_file::{FileRecord, TensorWriter};
use super::write_weights::{Contents, WeightWriter};
use super::{
    FolderKind, InferenceModel, InputProfiles, Progress, Storage, check_replaceable, tensor_file,
};
use crate::config::{RowType, TrainerDesc};

/// A table that takes more than this goes into files of its own, of this size.
const SHARD_BYTES: usize = 256 << 20;

/// The checkpoint that the tables' changes are counted from, and that a delta can build on.
#[derive(Clone)]
pub(crate) struct DeltaBase {
    /// Its canonical path.
    pub folder: PathBuf,
    pub id: u64,
    /// The number of deltas since the last full checkpoint, itself included.
    pub depth: usize,
    /// The hashes of its side tables and its catalogue, if they are known.
    pub side_files: Vec<u64>,
}

/// One rank's part in a save. All ranks save together, while no worker runs.
pub(crate) struct Saver<'a> {
    pub(super) root: &'a RootScope,
    pub(super) inputs: &'a InputProfiles,
    side_tables: &'a [Arc<SideTable>],
    catalogue: Option<Arc<Catalogue>>,
    /// What a checkpoint of `train --follow` has in its file of periods.
    follow: Option<Vec<u8>>,
    pub(super) group: Group,
    pub(super) pool: &'a Pool,
    pub(super) shard_bytes: usize,
    pub(super) storage: Storage,
}

impl<'a> Saver<'a> {
    pub fn new(
        root: &'a RootScope,
        (inputs, side_tables): (&'a InputProfiles, &'a [Arc<SideTable>]),
        group: Group,
        pool: &'a Pool,
    ) -> Self {
        Self {
            root,
            inputs,
            side_tables,
            catalogue: None,
            follow: None,
            group,
            pool,
            shard_bytes: SHARD_BYTES,
            storage: Storage::default(),
        }
    }

    pub fn with_storage(self, storage: &Storage) -> Self {
        Self { storage: storage.clone(), ..self }
    }

    pub fn with_catalogue(self, catalogue: Option<Arc<Catalogue>>) -> Self {
        Self { catalogue, ..self }
    }

    pub fn with_follow_state(self, state: &impl Serialize) -> Result<Self> {
        Ok(Self { follow: Some(to_compressed_json(state)?), ..self })
    }

    pub fn save_model(&self, folder: &Path, inference: &InferenceModel) -> Result<()> {
        self.save(folder, FolderKind::Model, &|staging| {
            let names = self.root.names().filter(|name| inference.uses(name)).collect();
            let contents =
                Contents { names, with_state: false, only_changed: false, rows: RowType::F32 };
            let (shards, mut files) = self.write_weights(staging, folder, contents)?;
            if self.group.rank() > 0 {
                return Ok(());
            }
            files.extend(write_inputs(staging, &self.inputs.merged())?);
            files.extend(self.write_side_files(staging, &[])?);
            let text = ModelFile::text(inference, files, shards)?;
            FileRecord::write(&staging.join(MODEL_FILE), text.as_bytes()).map(drop)
        })
    }

    /// With a `base` it saves a delta, whose tables have only their changed rows. Returns the new
    /// checkpoint, as the base of the next delta.
    pub fn save_checkpoint(
        &self,
        folder: &Path,
        desc: &TrainerDesc,
        passes: u64,
        progress: Option<&Progress>,
        base: Option<&DeltaBase>,
    ) -> Result<DeltaBase> {
        let own = Bytes::from(vec![new_run_id(), self.root.has_shrunk().into()]);
        let all = self.group.exchange("the naming of a checkpoint", |_| own.clone())?;
        let id = all[0].view()[0];
        // A delta cannot record that rows were removed.
        let any_rank_evicted = all.iter().any(|rank| rank.view::<u64>()[1] != 0);
        // On another system, nothing would keep a base in another folder from being removed.
        let remote = scheme_of(folder).map(|_| real_path(folder)).transpose()?;
        let is_in_reach = |base: &&DeltaBase| match &remote {
            Some(folder) => base.folder.parent() == folder.parent(),
            None => scheme_of(&base.folder).is_none(),
        };
        let base = if any_rank_evicted { None } else { base.filter(is_in_reach) };

        self.save(folder, FolderKind::Checkpoint, &|staging| {
            let names = self.root.names().collect();
            let contents = Contents {
                names,
                with_state: true,
                only_changed: base.is_some(),
                rows: RowType::F32,
            };
            let (shards, mut files) = self.write_weights(staging, folder, contents)?;
            if self.group.rank() > 0 {
                return Ok(());
            }
            files.extend(self.write_side_files(staging, base.map_or(&[], |it| &it.side_files))?);
            let canonical =
                real_path(remote.as_deref().unwrap_or(staging)).cannot("write", staging)?;
            let state = CheckpointState {
                id,
                updates: self.root.updates(),
                seed: desc.trainer.seed,
                passes,
                optimizer_state: optimizer_state(self.root),
                shards,
                base: base.map(|base| (relative(&canonical, &base.folder), base.id)),
                progress: progress.cloned(),
            };
            self.write_metadata(staging, desc, &state, files)
        })?;
        self.root.forget_changes();

        let folder = real_path(folder).unwrap_or_else(|_| folder.to_owned());
        // A run knows which of its own checkpoints its deltas need, so those need no note.
        if let Some(base) = base
            && remote.is_none()
            && self.group.rank() == 0
            && ((progress.is_none() && self.follow.is_none())
                || base.folder.parent() != folder.parent())
        {
            leave_note(&base.folder, &folder, id);
        }
        let side_files = self.side_files()?.into_iter().map(|(.., hash)| hash).collect();
        Ok(DeltaBase { folder, id, side_files, depth: base.map_or(0, |base| base.depth + 1) })
    }

    fn save(
        &self,
        folder: &Path,
        kind: FolderKind,
        write: &dyn Fn(&Path) -> Result<()>,
    ) -> Result<()> {
        if self.group.rank() == 0 {
            check_replaceable(folder, kind, &self.storage)?;
            if let Ok(Some(delta)) = dependent_of(folder) {
                let (delta, base) = (delta.display(), folder.display());
                tracing::warn!(
                    "{delta} is a delta on {base}, and cannot be opened once that is replaced"
                );
            }
        }
        self.storage.publish(folder, (&self.group, self.pool), write).map_err(|error| {
            error.context(format!("cannot save the {} to {}", kind.name(), folder.display()))
        })
    }

    /// Writes into `folder` the weights of a save that is meant for `destination`.
    pub(super) fn write_weights(
        &self,
        folder: &Path,
        destination: &Path,
        contents: Contents<'_>,
    ) -> Result<(Vec<ShardFile>, Vec<FileRecord>)> {
        let tables = GlobalTables::new(self.root, &self.group, self.pool);
        let shares_folder = scheme_of(destination).is_none();
        WeightWriter { tables, contents, shard_bytes: self.shard_bytes, shares_folder }
            .write(folder)
    }

    /// The name, bytes and hash of each side table, and of the catalogue.
    pub(super) fn side_files(&self) -> Result<Vec<(String, &[u8], u64)>> {
        let tables = self
            .side_tables
            .iter()
            .enumerate()
            .map(|(join, it)| (join_name(join), it.stored(), it.hash()));
        let catalogue = self.catalogue.as_ref().map(|it| it.stored()).transpose()?;
        Ok(tables
            .chain(catalogue.map(|(bytes, hash)| (CATALOGUE.to_owned(), bytes, hash)))
            .collect())
    }

    /// Writes those that are read, unless a delta's base has the same, by their hashes `in_base`.
    pub(super) fn write_side_files(
        &self,
        folder: &Path,
        in_base: &[u64],
    ) -> Result<Vec<FileRecord>> {
        let all = self.side_files()?.into_iter().enumerate();
        let needed = all.filter(|(place, (_, bytes, hash))| {
            !bytes.is_empty() && in_base.get(*place) != Some(hash)
        });
        needed.map(|(_, (name, bytes, _))| FileRecord::write(&folder.join(name), bytes)).collect()
    }

    /// Writes a checkpoint's small files, and last the manifest of those and of `files`.
    fn write_metadata(
        &self,
        folder: &Path,
        desc: &TrainerDesc,
        state: &CheckpointState,
        mut files: Vec<FileRecord>,
    ) -> Result<()> {
        let config = toml::to_string(&desc.recorded()).map_err(Error::other)?;
        files.extend(write_inputs(folder, self.inputs)?);
        files.push(write_statistics(&folder.join(METRICS), state.progress.as_ref())?);
        files.push(FileRecord::write(&folder.join(CONFIG), config.as_bytes())?);
        files.push(FileRecord::write(&folder.join(STATE), &to_json(state)?)?);
        if let Some(bytes) = &self.follow {
            files.push(FileRecord::write(&folder.join(FOLLOW), bytes)?);
        }
        Manifest::write(folder, files)
    }
}

fn write_inputs(folder: &Path, inputs: &InputProfiles) -> Result<Option<FileRecord>> {
    if inputs.before.is_empty() && inputs.run.is_empty() {
        return Ok(None);
    }
    let json = serde_json::to_vec(inputs).map_err(Error::other)?;
    FileRecord::write(&folder.join(INPUTS), &json).map(Some)
}

/// Refuses parameters whose tensors would have the same name. In `deltas`, fixed tables have keys
/// too.
pub(crate) fn check_parameter_names(program: &Program, deltas: bool) -> Result<()> {
    let mut tensors = Vec::new();
    for id in program.value_ids() {
        let (Some(kind), name) = (program.param_kind(id), program.name(id)) else { continue };
        let grows = matches!(kind, ParamKind::GrowingTable { .. });
        if !grows {
            tensors.push(name.to_owned());
        }
        if grows || (deltas && matches!(kind, ParamKind::FixedTable { .. })) {
            tensors.extend([keys_name(name), values_name(name)]);
        }
    }
    tensor_file::check_names(tensors.iter().map(String::as_str))
}

fn write_statistics(path: &Path, progress: Option<&Progress>) -> Result<FileRecord> {
    let mut tensors = vec![(METRIC_WORDS, progress.map_or(&[][..], |it| &it.so_far.stats))];
    let pieces = progress.iter().flat_map(|progress| &progress.stats_pieces);
    tensors.extend(pieces.map(|(kind, words)| (kind.name(), &words[..])));
    let shapes =
        tensors.iter().map(|(name, words)| (name.to_string(), Dtype::U64, vec![words.len()]));
    let mut file = TensorWriter::create(path, shapes.collect())?;
    tensors.iter().try_for_each(|(name, words)| file.append(name, words))?;
    file.finish()
}
