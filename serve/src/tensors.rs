//! The values of the Open Inference Protocol's tensors, as JSON and as bytes.

use std::str::FromStr;

use half::{bf16, f16};
use oxteam_base::{Error, Result, Texts};
use oxteam_dataset::{InputKind, Values};
use serde::{Deserialize, Serialize};

use crate::json::for_each_text;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Datatype {
    Bool,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Int8,
    Int16,
    Int32,
    Int64,
    Fp16,
    Bf16,
    Fp32,
    Fp64,
    Bytes,
}

impl Datatype {
    pub fn of_kind(kind: InputKind) -> Self {
        match kind {
            InputKind::Text => Self::Bytes,
            InputKind::Id => Self::Uint64,
            InputKind::Number => Self::Fp32,
        }
    }

    pub fn of_values(values: &Values) -> Self {
        match values {
            Values::Floats(_) => Self::Fp32,
            Values::Doubles(_) => Self::Fp64,
            Values::Ids(_) => Self::Uint64,
            Values::Texts(_) => Self::Bytes,
        }
    }

    /// Reads a tensor's `data`, which may be flat or nested.
    pub fn read_json(self, json: &str) -> Result<Values> {
        let mut texts = Texts::default();
        let mut push = |text: &str| {
            texts.push(text.as_bytes());
            Ok(())
        };
        match self {
            Self::Fp16 | Self::Bf16 | Self::Fp32 => numbers(json, f32::NAN).map(Values::Floats),
            Self::Fp64 => numbers(json, f64::NAN).map(Values::Doubles),
            _ => for_each_text(json, 0, &mut push).map(|()| Values::Texts(texts)),
        }
    }

    /// Reads a tensor of the binary extension, whose elements are little-endian and have no padding.
    pub fn read_bytes(self, bytes: &[u8]) -> Result<Values> {
        Ok(match self {
            Self::Bool => Values::Ids(elements(bytes, |[byte]| (byte != 0).into())?),
            Self::Uint8 => Values::Ids(elements(bytes, |it| u8::from_le_bytes(it).into())?),
            Self::Uint16 => Values::Ids(elements(bytes, |it| u16::from_le_bytes(it).into())?),
            Self::Uint32 => Values::Ids(elements(bytes, |it| u32::from_le_bytes(it).into())?),
            Self::Uint64 => Values::Ids(elements(bytes, u64::from_le_bytes)?),
            Self::Int8 => signed(elements(bytes, |it| i8::from_le_bytes(it).into())?),
            Self::Int16 => signed(elements(bytes, |it| i16::from_le_bytes(it).into())?),
            Self::Int32 => signed(elements(bytes, |it| i32::from_le_bytes(it).into())?),
            Self::Int64 => signed(elements(bytes, i64::from_le_bytes)?),
            Self::Fp16 => Values::Floats(elements(bytes, |it| f16::from_le_bytes(it).into())?),
            Self::Bf16 => Values::Floats(elements(bytes, |it| bf16::from_le_bytes(it).into())?),
            Self::Fp32 => Values::Floats(elements(bytes, f32::from_le_bytes)?),
            Self::Fp64 => Values::Doubles(elements(bytes, f64::from_le_bytes)?),
            Self::Bytes => Values::Texts(prefixed_texts(bytes).ok_or_else(|| {
                Error::data("its binary data ends within an element; each is a length of four bytes, and then that many bytes")
            })?),
        })
    }
}

fn numbers<T: FromStr + Copy>(json: &str, missing: T) -> Result<Vec<T>> {
    let mut numbers = Vec::new();
    for_each_text(json, 0, &mut |text| {
        let wrong = |_| {
            Error::data(format!(
                "expected a number, found {:?}",
                text.chars().take(40).collect::<String>()
            ))
        };
        numbers.push(if text.is_empty() { missing } else { text.parse().map_err(wrong)? });
        Ok(())
    })?;
    Ok(numbers)
}

fn elements<const N: usize, T>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Result<Vec<T>> {
    match bytes.as_chunks() {
        (whole, []) => Ok(whole.iter().copied().map(read).collect()),
        _ => Err(Error::data(format!(
            "its {} bytes are no whole number of elements of {N} bytes",
            bytes.len()
        ))),
    }
}

fn signed(numbers: Vec<i64>) -> Values {
    let ids = numbers.iter().map(|number| u64::try_from(*number)).collect::<Result<_, _>>();
    ids.map_or_else(|_| spelt(numbers), Values::Ids)
}

fn spelt(values: Vec<impl ToString>) -> Values {
    let mut texts = Texts::default();
    values.iter().for_each(|value| texts.push(value.to_string().as_bytes()));
    Values::Texts(texts)
}

fn prefixed_texts(mut bytes: &[u8]) -> Option<Texts> {
    let mut texts = Texts { bytes: Vec::with_capacity(bytes.len()), ends: Vec::new() };
    while !bytes.is_empty() {
        let (length, rest) = bytes.split_first_chunk()?;
        let text;
        (text, bytes) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        texts.push(text);
    }
    Some(texts)
}

/// The number of values, and the bytes that they take.
pub fn size_of_values(values: &Values) -> (usize, usize) {
    match values {
        Values::Floats(floats) => (floats.len(), 4 * floats.len()),
        Values::Doubles(doubles) => (doubles.len(), 8 * doubles.len()),
        Values::Ids(ids) => (ids.len(), 8 * ids.len()),
        Values::Texts(texts) => (texts.ends.len(), 8 * texts.ends.len() + texts.bytes.len()),
    }
}

/// Writes a value, or for `None` the one that pads a short row.
pub fn write_bytes(out: &mut Vec<u8>, values: &Values, at: Option<usize>) {
    match values {
        Values::Floats(floats) => out.extend(at.map_or(0.0, |at| floats[at]).to_le_bytes()),
        Values::Doubles(doubles) => out.extend(at.map_or(0.0, |at| doubles[at]).to_le_bytes()),
        Values::Ids(ids) => out.extend(at.map_or(0, |at| ids[at]).to_le_bytes()),
        Values::Texts(texts) => {
            let text = at.map_or(&[][..], |at| texts.get(at));
            out.extend((text.len() as u32).to_le_bytes());
            out.extend(text);
        }
    }
}
