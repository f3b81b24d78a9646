//! A dump's lines, sorted by their keys. The lines of one key are sorted roughly by their values.

use std::io;
use std::path::PathBuf;

use oxteam_base::{IoContext, Result};

use super::compare::values;
use super::external_sort::{Sorted, Sorter};
use super::parallel::map_in_blocks;
use crate::read::{DumpLine, DumpReader, Place, locate};

/// Lines with the same key and content are sorted by this many values, and then by their text.
const SORTED_VALUES: usize = 8;
/// A record ends with the lengths of its key and text, its file, and the halves of its line number.
const TRAILER: usize = 5 * size_of::<u32>();

/// A line, encoded so that comparing the bytes sorts the lines: its key, its content and first
/// values, its text, and a trailer.
pub(super) struct Record(Vec<u8>);

impl Record {
    fn new(line: &DumpLine, text: &[u8], (file, number): Place) -> Self {
        // UTF-8 has no byte 255, so adding 1 to each byte frees 0 as a terminator.
        let push_text = |out: &mut Vec<u8>, text: &str| {
            out.extend(text.bytes().map(|byte| byte + 1).chain([0]));
        };
        let mut out =
            Vec::with_capacity(text.len() + line.ins_id().len() + line.content().len() + 128);
        match (line.batch(), line.fields()) {
            (Some(batch), [field]) => {
                out.push(1);
                out.extend(batch.to_be_bytes());
                push_text(&mut out, field.name());
            }
            _ => {
                out.push(0);
                push_text(&mut out, line.ins_id());
            }
        }
        let key = out.len();
        push_text(&mut out, line.content());
        for value in values(line).take(SORTED_VALUES) {
            // Treat -0 as 0 and all NaNs as one, and make the bits sort as the floats do.
            let value = value.as_float();
            let bits = if value.is_nan() { f64::NAN } else { value + 0.0 }.to_bits();
            out.extend(if bits >> 63 == 0 { bits | 1 << 63 } else { !bits }.to_be_bytes());
        }
        out.extend(text);
        let trailer = [key, text.len(), file, (number >> 32) as usize, number as usize];
        out.extend(trailer.into_iter().flat_map(|field| (field as u32).to_be_bytes()));
        Self(out)
    }

    fn trailer(&self, field: usize) -> usize {
        u32::from_be_bytes(self.0[self.0.len() - TRAILER..].as_chunks().0[field]) as usize
    }

    /// A row's ins_id, or a parameter's batch and name. Rows sort before parameters.
    pub fn key(&self) -> &[u8] {
        &self.0[..self.trailer(0)]
    }

    pub fn text(&self) -> &[u8] {
        let end = self.0.len() - TRAILER;
        &self.0[end - self.trailer(1)..end]
    }

    pub fn place(&self) -> Place {
        (self.trailer(2), (self.trailer(3) as u64) << 32 | self.trailer(4) as u64)
    }
}

pub(super) struct SortedLines {
    records: Sorted,
    next: Option<Record>,
}

impl SortedLines {
    /// Reads all lines. Beyond `memory` bytes, they are spilled to temporary files.
    pub fn new(reader: &mut DumpReader, memory: usize) -> Result<Self> {
        let (mut sorter, files) = (Sorter::new(memory), reader.files.clone());
        let encode =
            |line: &(Place, Vec<u8>)| Ok(Record::new(&parse(&files, line)?, &line.1, line.0));
        for record in map_in_blocks(|| reader.next_text(), |(_, text)| text.len(), encode) {
            in_temp(sorter.push(&record?.0))?;
        }
        let mut lines = Self { records: in_temp(sorter.finish())?, next: None };
        lines.advance().map(|_| lines)
    }

    pub fn next_key(&self) -> Option<&[u8]> {
        self.next.as_ref().map(Record::key)
    }

    /// The next line, if it has this key.
    pub fn next_of(&mut self, key: &[u8]) -> Result<Option<Record>> {
        if self.next_key() == Some(key) { self.advance() } else { Ok(None) }
    }

    fn advance(&mut self) -> Result<Option<Record>> {
        let next = in_temp(self.records.next().transpose())?;
        Ok(std::mem::replace(&mut self.next, next.map(Record)))
    }
}

/// Parses a line of one of `files`, and names its place in an error.
pub(super) fn parse(files: &[PathBuf], (place, text): &(Place, Vec<u8>)) -> Result<DumpLine> {
    DumpLine::parse_unambiguously(text).map_err(|error| error.context(locate(files, *place)))
}

fn in_temp<T>(outcome: io::Result<T>) -> Result<T> {
    outcome.or_else(|error| Err(error).cannot("sort the lines in TMPDIR,", &std::env::temp_dir()))
}
