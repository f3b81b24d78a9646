//! Points in time, as logs write them.

use chrono::format::{Fixed, Item, Parsed, StrftimeItems, parse};
use chrono::{DateTime, FixedOffset, NaiveDateTime};
use chrono_tz::Tz;

use super::TypedValue;

pub(crate) const MICROS: i64 = 1_000_000;
const UNITS: [(&str, f64); 4] = [("s", 1e0), ("ms", 1e3), ("us", 1e6), ("ns", 1e9)];

/// How a column writes its times.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum TimeFormat {
    /// ISO 8601, or a count since 1970.
    Usual,
    /// A count since 1970, with so many to a second.
    Count(f64),
    Pattern(Vec<Item<'static>>),
}

impl TimeFormat {
    /// `None` if the pattern is neither a unit nor one of `strftime`. `%Z` would skip a zone's name.
    pub fn new(pattern: Option<&str>) -> Option<Self> {
        let Some(pattern) = pattern else { return Some(Self::Usual) };
        if let Some((_, per_second)) = UNITS.iter().find(|(unit, _)| *unit == pattern) {
            return Some(Self::Count(*per_second));
        }
        let items = StrftimeItems::new(pattern).parse_to_owned().ok()?;
        let is_usable = pattern.contains('%') && !items.contains(&Item::Fixed(Fixed::TimezoneName));
        is_usable.then_some(Self::Pattern(items))
    }

    /// The microseconds since 1970. A time without an offset is in UTC.
    pub fn parse(&self, text: &[u8]) -> Option<i64> {
        match self {
            Self::Usual => unix_time(text).or_else(|| iso_time(text)),
            Self::Count(per_second) => micros(fast_float2::parse(text).ok()?, *per_second),
            Self::Pattern(items) => by_pattern(items, str::from_utf8(text).ok()?),
        }
    }
}

pub(crate) fn iso_time(text: &[u8]) -> Option<i64> {
    let TypedValue::Instant(time) = TypedValue::parse(text)? else { return None };
    Some(time.and_utc().timestamp_micros())
}

/// Between 1973 and 2286, a count's size tells seconds from milli-, micro- and nanoseconds. The gaps
/// between these ranges catch numbers that are no such count, like 20240301 and 20240301123000.
fn unix_time(text: &[u8]) -> Option<i64> {
    let count: f64 = fast_float2::parse(text).ok()?;
    let (_, per_second) = UNITS.iter().find(|(_, it)| (1e8..1e10).contains(&(count / it)))?;
    micros(count, *per_second)
}

/// A count beyond some three thousand years is in another unit.
fn micros(count: f64, per_second: f64) -> Option<i64> {
    let seconds = count / per_second;
    (seconds.abs() < 1e11).then(|| (seconds * MICROS as f64).round() as i64)
}

/// What the pattern leaves out of the day and the time of day is the first, or 0.
fn by_pattern(items: &[Item<'_>], text: &str) -> Option<i64> {
    let mut parts = Parsed::new();
    parse(&mut parts, text, items.iter()).ok()?;
    if parts.timestamp().is_none() {
        if parts.to_naive_date().is_err() {
            // Setting a part that has been read fails, and changes nothing.
            _ = (parts.set_month(1), parts.set_day(1));
        }
        if parts.hour_mod_12().is_none() {
            parts.set_hour(0).ok()?;
        }
        _ = parts.set_minute(0);
    }
    let offset = parts.offset().unwrap_or(0);
    let local = parts.to_naive_datetime_with_offset(offset).ok()?;
    Some(local.and_utc().timestamp_micros() - i64::from(offset) * MICROS)
}

/// Where the clock and the calendar are read. The rules are compiled in, so that every machine
/// gives the same answer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Zone {
    Named(Tz),
    Fixed(FixedOffset),
}

impl Zone {
    pub const UTC: Self = Self::Fixed(FixedOffset::east_opt(0).unwrap());

    pub fn new(name: &str) -> Option<Self> {
        // The parser of offsets ignores what follows one.
        let is_whole = |it: &FixedOffset| it.to_string().replace(':', "") == name.replace(':', "");
        name.parse().map(Self::Named).ok().or(name.parse().ok().filter(is_whole).map(Self::Fixed))
    }

    pub fn local(self, micros: i64) -> Option<NaiveDateTime> {
        let time = DateTime::from_timestamp_micros(micros)?;
        Some(match self {
            Self::Named(zone) => time.with_timezone(&zone).naive_local(),
            Self::Fixed(offset) => time.with_timezone(&offset).naive_local(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOON: i64 = 1_709_294_400 * MICROS;

    #[test]
    fn every_unit_and_spelling_gives_the_same_time() {
        for text in [
            "1709294400",
            "1709294400.0",
            "1709294400000",
            "1709294400000000",
            "1709294400000000000",
            "2024-03-01 12:00",
            "2024-03-01T13:00:00+01:00",
        ] {
            assert_eq!(TimeFormat::Usual.parse(text.as_bytes()), Some(NOON), "{text}");
        }
        for text in ["20240301", "20240301120000", "0", "-5", "12:00:00", "nan", "1/3/2024"] {
            assert_eq!(TimeFormat::Usual.parse(text.as_bytes()), None, "{text}");
        }
    }

    #[test]
    fn a_pattern_may_leave_out_the_small_parts() {
        let hours = |hours: i64| Some(NOON + hours * 3600 * MICROS);
        for (pattern, text, time) in [
            ("%y%m%d%H", "24030112", hours(0)),
            ("%Y%m%d", "20240301", hours(-12)),
            ("%Y-%m", "2024-03", hours(-12)),
            ("%d/%b/%Y:%T %z", "01/Mar/2024:07:00:00 -0500", hours(0)),
            ("%m/%d/%Y %I:%M %p", "3/1/2024 1:00 PM", hours(1)),
            ("%s", "60", Some(60 * MICROS)),
            ("ms", "-1500", Some(-1_500_000)),
            ("s", "1709294400000", None),
            ("%Y%m%d", "20240231", None),
            ("%F %I", "2024-03-01 03", None),
        ] {
            let format = TimeFormat::new(Some(pattern)).unwrap();
            assert_eq!(format.parse(text.as_bytes()), time, "{text}");
        }
    }

    #[test]
    fn what_would_be_read_in_part_is_refused() {
        assert_eq!([Some("%F %T %Z"), Some("yyyy-MM-dd")].map(TimeFormat::new), [None, None]);
        let zones = ["+05:30", "+0530", "+05:30abc", "+05:30:15"];
        assert_eq!(zones.map(|it| Zone::new(it).is_some()), [true, true, false, false]);
    }
}
