//! Columns in memory, as Arrow's record batches.

use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_schema::SchemaRef;
use oxteam_base::{Error, Result};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::items::Reading;
use super::leaves::Leaf;
use crate::parse::parquet::Scalar;

/// A frame is hashed whole if it has at most so many cells, and else in evenly spaced pieces.
const HASHED_CELLS: usize = 1 << 25;
const PIECE_ROWS: usize = 4096;

/// Named columns in memory, which are read as the same data in a Parquet file would be.
///
/// It shares the buffers of its Arrow record batches, and so do its clones.
#[derive(Clone)]
pub struct DataFrame {
    schema: SchemaRef,
    batches: Arc<[RecordBatch]>,
}

oxteam_base::opaque_debug!(DataFrame);

impl DataFrame {
    /// Takes all batches of a reader, since a run may read them many times.
    pub fn from_reader(reader: impl RecordBatchReader) -> Result<Self> {
        let schema = reader.schema();
        let cannot_read = |error| Error::data(format!("cannot read the record batches: {error}"));
        let batches: Vec<_> = reader.collect::<Result<_, _>>().map_err(cannot_read)?;
        let columns = |schema: &SchemaRef| {
            Vec::from_iter(
                schema.fields().iter().map(|it| (it.name().clone(), it.data_type().clone())),
            )
        };
        let is_other = |it: &RecordBatch| {
            !Arc::ptr_eq(it.schema_ref(), &schema) && columns(it.schema_ref()) != columns(&schema)
        };
        match batches.iter().position(is_other) {
            None => Ok(Self { schema, batches: batches.into() }),
            Some(index) => Err(Error::data(format!(
                "record batch {} has other columns than the reader's schema; give all batches the same names and types",
                index + 1
            ))),
        }
    }

    /// A reader of its record batches.
    pub fn reader(&self) -> impl RecordBatchReader + Send + use<> {
        let batches = Arc::clone(&self.batches);
        let all = (0..batches.len()).map(move |index| Ok(batches[index].clone()));
        RecordBatchIterator::new(all, Arc::clone(&self.schema))
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    /// What stands for a file's size in the progress of a pass.
    pub(crate) fn bytes_per_row(&self) -> u64 {
        8 * self.schema.fields().len().max(1) as u64
    }

    /// A hash of the names and values. It does not depend on where record batches end, or on how
    /// wide or encoded the types are, which differs from one query or library to the next.
    pub(crate) fn hash(&self) -> u64 {
        let (leaves, rows) = (Leaf::all_of(&self.schema), self.rows());
        let stride = PIECE_ROWS * (rows * leaves.len()).div_ceil(HASHED_CELLS).max(1);
        let of_leaf = |all: u64, leaf: &Leaf| {
            let (mut hash, mut start) = (xxh3_64_with_seed(leaf.name.as_bytes(), all), 0);
            for batch in self.batches.iter() {
                let end = start + batch.num_rows();
                for piece in (start - start % stride..end).step_by(stride) {
                    let (first, last) = (piece.max(start), end.min(piece + PIECE_ROWS));
                    if first < last {
                        hash = add_rows(hash, leaf, batch, (first - start, last - first));
                    }
                }
                start = end;
            }
            hash
        };
        leaves.iter().fold(rows as u64, of_leaf)
    }
}

impl From<RecordBatch> for DataFrame {
    fn from(batch: RecordBatch) -> Self {
        Self { schema: batch.schema(), batches: Arc::new([batch]) }
    }
}

fn add_rows(mut hash: u64, leaf: &Leaf, batch: &RecordBatch, rows: (usize, usize)) -> u64 {
    // No slot can read a column that fails here.
    let Ok(column) = leaf.read(batch, rows, &mut Reading::default()) else { return hash };
    let mut add =
        |word: u64| hash = (hash.rotate_left(29) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    for row in 0..rows.1 {
        column.row(row).for_each(|value| match value {
            Scalar::Signed(whole) => add(whole.cast_unsigned()),
            Scalar::Unsigned(whole) => add(whole),
            Scalar::Single(x) => add(f64::from(x).to_bits()),
            Scalar::Double(x) => add(x.to_bits()),
            Scalar::Text(text) => add(xxh3_64(text)),
            Scalar::Null | Scalar::Pair(..) => add(0x6E75_6C6C_6E75_6C6C),
        });
        if leaf.is_list {
            add(0x656E_6473_656E_6473);
        }
    }
    hash
}
