//! Safetensors files, streamed so that no tensor need be in memory whole.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use oxteam_base::IoContext;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{Error, Result};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are stored as they lie in memory");

/// The format's own limit on the header.
const MAX_HEADER: u64 = 100_000_000;

/// Gives a tensor's bytes, in order, to its argument.
type Producer<'a> = Box<dyn Fn(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> + 'a>;

pub(super) struct Entry<'a> {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub produce: Producer<'a>,
}

/// Writes and syncs a file.
pub(super) fn write(path: &Path, mut entries: Vec<Entry<'_>>) -> Result<()> {
    // Wider elements first, so that every tensor is aligned for readers that map the file.
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.dtype.bitsize()));
    let mut end = 0;
    let infos = entries.iter().map(|Entry { name, dtype, shape, .. }| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (
            name.clone(),
            TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets: (start, end) },
        )
    });
    let metadata =
        Metadata::new(None, infos.collect()).map_err(Error::other).cannot("write", path)?;
    let mut header = serde_json::to_vec(&metadata).map_err(Error::other).cannot("write", path)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = BufWriter::new(File::create(path).cannot("create", path)?);
    let mut put = |bytes: &[u8]| file.write_all(bytes).cannot("write", path);
    put(&(header.len() as u64).to_le_bytes())?;
    put(&header)?;
    entries.iter().try_for_each(|entry| (entry.produce)(&mut put))?;
    file.flush().and_then(|()| file.get_ref().sync_all()).cannot("write", path)
}

pub(super) struct TensorFile {
    pub path: PathBuf,
    file: File,
    metadata: Metadata,
    data_start: u64,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let damaged =
                |why: &str| Error::data(format!("it is not a whole safetensors file ({why})"));
            let mut file = File::open(path).map_err(|error| Error::config(error.to_string()))?;
            let (length, mut prefix) = (file.metadata()?.len(), [0; 8]);
            file.read_exact(&mut prefix).map_err(|_| damaged("it is too short"))?;
            let size = u64::from_le_bytes(prefix);
            if size > MAX_HEADER || 8 + size > length {
                return Err(damaged("the header does not fit in it"));
            }
            let mut header = vec![0; size as usize];
            file.read_exact(&mut header)?;
            let metadata: Metadata =
                serde_json::from_slice(&header).map_err(|error| damaged(&error.to_string()))?;
            if length - 8 - size != metadata.data_len() as u64 {
                return Err(damaged("its length is not the one that its header gives"));
            }
            Ok(Self { path: path.to_owned(), file, metadata, data_start: 8 + size })
        };
        open().cannot("read", path)
    }

    pub fn names(&self) -> Vec<String> {
        self.metadata.offset_keys()
    }

    /// The tensor's shape, or `None` if the file lacks it. Its type must be one of `dtypes`.
    pub fn shape(&self, name: &str, dtypes: &[Dtype]) -> Result<Option<&[usize]>> {
        let Some(info) = self.metadata.info(name) else { return Ok(None) };
        if !dtypes.contains(&info.dtype) {
            return Err(Error::config(format!(
                "`{name}` is {} in {}; convert it to {}",
                info.dtype,
                self.path.display(),
                dtypes[0]
            )));
        }
        Ok(Some(&info.shape))
    }

    /// Some elements of a tensor whose type and shape have been checked.
    pub fn read<T: Pod>(&self, name: &str, elements: std::ops::Range<usize>) -> Result<Vec<T>> {
        let start = self.metadata.info(name).map_or(0, |info| info.data_offsets.0)
            + elements.start * size_of::<T>();
        let mut values = vec![T::zeroed(); elements.len()];
        self.file
            .read_exact_at(bytemuck::cast_slice_mut(&mut values), self.data_start + start as u64)
            .cannot("read", &self.path)?;
        Ok(values)
    }
}
