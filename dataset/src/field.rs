//! One column of the input: how its text becomes values.

use oxteam_base::Tensor;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{SlotDesc, SlotType, number};

/// Why a row is bad, without its file and line.
pub(crate) type Complaint = Box<str>;

/// The id that a `category` slot gives to `text`: its XXH3-64, seeded with that of `namespace`,
/// which by default is the slot's name.
pub fn category_id(namespace: &str, text: impl AsRef<[u8]>) -> u64 {
    xxh3_64_with_seed(text.as_ref(), xxh3_64(namespace.as_bytes()))
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Id,
    Float { scale: f32 },
    Category { seed: u64 },
    Label(Box<LabelTexts>),
    Skip,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LabelTexts {
    positive: Vec<String>,
    negative: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub kind: Kind,
    /// `None` for any number of values.
    pub width: Option<usize>,
    /// The batch column that it fills, unless it is skipped.
    pub column: usize,
    pub name: String,
    /// Its name in a CSV header.
    pub heading: String,
}

impl Field {
    pub fn new(slot: &SlotDesc, name: &str, width: Option<usize>, column: usize) -> Self {
        let kind = match slot.kind {
            SlotType::Id => Kind::Id,
            SlotType::Float => Kind::Float { scale: slot.scale.unwrap_or(1.0) },
            SlotType::Category => Kind::Category {
                seed: xxh3_64(slot.namespace.as_deref().unwrap_or(name).as_bytes()),
            },
            SlotType::Label => Kind::Label(Box::new(LabelTexts {
                positive: slot.positive.clone(),
                negative: slot.negative.clone(),
            })),
            SlotType::Skip => Kind::Skip,
        };
        let heading = slot.column.as_deref().unwrap_or(name).to_owned();
        Self { kind, width, column, name: name.to_owned(), heading }
    }

    /// Appends the value that `text` spells.
    #[inline]
    pub fn push(&self, text: &[u8], column: &mut Tensor) -> Result<(), Complaint> {
        match &self.kind {
            Kind::Id => column.ids_mut().push(self.id(text)?),
            Kind::Float { scale } => column.floats_mut().push(self.float(text)? * scale),
            Kind::Category { seed } => column.ids_mut().push(xxh3_64_with_seed(text, *seed)),
            Kind::Label(texts) => column.floats_mut().push(self.label(texts, text)?),
            Kind::Skip => {}
        }
        Ok(())
    }

    pub fn id(&self, text: &[u8]) -> Result<u64, Complaint> {
        number::parse_id(text).ok_or_else(|| {
            self.expected(
                "an id (a whole number below 2^64; for any text use type = \"category\")",
                text,
            )
        })
    }

    pub fn float(&self, text: &[u8]) -> Result<f32, Complaint> {
        fast_float2::parse(text).map_err(|_| self.expected("a number", text))
    }

    fn label(&self, texts: &LabelTexts, text: &[u8]) -> Result<f32, Complaint> {
        let listed = |texts: &[String]| texts.iter().any(|listed| listed.as_bytes() == text);
        if texts.positive.is_empty() {
            let number = match text {
                _ if text.eq_ignore_ascii_case(b"true") => Some(1.0),
                _ if text.eq_ignore_ascii_case(b"false") => Some(0.0),
                _ => fast_float2::parse(text).ok(),
            };
            number.and_then(binary_label).ok_or_else(|| {
                self.expected("a label (1, 0, -1, true or false; list other texts in `positive` and `negative`)", text)
            })
        } else if listed(&texts.positive) {
            Ok(1.0)
        } else if listed(&texts.negative) || (texts.negative.is_empty() && !text.is_empty()) {
            Ok(0.0)
        } else {
            let all = [&texts.positive[..], &texts.negative[..]].concat();
            Err(self.expected(&format!("one of the labels {all:?}"), text))
        }
    }

    #[inline]
    pub fn check_count(&self, count: usize) -> Result<(), Complaint> {
        match self.width {
            Some(width) if width != count => Err(self.wrong_count(width, count)),
            _ => Ok(()),
        }
    }

    #[cold]
    fn wrong_count(&self, width: usize, count: usize) -> Complaint {
        format!(
            "slot `{}`: expected {width} value(s), as its `width` says, found {count}",
            self.name
        )
        .into()
    }

    #[cold]
    pub fn expected(&self, what: &str, found: &[u8]) -> Complaint {
        format!("slot `{}`: expected {what}, found {}", self.name, quote(found)).into()
    }
}

/// 1 stays 1; 0 and -1 become 0.
pub(crate) fn binary_label(number: f32) -> Option<f32> {
    [1.0, 0.0, -1.0].contains(&number).then_some(f32::from(number == 1.0))
}

/// Input text as an error shows it: short, and with control characters made visible.
pub(crate) fn quote(text: &[u8]) -> String {
    const SHOWN: usize = 60;
    let shown = String::from_utf8_lossy(&text[..text.len().min(SHOWN)]);
    match text.len() {
        0 => "nothing".to_owned(),
        1..=SHOWN => format!("{shown:?}"),
        _ => format!("{shown:?}..."),
    }
}

/// Closes a row of `column`. With `drop_zeros`, a variable-length row loses its zeros, and keeps
/// a single one if it had nothing else.
#[inline]
pub(crate) fn end_row(column: &mut Tensor, drop_zeros: bool) {
    if drop_zeros && let Some(start) = column.offsets().and_then(<[u32]>::last) {
        let start = *start as usize;
        remove_zeros(column.ids_mut(), start, |id| id == 0);
        remove_zeros(column.floats_mut(), start, |x| f64::from(x.abs()) < 1e-6);
    }
    column.end_row();
}

fn remove_zeros<T: Copy + Default>(values: &mut Vec<T>, start: usize, is_zero: impl Fn(T) -> bool) {
    if values.len() > start {
        values.extract_if(start.., |value| is_zero(*value)).for_each(drop);
        if values.len() == start {
            values.push(T::default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The vectors of docs/data.md, computed with the reference xxHash library.
    #[test]
    fn category_ids_match_the_documented_vectors() {
        assert_eq!(category_id("city", "Paris"), 17_038_544_822_167_630_400);
        assert_eq!(category_id("city", "Zürich"), 16_887_976_215_883_306_608);
        assert_eq!(category_id("C1", "68fd1e64"), 13_509_463_285_594_505_790);
    }
}
