//! File lists, formats and readers: files in, numbered batches out, in one canonical order.
//! Applications depend on `oxteam`, never on this crate.

#![forbid(unsafe_code)]

mod bad_rows;
mod blocks;
mod cursor;
mod dataset;
mod desc;
mod field;
mod files;
mod format;
mod memory;
mod number;
mod rows;
mod schema;

pub use dataset::{BatchReader, Dataset, Pass, Source};
pub use desc::{DatasetDesc, Format, OnBadRow, SlotDesc, SlotType, Width};
pub use field::category_id;
pub use rows::{Reader, Row};
pub use schema::Schema;
