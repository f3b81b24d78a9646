//! From raw rows to a batch's columns.

pub(crate) mod csv;
mod multislot;

use oxteam_base::{Batch, Origin, Result};

use crate::Schema;
use crate::bad_rows::BadRows;
use crate::cursor::RawBatch;

/// One reader's parsing scratch.
#[derive(Default)]
pub(crate) struct Parser {
    cells: csv::Cells,
}

impl Parser {
    pub fn parse(
        &mut self,
        schema: &Schema,
        raw: &RawBatch,
        batch: &mut Batch,
        bad_rows: &BadRows,
    ) -> Result<()> {
        batch.reset(raw.number);
        batch.progress = raw.progress;
        let mut number = raw.number * schema.desc.batch_size as u64;
        for (block, range) in &raw.pieces {
            for span in &block.rows()[range.clone()] {
                let (bytes, row) = (block.bytes(), span.start as usize..span.end as usize);
                let parsed = match &block.layout {
                    Some(layout) => {
                        csv::parse_row(schema, layout, bytes, row, &mut self.cells, batch)
                    }
                    None => multislot::parse_row(schema, bytes, row, batch),
                };
                bad_rows.end_row(
                    parsed,
                    Origin { file: block.file, line: span.line, number },
                    batch,
                )?;
                number += 1;
            }
        }
        Ok(())
    }
}
