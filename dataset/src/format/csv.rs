//! CSV and TSV: one cell per value, with RFC 4180 quoting.

use std::ops::Range;

use oxteam_base::{Batch, Error, Result, names};

use crate::Schema;
use crate::field::{Complaint, Field, Kind, end_row, quote};
use crate::number::{leading_float, leading_id};

pub(crate) const UNCLOSED_QUOTE: &str =
    "a quote is never closed (if quotes are plain text here, set dataset.quotes = false)";

/// Which cells of a file's rows the slots take.
pub(crate) struct Layout {
    /// Each field's first cell.
    starts: Vec<usize>,
    cells: usize,
}

fn cells_of(field: &Field) -> usize {
    field.width.unwrap_or(1)
}

/// The cells that come before the slots.
fn prefix_cells(schema: &Schema) -> usize {
    [schema.desc.ins_id, schema.desc.content, schema.desc.logkey].into_iter().map(usize::from).sum()
}

impl Layout {
    /// The slots follow each other.
    pub fn positional(schema: &Schema) -> Self {
        let mut layout = Self { starts: Vec::new(), cells: prefix_cells(schema) };
        for field in &schema.fields {
            layout.starts.push(layout.cells);
            layout.cells += cells_of(field);
        }
        layout
    }

    /// Each slot starts at the column that bears its name; other columns are left out.
    pub fn from_header(schema: &Schema, header: &[u8]) -> Result<Self> {
        let mut cells = Cells::default();
        cells.split(schema, header, 0..header.len()).map_err(Error::data)?;
        let names: Vec<String> = (0..cells.spans.len())
            .map(|cell| String::from_utf8_lossy(cells.text(header, cell)).into_owned())
            .collect();
        let found: Vec<Option<usize>> =
            schema.fields.iter().map(|field| find(&names, field)).collect::<Result<_>>()?;

        // A wide slot has many headings, none of which need be its name, if all else lines up.
        let positional = Self::positional(schema);
        let lines_up = |(field, (found, start)): (&Field, (&Option<usize>, &usize))| match found {
            Some(found) => found == start,
            None => cells_of(field) > 1 || field.kind == Kind::Skip,
        };
        if positional.cells == names.len()
            && found.iter().any(Option::is_some)
            && schema.fields.iter().zip(found.iter().zip(&positional.starts)).all(lines_up)
        {
            return Ok(positional);
        }

        let start = |(field, found): (&Field, Option<usize>)| match found {
            _ if field.kind == Kind::Skip => Ok(0),
            Some(start) if start < prefix_cells(schema) => Err(Error::data(format!(
                "column `{}` is a slot, but the ins_id, content and logkey are the first columns",
                field.heading
            ))),
            Some(start) if start + cells_of(field) <= names.len() => Ok(start),
            Some(_) => Err(Error::data(format!(
                "slot `{}` takes {} columns, and the header ends before them",
                field.name,
                cells_of(field)
            ))),
            None => Err(Error::data(format!(
                "the header has no column `{}`; {}{} (if the file has no header, set dataset.header = false)",
                field.heading,
                names::suggest(&field.heading, &names),
                separator_hint(schema, header),
            ))),
        };
        let starts = schema.fields.iter().zip(found).map(start).collect::<Result<_>>()?;
        Ok(Self { starts, cells: names.len().max(prefix_cells(schema)) })
    }
}

/// The column with the field's heading, in any letter case if none has it exactly.
fn find(names: &[String], field: &Field) -> Result<Option<usize>> {
    if field.kind == Kind::Skip {
        return Ok(None);
    }
    let exact = names.contains(&field.heading);
    let same = |name: &String| {
        if exact { *name == field.heading } else { name.eq_ignore_ascii_case(&field.heading) }
    };
    let (first, last) = (names.iter().position(same), names.iter().rposition(same));
    if first != last && cells_of(field) == 1 {
        return Err(Error::data(format!(
            "the header has several columns named `{}`",
            field.heading
        )));
    }
    Ok(first)
}

/// Names the separator that a row seems to use, if that is not the configured one.
fn separator_hint(schema: &Schema, row: &[u8]) -> String {
    let count = |separator: &u8| memchr::memchr_iter(*separator, row).count();
    let configured = schema.separator().map_or(0, |separator| count(&separator));
    match [b',', b';', b'\t', b'|']
        .into_iter()
        .max_by_key(count)
        .filter(|other| count(other) > configured)
    {
        Some(other) => {
            format!("; the row looks separated by {:?}, so set dataset.separator", other as char)
        }
        None => String::new(),
    }
}

/// The first line feed that is not inside a quoted cell.
pub(crate) fn find_row_end(bytes: &[u8], separator: u8) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr::memchr2(b'\n', b'"', &bytes[at..])?;
        if bytes[at] == b'\n' {
            return Some(at);
        }
        let before = bytes[..at].iter().rfind(|byte| !is_padding(**byte, separator));
        at += 1;
        if before.is_none_or(|byte| *byte == separator) {
            at += closing_quote(&bytes[at..])? + 1;
        }
    }
}

