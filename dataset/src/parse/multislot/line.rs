//! Reading the tokens of one MultiSlot row in order.

use crate::error::{RowError, quote};
use crate::parse::numbers::{Ids, NumberKind};
use crate::schema::Field;
use crate::text::{WINDOW, parse_unsigned};

/// The unparsed rest of a row, and the `WINDOW` bytes after it. So the slice holds a whole window
/// if and only if the row's end has not been passed.
#[derive(Clone, Copy)]
pub(super) struct Line<'a>(pub &'a [u8]);

impl<'a> Line<'a> {
    pub fn rest(self) -> &'a [u8] {
        &self.0[..self.0.len().saturating_sub(WINDOW)]
    }

    /// The fast path: takes a plainly written number and the blank after it.
    #[inline(always)]
    pub fn take<N: NumberKind>(&mut self, numbers: N) -> Option<N::Value> {
        let (value, length) = numbers.leading(self.0.first_chunk()?)?;
        let (after, rest) = self.0[length % WINDOW..].split_first()?;
        if *after != b' ' && !is_other_blank(*after) {
            return None;
        }
        self.0 = rest;
        Some(value)
    }

    /// The slow path: the next token, which is empty at the row's end, and the rest of the line.
    #[inline(never)]
    fn split_token(self) -> (&'a [u8], Self) {
        let trimmed = self.rest().trim_ascii_start();
        let length = trimmed.iter().position(u8::is_ascii_whitespace).unwrap_or(trimmed.len());
        (&trimmed[..length], self.after(trimmed.len() - length))
    }

    /// The rest of the line after the blank that is `left` bytes before the row's end.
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
    pub fn count(&mut self, field: &Field) -> Result<usize, RowError> {
        let count = match self.take(Ids) {
            Some(count) => count,
            None => {
                let token = self.token();
                parse_unsigned(token).ok_or_else(|| field.expected("its count of values", token))?
            }
        };
        if count > 0 || !field.has_default() {
            field.check_count(count)?;
        }
        Ok(count as usize)
    }

    #[inline(always)]
    pub fn value(&mut self, field: &Field) -> Result<&'a [u8], RowError> {
        match self.token() {
            [] => Err(RowError::new(
                field.expectation("as many values as its count says"),
                "the end of the line",
            )),
            token => Ok(token),
        }
    }

    /// The next slot's values as they are written, or as many of them as the row has.
    pub fn values_as_text(mut self, field: &Field) -> &'a [u8] {
        let count = self.count(field).unwrap_or(0);
        let values = self.rest();
        let _ = (0..count).try_for_each(|_| self.value(field).map(drop));
        values[..values.len() - self.rest().len()].trim_ascii()
    }

    /// Takes an ins_id, content or logkey: the count 1, a space, and all up to the next space.
    #[inline(always)]
    pub fn text(&mut self, what: &str) -> Result<&'a [u8], RowError> {
        let rest = self.rest();
        let Some(text) = rest.trim_ascii_start().strip_prefix(b"1 ") else {
            return Err(RowError::new(
                format!("expected `1 <{what}>`, as dataset.{what} is set"),
                quote(rest),
            ));
        };
        let length = memchr::memchr(b' ', text).unwrap_or(text.len());
        *self = self.after(text.len() - length);
        Ok(&text[..length])
    }
}

/// Marked as cold, so that the test for a space stays one comparison.
#[inline(always)]
fn is_other_blank(byte: u8) -> bool {
    std::hint::cold_path();
    byte.is_ascii_whitespace()
}
