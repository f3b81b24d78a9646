//! Which slot suits a column.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use oxteam_base::{Error, Result};

use super::evidence::{Partner, evidence};
use super::heading::Heading;
use super::lists::{list_separator, unread_list};
use super::sample::ColumnSample;
use super::unnamed;
use crate::error::quote;
use crate::schema::{Format, SlotDesc, SlotType, Spelling, Transform};
use crate::text::{
    ROUNDED_ID, TypedValue, canonical, is_integer, is_missing, is_rounded_id, list_items,
    parse_float, without_zero_fraction,
};

const BUCKETS_PER_DOUBLING: u32 = 2;
/// With fewer rows, values that all differ say little.
const ROWS_TO_SEE_AN_ID: usize = 20;

/// More dates than a few years have are no categories.
const MAX_DATES: usize = 2000;

/// What a column can be taken as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnType {
    /// Texts or codes, in no order.
    Category,
    /// Numbers that span many sizes, which go into log buckets.
    Count,
    /// Numbers.
    Float,
    /// The row's weight in the loss.
    Weight,
    /// Nothing to learn from.
    Skip,
}

pub(super) struct InferredSlot {
    pub slot: SlotDesc,
    pub note: String,
    pub is_row_id: bool,
}

impl InferredSlot {
    pub fn new(slot: SlotDesc, note: impl Into<String>) -> Self {
        Self { slot, note: note.into(), is_row_id: false }
    }

    fn left_out(note: &str) -> Self {
        Self::new(unnamed(SlotType::Skip), note)
    }
}

/// A column's values, with the cells that hold lists taken apart.
struct Values<'a> {
    heading: Heading<'a>,
    separator: Option<u8>,
    /// Those that are not missing, each with its row.
    texts: Vec<(usize, &'a [u8])>,
    /// Those of them that are finite numbers.
    numbers: Vec<(usize, f64)>,
    different: usize,
    rows: usize,
    /// The number of values in each row that has any, if that is always the same.
    width: Option<usize>,
}

/// What the columns of a sample share.
pub(super) struct Table<'a> {
    pub format: Format,
    pub between_semicolons: bool,
    /// Each row's label and line.
    pub targets: &'a [Option<f32>],
    pub lines: &'a [u64],
    /// The columns that others may act together with.
    pub partners: &'a [Partner<'a>],
}

