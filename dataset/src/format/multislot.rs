//! PaddlePaddle's MultiSlot text: for each slot, a count and that many values.

use std::ops::Range;

use oxteam_base::Batch;

use crate::Schema;
use crate::field::{Complaint, Field, Kind, end_row, quote};
use crate::number::{WINDOW, leading_float, leading_id, parse_id};

/// Appends `bytes[row]` to the batch's columns. On an error they may hold part of the row.
pub(super) fn parse_row(
    schema: &Schema,
    bytes: &[u8],
    row: Range<usize>,
    batch: &mut Batch,
) -> Result<(), Complaint> {
    let desc = &schema.desc;
    let mut line = Line { bytes: &bytes[..row.end + WINDOW], at: row.start };
    if desc.ins_id {
        let ins_id = line.text("ins_id")?;
        if !desc.logkey {
            batch.ins_ids.push(ins_id);
        }
    }
    if desc.content {
        batch.contents.push(line.text("content")?);
    }
    if desc.logkey {
        batch.ins_ids.push(line.text("logkey")?);
    }
    for field in &schema.fields {
        let count = line.count(field)?;
        field.check_count(count)?;
        if matches!(field.kind, Kind::Skip) {
            (0..count).try_for_each(|_| line.value(field).map(drop))?;
            continue;
        }
        let column = &mut batch.columns[field.column];
        match field.kind {
            Kind::Id => {
                for _ in 0..count {
                    let id = match line.take(leading_id) {
                        Some(id) => id,
                        None => field.id(line.value(field)?)?,
                    };
                    column.ids_mut().push(id);
                }
            }
            Kind::Float { scale } => {
                for _ in 0..count {
                    let value = match line.take(leading_float) {
                        Some(value) => value,
                        None => field.float(line.value(field)?)?,
                    };
                    column.floats_mut().push(value * scale);
                }
            }
            _ => {
                for _ in 0..count {
                    field.push(line.value(field)?, column)?;
                }
            }
        }
        end_row(column, desc.drop_zeros);
    }
    match line.rest().trim_ascii() {
        [] => Ok(()),
        extra => Err(format!(
            "{} follows the last slot; does dataset.slots list every slot?",
            quote(extra)
        )
        .into()),
    }
}

/// A position in one row.
///
/// The cold paths take it by value and return the new position, so that it lives in registers.
#[derive(Clone, Copy)]
struct Line<'a> {
    /// Ends `WINDOW` bytes after the row, so a whole window fits exactly while `at` is in the row.
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Line<'a> {
    #[inline(always)]
    fn window(&self) -> Option<&'a [u8; WINDOW]> {
        self.bytes.get(self.at..)?.first_chunk()
    }

    fn rest(self) -> &'a [u8] {
        self.bytes.get(self.at..self.bytes.len() - WINDOW).unwrap_or_default()
    }

    /// Takes a token that `read` understands in full, and the blank after it.
    #[inline(always)]
    fn take<T>(&mut self, read: impl Fn(&[u8; WINDOW]) -> Option<(T, usize)>) -> Option<T> {
        let window = self.window()?;
        let (value, length) = read(window)?;
        let after = window[length % WINDOW];
        if after != b' ' && !after.is_ascii_whitespace() {
            return None;
        }
        self.at += length + 1;
        Some(value)
    }

    /// The next token, however it is spaced, and the position after it. Empty at the row's end.
    #[inline(never)]
    fn token(self) -> (&'a [u8], usize) {
        let rest = self.rest();
        let trimmed = rest.trim_ascii_start();
        let length = trimmed.iter().position(u8::is_ascii_whitespace).unwrap_or(trimmed.len());
        (&trimmed[..length], self.at + (rest.len() - trimmed.len()) + length + 1)
    }

    #[inline(always)]
    fn next_token(&mut self) -> &'a [u8] {
        let (token, at) = self.token();
        self.at = at;
        token
    }

    #[inline(always)]
    fn count(&mut self, field: &Field) -> Result<usize, Complaint> {
        // One value is by far the commonest count, and as a constant it costs no latency.
        if self.window().is_some_and(|window| window.starts_with(b"1 ")) {
            self.at += 2;
            return Ok(1);
        }
        if let Some(count) = self.take(leading_id) {
            return Ok(count as usize);
        }
        let token = self.next_token();
        let count = parse_id(token).filter(|_| !token.starts_with(b"-"));
        count
            .map(|count| count as usize)
            .ok_or_else(|| field.expected("its count of values", token))
    }

    #[inline(always)]
    fn value(&mut self, field: &Field) -> Result<&'a [u8], Complaint> {
        match self.next_token() {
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
        self.at += rest.len() - text.len() + length + 1;
        Ok(&text[..length])
    }
}
