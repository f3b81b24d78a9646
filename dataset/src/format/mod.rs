//! From raw rows to a batch's columns.

pub(crate) mod csv;
mod multislot;

use oxteam_base::{Batch, Origin};

use crate::Schema;
use crate::cursor::RawBatch;
use crate::field::Complaint;

/// One reader's parsing scratch.
#[derive(Default)]
pub(crate) struct Parser {
    cells: csv::Cells,
}

impl Parser {
    /// Makes `raw` the batch, with an entry of `complaints` for each row. A row that has a
    /// complaint holds placeholder values.
    pub fn parse(
        &mut self,
        schema: &Schema,
        raw: &RawBatch,
        batch: &mut Batch,
        complaints: &mut Vec<Option<Complaint>>,
    ) {
        batch.reset(raw.number);
        batch.progress = raw.progress;
        complaints.clear();
        for (block, range) in &raw.pieces {
            for rows in block.rows()[range.clone()].chunks(multislot::TILE) {
                let first = batch.rows();
                let numbers = raw.number * schema.desc.batch_size as u64 + first as u64..;
                batch.origins.extend(rows.iter().zip(numbers).map(|(row, number)| Origin {
                    file: block.file,
                    line: row.line,
                    number,
                }));
                complaints.resize_with(batch.rows(), || None);
                let Some(layout) = &block.layout else {
                    multislot::parse_tile(
                        schema,
                        block.bytes(),
                        rows,
                        batch,
                        &mut complaints[first..],
                    );
                    continue;
                };
                for (row, span) in (first..).zip(rows) {
                    let text = span.start as usize..span.end as usize;
                    complaints[row] =
                        csv::parse_row(schema, layout, block.bytes(), text, &mut self.cells, batch)
                            .err();
                    if complaints[row].is_some() {
                        schema.write_placeholder(batch, row);
                    }
                }
            }
        }
    }
}
