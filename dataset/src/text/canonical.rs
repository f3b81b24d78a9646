//! One spelling for each of the values that programs write in several ways.
//!
//! Stored models hold the hashes of these spellings, so they must never change.

use std::borrow::Cow;

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, Timelike};

use super::{is_integer, is_rounded_id};

/// A value that has several usual spellings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TypedValue {
    Truth(bool),
    /// A time in UTC. A date counts as its midnight.
    Instant(NaiveDateTime),
    TimeOfDay(NaiveTime),
    Uuid(u128),
    /// A number with a point or an exponent.
    Decimal(f64),
}

impl TypedValue {
    pub fn parse(text: &[u8]) -> Option<Self> {
        match text {
            _ if text.eq_ignore_ascii_case(b"true") => Some(Self::Truth(true)),
            _ if text.eq_ignore_ascii_case(b"false") => Some(Self::Truth(false)),
            _ if text.len() == 36 && text[8] == b'-' => uuid(text).map(Self::Uuid),
            [b'0'..=b'9', _, _, _, b'-', _, _, b'-', _, _, ..] => {
                instant(str::from_utf8(text).ok()?).map(Self::Instant)
            }
            [b'0'..=b'9', _, b':', _, _, b':', _, _, ..] => {
                str::from_utf8(text).ok()?.parse().ok().map(Self::TimeOfDay)
            }
            _ => decimal(text).map(Self::Decimal),
        }
    }

    pub fn to_text(self) -> String {
        match self {
            Self::Truth(truth) => u8::from(truth).to_string(),
            Self::Instant(time) if time.time() == NaiveTime::MIN => time.date().to_string(),
            Self::Instant(time) => time.to_string(),
            Self::TimeOfDay(time) => time.to_string(),
            Self::Uuid(bits) => {
                let mut text = format!("{bits:032x}");
                [20, 16, 12, 8].into_iter().for_each(|at| text.insert(at, '-'));
                text
            }
            Self::Decimal(x) => x.to_string(),
        }
    }

    /// For a date or a time, its seconds since 1970 or since midnight.
    pub fn seconds(self) -> Option<f64> {
        let (whole, nanos) = match self {
            Self::Instant(time) => (time.and_utc().timestamp(), time.nanosecond()),
            Self::TimeOfDay(time) => (time.num_seconds_from_midnight().into(), time.nanosecond()),
            _ => return None,
        };
        Some(whole as f64 + f64::from(nanos) * 1e-9)
    }
}

/// The canonical spelling of `text`, which for most texts is the text itself.
#[inline]
pub(crate) fn canonical(text: &[u8]) -> Cow<'_, [u8]> {
    match TypedValue::parse(text) {
        Some(TypedValue::Truth(truth)) => Cow::Borrowed(if truth { b"1" } else { b"0" }),
        Some(typed) => Cow::Owned(typed.to_text().into_bytes()),
        None => Cow::Borrowed(text),
    }
}

fn uuid(text: &[u8]) -> Option<u128> {
    text.iter().enumerate().try_fold(0, |bits: u128, (at, byte)| match at {
        8 | 13 | 18 | 23 => (*byte == b'-').then_some(bits),
        _ => Some(bits << 4 | u128::from(char::from(*byte).to_digit(16)?)),
    })
}

/// An ISO 8601 date, with or without a time and a zone.
fn instant(text: &str) -> Option<NaiveDateTime> {
    let (date, rest) = text.split_at_checked(10)?;
    let date: NaiveDate = date.parse().ok()?;
    if rest.is_empty() {
        return Some(date.into());
    }
    let rest = rest.strip_prefix(['T', ' '])?;
    let (time, zone) = rest.split_at(rest.find(['Z', 'U', '+', '-']).unwrap_or(rest.len()));
    let local = date.and_time(time.trim_end().parse().ok()?);
    if matches!(zone, "" | "Z" | "UTC") {
        return Some(local);
    }
    // `%#z` takes `+01`, `+0100` and `+01:00`.
    let offset: FixedOffset =
        *DateTime::parse_from_str(&format!("2000-01-01 00:00 {zone}"), "%F %R %#z").ok()?.offset();
    local.checked_sub_offset(offset)
}

/// Parses a decimal only if a float holds it exactly enough that two long codes cannot collide.
fn decimal(text: &[u8]) -> Option<f64> {
    let has_exponent = matches!(text, [.., b'e' | b'E', b'+' | b'-', _, _]);
    let point = memchr::memchr(b'.', text).filter(|point| is_integer(&text[..*point]));
    if is_rounded_id(text) || !(has_exponent || (point.is_some() && text.len() <= 16)) {
        return None;
    }
    fast_float2::parse(text).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_value_agree() {
        for (wanted, texts) in [
            ("1", &["True", "true", "TRUE", "1", "1.000000000000000000e+00"][..]),
            ("0", &["False", "0"]),
            ("0.5", &["0.50", "5e-01", "5.000000000000000000e-01"]),
            ("2024-03-01", &["2024-03-01", "2024-03-01 00:00:00", "2024-02-29T19:00:00-05:00"]),
            (
                "2024-03-01 12:30:00",
                &[
                    "2024-03-01T12:30:00.000Z",
                    "2024-03-01 12:30",
                    "2024-03-01 12:30:00 UTC",
                    "2024-03-01 13:30:00+01",
                    "2024-03-01T18:00:00.000000+0530",
                ],
            ),
            ("2024-03-01 12:30:00.250", &["2024-03-01 12:30:00.25", "2024-03-01T12:30:00.250000"]),
            ("08:05:00", &["08:05:00.000000"]),
            ("0a1b2c3d-0000-4000-8000-00000000000f", &["0A1B2C3D-0000-4000-8000-00000000000F"]),
        ] {
            for text in texts {
                assert_eq!(canonical(text.as_bytes()), wanted.as_bytes(), "{text}");
            }
        }
    }

    #[test]
    fn other_texts_stay() {
        let long = "12345678901234567.25";
        for text in ["007", "12e45", "1.2.3", "2024-13-01", "2024-03-01x", "t", "1.53e+19", long] {
            assert_eq!(canonical(text.as_bytes()), text.as_bytes());
        }
    }
}