pub(super) fn describe(
    column: &ColumnSample,
    given: Option<ColumnType>,
    table: &Table<'_>,
) -> Result<InferredSlot> {
    let typed = |cell: &[u8]| match cell {
        b"0" | b"1" => Some(TypedValue::Truth(cell == b"1")),
        cell => TypedValue::parse(cell),
    };
    let cells = || column.rows().flatten().filter(|cell| !is_missing(cell));
    let all_are = |holds: fn(TypedValue) -> bool| {
        let fitting = cells().filter(|cell| typed(cell).is_some_and(holds)).count();
        !table.format.is_numbered() && 100 * fitting > 99 * cells().count()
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
        choose(&respelt, given, is_instant, table)?
    } else {
        choose(column, given, is_instant, table)?
    };
    // Versions such as 1.1 and 1.10 must stay apart.
    let keeps_apart = || {
        let different = |spell: fn(&[u8]) -> Cow<'_, [u8]>| {
            cells().map(<[u8]>::trim_ascii).map(spell).collect::<HashSet<_>>().len()
        };
        different(canonical) == different(|cell| without_zero_fraction(cell).into())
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

fn choose(
    column: &ColumnSample,
    given: Option<ColumnType>,
    is_instant: bool,
    table: &Table<'_>,
) -> Result<InferredSlot> {
    let Table { format, lines, .. } = *table;
    let dense = column.as_dense_vectors().filter(|_| format == Format::Parquet);
    let (column, given) = match &dense {
        Some(dense) => (dense, given.or(Some(ColumnType::Float))),
        None => (column, given),
    };
    let is_index =
        ["__index_level_", "Unnamed: "].iter().any(|start| column.heading.starts_with(start));
    if given == Some(ColumnType::Skip) {
        return Ok(InferredSlot::left_out("left out, as asked"));
    } else if column.heading.is_empty() || (is_index && given.is_none()) {
        return Ok(InferredSlot::left_out("it has no name, like a data frame's row numbers"));
    }
    if let Some((row, text)) =
        formatted_number(column).filter(|_| given != Some(ColumnType::Category))
    {
        let heading = &column.heading;
        return Err(Error::data(format!(
            "column `{heading}` has {} on line {}, which is no plain number; export numbers without units, brackets or thousands marks (or say --decimal-comma, --type {heading}=category or --type {heading}=skip)",
            quote(text),
            lines[row]
        )));
    }
    let mut values = Values::new(column, format);
    if let Some(row) =
        values.may_have_thousands().filter(|_| table.between_semicolons && given.is_none())
    {
        let heading = &column.heading;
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
    if let Some(weights) =
        values.weights().filter(|_| given.is_none_or(|given| given == ColumnType::Category))
    {
        return Ok(values.weighted_ids(&weights, format));
    }
    let whole = values
        .texts
        .iter()
        .all(|(_, text)| is_integer(without_zero_fraction(text)) || is_rounded_id(text));
    let rounded = values.texts.iter().find(|(_, text)| is_rounded_id(text));
    if let (Some((row, text)), true, None | Some(ColumnType::Category)) = (rounded, whole, given) {
        let heading = &column.heading;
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
            let heading = &column.heading;
            return Ok(InferredSlot::left_out(&format!(
                "it holds times, and later rows will have others; --type {heading}=float or =category keeps it"
            )));
        }
        None if (whole || !numeric) && values.is_row_id(numeric) => {
            return Ok(InferredSlot {
                is_row_id: true,
                ..InferredSlot::left_out("a row id, which is different in every row")
            });
        }
        None if !numeric || values.heading.is_token() => ColumnType::Category,
        None if !whole => ColumnType::Float,
        None if values.width != Some(1)
            || (format.separator().is_none() && format != Format::Parquet) =>
        {
            ColumnType::Category
        }
        None => values.count_or_code(table),
    };
    let mut inferred = match kind {
        ColumnType::Count => {
            let slot = unnamed(SlotType::Category).log_buckets(BUCKETS_PER_DOUBLING);
            InferredSlot::new(slot, format!("counts {}", values.range()))
        }
        // A wider slot would take the next numbers too.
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
            let note = format!(
                "{what}{} different {}",
                values.different,
                if numeric { "code(s)" } else { "text(s)" }
            );
            InferredSlot::new(unnamed(SlotType::Category), note)
        }
    };
    (inferred.slot.separator, inferred.slot.missing) = (values.separator.map(char::from), missing);
    Ok(inferred)
}

impl<'a> Values<'a> {
    fn new(column: &'a ColumnSample, format: Format) -> Self {
        let has_cells = format.separator().is_some() || format == Format::Parquet;
        let separator = has_cells.then(|| list_separator(column)).flatten();
        let (mut texts, mut widths) = (Vec::new(), HashSet::new());
        for (row, cells) in column.rows().enumerate() {
            let items: Vec<&[u8]> = match separator {
                Some(separator) => cells.flat_map(|cell| list_items(cell, separator)).collect(),
                None => cells.collect(),
            };
            widths.extend((!items.is_empty()).then_some(items.len()));
            let is_there = |text: &&[u8]| !is_missing(text) && !text.eq_ignore_ascii_case(b"nan");
            texts.extend(items.into_iter().filter(is_there).map(|text| (row, text)));
        }
        Self {
            heading: Heading(&column.heading),
            separator,
            numbers: texts.iter().filter_map(|(row, text)| Some((*row, finite(text)?))).collect(),
            different: texts.iter().map(|(_, text)| text).collect::<HashSet<_>>().len(),
            rows: column.rows().len(),
            width: if widths.len() > 1 {
                None
            } else {
                Some(widths.into_iter().next().unwrap_or(1))
            },
            texts,
        }
    }

