//! Computing a batch's slots from its parsed columns: joins, times, crosses and `max_len`.

mod missing_keys;
mod steps;

use oxteam_base::{Batch, Error, Result, Tensor};

pub use self::missing_keys::KeyCounts;
pub(crate) use self::missing_keys::MissingKeys;
use self::steps::Inputs;
use crate::error::RowError;
use crate::parse::Given;
use crate::schema::{Column, Schema};

/// One thread's columns for the values on the way to a batch.
#[derive(Default)]
pub(crate) struct FeatureBuffers {
    parsed: Batch,
    computed: Vec<Tensor>,
}

impl FeatureBuffers {
    /// Lets `parse` fill a batch of the schema's parsed columns, and makes `batch` of that. A row
    /// that has an entry in `errors` holds placeholder values.
    #[inline]
    pub fn fill(
        &mut self,
        schema: &Schema,
        (batch, errors): (&mut Batch, &mut Vec<Option<RowError>>),
        missing: &MissingKeys,
        parse: impl FnOnce(&mut Batch, &mut Vec<Option<RowError>>),
    ) {
        let Some(features) = &schema.features else { return parse(batch, errors) };
        let Self { parsed, computed } = self;
        if parsed.columns.is_empty() {
            *parsed = Batch::new(&schema.parsed);
            *computed = features.types.iter().map(Tensor::empty).collect();
        }
        parse(parsed, errors);
        computed.iter_mut().for_each(|column| column.truncate(0));
        for (step, start) in features.steps.iter().zip(&features.starts) {
            let (earlier, own) = computed.split_at_mut(*start);
            Inputs { schema, parsed, computed: earlier, missing }.run(step, own, errors);
        }
        // The columns change places with the batch's old ones, so nothing is copied or allocated.
        std::mem::swap(batch, parsed);
        std::mem::swap(&mut batch.columns, &mut parsed.columns);
        for (to, from) in batch.columns.iter_mut().zip(&features.outputs) {
            match *from {
                Column::Parsed(column) => std::mem::swap(to, &mut parsed.columns[column]),
                Column::Computed(column) => std::mem::swap(to, &mut computed[column]),
            }
        }
    }
}

/// Makes batches of an application's rows, one call at a time.
#[derive(Default)]
pub struct RowParser {
    buffers: FeatureBuffers,
    errors: Vec<Option<RowError>>,
}

impl RowParser {
    /// Makes the rows one batch, or fails on the first bad one. Returns the keys of its joins.
    pub fn fill(
        &mut self,
        schema: &Schema,
        rows: Given<'_>,
        batch: &mut Batch,
    ) -> Result<Vec<KeyCounts>> {
        let missing = MissingKeys::new(schema);
        self.buffers.fill(schema, (batch, &mut self.errors), &missing, |batch, errors| {
            schema.parse_given(rows, batch, errors)
        });
        let broken = schema.broken_rules(batch);
        for (row, error) in self.errors.drain(..).enumerate() {
            if let Some(error) = error.or_else(|| schema.describe_violation(&broken, batch, row)) {
                return Err(Error::data(format!("row {}: {error}", row + 1)));
            }
        }
        Ok(missing.counts())
    }
}
