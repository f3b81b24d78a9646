//! Finding out what a path holds, and whether it is whole.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxteam_base::stream::{Input, StorageDesc};
use oxteam_base::{Cancel, Error, ErrorKind, IoContext, Pool, Result};
use oxteam_collective::Group;
use oxteam_dataset::{Catalogue, DatasetDesc, JoinLoader, Schema};
use oxteam_engine::ModelDesc;
use serde::de::DeserializeOwned;

use super::checkpoint_metadata::CheckpointMetadata;
use super::deltas::open_base;
use super::format::{
    CATALOGUE, CheckpointState, FOLLOW, MANIFEST, METRIC_WORDS, MODEL_FILE, ModelFile, STATE,
    VERSION, WEIGHTS, from_compressed_json, join_name,
};
use super::pinned::open_one_version;
use super::published::{Published, PublishedDir, Version};
use super::statistics::{StatsKind, StatsPiece};
use super::tensor_file::{IDS, StoredTensor, TensorFile};
use super::weight_set::{HELD_SHARDS, WeightSet};
use super::{CheckpointDir, InferenceModel, InputProfiles, Progress, Storage, open_remote, paddle};
use crate::config::TrainerDesc;

/// A model, a checkpoint or a file of weights on disk. It displays as the page of `oxteam inspect`.
pub struct SavedModel {
    pub(super) path: PathBuf,
    /// A full save, and then each delta on it in order.
    pub(super) chain: Vec<WeightSet>,
    pub(super) metadata: Metadata,
    pub(super) published: Option<Published>,
}

oxteam_base::opaque_debug!(SavedModel);

/// What kind of save it is, and what its files say besides the weights.
pub(super) enum Metadata {
    Model(Box<InferenceModel>),
    Checkpoint { state: Box<CheckpointState>, desc: Box<TrainerDesc> },
    Safetensors,
    Paddle,
}

