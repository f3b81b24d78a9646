//! Finding out what a path holds, and whether it is whole.

use std::fs;
use std::path::Path;

use oxteam_base::config::from_table;
use oxteam_base::{Cancel, IoContext, run_scoped};

use super::tensor_file::{IDS, Tensors};
use super::*;
use crate::checkpoint::Shelf;
use crate::collective::Group;
use crate::{Error, ErrorKind, Result, TrainerDesc};

/// A model, a checkpoint or a file of weights on disk. It displays as the page of `oxteam inspect`.
pub struct SavedModel {
    pub(super) path: PathBuf,
    /// A full save, and then each delta on it.
    pub(super) links: Vec<Link>,
    pub(super) about: About,
}

oxteam_base::opaque_debug!(SavedModel);

/// One folder or file of weights.
pub(super) struct Link {
    pub folder: PathBuf,
    pub main: Tensors,
    pub shards: Vec<Shard>,
    pub files: Vec<FileRecord>,
}

pub(super) enum About {
    Model(Box<Inference>),
    Checkpoint(Box<(State, TrainerDesc)>),
    Safetensors,
    Paddle,
}

impl SavedModel {
    /// Opens a model folder, a checkpoint, the newest of a folder of checkpoints, a safetensors
    /// file, or PaddlePaddle's parameter files. It reads no weights yet.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let entries = path
            .metadata()
            .map_err(|error| Error::config(error.to_string()))
            .cannot("read", path)?;
        let has = |name: &str| path.join(name).exists();
        let plain = |main: Tensors, about: About| {
            let link =
                Link { folder: path.to_owned(), main, shards: Vec::new(), files: Vec::new() };
            Self { path: path.to_owned(), links: vec![link], about }
        };
        if has(DESCRIPTION) {
            return Self::open_model(path);
        } else if has(STATE) || (has(MANIFEST) && has(WEIGHTS)) {
            return Self::open_checkpoint(path);
        } else if let Some(newest) = Shelf(path.to_owned()).list()?.pop() {
            return Self::open_checkpoint(&newest);
        } else if let Some(tensors) = paddle::open(path)? {
            return Ok(plain(tensors, About::Paddle));
        } else if !entries.is_dir() {
            return Ok(plain(Tensors::open(path)?, About::Safetensors));
        }
        let inner = ["model", "checkpoints"].into_iter().filter(|name| has(name));
        let inner: Vec<String> = inner.map(|name| path.join(name).display().to_string()).collect();
        let advice = if inner.is_empty() {
            String::new()
        } else {
            format!("; did you mean {}?", inner.join(" or "))
        };
        Err(Error::config(format!(
            "{} holds no {DESCRIPTION}, no checkpoint and none of PaddlePaddle's parameters{advice}",
            path.display()
        )))
    }

    fn open_model(folder: &Path) -> Result<Self> {
        let path = folder.join(DESCRIPTION);
        let read = || {
            let table: toml::Table = fs::read_to_string(&path)?.parse().map_err(damaged)?;
            check_version(table.get("format_version").and_then(toml::Value::as_integer))?;
            from_table::<Description>(table).map_err(damaged)
        };
        let Description { manifest, shards, inference } = read().cannot("read", &path)?;
        let links = vec![Link::open(folder, manifest, shards)?];
        Ok(Self { path: folder.to_owned(), links, about: About::Model(Box::new(inference)) })
    }

    pub(crate) fn open_checkpoint(folder: &Path) -> Result<Self> {
        let (link, mut state) = Link::open_checkpoint(folder)?;
        let path = folder.join(CONFIG);
        let read = || {
            from_table::<TrainerDesc>(fs::read_to_string(&path)?.parse().map_err(damaged)?)
                .map_err(damaged)
        };
        let mut desc = read().cannot("read", &path)?;
        desc.trainer.seed = state.seed;
        if let Some(progress) = &mut state.progress {
            let metrics = Tensors::open(&folder.join(METRICS))?;
            progress.so_far.stats =
                metrics.get(METRIC_WORDS, IDS)?.map_or(Ok(Vec::new()), |words| words.read_all())?;
        }
        let (mut links, mut base, mut ids) = (vec![link], state.base.clone(), vec![state.id]);
        while let Some((way, id)) = base {
            let (delta, path) = (&links[0].folder, links[0].folder.join(way));
            let needed = |error: Error| {
                error.context(format!("{} is a delta, and needs its base", delta.display()))
            };
            let path = path.canonicalize().cannot("read", &path).map_err(needed)?;
            let (link, earlier) = Link::open_checkpoint(&path).map_err(needed)?;
            if earlier.id != id || ids.contains(&id) {
                return Err(needed(Error::data(format!("{} has been replaced", path.display()))));
            }
            links.insert(0, link);
            ids.push(id);
            base = earlier.base;
        }
        Ok(Self {
            path: folder.to_owned(),
            links,
            about: About::Checkpoint(Box::new((state, desc))),
        })
    }

    /// The folder or file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The updates that a checkpoint's weights have had.
    pub fn step(&self) -> Option<u64> {
        self.state().map(|state| state.updates)
    }

    /// Reads every file, and fails on one whose checksum is not the manifest's.
    pub fn verify(&self) -> Result<()> {
        self.verify_share(0, 1)
    }

    /// Each rank reads its share of the files, and all get the same outcome.
    pub(crate) fn open_together(
        open: impl FnOnce() -> Result<Self>,
        group: &Group,
    ) -> Result<Result<Self>> {
        let own =
            open().and_then(|saved| saved.verify_share(group.rank(), group.size()).map(|()| saved));
        let problem = own.as_ref().err().map_or(Vec::new(), |error| {
            format!("{}{error}", u8::from(error.kind() == ErrorKind::Config)).into_bytes()
        });
        let all = group.exchange("the checking of saved files", |_| problem.clone().into())?;
        Ok(match all.iter().position(|problem| !problem.is_empty()) {
            Some(rank) if rank != group.rank() => {
                let kind = if all[rank][0] == b'1' { ErrorKind::Config } else { ErrorKind::Data };
                Err(Error::new(
                    kind,
                    format!("on rank {rank}, {}", String::from_utf8_lossy(&all[rank][1..])),
                ))
            }
            _ => own,
        })
    }

    fn verify_share(&self, rank: usize, ranks: usize) -> Result<()> {
        let files = self
            .links
            .iter()
            .flat_map(|link| link.files.iter().map(move |file| (&link.folder, file)));
        let files: Vec<_> = files.skip(rank).step_by(ranks).collect();
        let (threads, files) = (file_threads(files.len()), &files);
        let verify = |first: usize| {
            move || {
                files[first..]
                    .iter()
                    .step_by(threads)
                    .try_for_each(|(folder, file)| file.verify(folder))
            }
        };
        run_scoped(&Cancel::default(), "checksums", (0..threads).map(verify))
    }

    pub(super) fn state(&self) -> Option<&State> {
        if let About::Checkpoint(checkpoint) = &self.about { Some(&checkpoint.0) } else { None }
    }

    /// Of a checkpoint, its run's description and how far that had come.
    pub(crate) fn run(&self) -> Option<(&TrainerDesc, Option<&Progress>)> {
        let About::Checkpoint(checkpoint) = &self.about else { return None };
        Some((&checkpoint.1, checkpoint.0.progress.as_ref()))
    }

    /// Its own folder, and those of the checkpoints that it is a delta on.
    pub(crate) fn folders(&self) -> impl Iterator<Item = &Path> {
        self.links.iter().map(|link| link.folder.as_path())
    }

    /// The model as it is needed for scoring, with other `outputs` if any are given.
    pub(crate) fn inference(&self, outputs: &[String]) -> Result<Inference> {
        match &self.about {
            About::Model(inference) => inference.pruned(outputs),
            About::Checkpoint(checkpoint) => Inference::of(&checkpoint.1, outputs),
            _ => Err(Error::config(format!(
                "{} holds only weights, with no description of their model; train or infer with trainer.init_from",
                self.path.display()
            ))),
        }
    }
}

