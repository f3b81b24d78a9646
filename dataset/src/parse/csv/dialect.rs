//! Rows and cells, with RFC 4180 quoting.

use std::ops::Range;

use crate::error::{RowError, quote};
use crate::schema::{DatasetDesc, Format};
use crate::text::BYTE_ORDER_MARK;

/// The most cells that a row may have, empty ones included.
const MAX_CELLS: usize = 1 << 18;
/// The cells of a file's first rows are cut to this length when its layout is detected.
const HEAD_CELL: usize = 500;
const PLAIN_QUOTES: &str = "if quotes are plain text here, set dataset.quotes = false";
pub(crate) const UNCLOSED_QUOTE: &str =
    "a quote is never closed (if quotes are plain text here, set dataset.quotes = false)";

#[derive(Clone, Copy)]
pub(crate) struct Dialect {
    pub separator: u8,
    /// The separator is written twice, and a single one is ordinary text.
    pub doubled: bool,
    pub quotes: bool,
    /// Whether a quoted cell may span lines. Not in TSV, where stray quotes would join rows.
    spans_lines: bool,
}

/// One of a file's first rows.
pub(crate) struct HeadRow {
    /// Its byte range in the text, including its line ending.
    pub place: Range<usize>,
    pub cells: Vec<Vec<u8>>,
}

impl Dialect {
    /// The dialects that a file may be in, the likeliest first.
    pub fn candidates(desc: &DatasetDesc) -> Vec<Self> {
        let own = desc.format.separator().unwrap_or(b',');
        let mut separators = vec![desc.separator.map_or(own, |given| given as u8)];
        if desc.separator.is_none() {
            separators.extend(b",;\t|".iter().filter(|other| **other != own));
        }
        let (doubled, spans_lines) = (desc.doubled_separator, desc.format == Format::Csv);
        let dialect = |separator| Self { separator, doubled, quotes: desc.quotes, spans_lines };
        separators.into_iter().map(dialect).collect()
    }

    /// Finds the first line feed that is not inside a quoted cell.
    pub fn find_row_end(self, bytes: &[u8]) -> Option<usize> {
        if !(self.quotes && self.spans_lines) {
            return memchr::memchr(b'\n', bytes);
        }
        // If the line's last quote follows ordinary text, it opens no cell, so the row ends here.
        let line = memchr::memchr(b'\n', bytes)?;
        let before_last_quote =
            memchr::memrchr(b'"', &bytes[..line]).map(|quote| bytes[..quote].last());
        let is_text = |byte: u8| byte != b'"' && byte != self.separator && !self.is_padding(byte);
        if before_last_quote.is_none_or(|byte| byte.is_some_and(|byte| is_text(*byte))) {
            return Some(line);
        }
        let mut at = 0;
        loop {
            at += memchr::memchr2(b'\n', b'"', &bytes[at..])?;
            if bytes[at] == b'\n' {
                return Some(at);
            }
            let before = bytes[..at].iter().rfind(|byte| !self.is_padding(**byte));
            at += 1;
            if before.is_none_or(|byte| *byte == self.separator) {
                at += closing_quote(&bytes[at..])? + 1;
            }
        }
    }

    /// Refuses a row whose cells would take far more memory than its text.
    #[inline]
    pub fn check_cells(self, row: &[u8]) -> Result<(), RowError> {
        if row.len() >= MAX_CELLS
            && let found @ MAX_CELLS.. = memchr::memchr_iter(self.separator, row).count()
        {
            let reason =
                format!("expected fewer than {MAX_CELLS} separators, the limit of one row");
            return Err(RowError::new(reason, found));
        }
        Ok(())
    }

