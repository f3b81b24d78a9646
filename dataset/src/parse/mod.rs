//! Parsing rows of each format into the columns of a batch.
//!
//! Each parser has a fast path for "plain" values, which are written in the usual way and have no
//! blanks around them. All other values go through `Field::read`.

pub(crate) mod block;
pub(crate) mod csv;
mod headings;
mod keyed;
pub(crate) mod multislot;
mod numbers;
pub(crate) mod parquet;
mod row;
#[cfg(target_arch = "x86_64")]
mod simd;

use oxteam_base::{Batch, Origin};

pub use self::row::Row;
use crate::error::RowError;
use crate::parse::block::RawRow;
use crate::schema::{Format, Schema};

/// A tile is this many rows, parsed together slot by slot. Their text fits in the L1 cache.
const TILE: usize = 32;

/// One reader's buffers for parsing.
#[derive(Default)]
pub(crate) struct Parser {
    lines: multislot::Scratch,
    cells: csv::Cells,
    dense: keyed::DenseValues,
    text: Vec<u8>,
}

impl Parser {
    /// Makes `rows` the batch with the given number, and gives `errors` an entry for each row. A
    /// row that has an error holds placeholder values.
    pub fn parse<'a>(
        &mut self,
        schema: &Schema,
        mut rows: impl Iterator<Item = RawRow<'a>>,
        number: u64,
        batch: &mut Batch,
        errors: &mut Vec<Option<RowError>>,
    ) {
        batch.reset(number);
        errors.clear();
        let Self { lines, cells, dense, text } = self;
        while let Some(row) = rows.next() {
            let (mut tile, mut count) = ([row; TILE], 1);
            for (place, row) in tile[1..].iter_mut().zip(&mut rows) {
                (*place, count) = (row, count + 1);
            }
            let (tile, first) = (&tile[..count], batch.rows());
            let numbers = number * schema.desc.batch_size as u64 + first as u64..;
            let origin = |(row, number): (&RawRow<'_>, u64)| Origin {
                file: row.block.file,
                line: row.span.line,
                number,
            };
            batch.origins.extend(tile.iter().zip(numbers).map(origin));
            errors.resize_with(batch.rows(), || None);
            let errors = &mut errors[first..];
            match schema.desc.format {
                Format::MultiSlot => {
                    prefetch(tile);
                    multislot::parse_tile(schema, tile, lines, batch, errors)
                }
                Format::Csv | Format::Tsv => csv::parse_tile(schema, tile, cells, batch, errors),
                Format::Parquet => parquet::parse_tile(schema, tile, text, batch, errors),
                Format::SlotValue | Format::ValueSlot | Format::LibSvm | Format::LibFfm => {
                    keyed::parse_tile(schema, tile, dense, batch, errors)
                }
            }
        }
        schema.fields.iter().for_each(|field| field.finish_column(&mut batch.columns));
    }
}

/// Loads the rows' cache lines in order, so that the misses overlap rather than stall the parser.
#[inline]
fn prefetch(tile: &[RawRow<'_>]) {
    const LINES: usize = 16;
    let touch = |row: &RawRow<'_>| {
        row.padded(63).as_chunks::<64>().0.iter().take(LINES).fold(0, |all, line| all | line[0])
    };
    std::hint::black_box(tile.iter().map(touch).fold(0, |all, byte| all | byte));
}
