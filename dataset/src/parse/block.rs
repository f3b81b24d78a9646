//! Whole rows of one file, not yet parsed.

use std::sync::Arc;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::parse::csv::Layout;
use crate::parse::parquet::Columns;

/// The bytes that follow a block's last row, so that parsers can look past any row's end.
pub(crate) const PADDING: usize = 64;
pub(crate) const FULL_BLOCK: usize = 512 << 10;

/// One row's place in its block, without its line ending. In Parquet, `start` is its index.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: u32,
    pub end: u32,
    pub line: u64,
}

#[derive(Default)]
pub(crate) struct Buffers {
    pub bytes: Vec<u8>,
    pub rows: Vec<Span>,
}

/// Blocks that have been parsed give their memory back through this.
#[derive(Clone, Default)]
pub(crate) struct BufferPool(Arc<Mutex<Vec<Buffers>>>);

impl BufferPool {
    /// Buffers with no rows, and any bytes.
    pub fn take(&self) -> Buffers {
        let mut buffers = self.0.lock().pop().unwrap_or_default();
        buffers.rows.clear();
        buffers
    }
}

pub(crate) enum Content {
    Lines {
        /// The file is MultiSlot text without the optional slots.
        lacks_optional: bool,
    },
    /// Lines of cells; `quotes` says whether any line has a quote.
    Cells {
        layout: Arc<Layout>,
        quotes: bool,
    },
    Columns(Columns),
}

pub(crate) struct Block {
    pub buffers: Buffers,
    pub content: Content,
    pub file: u32,
    /// The bytes of its rows, in memory.
    pub size: usize,
    /// The stored bytes of the file, up to its end.
    pub position: u64,
    /// It is from a pipe that had nothing more to give, so its rows should not wait for others.
    pub flushes: bool,
    pub pool: BufferPool,
}

impl Block {
    pub fn rows(&self) -> &[Span] {
        &self.buffers.rows
    }

    pub fn raw_rows(&self) -> impl Iterator<Item = RawRow<'_>> {
        self.rows().iter().map(|span| RawRow { block: self, span })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // A buffer that grew for one long row would stay large for good.
        if self.buffers.bytes.len() <= 2 * FULL_BLOCK {
            self.pool.0.lock().push(std::mem::take(&mut self.buffers));
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RawRow<'a> {
    pub block: &'a Block,
    pub span: &'a Span,
}

impl<'a> RawRow<'a> {
    /// The row's text, and then `padding` more bytes, up to [`PADDING`].
    #[inline(always)]
    pub fn padded(self, padding: usize) -> &'a [u8] {
        &self.block.buffers.bytes[self.span.start as usize..self.span.end as usize + padding]
    }

    /// A hash of its text or, from Parquet, of its place.
    pub fn hash(self, seed: u64) -> u64 {
        match self.block.content {
            Content::Columns(_) => xxh3_64_with_seed(&self.span.line.to_le_bytes(), seed),
            _ => xxh3_64_with_seed(self.padded(0), seed),
        }
    }

    /// Whether it is a line of cells that are all empty.
    pub fn is_blank(self) -> bool {
        let Content::Cells { layout, .. } = &self.block.content else { return false };
        self.padded(0).iter().all(|byte| *byte == layout.dialect.separator || *byte == b' ')
    }

    /// The row as its file has it or, from Parquet, its values as text.
    pub fn to_text(self) -> Vec<u8> {
        match &self.block.content {
            Content::Columns(columns) => columns.to_text(self.span.start as usize),
            _ => self.padded(0).to_vec(),
        }
    }
}
