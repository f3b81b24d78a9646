//! Turning the batches of a log into events.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};
use oxteam_base::{Batch, Dtype, Error, Origin, Result, Tensor, mix64};
use parking_lot::Mutex;

use super::catalogue::{ByItem, Item};
use super::sorter::Sorter;
use super::spool::Spool;
use crate::error::{RowError, quote};
use crate::schema::{DatasetDesc, HistoryLayout, LogSchema, key_hash, texts_of};
use crate::text::{MICROS, ROUNDED_ID, TimeFormat, is_missing, is_rounded_id, list_items};

/// Threads that add items seldom want the same one of so many maps.
const SHARDS: usize = 256;

/// The fields' order is that of the histories.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Event {
    pub user: u64,
    /// As [`ordered`] gives it.
    pub time: i64,
    pub row: RowPlace,
    pub item: u64,
}

/// Where an event is in the log, and where its slots are kept.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RowPlace {
    pub file: u32,
    /// Always 0, so that the line is aligned.
    padding: u32,
    pub line: u64,
    /// The event's place in its row's list.
    pub place: u32,
    /// Its number of words, below the flags.
    len: u32,
    start: u64,
}

impl RowPlace {
    /// The row has an empty list, or `when` is not above 0.
    const NO_ITEM: u32 = 1 << 31;
    const NOT_CHOSEN: u32 = 1 << 30;

    pub fn has_item(self) -> bool {
        self.len & Self::NO_ITEM == 0
    }

    pub fn enters_histories(self) -> bool {
        self.len < Self::NOT_CHOSEN
    }

    /// The bytes of each of the event's slots, and then its instance id and its content.
    pub fn parts<'a>(
        self,
        rows: &Spool,
        words: &'a mut Vec<u32>,
    ) -> Result<impl Iterator<Item = &'a [u8]> + Clone + use<'a>> {
        words.clear();
        rows.read(self.start, (self.len % Self::NOT_CHOSEN) as usize, words)?;
        let mut rest = &words[..];
        Ok(std::iter::from_fn(move || {
            let len = *rest.split_off_first()? as usize;
            Some(&bytemuck::cast_slice(rest.split_off(..len.div_ceil(4))?)[..len])
        }))
    }

    /// Appends the event's own slots to a batch. `words` is scratch.
    pub fn unpack(
        self,
        rows: &Spool,
        words: &mut Vec<u32>,
        slots: usize,
        batch: &mut Batch,
    ) -> Result<()> {
        let mut parts = self.parts(rows, words)?;
        let mut take = || parts.next().unwrap_or_default();
        for column in &mut batch.columns[..slots] {
            match column.dtype() {
                Dtype::F32 => column.floats_mut().extend_from_slice(bytemuck::cast_slice(take())),
                _ => column
                    .ids_mut()
                    .extend(take().as_chunks().0.iter().map(|id| u64::from_ne_bytes(*id))),
            }
            column.end_row();
        }
        batch.ins_ids.push(take());
        batch.contents.push(take());
        Ok(())
    }
}

fn pack(words: &mut Vec<u32>, bytes: &[u8]) {
    let start = words.len() + 1;
    words.push(bytes.len() as u32);
    words.resize(start + bytes.len().div_ceil(4), 0);
    bytemuck::cast_slice_mut(&mut words[start..])[..bytes.len()].copy_from_slice(bytes);
}

/// A whole number that is ordered as the finite `time` is. It is its own inverse on the bits.
pub(super) fn ordered(time: f64) -> i64 {
    let bits = time.to_bits().cast_signed();
    bits ^ ((bits >> 63).cast_unsigned() >> 1).cast_signed()
}

pub(super) fn time_of(ordered_time: i64) -> f64 {
    f64::from_bits(ordered(f64::from_bits(ordered_time.cast_unsigned())).cast_unsigned())
}

/// How the texts of one column are written.
struct TextColumn {
    column: usize,
    name: String,
    separator: Option<u8>,
    missing: Vec<String>,
}

impl TextColumn {
    fn new(desc: &DatasetDesc, name: &str, column: usize) -> Self {
        let slots = || desc.readers_of(desc.heading_of(name));
        let separator = slots().find_map(|slot| slot.separator).map(|it| it as u8);
        let missing = slots().flat_map(|slot| slot.missing.clone()).collect();
        Self { column, name: name.to_owned(), separator, missing }
    }

    /// Replaces `texts` with a row's values. A cell with nothing in it has none.
    fn read<'a>(&self, batch: &'a Batch, row: usize, texts: &mut Vec<&'a [u8]>) {
        texts.clear();
        for cell in texts_of(&batch.columns[self.column], row).map(<[u8]>::trim_ascii) {
            match self.separator {
                Some(separator) => texts.extend(list_items(cell, separator)),
                None => texts.push(cell),
            }
        }
        if matches!(texts[..], [only] if only.is_empty() || self.missing.iter().any(|it| it.as_bytes() == only))
        {
            texts.clear();
        }
    }

    fn expected(&self, what: &str, found: impl std::fmt::Display) -> RowError {
        RowError::new(format!("`{}`: expected {what}", self.name), found)
    }
}

