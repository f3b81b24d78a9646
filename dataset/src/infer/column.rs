//! Choosing the slot for an input column.

use std::borrow::Cow;
use std::collections::HashSet;
use std::str::FromStr;

use oxteam_base::{Error, Result};

use super::evidence::Partner;
use super::lists::unread_list;
use super::unnamed;
use super::values::{BUCKETS_PER_DOUBLING, Values};
use crate::detect::ColumnSample;
use crate::error::quote;
use crate::schema::{Format, SlotDesc, SlotType, Spelling};
use crate::text::{
    ROUNDED_ID, TypedValue, canonical, is_integer, is_missing, is_rounded_id, parse_float,
    without_zero_fraction,
};

/// How a column is to be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ColumnType {
    /// Texts or codes, in no order.
    Category,
    /// Whole numbers that span orders of magnitude, which go into log buckets.
    Count,
    /// Numbers that go into the model as floats.
    Float,
    /// The row's weight in the loss.
    Weight,
    /// A column that is left out.
    Skip,
}

/// Reads a name in lower case, such as `category`.
impl FromStr for ColumnType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        const NAMES: [(&str, ColumnType); 5] = [
            ("category", ColumnType::Category),
            ("count", ColumnType::Count),
            ("float", ColumnType::Float),
            ("weight", ColumnType::Weight),
            ("skip", ColumnType::Skip),
        ];
        NAMES.iter().find(|known| known.0 == name).map(|known| known.1).ok_or_else(|| {
            let known = NAMES.map(|known| known.0).join(", ");
            Error::config(format!("`{name}` is no type of column; give one of {known}"))
        })
    }
}

pub(super) struct InferredSlot {
    pub slot: SlotDesc,
    pub note: String,
    pub is_row_id: bool,
    pub is_timestamp: bool,
}

impl InferredSlot {
    pub fn new(slot: SlotDesc, note: impl Into<String>) -> Self {
        Self { slot, note: note.into(), is_row_id: false, is_timestamp: false }
    }

    pub fn left_out(note: &str) -> Self {
        Self::new(unnamed(SlotType::Skip), note)
    }
}

/// What is known about the sample as a whole.
pub(super) struct SampleInfo<'a> {
    pub format: Format,
    pub between_semicolons: bool,
    /// Each row's label and line.
    pub targets: &'a [Option<f32>],
    pub lines: &'a [u64],
    /// The columns whose interaction with another column is tested.
    pub partners: &'a [Partner<'a>],
}

pub(super) fn describe(
    column: &ColumnSample,
    given: Option<ColumnType>,
    info: &SampleInfo<'_>,
) -> Result<InferredSlot> {
    let typed = |cell: &[u8]| match cell {
        b"0" | b"1" => Some(TypedValue::Truth(cell == b"1")),
        cell => TypedValue::parse(cell),
    };
    let cells = || column.rows().flatten().filter(|cell| !is_missing(cell));
    let all_are = |holds: fn(TypedValue) -> bool| {
        let fitting = cells().filter(|cell| typed(cell).is_some_and(holds)).count();
        !info.format.is_numbered() && 100 * fitting > 99 * cells().count()
    };
    let is_instant = all_are(|typed| matches!(typed, TypedValue::Instant(_)));
    let is_number = matches!(given, Some(ColumnType::Float | ColumnType::Count));
    let has_spellings = all_are(|typed| !matches!(typed, TypedValue::Decimal(_)));
    let mut inferred = if has_spellings {
        let respelt =
            column.map(|cell| match TypedValue::parse(cell).and_then(TypedValue::seconds) {
                Some(seconds) if is_number => seconds.to_string().into_bytes(),
                _ => canonical(cell).into_owned(),
            });
        choose(&respelt, given, is_instant, info)?
    } else {
        choose(column, given, is_instant, info)?
    };
    // Versions such as 1.1 and 1.10 must stay apart.
    let keeps_apart = || {
        let distinct = |spell: fn(&[u8]) -> Cow<'_, [u8]>| {
            cells().map(<[u8]>::trim_ascii).map(spell).collect::<HashSet<_>>().len()
        };
        distinct(canonical) == distinct(|cell| without_zero_fraction(cell).into())
    };
    // CSV drops the spaces around a cell, and Parquet keeps them.
    let is_padded = || cells().any(|cell| cell.trim_ascii() != cell);
    let has_decimals = || {
        cells().all(|cell| parse_float(cell).is_some())
            && cells().any(|cell| !is_integer(without_zero_fraction(cell)))
    };
    let is_canonical = match inferred.slot.kind {
        SlotType::Category if inferred.slot.log_buckets.is_none() => {
            has_spellings || ((has_decimals() || is_padded()) && keeps_apart())
        }
        SlotType::Category | SlotType::Float => all_are(|typed| typed.seconds().is_some()),
        SlotType::Skip => inferred.is_row_id && has_spellings,
        _ => false,
    };
    let slot = &inferred.slot;
    if slot.kind == SlotType::Category
        && slot.weighted.is_none()
        && given.is_none()
        && let Some(cell) = unread_list(column, slot.separator.map(|it| it as u8))
    {
        tracing::warn!(
            "column `{}` seems to hold lists in a form that is not read, such as {}, so texts that hardly repeat become its categories; write lists as `a|b`, or as `a:0.5|b:2` with weights",
            column.heading,
            quote(cell)
        );
    }
    if is_canonical {
        inferred.slot.spelling = Spelling::Canonical;
    }
    Ok(inferred)
}

