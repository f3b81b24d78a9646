//! PaddlePaddle's MultiSlot text: for each slot, a count and that many values.
//!
//! A tile of rows is parsed slot by slot. Each loop then has one job and one column to fill, and
//! its rows do not wait for each other as the tokens of one row must.

use oxteam_base::{Batch, Tensor, Texts};

use super::TILE;
use crate::Schema;
use crate::complaint::{Complaint, quote};
use crate::field::{Field, IfMissing, Kind};
use crate::number::{WINDOW, leading_float, leading_id};
use crate::spelling::parse_id;
use crate::streaming::block::{Content, RawRow};

/// Appends the rows to the batch's columns. A bad row gets placeholder values, and its first
/// complaint goes into `complaints`.
pub(super) fn parse_tile(
    schema: &Schema,
    rows: &[RawRow<'_>],
    batch: &mut Batch,
    complaints: &mut [Option<Complaint>],
) {
    let mut lines = [Line(&[]); TILE];
    lines.iter_mut().zip(rows).for_each(|(line, row)| *line = Line(row.padded(WINDOW)));
    let first_row = batch.rows() - rows.len();
    let mut tile = Tile { lines: &mut lines[..rows.len()], complaints, first_row };
    let [ins_id, content, logkey] = schema.desc.prefixes();
    if ins_id {
        tile.texts("ins_id", (!logkey).then_some(&mut batch.ins_ids));
    }
    if content {
        tile.texts("content", Some(&mut batch.contents));
    }
    if logkey {
        tile.texts("logkey", Some(&mut batch.ins_ids));
    }
    let columns = &mut batch.columns[..];
    for field in &schema.fields {
        for texts in field.texts(&mut batch.ins_ids, &mut batch.contents) {
            tile.lines.iter().for_each(|line| texts.push(line.values_as_text(field)));
        }
        match field.kind {
            Kind::Id if !field.weighted && !field.has_own_marks() => {
                tile.numbers(field, columns, Ids)
            }
            Kind::Float if !field.has_own_marks() => tile.numbers(field, columns, Floats),
            _ if field.optional => {
                let mut lacking = rows.iter().map(|row| {
                    matches!(row.block.content, Content::Lines { lacks_optional: true })
                });
                tile.each_row(0, |line| match lacking.next() {
                    Some(true) => Ok(()),
                    _ => (0..line.count(field)?).try_for_each(|_| line.value(field).map(drop)),
                })
            }
            _ => tile.fill(0, field, columns, |line, columns| {
                field.push_text(line.value(field)?, columns)
            }),
        }
    }
    tile.each_row(0, |line| match line.rest().trim_ascii() {
        [] => Ok(()),
        extra => Err(Complaint::new("expected nothing after the last slot", quote(extra))
            .hint("does dataset.slots list every slot?")),
    });
}

/// Whether a row has just as many slots as it would without the optional ones.
pub(crate) fn lacks_optional(schema: &Schema, row: &[u8]) -> bool {
    let (mut tokens, mut slots) =
        (row.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty()), 0);
    while let Some(count) = tokens.next().and_then(parse_id) {
        tokens.by_ref().take(count as usize).for_each(drop);
        slots += 1;
    }
    let prefixes = schema.desc.prefixes().into_iter().filter(|has| *has).count();
    slots == prefixes + schema.present(true).filter(|(_, is_there)| *is_there).count()
}

/// A kind of slot whose usual spellings have a quick reader.
trait Numbers: Copy {
    type Value: Copy + Default;
    fn leading(self, window: &[u8; WINDOW]) -> Option<(Self::Value, usize)>;
    fn values(column: &mut Tensor) -> &mut Vec<Self::Value>;
}

#[derive(Clone, Copy)]
struct Ids;

impl Numbers for Ids {
    type Value = u64;

    #[inline(always)]
    fn leading(self, window: &[u8; WINDOW]) -> Option<(u64, usize)> {
        leading_id(window)
    }

    #[inline(always)]
    fn values(column: &mut Tensor) -> &mut Vec<u64> {
        column.ids_mut()
    }
}

