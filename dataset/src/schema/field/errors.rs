//! The errors for values that a field cannot take.

use super::{Field, Kind, MAX_VALUES};
use crate::error::{RowError, quote};
use crate::text::{EXACT_IN_A_FLOAT, ROUNDED_ID, TypedValue, has_decimal_comma, is_rounded_id};

impl Field {
    #[inline]
    pub fn check_count(&self, count: u64) -> Result<(), RowError> {
        match self.width {
            Some(width) if width as u64 == count => Ok(()),
            None if count <= MAX_VALUES as u64 => Ok(()),
            _ => Err(self.wrong_count(count)),
        }
    }

    #[cold]
    fn wrong_count(&self, count: u64) -> RowError {
        let wanted = match self.width {
            Some(width) => format!("{width} value(s), as its `width` says"),
            None => format!("at most {MAX_VALUES} values, the limit of one slot"),
        };
        RowError::new(self.expectation(&wanted), count)
    }

    /// The error for a text that is no valid value of this slot, with a hint at the likely fix.
    #[cold]
    pub fn invalid_value(&self, text: &[u8]) -> RowError {
        let was_float = is_rounded_id(text)
            || (text.contains(&b'.')
                && fast_float2::parse(text).is_ok_and(|x: f64| x >= EXACT_IN_A_FLOAT as f64));
        let is_list = text.iter().any(|byte| b"| ,;".contains(byte))
            && text.iter().all(|byte| b"0123456789| ,;[]".contains(byte));
        let id = "an id, a whole number below 2^64";
        let (what, hint) = match &self.kind {
            Kind::Category { .. } => ("a category", ROUNDED_ID),
            Kind::Id if was_float => (id, ROUNDED_ID),
            Kind::Id if is_list => {
                (id, "for several values in a cell, give the slot a `separator`")
            }
            Kind::Id => (id, "for any text, use type = \"category\""),
            Kind::Label(texts) if texts.positive.is_empty() => (
                "a label",
                "1, 0, -1, true or false; list other texts in `positive` and `negative`",
            ),
            Kind::Label(texts) => {
                let listed = [&texts.positive[..], &texts.negative].concat();
                return self.expected(&format!("one of the labels {listed:?}"), text);
            }
            _ if TypedValue::parse(text).and_then(TypedValue::seconds).is_some() => (
                "a number",
                "with spelling = \"canonical\", a date or a time counts as its seconds",
            ),
            _ if has_decimal_comma(text) => (
                "a number",
                "if that is a decimal comma, set dataset.decimal_comma = true; thousands take no mark",
            ),
            _ => ("a number", ""),
        };
        self.expected(what, text).hint(hint)
    }

    #[cold]
    pub fn expected(&self, what: &str, found: &[u8]) -> RowError {
        RowError::new(self.expectation(what), quote(found))
    }

    pub fn expectation(&self, what: &str) -> String {
        format!("slot `{}`: expected {what}", self.name)
    }

    #[cold]
    pub(super) fn missing(&self) -> RowError {
        RowError::new(self.expectation("a value"), "a missing one")
            .hint("a `default` would stand in for it")
    }
}
