//! Rows that an application builds value by value, and how they become a batch.

use std::ops::Range;

use oxteam_base::{Batch, Origin};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::{RowError, quote};
use crate::schema::{Kind, Schema, Value};

/// One row: a value list for each slot that is not skipped, in the order of the slots.
///
/// Crosses and joined slots are computed, and take no list. A column that times or keys are read
/// from takes one, at its first slot or else at the end.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    ins_id: Vec<u8>,
    content: Vec<u8>,
    slots: Vec<Values>,
    floats: Vec<f32>,
    ids: Vec<u64>,
    texts: Vec<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq)]
enum Values {
    Floats(Range<usize>),
    Ids(Range<usize>),
    Texts(Range<usize>),
}

fn append<T>(all: &mut Vec<T>, values: impl IntoIterator<Item = T>) -> Range<usize> {
    let start = all.len();
    all.extend(values);
    start..all.len()
}

impl Row {
    /// A row with no slots yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the instance id. The dataset must have `ins_id` set.
    #[must_use]
    pub fn ins_id(mut self, ins_id: impl Into<Vec<u8>>) -> Self {
        self.ins_id = ins_id.into();
        self
    }

    /// Sets the content. The dataset must have `content` set.
    #[must_use]
    pub fn content(mut self, content: impl Into<Vec<u8>>) -> Self {
        self.content = content.into();
        self
    }

    /// Adds the next slot, a `float` or a `label`.
    #[must_use]
    pub fn floats(mut self, values: impl IntoIterator<Item = f32>) -> Self {
        self.slots.push(Values::Floats(append(&mut self.floats, values)));
        self
    }

    /// Adds the next slot, an `id`.
    #[must_use]
    pub fn ids(mut self, values: impl IntoIterator<Item = u64>) -> Self {
        self.slots.push(Values::Ids(append(&mut self.ids, values)));
        self
    }

    /// Adds the next slot, of any type, spelt as it would be in a file.
    #[must_use]
    pub fn texts(mut self, values: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        self.slots.push(Values::Texts(append(&mut self.texts, values.into_iter().map(Into::into))));
        self
    }

    /// The row's text values with tabs between them, for messages.
    pub(crate) fn to_text(&self) -> Vec<u8> {
        self.texts.join(&b'\t')
    }

    pub(crate) fn hash(&self, seed: u64) -> u64 {
        let parts = [
            &self.ins_id,
            &self.content,
            bytemuck::cast_slice(&self.floats),
            bytemuck::cast_slice(&self.ids),
        ];
        parts
            .into_iter()
            .chain(self.texts.iter().map(Vec::as_slice))
            .fold(seed, |hash, part| xxh3_64_with_seed(part, hash))
    }

    /// Appends it as row number `row`.
    fn append_to(&self, schema: &Schema, batch: &mut Batch, row: usize) -> Result<(), RowError> {
        let slots = schema.row_inputs.len();
        if self.slots.len() != slots {
            let inputs =
                schema.features.as_ref().map(|_| Vec::from_iter(schema.input_names()).join(", "));
            return Err(RowError::new(format!("expected {slots} slots"), self.slots.len())
                .hint(&inputs.unwrap_or_default()));
        }
        for (text, wanted, column, key) in [
            (&self.ins_id, schema.desc.has_ins_id(), &mut batch.ins_ids, "ins_id"),
            (&self.content, schema.desc.has_content(), &mut batch.contents, "content"),
        ] {
            if wanted {
                column.push(text);
            } else if !text.is_empty() {
                let reason = format!("expected no {key}, as dataset.{key} is not set");
                return Err(RowError::new(reason, quote(text)));
            }
        }
        let columns = &mut batch.columns[..];
        for (field, input) in &schema.row_fields {
            let field = &schema.fields[*field];
            match &self.slots[*input] {
                Values::Ids(range) if matches!(field.kind, Kind::Text) => {
                    self.ids[range.clone()].iter().try_for_each(|id| field.push_text(itoa::Buffer::new().format(*id).as_bytes(), columns))
                }
                Values::Floats(range) if matches!(field.kind, Kind::Text) => self.floats[range.clone()].iter().try_for_each(|x| {
                    if x.abs() > 16_777_216.0 {
                        let hint = "32 bits have lost its last digits; use `ids` or `texts`";
                        return Err(field.expected("a key or a time", x.to_string().as_bytes()).hint(hint));
                    }
                    field.push_text(if x.is_nan() { String::new() } else { x.to_string() }.as_bytes(), columns)
                }),
                Values::Ids(range) if matches!(field.kind, Kind::Id) => {
                    self.ids[range.clone()].iter().try_for_each(|id| field.push(Some(Value::Id(*id)), 1.0, columns))
                }
                Values::Floats(range) if field.kind.holds_numbers() => self.floats[range.clone()].iter().try_for_each(|x| {
                    let missing = x.is_nan() && field.has_default();
                    field.push((!missing).then(|| field.value_of(*x)).transpose()?, 1.0, columns)
                }),
                Values::Texts(range) => self.texts[range.clone()].iter().try_for_each(|text| field.push_text(text, columns)),
                _ => Err(RowError::new(field.expectation("values of its type"), "others")
                    .hint("use `floats` for a float or a label, `ids` for an id, and `texts` for a category")),
            }?;
            field.end_row(columns, row)?;
        }
        Ok(())
    }
}

impl Schema {
    /// Makes `rows` the batch with the given number, and gives `errors` an entry for each row.
    /// Each row comes with its index among all of the application's rows.
    pub(crate) fn parse_rows<'a>(
        &self,
        rows: impl Iterator<Item = (u64, &'a Row)>,
        number: u64,
        batch: &mut Batch,
        errors: &mut Vec<Option<RowError>>,
    ) {
        batch.reset(number);
        errors.clear();
        for ((index, row), number) in rows.zip(number * self.desc.batch_size as u64..) {
            let outcome = row.append_to(self, batch, batch.rows());
            errors.push(outcome.inspect_err(|_| self.write_placeholder(batch, batch.rows())).err());
            batch.origins.push(Origin { file: 0, line: index + 1, number });
        }
        self.fields.iter().for_each(|field| field.finish_column(&mut batch.columns));
    }
}