/// The first quote that is not half of a doubled one.
fn closing_quote(bytes: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr::memchr(b'"', &bytes[at..])?;
        if bytes.get(at + 1) != Some(&b'"') {
            return Some(at);
        }
        at += 2;
    }
}

#[inline(always)]
fn is_padding(byte: u8, separator: u8) -> bool {
    (byte == b' ' || byte == b'\t') && byte != separator
}

/// The cells of one row, without their padding and quotes.
#[derive(Default)]
pub(super) struct Cells {
    /// Where each cell is, and whether that is in `unescaped` and not in the row.
    spans: Vec<(Range<usize>, bool)>,
    unescaped: Vec<u8>,
}

impl Cells {
    fn split(&mut self, schema: &Schema, bytes: &[u8], row: Range<usize>) -> Result<(), Complaint> {
        let separator = schema.separator().unwrap_or(b',');
        let bytes = &bytes[..row.end];
        let skip_padding = |at: usize| {
            at + bytes[at..].iter().take_while(|byte| is_padding(**byte, separator)).count()
        };
        self.spans.clear();
        self.unescaped.clear();
        let mut at = row.start;
        while at <= bytes.len() {
            let start = skip_padding(at);
            if schema.desc.quotes && bytes.get(start) == Some(&b'"') {
                let end = start + 1 + closing_quote(&bytes[start + 1..]).ok_or(UNCLOSED_QUOTE)?;
                self.push_quoted(bytes, start + 1..end);
                at = skip_padding(end + 1);
                if bytes.get(at).is_some_and(|byte| *byte != separator) {
                    let (cell, found) = (self.spans.len(), quote(&bytes[start..]));
                    return Err(format!("cell {cell} goes on after its closing quote: {found} (if quotes are plain text here, set dataset.quotes = false)").into());
                }
            } else {
                at = start + bytes[start..].iter().take_while(|byte| **byte != separator).count();
                let padding = bytes[start..at]
                    .iter()
                    .rev()
                    .take_while(|byte| is_padding(**byte, separator))
                    .count();
                self.spans.push((start..at - padding, false));
            }
            at += 1;
        }
        Ok(())
    }

    fn push_quoted(&mut self, bytes: &[u8], inside: Range<usize>) {
        if !bytes[inside.clone()].contains(&b'"') {
            return self.spans.push((inside, false));
        }
        let start = self.unescaped.len();
        let mut rest = bytes[inside].iter();
        while let Some(byte) = rest.next() {
            self.unescaped.push(*byte);
            if *byte == b'"' {
                rest.next();
            }
        }
        self.spans.push((start..self.unescaped.len(), true));
    }

    /// A cell's text and whatever follows it in memory, and the text's length.
    #[inline(always)]
    fn open_ended<'a>(&'a self, bytes: &'a [u8], cell: usize) -> (&'a [u8], usize) {
        let (range, unescaped) = &self.spans[cell];
        (&(if *unescaped { &self.unescaped } else { bytes })[range.start..], range.len())
    }

    fn text<'a>(&'a self, bytes: &'a [u8], cell: usize) -> &'a [u8] {
        let (text, length) = self.open_ended(bytes, cell);
        &text[..length]
    }
}

/// Appends `bytes[row]` to the batch's columns. On an error they may hold part of the row.
pub(super) fn parse_row(
    schema: &Schema,
    layout: &Layout,
    bytes: &[u8],
    row: Range<usize>,
    cells: &mut Cells,
    batch: &mut Batch,
) -> Result<(), Complaint> {
    let desc = &schema.desc;
    cells.split(schema, bytes, row.clone())?;
    if cells.spans.len() != layout.cells {
        let source = if desc.header { "the header has" } else { "dataset.slots lists" };
        let hint = separator_hint(schema, &bytes[row]);
        return Err(format!(
            "expected {} cells, as {source}, found {}{hint}",
            layout.cells,
            cells.spans.len()
        )
        .into());
    }
    if schema.has_ins_id() {
        batch
            .ins_ids
            .push(cells.text(bytes, if desc.logkey { prefix_cells(schema) - 1 } else { 0 }));
    }
    if desc.content {
        batch.contents.push(cells.text(bytes, usize::from(desc.ins_id)));
    }
    for (field, start) in schema.fields.iter().zip(&layout.starts) {
        if matches!(field.kind, Kind::Skip) {
            continue;
        }
        let column = &mut batch.columns[field.column];
        for cell in *start..start + cells_of(field) {
            let (text, length) = cells.open_ended(bytes, cell);
            let window = text.first_chunk();
            match field.kind {
                _ if length == 0 && field.width.is_none() => {}
                Kind::Id
                    if let Some((id, taken)) = window.and_then(leading_id)
                        && taken == length =>
                {
                    column.ids_mut().push(id);
                }
                Kind::Float { scale }
                    if let Some((value, taken)) = window.and_then(leading_float)
                        && taken == length =>
                {
                    column.floats_mut().push(value * scale);
                }
                _ => field.push(&text[..length], column)?,
            }
        }
        end_row(column, desc.drop_zeros);
    }
    Ok(())
}
