//! The files of weights of one save: a model, a full checkpoint or a delta.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use oxteam_base::{Error, IoContext, Result};

use super::format::{
    COMPRESSED_INPUTS, INPUTS, REMOVED, ShardFile, WEIGHTS, from_compressed_json, is_side_file,
    too_new,
};
use super::pinned::PinnedFile;
use super::tensor_file::{FileRecord, IDS, StoredTensor, TensorFile};
use super::{InputProfiles, Storage};

/// The most shards that one model keeps open, which is well below the usual limit of 1,024 files.
pub(super) const HELD_SHARDS: usize = 256;

pub(super) struct WeightSet {
    pub folder: PathBuf,
    pub main: TensorFile,
    pub shards: Vec<ShardFile>,
    /// The files of weights, the side tables and `inputs.json`, by name.
    pub files: BTreeMap<String, WeightFile>,
}

pub(super) struct WeightFile {
    file: PinnedFile,
    record: Option<FileRecord>,
    verified: OnceLock<()>,
}

impl WeightFile {
    pub fn verify(&self) -> Result<()> {
        if let Some(record) = &self.record {
            record.verify(&self.file)?;
        }
        self.verified.get_or_init(|| ());
        Ok(())
    }

    pub fn verify_once(&self) -> Result<()> {
        if self.verified.get().is_some() { Ok(()) } else { self.verify() }
    }
}

impl WeightSet {
    /// Keeps up to `held` shards open, and subtracts their number from it.
    pub fn open(
        folder: &Path,
        records: Vec<FileRecord>,
        shards: Vec<ShardFile>,
        held: &mut usize,
        storage: &Storage,
    ) -> Result<Self> {
        let unlisted = shards.iter().map(|shard| shard.file.as_str()).chain([WEIGHTS]);
        let mut names: BTreeMap<String, Option<FileRecord>> =
            unlisted.map(|name| (name.to_owned(), None)).collect();
        names.extend(records.into_iter().map(|record| (record.name.clone(), Some(record))));
        let mut files = BTreeMap::new();
        for (name, record) in names {
            if name.contains('/') {
                let problem = format!("{} lists {name}, which is outside it", folder.display());
                return Err(Error::data(problem));
            }
            let file = PinnedFile::anywhere(
                folder.join(&name),
                name == WEIGHTS || is_side_file(&name) || *held > 0,
                storage,
            )?;
            *held = held.saturating_sub(usize::from(name != WEIGHTS));
            files.insert(name, WeightFile { file, record, verified: OnceLock::new() });
        }
        let main = TensorFile::of(&files[WEIGHTS].file)?;
        Ok(Self { folder: folder.to_owned(), main, shards, files })
    }

    /// Another system's weights, which have no shards and no checksums.
    pub fn unlisted(path: &Path, main: TensorFile) -> Self {
        Self { folder: path.to_owned(), main, shards: Vec::new(), files: BTreeMap::new() }
    }

    pub fn inputs(&self) -> Result<InputProfiles> {
        if let Some((path, bytes)) = self.small_file(COMPRESSED_INPUTS)? {
            return from_compressed_json(&bytes).cannot("read", path);
        }
        let Some((path, bytes)) = self.small_file(INPUTS)? else {
            return Ok(InputProfiles::default());
        };
        serde_json::from_slice(&bytes).map_err(too_new).cannot("read", path)
    }

    /// The ids that a published delta removes from a table, ascending.
    pub fn removed(&self, table: &str) -> Result<Vec<u64>> {
        let Some(stored) = self.files.get(REMOVED) else { return Ok(Vec::new()) };
        stored.verify_once()?;
        let file = TensorFile::of(&stored.file)?;
        let mut ids = file.get(table, IDS)?.map_or(Ok(Vec::new()), StoredTensor::read_all)?;
        ids.sort_unstable();
        Ok(ids)
    }

    /// The path and the verified bytes of a file, if this save has it.
    pub fn small_file(&self, name: &str) -> Result<Option<(&Path, Vec<u8>)>> {
        let Some(stored) = self.files.get(name) else { return Ok(None) };
        stored.verify()?;
        let (path, file) = (&stored.file.path, stored.file.open()?);
        // A positional read, since threads may share the open file.
        let mut bytes = vec![0; file.metadata().cannot("read", path)?.len() as usize];
        file.read_exact_at(&mut bytes, 0).cannot("read", path)?;
        Ok(Some((path, bytes)))
    }

    pub fn shard(&self, shard: &ShardFile) -> Result<TensorFile> {
        TensorFile::of(&self.files[&shard.file].file)
    }

    /// Verifies the files that may hold a table's rows, unless that has been done.
    pub fn verify_table(&self, table: &str) -> Result<()> {
        let shards = self.shards.iter().filter(|shard| shard.table == table);
        let names = shards.map(|shard| shard.file.as_str()).chain([WEIGHTS]);
        names.filter_map(|name| self.files.get(name)).try_for_each(WeightFile::verify_once)
    }
}
