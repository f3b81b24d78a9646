//! Apache Parquet. Read-ahead threads decode the columns, and readers convert their values.

mod blocks;
mod bulk;
mod column;
mod dictionary;
mod file;
mod names;
mod typed;

use std::io::Write;

use oxteam_base::{Batch, Tensor};

pub(crate) use self::blocks::ColumnBlocks;
pub(crate) use self::column::{Column, NULL, Scalar, Values, decimal};
pub(crate) use self::dictionary::{Dictionary, NO_ID};
pub(crate) use self::file::{ParquetFile, has_magic};
pub(crate) use self::typed::{Ticks, spell_uuid};
use super::{Run, TILE};
use crate::error::RowError;
use crate::parse::block::Content;
use crate::schema::{Field, Kind, Schema, Value, plain_category};

/// Shorter runs of rows, as a shuffle gives, are not worth converting in bulk.
const LEAST_BULK: usize = 4;

/// Some rows of one file: the columns that each field takes.
pub(crate) struct Columns(pub Vec<Vec<Column>>);

impl Columns {
    /// A row's values, with tabs between fields.
    pub fn to_text(&self, row: usize) -> Vec<u8> {
        let mut text = Vec::new();
        for (index, columns) in self.0.iter().filter(|columns| !columns.is_empty()).enumerate() {
            text.extend((index > 0).then_some(b'\t'));
            write_values(columns, row, &mut text);
        }
        text
    }
}

/// Writes a row's values with spaces between them.
fn write_values(columns: &[Column], row: usize, text: &mut Vec<u8>) {
    for (index, value) in columns.iter().flat_map(|column| column.row(row)).enumerate() {
        text.extend((index > 0).then_some(b' '));
        value.write(text);
    }
}

impl Scalar<'_> {
    pub fn to_text(self) -> Vec<u8> {
        let mut text = Vec::new();
        self.write(&mut text);
        text
    }

    /// Writes the value as a text file would have it, so that both formats give the same model.
    pub fn write(self, text: &mut Vec<u8>) {
        // Writing to a vector cannot fail.
        let _ = match self {
            Self::Null => Ok(()),
            Self::Text(bytes) => text.write_all(bytes),
            Self::Signed(whole) => text.write_all(itoa::Buffer::new().format(whole).as_bytes()),
            Self::Unsigned(whole) => text.write_all(itoa::Buffer::new().format(whole).as_bytes()),
            // A float this large may be a rounded id. With an exponent, id slots refuse it.
            Self::Single(x) if x.is_finite() && x.abs() > 16_777_216.0 => write_exponent(text, x),
            Self::Double(x) if x.is_finite() && x.abs() > 9_007_199_254_740_992.0 => {
                write_exponent(text, x)
            }
            Self::Single(x) => write!(text, "{x}"),
            Self::Double(x) => write!(text, "{x}"),
            Self::Pair(index, x) => write!(text, "{index}:{x}"),
        };
    }
}

fn write_exponent(text: &mut Vec<u8>, x: impl std::fmt::LowerExp) -> std::io::Result<()> {
    text.write_all(format!("{x:e}").replace('e', "e+").as_bytes())
}

