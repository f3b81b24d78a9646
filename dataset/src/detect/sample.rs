//! A sample of the rows of some files, as text by column.

use std::collections::HashMap;

use oxteam_base::{Cancel, Error, Result, Texts};

use super::sniff::{commonest, counted_slots, words};
use crate::error::RowError;
use crate::parse::block::{Block, Content, RawRow};
use crate::parse::csv;
use crate::parse::json::{self, Json, Sink};
use crate::schema::Format;
use crate::source::stream::BlockReader;
use crate::text::parse_float;

const MAX_ROWS: usize = 100_000;
const MAX_BYTES: usize = 32 << 20;
/// The sample is spread over this many bytes of input, since a file may be sorted.
const MAX_READ: usize = 512 << 20;
const MAX_FILES: usize = 16;
const MAX_COLUMNS: usize = 10_000;
/// libsvm is taken as a dense table if no index is above this and some value is not 1.
const MAX_DENSE_INDICES: usize = 256;

#[derive(Default)]
pub(crate) struct ColumnSample {
    pub heading: String,
    /// Its index in libsvm, or its field in libffm.
    pub number: Option<u64>,
    /// A name that is a number means this column, and not the one at that place.
    pub goes_by_name: bool,

    values: Texts,
    /// For each row, where its values end in `values`.
    ends: Vec<u32>,
}

impl ColumnSample {
    pub fn new(heading: &str) -> Self {
        Self { heading: heading.to_owned(), ..Self::default() }
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = impl ExactSizeIterator<Item = &[u8]>> {
        (0..self.ends.len()).map(|row| {
            let start = row.checked_sub(1).map_or(0, |before| self.ends[before]);
            (start..self.ends[row]).map(|value| self.values.get(value as usize))
        })
    }

    /// A copy in which `write` has changed each value.
    pub fn map(&self, write: impl Fn(&[u8]) -> Vec<u8>) -> Self {
        let mut values = Texts::default();
        self.rows().flatten().for_each(|value| values.push(&write(value)));
        Self { heading: self.heading.clone(), values, ends: self.ends.clone(), ..*self }
    }

    /// The numbers without their indices, if all rows are `0:x 1:y ...` and equally long.
    pub fn as_dense_vectors(&self) -> Option<Self> {
        let width = self.rows().next()?.len();
        let is_at =
            |(value, index): (&[u8], usize)| value.starts_with(format!("{index}:").as_bytes());
        let is_dense = self.rows().all(|row| row.len() == width && row.zip(0..).all(is_at));
        let number =
            |pair: &[u8]| pair.rsplit(|byte| *byte == b':').next().unwrap_or(pair).to_vec();
        (width > 1 && is_dense).then(|| self.map(number))
    }

    pub fn push(&mut self, row: usize, value: &[u8]) {
        self.end_rows(row);
        self.values.push(value);
    }

    /// Ends all rows before row number `rows`, including any that have no value.
    pub fn end_rows(&mut self, rows: usize) {
        self.ends.resize(rows, self.values.ends.len() as u32);
    }
}

pub(crate) struct Sample {
    pub columns: Vec<ColumnSample>,
    /// `seen` counts the sampled rows, and `rows` those that have the usual layout and are kept.
    pub seen: usize,
    rows: usize,
    /// The line of each row that is kept.
    pub lines: Vec<u64>,
    pub estimate: Option<(f64, f64)>,
    pub slow_files: usize,
    by_heading: HashMap<Vec<u8>, usize>,
}

impl Sample {
    pub fn take(reader: &BlockReader, headings: &[String], cancel: &Cancel) -> Result<Self> {
        let (files, mut blocks) = (&reader.files, Vec::<Block>::new());
        let chosen = files.len().min(MAX_FILES);
        let (mut stored, mut rows, mut bytes) = (0, 0, 0);
        for (turn, index) in (0..chosen).map(|turn| (turn + 1, turn * files.len() / chosen)) {
            let input = reader.open(index, cancel).map_err(|error| error.context(&files[index]))?;
            let (mut kept, mut stride, mut seen, mut position) = (Vec::new(), 1, 0usize, 0);
            reader.read_file(index, input, |block| {
                (rows, bytes, position) =
                    (rows + block.rows().len(), bytes + block.size, block.position);
                // Every `stride`-th block is kept, and so is the latest.
                if !seen.wrapping_sub(1).is_multiple_of(stride) {
                    kept.pop();
                }
                let total =
                    |size: fn(&Block) -> usize| chosen * kept.iter().map(size).sum::<usize>();
                if kept.len() > 1
                    && (total(|block| block.rows().len()) > MAX_ROWS
                        || total(|block| block.size) > MAX_BYTES)
                {
                    kept = std::mem::take(&mut kept).into_iter().step_by(2).collect();
                    stride *= 2;
                }
                kept.push(block);
                seen += 1;
                Ok(bytes < MAX_READ / chosen * turn)
            })?;
            blocks.extend(kept);
            stored += position;
        }
        let all_stored: Option<u64> = files.iter().map(|file| file.size).sum();
        let factor = all_stored.map(|all| (all as f64 / stored.max(1) as f64).max(1.0));
        let is_slow =
            bytes as f64 > 1.2 * stored as f64 || files.iter().any(|file| file.size.is_none());
        let mut sample = Self {
            columns: headings.iter().map(|heading| ColumnSample::new(heading)).collect(),
            seen: blocks.iter().map(|block| block.rows().len()).sum(),
            lines: Vec::new(),
            rows: 0,
            estimate: factor.map(|factor| (factor * rows as f64, factor * bytes as f64)),
            slow_files: if is_slow { files.len() } else { 0 },
            by_heading: headings.iter().map(|it| it.clone().into_bytes()).zip(0..).collect(),
        };
        let rows: Vec<RawRow<'_>> = blocks.iter().flat_map(Block::raw_rows).collect();
        sample.add_rows(reader, &rows);
        if sample.columns.len() > MAX_COLUMNS {
            return Err(Error::data(format!(
                "the rows have more than {MAX_COLUMNS} columns; write their config by hand"
            )));
        }
        sample.columns.iter_mut().for_each(|column| column.end_rows(sample.rows));
        if sample.rows == 0 { Err(Error::data("the files have no rows")) } else { Ok(sample) }
    }

