//! A field is one input column, with everything that its slot says about reading it.

mod append;
mod errors;
mod read;

use std::ops::RangeInclusive;
use std::sync::Arc;

use oxteam_base::{Error, Result, Texts};
use xxhash_rust::xxh3::xxh3_64;

pub use self::read::category_id;
pub(crate) use self::read::{plain_category, plain_float, plain_id};
use super::{Format, SlotDesc, SlotType, Spelling, Transform};
use crate::warning::Warning;

/// The most values that one row may have in one slot.
pub(crate) const MAX_VALUES: usize = 1 << 24;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Id,
    Float,
    /// Texts, which are hashed with the seed of the slot's namespace.
    Category {
        seed: u64,
    },
    /// Numbers, whose buckets are hashed like categories.
    Buckets {
        seed: u64,
        scale: BucketScale,
    },
    /// Texts, which are kept as they are for the features that are computed from them.
    Text,
    Label(Box<LabelTexts>),
    Skip,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum BucketScale {
    PerDoubling(u32),
    Boundaries(Arc<[f32]>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LabelTexts {
    positive: Vec<String>,
    negative: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Value {
    Id(u64),
    Float(f32),
}

impl Kind {
    /// Whether its texts are numbers, which libsvm and libffm give as a pair's value.
    pub fn holds_numbers(&self) -> bool {
        matches!(self, Self::Float | Self::Label(_) | Self::Buckets { .. })
    }
}

impl Value {
    #[inline(always)]
    pub fn id(self) -> Option<u64> {
        if let Self::Id(id) = self { Some(id) } else { None }
    }

    #[inline(always)]
    pub fn float(self) -> Option<f32> {
        if let Self::Float(x) = self { Some(x) } else { None }
    }
}

/// What becomes of a value that is not there.
#[derive(Clone, Debug)]
pub(crate) enum IfMissing {
    Refuse,
    /// It is left out. There is one warning if that shifts the later items of a list.
    Omit(Warning),
    /// The slot's `default` stands in for it.
    Use(Value),
    /// This number stands in for it, with one warning.
    Assume(f32, Warning),
}

#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub kind: Kind,
    /// The values in each row, or `None` for any number.
    pub width: Option<usize>,
    /// The batch column that it fills, unless it is skipped. Any weights fill the next column.
    pub column: usize,
    pub weighted: bool,
    pub separator: Option<u8>,
    /// Its commas part the items of lists, and are no decimal commas.
    pub keeps_commas: bool,
    pub is_canonical: bool,
    /// Blanks around a text are dropped, which the parser has not done.
    pub trims: bool,
    pub if_missing: IfMissing,
    pub missing: Vec<String>,
    pub transform: Transform,
    pub drop_zeros: bool,
    pub is_ins_id: bool,
    pub is_content: bool,
    /// Only training reads it, so a file that is scored may lack it.
    pub optional: bool,
    pub name: String,
    /// Its column's name in a file.
    pub heading: String,
    /// Its indices in libsvm, or its fields in libffm.
    pub numbers: Option<RangeInclusive<u64>>,
}

impl Field {
    /// Keys in errors are relative to the slot.
    pub fn new(
        slot: &SlotDesc,
        name: &str,
        width: Option<usize>,
        column: usize,
        (format, drop_zeros): (Format, bool),
    ) -> Result<Self> {
        let seed = xxh3_64(slot.namespace.as_deref().unwrap_or(name).as_bytes());
        let labels =
            LabelTexts { positive: slot.positive.clone(), negative: slot.negative.clone() };
        let kind = match (slot.kind, slot.log_buckets) {
            (SlotType::Id, _) => Kind::Id,
            (SlotType::Float | SlotType::Weight, _) => Kind::Float,
            (SlotType::Category, None) if slot.boundaries.is_empty() => Kind::Category { seed },
            (SlotType::Category, per_doubling) => {
                let listed = || BucketScale::Boundaries(slot.boundaries[..].into());
                Kind::Buckets {
                    seed,
                    scale: per_doubling.map_or_else(listed, BucketScale::PerDoubling),
                }
            }
            (SlotType::Label, _) => Kind::Label(Box::new(labels)),
            (SlotType::Skip, _) => Kind::Skip,
        };
        let takes_weights = matches!(kind, Kind::Id | Kind::Category { .. }) && width.is_none();
        let weighted =
            slot.weighted.unwrap_or(takes_weights && format.is_numbered() && !slot.reads_times());
        let warned = Warning::default();
        let if_missing = match (slot.kind, width) {
            (SlotType::Label, _) => IfMissing::Refuse,
            (SlotType::Skip, _) | (_, None) => IfMissing::Omit(warned),
            (SlotType::Float, _) => IfMissing::Assume(0.0, warned),
            (SlotType::Weight, _) => IfMissing::Assume(1.0, warned),
            (SlotType::Id | SlotType::Category, _) => IfMissing::Refuse,
        };
        let mut field = Self {
            kind,
            width,
            column,
            weighted,
            separator: slot.separator.map(|separator| separator as u8),
            is_canonical: slot.spelling == Spelling::Canonical,
            trims: false,
            if_missing,
            missing: slot.missing.clone(),
            transform: Transform::of(slot),
            keeps_commas: slot.separator == Some(','),
            drop_zeros: drop_zeros && width.is_none() && !weighted && !slot.reads_times(),
            is_ins_id: false,
            is_content: false,
            optional: false,
            name: name.to_owned(),
            heading: slot.column.as_deref().unwrap_or(name).to_owned(),
            numbers: None,
        };
        if let Some(default) = &slot.default {
            let value = match field.read(default.as_bytes()) {
                Ok(Some(Value::Float(x))) if !x.is_finite() => Err("must be finite".to_owned()),
                Ok(value) => value.ok_or_else(|| "is itself a missing value".to_owned()),
                Err(error) => Err(error.to_string()),
            };
            field.if_missing =
                IfMissing::Use(value.map_err(|why| Error::config(why).at("default"))?);
        }
        Ok(field)
    }

    /// A field that keeps the texts of a column, in which a columnar file's dates are written out.
    pub fn of_texts(heading: &str, column: usize) -> Result<Self> {
        let skipped =
            Self::new(&SlotDesc::skip(heading), heading, None, column, (Format::Csv, false))?;
        Ok(Self { kind: Kind::Text, is_canonical: true, ..skipped })
    }

    /// Whether its text is wanted, as values or as an instance id or content.
    pub fn is_used(&self) -> bool {
        !matches!(self.kind, Kind::Skip) || self.is_ins_id || self.is_content
    }

    /// The batch's instance ids, its contents, or both, as far as this field supplies them.
    #[inline]
    pub fn texts<'a>(
        &self,
        ins_ids: &'a mut Texts,
        contents: &'a mut Texts,
    ) -> impl Iterator<Item = &'a mut Texts> + use<'a> {
        self.is_ins_id.then_some(ins_ids).into_iter().chain(self.is_content.then_some(contents))
    }

    /// The number of a table's columns that it takes, unless the first of them holds lists.
    pub fn cells(&self) -> usize {
        if self.separator.is_some() { 1 } else { self.width.unwrap_or(1) }
    }

    /// Whether the slot has a `missing` list, so that even a number may mean a missing value.
    pub fn has_missing_markers(&self) -> bool {
        !self.missing.is_empty()
    }

    /// Whether the fast path, [`fill_plain`](Self::fill_plain), can be used for this field.
    pub fn is_plain(&self) -> bool {
        self.separator.is_none() && !self.weighted && !self.drop_zeros && self.missing.is_empty()
    }

    /// Whether the slot has a `default`, which then also stands in for NaN.
    #[inline]
    pub fn has_default(&self) -> bool {
        matches!(self.if_missing, IfMissing::Use(_))
    }

    /// Its columns in a batch: that of its values, and that of their weights if it has any.
    pub fn columns(&self) -> RangeInclusive<usize> {
        self.column..=self.column + usize::from(self.weighted)
    }
}