impl SavedModel {
    /// Opens a model folder, a checkpoint, the newest of a folder of checkpoints, a safetensors
    /// file, or PaddlePaddle's parameter files. It reads no weights yet. When it does, they are
    /// still those that were there now, even if a run has replaced them since.
    ///
    /// Of a folder of published versions it opens the current one, which it verifies.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_path(path.as_ref(), &Storage::default())
    }

    /// As [`open`](Self::open), with the way to a folder on another system. The files there are
    /// downloaded as they are needed, and reading fails if they have been replaced by then.
    pub fn open_with(path: impl AsRef<Path>, storage: &StorageDesc) -> Result<Self> {
        Self::open_path(path.as_ref(), &Storage::checked(storage)?)
    }

    pub(crate) fn open_path(path: &Path, storage: &Storage) -> Result<Self> {
        if let Some(client) = storage.client(path) {
            return open_remote::open(path, &client, storage);
        } else if let Some(saved) = PublishedDir::new(path, storage).open()? {
            return Ok(saved);
        }
        let locate = || {
            let is_saved = [MODEL_FILE, STATE].iter().any(|name| path.join(name).exists());
            let newest = if is_saved {
                None
            } else {
                CheckpointDir::new(path.to_owned(), storage).list()?.pop()
            };
            Ok(newest.unwrap_or_else(|| path.to_owned()))
        };
        let open = |found: &Path| {
            if found == path {
                Self::open_any(path, storage)
            } else {
                Self::open_checkpoint(found, storage)
            }
        };
        open_one_version(path, locate, open)
    }

    fn open_any(path: &Path, storage: &Storage) -> Result<Self> {
        let entry = path.metadata().map_err(|error| Error::config(error.to_string()));
        let is_folder = entry.cannot("read", path)?.is_dir();
        let has = |name: &str| path.join(name).exists();
        let plain = |main: TensorFile, metadata: Metadata| Self {
            path: path.to_owned(),
            chain: vec![WeightSet::unlisted(path, main)],
            metadata,
            published: None,
        };
        if has(VERSION) {
            return Err(part_of_published(path));
        } else if has(MODEL_FILE) {
            return Self::open_model(path, storage);
        } else if has(STATE) || (has(MANIFEST) && has(WEIGHTS)) {
            return Self::open_checkpoint(path, storage);
        } else if let Some(tensors) = paddle::open(path)? {
            return Ok(plain(tensors, Metadata::Paddle));
        } else if !is_folder {
            return Ok(plain(TensorFile::open(path)?, Metadata::Safetensors));
        }
        let advice = did_you_mean(path, has).unwrap_or_default();
        Err(Error::config(format!(
            "{} holds no {MODEL_FILE}, no checkpoint and none of PaddlePaddle's parameters{advice}",
            path.display()
        )))
    }

    pub(super) fn open_model(folder: &Path, storage: &Storage) -> Result<Self> {
        let path = folder.join(MODEL_FILE);
        let gone = || Error::new(ErrorKind::Io, "it has just been removed");
        let bytes = storage.read(&path)?;
        let read = || ModelFile::parse(&std::io::read_to_string(&bytes.ok_or_else(gone)?[..])?);
        let (inference, files, shards) = read().cannot("read", &path)?;
        let chain = vec![WeightSet::open(folder, files, shards, &mut { HELD_SHARDS }, storage)?];
        Ok(Self {
            path: folder.to_owned(),
            chain,
            metadata: Metadata::Model(Box::new(inference)),
            published: None,
        })
    }

    /// Opens a checkpoint and its bases. Only an error of the kind `Data` means that it is damaged.
    pub(crate) fn open_checkpoint(folder: &Path, storage: &Storage) -> Result<Self> {
        let (own, mut held) = (CheckpointMetadata::open(folder, storage)?, HELD_SHARDS);
        let (mut desc, mut chain) = (own.config()?, vec![own.weight_set(&mut held)?]);
        let mut newest_first = vec![own];
        while let Some(delta) = newest_first.last()
            && let Some((relative_path, id)) = &delta.state.base
        {
            let needed = |error: Error| {
                error.context(format!("{} is a delta, and needs its base", delta.path.display()))
            };
            if newest_first.iter().any(|later| later.state.id == *id) {
                return Err(needed(Error::data("that is a delta on it in turn")));
            }
            let base = open_base(&delta.path, relative_path, *id, storage).map_err(needed)?;
            chain.push(base.weight_set(&mut held).map_err(needed)?);
            newest_first.push(base);
        }
        chain.reverse();
        let (words, pieces) = read_statistics(&newest_first).cannot("read", folder)?;
        let mut state = newest_first.swap_remove(0).state;
        desc.trainer.seed = state.seed;
        if let Some(progress) = &mut state.progress {
            (progress.so_far.stats, progress.stats_pieces) = (words, pieces);
        }
        let metadata = Metadata::Checkpoint { state: Box::new(state), desc: Box::new(desc) };
        Ok(Self { path: folder.to_owned(), chain, metadata, published: None })
    }

    /// The folder or file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The updates that a checkpoint's weights have had.
    pub fn step(&self) -> Option<u64> {
        self.state().map(|state| state.updates)
    }

    /// The number of a published version.
    pub fn version(&self) -> Option<u64> {
        self.published_version().map(|version| version.number)
    }

    pub(crate) fn published_version(&self) -> Option<&Version> {
        self.published.as_ref().map(|published| &published.current)
    }

    /// Why newer published versions are not used.
    pub(crate) fn passed_over(&self) -> &[String] {
        self.published.as_ref().map_or(&[], |published| &published.damage)
    }

    /// Reads every file, and fails on one whose checksum is not the manifest's. It also fails if
    /// a damaged version was passed over for this one.
    pub fn verify(&self) -> Result<()> {
        self.passed_over().iter().try_for_each(|problem| Err(Error::data(problem)))?;
        let files = self.chain.iter().flat_map(|weights| weights.files.values());
        Pool::default().run(&Cancel::default(), files.map(|file| || file.verify()))
    }

    /// Opens it on every rank, each of which verifies a share of the files. If any rank fails, all
    /// get an inner error. The outer one is a failure to communicate.
    pub(crate) fn open_on_all_ranks(
        open: impl FnOnce() -> Result<Self>,
        group: &Group,
        pool: &Pool,
    ) -> Result<Result<Self>> {
        let own = open()
            .and_then(|saved| saved.verify_share(group.rank(), group.size(), pool).map(|()| saved));
        // An error is sent as the index of its kind in this list, and its message.
        let kinds = [ErrorKind::Io, ErrorKind::Config, ErrorKind::Data];
        let problem = own.as_ref().err().map_or(Vec::new(), |error| {
            let kind = kinds.iter().position(|kind| *kind == error.kind()).unwrap_or(0);
            [&[kind as u8], error.to_string().as_bytes()].concat()
        });
        let all = group.exchange("the checking of saved files", |_| problem.clone().into())?;
        Ok(match all.iter().position(|problem| !problem.is_empty()) {
            Some(rank) if rank != group.rank() => Err(Error::new(
                kinds[usize::from(all[rank][0])],
                format!("on rank {rank}, {}", String::from_utf8_lossy(&all[rank][1..])),
            )),
            _ => own,
        })
    }

    pub(crate) fn verify_share(&self, rank: usize, ranks: usize, pool: &Pool) -> Result<()> {
        let files = self.chain.iter().flat_map(|weights| weights.files.values());
        pool.run(
            &Cancel::default(),
            files.skip(rank).step_by(ranks).map(|file| || file.verify_once()),
        )
    }

    pub(super) fn state(&self) -> Option<&CheckpointState> {
        if let Metadata::Checkpoint { state, .. } = &self.metadata { Some(state) } else { None }
    }

    /// For a checkpoint, the description of its run and how far that had come.
    pub(crate) fn run(&self) -> Option<(&TrainerDesc, Option<&Progress>)> {
        let Metadata::Checkpoint { state, desc } = &self.metadata else { return None };
        Some((desc, state.progress.as_ref()))
    }

    /// What `train --follow` has saved with a checkpoint, if that has made it.
    pub(crate) fn follow_state<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let stored = self.chain.last().map_or(Ok(None), |newest| newest.small_file(FOLLOW))?;
        stored.map(|(path, bytes)| from_compressed_json(&bytes).cannot("read", path)).transpose()
    }

    /// The rows and the model that it was trained with, unless it holds only weights.
    pub(super) fn description(&self) -> Option<(&DatasetDesc, Option<&ModelDesc>)> {
        match &self.metadata {
            Metadata::Model(inference) => Some((&inference.dataset, Some(&inference.model))),
            Metadata::Checkpoint { desc, .. } => Some((&desc.dataset, desc.model.as_ref())),
            _ => None,
        }
    }

    /// The profile of its training rows, which is empty if none was saved.
    pub(crate) fn inputs(&self) -> Result<InputProfiles> {
        self.chain.last().map_or(Ok(InputProfiles::default()), WeightSet::inputs)
    }

    /// Gives the schema its side tables: those that are saved here, unless a join names files.
    pub(crate) fn load_side_tables(
        &self,
        schema: Schema,
        storage: &StorageDesc,
        for_saving: bool,
    ) -> Result<Schema> {
        let newest = |join: usize| {
            let (path, bytes) = self.side_file(&join_name(join))?;
            Ok(Some((path.to_owned(), Input::from_bytes(bytes).into_file()?)))
        };
        let loader = JoinLoader { storage, cancel: &Cancel::default(), for_saving };
        loader.load(schema, newest).map_err(|error| error.at("dataset"))
    }

    /// The items of the log that it was trained on, if the schema has `dataset.history`.
    pub(crate) fn catalogue(&self, schema: &Schema) -> Result<Option<Arc<Catalogue>>> {
        if schema.desc().history.is_none() {
            return Ok(None);
        }
        let (path, bytes) = self.side_file(CATALOGUE)?;
        Ok(Some(Arc::new(Catalogue::from_stored(&bytes, schema).cannot("read", path)?)))
    }

    /// A delta lacks those that are the same in its base.
    fn side_file(&self, name: &str) -> Result<(&Path, Vec<u8>)> {
        let found = self.chain.iter().rev().find_map(|save| save.small_file(name).transpose());
        found.ok_or_else(|| Error::data(format!("{} lacks {name}", self.path.display())))?
    }

    /// The model as it is needed for scoring, with other `outputs` if any are given.
    pub(crate) fn inference(&self, outputs: &[String]) -> Result<InferenceModel> {
        match &self.metadata {
            Metadata::Model(inference) => inference.pruned(outputs),
            Metadata::Checkpoint { desc, .. } => InferenceModel::of(desc, outputs),
            _ => Err(Error::config(format!(
                "{} holds only weights, with no description of their model; train or infer with trainer.init_from",
                self.path.display()
            ))),
        }
    }
}