    /// Removes the few texts, such as `-` or `inf`, that stand among many different numbers.
    fn take_missing_markers(&mut self) -> Vec<String> {
        let odd: BTreeSet<&[u8]> = self
            .texts
            .iter()
            .map(|(_, text)| *text)
            .filter(|text| finite(text).is_none())
            .collect();
        if odd.len() > 3
            || self.different - odd.len() <= 20
            || odd.iter().any(|text| str::from_utf8(text).is_err())
        {
            return Vec::new();
        }
        self.texts.retain(|(_, text)| !odd.contains(text));
        odd.into_iter().map(|text| String::from_utf8_lossy(text).into_owned()).collect()
    }

    /// The first row with a value like `1.200`, if all others are like that or like `950`.
    fn may_have_thousands(&self) -> Option<usize> {
        let is_short = |text: &[u8]| text.len() <= 3 && is_integer(text);
        let is_marked = |text: &[u8]| matches!(text.split_last_chunk::<4>(), Some((whole @ [b'1'..=b'9', ..], [b'.', ..])) if is_short(whole));
        let short = self.texts.iter().filter(|(_, text)| is_short(text)).count();
        let mut marked = self.texts.iter().filter(|(_, text)| is_marked(text));
        let fits =
            20 * short > self.texts.len() && short + marked.clone().count() == self.texts.len();
        marked.next().filter(|_| fits).map(|(row, _)| *row)
    }

    /// Whether it holds points in time that are too many to be categories.
    fn is_timestamp(&self, is_instant: bool, whole: bool) -> bool {
        // From 1990 to 2040, in seconds or a finer unit.
        let is_unix_time = |unit: f64| {
            let fitting = self.numbers.iter().filter(|(_, x)| (6.3e8..2.2e9).contains(&(x / unit)));
            100 * fitting.count() > 99 * self.texts.len()
        };
        let is_named = self.heading.is_a_time();
        let rows_each = if is_instant || is_named { 50 } else { 4 };
        let is_unix_time = (is_named || (whole && !self.heading.is_an_id_or_entity()))
            && [1.0, 1e3, 1e6, 1e9].into_iter().any(is_unix_time);
        let is_many = self.different > MAX_DATES.min(self.rows / rows_each).max(ROWS_TO_SEE_AN_ID);
        let seldom = is_instant || is_named || rows_each * self.different > self.rows;
        self.width == Some(1) && (is_instant || is_unix_time) && is_many && seldom
    }

    fn is_row_id(&self, numeric: bool) -> bool {
        let sorted = self.numbers.is_sorted_by(|a, b| a.1 < b.1);
        let huge = self.numbers.iter().any(|(_, x)| x.abs() > 1e12);
        // Measurements may have no two alike either, but do not fill their range.
        let is_dense = matches!(self.sorted()[..], [least, .., most] if most - least < 20.0 * self.rows as f64);
        let surely = !numeric || sorted || huge || is_dense || self.heading.is_an_id();
        let unique = match self.heading.0.eq_ignore_ascii_case("id") {
            true => 100 * self.different >= 95 * self.rows,
            false => self.different == self.rows && self.rows >= ROWS_TO_SEE_AN_ID,
        };
        self.width == Some(1) && unique && surely
    }