    /// Appends each cell to `out`, without its padding and quotes, and calls `ended` after it.
    pub fn unquote(
        self,
        mut row: &[u8],
        out: &mut Vec<u8>,
        mut ended: impl FnMut(&mut Vec<u8>),
    ) -> Result<(), RowError> {
        loop {
            row = self.trim_start(row);
            let rest = match row {
                [b'"', inside @ ..] if self.quotes => {
                    let unclosed =
                        || RowError::new("expected a closing quote", quote(row)).hint(PLAIN_QUOTES);
                    let length = closing_quote(inside).ok_or_else(unclosed)?;
                    // Doubled quotes leave an empty piece between them.
                    for (index, piece) in
                        inside[..length].split(|byte| *byte == b'"').step_by(2).enumerate()
                    {
                        out.extend((index > 0).then_some(b'"'));
                        out.extend_from_slice(piece);
                    }
                    self.trim_start(&inside[length + 1..])
                }
                _ => {
                    let is_end = |at: &usize| self.after_separator(&row[*at..]).is_some();
                    let length = (0..row.len()).find(is_end).unwrap_or(row.len());
                    out.extend_from_slice(self.trim(&row[..length]));
                    &row[length..]
                }
            };
            ended(out);
            match self.after_separator(rest) {
                Some(rest) => row = rest,
                None if rest.is_empty() => return Ok(()),
                None => {
                    let reason = "expected a cell to end at its closing quote";
                    let spark = "a quote within a cell is written \"\", and not \\\"; Spark does so with the option escape='\"'";
                    let has_backslash = memchr::memmem::find(row, b"\\\"").is_some();
                    let hint = if has_backslash { spark } else { PLAIN_QUOTES };
                    return Err(RowError::new(reason, quote(row)).hint(hint));
                }
            }
        }
    }

    /// What follows the separator that `text` starts with.
    #[inline(always)]
    fn after_separator(self, text: &[u8]) -> Option<&[u8]> {
        let rest = text.strip_prefix(&[self.separator])?;
        if self.doubled { rest.strip_prefix(&[self.separator]) } else { Some(rest) }
    }

    /// Counts the cells of a row that has no quotes.
    pub fn count_cells(self, row: &[u8]) -> usize {
        1 + memchr::memchr_iter(self.separator, row).count() / (1 + usize::from(self.doubled))
    }

    /// Splits whole lines into rows, less the blank ones. A row with bad quoting becomes one cell.
    pub fn rows(self, text: &[u8]) -> impl Iterator<Item = HeadRow> {
        let mut next = 0;
        let rows = std::iter::from_fn(move || {
            let rest = &text[next..];
            let rest = rest.strip_prefix(BYTE_ORDER_MARK).unwrap_or(rest);
            let length = self.find_row_end(rest)?;
            let place = next..text.len() - rest.len() + length + 1;
            let row = rest[..length].strip_suffix(b"\r").unwrap_or(&rest[..length]);
            let mut cells = Vec::new();
            let keep = |cell: &mut Vec<u8>| cells.push(cell.drain(..).take(HEAD_CELL).collect());
            if self.check_cells(row).is_err() || self.unquote(row, &mut Vec::new(), keep).is_err() {
                cells = vec![row[..row.len().min(HEAD_CELL)].to_vec()];
            }
            next = place.end;
            Some(HeadRow { place, cells })
        });
        rows.filter(|row| row.filled() > 0)
    }

    #[inline]
    pub fn trim(self, cell: &[u8]) -> &[u8] {
        let cell = self.trim_start(cell);
        &cell[..cell.len() - cell.iter().rev().take_while(|byte| self.is_padding(**byte)).count()]
    }

    #[inline]
    fn trim_start(self, text: &[u8]) -> &[u8] {
        &text[text.iter().take_while(|byte| self.is_padding(**byte)).count()..]
    }

    #[inline(always)]
    fn is_padding(self, byte: u8) -> bool {
        (byte == b' ' || byte == b'\t') && byte != self.separator
    }
}

impl HeadRow {
    /// The number of cells up to the last that is not empty.
    pub fn filled(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    pub fn names(&self) -> Vec<String> {
        self.cells.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned()).collect()
    }

    /// Removes the `# ` that NumPy puts before a header, unless it may be part of a name.
    pub fn uncomment(&mut self, next: &Self) {
        match &self.cells[..] {
            [mark, names @ ..] if mark == b"#" && names.len() == next.cells.len() => {
                self.cells.remove(0);
            }
            [first, others @ ..]
                if first.starts_with(b"# ") && others.iter().all(|other| *other != first[2..]) =>
            {
                self.cells[0].drain(..2);
            }
            _ => {}
        }
    }

    /// Whether it is a spreadsheet's `sep=;` line.
    pub fn is_separator_line(&self, text: &[u8]) -> bool {
        let line = &text[self.place.clone()];
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
        line.starts_with(b"sep=") && line.trim_ascii_end().len() <= 5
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
