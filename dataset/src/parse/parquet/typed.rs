//! Dates, times and UUIDs, which Parquet stores as counts and bytes.

use chrono::DateTime;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::data_type::{ByteArray, Int96};
use parquet::schema::types::ColumnDescriptor;

use crate::text::TypedValue;

const NANOS: i128 = 1_000_000_000;
const DAY: i128 = 86_400 * NANOS;

/// The unit and the origin of a column of dates or times.
#[derive(Clone, Copy)]
pub(crate) struct Ticks {
    pub nanos: i128,
    pub since_midnight: bool,
}

impl Ticks {
    pub fn of(leaf: &ColumnDescriptor) -> Option<Self> {
        let nanos = |unit: &TimeUnit| match unit {
            TimeUnit::MILLIS => 1_000_000,
            TimeUnit::MICROS => 1_000,
            TimeUnit::NANOS => 1,
        };
        // Older writers give only the converted type.
        let (nanos, since_midnight) = match (leaf.logical_type_ref(), leaf.converted_type()) {
            (Some(LogicalType::Timestamp(time)), _) => (nanos(&time.unit), false),
            (Some(LogicalType::Time(time)), _) => (nanos(&time.unit), true),
            (_, ConvertedType::DATE) => (DAY, false),
            (_, ConvertedType::TIMESTAMP_MILLIS) => (1_000_000, false),
            (_, ConvertedType::TIMESTAMP_MICROS) => (1_000, false),
            (_, ConvertedType::TIME_MILLIS) => (1_000_000, true),
            (_, ConvertedType::TIME_MICROS) => (1_000, true),
            _ => return None,
        };
        Some(Self { nanos, since_midnight })
    }

    /// The canonical text of a date or time. A count beyond the calendar's range stays a number.
    pub fn spell(self, count: i128) -> ByteArray {
        let nanos = count * self.nanos;
        let seconds = i64::try_from(nanos.div_euclid(NANOS)).ok();
        let time =
            seconds.and_then(|it| DateTime::from_timestamp(it, nanos.rem_euclid(NANOS) as u32));
        let typed = match time {
            Some(time) if self.since_midnight => Some(TypedValue::TimeOfDay(time.time())),
            time => time.map(|time| TypedValue::Instant(time.naive_utc())),
        };
        typed.map_or_else(|| count.to_string(), TypedValue::to_text).into_bytes().into()
    }
}

/// The legacy INT96 timestamp holds the nanoseconds within a day, and that day's Julian number.
pub(super) fn spell_int96(time: Int96) -> ByteArray {
    const JULIAN_1970: i128 = 2_440_588;
    let words = time.data();
    let within = i128::from(words[1]) << 32 | i128::from(words[0]);
    let days = i128::from(words[2].cast_signed()) - JULIAN_1970;
    Ticks { nanos: 1, since_midnight: false }.spell(days * DAY + within)
}

pub(crate) fn spell_uuid(bytes: ByteArray) -> ByteArray {
    match bytes.data().try_into() {
        Ok(bits) => TypedValue::Uuid(u128::from_be_bytes(bits)).to_text().into_bytes().into(),
        Err(_) => bytes,
    }
}
