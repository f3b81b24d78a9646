//! The part of `init` that is about a log of events: what each column describes, and the log's size.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use oxteam_base::{Batch, Cancel, Error, Result};

use super::{InferredDataset, Task, find};
use crate::detect::ColumnSample;
use crate::features::{FeatureBuffers, MissingKeys};
use crate::parse::Parser;
use crate::schema::{
    Format, HistoryDesc, HistoryTask, Schema, SlotDesc, SlotType, TextColumn, Width, key_hash,
    texts_of,
};
use crate::source::stream::{BlockReader, Cursor, RawBatch};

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
}

impl LogColumns {
    pub fn find(hints: &LogHints, columns: &[ColumnSample], format: Format) -> Result<Self> {
        let place = |flag: &str, name: &str| {
            find(columns, name, format).map_err(|error| error.context(flag))
        };
        let (user, item) = (place("--user", &hints.user)?, place("--item", &hints.item)?);
        let time = hints.time.as_ref().map(|name| place("--time", name)).transpose()?;
        if user == item || time.is_some_and(|time| time == user || time == item) {
            return Err(Error::config("--user, --item and --time must be different columns"));
        }
        Ok(Self { task: hints.task, user, item, time })
    }

    pub fn retrieves(&self) -> bool {
        self.task != HistoryTask::Ranking
    }
}

/// Whether rows with the same `key` nearly always have the same `value`. `None` if too few share one.
fn decides(key: &ColumnSample, value: &ColumnSample) -> Option<bool> {
    let (mut first, mut repeats, mut changes) = (HashMap::new(), 0, 0);
    for (key, value) in key.rows().zip(value.rows()) {
        let value: Vec<&[u8]> = value.collect();
        if let Some(before) = first.insert(Vec::from_iter(key), value.clone()) {
            (repeats, changes) = (repeats + 1, changes + usize::from(before != value));
        }
    }
    (repeats >= 20).then_some(100 * changes <= repeats)
}

/// The number of values in each row.
fn lengths<'a>(column: &'a ColumnSample, slot: &'a SlotDesc) -> impl Iterator<Item = usize> + 'a {
    let in_cell = |cell: &[u8]| {
        slot.separator.map_or(1, |it| crate::text::list_items(cell, it as u8).count())
    };
    column.rows().map(move |cells| cells.map(in_cell).sum())
}

impl InferredDataset {
    /// Adds `dataset.history`, and decides for each other column whether it describes the item, the
    /// user or only the event. `joined_on` has, for each column of a side table, the column of its key.
    pub(super) fn describe_log(
        &mut self,
        log: LogColumns,
        columns: &[ColumnSample],
        joined_on: &HashMap<usize, usize>,
    ) {
        let (slots, notes) = (&mut self.desc.slots, &mut self.notes);
        let (item, mut history) = (
            slots[log.item].clone(),
            HistoryDesc::new(log.task, &slots[log.user].name, &slots[log.item].name),
        );
        let has_lists = lengths(&columns[log.item], &item).any(|length| length > 1);
        slots[log.item].width = (!has_lists).then_some(Width::Fixed(1));
        history.time = log.time.map(|time| slots[time].name.clone());
        let clicks = self.labels.first().filter(|(_, task)| *task == Task::Binary);
        history.when = clicks.map(|(place, _)| slots[*place].name.clone());
        history.negatives =
            (self.labels.is_empty() && !log.retrieves()).then_some(RANKING_NEGATIVES);
        if log.retrieves() {
            self.desc.ins_id = TextColumn::Named(history.user.clone());
        }
        for (place, column) in columns.iter().enumerate() {
            let (slot, note) = (&mut slots[place], &mut notes[place]);
            if [log.user, log.item].contains(&place)
                || !matches!(slot.kind, SlotType::Category | SlotType::Float)
                || self.labels.iter().any(|it| it.0 == place)
            {
                continue;
            }
            let is_decided_by = |key: usize| match joined_on.get(&place) {
                Some(on) if *on == key => Some(true),
                on => decides(&columns[key], &columns[*on.unwrap_or(&place)])
                    .filter(|it| *it)
                    .or_else(|| decides(&columns[key], column)),
            };
            let most = lengths(column, slot).max().unwrap_or(1);
            let is_listed = has_lists
                && match joined_on.get(&place) {
                    Some(on) => *on == log.item && most == 1,
                    None => lengths(column, slot).eq(lengths(&columns[log.item], &item)),
                };
            let is_usable = slot.weighted != Some(true)
                && (slot.kind == SlotType::Category || most == 1 || slot.width != Some(Width::Any));
            if is_listed {
                (slot.per, slot.width) = (Some(item.name.clone()), None);
            } else if !has_lists && is_usable && is_decided_by(log.item) == Some(true) {
                let is_list =
                    slot.kind == SlotType::Category && (most > 1 || slot.separator.is_some());
                slot.max_len = is_list.then_some(most.clamp(1, MOST_VALUES));
            } else {
                let is_of_user = is_decided_by(log.user).unwrap_or(has_lists)
                    && joined_on.get(&place) != Some(&log.item);
                if is_of_user {
                    *note += ", of the user";
                } else if log.retrieves() {
                    *note = "it describes neither the user nor the item, so it is not known when recommending".to_owned();
                    tracing::info!("column `{}` is left out: {note}", column.heading);
                    *slot = SlotDesc {
                        column: slot.column.take(),
                        separator: slot.separator,
                        ..SlotDesc::skip(&slot.name)
                    };
                }
                continue;
            }
            *note += ", of the item";
            history.item_features.push(slot.name.clone());
        }
        // A table from which no slot reads would be refused.
        let is_read = |join: &crate::schema::JoinDesc| {
            let is_its = |slot: &SlotDesc| {
                join.supplies(slot.column.as_ref().unwrap_or(&slot.name)).is_some()
            };
            slots.iter().any(|slot| slot.kind != SlotType::Skip && is_its(slot))
        };
        self.desc.joins.retain(is_read);
        self.desc.history = Some(history);
    }
}

/// Counts the first rows of a log. `reader` makes a reader for a schema.
pub(super) fn measure(
    schema: &Schema,
    reader: impl FnOnce(Schema) -> BlockReader,
    cancel: &Cancel,
) -> Result<LogSize> {
    let log = schema.log_schema()?;
    let (item, reader) = (schema.layout()?.item, reader(log.schema));
    let (schema, order) = (Arc::clone(&reader.schema), Vec::from_iter(0..reader.files.len()));
    let (mut cursor, mut batch) =
        (Cursor::open(reader, &order, None, cancel)?, Batch::new(schema.slots()));
    let (mut raw, mut parser, mut errors) = (RawBatch::default(), Parser::default(), Vec::new());
    let (mut features, keys) = (FeatureBuffers::default(), MissingKeys::new(&schema));
    let (mut size, mut users, mut items) =
        (LogSize::default(), HashSet::new(), HashSet::<u64>::new());
    while size.rows < COUNTED_ROWS && cursor.next(&mut raw)? {
        features.fill(&schema, (&mut batch, &mut errors), &keys, |batch, errors| {
            parser.parse(&schema, raw.rows(), 0, batch, errors)
        });
        users.extend(
            (0..batch.rows()).flat_map(|row| texts_of(&batch.columns[log.user], row).map(key_hash)),
        );
        items.extend(batch.columns[item].ids());
        size.rows += batch.rows();
        size.events += batch.columns[item].ids().len();
    }
    Ok(LogSize { users: users.len(), items: items.len(), ..size })
}