/// The column that orders a log's events. It is read as text, so any number or date will do.
pub(super) fn describe_order(column: &ColumnSample, info: &SampleInfo<'_>) -> InferredSlot {
    let (values, mut inferred) =
        (Values::new(column, info.format), InferredSlot::left_out("it orders the events"));
    inferred.slot.separator = values.separator.map(char::from);
    inferred
}

fn choose(
    column: &ColumnSample,
    given: Option<ColumnType>,
    is_instant: bool,
    info: &SampleInfo<'_>,
) -> Result<InferredSlot> {
    let SampleInfo { format, lines, .. } = *info;
    let dense = if format.is_columnar() { column.as_dense_vectors() } else { None };
    let (column, given) = match &dense {
        Some(dense) => (dense, given.or(Some(ColumnType::Float))),
        None => (column, given),
    };
    let heading = &column.heading;
    let is_index = ["__index_level_", "Unnamed: "].iter().any(|start| heading.starts_with(start));
    if given == Some(ColumnType::Skip) {
        return Ok(InferredSlot::left_out("left out, as asked"));
    } else if column.heading.is_empty() || (is_index && given.is_none()) {
        return Ok(InferredSlot::left_out("it has no name, like a data frame's row numbers"));
    }
    if given != Some(ColumnType::Category)
        && let Some((row, text)) = formatted_number(column)
    {
        return Err(Error::data(format!(
            "column `{heading}` has {} on line {}, which is no plain number; export numbers without units, brackets or thousands marks (or say --decimal-comma, --type {heading}=category or --type {heading}=skip)",
            quote(text),
            lines[row]
        )));
    }
    let mut values = Values::new(column, format);
    if info.between_semicolons
        && given.is_none()
        && let Some(row) = values.may_have_thousands()
    {
        return Err(Error::data(format!(
            "column `{heading}` has three digits after a mark on line {}, which may be thousands or decimals; export it without thousands marks, or say --type {heading}=float for decimals",
            lines[row]
        )));
    }
    let missing = if given == Some(ColumnType::Category) || format.is_numbered() {
        Vec::new()
    } else {
        values.take_missing_markers()
    };
    if !missing.is_empty() {
        tracing::info!("in column `{}`, {missing:?} count(s) as a missing number", column.heading);
    }
    let may_be_ids = matches!(given, None | Some(ColumnType::Category));
    if may_be_ids && let Some(weights) = values.weights() {
        return Ok(values.weighted_ids(&weights, format));
    }
    let is_whole = |text| is_integer(without_zero_fraction(text)) || is_rounded_id(text);
    let whole = values.texts.iter().all(|(_, text)| is_whole(text));
    let rounded = values.texts.iter().find(|(_, text)| is_rounded_id(text));
    if let (Some((row, text)), true) = (rounded, whole && may_be_ids) {
        return Err(Error::data(format!(
            "column `{heading}` has {} on line {}: {ROUNDED_ID} (or say --type {heading}=skip, or =float if it is no id)",
            quote(text),
            lines[*row]
        )));
    }
    // A few stray texts among numbers are bad rows.
    let numeric =
        !values.numbers.is_empty() && 1000 * values.numbers.len() >= 995 * values.texts.len();
    let whole = whole || (numeric && values.numbers.iter().all(|(_, x)| x.fract() == 0.0));
    let kind = match given {
        Some(given) => given,
        None if format.is_numbered() => ColumnType::Float,
        None if values.is_timestamp(is_instant, whole) => {
            let left_out = InferredSlot::left_out(&format!(
                "it holds times, and later rows will have others; --type {heading}=float or =category keeps it"
            ));
            return Ok(InferredSlot { is_timestamp: true, ..left_out });
        }
        None if (whole || !numeric) && values.is_row_id(numeric) => {
            let left_out = InferredSlot::left_out("a row id, which is different in every row");
            return Ok(InferredSlot { is_row_id: true, ..left_out });
        }
        None if !numeric || values.heading.is_token() => ColumnType::Category,
        None if !whole => ColumnType::Float,
        None if values.width != Some(1) || !format.is_tabular() => ColumnType::Category,
        None => values.count_or_code(info),
    };
    let mut inferred = match kind {
        ColumnType::Count => {
            let slot = unnamed(SlotType::Category).log_buckets(BUCKETS_PER_DOUBLING);
            InferredSlot::new(slot, format!("counts {}", values.range()))
        }
        // In libsvm and libffm, a wider slot would also take the next indices.
        ColumnType::Float if format.is_numbered() && values.width != Some(1) => {
            InferredSlot::left_out(
                "a row has several values for it, and not all are ids with weights",
            )
        }
        ColumnType::Float => values.floats(format.is_numbered()),
        ColumnType::Weight => InferredSlot::new(
            unnamed(SlotType::Weight).default("1"),
            format!("weights {}", values.range()),
        ),
        _ if values.texts.is_empty() => {
            InferredSlot::new(unnamed(SlotType::Category), "empty so far")
        }
        _ => {
            let what = if values.width == Some(1) { "" } else { "lists of " };
            let items = if numeric { "code(s)" } else { "text(s)" };
            let note = format!("{what}{} different {items}", values.distinct);
            InferredSlot::new(unnamed(SlotType::Category), note)
        }
    };
    (inferred.slot.separator, inferred.slot.missing) = (values.separator.map(char::from), missing);
    Ok(inferred)
}

