//! Turning an Arrow array into the column that the same data in Parquet would give.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::{self, ArrowPrimitiveType};
use arrow_array::{Array, ArrayRef, OffsetSizeTrait};
use arrow_schema::{DataType, TimeUnit};
use oxteam_base::{Error, Result};
use parquet::data_type::ByteArray;

use super::Strings;
use super::dictionaries::DictionaryCache;
use crate::parse::parquet::{Column, NULL, Ticks, Values, decimal, spell_uuid};

/// How the values of one leaf column are read.
#[derive(Default)]
pub(super) struct Reading {
    /// Dates, times and UUIDs become texts.
    pub is_canonical: bool,
    pub is_uuid: bool,
    /// Set if the slot makes ids of the values' texts.
    pub dictionaries: Option<DictionaryCache>,
    /// Set if texts are hashed as their block is made, rather than by the readers.
    pub seed: Option<u64>,
}

/// Some rows' items, as places in an array.
#[derive(Default)]
pub(super) struct Items {
    /// `None` stands for all of the array in order, without a null.
    places: Option<Vec<u32>>,
    /// Within lists, where each row's items start, and then where the last row's end.
    starts: Vec<u32>,
}

impl Items {
    /// `path` has the member to take of each struct on the way to the leaf.
    pub fn column(
        mut self,
        array: &dyn Array,
        path: &[usize],
        how: &mut Reading,
    ) -> Result<Column> {
        if array.len() >= NULL as usize {
            return Err(too_many());
        }
        let is_whole = self.places.is_none();
        if let Some(nulls) = array.logical_nulls().filter(|nulls| nulls.null_count() > 0) {
            let is_null = |place: &&mut u32| **place != NULL && nulls.is_null(**place as usize);
            self.listed(array).iter_mut().filter(is_null).for_each(|place| *place = NULL);
        }
        let (items, values) = match array.data_type() {
            DataType::Struct(_) => {
                return self.column(array.as_struct().column(path[0]), &path[1..], how);
            }
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                self.between(list.value_offsets(), list.values())?
            }
            DataType::LargeList(_) => {
                let list = array.as_list::<i64>();
                self.between(list.value_offsets(), list.values())?
            }
            DataType::FixedSizeList(_, size) => {
                let (list, size) = (array.as_fixed_size_list(), *size as usize);
                self.within(list.len(), |at| at * size, list.values())?
            }
            DataType::Map(..) => {
                let map = array.as_map();
                self.between(map.value_offsets(), map.entries())?
            }
            DataType::Dictionary(_, kind) if !kind.is_nested() => return self.decoded(array, how),
            _ if is_whole && let Some(strings) = Strings::of(array) => {
                let places = self.places.unwrap_or_default();
                let strings = Values::Strings(strings.present_at(&places).hashed(how.seed));
                return Ok(Column::new(strings, places, self.starts));
            }
            _ => {
                let values = match self.values(array, how.is_canonical)? {
                    Values::Text(bytes) if how.is_uuid && how.is_canonical => {
                        Values::Text(bytes.into_iter().map(spell_uuid).collect())
                    }
                    values => values,
                };
                return Ok(self.with(values));
            }
        };
        items.column(&values, path, how)
    }

    /// The column in which the items that are not null have these values.
    fn with(self, values: Values) -> Column {
        let (mut places, mut next) = (self.places.unwrap_or_default(), 0);
        for place in places.iter_mut().filter(|place| **place != NULL) {
            (*place, next) = (next, next + 1);
        }
        if next as usize == places.len() {
            places.clear();
        }
        Column::new(values, places, self.starts)
    }

    fn decoded(mut self, array: &dyn Array, how: &mut Reading) -> Result<Column> {
        let (keys, entries) =
            (array.as_any_dictionary().keys(), array.as_any_dictionary().values());
        let narrow = |key: u64| key.min(NULL.into()) as u32;
        let keys: Vec<u32> = match self.values(keys, false)? {
            Values::Signed(keys) => keys.into_iter().map(|key| narrow(key as u64)).collect(),
            Values::Unsigned(keys) => keys.into_iter().map(narrow).collect(),
            _ => Vec::new(),
        };
        if keys.iter().copied().max().is_some_and(|key| key as usize >= entries.len()) {
            return Err(Error::data("an index lies outside its dictionary; make the column anew"));
        }
        let cache = how.dictionaries.as_mut();
        if let Some(dictionary) = cache.map_or(Ok(None), |it| it.get(entries, keys.len()))? {
            return Ok(self.with(Values::Indices(keys, dictionary)));
        }
        let places = self.listed(array).iter_mut().filter(|place| **place != NULL);
        places.zip(keys).for_each(|(place, key)| *place = key);
        self.column(entries, &[], how)
    }

    fn listed(&mut self, array: &dyn Array) -> &mut Vec<u32> {
        self.places.get_or_insert_with(|| (0..array.len() as u32).collect())
    }

    fn between(
        self,
        offsets: &[impl OffsetSizeTrait],
        values: &dyn Array,
    ) -> Result<(Self, ArrayRef)> {
        self.within(offsets.len().saturating_sub(1), |at| offsets[at].as_usize(), values)
    }

    /// The items of the lists at these places, and the part of `values` that all `lists` cover. A
    /// list that is null has none.
    fn within(
        self,
        lists: usize,
        start_of: impl Fn(usize) -> usize,
        values: &dyn Array,
    ) -> Result<(Self, ArrayRef)> {
        let first = start_of(0);
        let values = values.slice(first, start_of(lists) - first);
        if values.len() >= NULL as usize {
            return Err(too_many());
        }
        let start_of = |at: usize| (start_of(at) - first) as u32;
        let list_at = |place: u32| -> Range<u32> {
            if place == NULL {
                0..0
            } else {
                start_of(place as usize)..start_of(place as usize + 1)
            }
        };
        let (places, ends) = match self.places {
            None => (None, (0..=lists).map(start_of).collect()),
            Some(lists) => {
                let (mut places, mut ends) = (Vec::new(), vec![0]);
                for place in lists {
                    places.extend(list_at(place));
                    ends.push(places.len() as u32);
                }
                // Null lists are mostly empty, and then nothing is left out.
                ((places.len() < values.len()).then_some(places), ends)
            }
        };
        let starts = if self.starts.is_empty() {
            ends
        } else {
            self.starts.iter().map(|start| ends[*start as usize]).collect()
        };
        Ok((Self { places, starts }, values))
    }

    fn present(&self, array: &dyn Array) -> impl Iterator<Item = usize> {
        let all = 0..if self.places.is_none() { array.len() } else { 0 };
        let listed = self.places.iter().flatten().filter(|place| **place != NULL);
        all.chain(listed.map(|place| *place as usize))
    }

    fn numbers<T: ArrowPrimitiveType, V>(
        &self,
        array: &dyn Array,
        convert: impl Fn(T::Native) -> V,
    ) -> Vec<V> {
        let values = array.as_primitive::<T>().values();
        let Some(places) = &self.places else {
            return values.iter().map(|value| convert(*value)).collect();
        };
        let mut numbers = Vec::with_capacity(places.len());
        self.present(array).for_each(|place| numbers.push(convert(values[place])));
        numbers
    }

    /// The texts share one allocation.
    fn texts<'a>(&self, array: &dyn Array, text_at: &dyn Fn(usize) -> &'a [u8]) -> Values {
        let texts: Vec<&[u8]> = self.present(array).map(text_at).collect();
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
                    self.present(array).map(|place| data.buffer::<i32>(0)[place].into()).collect()
                }
                _ => self.present(array).map(|place| data.buffer::<i64>(0)[place]).collect(),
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
                self.present(array).map(|place| array.as_boolean().value(place).into()).collect(),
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
            DataType::FixedSizeBinary(_) => {
                self.texts(array, &|place| array.as_fixed_size_binary().value(place))
            }
            _ if let Some(strings) = Strings::of(array) => {
                self.texts(array, &|place| strings.get(place).unwrap_or_default())
            }
            other => {
                return Err(Error::data(format!(
                    "the type {other} is not read; cast it to a number, a text or a list of them"
                )));
            }
        })
    }
}

fn too_many() -> Error {
    Error::data("a record batch has more than 2^32 values; write smaller batches")
}
