//! Tests and statistics on the sampled values of one column.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::column::{ColumnType, InferredSlot, SampleInfo};
use super::evidence::evidence;
use super::lists::list_separator;
use super::unnamed;
use crate::detect::ColumnSample;
use crate::schema::{Format, SlotType, Transform};
use crate::text::Heading;
use crate::text::{is_integer, is_missing, list_items, parse_float};

pub(super) const BUCKETS_PER_DOUBLING: u32 = 2;
/// So many different texts among numbers or times may stand for a missing value.
pub(super) const MAX_MARKERS: usize = 3;
/// With fewer rows than this, values may all differ by chance.
const ROWS_TO_SEE_AN_ID: usize = 20;
/// A column with more distinct dates than this, a few years' worth, is not used as categories.
const MAX_DATES: usize = 2000;

/// A column's values, with lists split into their items.
pub(super) struct Values<'a> {
    pub heading: Heading<'a>,
    pub separator: Option<u8>,
    /// The values that are not missing, each with its row.
    pub texts: Vec<(usize, &'a [u8])>,
    /// Those of them that are finite numbers.
    pub numbers: Vec<(usize, f64)>,
    pub distinct: usize,
    pub rows: usize,
    /// The number of values in each row that has any, if that is always the same.
    pub width: Option<usize>,
}

