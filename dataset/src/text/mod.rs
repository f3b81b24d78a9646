//! How one value is written as text: numbers, ids, dates, lists and missing values.

mod canonical;
mod heading;
mod number;
mod spelling;
mod time;

pub(crate) use self::canonical::{TypedValue, canonical};
pub(crate) use self::heading::Heading;
#[cfg(target_arch = "x86_64")]
pub(crate) use self::number::POWERS_OF_TEN;
pub(crate) use self::number::{WINDOW, leading_float, leading_id};
pub(crate) use self::spelling::*;
pub(crate) use self::time::{MICROS, TimeFormat, Zone, iso_time};
