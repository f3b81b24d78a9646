//! Rows that an application supplies, from memory or through a reader of its own.

use std::ops::Range;

use oxteam_base::{Batch, Origin, Result};

use crate::Schema;

use crate::field::{Complaint, Kind, binary_label, end_row};

/// One row: a value list for each slot that is not skipped, in the order of the slots.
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

    fn append_to(&self, schema: &Schema, batch: &mut Batch) -> Result<(), Complaint> {
        if self.slots.len() != batch.columns.len() {
            return Err(format!(
                "expected {} slots, found {}",
                batch.columns.len(),
                self.slots.len()
            )
            .into());
        }
        for (text, wanted, column, key) in [
            (&self.ins_id, schema.has_ins_id(), &mut batch.ins_ids, "ins_id"),
            (&self.content, schema.desc.content, &mut batch.contents, "content"),
        ] {
            if wanted {
                column.push(text);
            } else if !text.is_empty() {
                return Err(format!("the row has its {key} set, but dataset.{key} is not").into());
            }
        }
        let fields = schema.fields.iter().filter(|field| field.kind != Kind::Skip);
        for ((field, values), column) in fields.zip(&self.slots).zip(&mut batch.columns) {
            let (Values::Floats(range) | Values::Ids(range) | Values::Texts(range)) = values;
            let range = range.clone();
            field.check_count(range.len())?;
            match (values, &field.kind) {
                (Values::Ids(_), Kind::Id) => column.ids_mut().extend(&self.ids[range]),
                (Values::Floats(_), Kind::Float { scale }) => {
                    column.floats_mut().extend(self.floats[range].iter().map(|x| x * scale));
                }
                (Values::Floats(_), Kind::Label(_)) => {
                    for x in &self.floats[range] {
                        let wrong =
                            || field.expected("a label (1, 0 or -1)", x.to_string().as_bytes());
                        column.floats_mut().push(binary_label(*x).ok_or_else(wrong)?);
                    }
                }
                (Values::Texts(_), _) => {
                    self.texts[range].iter().try_for_each(|text| field.push(text, column))?
                }
                _ => {
                    let advice = "use `floats` for a float or a label, `ids` for an id, and `texts` for a category";
                    return Err(format!(
                        "slot `{}` got values of another type; {advice}",
                        field.name
                    )
                    .into());
                }
            }
            end_row(column, schema.desc.drop_zeros);
        }
        Ok(())
    }
}

/// An application's own source of rows.
///
/// The workers share one reader and take a batch's worth of rows from it at a time, so the order
/// of batches does not depend on their number. A call that blocks delays cancellation.
pub trait Reader: Send {
    /// Called before each pass over the data; epochs count from 0 in each run.
    fn start(&mut self, epoch: usize) -> Result<()>;

    /// The next row, or `None` at the end of the pass.
    fn next_row(&mut self) -> Result<Option<Row>>;
}

/// Makes `rows` the batch with the given number, with an entry of `complaints` for each.
pub(crate) fn fill(
    schema: &Schema,
    rows: &[Row],
    number: u64,
    batch: &mut Batch,
    complaints: &mut Vec<Option<Complaint>>,
) {
    batch.reset(number);
    complaints.clear();
    for (row, number) in rows.iter().zip(number * schema.desc.batch_size as u64..) {
        complaints.push(
            row.append_to(schema, batch)
                .inspect_err(|_| schema.write_placeholder(batch, batch.rows()))
                .err(),
        );
        batch.origins.push(Origin { file: 0, line: number + 1, number });
    }
}
