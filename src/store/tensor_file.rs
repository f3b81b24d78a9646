//! Safetensors files, read and written in pieces so that no tensor need be in memory whole.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::Pod;
use oxteam_base::{Error, IoContext, Result};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::pinned::PinnedFile;

const _: () = assert!(cfg!(target_endian = "little"), "tensors are stored as they lie in memory");

/// The format's own limit on the header.
const MAX_HEADER: u64 = 100_000_000;
/// The one key of a header that does not name a tensor.
const METADATA: &str = "__metadata__";
pub(super) const FLOATS: &[Dtype] = &[Dtype::F32];
pub(super) const IDS: &[Dtype] = &[Dtype::U64, Dtype::I64];

/// What a manifest says of a file.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct FileRecord {
    pub name: String,
    pub bytes: u64,
    /// The XXH3-64 of its pieces' XXH3-64s. In a safetensors file the header and each tensor are
    /// pieces, since tensors are written side by side. Any other file is one piece.
    checksum: String,
}

impl FileRecord {
    fn new(path: &Path, bytes: u64, pieces: &[u64]) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Self { name, bytes, checksum: format!("{:016x}", xxh3_64(bytemuck::cast_slice(pieces))) }
    }

    /// Writes and syncs a small file.
    pub fn write(path: &Path, bytes: &[u8]) -> Result<Self> {
        let write = |file: File| file.write_all_at(bytes, 0).and_then(|()| file.sync_all());
        File::create(path).and_then(write).cannot("write", path)?;
        let mut borders = vec![0, bytes.len()];
        if path.extension().is_some_and(|ending| ending == "safetensors") {
            let (header, metadata) = SafeTensors::read_metadata(bytes).map_err(Error::other)?;
            borders.extend(metadata.tensors().values().map(|it| 8 + header + it.data_offsets.0));
        }
        borders.sort_unstable();
        let pieces: Vec<u64> = borders.windows(2).map(|it| xxh3_64(&bytes[it[0]..it[1]])).collect();
        Ok(Self::new(path, bytes.len() as u64, &pieces))
    }

    /// Fails unless the file is as it was written.
    pub fn verify(&self, pinned: &PinnedFile) -> Result<()> {
        let (path, file) = (&pinned.path, pinned.open()?);
        let damaged =
            |why: String| Err(Error::data(format!("{} is damaged: {why}", path.display())));
        let bytes = file.metadata().cannot("read", path)?.len();
        if bytes != self.bytes {
            return damaged(format!("it has {bytes} bytes, and had {}", self.bytes));
        }
        let mut borders = vec![0, bytes];
        if self.name.ends_with(".safetensors") {
            borders.extend(TensorFile::of(pinned)?.by_name.values().map(|tensor| tensor.offset));
        }
        borders.sort_unstable();
        let mut buffer = vec![0; 256 << 10];
        let hash = |piece: &[u64]| {
            let mut hash = Xxh3::new();
            for start in (piece[0]..piece[1]).step_by(buffer.len()) {
                let length = buffer.len().min((piece[1] - start) as usize);
                file.read_exact_at(&mut buffer[..length], start).cannot("read", path)?;
                hash.update(&buffer[..length]);
            }
            Ok(hash.digest())
        };
        let pieces: Vec<u64> = borders.windows(2).map(hash).collect::<Result<_>>()?;
        if Self::new(path, bytes, &pieces).checksum != self.checksum {
            return damaged("its checksum is not the one that was written".to_owned());
        }
        Ok(())
    }
}

/// A file whose tensors are filled in any order, each from its start.
pub(super) struct TensorWriter {
    path: PathBuf,
    file: File,
    header_hash: u64,
    /// Each tensor in the file's order: its name, the bytes still to be written, and its hash so
    /// far.
    tensors: Vec<(String, Range<u64>, Xxh3)>,
    bytes: u64,
}

impl TensorWriter {
    pub fn create(path: &Path, mut tensors: Vec<(String, Dtype, Vec<usize>)>) -> Result<Self> {
        check_names(tensors.iter().map(|(name, ..)| name.as_str()))?;
        // Wider elements first, so that every tensor is aligned for readers that map the file.
        tensors.sort_by_key(|(_, dtype, _)| std::cmp::Reverse(dtype.bitsize()));
        let mut end = 0;
        let place = |(name, dtype, shape): (String, Dtype, Vec<usize>)| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
        };
        let infos: Vec<_> = tensors.into_iter().map(place).collect();
        let metadata =
            Metadata::new(None, infos.clone()).map_err(Error::other).cannot("write", path)?;
        let mut json = serde_json::to_vec(&metadata).map_err(Error::other).cannot("write", path)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        let header = [&(json.len() as u64).to_le_bytes(), &json[..]].concat();

