//! Cutting a text file into blocks of whole rows.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use oxteam_base::stream::Input;
use oxteam_base::{Error, Result};

use super::block::{Block, Buffers, Content, FULL_BLOCK, PADDING, Pool, Span};
use crate::format::csv::{Layout, UNCLOSED_QUOTE};
use crate::format::{multislot, parquet};
use crate::{Format, Schema};

/// A file's blocks start small, so that work starts at once and tiny files stay cheap.
const FIRST_BLOCK: usize = 32 << 10;
const MAX_ROW: usize = 64 << 20;
pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// The lines that a file's layout is judged by, unless they are very long.
const HEAD_LINES: usize = 64;

/// A text file's bytes, in which every line ends in a line feed.
pub(crate) struct Text {
    input: Input,
    /// Read and not yet used.
    pub carried: Vec<u8>,
    block_size: usize,
    /// Lines end in a bare carriage return. The first bytes decide.
    carriage_returns: Option<bool>,
    pub ended: bool,
}

impl Text {
    pub fn new(mut input: Input) -> Result<Self> {
        if parquet::has_magic(&input.peek(8)?) {
            return Err(Error::data("this is a Parquet file; set dataset.format = \"parquet\""));
        }
        let (input, carried) = (input.text()?, Vec::new());
        Ok(Self { input, carried, block_size: FIRST_BLOCK, carriage_returns: None, ended: false })
    }

    /// Reads until the carried bytes hold the first lines, and returns those that are whole.
    pub fn head(&mut self) -> Result<&[u8]> {
        loop {
            let lines = memchr::memchr_iter(b'\n', &self.carried).take(HEAD_LINES).count();
            let enough = if self.carried.len() < 2 * FULL_BLOCK { HEAD_LINES } else { 1 };
            if self.ended || lines >= enough {
                let end = memchr::memrchr(b'\n', &self.carried).map_or(0, |last| last + 1);
                return Ok(&self.carried[..end]);
            }
            check_row_length(self.carried.len())?;
            let mut bytes = std::mem::take(&mut self.carried);
            let carried = bytes.len();
            let filled = self.read_more(&mut bytes, carried)?;
            bytes.truncate(filled);
            self.carried = bytes;
        }
    }

    /// Reads a block's worth after the first `carried` bytes, and returns the length of both.
    fn read_more(&mut self, bytes: &mut Vec<u8>, carried: usize) -> Result<usize> {
        // Doubling keeps the rescans of a long row linear in total.
        let wanted = self.block_size.max(2 * carried).min(MAX_ROW + 1);
        self.block_size = FULL_BLOCK.min(2 * self.block_size);
        if let Some(more @ 1..) = (wanted + 1 + PADDING).checked_sub(bytes.len()) {
            bytes
                .try_reserve_exact(more)
                .map_err(|error| Error::from(std::io::Error::from(error)))?;
            bytes.resize(bytes.len() + more, 0);
        }
        let mut filled = carried;
        while filled < wanted && !self.ended {
            let count = self.input.read(&mut bytes[filled..wanted])?;
            filled += count;
            self.ended = count == 0;
        }
        let new = &mut bytes[carried..filled];
        let count = |byte: u8| memchr::memchr_iter(byte, new).count();
        if *self.carriage_returns.get_or_insert_with(|| count(b'\r') > 2 * count(b'\n')) {
            new.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        }
        if self.ended && bytes[..filled].last().is_some_and(|last| *last != b'\n') {
            bytes[filled] = b'\n';
            filled += 1;
        }
        Ok(filled)
    }

    /// Drops up to `count` lines, and returns how many there were.
    pub fn skip_lines(&mut self, count: usize) -> Result<usize> {
        let mut skipped = 0;
        while skipped < count
            && let ends = memchr::memchr_iter(b'\n', self.head()?).take(count - skipped)
            && let Some((last, end)) = ends.enumerate().last()
        {
            self.carried.drain(..=end);
            skipped += last + 1;
        }
        Ok(skipped)
    }
}

