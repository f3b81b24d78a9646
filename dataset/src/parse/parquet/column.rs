//! One leaf column of a Parquet or Arrow file, decoded.

use std::ops::Range;
use std::sync::Arc;

use parquet::basic::{ConvertedType, LogicalType};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

use super::dictionary::{Dictionary, NO_ID};
use super::typed::{Ticks, spell_int96, spell_uuid};
use crate::parse::arrow::Strings;

#[derive(Clone, Copy)]
pub(crate) enum Scalar<'a> {
    Null,
    Signed(i64),
    Unsigned(u64),
    Single(f32),
    Double(f64),
    Text(&'a [u8]),
    /// An index of a sparse vector, and its value.
    Pair(u64, f64),
}

pub(crate) enum Values {
    Signed(Vec<i64>),
    Unsigned(Vec<u64>),
    Single(Vec<f32>),
    Double(Vec<f64>),
    Text(Vec<ByteArray>),
    /// Unlike the others, these have a place for each null too.
    Strings(Strings),
    Pairs(Vec<(u64, f64)>),
    Indices(Vec<u32>, Arc<Dictionary>),
}

pub(crate) const NULL: u32 = u32::MAX;

pub(crate) struct Column {
    /// The values that are not null.
    values: Values,
    /// For each item, its index among the values, or `NULL`. Empty if no item is null.
    places: Vec<u32>,
    /// In a column of lists, where each row's items start, and then where the last row's end.
    starts: Vec<u32>,
}

impl Column {
    pub fn new(values: Values, places: Vec<u32>, starts: Vec<u32>) -> Self {
        Self { values, places, starts }
    }

    /// The same text in each row.
    pub fn constant(text: &[u8], rows: usize) -> Self {
        Self::new(Values::Text(vec![ByteArray::from(text); rows]), Vec::new(), Vec::new())
    }

