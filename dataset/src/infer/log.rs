//! The part of `init` that is about a log of events: what each column describes, and the log's size.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;

use oxteam_base::{Cancel, Error, Result};

use super::{ColumnType, Hints, InferredDataset, Task, find};
use crate::detect::ColumnSample;
use crate::schema::{
    HistoryDesc, HistoryTask, JoinDesc, Schema, SlotDesc, SlotType, TextColumn, Width,
};
use crate::source::history::EventLog;
use crate::source::stream::BlockReader;
use crate::text::{is_missing, list_items};

/// A category of the event with more values than this is likelier an id than a kind of event.
const MOST_EVENT_KINDS: usize = 100;
/// So many rows are counted exactly.
const COUNTED_ROWS: usize = 4_000_000;
/// The most values that an item keeps of a list, such as its genres.
const MOST_VALUES: usize = 8;
/// For a log without a label, the random items beside each event.
const RANKING_NEGATIVES: usize = 4;

/// What the user has said about a log. Columns are given by name or by number from 1.
#[derive(Clone)]
pub struct LogHints {
    /// What the model learns.
    pub task: HistoryTask,
    /// The column of the user.
    pub user: String,
    /// The column of the item.
    pub item: String,
    /// The column of the time.
    pub time: Option<String>,
    /// How the times are written, as a slot's `time_format` says it.
    pub time_format: Option<String>,
}

/// What the first rows of a log have.
#[derive(Clone, Copy, Default)]
pub struct LogSize {
    /// The rows that were counted.
    pub rows: usize,
    /// Their events.
    pub events: usize,
    /// Their distinct users.
    pub users: usize,
    /// Their distinct items.
    pub items: usize,
}

/// The places of those columns.
#[derive(Clone, Copy)]
pub(super) struct LogColumns {
    pub task: HistoryTask,
    pub user: usize,
    pub item: usize,
    pub time: Option<usize>,
    /// `--type` has said that each cell is one item.
    has_whole_items: bool,
}

impl LogColumns {
    pub fn find(hints: &LogHints, all: &Hints, columns: &[ColumnSample]) -> Result<Self> {
        let place =
            |flag: &str, name: &str| find(columns, name).map_err(|error| error.context(flag));
        let (user, item) = (place("--user", &hints.user)?, place("--item", &hints.item)?);
        let time = hints.time.as_ref().map(|name| place("--time", name)).transpose()?;
        if user == item || time.is_some_and(|time| time == user || time == item) {
            return Err(Error::config("--user, --item and --time must be different columns"));
        }
        let is_of_item =
            |(name, _): &&(String, ColumnType)| find(columns, name).is_ok_and(|it| it == item);
        let given = all.types.iter().rfind(is_of_item).map(|(_, kind)| *kind);
        if given.is_some_and(|kind| kind != ColumnType::Category) {
            return Err(Error::config("--type: the item can only be a category"));
        }
        Ok(Self { task: hints.task, user, item, time, has_whole_items: given.is_some() })
    }

    pub fn retrieves(&self) -> bool {
        self.task != HistoryTask::Ranking
    }
}

/// Whether equal keys nearly always have equal values. `None` if too few keys come twice.
fn decides<T: Eq + Hash>(pairs: impl Iterator<Item = (T, T)>) -> Option<bool> {
    let (mut first, mut repeats, mut changes) = (HashMap::new(), 0, 0);
    for (key, value) in pairs {
        match first.entry(key) {
            Entry::Vacant(entry) => _ = entry.insert(value),
            Entry::Occupied(entry) => {
                (repeats, changes) = (repeats + 1, changes + usize::from(*entry.get() != value))
            }
        }
    }
    (repeats >= 20).then_some(100 * changes <= repeats)
}

/// Each row's values, with the lists in cells split.
fn values_of(column: &ColumnSample, separator: Option<char>) -> Vec<Vec<&[u8]>> {
    let split = |cell| separator.map_or(vec![cell], |it| list_items(cell, it as u8).collect());
    column.rows().map(|cells| cells.flat_map(split).collect()).collect()
}

/// What a column of a log describes.
enum Subject {
    Item,
    User,
    Event,
}

/// The columns of a log's sample.
struct LogSample<'a> {
    log: LogColumns,
    columns: &'a [ColumnSample],
    items: Vec<Vec<&'a [u8]>>,
    has_lists: bool,
}

impl LogSample<'_> {
    /// Also says whether it has a value for each item of a list. `key` is the column that it is joined on.
    fn subject_of(&self, values: &[Vec<&[u8]>], key: Option<usize>) -> (Subject, bool) {
        let is_decided_by =
            |key: usize| decides(values_of(&self.columns[key], None).iter().zip(values));
        let is_listed =
            self.has_lists && values.iter().map(Vec::len).eq(self.items.iter().map(Vec::len));
        let subject = match key {
            Some(key) if key == self.log.item => return (Subject::Item, self.has_lists),
            Some(key) if key == self.log.user => Subject::User,
            _ if is_listed => {
                match decides(self.items.iter().flatten().zip(values.iter().flatten())) {
                    Some(true) => Subject::Item,
                    _ => Subject::Event,
                }
            }
            _ if !self.has_lists && is_decided_by(self.log.item) == Some(true) => Subject::Item,
            _ if is_decided_by(self.log.user).unwrap_or(self.has_lists) => Subject::User,
            _ => Subject::Event,
        };
        (subject, is_listed && key.is_none())
    }
}

