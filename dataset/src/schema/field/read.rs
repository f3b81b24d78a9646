//! From the text of one value to an id or a float.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{BucketScale, Field, Kind, LabelTexts, Value};
use crate::error::RowError;
use crate::text::{self, TypedValue, canonical, leading_float, leading_id, without_zero_fraction};

/// The id that a `category` slot gives to `text`: its XXH3-64, seeded with that of `namespace`,
/// which by default is the slot's name. A whole number such as `260.0` counts as `260`.
pub fn category_id(namespace: &str, text: impl AsRef<[u8]>) -> u64 {
    xxh3_64_with_seed(without_zero_fraction(text.as_ref()), xxh3_64(namespace.as_bytes()))
}

impl Field {
    /// The fast path: the value of the first `length` bytes of `text`, if they are plainly written.
    /// Numbers are read only if `text` has at least a window's worth of bytes.
    #[inline(always)]
    pub fn read_plain(&self, text: &[u8], length: usize) -> Option<Value> {
        match self.kind {
            _ if !self.missing.is_empty() => None,
            Kind::Id => plain_id(text, length).map(Value::Id),
            Kind::Float => plain_float(text, length).map(Value::Float),
            Kind::Category { seed } if self.is_canonical => {
                plain_category(&canonical(&text[..length]), seed).map(Value::Id)
            }
            Kind::Category { seed } => plain_category(&text[..length], seed).map(Value::Id),
            Kind::Buckets { .. } | Kind::Label(_) => self.read_number(plain_float(text, length)?),
            Kind::Skip | Kind::Text => None,
        }
    }

    /// The value that `text` spells, or `None` if it spells a missing one.
    pub fn read(&self, text: &[u8]) -> Result<Option<Value>, RowError> {
        let text = if self.is_canonical || self.trims { text.trim_ascii() } else { text };
        let value = match &self.kind {
            Kind::Skip | Kind::Text => return Ok(None),
            _ if text.is_empty() || self.missing.iter().any(|mark| mark.as_bytes() == text) => {
                return Ok(None);
            }
            Kind::Category { .. } if text::is_rounded_id(text) => None,
            Kind::Category { seed } => {
                let text = if self.is_canonical { canonical(text) } else { text.into() };
                Some(Value::Id(xxh3_64_with_seed(without_zero_fraction(&text), *seed)))
            }
            Kind::Label(texts) => texts.read(text).map(Value::Float),
            Kind::Id => text::parse_id(text).map(Value::Id),
            Kind::Float | Kind::Buckets { .. } => match self.parse_number(text) {
                Some(x) if x.is_nan() && self.has_default() => {
                    return Ok(None);
                }
                number => number.and_then(|x| self.read_number(x)),
            },
        };
        match value {
            None if !text::is_missing(text.trim_ascii()) => Err(self.invalid_value(text)),
            value => Ok(value),
        }
    }

    fn parse_number(&self, text: &[u8]) -> Option<f32> {
        match text::parse_float(text) {
            None if self.is_canonical => Some(TypedValue::parse(text)?.seconds()? as f32),
            number => number,
        }
    }

    /// The value of a number, for the slots that can take it without going through its text.
    #[inline]
    pub fn read_number(&self, x: f32) -> Option<Value> {
        match self.kind {
            Kind::Float => Some(Value::Float(x)),
            Kind::Buckets { seed, ref scale } if x.is_finite() => {
                let bucket = match scale {
                    BucketScale::PerDoubling(parts) => self.transform.log_bucket(x, *parts),
                    BucketScale::Boundaries(all) => self.transform.bucket_among(x, all),
                };
                Some(Value::Id(xxh3_64_with_seed(&bucket.to_le_bytes(), seed)))
            }
            Kind::Label(ref texts) if texts.positive.is_empty() => {
                text::binary_label(x).map(Value::Float)
            }
            _ => None,
        }
    }

    /// The value of a number in any kind of slot.
    pub fn value_of(&self, x: f32) -> Result<Value, RowError> {
        self.read_number(x).map(Ok).unwrap_or_else(|| {
            let text = x.to_string().into_bytes();
            self.read(&text)?.ok_or_else(|| self.invalid_value(&text))
        })
    }

    pub fn weight(&self, text: &[u8]) -> Result<f32, RowError> {
        fast_float2::parse(text).map_err(|_| self.expected("a number as the id's weight", text))
    }
}

#[inline(always)]
pub(crate) fn plain_id(text: &[u8], length: usize) -> Option<u64> {
    leading_id(text.first_chunk()?).filter(|(_, taken)| *taken == length).map(|(id, _)| id)
}

#[inline(always)]
pub(crate) fn plain_float(text: &[u8], length: usize) -> Option<f32> {
    leading_float(text.first_chunk()?).filter(|(_, taken)| *taken == length).map(|(x, _)| x)
}

/// The fast path for a category: it refuses blanks around a text, and what may be `1.0` or `1e+19`.
#[inline(always)]
pub(crate) fn plain_category(text: &[u8], seed: u64) -> Option<u64> {
    let plain = match *text {
        [] | [..=b' ', ..] | [.., ..=b' '] | [.., b'+', _, _] => false,
        // One comparison of both bytes, since a last digit of 0 alone is too common to predict.
        [.., a, b] if matches!(u16::from_be_bytes([a, b]), 0x3030 | 0x2E30) => {
            !text.contains(&b'.')
        }
        [_, ..] => true,
    };
    plain.then(|| xxh3_64_with_seed(text, seed))
}

impl LabelTexts {
    fn read(&self, text: &[u8]) -> Option<f32> {
        if self.positive.is_empty() {
            return text::parse_label(text);
        }
        let find = |same: &dyn Fn(&[u8]) -> bool| {
            let lists = [(&self.positive, 1.0), (&self.negative, 0.0)];
            lists.into_iter().find(|(list, _)| list.iter().any(|listed| same(listed.as_bytes())))
        };
        let core = text::label_core(text);
        find(&|listed| listed == text)
            .or_else(|| find(&|listed| text::label_core(listed).eq_ignore_ascii_case(core)))
            .map(|(_, label)| label)
            .or_else(|| (self.negative.is_empty() && !text::is_missing(text)).then_some(0.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The vectors of docs/slots.md, computed with the reference xxHash library.
    #[test]
    fn category_ids_match_the_documented_vectors() {
        assert_eq!(category_id("city", "Paris"), 17_038_544_822_167_630_400);
        assert_eq!(category_id("city", "Zürich"), 16_887_976_215_883_306_608);
        assert_eq!(category_id("C1", "68fd1e64"), 13_509_463_285_594_505_790);
    }
}