        let file = File::create(path).cannot("create", path)?;
        file.write_all_at(&header, 0).cannot("write", path)?;
        let at = |offset: usize| (header.len() + offset) as u64;
        let open = |(name, info): (String, TensorInfo)| {
            (name, at(info.data_offsets.0)..at(info.data_offsets.1), Xxh3::new())
        };
        let tensors = infos.into_iter().map(open).collect();
        let header_hash = xxh3_64(&header);
        Ok(Self { path: path.to_owned(), file, header_hash, tensors, bytes: at(end) })
    }

    pub fn append<T: Pod>(&mut self, name: &str, values: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let found = self.tensors.iter_mut().find(|(known, ..)| known == name);
        let (_, left, hash) = found.expect("the header lists every tensor");
        self.file.write_all_at(bytes, left.start).cannot("write", &self.path)?;
        left.start += bytes.len() as u64;
        hash.update(bytes);
        Ok(())
    }

    /// Syncs the file.
    pub fn finish(self) -> Result<FileRecord> {
        if let Some((name, ..)) = self.tensors.iter().find(|(_, left, _)| left.start != left.end) {
            return Err(Error::other(format!("`{name}` has changed its size while it was saved")));
        }
        self.file.sync_all().cannot("write", &self.path)?;
        let mut pieces = vec![self.header_hash];
        pieces.extend(self.tensors.iter().map(|(.., hash)| hash.digest()));
        Ok(FileRecord::new(&self.path, self.bytes, &pieces))
    }
}

/// Fails unless one file can hold tensors of these names.
pub(super) fn check_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let mut taken = BTreeSet::from([METADATA]);
    let Some(name) = names.into_iter().find(|name| !taken.insert(name)) else { return Ok(()) };
    let owner = if name == METADATA { "the safetensors format" } else { "another table" };
    Err(Error::config(format!(
        "`{name}` cannot be saved, as {owner} uses that name in the files; rename it"
    )))
}

/// A tensor's place in a file.
#[derive(Clone)]
pub(super) struct StoredTensor {
    pub path: Arc<Path>,
    /// `None` for PaddlePaddle's files, which are too many to keep open.
    pub file: Option<Arc<File>>,
    pub offset: u64,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl StoredTensor {
    /// Reads some of its elements. The caller has checked that they are of type `T`.
    pub fn read<T: Pod>(&self, elements: Range<usize>) -> Result<Vec<T>> {
        let mut values = Vec::new();
        self.read_into(elements, &mut values).map(|()| values)
    }

    pub fn read_into<T: Pod>(&self, elements: Range<usize>, values: &mut Vec<T>) -> Result<()> {
        values.resize(elements.len(), T::zeroed());
        let start = self.offset + (elements.start * size_of::<T>()) as u64;
        let file = self.file.clone().map_or_else(|| File::open(&self.path).map(Arc::new), Ok);
        file.and_then(|file| file.read_exact_at(bytemuck::cast_slice_mut(values), start))
            .cannot("read", &self.path)
    }

    pub fn read_all<T: Pod>(&self) -> Result<Vec<T>> {
        self.read(0..self.shape.iter().product())
    }
}

/// The tensors of a safetensors file, or of PaddlePaddle's files.
pub(super) struct TensorFile {
    pub path: PathBuf,
    pub by_name: BTreeMap<String, StoredTensor>,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read_header(path, Arc::new(File::open(path).cannot("read", path)?))
    }

    pub fn of(pinned: &PinnedFile) -> Result<Self> {
        Self::read_header(&pinned.path, pinned.open()?)
    }

    fn read_header(path: &Path, file: Arc<File>) -> Result<Self> {
        let open = || {
            let damaged =
                |why: &str| Error::data(format!("it is not a whole safetensors file ({why})"));
            let (length, mut prefix) = (file.metadata()?.len(), [0; 8]);
            if length < 8 {
                return Err(damaged("it is too short"));
            }
            file.read_exact_at(&mut prefix, 0)?;
            let size = u64::from_le_bytes(prefix);
            if size > MAX_HEADER || 8 + size > length {
                return Err(damaged("the header does not fit in it"));
            }
            let mut header = vec![0; size as usize];
            file.read_exact_at(&mut header, 8)?;
            let metadata: Metadata =
                serde_json::from_slice(&header).map_err(|error| damaged(&error.to_string()))?;
            if length - 8 - size != metadata.data_len() as u64 {
                return Err(damaged("its length is not the one that its header gives"));
            }
            let (shared, file): (Arc<Path>, _) = (path.into(), Some(file));
            let stored = |(name, info): (String, &TensorInfo)| {
                let (path, file, shape) = (Arc::clone(&shared), file.clone(), info.shape.clone());
                let offset = 8 + size + info.data_offsets.0 as u64;
                (name, StoredTensor { path, file, offset, dtype: info.dtype, shape })
            };
            let by_name = metadata.tensors().into_iter().map(stored).collect();
            Ok(Self { path: path.to_owned(), by_name })
        };
        open().cannot("read", path)
    }

    /// `None` if there is no such tensor. Its type must be one of `dtypes`.
    pub fn get(&self, name: &str, dtypes: &[Dtype]) -> Result<Option<&StoredTensor>> {
        let Some(tensor) = self.by_name.get(name) else { return Ok(None) };
        if dtypes.contains(&tensor.dtype) {
            return Ok(Some(tensor));
        }
        let (found, path, wanted) = (tensor.dtype, tensor.path.display(), dtypes[0]);
        Err(Error::config(format!("`{name}` is {found} in {path}; convert it to {wanted}")))
    }
}
