//! Apache Arrow's IPC files and streams. Their arrays become the columns that Parquet's do.

use std::cell::Cell;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::rc::Rc;

use arrow_array::cast::AsArray;
use arrow_array::types::{self, ArrowPrimitiveType};
use arrow_array::{Array, RecordBatch, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType, TimeUnit};
use oxteam_base::stream::Input;
use oxteam_base::{Error, ErrorKind, Result, catch_panic};
use parquet::data_type::ByteArray;

use super::block::{Block, BufferPool};
use super::headings::Headings;
use super::parquet::{Column, ColumnBlocks, Columns, NULL, Ticks, Values, decimal};
use super::partitions::Partitions;
use crate::schema::Schema;

const FILE_MAGIC: &[u8] = b"ARROW1\0\0";
/// Each message of a stream starts so.
const CONTINUATION: &[u8] = &[0xFF; 4];

pub(crate) fn has_magic(start: &[u8]) -> bool {
    start.starts_with(FILE_MAGIC) || start.starts_with(CONTINUATION)
}

/// A column of single values or of lists, which may be a member of a struct or a map.
#[derive(Clone)]
struct Leaf {
    name: String,
    /// Its top-level column, and then the member to take of each struct on the way.
    path: Vec<usize>,
    is_list: bool,
}

pub(crate) struct ArrowFile {
    batches: Box<dyn RecordBatchReader>,
    leaves: Vec<Leaf>,
    /// For each field, the leaves that it reads, and whether it wants times written out.
    projections: Vec<(Vec<Leaf>, bool)>,
    /// The current batch, and its rows that are left.
    current: Option<(RecordBatch, Range<usize>)>,
    /// Where that batch starts in the stored file, and how far the file has been read.
    batch_start: u64,
    position: Rc<Cell<u64>>,
    blocks: ColumnBlocks,
}

/// Notes how far a file has been read, for the progress of a pass.
struct Tracked<R> {
    inner: R,
    position: Rc<Cell<u64>>,
    position_of: fn(&mut R) -> io::Result<u64>,
}

impl<R: Read> Read for Tracked<R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(to)?;
        self.position.set((self.position_of)(&mut self.inner)?);
        Ok(count)
    }
}

impl<R: Seek> Seek for Tracked<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.inner.seek(to)
    }
}

impl ArrowFile {
    /// Opens the file, with no columns chosen yet.
    pub fn new(mut input: Input) -> Result<Self> {
        let (start, position) = (input.peek(FILE_MAGIC.len())?, Rc::default());
        let batches: Box<dyn RecordBatchReader> = if start == FILE_MAGIC {
            let file = Tracked {
                inner: input.into_file()?,
                position: Rc::clone(&position),
                position_of: Seek::stream_position,
            };
            Box::new(guarded(|| FileReader::try_new(file, None))?)
        } else if has_magic(&start) {
            let stream = Tracked {
                inner: input,
                position: Rc::clone(&position),
                position_of: |input| Ok(input.position()),
            };
            Box::new(guarded(|| StreamReader::try_new(BufReader::new(stream), None))?)
        } else {
            return Err(Error::data(
                "this is no Arrow IPC file; check dataset.format and dataset.files",
            ));
        };
        let mut leaves = Vec::new();
        for (index, field) in batches.schema().fields().iter().enumerate() {
            let leaf = Leaf { name: field.name().clone(), path: vec![index], is_list: false };
            add_leaves(field.data_type(), leaf, &mut leaves);
        }
        Ok(Self {
            batches,
            leaves,
            projections: Vec::new(),
            current: None,
            batch_start: 0,
            position,
            blocks: ColumnBlocks::default(),
        })
    }