    /// Leaves out the rows whose layout is unusual. The later validation reports them.
    fn add_rows(&mut self, reader: &BlockReader, rows: &[RawRow<'_>]) {
        let (schema, mut cells) = (&*reader.schema, csv::Cells::default());
        let format = schema.desc.format;
        let first_lines = || rows.iter().take(1000).map(|row| row.padded(0));
        let slots = (format == Format::MultiSlot).then(|| {
            commonest(first_lines().filter_map(|line| Some(counted_slots(line)?.len()))).0
        });
        let is_dense = format == Format::LibSvm && is_dense(rows);
        for row in rows {
            match (&row.block.content, format) {
                (Content::Columns(all), _) => {
                    for (columns, sample) in all.0.iter().zip(&mut self.columns) {
                        let values = columns.iter().flat_map(|it| it.row(row.span.start as usize));
                        values.for_each(|value| sample.push(self.rows, &value.to_text()));
                    }
                }
                (Content::Cells { .. }, _) => {
                    let filled = |cells: &Vec<&[u8]>| cells.iter().any(|cell| !cell.is_empty());
                    let Some(cells) = cells.of_fields(schema, *row).filter(filled) else {
                        continue;
                    };
                    for (column, cell) in self.columns.iter_mut().zip(cells) {
                        if !column.heading.is_empty() {
                            column.push(self.rows, cell);
                        }
                    }
                }
                (Content::Json { constants }, _) => {
                    let mut values = JsonValues::default();
                    if json::read_line(row.padded(0), &mut Vec::new(), &mut values).is_err() {
                        continue;
                    }
                    let row = self.rows;
                    for (name, text) in &values.texts {
                        self.column(&values.names[*name]).push(row, text);
                    }
                    for (field, value) in constants.iter() {
                        let heading = schema.fields[*field].heading.as_bytes();
                        if values.names.iter().all(|name| name != heading) {
                            self.column(heading).push(row, value);
                        }
                    }
                }
                (_, Format::MultiSlot) => {
                    let found = counted_slots(row.padded(0)).filter(|it| Some(it.len()) == slots);
                    let Some(found) = found else { continue };
                    for (values, number) in found.iter().zip(1..) {
                        let (row, column) =
                            (self.rows, self.column(format!("c{number}").as_bytes()));
                        values.iter().for_each(|value| column.push(row, value));
                    }
                }
                (_, Format::LibSvm | Format::LibFfm) => {
                    self.add_numbered(row.padded(0), format, is_dense)
                }
                _ => self.add_named(row.padded(0), format),
            }
            self.rows += 1;
            self.lines.push(row.span.line);
            if self.columns.len() > MAX_COLUMNS {
                return;
            }
        }
        if format.is_numbered() && !self.columns.is_empty() {
            self.columns[1..].sort_by_key(|column| column.number);
        }
    }

    fn add_named(&mut self, line: &[u8], format: Format) {
        let row = self.rows;
        for word in words(line) {
            let (name, value) = match (memchr::memchr(b':', word), memchr::memrchr(b':', word)) {
                (Some(at), _) if format == Format::SlotValue => (&word[..at], &word[at + 1..]),
                (_, Some(at)) => (&word[at + 1..], &word[..at]),
                _ => continue,
            };
            self.column(name).push(row, value);
        }
    }

    fn add_numbered(&mut self, line: &[u8], format: Format, is_dense: bool) {
        let row = self.rows;
        if let Some(label) = words(line).next() {
            self.column(b"label").push(row, label);
        }
        for (word, number, rest) in pairs(line) {
            let by_number = is_dense || format == Format::LibFfm;
            let heading = if by_number { format!("f{number}") } else { "features".to_owned() };
            let column = self.column(heading.as_bytes());
            column.number = by_number.then_some(number);
            column.push(row, if by_number { rest } else { word });
        }
    }

    fn column(&mut self, heading: &[u8]) -> &mut ColumnSample {
        if !self.by_heading.contains_key(heading) {
            self.by_heading.insert(heading.to_vec(), self.columns.len());
            self.columns.push(ColumnSample::new(&String::from_utf8_lossy(heading)));
        }
        &mut self.columns[self.by_heading[heading]]
    }
}

/// A JSON row's values, each with the place of its key among `names`.
#[derive(Default)]
struct JsonValues {
    names: Vec<Vec<u8>>,
    texts: Vec<(usize, Vec<u8>)>,
}

impl Sink for JsonValues {
    fn column(&mut self, name: &[u8]) -> Option<usize> {
        self.names.push(name.to_vec());
        Some(self.names.len() - 1)
    }

    fn wants_members(&self) -> bool {
        true
    }

    fn push(&mut self, column: usize, value: Json<'_>, is_listed: bool) -> Result<(), RowError> {
        match value {
            Json::Text(text) => self.texts.push((column, text.to_vec())),
            Json::Null if is_listed => self.texts.push((column, Vec::new())),
            Json::Null | Json::Object(_) => {}
        }
        Ok(())
    }
}

/// For each `number:rest` token after the label: the token, the number and the rest.
fn pairs(line: &[u8]) -> impl Iterator<Item = (&[u8], u64, &[u8])> {
    words(line).skip(1).take_while(|word| word[0] != b'#').filter_map(|word| {
        let colon = memchr::memchr(b':', word)?;
        Some((word, str::from_utf8(&word[..colon]).ok()?.parse().ok()?, &word[colon + 1..]))
    })
}

fn is_dense(rows: &[RawRow<'_>]) -> bool {
    let all = || rows.iter().flat_map(|row| pairs(row.padded(0)));
    all().all(|(_, number, _)| number <= MAX_DENSE_INDICES as u64)
        && all().any(|(.., value)| parse_float(value) != Some(1.0))
}
