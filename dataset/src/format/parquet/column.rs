//! One leaf column of a Parquet file, decoded.

use std::ops::Range;

use parquet::basic::{ConvertedType, LogicalType};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

#[derive(Clone, Copy)]
pub(crate) enum Scalar<'a> {
    Null,
    Signed(i64),
    Unsigned(u64),
    Single(f32),
    Double(f64),
    Text(&'a [u8]),
}

enum Values {
    Signed(Vec<i64>),
    Unsigned(Vec<u64>),
    Single(Vec<f32>),
    Double(Vec<f64>),
    Text(Vec<ByteArray>),
}

const NULL: u32 = u32::MAX;

pub(crate) struct Column {
    /// Those that are not null.
    values: Values,
    /// For each item, its place among the values, or `NULL`. Empty if none is null.
    places: Vec<u32>,
    /// In a column of lists, where each row's items start, and where one more would.
    starts: Vec<u32>,
}

impl Column {
    /// Decodes the next `rows` rows.
    pub fn read(reader: &mut ColumnReader, leaf: &ColumnDescriptor, rows: usize) -> Result<Self> {
        use ConvertedType::{DECIMAL, UINT_8, UINT_16, UINT_32, UINT_64};
        let mut levels = Levels { leaf, rows, definitions: Vec::new(), repetitions: Vec::new() };
        let kind = leaf.converted_type();
        let decimals = |unscaled: Vec<i128>| {
            Values::Text(unscaled.into_iter().map(|n| decimal(n, leaf.type_scale())).collect())
        };
        let integers = |signed: Vec<i64>, mask: u64| match kind {
            DECIMAL => decimals(signed.into_iter().map(i128::from).collect()),
            UINT_8 | UINT_16 | UINT_32 | UINT_64 => {
                Values::Unsigned(signed.into_iter().map(|n| n.cast_unsigned() & mask).collect())
            }
            _ => Values::Signed(signed),
        };
        let bytes = |arrays: Vec<ByteArray>| match leaf.logical_type_ref() {
            _ if kind == DECIMAL => {
                arrays.iter().map(|it| big_endian(it.data())).collect::<Result<_>>().map(decimals)
            }
            Some(LogicalType::Float16) => {
                Ok(Values::Single(arrays.iter().map(|it| half_float(it.data())).collect()))
            }
            _ => Ok(Values::Text(arrays)),
        };
        let values = match reader {
            ColumnReader::BoolColumnReader(reader) => {
                Values::Signed(levels.read(reader, i64::from)?)
            }
            ColumnReader::Int32ColumnReader(reader) => {
                integers(levels.read(reader, i64::from)?, u32::MAX.into())
            }
            ColumnReader::Int64ColumnReader(reader) => {
                integers(levels.read(reader, |n| n)?, u64::MAX)
            }
            ColumnReader::Int96ColumnReader(reader) => {
                Values::Signed(levels.read(reader, |time| time.to_nanos())?)
            }
            ColumnReader::FloatColumnReader(reader) => Values::Single(levels.read(reader, |x| x)?),
            ColumnReader::DoubleColumnReader(reader) => Values::Double(levels.read(reader, |x| x)?),
            ColumnReader::ByteArrayColumnReader(reader) => {
                bytes(levels.read(reader, |text| text)?)?
            }
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                bytes(levels.read(reader, ByteArray::from)?)?
            }
        };
        let (places, starts) = levels.into_shape()?;
        Ok(Self { values, places, starts })
    }

    /// A row's one value or, with lists within lists flattened, all of them.
    #[inline(always)]
    pub fn row(&self, row: usize) -> impl Iterator<Item = Scalar<'_>> {
        self.items(row).map(|item| self.item(item))
    }

    pub fn is_list(&self) -> bool {
        !self.starts.is_empty()
    }

    /// A row's value; in a column of lists, null.
    #[inline(always)]
    pub fn single(&self, row: usize) -> Scalar<'_> {
        if self.is_list() { Scalar::Null } else { self.item(row) }
    }

    #[inline(always)]
    fn item(&self, item: usize) -> Scalar<'_> {
        let place = self.places.get(item).map_or(item, |place| *place as usize);
        match &self.values {
            Values::Signed(values) => values.get(place).copied().map(Scalar::Signed),
            Values::Unsigned(values) => values.get(place).copied().map(Scalar::Unsigned),
            Values::Single(values) => values.get(place).copied().map(Scalar::Single),
            Values::Double(values) => values.get(place).copied().map(Scalar::Double),
            Values::Text(values) => values.get(place).map(|text| Scalar::Text(text.data())),
        }
        .unwrap_or(Scalar::Null)
    }

    /// About the bytes that it holds.
    pub fn size(&self) -> usize {
        match &self.values {
            Values::Signed(values) => 8 * values.len(),
            Values::Unsigned(values) => 8 * values.len(),
            Values::Single(values) => 4 * values.len(),
            Values::Double(values) => 8 * values.len(),
            Values::Text(values) => {
                values.iter().map(|text| size_of::<ByteArray>() + text.len()).sum()
            }
        }
    }

    #[inline(always)]
    fn items(&self, row: usize) -> Range<usize> {
        match self.starts.get(row..row + 2) {
            Some(&[start, end]) => start as usize..end as usize,
            _ => row..row + 1,
        }
    }
}

