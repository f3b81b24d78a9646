//! How one value is written as text: numbers, ids, dates, lists and missing values.

mod canonical;
mod number;
mod spelling;

pub(crate) use self::canonical::{TypedValue, canonical};
pub(crate) use self::number::{POWERS_OF_TEN, WINDOW, leading_float, leading_id};
pub(crate) use self::spelling::*;
