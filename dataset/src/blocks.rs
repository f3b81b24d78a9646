//! Cutting a file into blocks of whole rows.

use std::io::Read;
use std::sync::Arc;

use oxteam_base::stream::Input;
use oxteam_base::{Error, Result};
use parking_lot::Mutex;

use crate::format::csv::{self, Layout};
use crate::number::WINDOW;
use crate::{Format, Schema};

/// A file's blocks start small, so that work starts at once and tiny files stay cheap.
const FIRST_BLOCK: usize = 32 << 10;
const FULL_BLOCK: usize = 512 << 10;
const MAX_ROW: usize = 64 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// One row's place in its block, without its line ending.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: u32,
    pub end: u32,
    pub line: u64,
}

#[derive(Default)]
struct Buffers {
    bytes: Vec<u8>,
    rows: Vec<Span>,
}

/// Blocks that have been parsed give their memory back through this.
#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<Vec<Buffers>>>);

/// Whole rows of one file. A line ending and at least `WINDOW` more bytes follow each row.
pub(crate) struct Block {
    buffers: Buffers,
    pool: Pool,
    pub file: u32,
    /// Which cells the slots take, in a file that has cells.
    pub layout: Option<Arc<Layout>>,
    /// The bytes on disk that this block accounts for.
    pub disk_bytes: u64,
}

impl Block {
    pub fn bytes(&self) -> &[u8] {
        &self.buffers.bytes
    }

    pub fn rows(&self) -> &[Span] {
        &self.buffers.rows
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.pool.0.lock().push(std::mem::take(&mut self.buffers));
    }
}

pub(crate) struct Splitter<'a> {
    schema: &'a Schema,
    input: Input,
    file: u32,
    pool: Pool,
    layout: Option<Arc<Layout>>,
    /// The start of a row whose end has not been read.
    carried: Vec<u8>,
    block_size: usize,
    line: u64,
    disk_position: u64,
    ended: bool,
}

impl<'a> Splitter<'a> {
    pub fn new(schema: &'a Schema, input: Input, file: u32, pool: Pool) -> Self {
        let positional = schema.separator().is_some() && !schema.desc.header;
        Self {
            schema,
            input,
            file,
            pool,
            layout: positional.then(|| Arc::new(Layout::positional(schema))),
            carried: Vec::new(),
            block_size: FIRST_BLOCK,
            line: 1,
            disk_position: 0,
            ended: false,
        }
    }

    /// The line that the next row starts on.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The next block, which may have no rows.
    pub fn next_block(&mut self) -> Result<Option<Block>> {
        if self.ended {
            return Ok(None);
        }
        let mut buffers = self.pool.0.lock().pop().unwrap_or_default();
        buffers.rows.clear();
        let filled = self.fill(&mut buffers.bytes)?;
        let bytes = &buffers.bytes[..filled];
        let used = self.find_rows(bytes, &mut buffers.rows)?;
        if self.ended && used < filled {
            return Err(Error::data(csv::UNCLOSED_QUOTE));
        }
        if filled - used > MAX_ROW {
            return Err(Error::data(format!(
                "the row is longer than {} MiB; is this a text file with one row per line?",
                MAX_ROW >> 20
            )));
        }
        self.carried.clear();
        self.carried.extend(&bytes[used..]);
        let position = self.input.position();
        let disk_bytes = position - std::mem::replace(&mut self.disk_position, position);
        Ok(Some(Block {
            buffers,
            pool: self.pool.clone(),
            file: self.file,
            layout: self.layout.clone(),
            disk_bytes,
        }))
    }

    /// Reads a block's worth after the carried bytes, and returns the length of both.
    fn fill(&mut self, bytes: &mut Vec<u8>) -> Result<usize> {
        // Doubling keeps the rescans of a long row linear in total.
        let wanted = self.block_size.max(2 * self.carried.len()).min(MAX_ROW + 1);
        self.block_size = FULL_BLOCK.min(2 * self.block_size);
        if bytes.len() < wanted + WINDOW {
            bytes.resize(wanted + WINDOW, 0);
        }
        let mut filled = self.carried.len();
        bytes[..filled].copy_from_slice(&self.carried);
        while filled < wanted && !self.ended {
            let count = self.input.read(&mut bytes[filled..wanted])?;
            filled += count;
            self.ended = count == 0;
        }
        if self.ended && bytes[..filled].last().is_some_and(|last| *last != b'\n') {
            bytes[filled] = b'\n';
            filled += 1;
        }
        Ok(filled)
    }

    /// Lists the complete rows, less blank ones and the header. Returns where they end.
    fn find_rows(&mut self, bytes: &[u8], rows: &mut Vec<Span>) -> Result<usize> {
        let separator = self.schema.separator();
        // In TSV a quote is often plain text, and two such quotes must not join the rows between them.
        let spans_lines = self.schema.desc.quotes && self.schema.desc.format == Format::Csv;
        let quoting = separator.filter(|_| spans_lines && memchr::memchr(b'"', bytes).is_some());
        let mut start = if self.line == 1 { skip_byte_order_mark(bytes)? } else { 0 };
        loop {
            let rest = &bytes[start..];
            let found = match quoting {
                Some(separator) => csv::find_row_end(rest, separator),
                None => memchr::memchr(b'\n', rest),
            };
            let Some(length) = found else { return Ok(start) };
            let row = &rest[..length];
            let row = row.strip_suffix(b"\r").unwrap_or(row);
            if self.line == 1
                && quoting.is_none()
                && length + 1 == rest.len()
                && row.contains(&b'\r')
            {
                return Err(Error::data(
                    "the lines end in a bare carriage return; save the file with LF or CRLF line ends",
                ));
            }
            if !row.iter().all(u8::is_ascii_whitespace) {
                if separator.is_some() && self.layout.is_none() {
                    self.layout = Some(Arc::new(Layout::from_header(self.schema, row)?));
                } else {
                    rows.push(Span {
                        start: start as u32,
                        end: (start + row.len()) as u32,
                        line: self.line,
                    });
                }
            }
            self.line += 1 + quoting.map_or(0, |_| memchr::memchr_iter(b'\n', row).count() as u64);
            start += length + 1;
        }
    }
}

fn skip_byte_order_mark(bytes: &[u8]) -> Result<usize> {
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(Error::data(
            "the file is UTF-16; save it as UTF-8, or set dataset.pipe_command = \"iconv -f utf-16 -t utf-8\"",
        ));
    }
    Ok(if bytes.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 })
}
