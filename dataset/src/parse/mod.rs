//! Parsing rows of each format into the columns of a batch.
//!
//! Each parser has a fast path for "plain" values, which are written in the usual way and have no
//! blanks around them. All other values go through `Field::read`.

pub(crate) mod arrow;
pub(crate) mod block;
mod columns;
pub(crate) mod csv;
mod headings;
pub(crate) mod json;
mod keyed;
pub(crate) mod multislot;
mod numbers;
pub(crate) mod parquet;
mod parsed;
pub(crate) mod partitions;
mod row;
#[cfg(target_arch = "x86_64")]
mod simd;

use std::ops::Range;

use oxteam_base::{Batch, Origin};

pub use self::arrow::DataFrame;
pub use self::columns::{Column, Columns, Given, Input, InputKind, RowEnds, Values};
pub(crate) use self::parsed::Remark;
pub use self::row::Row;
use crate::error::RowError;
use crate::parse::block::{Block, Content, FULL_BLOCK, RawRow};
use crate::schema::{Format, Schema};

/// A tile is this many rows, parsed together slot by slot. Their text fits in the L1 cache.
const TILE: usize = 32;

/// One reader's buffers for parsing.
#[derive(Default)]
pub(crate) struct Parser {
    lines: multislot::Scratch,
    cells: csv::Cells,
    dense: keyed::DenseValues,
    json: json::Scratch,
    text: Vec<u8>,
}

impl Parser {
    /// Makes `rows` the batch with the given number, and gives `errors` an entry for each row. A
    /// row that has an error holds placeholder values.
    pub fn parse<'a>(
        &mut self,
        schema: &Schema,
        rows: impl Iterator<Item = RawRow<'a>>,
        number: u64,
        batch: &mut Batch,
        errors: &mut Vec<Option<RowError>>,
    ) {
        batch.reset(number);
        errors.clear();
        let Self { lines, cells, dense, json, text } = self;
        let (mut rows, first_number) = (rows.peekable(), number * schema.desc.batch_size as u64);
        if let Some(first) = rows.peek()
            && let content @ (Content::Parsed(_) | Content::Columns(_)) = &first.block.content
        {
            let runs = runs_of(rows.zip(first_number..), &mut batch.origins);
            errors.resize_with(batch.rows(), || None);
            if matches!(content, Content::Parsed(_)) {
                return parsed::append(&runs, batch, errors);
            }
            parquet::append(schema, &runs, text, batch, errors);
            // A data frame that is scored lacks what came before the slots in the training's files.
            let [ins_id, content, logkey] = schema.desc.prefixes();
            for (texts, lacks) in
                [(&mut batch.ins_ids, ins_id || logkey), (&mut batch.contents, content)]
            {
                if lacks {
                    texts.truncate(0);
                    (0..errors.len()).for_each(|_| texts.push(b""));
                }
            }
            return schema.fields.iter().for_each(|field| field.finish_column(&mut batch.columns));
        }
        while let Some(row) = rows.next() {
            let (mut tile, mut count) = ([row; TILE], 1);
            if lines.has_lists() {
                // Lists are not read side by side, so a large tile ends with its block, to save a copy.
                let (mut bytes, mut is_one_block) = (row.padded(0).len(), true);
                while count < TILE
                    && let Some(next) = rows.next_if(|next| {
                        let was_one_block = is_one_block;
                        is_one_block &= std::ptr::eq(next.block, row.block);
                        is_one_block == was_one_block || bytes < FULL_BLOCK / 16
                    })
                {
                    (tile[count], count, bytes) = (next, count + 1, bytes + next.padded(0).len());
                }
            } else {
                for (place, row) in tile[1..].iter_mut().zip(&mut rows) {
                    (*place, count) = (row, count + 1);
                }
            }
            let (tile, first) = (&tile[..count], batch.rows());
            batch.origins.extend(tile.iter().zip(first_number + first as u64..).map(origin_of));
            errors.resize_with(batch.rows(), || None);
            let errors = &mut errors[first..];
            match schema.desc.format {
                Format::MultiSlot => {
                    prefetch(tile);
                    multislot::parse_tile(schema, tile, lines, batch, errors)
                }
                Format::Csv | Format::Tsv => csv::parse_tile(schema, tile, cells, batch, errors),
                Format::SlotValue | Format::ValueSlot | Format::LibSvm | Format::LibFfm => {
                    keyed::parse_tile(schema, tile, dense, batch, errors)
                }
                Format::Jsonl => json::parse_tile(schema, tile, json, batch, errors),
                Format::Parquet | Format::Arrow => unreachable!("their blocks hold columns"),
            }
        }
        schema.fields.iter().for_each(|field| field.finish_column(&mut batch.columns));
    }
}

/// Consecutive rows of a block that holds columns.
type Run<'a> = (&'a Block, Range<usize>);

/// Groups numbered rows into runs, and appends their origins.
fn runs_of<'a>(
    rows: impl Iterator<Item = (RawRow<'a>, u64)>,
    origins: &mut Vec<Origin>,
) -> Vec<Run<'a>> {
    let mut runs: Vec<Run<'a>> = Vec::new();
    rows.for_each(|(row, number)| {
        origins.push(origin_of((&row, number)));
        let index = row.span.start as usize;
        match runs.last_mut() {
            Some((block, run)) if std::ptr::eq(*block, row.block) && run.end == index => {
                run.end += 1
            }
            _ => runs.push((row.block, index..index + 1)),
        }
    });
    runs
}

#[inline]
fn origin_of((row, number): (&RawRow<'_>, u64)) -> Origin {
    Origin { file: row.block.file, line: row.span.line, number }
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
