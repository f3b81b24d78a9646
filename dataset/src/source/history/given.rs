//! Batches of an application's rows, each of which brings its own history.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use oxteam_base::{Batch, Result, history as slot_names};

use super::catalogue::Catalogue;
use super::columns::{Contents, fill_with_items};
use super::events::NO_VALUE;
use super::examples::Entry;
use crate::features::{KeyCounts, RowParser};
use crate::parse::Given;
use crate::schema::Schema;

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
        })
    }

    /// The layout of the rows.
    pub fn row_schema(&self) -> &Schema {
        &self.given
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
            let item =
                |at: usize| self.history.map_or(0, |history| given.columns[history].ids()[at]);
            let number = |at: &usize| self.catalogue.number_of(item(*at));
            let places: Vec<usize> =
                places.filter(|at| !layout.desc.retrieves() || number(at).is_some()).collect();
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