/// One row's texts and times.
#[derive(Default)]
struct RowValues<'a> {
    user: u64,
    items: Vec<&'a [u8]>,
    times: Vec<f64>,
    texts: Vec<&'a [u8]>,
}

/// The events of a log while it is read. Any number of threads add batches.
pub(crate) struct EventLog<'a> {
    pub(super) layout: &'a HistoryLayout,
    user: TextColumn,
    item: TextColumn,
    time: Option<TextColumn>,
    time_format: TimeFormat,
    /// A time that is a number, and one that is a date. They cannot be ordered together.
    spellings: [OnceLock<String>; 2],
    pub(super) events: Sorter<Event>,
    pub(super) rows: Mutex<Spool>,
    pub(super) items: Vec<Mutex<ByItem<Item>>>,
    pub(super) hash: AtomicU64,
}

impl<'a> EventLog<'a> {
    pub fn new(
        layout: &'a HistoryLayout,
        LogSchema { schema, user, item, time }: &LogSchema,
    ) -> Self {
        let (desc, own) = (&schema.desc, &layout.desc);
        let pattern = own.time.as_ref().and_then(|name| desc.time_format_of(desc.heading_of(name)));
        Self {
            layout,
            user: TextColumn::new(desc, &own.user, *user),
            item: TextColumn::new(desc, &own.item, *item),
            time: own
                .time
                .as_ref()
                .zip(*time)
                .map(|(name, column)| TextColumn::new(desc, name, column)),
            time_format: TimeFormat::new(pattern).unwrap_or(TimeFormat::Usual),
            spellings: Default::default(),
            events: Sorter::default(),
            rows: Mutex::default(),
            items: (0..SHARDS).map(|_| Mutex::default()).collect(),
            hash: AtomicU64::new(0),
        }
    }

    /// Adds to `errors` what is wrong with rows that have none yet. Gives `user` the user of each good one.
    pub fn check(&self, batch: &Batch, errors: &mut [Option<RowError>], mut user: impl FnMut(u64)) {
        let mut values = RowValues::default();
        for (row, error) in errors.iter_mut().enumerate().filter(|(_, error)| error.is_none()) {
            *error = self.read_row(batch, row, &mut values).map(|()| user(values.user)).err();
        }
    }

    /// Adds a batch's good rows, and makes `errors` say what is wrong with each of the others.
    pub fn add(&self, batch: &Batch, errors: &mut Vec<Option<RowError>>) -> Result<()> {
        let (mut values, mut words, mut events) = (RowValues::default(), Vec::new(), Vec::new());
        errors.clear();
        for (row, Origin { file, line, .. }) in batch.origins.iter().copied().enumerate() {
            if errors.push_mut(self.read_row(batch, row, &mut values).err()).is_some() {
                continue;
            }
            for place in 0..values.items.len().max(1) {
                let own = |column: usize| self.own_values(batch, (row, place), column);
                let start = words.len();
                for (column, tensor) in batch.columns[..self.layout.own_slots].iter().enumerate() {
                    match tensor.dtype() {
                        Dtype::F32 => {
                            pack(&mut words, bytemuck::cast_slice(&tensor.floats()[own(column)]))
                        }
                        _ => pack(&mut words, bytemuck::cast_slice(&tensor.ids()[own(column)])),
                    }
                }
                pack(&mut words, batch.ins_ids.get(row));
                pack(&mut words, batch.contents.get(row));
                let item =
                    batch.columns[self.layout.item].ids()[own(self.layout.item)].first().copied();
                let is_chosen =
                    |when: usize| batch.columns[when].floats()[own(when)].iter().any(|x| *x > 0.0);
                let flags = match item {
                    None => RowPlace::NO_ITEM,
                    Some(_) if self.layout.when.is_none_or(is_chosen) => 0,
                    Some(_) => RowPlace::NOT_CHOSEN,
                };
                let (len, start) = ((words.len() - start) as u32 | flags, start as u64);
                let time = values
                    .times
                    .get(place)
                    .or(values.times.first())
                    .map_or(0, |time| ordered(*time));
                let place_in_log =
                    RowPlace { file, padding: 0, line, place: place as u32, len, start };
                let event =
                    Event { user: values.user, time, row: place_in_log, item: item.unwrap_or(0) };
                if item.is_some() {
                    self.note_item(&event, values.items[place], &batch.columns, &own);
                }
                events.push(event);
            }
        }
        let hashes = events.iter().map(|it| {
            mix64(it.user ^ mix64(it.item ^ mix64(it.time.cast_unsigned() ^ it.row.line)))
        });
        self.hash.fetch_add(hashes.fold(0, u64::wrapping_add), Ordering::Relaxed);
        let mut rows = self.rows.lock();
        let first = rows.len::<u32>();
        rows.append(&words)?;
        drop(rows);
        events.iter_mut().for_each(|event| event.row.start += first);
        self.events.add(&events)
    }