    /// Goes by the shape of the numbers, unless the labels clearly side with the other reading.
    fn count_or_code(&self, table: &Table<'_>) -> ColumnType {
        let mut counts: BTreeMap<i64, usize> = BTreeMap::new();
        self.numbers.iter().for_each(|(_, x)| *counts.entry(*x as i64).or_default() += 1);
        let sorted = self.sorted();
        let (least, median, most) = (sorted[0], sorted[sorted.len() / 2], sorted[sorted.len() - 1]);
        if self.heading.is_an_id_or_entity()
            || most > 1e12
            || (counts.len() <= 8 && self.texts.len() == self.rows)
        {
            return ColumnType::Category;
        }
        // A count's neighbours come about as often as it does. A code's do not.
        let near = |x: i64| {
            counts
                .range(x.saturating_sub(1)..=x.saturating_add(1))
                .map(|(_, count)| *count)
                .sum::<usize>()
        };
        let mode = counts.values().max().copied().unwrap_or(0);
        let is_spike =
            |(x, count): &(&i64, &usize)| **count < mode && **count > 4 * (near(**x) - **count + 1);
        let spikes: usize = counts.iter().filter(is_spike).map(|(_, count)| count).sum();
        let skewed = 4.0 * (median - least) < most - least;
        let seldom = 20 * counts.len() > sorted.len();
        // Measurements crowd around a middle, where ids that were handed out lie evenly.
        let crowded =
            3.0 * (sorted[sorted.len() * 3 / 4] - sorted[sorted.len() / 4]) < most - least;
        let looks_like = match () {
            () if 5 * spikes > sorted.len() - mode => ColumnType::Category,
            () if skewed && least <= median / 4.0 + 1.0 => ColumnType::Count,
            () if seldom && crowded => ColumnType::Float,
            () => ColumnType::Category,
        };
        let transform = Transform::of(&unnamed(SlotType::Category));
        let weigh = |beside: &dyn Fn(usize) -> u64| {
            let of = |key: &dyn Fn(f64) -> i64| {
                let keyed =
                    |(row, x): &(usize, f64)| Some(((key(*x), beside(*row)), table.targets[*row]?));
                evidence(self.numbers.iter().filter_map(keyed))
            };
            (of(&|x| x as i64), of(&|x| transform.log_bucket(x as f32, BUCKETS_PER_DOUBLING)))
        };
        let favours_codes = |(exact, bucketed): (f64, f64)| exact > 1.25 * bucketed + 10.0;
        let (exact, bucketed) = weigh(&|_| 0);
        // A user's taste shows only together with the item.
        let in_pairs = || {
            let others = table.partners.iter().filter(|partner| partner.heading != self.heading.0);
            others.map(|partner| weigh(&|row| partner.keys[row])).any(favours_codes)
        };
        match looks_like {
            ColumnType::Count | ColumnType::Float
                if favours_codes((exact, bucketed)) || in_pairs() =>
            {
                ColumnType::Category
            }
            ColumnType::Category if seldom && bucketed > 1.25 * exact + 10.0 => {
                if skewed {
                    ColumnType::Count
                } else {
                    ColumnType::Float
                }
            }
            _ => looks_like,
        }
    }

    /// Brought to about the size of 1. With `absent_is_zero`, a row without a value has 0.
    fn floats(&self, absent_is_zero: bool) -> InferredSlot {
        let Some(width) = self.width else {
            return InferredSlot::left_out(
                "it holds lists of numbers of different lengths, which need a `pool` layer",
            );
        };
        let mut numbers = self.sorted();
        if absent_is_zero {
            numbers.resize(self.rows.max(numbers.len()), 0.0);
        }
        let (mean, spread) = mean_and_spread(&numbers);
        let mut slot = unnamed(SlotType::Float);
        slot.width = (width > 1).then_some(width.into());
        let has_tail = numbers.iter().any(|x| (*x as f32 - mean).abs() > 10.0 * spread);
        let middle = if has_tail {
            let mut sizes: Vec<f64> =
                numbers.iter().map(|x| x.abs()).filter(|size| *size > 0.0).collect();
            sizes.sort_by(f64::total_cmp);
            (slot.scale, slot.log1p) = (Some(rounded(1.0 / sizes[sizes.len() / 2])), true);
            0.0
        } else {
            (slot.offset, slot.scale) =
                ((mean != 0.0).then_some(-mean), Some(rounded(1.0 / f64::from(spread))));
            mean
        };
        slot.scale = slot.scale.filter(|scale| scale.is_finite() && *scale != 1.0);
        slot.default = (!absent_is_zero).then(|| middle.to_string());
        InferredSlot::new(slot, format!("numbers {}", self.range()))
    }

    /// The weights, if every value is an id or a tag, a colon and a weight.
    fn weights(&self) -> Option<Vec<f32>> {
        let has_fractions = self.texts.iter().any(|(_, text)| {
            memchr::memrchr(b':', text).is_some_and(|colon| text[colon..].contains(&b'.'))
        });
        let weight = |text: &[u8]| {
            let colon = memchr::memrchr(b':', text)?;
            let (tag, weight) = (&text[..colon], parse_float(&text[colon + 1..])?);
            // A lone `host:80` is one text.
            let is_tag = !tag.contains(&b':') && (self.width != Some(1) || has_fractions);
            (is_integer(tag) || is_tag).then_some(weight)
        };
        let weights: Vec<f32> = self.texts.iter().filter_map(|(_, text)| weight(text)).collect();
        // A time of day looks like one pair.
        let is_time = self.width == Some(1)
            && self
                .texts
                .iter()
                .all(|(_, text)| matches!(text, [.., b':', b'0'..=b'5', b'0'..=b'9']));
        (100 * weights.len() > 99 * self.texts.len() && !is_time).then_some(weights)
    }

