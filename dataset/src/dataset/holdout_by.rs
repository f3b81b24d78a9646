//! `eval.by`: choosing the held-out rows by the values of one column.
//!
//! One pass reads only that column, and gives each row a rank. The rows from some rank on are held out.

use std::sync::Arc;

use chrono::DateTime;
use oxteam_base::{Batch, Cancel, Error, Origin, Result, mix64};
use parking_lot::Mutex;

use super::{Dataset, Settings};
use crate::error::quote;
use crate::order::{HeldOutLines, HoldoutSplit};
use crate::schema::{DatasetDesc, Kind, OnBadRow, Schema, SlotDesc, SlotType, key_hash, texts_of};
use crate::text::{Heading, MICROS, TimeFormat, is_missing, iso_time};

/// The cut is chosen among about this many rows' ranks.
const SAMPLE: usize = 1 << 20;

/// `eval.by` and `eval.split`.
#[derive(Clone)]
pub struct HoldoutBy {
    /// A slot or a column.
    pub name: String,
    /// By default, the column's slots, name and first value decide.
    pub split: Option<HoldoutSplit>,
}

/// What the values are, with the first row's where they are ordered.
enum Ranking {
    Times(TimeFormat, i64),
    Numbers(f64),
    Groups,
}

impl Ranking {
    fn choose(desc: &DatasetDesc, by: &HoldoutBy, first: &[u8]) -> Result<Self> {
        let heading = desc.heading_of(&by.name);
        let (name, slots) = (Heading(heading), || desc.readers_of(heading));
        let format = TimeFormat::new(desc.time_format_of(heading)).unwrap_or(TimeFormat::Usual);
        let (time, number) = (format.parse(first), finite(first));
        let is_since = |since: &str| desc.heading_of(since) == heading;
        let is_time = slots().any(|it| it.reads_times() || it.time_format.is_some())
            || desc.slots.iter().any(|it| it.since.as_deref().is_some_and(is_since))
            || iso_time(first).is_some();
        let is_ordered = is_time
            || slots().any(|it| it.kind == SlotType::Float || it.has_buckets())
            || name.is_a_time_or_period();
        let holds_ids = slots().any(|it| it.kind != SlotType::Skip)
            || desc.joins.iter().any(|join| desc.heading_of(&join.on) == heading)
            || name.is_an_id_or_entity();
        let is_latest = is_ordered || (!holds_ids && time.is_some());
        match (by.split.map_or(is_latest, |split| split == HoldoutSplit::Latest), time, number) {
            (false, ..) => Ok(Self::Groups),
            // Any large number may look like a Unix time.
            (true, Some(time), _) if is_time || name.is_a_time() => Ok(Self::Times(format, time)),
            (true, _, Some(number)) => Ok(Self::Numbers(number)),
            (true, _, None) => Err(Error::data(format!(
                "`{heading}` has {}, which is no time or number; give its slot a `time_format`, or set eval.split = \"groups\"",
                quote(first)
            ))),
        }
    }

    /// Rounding may give close values the same rank, but never changes their order.
    fn rank(&self, text: &[u8]) -> Option<f32> {
        Some(match self {
            Self::Times(format, first) => {
                ((format.parse(text)? - first) as f64 / MICROS as f64) as f32
            }
            Self::Numbers(first) => (finite(text)? - first) as f32,
            Self::Groups => (mix64(key_hash(text)) >> 40) as f32,
        })
    }

    fn describe(&self, heading: &str, cut: f32) -> String {
        let from = match self {
            Self::Groups => return format!("whole groups of `{heading}`"),
            Self::Numbers(first) => (first + f64::from(cut)).to_string(),
            Self::Times(_, first) => {
                let time = DateTime::from_timestamp_micros(
                    first + (f64::from(cut) * MICROS as f64) as i64,
                );
                time.map(|time| time.format("%F %T UTC").to_string()).unwrap_or_default()
            }
        };
        format!("the latest by `{heading}`, from {from} on")
    }
}

fn finite(text: &[u8]) -> Option<f64> {
    fast_float2::parse(text).ok().filter(|x: &f64| x.is_finite())
}

/// The rows that have no rank: how many, and the first.
#[derive(Default)]
struct Unranked(u64, Option<(u64, String)>);

impl Dataset {
    /// Reads the column of `by` in all files, and chooses about this `share` of their rows.
    pub(super) fn choose_held_out(
        &self,
        by: &HoldoutBy,
        share: f64,
        cancel: &Cancel,
    ) -> Result<HeldOutLines> {
        let desc = &self.schema.desc;
        let heading = desc.heading_of(&by.name);
        let is_computed = desc.slot_named(&by.name).is_some_and(SlotDesc::is_computed);
        if is_computed || desc.supplier_of(heading)?.is_some() {
            return Err(Error::config(format!(
                "must be a column of the rows themselves, and `{}` is none",
                by.name
            )));
        }
        // If the column is a folder's name, a second one is needed to recognise the files' layout.
        let single = self.schema.fields.iter().find(|it| it.kind != Kind::Skip && it.cells() == 1);
        let other = single.map(|it| &it.heading[..]).filter(|_| desc.format.separator().is_some());
        let lenient = desc.clone().on_bad_row(OnBadRow::Skip).max_bad_share(1.0);
        let (mut schema, columns) =
            Schema::of_texts(&lenient, &Vec::from_iter([heading].into_iter().chain(other)))?;
        schema.unknown_warned.clone_from(&self.schema.unknown_warned);
        let settings =
            Settings { ranks: None, rejects: None, holdout_by: None, ..self.settings.clone() };
        let mut column = Self::of_files(schema, Arc::clone(&self.files), settings);
        column.titles_warned = self.titles_warned.clone();
        // The pass that trains on a bad row reports it.
        column.assume_bad_rows_known();
        let marks: Vec<&String> = desc.readers_of(heading).flat_map(|slot| &slot.missing).collect();
        let value = |batch: &'_ Batch, row: usize| {
            value_of(batch, columns[0], row, &marks).map(<[u8]>::to_vec)
        };

