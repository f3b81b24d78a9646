//! What each step computes, for a whole batch.

use chrono::{Datelike, NaiveDateTime, Timelike};
use oxteam_base::{Batch, Tensor};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::MissingKeys;
use crate::error::{RowError, quote};
use crate::schema::{
    Column, Field, Kind, Limit, MAX_VALUES, Schema, Step, Texts, TimePart, Value, key_hash,
    plain_category, texts_of,
};
use crate::text::{MICROS, ROUNDED_ID, TimeFormat, is_missing, is_rounded_id, list_items};

type Errors<'a> = &'a mut [Option<RowError>];

/// What a step can read.
pub(super) struct Inputs<'a> {
    pub schema: &'a Schema,
    pub parsed: &'a Batch,
    pub computed: &'a [Tensor],
    pub missing: &'a MissingKeys,
}

impl<'a> Inputs<'a> {
    /// Fills the step's columns, which are the first of `out`.
    pub fn run(&self, step: &Step, out: &mut [Tensor], errors: Errors<'_>) {
        let numbers = |column: usize, row: usize| ids_of(&self.computed[column], row);
        match step {
            Step::Find { join, keys, separator, limit } => {
                self.find(*join, *keys, (*separator, *limit), &mut out[0], errors)
            }
            Step::Times { texts, format, field } => {
                self.times(*texts, format, field, &mut out[0], errors)
            }
            Step::Truncate { list, limit } => truncate(self.column(*list), *limit, &mut out[0]),
            Step::Read { texts, field } => {
                fill_slot(field, out, errors, |row, out| self.read(*texts, row, field, out))
            }
            Step::TimePart { times, part, zone, field } => {
                fill_slot(field, out, errors, |row, out| {
                    numbers(*times, row).iter().try_for_each(|time| {
                        match present(*time).and_then(|time| zone.local(time)) {
                            Some(time) => field.push_text(
                                itoa::Buffer::new().format(part_of(time, *part)).as_bytes(),
                                out,
                            ),
                            None => push_missing(field, numbers(*times, row).len() > 1, out),
                        }
                    })
                })
            }
            Step::Since { times, earlier, field } => fill_slot(field, out, errors, |row, out| {
                since(numbers(*times, row), numbers(*earlier, row), field, out)
            }),
            Step::Cross { factors, field } => fill_slot(field, out, errors, |row, out| {
                self.cross(factors, row, field, &mut out[0])
            }),
        }
    }

