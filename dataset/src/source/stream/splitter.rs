//! Splitting a text file into blocks of whole rows.

use std::sync::Arc;

use oxteam_base::{Error, Result};

use super::text::{TextReader, check_row_length};
use crate::parse::block::{Block, BufferPool, Buffers, Constants, Content, Span};
use crate::parse::csv::{Layout, UNCLOSED_QUOTE};
use crate::parse::partitions::Partitions;
use crate::parse::{json, multislot};
use crate::schema::{Format, Schema};
use crate::text::BYTE_ORDER_MARK;

pub(crate) struct Splitter<'a> {
    pub text: TextReader,
    pub builder: BlockBuilder<'a>,
}

/// Finds the rows in a file's bytes, and makes blocks of them.
#[derive(Clone)]
pub(crate) struct BlockBuilder<'a> {
    schema: &'a Schema,
    file: u32,
    pub pool: BufferPool,
    layout: Option<Arc<Layout>>,
    /// Those of [`Content::Json`].
    constants: Option<Constants>,
    /// Whether the file lacks the optional slots, which its first row decides.
    pub lacks_optional: Option<bool>,
    /// The line that the next row starts on.
    pub line: u64,
}

impl<'a> Splitter<'a> {
    pub fn new(schema: &'a Schema, text: TextReader, file: u32, pool: BufferPool) -> Self {
        let builder = BlockBuilder {
            schema,
            file,
            pool,
            layout: None,
            constants: None,
            lacks_optional: None,
            line: 1,
        };
        Self { text, builder }
    }

    /// Skips all that is above the first row, and detects the layout. Returns the title lines.
    pub fn skip_head(&mut self, partitions: &Partitions) -> Result<usize> {
        let Self { text, builder: BlockBuilder { schema, layout, constants, line, .. } } = self;
        *line += text.skip_lines(schema.desc.skip_lines)? as u64;
        if schema.desc.format == Format::Jsonl {
            json::check_keys(schema, text.head(1)?, partitions).map_err(Error::data)?;
            *constants = Some(partitions.constants(schema, |_| true).into());
        }
        if schema.desc.format.separator().is_none() {
            return Ok(0);
        }
        let head = text.head(1 + usize::from(schema.desc.header))?;
        let lines_before = |at: usize| memchr::memchr_iter(b'\n', &head[..at]).count() as u64;
        let found = Layout::detect(schema, head, partitions).map_err(|(at, error)| {
            *line += lines_before(at);
            error
        })?;
        *line += lines_before(found.data_start);
        text.pending.drain(..found.data_start);
        *layout = Some(Arc::new(found.layout));
        Ok(found.titles)
    }

    /// The next block, which may have no rows.
    pub fn next_block(&mut self) -> Result<Option<Block>> {
        if self.text.ended && self.text.pending.is_empty() {
            return Ok(None);
        }
        let mut buffers = self.builder.pool.take();
        let (bytes, mut filled) = (&mut buffers.bytes, self.text.pending.len());
        bytes.resize(bytes.len().max(filled), 0);
        bytes[..filled].copy_from_slice(&self.text.pending);
        // The buffer grows until it holds a whole row.
        let mut searched = 0;
        let (used, quotes) = loop {
            filled = self.text.read_more(bytes, filled, searched)?;
            searched = filled;
            let quotes = self.builder.finds_quotes(&bytes[..filled]);
            match self.builder.find_rows(&bytes[..filled], 0, quotes, &mut buffers.rows)? {
                0 if self.text.ended && filled > 0 => return Err(Error::data(UNCLOSED_QUOTE)),
                0 if !self.text.ended => check_row_length(filled)?,
                used => break (used, quotes),
            }
        };
        self.text.pending.clear();
        self.text.pending.extend(&bytes[used..filled]);
        let mut block = self.builder.block(buffers, used, quotes, self.text.input.position());
        block.flushes = self.text.is_idle;
        Ok(Some(block))
    }
}

impl BlockBuilder<'_> {
    /// Whether these bytes have quotes, so that a line ending may be part of a cell.
    pub fn finds_quotes(&self, bytes: &[u8]) -> bool {
        self.layout.as_ref().is_some_and(|layout| layout.dialect.quotes)
            && memchr::memchr(b'"', bytes).is_some()
    }

    pub fn block(&mut self, buffers: Buffers, size: usize, quotes: bool, position: u64) -> Block {
        if let (None, [first, ..]) = (self.lacks_optional, &buffers.rows[..]) {
            let (schema, row) =
                (self.schema, &buffers.bytes[first.start as usize..first.end as usize]);
            let may_lack = schema.desc.format == Format::MultiSlot && schema.has_optional();
            self.lacks_optional = Some(may_lack && multislot::lacks_optional(schema, row));
        }
        let lines = Content::Lines { lacks_optional: self.lacks_optional == Some(true) };
        let lines = self.constants.clone().map_or(lines, |constants| Content::Json { constants });
        let content = self.layout.clone().map_or(lines, |layout| Content::Cells { layout, quotes });
        let (file, pool) = (self.file, self.pool.clone());
        Block { buffers, content, file, size, position, flushes: false, pool }
    }

    /// Lists the complete rows from `start` on, without lines that are not data. Returns their end.
    pub fn find_rows(
        &mut self,
        bytes: &[u8],
        mut start: usize,
        quotes: bool,
        rows: &mut Vec<Span>,
    ) -> Result<usize> {
        let layout = self.layout.as_deref();
        let quoting = if quotes { layout.map(|layout| layout.dialect) } else { None };
        let has_comments = matches!(self.schema.desc.format, Format::LibSvm | Format::LibFfm);
        loop {
            // Concatenated files have a byte order mark wherever one of them began.
            let mark =
                if bytes[start..].starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
            let rest = &bytes[start + mark..];
            let found = match quoting {
                Some(dialect) => dialect.find_row_end(rest),
                None => memchr::memchr(b'\n', rest),
            };
            let Some(length) = found else { return Ok(start) };
            start += mark;
            let row = &rest[..length];
            let row = row.strip_suffix(b"\r").unwrap_or(row);
            let is_data = match layout {
                Some(layout) => layout.is_data(row)?,
                None => row
                    .trim_ascii_start()
                    .first()
                    .is_some_and(|first| !(has_comments && *first == b'#')),
            };
            if is_data {
                let (start, end) = (start as u32, (start + row.len()) as u32);
                rows.push(Span { start, end, line: self.line });
            }
            let lines = 1 + quoting.map_or(0, |_| memchr::memchr_iter(b'\n', row).count());
            if let (Some(layout), 2..) = (layout, lines) {
                layout.check_joined(row, lines, self.line)?;
            }
            self.line += lines as u64;
            start += length + 1;
        }
    }
}
