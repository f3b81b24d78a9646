//! Reads a dataset's files and gives numbered batches, in an order that no thread count changes.
//! Applications depend on `oxteam`, never on this crate.
//!
//! The modules below are layers, lowest first. Each uses only those of earlier groups.

#![forbid(unsafe_code)]

mod error;
mod text;
mod warning;

mod schema;

mod parse;

mod files;
mod profile;

mod bad_rows;

mod order;

mod source;

mod dataset;
mod infer;
pub mod testing;

pub use bad_rows::{Rejects, Tally};
pub use dataset::{BatchReader, Dataset, Pass, PassState, Preload, Settings, Shuffles, Source};
pub use files::{Fingerprint, Fingerprinter};
pub use infer::{ColumnType, Hints, InferredDataset, Task};
pub use order::{BatchShard, Exchange, Part, Ranks};
pub use parse::Row;
pub use profile::{InputCheck, InputProfile, Observer, SlotCheck};
pub use schema::{
    DatasetDesc, Format, OnBadRow, Schema, Shard, Shuffle, SlotDesc, SlotType, Spelling,
    TextColumn, Width, category_id,
};
pub use source::Reader;
pub use source::stream::read_ahead_bytes;