    fn column(&self, column: Column) -> &'a Tensor {
        match column {
            Column::Parsed(index) => &self.parsed.columns[index],
            Column::Computed(index) => &self.computed[index],
        }
    }

    /// Gives `take` each text of a row, and whether the row has other keys or texts beside it. A key
    /// that has no value in its table gives an empty text.
    #[inline(always)]
    fn each_text(
        &self,
        texts: Texts,
        row: usize,
        mut take: impl FnMut(&'a [u8], bool) -> Result<(), RowError>,
    ) -> Result<(), RowError> {
        let mut take_all = |column: &'a Tensor, row: usize, is_listed: bool| {
            let mut texts = texts_of(column, row);
            match (texts.next(), texts.clone().next()) {
                (first, None) => take(first.unwrap_or_default(), is_listed),
                (first, Some(_)) => {
                    first.into_iter().chain(texts).try_for_each(|text| take(text, true))
                }
            }
        };
        let (join, column, rows) = match texts {
            Texts::Parsed(column) => return take_all(&self.parsed.columns[column], row, false),
            Texts::Joined { join, column, rows } => {
                (join, column, ids_of(&self.computed[rows], row))
            }
        };
        // A table's last row is empty, and stands for the keys that it lacks.
        let column = &self.schema.tables()[join].columns[column];
        rows.iter().try_for_each(|found| take_all(column, *found as usize, rows.len() > 1))
    }

    /// Like `each_text`, with the lists in cells split into their items.
    #[inline(always)]
    fn each_item(
        &self,
        (texts, separator): (Texts, Option<u8>),
        row: usize,
        mut take: impl FnMut(&'a [u8], bool) -> Result<(), RowError>,
    ) -> Result<(), RowError> {
        self.each_text(texts, row, |text, is_listed| match separator {
            Some(separator) if !text.is_empty() => {
                list_items(text, separator).try_for_each(|item| take(item, true))
            }
            _ => take(text, is_listed),
        })
    }

    fn find(
        &self,
        join: usize,
        keys: Texts,
        (separator, limit): (Option<u8>, Option<Limit>),
        out: &mut Tensor,
        errors: Errors<'_>,
    ) {
        let (table, on) = (&self.schema.tables()[join], &self.schema.desc.joins[join].on);
        let (mut count, mut missing, mut example) = (0, 0, None);
        for (row, error) in errors.iter_mut().enumerate() {
            let mut length = 0;
            if limit.is_some() {
                _ = self.each_item((keys, separator), row, |_, _| {
                    length += 1;
                    Ok(())
                });
            }
            let (kept, mut places) = (limit.map_or(0..usize::MAX, |it| it.kept(length)), 0..);
            let found = self.each_item((keys, separator), row, |key, is_listed| {
                if !places.next().is_some_and(|place| kept.contains(&place))
                    || (key.is_empty() && !is_listed)
                {
                    return Ok(());
                }
                let found = table.rows.get(&key_hash(key)).copied();
                if found.is_none() && is_rounded_id(key) {
                    return Err(RowError::new(format!("`{on}`: expected a key"), quote(key))
                        .hint(ROUNDED_ID));
                } else if found.is_none() && !key.is_empty() {
                    (missing, example) =
                        (missing + 1, Some(example.map_or(key, |known| key.min(known))));
                }
                count += u64::from(!key.is_empty());
                out.ids_mut().push(found.map_or(table.rows.len() as u64, u64::from));
                Ok(())
            });
            end_row(out, row, found, error);
        }
        self.missing.add(join, count, missing, example);
    }

    fn times(
        &self,
        texts: Texts,
        format: &TimeFormat,
        field: &Field,
        out: &mut Tensor,
        errors: Errors<'_>,
    ) {
        for (row, error) in errors.iter_mut().enumerate() {
            let read = self.each_item((texts, field.separator), row, |text, _| {
                let text = text.trim_ascii();
                let is_marked = field.missing.iter().any(|mark| mark.as_bytes() == text);
                let is_absent = || is_marked || is_missing(text) || [b"nat", b"nan"].iter().any(|it| text.eq_ignore_ascii_case(*it));
                out.ids_mut().push(match format.parse(text) {
                    Some(time) if !is_marked => time.cast_unsigned(),
                    _ if is_absent() => Step::NO_TIME,
                    _ => {
                        let hint = "it may be ISO 8601, or a Unix time from 1973 on; for other forms give a `time_format`, such as \"%Y%m%d\" or \"ms\"";
                        let hint = if *format == TimeFormat::Usual { hint } else { "it does not fit the `time_format`" };
                        return Err(self.in_table(texts, field.expected(&format!("a time in `{}`", field.heading), text).hint(hint)));
                    }
                });
                Ok(())
            });
            end_row(out, row, read, error);
        }
    }

    #[inline(always)]
    fn read(
        &self,
        texts: Texts,
        row: usize,
        field: &Field,
        out: &mut [Tensor],
    ) -> Result<(), RowError> {
        let is_plain = field.is_plain() && !field.is_canonical;
        let read = self.each_text(texts, row, |text, is_listed| match field.kind {
            Kind::Category { seed } if is_plain && let Some(id) = plain_category(text, seed) => {
                out[0].ids_mut().push(id);
                Ok(())
            }
            _ if text.is_empty() && !is_listed => Ok(()),
            _ if text.is_empty() => field.push_missing_item(out),
            _ => field.push_cell(text, out),
        });
        read.map_err(|error| self.in_table(texts, error))
    }

    /// Says where a bad value is, if that is not in the row itself.
    #[cold]
    fn in_table(&self, texts: Texts, error: RowError) -> RowError {
        let Texts::Joined { join, .. } = texts else { return error };
        error.hint(&format!(
            "the value is in the table joined on `{}`",
            self.schema.desc.joins[join].on
        ))
    }

    /// Each factor's ids are hashed in turn, each with the hash so far as the seed.
    #[inline(always)]
    fn cross(
        &self,
        factors: &[Column],
        row: usize,
        field: &Field,
        out: &mut Tensor,
    ) -> Result<(), RowError> {
        let Kind::Category { seed } = field.kind else { return Ok(()) };
        let lists = factors.iter().map(|factor| ids_of(self.column(*factor), row));
        let count = lists.clone().fold(1, |count: usize, list| count.saturating_mul(list.len()));
        if count > MAX_VALUES {
            return field.check_count(count as u64);
        }
        let (ids, mut repeats) = (out.ids_mut(), count);
        let start = ids.len();
        ids.resize(start + count, seed);
        for list in lists.filter(|_| count > 0) {
            repeats /= list.len();
            for (hashes, id) in ids[start..].chunks_mut(repeats).zip(list.iter().cycle()) {
                hashes
                    .iter_mut()
                    .for_each(|hash| *hash = xxh3_64_with_seed(&id.to_le_bytes(), *hash));
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn ids_of(column: &Tensor, row: usize) -> &[u64] {
    &column.ids()[column.row_range(row)]
}

fn present(time: u64) -> Option<i64> {
    (time != Step::NO_TIME).then_some(time.cast_signed())
}

#[inline(always)]
fn fill_slot(
    field: &Field,
    out: &mut [Tensor],
    errors: Errors<'_>,
    push: impl Fn(usize, &mut [Tensor]) -> Result<(), RowError>,
) {
    for (row, error) in errors.iter_mut().enumerate() {
        field.fill_row(out, row, error, |out| push(row, out));
    }
    field.finish_column(out);
}

#[inline(always)]
fn end_row(
    out: &mut Tensor,
    row: usize,
    outcome: Result<(), RowError>,
    error: &mut Option<RowError>,
) {
    match outcome {
        Ok(()) => out.end_row(),
        Err(new) => {
            out.write_placeholder(row);
            error.get_or_insert(new);
        }
    }
}

/// A value on its own is left to the end of the row, which treats a row without values as missing.
fn push_missing(field: &Field, is_listed: bool, out: &mut [Tensor]) -> Result<(), RowError> {
    if is_listed { field.push_missing_item(out) } else { Ok(()) }
}

/// Lists go item by item, and a single time goes with each item of a list.
fn since(
    times: &[u64],
    earlier: &[u64],
    field: &Field,
    out: &mut [Tensor],
) -> Result<(), RowError> {
    let count = match (times.len(), earlier.len()) {
        (0, _) | (_, 0) => 0,
        (1, count) | (count, 1) => count,
        (own, other) if own == other => own,
        (own, other) => {
            return Err(RowError::new(
                field.expectation("equally long lists of times"),
                format!("{own} and {other}"),
            ));
        }
    };
    times.iter().cycle().zip(earlier.iter().cycle()).take(count).try_for_each(|(time, earlier)| {
        let Some((time, earlier)) = present(*time).zip(present(*earlier)) else {
            return push_missing(field, count > 1, out);
        };
        let seconds = (time as f64 - earlier as f64) / MICROS as f64;
        let value: Value = field.value_of(seconds as f32)?;
        field.push(Some(value), 1.0, out)
    })
}

fn part_of(time: NaiveDateTime, part: TimePart) -> i64 {
    match part {
        TimePart::Year => time.year().into(),
        TimePart::Quarter => time.quarter().into(),
        TimePart::Month => time.month().into(),
        TimePart::Week => time.iso_week().week().into(),
        TimePart::DayOfYear => time.ordinal().into(),
        TimePart::Day => time.day().into(),
        TimePart::Weekday => time.weekday().num_days_from_monday().into(),
        TimePart::Hour => time.hour().into(),
        TimePart::Minute => time.minute().into(),
    }
}

fn truncate(list: &Tensor, limit: Limit, out: &mut Tensor) {
    for row in 0..list.rows() {
        let all = list.row_range(row);
        let kept = limit.kept(all.len());
        let kept = all.start + kept.start..all.start + kept.end;
        out.ids_mut().extend(list.ids().get(kept.clone()).unwrap_or_default());
        out.floats_mut().extend(list.floats().get(kept).unwrap_or_default());
        out.end_row();
    }
}