#[derive(Clone, Copy)]
struct Floats;

impl Numbers for Floats {
    type Value = f32;

    #[inline(always)]
    fn leading(self, window: &[u8; WINDOW]) -> Option<(f32, usize)> {
        leading_float(window)
    }

    #[inline(always)]
    fn values(column: &mut Tensor) -> &mut Vec<f32> {
        column.floats_mut()
    }
}

struct Tile<'t, 'a> {
    lines: &'t mut [Line<'a>],
    complaints: &'t mut [Option<Complaint>],
    /// The place of its first row in the batch.
    first_row: usize,
}

impl<'a> Tile<'_, 'a> {
    /// Parses the rows from `first` on, keeping each row's first complaint.
    #[inline(always)]
    fn each_row(
        &mut self,
        first: usize,
        mut parse: impl FnMut(&mut Line<'a>) -> Result<(), Complaint>,
    ) {
        for (line, complaint) in self.lines.iter_mut().zip(self.complaints.iter_mut()).skip(first) {
            if let Err(new) = parse(line) {
                complaint.get_or_insert(new);
            }
        }
    }

    fn texts(&mut self, what: &str, mut texts: Option<&mut Texts>) {
        self.each_row(0, |line| {
            let text = line.text(what);
            texts.iter_mut().for_each(|texts| texts.push(text.as_deref().unwrap_or_default()));
            text.map(drop)
        });
    }

    /// Appends the slot of each row from `first` on, one `value` at a time.
    #[inline(always)]
    fn fill(
        &mut self,
        first: usize,
        field: &Field,
        columns: &mut [Tensor],
        value: impl Fn(&mut Line<'a>, &mut [Tensor]) -> Result<(), Complaint>,
    ) {
        let mut row = self.first_row + first;
        self.each_row(
            first,
            #[inline(always)]
            |line| {
                let mut rest = *line;
                let parsed = rest
                    .count(field)
                    .and_then(|count| (0..count).try_for_each(|_| value(&mut rest, columns)))
                    .and_then(|()| field.end_row(columns, row));
                if parsed.is_err() {
                    field.write_placeholder(columns, row);
                }
                (*line, row) = (rest, row + 1);
                parsed
            },
        );
    }

    #[inline(never)]
    fn numbers<N: Numbers>(&mut self, field: &Field, columns: &mut [Tensor], numbers: N) {
        let own = field.column;
        let regular = if field.drop_zeros {
            0
        } else {
            self.regular_numbers(field, &mut columns[own], numbers)
        };
        if regular == self.lines.len() {
            return;
        }
        self.fill(regular, field, columns, |line, columns| match line.take(numbers) {
            Some(value) => {
                N::values(&mut columns[own]).push(value);
                Ok(())
            }
            None => field.push_text(line.value(field)?, columns),
        });
    }

    /// Takes the leading rows that have the slot's usual count (its width, or else one) and plain
    /// spelling, straight into their places. Returns how many there were.
    #[inline(always)]
    fn regular_numbers<N: Numbers>(
        &mut self,
        field: &Field,
        column: &mut Tensor,
        numbers: N,
    ) -> usize {
        let (values, width) = (N::values(column), field.width.unwrap_or(1));
        // A width that the text cannot hold must not be allocated for.
        if 2 * width > self.lines[0].0.len() {
            return 0;
        }
        let start = values.len();
        values.resize(start + self.lines.len() * width, N::Value::default());
        let mut rows = 0;
        if width == 1 {
            for (line, value) in self.lines.iter_mut().zip(&mut values[start..]) {
                let Some(mut rest) = line.0.strip_prefix(b"1 ").map(Line) else { break };
                let Some(taken) = rest.take(numbers) else { break };
                (*line, *value, rows) = (rest, taken, rows + 1);
            }
        } else {
            'rows: for (line, values) in
                self.lines.iter_mut().zip(values[start..].chunks_exact_mut(width))
            {
                let mut rest = *line;
                if rest.take(Ids) != Some(width as u64) {
                    break;
                }
                for value in values {
                    let Some(taken) = rest.take(numbers) else { break 'rows };
                    *value = taken;
                }
                (*line, rows) = (rest, rows + 1);
            }
        }
        values.truncate(start + rows * width);
        if field.width.is_none() {
            column.offsets_mut().extend(start as u32 + 1..(start + rows) as u32 + 1);
        }
        rows
    }
}

/// The unparsed rest of a row, and the `WINDOW` bytes that follow the row. So a whole window
/// fits exactly as long as the row's end has not been passed.
#[derive(Clone, Copy)]
struct Line<'a>(&'a [u8]);

impl<'a> Line<'a> {
    fn rest(self) -> &'a [u8] {
        &self.0[..self.0.len().saturating_sub(WINDOW)]
    }

    /// Takes a number in its usual spelling, and the blank after it.
    #[inline(always)]
    fn take<N: Numbers>(&mut self, numbers: N) -> Option<N::Value> {
        let (value, length) = numbers.leading(self.0.first_chunk()?)?;
        let (after, rest) = self.0[length % WINDOW..].split_first()?;
        if *after != b' ' && !is_other_blank(*after) {
            return None;
        }
        self.0 = rest;
        Some(value)
    }

    /// The next token, however it is spaced, and what follows it. Empty at the row's end.
    #[inline(never)]
    fn split_token(self) -> (&'a [u8], Self) {
        let trimmed = self.rest().trim_ascii_start();
        let length = trimmed.iter().position(u8::is_ascii_whitespace).unwrap_or(trimmed.len());
        (&trimmed[..length], self.after(trimmed.len() - length))
    }

    /// The line past the blank that stands `left` bytes before the row's end.
    fn after(self, left: usize) -> Self {
        Self(self.0.get(self.rest().len() - left + 1..).unwrap_or_default())
    }

    #[inline(always)]
    fn token(&mut self) -> &'a [u8] {
        let token;
        (token, *self) = self.split_token();
        token
    }

    #[inline(always)]
    fn count(&mut self, field: &Field) -> Result<usize, Complaint> {
        let count = match self.take(Ids) {
            Some(count) => count,
            None => {
                let token = self.token();
                parse_id(token)
                    .filter(|_| !token.starts_with(b"-"))
                    .ok_or_else(|| field.expected("its count of values", token))?
            }
        };
        if count > 0 || !matches!(field.if_missing, IfMissing::Use(_)) {
            field.check_count(count)?;
        }
        Ok(count as usize)
    }

    #[inline(always)]
    fn value(&mut self, field: &Field) -> Result<&'a [u8], Complaint> {
        match self.token() {
            [] => Err(Complaint::new(
                field.expectation("as many values as its count says"),
                "the end of the line",
            )),
            token => Ok(token),
        }
    }

    /// The next slot's values as they are written, as far as it has any.
    fn values_as_text(mut self, field: &Field) -> &'a [u8] {
        let count = self.count(field).unwrap_or(0);
        let values = self.rest();
        let _ = (0..count).try_for_each(|_| self.value(field).map(drop));
        values[..values.len() - self.rest().len()].trim_ascii()
    }

    /// A prefix: the count 1, one space, and any bytes up to the next space.
    #[inline(always)]
    fn text(&mut self, what: &str) -> Result<&'a [u8], Complaint> {
        let rest = self.rest();
        let Some(text) = rest.trim_ascii_start().strip_prefix(b"1 ") else {
            return Err(Complaint::new(
                format!("expected `1 <{what}>`, as dataset.{what} is set"),
                quote(rest),
            ));
        };
        let length = memchr::memchr(b' ', text).unwrap_or(text.len());
        *self = self.after(text.len() - length);
        Ok(&text[..length])
    }
}

/// Marked as rare, so that the test for a space stays one comparison.
#[inline(always)]
fn is_other_blank(byte: u8) -> bool {
    std::hint::cold_path();
    byte.is_ascii_whitespace()
}