/// The first number that is formatted for people, as in `$1,200`, if the column holds numbers that
/// would otherwise be mistaken for texts or lists.
fn formatted_number(column: &ColumnSample) -> Option<(usize, &[u8])> {
    let cells =
        column.rows().enumerate().flat_map(|(row, cells)| cells.map(move |cell| (row, cell)));
    let cells: Vec<(usize, &[u8])> = cells.filter(|(_, cell)| !is_missing(cell)).collect();
    let is_formatted = |cell: &[u8]| {
        let text = String::from_utf8_lossy(cell);
        let bare = text.trim_matches(|c: char| "$€£¥%()−- \u{a0}".contains(c));
        let groups: Vec<&str> = bare.split([',', '.', '\u{a0}', '\u{202f}']).collect();
        // Every group between the first one and the decimals must have three digits.
        let thousands = groups.len() < 3
            || (groups[0].len() <= 3
                && groups[1..groups.len() - 1].iter().all(|group| group.len() == 3));
        thousands
            && groups.iter().all(|group| !group.is_empty() && group.chars().all(char::is_numeric))
    };
    let mut odd = cells.iter().filter(|(_, cell)| parse_float(cell).is_none());
    let has_commas = odd.clone().any(|(_, cell)| cell.contains(&b','));
    // A few different texts make good categories, whatever they look like.
    let matters =
        || has_commas || cells.iter().map(|(_, cell)| cell).collect::<HashSet<_>>().len() > 20;
    let first = *odd.clone().next()?;
    (odd.all(|(_, cell)| is_formatted(cell)) && matters()).then_some(first)
}
