//! Blocks: whole rows of one file that have been found, but not yet parsed.

use std::sync::Arc;

use oxteam_base::Batch;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::parse::Remark;
use crate::parse::csv::Layout;
use crate::parse::parquet::Columns;

/// The spare bytes after a block's last row, which let parsers read past any row's end.
pub(crate) const PADDING: usize = 64;
pub(crate) const FULL_BLOCK: usize = 512 << 10;

/// One row's byte range in its block, without the line ending. For a row that is not text,
/// both ends are its index.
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
    /// The values of [`Content::Parsed`].
    pub parsed: Batch,
}

/// The buffers of blocks that have been dropped, for reuse.
#[derive(Clone, Default)]
pub(crate) struct BufferPool(Arc<Mutex<Vec<Buffers>>>);

impl BufferPool {
    /// Takes buffers whose `rows` is empty and whose `bytes` may hold anything.
    pub fn take(&self) -> Buffers {
        let mut buffers = self.0.lock().pop().unwrap_or_default();
        buffers.rows.clear();
        buffers
    }
}

/// The values that a file's path gives some fields, by their indices.
pub(crate) type Constants = Arc<[(usize, Vec<u8>)]>;

pub(crate) enum Content {
    Lines {
        /// The file is MultiSlot text without the optional slots.
        lacks_optional: bool,
    },
    /// Lines of CSV or TSV. `quotes` says whether any of them has a quote.
    Cells {
        layout: Arc<Layout>,
        quotes: bool,
    },
    /// Lines of JSON.
    Json {
        constants: Constants,
    },
    Columns(Columns),
    /// Rows that have been parsed, with remarks on some of them, in order.
    Parsed(Vec<Remark>),
}

pub(crate) struct Block {
    pub buffers: Buffers,
    pub content: Content,
    pub file: u32,
    /// The size of its rows in memory, in bytes.
    pub size: usize,
    /// The offset in the stored file at which the block ends.
    pub position: u64,
    /// Its pipe had nothing more to give, so the batch should end here rather than wait.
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
        // A buffer that grew for one long row is not reused, or it would stay large for ever.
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
    /// The row's text followed by `padding` more bytes, which may be up to [`PADDING`].
    #[inline(always)]
    pub fn padded(self, padding: usize) -> &'a [u8] {
        &self.block.buffers.bytes[self.span.start as usize..self.span.end as usize + padding]
    }

    /// A hash of its text or, if it has none, of its place in its file.
    pub fn hash(self, seed: u64) -> u64 {
        match self.block.content {
            Content::Columns(_) | Content::Parsed(_) => {
                xxh3_64_with_seed(&self.span.line.to_le_bytes(), seed)
            }
            _ => xxh3_64_with_seed(self.padded(0), seed),
        }
    }

    /// Whether it is a line of cells that are all empty.
    pub fn is_blank(self) -> bool {
        let Content::Cells { layout, .. } = &self.block.content else {
            return self.remark().is_some_and(|remark| remark.is_blank);
        };
        self.padded(0).iter().all(|byte| *byte == layout.dialect.separator || *byte == b' ')
    }

    /// The row as its file has it or, from a columnar file, its values as text. Of the rows that
    /// have been parsed, only those with a remark have any.
    pub fn to_text(self) -> Vec<u8> {
        match &self.block.content {
            Content::Columns(columns) => columns.to_text(self.span.start as usize),
            Content::Parsed(_) => self.remark().map(|it| it.text.clone()).unwrap_or_default(),
            _ => self.padded(0).to_vec(),
        }
    }
}
