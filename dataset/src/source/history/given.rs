//! Batches of an application's rows, each of which brings its own history.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use oxteam_base::{Batch, Error, Result, history as slot_names};

use super::catalogue::Catalogue;
use super::columns::{Contents, fill_with_items, per_second};
use super::events::NO_VALUE;
use super::examples::Entry;
use crate::features::{KeyCounts, RowParser};
use crate::parse::{Column, Given, Input, Values};
use crate::schema::Schema;

/// A first time from here on counts from 1970, and 32 bits hold it only to a minute or worse.
const TOO_LATE: f32 = 1e9;

/// Makes such batches for a saved model.
pub struct GivenHistories {
    schema: Schema,
    /// The schema of the rows, and for each of the log's slots its column there.
    given: Schema,
    columns: Vec<Option<usize>>,
    history: Option<usize>,
    event_features: Vec<Option<usize>>,
    seconds: Option<usize>,
    catalogue: Arc<Catalogue>,
    /// The items that were left out of histories, since that was last asked.
    unknown_items: AtomicU64,
}

impl GivenHistories {
    /// The rows have only the slots that are `used`.
    pub fn new(schema: &Schema, used: &HashSet<String>, catalogue: Arc<Catalogue>) -> Result<Self> {
        let (layout, given) = (schema.layout()?, schema.with_given_history(used)?);
        let find = |name: &str| given.slots().iter().position(|slot| slot.name == name);
        let columns =
            schema.slots()[..layout.own_slots].iter().map(|slot| find(&slot.name)).collect();
        let name = slot_names::history(&layout.desc.item);
        let (history, seconds) = (find(&name), find(&slot_names::seconds(&name)));
        let event_features =
            layout.event_features.iter().map(|it| find(&format!("{name}.{}", it.name))).collect();
        Ok(Self {
            schema: schema.clone(),
            given,
            columns,
            history,
            event_features,
            seconds,
            catalogue,
            unknown_items: AtomicU64::new(0),
        })
    }

    /// The layout of the rows.
    pub fn row_schema(&self) -> &Schema {
        &self.given
    }

    /// What each row must have.
    pub fn inputs(&self) -> Vec<Input> {
        self.given.inputs_where(|name| self.schema.desc().slot_named(name).is_some())
    }

    /// The history's slot, and how many items the catalogue has lacked since the last call.
    pub fn take_unknown_items(&self) -> Option<(&str, u64)> {
        Some((
            &self.given.slots()[self.history?].name,
            self.unknown_items.swap(0, Ordering::Relaxed),
        ))
    }

    /// The place of the times among the columns, and the same as seconds since each row's first, which
    /// 32 bits can hold.
    fn relative_times(&self, columns: &[Option<&Column>]) -> Option<(usize, Column)> {
        let name = &self.given.slots()[self.seconds?].name;
        let place = self.given.input_names().position(|input| input == name)?;
        let (column, mut times) = (columns[place]?, columns[place]?.doubles()?);
        for row in column.rows.ranges().filter(|row| !row.is_empty()) {
            let first = times[row.start];
            times[row].iter_mut().for_each(|time| *time = (*time - first) / per_second(first));
        }
        Some((
            place,
            Column { values: Values::Doubles(times), rows: column.rows.clone(), ..*column },
        ))
    }

    /// As [`RowParser::fill`]. `had` gets the numbers of each row's items that the catalogue has.
    pub fn fill(
        &self,
        parser: &mut RowParser,
        rows: Given<'_>,
        batch: &mut Batch,
        had: &mut Vec<Vec<u32>>,
    ) -> Result<Vec<KeyCounts>> {
        let (layout, mut given) = (self.schema.layout()?, Batch::new(self.given.slots()));
        let (relative, mut columns);
        let rows = match rows {
            Given::Columns(all, count) if let Some(found) = self.relative_times(all) => {
                (relative, columns) = (found, all.to_vec());
                columns[relative.0] = Some(&relative.1);
                Given::Columns(&columns, count)
            }
            rows => rows,
        };
        let (keys, mut contents) =
            (parser.fill(&self.given, rows, &mut given)?, Contents::default());
        batch.reset(0);
        had.clear();
        for row in 0..rows.rows() {
            for (column, from) in batch.columns.iter_mut().zip(&self.columns) {
                match from {
                    Some(from) => column.push_row_of(&given.columns[*from], row),
                    None => column.write_placeholder(row),
                }
            }
            let places = self.history.map_or(0..0, |history| given.columns[history].row_range(row));
            let first_time =
                self.seconds.and_then(|it| given.columns[it].floats()[places.clone()].first());
            if first_time.is_some_and(|time| *time >= TOO_LATE) {
                let problem = "32 bits have lost the last digits of the history's times; count them from its first event";
                return Err(Error::data(format!("row {}: {problem}", row + 1)));
            }
            let all = places.len();
            let item =
                |at: usize| self.history.map_or(0, |history| given.columns[history].ids()[at]);
            let number = |at: &usize| self.catalogue.number_of(item(*at));
            let places: Vec<usize> =
                places.filter(|at| !layout.desc.retrieves() || number(at).is_some()).collect();
            if places.len() < all {
                self.unknown_items.fetch_add((all - places.len()) as u64, Ordering::Relaxed);
            }
            had.push(places.iter().filter_map(number).collect());
            for &at in &places[places.len().saturating_sub(layout.desc.max_len)..] {
                let time =
                    self.seconds.map_or(0.0, |seconds| given.columns[seconds].floats()[at].into());
                contents.entries.push(Entry { item: item(at), time, row: Default::default() });
                let bits = |column: usize| {
                    let column = &given.columns[column];
                    column.floats().get(at).map_or_else(|| column.ids()[at], |x| x.to_bits().into())
                };
                contents
                    .event_values
                    .extend(self.event_features.iter().map(|it| it.map_or(NO_VALUE, bits)));
            }
            contents.ends.push(contents.entries.len());
        }
        contents.without_targets(layout.desc.task);
        (batch.origins, batch.ins_ids, batch.contents) =
            (given.origins, given.ins_ids, given.contents);
        contents.write(layout, &self.catalogue, batch);
        Ok(keys)
    }

    /// Makes a batch whose candidates are these items of the catalogue.
    pub fn fill_with_items(&self, items: Range<usize>, batch: &mut Batch) -> Result<()> {
        batch.reset(0);
        fill_with_items(
            (self.schema.layout()?, &self.catalogue),
            items,
            &mut Contents::default(),
            batch,
        );
        Ok(())
    }
}