    /// Decodes the next `rows` rows. With `canonical`, dates, times and UUIDs become texts.
    pub fn read(
        reader: &mut ColumnReader,
        leaf: &ColumnDescriptor,
        rows: usize,
        canonical: bool,
    ) -> Result<Self> {
        use ConvertedType::{DECIMAL, UINT_8, UINT_16, UINT_32, UINT_64};
        let mut levels = Levels { leaf, rows, definitions: Vec::new(), repetitions: Vec::new() };
        let kind = leaf.converted_type();
        let decimals = |unscaled: Vec<i128>| {
            Values::Text(unscaled.into_iter().map(|n| decimal(n, leaf.type_scale())).collect())
        };
        let ticks = if canonical { Ticks::of(leaf) } else { None };
        let integers = |signed: Vec<i64>, mask: u64| match (kind, ticks) {
            (_, Some(ticks)) => {
                Values::Text(signed.into_iter().map(|count| ticks.spell(count.into())).collect())
            }
            (DECIMAL, _) => decimals(signed.into_iter().map(i128::from).collect()),
            (UINT_8 | UINT_16 | UINT_32 | UINT_64, _) => {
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
            Some(LogicalType::Uuid) if canonical => {
                Ok(Values::Text(arrays.into_iter().map(spell_uuid).collect()))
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
            ColumnReader::Int96ColumnReader(reader) if canonical => {
                Values::Text(levels.read(reader, spell_int96)?)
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

    /// Decodes the next `rows` rows from the reader that came with the `dictionary`.
    pub(super) fn read_indices(
        reader: &mut ColumnReader,
        leaf: &ColumnDescriptor,
        rows: usize,
        dictionary: &Arc<Dictionary>,
    ) -> Result<Self> {
        let mut levels = Levels { leaf, rows, definitions: Vec::new(), repetitions: Vec::new() };
        let ColumnReader::Int32ColumnReader(reader) = reader else { return Err(levels.damaged()) };
        let values =
            Values::Indices(levels.read(reader, i32::cast_unsigned)?, Arc::clone(dictionary));
        let (places, starts) = levels.into_shape()?;
        Ok(Self { values, places, starts })
    }

    /// Joins a Spark ML vector's members `type`, `size`, `indices` and `values`. The result has
    /// pairs of index and value or, for a slot with a `width`, the dense vector.
    pub fn vector(members: &[Self], rows: usize, width: Option<usize>) -> Result<Self> {
        let invalid = || ParquetError::General("a vector's indices and values disagree".to_owned());
        let [kind, size, indices, values] = members else { return Err(invalid()) };
        let whole = |scalar: Scalar<'_>| match scalar {
            Scalar::Signed(whole) => u64::try_from(whole).map_err(|_| invalid()),
            _ => Err(invalid()),
        };
        let (mut pairs, mut numbers, mut starts) = (Vec::new(), Vec::new(), vec![0]);
        for row in 0..rows {
            let (count, first) = (values.items(row).len(), pairs.len());
            let is_sparse = matches!(kind.single(row), Scalar::Signed(0));
            if is_sparse && indices.items(row).len() != count {
                return Err(invalid());
            }
            let mut given = indices.row(row);
            for (place, value) in (0..).zip(values.row(row)) {
                let Scalar::Double(value) = value else { return Err(invalid()) };
                pairs.push((given.next().map_or(Ok(place), whole)?, value));
            }
            if let Some(width) = width {
                // One value too many is enough for the slot to refuse the row.
                let size = if is_sparse { whole(size.single(row))? as usize } else { count };
                let start = numbers.len();
                numbers.resize(start + size.min(width + 1), 0.0);
                for (index, value) in pairs.drain(first..) {
                    match numbers[start..].get_mut(index as usize) {
                        Some(number) => *number = value,
                        None if size > width => {}
                        None => return Err(invalid()),
                    }
                }
            }
            starts.push((pairs.len() + numbers.len()) as u32);
        }
        let values = if width.is_some() { Values::Double(numbers) } else { Values::Pairs(pairs) };
        Ok(Self { values, places: Vec::new(), starts })
    }

    /// A row's one value or, with lists within lists flattened, all of them.
    #[inline(always)]
    pub fn row(&self, row: usize) -> impl Iterator<Item = Scalar<'_>> {
        self.items(row).map(|item| self.item(item))
    }

    pub fn is_list(&self) -> bool {
        !self.starts.is_empty()
    }

    /// A row's one value. In a column of lists it is always null.
    #[inline(always)]
    pub fn single(&self, row: usize) -> Scalar<'_> {
        if self.is_list() { Scalar::Null } else { self.item(row) }
    }

    pub(super) fn starts(&self) -> &[u32] {
        &self.starts
    }

    /// Where the values of these items are, if none is null.
    pub(super) fn values_of(&self, items: Range<usize>) -> Option<(&Values, Range<usize>)> {
        let Some(places) = self.places.get(items.clone()).filter(|_| !self.places.is_empty())
        else {
            return Some((&self.values, items));
        };
        let first = places.first().map_or(0, |first| *first as usize);
        (!places.contains(&NULL)).then_some((&self.values, first..first + places.len()))
    }

    /// The id of an item, if that has been worked out already.
    #[inline(always)]
    pub(super) fn known_id(&self, item: usize) -> Option<u64> {
        let id = match &self.values {
            Values::Indices(indices, dictionary) => {
                dictionary.ids[*indices.get(self.place(item))? as usize]
            }
            Values::Strings(texts) => *texts.ids.get(self.place(item))?,
            _ => return None,
        };
        (id != NO_ID).then_some(id)
    }

    #[inline(always)]
    fn place(&self, item: usize) -> usize {
        self.places.get(item).map_or(item, |place| *place as usize)
    }

    #[inline(always)]
    pub(super) fn item(&self, item: usize) -> Scalar<'_> {
        let (values, place) = match (&self.values, self.place(item)) {
            (Values::Indices(indices, dictionary), place) => (
                &dictionary.entries.values,
                indices.get(place).map_or(usize::MAX, |it| *it as usize),
            ),
            direct => direct,
        };
        match values {
            Values::Indices(..) => None,
            Values::Signed(values) => values.get(place).copied().map(Scalar::Signed),
            Values::Unsigned(values) => values.get(place).copied().map(Scalar::Unsigned),
            Values::Single(values) => values.get(place).copied().map(Scalar::Single),
            Values::Double(values) => values.get(place).copied().map(Scalar::Double),
            Values::Text(values) => values.get(place).map(|text| Scalar::Text(text.data())),
            Values::Strings(values) => values.get(place).map(Scalar::Text),
            Values::Pairs(values) => values.get(place).map(|(index, x)| Scalar::Pair(*index, *x)),
        }
        .unwrap_or(Scalar::Null)
    }

    /// Roughly its size in memory, in bytes.
    pub fn size(&self) -> usize {
        match &self.values {
            Values::Signed(values) => 8 * values.len(),
            Values::Unsigned(values) => 8 * values.len(),
            Values::Single(values) => 4 * values.len(),
            Values::Double(values) => 8 * values.len(),
            Values::Pairs(values) => 16 * values.len(),
            // As if it had no dictionary, since the size decides where a shuffle window ends.
            Values::Indices(indices, dictionary) => match &dictionary.entries.values {
                Values::Text(texts) => indices
                    .iter()
                    .map(|at| size_of::<ByteArray>() + texts[*at as usize].len())
                    .sum(),
                Values::Strings(texts) => indices
                    .iter()
                    .map(|at| {
                        size_of::<ByteArray>() + texts.get(*at as usize).map_or(0, <[u8]>::len)
                    })
                    .sum(),
                _ => 8 * indices.len(),
            },
            Values::Strings(Strings { present: (count, bytes), .. }) => {
                size_of::<ByteArray>() * count + bytes
            }
            Values::Text(values) => {
                values.iter().map(|text| size_of::<ByteArray>() + text.len()).sum()
            }
        }
    }

    #[inline(always)]
    pub(super) fn items(&self, row: usize) -> Range<usize> {
        match self.starts.get(row..row + 2) {
            Some(&[start, end]) => start as usize..end as usize,
            _ => row..row + 1,
        }
    }
}

/// Parquet's definition and repetition levels, which record nulls and list boundaries.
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

    /// Turns the levels into the `places` and the `starts` of a [`Column`].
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
            // A lower level stands for a list that is empty or null, and so for no item.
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
        let column = self.leaf.path();
        ParquetError::General(format!("column {column} lacks rows that the file says it has"))
    }
}

pub(crate) fn decimal(unscaled: i128, scale: i32) -> ByteArray {
    let scale = scale.clamp(0, 80) as usize;
    let digits = format!("{:0width$}", unscaled.unsigned_abs(), width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    let sign = if unscaled < 0 { "-" } else { "" };
    let text = format!("{sign}{whole}.{}", fraction.trim_end_matches('0'));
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