    /// Where one event's values are in a column: its own of a list, or else all of the row's.
    fn own_values(
        &self,
        batch: &Batch,
        (row, place): (usize, usize),
        column: usize,
    ) -> Range<usize> {
        let all = batch.columns[column].row_range(row);
        match self.layout.listed.contains(&column) {
            true => all.start + place..all.end.min(all.start + place + 1),
            false => all,
        }
    }

    fn read_row<'b>(
        &self,
        batch: &'b Batch,
        row: usize,
        values: &mut RowValues<'b>,
    ) -> Result<(), RowError> {
        let RowValues { user, items, times, texts } = values;
        self.user.read(batch, row, texts);
        *user = match texts[..] {
            [text] if is_rounded_id(text) => {
                return Err(self.user.expected("a user", quote(text)).hint(ROUNDED_ID));
            }
            [text] if !is_missing(text) => key_hash(text),
            _ => return Err(self.user.expected("one user", quote(&texts.join(&b' ')))),
        };
        self.item.read(batch, row, items);
        let count = batch.columns[self.layout.item].row_range(row).len();
        if count == 0 && items.len() == 1 {
            items.clear();
        } else if count != items.len() {
            return Err(self.item.expected("no item to be missing", quote(&items.join(&b' '))));
        }
        for feature in self.layout.features.iter().chain(&self.layout.event_features) {
            let column = &batch.columns[feature.column];
            let found = self.own_values(batch, (row, 0), feature.column).len();
            if feature.place == 0 && column.dtype() == Dtype::U64 && found > feature.places {
                let reason = format!(
                    "slot `{}`: expected one value, as it is a feature in histories",
                    feature.name
                );
                return Err(RowError::new(reason, found)
                    .hint("for an item's list, give the slot a `max_len`"));
            }
        }
        times.clear();
        let Some(column) = &self.time else { return Ok(()) };
        column.read(batch, row, texts);
        if texts.len() != 1 && texts.len() != count {
            return Err(column.expected("a time, or one for each item", texts.len()));
        }
        for text in texts {
            let hint = "for dates in another style, give its slot a `time_format`, or `init` its --time-format";
            times
                .push(self.read_time(text).ok_or_else(|| {
                    column.expected("a time or a number", quote(text)).hint(hint)
                })?);
        }
        Ok(())
    }

    /// A number stays as it is, whatever its unit. A date becomes seconds.
    fn read_time(&self, text: &[u8]) -> Option<f64> {
        let number =
            fast_float2::parse(text).ok().filter(|_| self.time_format == TimeFormat::Usual);
        let time = number.or_else(|| Some(self.time_format.parse(text)? as f64 / MICROS as f64));
        let time = time.filter(|time| time.is_finite())?;
        self.spellings[usize::from(number.is_none())].get_or_init(|| quote(text).to_string());
        // Adding 0 makes -0 the same as 0.
        Some(time + 0.0)
    }

    pub fn check_times(&self) -> Result<()> {
        match (&self.time, self.spellings.each_ref().map(OnceLock::get)) {
            (Some(column), [Some(number), Some(date)]) => Err(Error::data(format!(
                "`{}` has numbers, such as {number}, and dates, such as {date}, which cannot be put in order; write all times alike",
                column.name
            ))),
            _ => Ok(()),
        }
    }

    fn note_item(
        &self,
        event: &Event,
        text: &[u8],
        columns: &[Tensor],
        own: &dyn Fn(usize) -> Range<usize>,
    ) {
        let (key, since) = (mix64(event.item), (event.time, event.row));
        let describe = || {
            let mut features = Vec::new();
            for feature in &self.layout.features {
                let (column, own) = (&columns[feature.column], own(feature.column));
                match column.dtype() {
                    Dtype::F32 => {
                        features.extend(column.floats()[own].iter().map(|x| u64::from(x.to_bits())))
                    }
                    _ => features
                        .push(column.ids()[own].get(feature.place).copied().unwrap_or(NO_VALUE)),
                }
            }
            Item { id: event.item, since, text: text.into(), features: features.into(), count: 0 }
        };
        match self.shard_of(key).lock().entry(key) {
            Entry::Vacant(entry) => _ = entry.insert(describe()),
            Entry::Occupied(mut entry) if since < entry.get().since => _ = entry.insert(describe()),
            Entry::Occupied(_) => {}
        }
    }

    /// The maps themselves use a key's lowest and highest bits.
    pub(super) fn shard_of(&self, key: u64) -> &Mutex<ByItem<Item>> {
        &self.items[(key >> 40) as usize % SHARDS]
    }
}

/// The id of a feature that an item lacks.
pub(super) const NO_VALUE: u64 = 0;
