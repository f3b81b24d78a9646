//! A table's rows in a file: as floats, in half precision, or as bytes with a scale for each row.

use std::ops::Range;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use oxteam_base::{Error, ErrorKind, Result};
use safetensors::Dtype;

use super::tensor_file::{FLOATS, StoredTensor, TensorFile, TensorWriter};
use crate::config::RowType;

fn scale_name(weights: &str) -> String {
    format!("{weights}@scale")
}

impl RowType {
    /// The type for rows of this width. A scale would make a narrow row larger than half precision does.
    pub(super) fn for_dim(self, dim: usize) -> Self {
        if self == Self::Int8 && dim <= 4 { Self::F16 } else { self }
    }

    /// The tensors that hold so many rows under this name.
    pub(super) fn tensors(
        self,
        name: &str,
        [rows, dim]: [usize; 2],
    ) -> Vec<(String, Dtype, Vec<usize>)> {
        let weights = |dtype| (name.to_owned(), dtype, vec![rows, dim]);
        match self {
            Self::F32 => vec![weights(Dtype::F32)],
            Self::F16 => vec![weights(Dtype::F16)],
            Self::Int8 => vec![weights(Dtype::I8), (scale_name(name), Dtype::F32, vec![rows, 1])],
        }
    }

    /// A row's bytes depend on that row alone, so a delta has the same as a full save.
    pub(super) fn append(
        self,
        file: &mut TensorWriter,
        name: &str,
        rows: &[f32],
        dim: usize,
    ) -> Result<()> {
        match self {
            Self::F32 => file.append(name, rows),
            Self::F16 => {
                let mut halves = vec![f16::ZERO; rows.len()];
                halves.convert_from_f32_slice(rows);
                if halves.iter().fold(false, |any, half| any | half.is_infinite()) {
                    let problem = format!(
                        "`{name}` has a weight beyond 65,504, which half precision cannot hold; set follow.publish.precision = \"f32\""
                    );
                    return Err(Error::new(ErrorKind::Numeric, problem));
                }
                file.append(name, halves.reinterpret_cast())
            }
            Self::Int8 => {
                let largest = |row: &[f32]| row.iter().fold(0.0, |most, x| x.abs().max(most));
                let scales = Vec::from_iter(rows.chunks(dim).map(|row| largest(row) / 127.0));
                let mut bytes = Vec::with_capacity(rows.len());
                for (row, scale) in rows.chunks(dim).zip(&scales) {
                    // In a row of zeros this casts NaN, which gives 0.
                    bytes.extend(row.iter().map(|x| (x / scale).round() as i8));
                }
                file.append(name, &bytes).and_then(|()| file.append(&scale_name(name), &scales))
            }
        }
    }
}

/// A tensor of rows, of any of those types.
#[derive(Clone, Copy)]
pub(super) struct EncodedRows<'a> {
    pub weights: &'a StoredTensor,
    scales: Option<&'a StoredTensor>,
}

impl<'a> EncodedRows<'a> {
    pub fn find(file: &'a TensorFile, name: &str) -> Result<Option<Self>> {
        let rows = file.by_name.get(name).and_then(|it| it.shape.first());
        let scales = file
            .get(&scale_name(name), FLOATS)?
            .filter(|it| rows.is_some_and(|rows| it.shape == [*rows, 1]));
        let dtypes: &[Dtype] =
            if scales.is_some() { &[Dtype::I8] } else { &[Dtype::F32, Dtype::F16] };
        Ok(file.get(name, dtypes)?.map(|weights| Self { weights, scales }))
    }

    /// The caller has checked that it has two dimensions.
    pub fn read_into(self, rows: Range<usize>, floats: &mut Vec<f32>) -> Result<()> {
        let dim = self.weights.shape[1];
        let elements = rows.start * dim..rows.end * dim;
        if let Some(scales) = self.scales {
            let bytes: Vec<i8> = self.weights.read(elements)?;
            floats.clear();
            for (row, scale) in bytes.chunks(dim.max(1)).zip(scales.read::<f32>(rows)?) {
                floats.extend(row.iter().map(|byte| f32::from(*byte) * scale));
            }
        } else if self.weights.dtype == Dtype::F16 {
            floats.resize(elements.len(), 0.0);
            self.weights
                .read::<u16>(elements)?
                .reinterpret_cast::<f16>()
                .convert_to_f32_slice(floats);
        } else {
            self.weights.read_into(elements, floats)?;
        }
        Ok(())
    }
}