pub(crate) struct Splitter<'a> {
    text: Text,
    pub cutter: Cutter<'a>,
}

/// What it takes to make blocks of a file's bytes.
#[derive(Clone)]
pub(crate) struct Cutter<'a> {
    schema: &'a Schema,
    file: u32,
    pub pool: Pool,
    layout: Option<Arc<Layout>>,
    /// The first row decides.
    lacks_optional: Option<bool>,
    /// The line that the next row starts on.
    pub line: u64,
}

impl<'a> Splitter<'a> {
    pub fn new(schema: &'a Schema, text: Text, file: u32, pool: Pool) -> Self {
        Self {
            text,
            cutter: Cutter { schema, file, pool, layout: None, lacks_optional: None, line: 1 },
        }
    }

    /// Reads what stands above the first row. Returns how many of its lines were titles.
    pub fn skip_head(&mut self) -> Result<usize> {
        let Self { text, cutter: Cutter { schema, layout, line, .. } } = self;
        *line += text.skip_lines(schema.desc.skip_lines)? as u64;
        if schema.desc.format.separator().is_none() {
            return Ok(0);
        }
        let head = text.head()?;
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

    /// If the rest can be read in any order: the file, and the offset of its next row.
    pub fn plain_rest(&self) -> Option<(&File, u64)> {
        let Text { input, carried, carriage_returns, ended, .. } = &self.text;
        let is_plain =
            *carriage_returns == Some(false) && !ended && self.cutter.lacks_optional.is_some();
        Some((input.plain().filter(|_| is_plain)?, input.position() - carried.len() as u64))
    }

    /// Goes on with the row at that offset of the [`plain_rest`](Self::plain_rest).
    pub fn move_to(&mut self, offset: u64, line: u64) -> Result<()> {
        self.text.carried.clear();
        self.cutter.line = line;
        self.text.input.move_to(offset)
    }

    /// The next block, which may have no rows.
    pub fn next_block(&mut self) -> Result<Option<Block>> {
        if self.text.ended && self.text.carried.is_empty() {
            return Ok(None);
        }
        let mut buffers = self.cutter.pool.take();
        let (bytes, mut filled) = (&mut buffers.bytes, self.text.carried.len());
        bytes.resize(bytes.len().max(filled), 0);
        bytes[..filled].copy_from_slice(&self.text.carried);
        // A long row grows in place.
        let (used, quotes) = loop {
            filled = self.text.read_more(bytes, filled)?;
            let quotes = self.cutter.finds_quotes(&bytes[..filled]);
            match self.cutter.find_rows(&bytes[..filled], 0, quotes, &mut buffers.rows)? {
                0 if self.text.ended && filled > 0 => return Err(Error::data(UNCLOSED_QUOTE)),
                0 if !self.text.ended => check_row_length(filled)?,
                used => break (used, quotes),
            }
        };
        self.text.carried.clear();
        self.text.carried.extend(&bytes[used..filled]);
        Ok(Some(self.cutter.block(buffers, used, quotes, self.text.input.position())))
    }
}

impl Cutter<'_> {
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
        Block { buffers, content, file: self.file, size, position, pool: self.pool.clone() }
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
        let quoting = layout.map(|layout| layout.dialect).filter(|_| quotes);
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
                rows.push(Span {
                    start: start as u32,
                    end: (start + row.len()) as u32,
                    line: self.line,
                });
            }
            let lines = 1 + quoting.map_or(0, |_| memchr::memchr_iter(b'\n', row).count());
            layout
                .filter(|_| lines > 1)
                .map_or(Ok(()), |layout| layout.check_joined(row, lines, self.line))?;
            self.line += lines as u64;
            start += length + 1;
        }
    }
}

fn check_row_length(length: usize) -> Result<()> {
    if length <= MAX_ROW {
        return Ok(());
    }
    Err(Error::data(format!(
        "the row is longer than {} MiB; is this a text file with one row per line, whose quotes are all closed?",
        MAX_ROW >> 20
    )))
}