/// Parquet's record of nulls and of list boundaries.
struct Levels<'a> {
    leaf: &'a ColumnDescriptor,
    rows: usize,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
}

impl Levels<'_> {
    fn read<T: DataType, V>(
        &mut self,
        reader: &mut ColumnReaderImpl<T>,
        convert: impl Fn(T::T) -> V,
    ) -> Result<Vec<V>> {
        let mut values = Vec::new();
        let (rows, ..) = reader.read_records(
            self.rows,
            Some(&mut self.definitions),
            Some(&mut self.repetitions),
            &mut values,
        )?;
        if rows < self.rows {
            return Err(self.damaged());
        }
        Ok(values.into_iter().map(convert).collect())
    }

    /// The `places` and the `starts` of a column.
    fn into_shape(self) -> Result<(Vec<u32>, Vec<u32>)> {
        let (present, in_a_list) =
            (self.leaf.max_def_level(), self.leaf.repeated_ancestor_def_level());
        let is_list = self.leaf.max_rep_level() > 0;
        let (mut places, mut starts, mut next) = (Vec::new(), Vec::new(), 0);
        if !is_list && self.definitions.iter().fold(true, |all, level| all & (*level == present)) {
            return Ok((places, starts));
        }
        for (index, level) in self.definitions.iter().enumerate() {
            if self.repetitions.get(index) == Some(&0) {
                starts.push(places.len() as u32);
            }
            // A lower level is a list that is empty or null.
            if *level >= in_a_list {
                places.push(if *level == present { next } else { NULL });
                next += u32::from(*level == present);
            }
        }
        if is_list && starts.len() != self.rows {
            return Err(self.damaged());
        }
        starts.extend(is_list.then_some(places.len() as u32));
        Ok((places, starts))
    }

    fn damaged(&self) -> ParquetError {
        ParquetError::General(format!(
            "column {} lacks rows that the file says it has",
            self.leaf.path()
        ))
    }
}

fn decimal(unscaled: i128, scale: i32) -> ByteArray {
    let scale = scale.clamp(0, 80) as usize;
    let digits = format!("{:0width$}", unscaled.unsigned_abs(), width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    let text = format!(
        "{}{whole}.{}",
        if unscaled < 0 { "-" } else { "" },
        fraction.trim_end_matches('0')
    );
    text.trim_end_matches('.').into()
}

/// A two's complement number, its most significant byte first.
fn big_endian(bytes: &[u8]) -> Result<i128> {
    let sign = -i128::from(bytes.first().is_some_and(|first| *first >= 0x80));
    let number = bytes
        .iter()
        .try_fold(sign, |number: i128, byte| Some(number.checked_mul(256)? | i128::from(*byte)));
    number.ok_or_else(|| ParquetError::General("a decimal has more than 38 digits".to_owned()))
}

fn half_float(bytes: &[u8]) -> f32 {
    bytes.try_into().map_or(f32::NAN, |bytes| half::f16::from_le_bytes(bytes).to_f32())
}
