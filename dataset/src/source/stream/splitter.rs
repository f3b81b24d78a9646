//! Cutting a text file into blocks of whole rows.

use std::sync::Arc;

use oxteam_base::{Error, Result};

use super::text::{TextReader, check_row_length};
use crate::parse::block::{Block, BufferPool, Buffers, Content, Span};
use crate::parse::csv::{Layout, UNCLOSED_QUOTE};
use crate::parse::multislot;
use crate::schema::{Format, Schema};
use crate::text::BYTE_ORDER_MARK;

pub(crate) struct Splitter<'a> {
    pub text: TextReader,
    pub builder: BlockBuilder<'a>,
}

/// What it takes to make blocks of a file's bytes.
#[derive(Clone)]
pub(crate) struct BlockBuilder<'a> {
    schema: &'a Schema,
    file: u32,
    pub pool: BufferPool,
    layout: Option<Arc<Layout>>,
    /// The first row decides.
    pub lacks_optional: Option<bool>,
    /// The line that the next row starts on.
    pub line: u64,
}

impl<'a> Splitter<'a> {
    pub fn new(schema: &'a Schema, text: TextReader, file: u32, pool: BufferPool) -> Self {
        let builder =
            BlockBuilder { schema, file, pool, layout: None, lacks_optional: None, line: 1 };
        Self { text, builder }
    }

    /// Reads what stands above the first row. Returns how many of its lines were titles.
    pub fn skip_head(&mut self) -> Result<usize> {
        let Self { text, builder: BlockBuilder { schema, layout, line, .. } } = self;
        *line += text.skip_lines(schema.desc.skip_lines)? as u64;
        if schema.desc.format.separator().is_none() {
            return Ok(0);
        }
        let head = text.head(1 + usize::from(schema.desc.header))?;
        let lines_before = |at: usize| memchr::memchr_iter(b'\n', &head[..at]).count() as u64;
        let found = Layout::detect(schema, head).map_err(|(at, error)| {
            *line += lines_before(at);
            error
        })?;
        *line += lines_before(found.data_start);
        text.carried.drain(..found.data_start);
        *layout = Some(Arc::new(found.layout));
        Ok(found.titles)
    }

    /// The next block, which may have no rows.
    pub fn next_block(&mut self) -> Result<Option<Block>> {
        if self.text.ended && self.text.carried.is_empty() {
            return Ok(None);
        }
        let mut buffers = self.builder.pool.take();
        let (bytes, mut filled) = (&mut buffers.bytes, self.text.carried.len());
        bytes.resize(bytes.len().max(filled), 0);
        bytes[..filled].copy_from_slice(&self.text.carried);
        // A long row grows in place.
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
        self.text.carried.clear();
        self.text.carried.extend(&bytes[used..filled]);
        let mut block = self.builder.block(buffers, used, quotes, self.text.input.position());
        block.flushes = self.text.is_idle;
        Ok(Some(block))
    }
}

impl BlockBuilder<'_> {
    /// Whether a line ending among these bytes may be part of a cell.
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
        let content = self.layout.clone().map_or(lines, |layout| Content::Cells { layout, quotes });
        let (file, pool) = (self.file, self.pool.clone());
        Block { buffers, content, file, size, position, flushes: false, pool }
    }

    /// Lists the complete rows from `start` on, less lines that are no data. Returns where they end.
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
            // Files that were joined have a mark wherever one of them began.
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