    fn weighted_ids(&self, weights: &[f32], format: Format) -> InferredSlot {
        let mut slot =
            unnamed(if format == Format::LibSvm { SlotType::Id } else { SlotType::Category });
        let all_ones = format.is_numbered() && weights.iter().all(|weight| *weight == 1.0);
        slot.weighted = (all_ones || !format.is_numbered()).then_some(!all_ones);
        slot.log1p = weights.iter().any(|weight| weight.abs() > 10.0);
        slot.separator = self.separator.map(char::from);
        let (each, kind) = (
            self.texts.len() as f64 / self.rows as f64,
            if all_ones { "whose values are all 1" } else { "with weights" },
        );
        InferredSlot::new(slot, format!("{each:.1} id(s) a row, {kind}"))
    }

    fn sorted(&self) -> Vec<f64> {
        let mut numbers: Vec<f64> = self.numbers.iter().map(|(_, x)| *x).collect();
        numbers.sort_by(f64::total_cmp);
        numbers
    }

    fn range(&self) -> String {
        match &self.sorted()[..] {
            [least, .., most] => format!("from {} to {}", *least as f32, *most as f32),
            _ => "of unknown size".to_owned(),
        }
    }
}

fn finite(text: &[u8]) -> Option<f64> {
    fast_float2::parse(text).ok().filter(|x: &f64| (*x as f32).is_finite())
}

/// The first cell that is dressed up for people, as in `$1,200`, if the column is one of numbers
/// that would otherwise pass for texts or lists.
fn formatted_number(column: &ColumnSample) -> Option<(usize, &[u8])> {
    let cells =
        column.rows().enumerate().flat_map(|(row, cells)| cells.map(move |cell| (row, cell)));
    let cells: Vec<(usize, &[u8])> = cells.filter(|(_, cell)| !is_missing(cell)).collect();
    let is_formatted = |cell: &[u8]| {
        let text = String::from_utf8_lossy(cell);
        let bare = text.trim_matches(|c: char| "$€£¥%()−- \u{a0}".contains(c));
        let groups: Vec<&str> = bare.split([',', '.', '\u{a0}', '\u{202f}']).collect();
        // Only thousands come between the first group and the decimals.
        let thousands = groups.len() < 3
            || (groups[0].len() <= 3
                && groups[1..groups.len() - 1].iter().all(|group| group.len() == 3));
        thousands
            && groups.iter().all(|group| !group.is_empty() && group.chars().all(char::is_numeric))
    };
    let odd = cells.iter().filter(|(_, cell)| parse_float(cell).is_none());
    let has_commas = odd.clone().any(|(_, cell)| cell.contains(&b','));
    // A few different texts make good categories, whatever they look like.
    let matters =
        || has_commas || cells.iter().map(|(_, cell)| cell).collect::<HashSet<_>>().len() > 20;
    odd.clone()
        .next()
        .filter(|_| odd.clone().all(|(_, cell)| is_formatted(cell)) && matters())
        .copied()
}

/// Rounded to what a config can show. The spread is never 0.
pub(super) fn mean_and_spread(numbers: &[f64]) -> (f32, f32) {
    let count = numbers.len().max(1) as f64;
    let mean = numbers.iter().sum::<f64>() / count;
    let spread = (numbers.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count).sqrt();
    let spread = if spread as f32 >= f32::MIN_POSITIVE { spread } else { 1.0 };
    // The mean matters down to a hundredth of the spread.
    let decimals = 2 - spread.log10().floor() as i32;
    let mean = format!("{}e{}", (mean * 10f64.powi(decimals)).round(), -decimals);
    (mean.parse().unwrap_or(0.0) + 0.0, rounded(spread))
}

fn rounded(x: f64) -> f32 {
    format!("{x:.2e}").parse().unwrap_or(1.0)
}
