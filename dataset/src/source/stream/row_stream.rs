//! Standard input as whole rows, for cutting it into files.

use std::io::Read;
use std::path::Path;

use oxteam_base::stream::{Input, STDIN, StorageDesc};
use oxteam_base::{Cancel, Error, Result};

use crate::parse::csv::Layout;
use crate::parse::csv::dialect::Dialect;
use crate::parse::partitions::Partitions;
use crate::schema::{DatasetDesc, Schema};

/// After a quote that is not closed within this many bytes, the next line ending ends the row.
const LONGEST_QUOTE: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;

/// Gives the rows of standard input as they arrive.
pub struct RowStream {
    input: Input,
    /// What has been read. The bytes before `start` have been given out.
    buffer: Vec<u8>,
    start: usize,
    dialect: Option<Dialect>,
    has_ended: bool,
    /// The lines above the first row, which each file needs again.
    pub head: Vec<u8>,
}

impl RowStream {
    /// Fails unless the format has a row on each line. Error keys are relative to `[dataset]`.
    pub fn check(desc: &DatasetDesc) -> Result<()> {
        if desc.format.is_columnar() {
            let problem = "a stream in this format cannot be cut into periods; write a folder for each period";
            return Err(Error::config(problem).at("format"));
        }
        Ok(())
    }

    /// Waits for the lines above the first row.
    pub fn open(schema: &Schema, cancel: &Cancel) -> Result<Self> {
        let desc = &schema.desc;
        let input = Input::open(Path::new(STDIN), &StorageDesc::default(), cancel)?;
        let input = input.interactive(true).decompressed()?.text()?;
        let (buffer, head) = Default::default();
        let mut this = Self { input, buffer, start: 0, dialect: None, has_ended: false, head };
        let is_delimited = desc.format.separator().is_some();
        for _ in 0..desc.skip_lines + usize::from(is_delimited && desc.header) {
            let line = this.next_rows(1)?.0.to_vec();
            this.head.extend(line);
        }
        if is_delimited {
            this.wait()?;
            let line =
                this.buffer[this.start..].split(|byte| *byte == b'\n').next().unwrap_or_default();
            this.dialect =
                Dialect::candidates(desc).into_iter().rev().max_by_key(|it| it.count_cells(line));
            if desc.header && desc.pipe_command.is_none() && this.has_row() {
                this.check_header(schema)?;
            }
        }
        Ok(this)
    }

    /// A stream that goes on without its header would otherwise have every period set aside.
    fn check_header(&self, schema: &Schema) -> Result<()> {
        let header =
            self.head.split_inclusive(|byte| *byte == b'\n').next_back().unwrap_or_default();
        let row = self.row_end(self.start).map_or(&[][..], |end| &self.buffer[self.start..=end]);
        let advice =
            "the stream must begin with its header after each start, unless dataset.header = false";
        let layout = Layout::detect(schema, &[header, row].concat(), &Partitions::default());
        layout.map(drop).map_err(|(_, error)| error.context(advice))
    }

    /// Whether a row has been read, and not yet taken.
    pub fn has_row(&self) -> bool {
        self.row_end(self.start).is_some()
    }

    /// Waits for a row or for the end. Returns whether there is a row.
    pub fn wait(&mut self) -> Result<bool> {
        while !self.has_ended && !self.has_row() {
            self.buffer.drain(..std::mem::take(&mut self.start));
            let filled = self.buffer.len();
            super::text::check_row_length(filled)?;
            self.buffer.resize(filled + READ_BYTES, 0);
            let count = self.input.read(&mut self.buffer[filled..])?;
            self.buffer.truncate(filled + count);
            self.has_ended = count == 0;
            if self.has_ended && self.buffer.last().is_some_and(|last| *last != b'\n') {
                self.buffer.push(b'\n');
            }
        }
        Ok(self.start < self.buffer.len())
    }

    /// Waits, and takes up to `most` of the rows that have arrived. Also returns their number.
    pub fn next_rows(&mut self, most: u64) -> Result<(&[u8], u64)> {
        self.wait()?;
        let (first, mut count) = (self.start, 0);
        while count < most
            && let Some(end) = self.row_end(self.start)
        {
            (self.start, count) = (end + 1, count + 1);
        }
        Ok((&self.buffer[first..self.start], count))
    }

    fn row_end(&self, start: usize) -> Option<usize> {
        let rest = &self.buffer[start..];
        let end = match self.dialect.map(|dialect| dialect.find_row_end(rest)) {
            Some(end) if end.is_some() || (!self.has_ended && rest.len() < LONGEST_QUOTE) => end,
            _ => memchr::memchr(b'\n', rest),
        };
        end.map(|end| start + end)
    }
}
