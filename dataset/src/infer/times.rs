//! The slots and the hold-out that `init` proposes for columns of timestamps.

use std::collections::{BTreeSet, HashSet};

use chrono::{Datelike, Timelike};

use super::unnamed;
use super::values::{BUCKETS_PER_DOUBLING, MAX_MARKERS};
use crate::detect::ColumnSample;
use crate::schema::{SlotDesc, SlotType, TimePart};
use crate::text::{MICROS, TimeFormat, Zone, is_missing};

const YEAR: i64 = 366 * 86_400 * MICROS;
/// Such hours pass for Unix times from 2033 on.
const HOURS: &str = "%Y%m%d%H";

/// A column of times.
pub(super) struct TimeColumn {
    /// Its place among the slots.
    pub place: usize,
    times: HashSet<i64>,
}

impl TimeColumn {
    /// Also notes in the column's `slot` how the times are written.
    pub fn new(place: usize, column: &ColumnSample, slot: &mut SlotDesc) -> Option<Self> {
        [Some(HOURS), None].into_iter().find_map(|pattern| {
            let (format, mut times) = (TimeFormat::new(pattern)?, HashSet::new());
            let mut markers = BTreeSet::new();
            for cell in column.rows().flatten().map(<[u8]>::trim_ascii) {
                match format.parse(cell) {
                    Some(time) => _ = times.insert(time),
                    None if is_missing(cell) => {}
                    None => _ = markers.insert(String::from_utf8_lossy(cell).into_owned()),
                }
                if markers.len() > MAX_MARKERS {
                    return None;
                }
            }
            (slot.time_format, slot.missing) =
                (pattern.map(str::to_owned), Vec::from_iter(markers));
            Some(Self { place, times })
        })
    }

    /// The time of the event differs from row to row more than a birthday or a release date does.
    pub fn variety(&self) -> usize {
        self.times.len()
    }

    /// The parts that vary, each with the end of its name and a note.
    pub fn parts(&self) -> Vec<(&'static str, SlotDesc, &'static str)> {
        let times = || self.times.iter().filter_map(|time| Zone::UTC.local(*time));
        let varies = |part: fn(chrono::NaiveDateTime) -> u32| {
            times().map(part).min() != times().map(part).max()
        };
        let span = self
            .times
            .iter()
            .max()
            .zip(self.times.iter().min())
            .map_or(0, |(last, first)| last - first);
        [
            (
                varies(|time| time.hour()),
                "hour",
                TimePart::Hour,
                "in UTC; zone = \"Europe/Paris\" or the like gives local hours",
            ),
            (
                varies(|time| time.weekday() as u32),
                "weekday",
                TimePart::Weekday,
                "the day of the week",
            ),
            // Within a year, later rows would only have months that training has not met.
            (span > YEAR, "month", TimePart::Month, "the month"),
        ]
        .into_iter()
        .filter(|(is_useful, ..)| *is_useful)
        .map(|(_, name, part, note)| (name, unnamed(SlotType::Category).time(part), note))
        .collect()
    }
}

/// The time that has passed since the slot `earlier`, in days.
pub(super) fn age(earlier: &str) -> SlotDesc {
    unnamed(SlotType::Category)
        .since(earlier)
        .scale(1.0 / 86_400.0)
        .log_buckets(BUCKETS_PER_DOUBLING)
}