    /// Opens the file, and chooses the columns that the slots take.
    pub fn open(schema: &Schema, input: Input, partitions: &Partitions) -> Result<Self> {
        let file = Self::new(input)?;
        let (names, is_list) = (file.headings(), |leaf: usize| file.leaves[leaf].is_list);
        let headings = Headings::of_leaves(&names, &is_list, partitions);
        let starts = headings.place(schema).map_err(|mismatch| Error::data(mismatch.problem))?;
        let projections = schema.fields.iter().zip(&starts).map(|(field, start)| {
            let leaves = start
                .filter(|_| field.is_used())
                .map_or(0..0, |start| start..start + headings.width(field, start));
            (file.leaves[leaves].to_vec(), field.is_canonical)
        });
        let (projections, constants) =
            (projections.collect(), partitions.constants(schema, |index| starts[index].is_none()));
        Ok(Self {
            projections,
            blocks: ColumnBlocks { constants, ..ColumnBlocks::default() },
            ..file
        })
    }

    pub fn headings(&self) -> Vec<String> {
        self.leaves.iter().map(|leaf| leaf.name.clone()).collect()
    }

    /// The next rows, or `None` at the end.
    pub fn next_block(&mut self, file: u32, pool: &BufferPool) -> Result<Option<Block>> {
        while self.current.as_ref().is_none_or(|(_, left)| left.is_empty()) {
            self.batch_start =
                if self.current.is_some() { self.batch_start.max(self.position.get()) } else { 0 };
            let Some(batch) = guarded(|| self.batches.next().transpose())? else { return Ok(None) };
            self.current = Some((batch.clone(), 0..batch.num_rows()));
        }
        let Some((batch, left)) = &mut self.current else { return Ok(None) };
        let rows = left.start..left.end.min(left.start + self.blocks.rows);
        left.start = rows.end;
        let convert = |(leaves, is_canonical): &(Vec<Leaf>, bool)| {
            let of_leaf = |leaf: &Leaf| {
                let items = Items {
                    places: (rows.start as u32..rows.end as u32).collect(),
                    starts: Vec::new(),
                };
                let column =
                    items.column(batch.column(leaf.path[0]), &leaf.path[1..], *is_canonical);
                column.map_err(|error| error.context(format!("column `{}`", leaf.name)))
            };
            leaves.iter().map(of_leaf).collect::<Result<Vec<_>>>()
        };
        let columns = Columns(self.projections.iter().map(convert).collect::<Result<_>>()?);
        let bytes = self.position.get().saturating_sub(self.batch_start) as f64;
        let position =
            self.batch_start + (bytes * (rows.end as f64 / batch.num_rows() as f64)) as u64;
        Ok(Some(self.blocks.next((columns, rows.len()), position, file, pool)))
    }
}

fn add_leaves(kind: &DataType, leaf: Leaf, leaves: &mut Vec<Leaf>) {
    match kind {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => {
            add_leaves(item.data_type(), Leaf { is_list: true, ..leaf }, leaves)
        }
        DataType::Struct(members) => {
            for (index, member) in members.iter().enumerate() {
                let (name, path) = (
                    format!("{}.{}", leaf.name, member.name()),
                    [&leaf.path[..], &[index]].concat(),
                );
                add_leaves(member.data_type(), Leaf { name, path, is_list: leaf.is_list }, leaves);
            }
        }
        _ => leaves.push(leaf),
    }
}

/// Some rows' items, as places in an array.
struct Items {
    places: Vec<u32>,
    /// Within lists, where each row's items start, and then where the last row's end.
    starts: Vec<u32>,
}