        let pass = column.open(0, cancel)?;
        let (mut reader, mut batch, mut first) = (pass.reader(), pass.new_batch(), None);
        while first.is_none() && reader.read(&mut batch)? {
            first = (0..batch.rows()).find_map(|row| value(&batch, row));
        }
        drop(reader);
        drop(pass);
        let first =
            first.ok_or_else(|| Error::data(format!("no row has a value in `{heading}`")))?;
        let ranking = Ranking::choose(desc, by, &first)?;

        let ranks: Vec<Mutex<Vec<f32>>> = self.files.iter().map(|_| Mutex::default()).collect();
        let unranked = Mutex::new(Unranked::default());
        column.for_each_batch(cancel, |batch, locate| {
            let mut found: Vec<(Origin, f32)> = Vec::with_capacity(batch.rows());
            for (row, origin) in batch.origins.iter().enumerate() {
                let text = value_of(batch, columns[0], row, &marks);
                if let Some(rank) = text.and_then(|text| ranking.rank(text)) {
                    found.push((*origin, rank));
                    continue;
                }
                let place = || format!("{} has {}", locate(*origin), quote(text.unwrap_or_default()));
                if text.is_some() && desc.on_bad_row == OnBadRow::Fail {
                    return Err(Error::data(format!("{} in `{heading}`, where the first row has {}; fix the row, or set dataset.on_bad_row = \"skip\"", place(), quote(&first))));
                }
                let Unranked(count, example) = &mut *unranked.lock();
                *count += 1;
                if example.as_ref().is_none_or(|(number, _)| origin.number < *number) {
                    *example = Some((origin.number, place()));
                }
            }
            for run in found.chunk_by(|a, b| a.0.file == b.0.file) {
                let mut ranks = ranks[run[0].0.file as usize].lock();
                let lines = run.iter().map(|(origin, _)| origin.line as usize + 1).fold(ranks.len(), usize::max);
                ranks.resize(lines, f32::NAN);
                run.iter().for_each(|(origin, rank)| ranks[origin.line as usize] = *rank);
            }
            Ok(())
        })?;

        let ranks: Vec<Vec<f32>> = ranks.into_iter().map(Mutex::into_inner).collect();
        let all = || ranks.iter().flatten().copied().filter(|rank| !rank.is_nan());
        let rows = all().count();
        let cut = choose_cut(all().step_by(rows.div_ceil(SAMPLE).max(1)).collect(), share).ok_or_else(|| {
            Error::data(format!("the rows have one value in `{heading}`, so it cannot split them; choose another column"))
        })?;
        let held = all().filter(|rank| *rank >= cut).count();
        if self.is_first_rank() {
            let (actual, which) = (held as f64 / rows as f64, ranking.describe(heading, cut));
            tracing::info!("{held} of {rows} rows ({:.1}%) are held out: {which}", 100.0 * actual);
            if !(share / 2.0..=share * 2.0).contains(&actual) {
                tracing::warn!(
                    "eval.holdout is {share}, but rows with one value of `{heading}` stay together, so a share of {actual:.3} is held out"
                );
            }
            if let Unranked(count, Some((_, example))) = unranked.into_inner() {
                tracing::warn!(
                    "{count} row(s) have no usable value in `{heading}`, and are not held out; {example}"
                );
            }
        }
        let word = |ranks: &[f32]| {
            ranks.iter().rev().fold(0, |word, rank| word << 1 | u64::from(*rank >= cut))
        };
        Ok(HeldOutLines(ranks.iter().map(|file| file.chunks(64).map(word).collect()).collect()))
    }
}

/// A row's first text, unless that is a missing value.
fn value_of<'a>(
    batch: &'a Batch,
    column: usize,
    row: usize,
    marks: &[&String],
) -> Option<&'a [u8]> {
    let text = texts_of(&batch.columns[column], row).next()?.trim_ascii();
    (!is_missing(text) && marks.iter().all(|mark| mark.as_bytes() != text)).then_some(text)
}

/// The least rank to hold out, so that the share comes closest and both parts have rows.
fn choose_cut(mut ranks: Vec<f32>, share: f64) -> Option<f32> {
    ranks.sort_unstable_by(f32::total_cmp);
    let wanted = ((1.0 - share) * ranks.len() as f64).round() as usize;
    let changes = (1..ranks.len()).filter(|at| ranks[*at - 1] < ranks[*at]);
    changes.min_by_key(|at| at.abs_diff(wanted)).map(|at| ranks[at])
}