/// Appends the rows to the batch. A bad row gets placeholders, and its first error in `errors`.
pub(super) fn append(
    schema: &Schema,
    runs: &[Run<'_>],
    text: &mut Vec<u8>,
    batch: &mut Batch,
    errors: &mut [Option<RowError>],
) {
    let (mut first_row, mut left) = (0, Vec::new());
    for runs in runs.chunks(TILE) {
        for (index, field) in schema.fields.iter().enumerate().filter(|(_, field)| field.is_used())
        {
            let own = runs.iter().map(|(block, rows)| match &block.content {
                Content::Columns(all) => (&all.0[index][..], rows.clone()),
                _ => (&[][..], rows.clone()),
            });
            for texts in field.texts(&mut batch.ins_ids, &mut batch.contents) {
                for (columns, rows) in own.clone() {
                    for row in rows {
                        write_values(columns, row, &mut texts.bytes);
                        texts.push(&[]);
                    }
                }
            }
            if matches!(field.kind, Kind::Skip) {
                continue;
            }
            // Rows that cannot go in bulk wait in `left`, to go one by one.
            let (out, mut next) = (&mut batch.columns[..], first_row);
            for (columns, rows) in own {
                if rows.len() >= LEAST_BULK {
                    next += by_row(field, &mut left, (out, next), text, errors);
                    if bulk::append(field, columns, rows.clone(), &mut out[field.column]) {
                        next += rows.len();
                        continue;
                    }
                }
                left.extend(rows.map(|row| (columns, row)));
            }
            by_row(field, &mut left, (out, next), text, errors);
        }
        first_row += runs.iter().map(|(_, rows)| rows.len()).sum::<usize>();
    }
}

/// Appends a slot of the `rows` from the batch's `first_row` on, empties them, and returns how many
/// they were.
fn by_row(
    field: &Field,
    rows: &mut Vec<(&[Column], usize)>,
    (out, first_row): (&mut [Tensor], usize),
    text: &mut Vec<u8>,
    errors: &mut [Option<RowError>],
) -> usize {
    // A tile at a time, as the fast path makes room for all the rows that it is given.
    for (tile, first_row) in rows.chunks(TILE).zip((first_row..).step_by(TILE)) {
        let mut done = 0;
        while done < tile.len() {
            done += fill_plain(field, &tile[done..], &mut out[field.column]);
            let Some((columns, row)) = tile.get(done) else { break };
            field.fill_row(out, first_row + done, &mut errors[first_row + done], |out| {
                columns.iter().try_for_each(|column| {
                    column.items(*row).try_for_each(|item| {
                        match (column.known_id(item), column.item(item)) {
                            (Some(id), _) => field.push(Some(Value::Id(id)), 1.0, out),
                            (_, Scalar::Null) if column.is_list() => field.push_missing_item(out),
                            (_, value) => push(field, value, text, out),
                        }
                    })
                })
            });
            done += 1;
        }
    }
    rows.drain(..).count()
}

/// The fast path: appends the leading rows whose columns each hold one value of the slot's type.
fn fill_plain(field: &Field, rows: &[(&[Column], usize)], column: &mut Tensor) -> usize {
    match field.kind {
        _ if !field.is_plain() || rows[0].0.iter().any(Column::is_list) => 0,
        Kind::Id => field.fill_plain(column, Tensor::ids_mut, rows, |(columns, row), place| {
            match columns.get(place)?.single(*row) {
                Scalar::Signed(id) => Some(id.cast_unsigned()),
                Scalar::Unsigned(id) => Some(id),
                _ => None,
            }
        }),
        Kind::Float => {
            field.fill_plain(column, Tensor::floats_mut, rows, |(columns, row), place| {
                let x = match columns.get(place)?.single(*row) {
                    Scalar::Signed(whole) => whole as f32,
                    Scalar::Single(x) => x,
                    Scalar::Double(x) => x as f32,
                    _ => return None,
                };
                (!x.is_nan()).then_some(x)
            })
        }
        Kind::Category { seed } => {
            field.fill_plain(column, Tensor::ids_mut, rows, |(columns, row), place| {
                if let id @ Some(_) = columns.get(place)?.known_id(*row) {
                    return id;
                }
                match columns.get(place)?.single(*row) {
                    Scalar::Text(text) if field.is_canonical => {
                        field.read_plain(text, text.len())?.id()
                    }
                    Scalar::Text(text) => plain_category(text, seed),
                    Scalar::Signed(code) => Some(bulk::category_of(code, seed)),
                    Scalar::Unsigned(code) => Some(bulk::category_of(code, seed)),
                    _ => None,
                }
            })
        }
        _ => 0,
    }
}

#[inline(always)]
fn push(
    field: &Field,
    value: Scalar<'_>,
    text: &mut Vec<u8>,
    columns: &mut [Tensor],
) -> Result<(), RowError> {
    let float = |x: f32| {
        if x.is_nan() {
            // Data frames write NaN for a missing value. Only a float without a default keeps it.
            (!matches!(field.kind, Kind::Float) || field.has_default()).then_some(None)
        } else {
            field.read_number(x).map(Some)
        }
    };
    let direct = match (value, &field.kind) {
        (Scalar::Null, _) if field.separator.is_some() => return Ok(()),
        (Scalar::Null, _) => Some(None),
        (Scalar::Text(cell), _) => return field.push_cell(cell, columns),
        _ if field.has_missing_markers() => None,
        (Scalar::Pair(index, x), Kind::Id) if field.weighted => {
            return field.push(Some(Value::Id(index)), x as f32, columns);
        }
        (Scalar::Pair(..), _) => None,
        (Scalar::Signed(id), Kind::Id) => Some(Some(Value::Id(id.cast_unsigned()))),
        (Scalar::Unsigned(id), Kind::Id) => Some(Some(Value::Id(id))),
        (Scalar::Signed(whole), _) => float(whole as f32),
        (Scalar::Unsigned(whole), _) => float(whole as f32),
        (Scalar::Single(x), _) => float(x),
        (Scalar::Double(x), _) => float(x as f32),
    };
    if let Some(value) = direct {
        return field.push(value, 1.0, columns);
    }
    text.clear();
    value.write(text);
    match value {
        Scalar::Single(x) if matches!(field.kind, Kind::Id) && x.abs() > 16_777_216.0 => {
            Err(field.expected("an id", text).hint(crate::text::ROUNDED_ID))
        }
        _ => field.push_text(text, columns),
    }
}
