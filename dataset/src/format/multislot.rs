//! PaddlePaddle's MultiSlot text: for each slot, a count and that many values.
//!
//! A tile of rows is parsed slot by slot. Each loop then has one job and one column to fill, and
//! its rows do not wait for each other as the tokens of one row must.

use oxteam_base::{Batch, Tensor, Texts};

use crate::Schema;
use crate::blocks::Span;
use crate::field::{Complaint, Field, Kind, end_row, quote};
use crate::number::{WINDOW, leading_float, leading_id, parse_id};

/// Few enough rows for their text to stay in the first-level cache.
pub(super) const TILE: usize = 32;

/// Appends up to `TILE` rows to the batch's columns. A bad row gets placeholder values, and its
/// first complaint goes into `complaints`.
pub(super) fn parse_tile(
    schema: &Schema,
    bytes: &[u8],
    rows: &[Span],
    batch: &mut Batch,
    complaints: &mut [Option<Complaint>],
) {
    let desc = &schema.desc;
    let mut lines = [Line(&[]); TILE];
    lines.iter_mut().zip(rows).for_each(|(line, row)| {
        *line = Line(&bytes[row.start as usize..row.end as usize + WINDOW])
    });
    let mut tile =
        Tile { lines: &mut lines[..rows.len()], complaints, drop_zeros: desc.drop_zeros };
    if desc.ins_id {
        tile.texts("ins_id", (!desc.logkey).then_some(&mut batch.ins_ids));
    }
    if desc.content {
        tile.texts("content", Some(&mut batch.contents));
    }
    if desc.logkey {
        tile.texts("logkey", Some(&mut batch.ins_ids));
    }
    for field in &schema.fields {
        match field.kind {
            Kind::Id => tile.numbers(field, &mut batch.columns[field.column], Ids),
            Kind::Float { scale } => {
                tile.numbers(field, &mut batch.columns[field.column], Floats { scale })
            }
            Kind::Skip => tile.each_row(0, |line| {
                (0..line.count(field)?).try_for_each(|_| line.value(field).map(drop))
            }),
            _ => {
                let column = &mut batch.columns[field.column];
                tile.fill(0, field, column, |line, column| field.push(line.value(field)?, column));
            }
        }
    }
    tile.each_row(0, |line| match line.rest().trim_ascii() {
        [] => Ok(()),
        extra => Err(format!(
            "{} follows the last slot; does dataset.slots list every slot?",
            quote(extra)
        )
        .into()),
    });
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
struct Floats {
    scale: f32,
}

impl Numbers for Floats {
    type Value = f32;

    #[inline(always)]
    fn leading(self, window: &[u8; WINDOW]) -> Option<(f32, usize)> {
        leading_float(window).map(|(value, length)| (value * self.scale, length))
    }

    #[inline(always)]
    fn values(column: &mut Tensor) -> &mut Vec<f32> {
        column.floats_mut()
    }
}

struct Tile<'t, 'a> {
    lines: &'t mut [Line<'a>],
    complaints: &'t mut [Option<Complaint>],
    drop_zeros: bool,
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
        column: &mut Tensor,
        value: impl Fn(&mut Line<'a>, &mut Tensor) -> Result<(), Complaint>,
    ) {
        let (drop_zeros, mut rows) = (self.drop_zeros, column.rows());
        self.each_row(
            first,
            #[inline(always)]
            |line| {
                let mut rest = *line;
                let parsed = rest
                    .count(field)
                    .and_then(|count| (0..count).try_for_each(|_| value(&mut rest, column)));
                match parsed {
                    Ok(()) => end_row(column, drop_zeros),
                    Err(_) => column.write_placeholder(rows),
                }
                (*line, rows) = (rest, rows + 1);
                parsed
            },
        );
    }

    #[inline(never)]
    fn numbers<N: Numbers>(&mut self, field: &Field, column: &mut Tensor, numbers: N) {
        let regular = if self.drop_zeros && field.width.is_none() {
            0
        } else {
            self.regular_numbers(field, column, numbers)
        };
        self.fill(regular, field, column, |line, column| match line.take(numbers) {
            Some(value) => {
                N::values(column).push(value);
                Ok(())
            }
            None => field.push(line.value(field)?, column),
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
        field.check_count(count as usize).map(|()| count as usize)
    }

    #[inline(always)]
    fn value(&mut self, field: &Field) -> Result<&'a [u8], Complaint> {
        match self.token() {
            [] => Err(format!(
                "slot `{}`: the line ends before all the values that its count promises",
                field.name
            )
            .into()),
            token => Ok(token),
        }
    }

    /// A prefix: the count 1, one space, and any bytes up to the next space.
    #[inline(always)]
    fn text(&mut self, what: &str) -> Result<&'a [u8], Complaint> {
        let rest = self.rest();
        let Some(text) = rest.trim_ascii_start().strip_prefix(b"1 ") else {
            return Err(format!(
                "expected `1 <{what}>`, as dataset.{what} is set, found {}",
                quote(rest)
            )
            .into());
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