/// Settles how the item's column is read, and says what was assumed.
fn describe_item(slot: &mut SlotDesc, column: &ColumnSample, is_whole: bool) {
    slot.separator.take_if(|_| is_whole);
    let name = &column.heading;
    if let Some(separator) = slot.separator {
        tracing::info!(
            "column `{name}` is read as lists with {separator:?} between items; if each cell is one item, say --type {name}=category"
        );
    }
    let cells = column
        .rows()
        .flatten()
        .map(<[u8]>::trim_ascii)
        .filter(|it| !it.is_empty() && is_missing(it));
    slot.missing = Vec::from_iter(BTreeSet::from_iter(
        cells.map(|it| String::from_utf8_lossy(it).into_owned()),
    ));
    if !slot.missing.is_empty() {
        tracing::info!("in column `{name}`, {:?} count(s) as no item", slot.missing);
    }
}

impl InferredDataset {
    /// Adds `dataset.history`, and decides for each other column whether it describes the item, the
    /// user or only the event. `joined_on` has, for each column of a side table, the column of its key.
    pub(super) fn describe_log(
        &mut self,
        (log, hints): (LogColumns, &LogHints),
        columns: &[ColumnSample],
        joined_on: &HashMap<usize, usize>,
    ) {
        let (slots, notes) = (&mut self.desc.slots, &mut self.notes);
        describe_item(&mut slots[log.item], &columns[log.item], log.has_whole_items);
        let mut history = HistoryDesc::new(log.task, &slots[log.user].name, &slots[log.item].name);
        if let Some(time) = log.time.map(|time| &mut slots[time]) {
            time.time_format = hints.time_format.clone().or(time.time_format.take());
            history.time = Some(time.name.clone());
        }
        let clicks = self.labels.first().filter(|(_, task)| *task == Task::Binary);
        history.when = clicks.map(|(place, _)| slots[*place].name.clone());
        history.negatives =
            (self.labels.is_empty() && !log.retrieves()).then_some(RANKING_NEGATIVES);
        if log.retrieves() {
            self.desc.ins_id = TextColumn::Named(history.user.clone());
        }
        let items = values_of(&columns[log.item], slots[log.item].separator);
        let sample =
            LogSample { log, columns, has_lists: items.iter().any(|it| it.len() > 1), items };
        for (place, (slot, note)) in slots.iter_mut().zip(notes).enumerate().take(columns.len()) {
            let is_input = matches!(slot.kind, SlotType::Category | SlotType::Float);
            if !is_input
                || [log.user, log.item].contains(&place)
                || self.labels.iter().any(|it| it.0 == place)
            {
                continue;
            }
            let values = values_of(&columns[place], slot.separator);
            let (subject, is_listed) = sample.subject_of(&values, joined_on.get(&place).copied());
            let most = values.iter().map(Vec::len).max().unwrap_or(1);
            let is_single = if is_listed {
                most == 1 || !joined_on.contains_key(&place)
            } else {
                most == 1 && slot.separator.is_none()
            };
            let is_number = slot.kind == SlotType::Float || slot.has_buckets();
            let has_few_values = is_number
                || HashSet::<&&[u8]>::from_iter(values.iter().flatten()).len() <= MOST_EVENT_KINDS;
            let fits = is_single
                || (!is_listed
                    && (slot.kind == SlotType::Category || slot.width != Some(Width::Any)));
            let (listed_in, whose) = match subject {
                Subject::User => (None, "user"),
                Subject::Item if fits && slot.weighted != Some(true) => {
                    (Some(&mut history.item_features), "item")
                }
                Subject::Event
                    if is_single && has_few_values && (history.guesses_items() || is_listed) =>
                {
                    (Some(&mut history.event_features), "event")
                }
                _ if !history.guesses_items() => continue,
                _ => {
                    *note = "it would give the target away, and is no use in a history".to_owned();
                    tracing::info!("column `{}` is left out: {note}", columns[place].heading);
                    *slot = SlotDesc {
                        column: slot.column.take(),
                        separator: slot.separator,
                        ..SlotDesc::skip(&slot.name)
                    };
                    continue;
                }
            };
            *note += &format!(", of the {whose}");
            let Some(features) = listed_in else { continue };
            features.push(slot.name.clone());
            if is_listed {
                (slot.per, slot.width) = (Some(history.item.clone()), None);
            } else if !is_single && slot.kind == SlotType::Category {
                slot.max_len = Some(most.clamp(1, MOST_VALUES));
            }
        }
        // A table from which no slot reads would be refused.
        let is_read = |join: &JoinDesc| {
            let is_its = |slot: &SlotDesc| {
                join.supplies(slot.column.as_ref().unwrap_or(&slot.name)).is_some()
            };
            slots.iter().any(|slot| slot.kind != SlotType::Skip && is_its(slot))
        };
        self.desc.joins.retain(is_read);
        self.desc.history = Some(history);
    }

    /// Checks and counts the log's first rows. `reader` makes a reader for a schema.
    pub(super) fn measure_log(
        &mut self,
        schema: &Schema,
        reader: impl FnOnce(Schema) -> BlockReader,
        cancel: &Cancel,
    ) -> Result<()> {
        let (layout, log) = (schema.layout()?, schema.log_schema()?);
        let (events, mut size) = (EventLog::new(layout, &log), LogSize::default());
        let (mut users, mut items) = (HashSet::new(), HashSet::<u64>::new());
        self.validate(reader(log.schema), COUNTED_ROWS, cancel, |batch, errors| {
            events.check(batch, errors, |user| _ = users.insert(user));
            items.extend(batch.columns[layout.item].ids());
            size.rows += batch.rows();
            size.events += batch.columns[layout.item].ids().len();
        })?;
        self.log = Some(LogSize { users: users.len(), items: items.len(), ..size });
        events.check_times()
    }
}
