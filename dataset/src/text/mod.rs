//! How one value is written as text: numbers, ids, dates, lists and missing values.

mod canonical;
mod number;
mod spelling;

pub(crate) use self::canonical::{TypedValue, canonical};
#[cfg(target_arch = "x86_64")]
pub(crate) use self::number::POWERS_OF_TEN;
pub(crate) use self::number::{WINDOW, leading_float, leading_id};
pub(crate) use self::spelling::*;