impl<'a> Values<'a> {
    pub fn new(column: &'a ColumnSample, format: Format) -> Self {
        let separator = if format.is_tabular() { list_separator(column) } else { None };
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
            distinct: texts.iter().map(|(_, text)| text).collect::<HashSet<_>>().len(),
            rows: column.rows().len(),
            width: (widths.len() <= 1).then(|| widths.into_iter().next().unwrap_or(1)),
            texts,
        }
    }

    /// Removes and returns the few texts, such as `-` or `inf`, among many distinct numbers.
    pub fn take_missing_markers(&mut self) -> Vec<String> {
        let texts = self.texts.iter().map(|(_, text)| *text);
        let odd: BTreeSet<&[u8]> = texts.filter(|text| finite(text).is_none()).collect();
        if odd.len() > MAX_MARKERS
            || self.distinct - odd.len() <= 20
            || odd.iter().any(|text| str::from_utf8(text).is_err())
        {
            return Vec::new();
        }
        self.texts.retain(|(_, text)| !odd.contains(text));
        odd.into_iter().map(|text| String::from_utf8_lossy(text).into_owned()).collect()
    }

    /// The first row with a value like `1.200`, if all others are like that or like `950`.
    pub fn may_have_thousands(&self) -> Option<usize> {
        let is_short = |text: &[u8]| text.len() <= 3 && is_integer(text);
        let is_marked = |text: &[u8]| matches!(text.split_last_chunk::<4>(), Some((whole @ [b'1'..=b'9', ..], [b'.', ..])) if is_short(whole));
        let short = self.texts.iter().filter(|(_, text)| is_short(text)).count();
        let mut marked = self.texts.iter().filter(|(_, text)| is_marked(text));
        let fits =
            20 * short > self.texts.len() && short + marked.clone().count() == self.texts.len();
        if fits { marked.next().map(|(row, _)| *row) } else { None }
    }

    /// Whether it holds points in time that are too many to be categories.
    pub fn is_timestamp(&self, is_instant: bool, whole: bool) -> bool {
        // From 1990 to 2040, in seconds or a finer unit.
        let is_unix_time = |unit: f64| {
            let fitting = self.numbers.iter().filter(|(_, x)| (6.3e8..2.2e9).contains(&(x / unit)));
            100 * fitting.count() > 99 * self.texts.len()
        };
        let is_named = self.heading.is_a_time();
        let rows_each = if is_instant || is_named { 50 } else { 4 };
        let is_unix_time = (is_named || (whole && !self.heading.is_an_id_or_entity()))
            && [1.0, 1e3, 1e6, 1e9].into_iter().any(is_unix_time);
        let is_many = self.distinct > MAX_DATES.min(self.rows / rows_each).max(ROWS_TO_SEE_AN_ID);
        let seldom = is_instant || is_named || rows_each * self.distinct > self.rows;
        self.width == Some(1) && (is_instant || is_unix_time) && is_many && seldom
    }

    pub fn is_row_id(&self, numeric: bool) -> bool {
        let sorted = self.numbers.is_sorted_by(|a, b| a.1 < b.1);
        let huge = self.numbers.iter().any(|(_, x)| x.abs() > 1e12);
        // Measurements may all differ too, but unlike row ids they do not fill their range.
        let is_dense = matches!(self.sorted()[..], [least, .., most] if most - least < 20.0 * self.rows as f64);
        let surely = !numeric || sorted || huge || is_dense || self.heading.is_an_id();
        let unique = if self.heading.0.eq_ignore_ascii_case("id") {
            100 * self.distinct >= 95 * self.rows
        } else {
            self.distinct == self.rows && self.rows >= ROWS_TO_SEE_AN_ID
        };
        self.width == Some(1) && unique && surely
    }

    /// Tells counts and measurements from category codes. It goes by the distribution of the
    /// numbers, unless the other choice clearly predicts the label better.
    pub fn count_or_code(&self, info: &SampleInfo<'_>) -> ColumnType {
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
        // A count is about as frequent as its neighbours, while a code may be a lone spike.
        let near = |x: i64| -> usize {
            counts.range(x.saturating_sub(1)..=x.saturating_add(1)).map(|(_, count)| count).sum()
        };
        let mode = counts.values().max().copied().unwrap_or(0);
        let is_spike =
            |(x, count): &(&i64, &usize)| **count < mode && **count > 4 * (near(**x) - **count + 1);
        let spikes: usize = counts.iter().filter(is_spike).map(|(_, count)| count).sum();
        let skewed = 4.0 * (median - least) < most - least;
        let seldom = 20 * counts.len() > sorted.len();
        // Measurements crowd around a middle, whereas serial ids are spread evenly.
        let crowded =
            3.0 * (sorted[sorted.len() * 3 / 4] - sorted[sorted.len() / 4]) < most - least;
        let is_spiky = 5 * spikes > sorted.len() - mode;
        let is_count = !is_spiky && skewed && least <= median / 4.0 + 1.0;
        let is_float = !is_spiky && seldom && crowded;
        let transform = Transform::of(&unnamed(SlotType::Category));
        let weigh = |beside: &dyn Fn(usize) -> u64| {
            let of = |key: &dyn Fn(f64) -> i64| {
                let keyed =
                    |(row, x): &(usize, f64)| Some(((key(*x), beside(*row)), info.targets[*row]?));
                evidence(self.numbers.iter().filter_map(keyed))
            };
            (of(&|x| x as i64), of(&|x| transform.log_bucket(x as f32, BUCKETS_PER_DOUBLING)))
        };
        let favours_codes = |(exact, bucketed): (f64, f64)| exact > 1.25 * bucketed + 10.0;
        let (exact, bucketed) = weigh(&|_| 0);
        // A user's id may predict nothing alone, and much together with the item.
        let in_pairs = || {
            let others = info.partners.iter().filter(|partner| partner.heading != self.heading.0);
            others.map(|partner| weigh(&|row| partner.keys[row])).any(favours_codes)
        };
        let (is_quantity, as_count) = if is_count || is_float {
            (!favours_codes((exact, bucketed)) && !in_pairs(), is_count)
        } else {
            (seldom && bucketed > 1.25 * exact + 10.0, skewed)
        };
        match (is_quantity, as_count) {
            (false, _) => ColumnType::Category,
            (true, true) => ColumnType::Count,
            (true, false) => ColumnType::Float,
        }
    }

    /// A float slot that scales the values to about 1. With `absent_is_zero`, no value means 0.
    pub fn floats(&self, absent_is_zero: bool) -> InferredSlot {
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

    /// The weights, if nearly every value is `id:weight` or `tag:weight`.
    pub fn weights(&self) -> Option<Vec<f32>> {
        let has_fractions = self.texts.iter().any(|(_, text)| {
            memchr::memrchr(b':', text).is_some_and(|colon| text[colon..].contains(&b'.'))
        });
        let weight = |text: &[u8]| {
            let colon = memchr::memrchr(b':', text)?;
            let (tag, weight) = (&text[..colon], parse_float(&text[colon + 1..])?);
            // A single `host:80` in a cell is one text, and no tag with a weight.
            let is_tag = !tag.contains(&b':') && (self.width != Some(1) || has_fractions);
            (is_integer(tag) || is_tag).then_some(weight)
        };
        let weights: Vec<f32> = self.texts.iter().filter_map(|(_, text)| weight(text)).collect();
        // A time such as `12:30` looks like one id with a weight.
        let has_minutes = |text: &[u8]| matches!(text, [.., b':', b'0'..=b'5', b'0'..=b'9']);
        let is_time = self.width == Some(1) && self.texts.iter().all(|(_, text)| has_minutes(text));
        (100 * weights.len() > 99 * self.texts.len() && !is_time).then_some(weights)
    }

    pub fn weighted_ids(&self, weights: &[f32], format: Format) -> InferredSlot {
        let mut slot =
            unnamed(if format == Format::LibSvm { SlotType::Id } else { SlotType::Category });
        let all_ones = format.is_numbered() && weights.iter().all(|weight| *weight == 1.0);
        slot.weighted = (all_ones || !format.is_numbered()).then_some(!all_ones);
        slot.log1p = weights.iter().any(|weight| weight.abs() > 10.0);
        slot.separator = self.separator.map(char::from);
        let each = self.texts.len() as f64 / self.rows as f64;
        let kind = if all_ones { "whose values are all 1" } else { "with weights" };
        InferredSlot::new(slot, format!("{each:.1} id(s) a row, {kind}"))
    }

    fn sorted(&self) -> Vec<f64> {
        let mut numbers: Vec<f64> = self.numbers.iter().map(|(_, x)| *x).collect();
        numbers.sort_by(f64::total_cmp);
        numbers
    }

    pub fn range(&self) -> String {
        match &self.sorted()[..] {
            [least, .., most] => format!("from {} to {}", *least as f32, *most as f32),
            _ => "of unknown size".to_owned(),
        }
    }
}

fn finite(text: &[u8]) -> Option<f64> {
    fast_float2::parse(text).ok().filter(|x: &f64| (*x as f32).is_finite())
}

/// The mean and the standard deviation, rounded for a config. The deviation is never 0.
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
