//! One tensor as PaddlePaddle stores it: a version, its LoD, another version, a protobuf
//! description, and the elements. A combined file is such records back to back.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use oxteam_base::{Error, Result};
use prost::Message;
use safetensors::Dtype;

use crate::store::tensor_file::StoredTensor;

/// `VarType.Type`'s codes.
const TYPES: [(i32, Dtype); 10] = [
    (0, Dtype::BOOL),
    (1, Dtype::I16),
    (2, Dtype::I32),
    (3, Dtype::I64),
    (4, Dtype::F16),
    (5, Dtype::F32),
    (6, Dtype::F64),
    (20, Dtype::U8),
    (21, Dtype::I8),
    (22, Dtype::BF16),
];

#[derive(Message)]
struct TensorDesc {
    #[prost(int32, required, tag = "1")]
    data_type: i32,
    #[prost(int64, repeated, packed = "false", tag = "2")]
    dims: Vec<i64>,
}

/// The bytes of a record that come before its elements.
pub(super) fn header(dtype: Dtype, shape: &[usize]) -> Vec<u8> {
    let data_type = TYPES.iter().find(|(_, known)| *known == dtype).map_or(0, |(code, _)| *code);
    let desc = TensorDesc { data_type, dims: shape.iter().map(|size| *size as i64).collect() }
        .encode_to_vec();
    [&[0; 16][..], &(desc.len() as u32).to_le_bytes(), &desc].concat()
}

/// The file's records, or none if it does not start like a record.
pub(super) fn read_all(path: &Path) -> Result<Vec<StoredTensor>> {
    let (mut file, shared): (_, Arc<Path>) = (BufReader::new(File::open(path)?), path.into());
    let (length, mut records) = (file.get_ref().metadata()?.len(), Vec::new());
    if !number::<4>(&mut file).is_ok_and(|version| version == 0) {
        return Ok(records);
    }
    loop {
        let (dtype, shape, bytes) = read_header(&mut file, length)?;
        let offset = file.stream_position()?;
        records.push(StoredTensor { path: Arc::clone(&shared), file: None, offset, dtype, shape });
        if skip(&mut file, bytes, length)? == length {
            return Ok(records);
        }
        require(number::<4>(&mut file)? == 0, "a record has an unknown version")?;
    }
}

/// What follows the first version: the type, the shape, and the bytes of the elements.
fn read_header(file: &mut BufReader<File>, length: u64) -> Result<(Dtype, Vec<usize>, u64)> {
    for _ in 0..number::<8>(file)? {
        let level = number::<8>(file)?;
        skip(file, level, length)?;
    }
    require(number::<4>(file)? == 0, "a tensor has an unknown version")?;
    let (size, mut bytes) = (number::<4>(file)?, Vec::new());
    file.take(size.min(1 << 12)).read_to_end(&mut bytes)?;
    let unreadable = "a tensor's description cannot be read";
    require(bytes.len() as u64 == size, unreadable)?;
    let desc = TensorDesc::decode(&bytes[..]).map_err(|_| damaged(unreadable))?;
    let known = TYPES.into_iter().find(|(code, _)| *code == desc.data_type);
    let (_, dtype) = known.ok_or_else(|| damaged("a tensor has an unknown type"))?;
    let size = desc.dims.iter().try_fold(dtype.bitsize() as u64 / 8, |size, dim| {
        size.checked_mul((*dim).try_into().ok()?)
    });
    let size = size.ok_or_else(|| damaged("a tensor has an impossible shape"))?;
    Ok((dtype, desc.dims.iter().map(|dim| *dim as usize).collect(), size))
}

fn number<const BYTES: usize>(file: &mut impl Read) -> Result<u64> {
    let mut bytes = [0; 8];
    file.read_exact(&mut bytes[..BYTES]).map_err(|_| damaged("it ends early"))?;
    Ok(u64::from_le_bytes(bytes))
}

/// Returns the new position.
fn skip(file: &mut BufReader<File>, bytes: u64, length: u64) -> Result<u64> {
    let end = file.stream_position()?.saturating_add(bytes);
    require(end <= length, "it ends early")?;
    Ok(file.seek_relative(bytes as i64).map(|()| end)?)
}

fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(damaged(otherwise)) }
}

fn damaged(why: &str) -> Error {
    Error::data(format!("it is not a whole file of PaddlePaddle's parameters ({why})"))
}