impl Link {
    fn open(folder: &Path, manifest: Manifest, shards: Vec<Shard>) -> Result<Self> {
        let mut names = manifest
            .files
            .iter()
            .map(|file| &file.name)
            .chain(shards.iter().map(|shard| &shard.file));
        if let Some(name) = names.find(|name| name.contains('/')) {
            return Err(Error::data(format!(
                "{} lists {name}, which is outside it",
                folder.display()
            )));
        }
        Ok(Self {
            folder: folder.to_owned(),
            main: Tensors::open(&folder.join(WEIGHTS))?,
            shards,
            files: manifest.files,
        })
    }

    /// Its small files are verified before they are believed.
    fn open_checkpoint(folder: &Path) -> Result<(Self, State)> {
        let path = folder.join(MANIFEST);
        let read = || {
            let json: serde_json::Value =
                serde_json::from_slice(&fs::read(&path)?).map_err(damaged)?;
            check_version(json["format_version"].as_i64())?;
            serde_json::from_value::<Manifest>(json).map_err(damaged)
        };
        let manifest = read().cannot("read", &path)?;
        let listed = |name: &str| {
            let file = manifest.files.iter().find(|file| file.name == name);
            file.ok_or_else(|| {
                Error::data(format!("{} is damaged: it does not list {name}", path.display()))
            })
        };
        [STATE, CONFIG, METRICS].into_iter().try_for_each(|name| listed(name)?.verify(folder))?;
        let read = || {
            let state: State =
                serde_json::from_slice(&fs::read(folder.join(STATE))?).map_err(damaged)?;
            match state.progress.as_ref().is_none_or(Progress::is_possible) {
                true => Ok(state),
                false => Err(damaged("its counts do not add up")),
            }
        };
        let state = read().cannot("read", &folder.join(STATE))?;
        state
            .shards
            .iter()
            .map(|shard| shard.file.as_str())
            .chain([WEIGHTS])
            .try_for_each(|name| listed(name).map(drop))?;
        Ok((Self::open(folder, manifest, state.shards.clone())?, state))
    }
}

fn check_version(version: Option<i64>) -> Result<()> {
    match version {
        Some(version) if version > FORMAT_VERSION.into() => Err(Error::config(format!(
            "it has format version {version}, and this oxteam reads up to {FORMAT_VERSION}; upgrade oxteam"
        ))),
        Some(1..) => Ok(()),
        _ => Err(Error::data("it has no format version")),
    }
}

fn damaged(error: impl std::fmt::Display) -> Error {
    Error::data(error.to_string())
}