impl Items {
    fn column(mut self, array: &dyn Array, path: &[usize], is_canonical: bool) -> Result<Column> {
        if array.len() >= NULL as usize {
            return Err(Error::data(
                "a record batch has more than 2^32 values; write smaller batches",
            ));
        }
        if let Some(nulls) = array.logical_nulls() {
            let is_null = |place: &&mut u32| **place != NULL && nulls.is_null(**place as usize);
            self.places.iter_mut().filter(is_null).for_each(|place| *place = NULL);
        }
        let between = |offsets: &[i32], at: usize| offsets[at] as u32..offsets[at + 1] as u32;
        match array.data_type() {
            DataType::Struct(_) => {
                self.column(array.as_struct().column(path[0]), &path[1..], is_canonical)
            }
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                self.within(|at| between(list.value_offsets(), at)).column(
                    list.values(),
                    path,
                    is_canonical,
                )
            }
            DataType::LargeList(_) => {
                let (list, offsets) =
                    (array.as_list::<i64>(), array.as_list::<i64>().value_offsets());
                self.within(|at| offsets[at] as u32..offsets[at + 1] as u32).column(
                    list.values(),
                    path,
                    is_canonical,
                )
            }
            DataType::FixedSizeList(_, size) => {
                let (list, size) = (array.as_fixed_size_list(), *size as usize);
                self.within(|at| (at * size) as u32..((at + 1) * size) as u32).column(
                    list.values(),
                    path,
                    is_canonical,
                )
            }
            DataType::Map(..) => {
                let map = array.as_map();
                self.within(|at| between(map.value_offsets(), at)).column(
                    map.entries(),
                    path,
                    is_canonical,
                )
            }
            DataType::Dictionary(_, kind) if !kind.is_nested() => {
                let dictionary = array.as_any_dictionary();
                let mut keys = match self.values(dictionary.keys(), false)? {
                    Values::Signed(keys) => keys.into_iter().map(|key| key as u32).collect(),
                    Values::Unsigned(keys) => keys.into_iter().map(|key| key as u32).collect(),
                    _ => Vec::new(),
                }
                .into_iter();
                self.places
                    .iter_mut()
                    .filter(|place| **place != NULL)
                    .for_each(|place| *place = keys.next().unwrap_or(NULL));
                self.column(dictionary.values(), path, is_canonical)
            }
            _ => {
                let (values, mut next) = (self.values(array, is_canonical)?, 0..);
                self.places
                    .iter_mut()
                    .filter(|place| **place != NULL)
                    .for_each(|place| *place = next.next().unwrap_or(NULL));
                if next.start as usize == self.places.len() {
                    self.places.clear();
                }
                Ok(Column::new(values, self.places, self.starts))
            }
        }
    }

    /// The items of the lists at these places. A list that is null has none.
    fn within(self, list_at: impl Fn(usize) -> Range<u32>) -> Self {
        let (mut places, mut ends) = (Vec::new(), vec![0]);
        for place in self.places {
            places.extend(if place == NULL { 0..0 } else { list_at(place as usize) });
            ends.push(places.len() as u32);
        }
        let starts = if self.starts.is_empty() {
            ends
        } else {
            self.starts.iter().map(|start| ends[*start as usize]).collect()
        };
        Self { places, starts }
    }

    fn present(&self) -> impl Iterator<Item = usize> {
        self.places.iter().filter(|place| **place != NULL).map(|place| *place as usize)
    }

    fn numbers<T: ArrowPrimitiveType, V>(
        &self,
        array: &dyn Array,
        convert: impl Fn(T::Native) -> V,
    ) -> Vec<V> {
        let values = array.as_primitive::<T>().values();
        self.present().map(|place| convert(values[place])).collect()
    }

    /// The texts share one allocation.
    fn texts<'a>(&self, text_at: &dyn Fn(usize) -> &'a [u8]) -> Values {
        let texts: Vec<&[u8]> = self.present().map(text_at).collect();
        let (all, mut end) = (ByteArray::from(texts.concat()), 0);
        let slice = |text: &[u8]| {
            end += text.len();
            all.slice(end - text.len(), text.len())
        };
        Values::Text(texts.into_iter().map(slice).collect())
    }

    /// The values that are not null, as the same data in Parquet would give them.
    fn values(&self, array: &dyn Array, is_canonical: bool) -> Result<Values> {
        let nanos = |unit: &TimeUnit| match unit {
            TimeUnit::Second => 1_000_000_000,
            TimeUnit::Millisecond => 1_000_000,
            TimeUnit::Microsecond => 1_000,
            TimeUnit::Nanosecond => 1,
        };
        // Arrays of dates and times differ from those of integers only in their type.
        let counts = |ticks: Option<Ticks>| {
            let data = array.to_data();
            let counts: Vec<i64> = match array.data_type().primitive_width() {
                Some(4) => {
                    self.present().map(|place| data.buffer::<i32>(0)[place].into()).collect()
                }
                _ => self.present().map(|place| data.buffer::<i64>(0)[place]).collect(),
            };
            match ticks.filter(|_| is_canonical) {
                Some(ticks) => Values::Text(
                    counts.into_iter().map(|count| ticks.spell(count.into())).collect(),
                ),
                None => Values::Signed(counts),
            }
        };
        let ticks = |nanos, since_midnight| Some(Ticks { nanos, since_midnight });
        Ok(match array.data_type() {
            DataType::Null => Values::Signed(Vec::new()),
            DataType::Boolean => Values::Signed(
                self.present().map(|place| array.as_boolean().value(place).into()).collect(),
            ),
            DataType::Int8 => Values::Signed(self.numbers::<types::Int8Type, _>(array, i64::from)),
            DataType::Int16 => {
                Values::Signed(self.numbers::<types::Int16Type, _>(array, i64::from))
            }
            DataType::Int32 => {
                Values::Signed(self.numbers::<types::Int32Type, _>(array, i64::from))
            }
            DataType::Int64 => {
                Values::Signed(self.numbers::<types::Int64Type, _>(array, |whole| whole))
            }
            DataType::UInt8 => {
                Values::Unsigned(self.numbers::<types::UInt8Type, _>(array, u64::from))
            }
            DataType::UInt16 => {
                Values::Unsigned(self.numbers::<types::UInt16Type, _>(array, u64::from))
            }
            DataType::UInt32 => {
                Values::Unsigned(self.numbers::<types::UInt32Type, _>(array, u64::from))
            }
            DataType::UInt64 => {
                Values::Unsigned(self.numbers::<types::UInt64Type, _>(array, |whole| whole))
            }
            DataType::Float16 => {
                Values::Single(self.numbers::<types::Float16Type, _>(array, f32::from))
            }
            DataType::Float32 => {
                Values::Single(self.numbers::<types::Float32Type, _>(array, |x| x))
            }
            DataType::Float64 => {
                Values::Double(self.numbers::<types::Float64Type, _>(array, |x| x))
            }
            DataType::Decimal128(_, scale @ 0..) => {
                Values::Text(self.numbers::<types::Decimal128Type, _>(array, |unscaled| {
                    decimal(unscaled, (*scale).into())
                }))
            }
            DataType::Duration(_) => counts(None),
            DataType::Date32 => counts(ticks(86_400 * nanos(&TimeUnit::Second), false)),
            DataType::Date64 => counts(ticks(nanos(&TimeUnit::Millisecond), false)),
            DataType::Timestamp(unit, _) => counts(ticks(nanos(unit), false)),
            DataType::Time32(unit) | DataType::Time64(unit) => counts(ticks(nanos(unit), true)),
            DataType::Utf8 => self.texts(&|place| array.as_string::<i32>().value(place).as_bytes()),
            DataType::LargeUtf8 => {
                self.texts(&|place| array.as_string::<i64>().value(place).as_bytes())
            }
            DataType::Utf8View => {
                self.texts(&|place| array.as_string_view().value(place).as_bytes())
            }
            DataType::Binary => self.texts(&|place| array.as_binary::<i32>().value(place)),
            DataType::LargeBinary => self.texts(&|place| array.as_binary::<i64>().value(place)),
            DataType::BinaryView => self.texts(&|place| array.as_binary_view().value(place)),
            DataType::FixedSizeBinary(_) => {
                self.texts(&|place| array.as_fixed_size_binary().value(place))
            }
            other => {
                return Err(Error::data(format!(
                    "the type {other} is not read; cast it to a number, a text or a list of them"
                )));
            }
        })
    }
}

/// Turns the decoder's errors into ours, and its panics too, which some damaged files cause.
fn guarded<T>(decode: impl FnOnce() -> Result<T, ArrowError>) -> Result<T> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::data(format!(
            "the Arrow file is truncated, damaged or of a kind that is not supported ({cause}); copy or export it again"
        ))
    };
    catch_panic(|| decode().map_err(|error| damaged(&error))).map_err(|error| match error.kind() {
        ErrorKind::Panic => damaged(&"its buffers cannot be decoded"),
        _ => error,
    })
}
