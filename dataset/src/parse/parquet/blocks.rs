//! Making blocks of a columnar file's decoded rows.

use std::ops::Range;

use super::{Column, Columns};
use crate::parse::block::{Block, BufferPool, Content, Span};

/// The decoded size to aim for. A block's rows are chosen by the size of the block before it.
const BLOCK_BYTES: usize = 1 << 20;
pub(super) const BLOCK_ROWS: Range<usize> = 16..8192;

pub(crate) struct ColumnBlocks {
    /// The rows that the next block should have, and those of all earlier ones.
    pub rows: usize,
    pub rows_done: u64,
    /// The fields that the file's path gives a value, by their indices.
    pub constants: Vec<(usize, Vec<u8>)>,
}

impl Default for ColumnBlocks {
    fn default() -> Self {
        Self { rows: BLOCK_ROWS.start, rows_done: 0, constants: Vec::new() }
    }
}

impl ColumnBlocks {
    /// The block of the next `rows`, which end at this `position` in the stored file.
    pub fn next(
        &mut self,
        (mut columns, rows): (Columns, usize),
        position: u64,
        file: u32,
        pool: &BufferPool,
    ) -> Block {
        for (field, value) in &self.constants {
            columns.0[*field] = vec![Column::constant(value, rows)];
        }
        let size: usize = columns.0.iter().flatten().map(Column::size).sum();
        self.rows = (rows * BLOCK_BYTES / size.max(1)).clamp(BLOCK_ROWS.start, BLOCK_ROWS.end);
        let (mut buffers, pool) = (pool.take(), pool.clone());
        let spans = (0..rows as u32).zip(self.rows_done + 1..);
        buffers.rows.extend(spans.map(|(start, line)| Span { start, end: start, line }));
        self.rows_done += rows as u64;
        let content = Content::Columns(columns);
        Block { buffers, content, file, size, position, flushes: false, pool }
    }
}