pub(super) fn part_of_published(path: &Path) -> Error {
    Error::config(format!(
        "{} is a part of a published folder; name {}, and choose a version with `oxteam rollback`",
        path.display(),
        path.parent().unwrap_or(path).display()
    ))
}

/// The end of an error's message, if `path` is a run's output folder.
pub(super) fn did_you_mean(path: &Path, has: impl Fn(&str) -> bool) -> Option<String> {
    let inner = ["model", "published", "checkpoints"].into_iter().filter(|name| has(name));
    let inner: Vec<String> = inner.map(|name| path.join(name).display().to_string()).collect();
    (!inner.is_empty()).then(|| format!("; did you mean {}?", inner.join(" or ")))
}

/// The epoch's statistics from the newest checkpoint that has them whole, and the pieces to apply
/// to them, oldest first.
fn read_statistics(newest_first: &[CheckpointMetadata]) -> Result<(Vec<u64>, Vec<StatsPiece>)> {
    let mut pieces = Vec::new();
    for checkpoint in newest_first {
        let file = checkpoint.metrics()?;
        let read = |name: &str| file.get(name, IDS)?.map(StoredTensor::read_all).transpose();
        for kind in StatsKind::ALL.into_iter().rev() {
            pieces.extend(read(kind.name())?.map(|words| (kind, words)));
        }
        if !file.by_name.contains_key(StatsKind::AddedOpen.name()) {
            pieces.reverse();
            return Ok((read(METRIC_WORDS)?.unwrap_or_default(), pieces));
        }
    }
    Err(Error::data("its metrics add to those of a base that it does not have"))
}
