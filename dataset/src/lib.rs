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

mod features;
mod files;
mod profile;

mod bad_rows;

mod order;

mod source;

mod dataset;
mod detect;
pub mod testing;

mod joins;

mod infer;
mod vectors;

pub use bad_rows::{Rejects, Tally};
pub use dataset::{
    BatchReader, Dataset, HoldoutBy, LatestCatalogue, Pass, PassState, Pasts, Preload, Settings,
    Shuffles, Source,
};
pub use features::{KeyCounts, RowParser};
pub use files::{
    Data, Fingerprint, Fingerprinter, Period, PeriodFolders, compare_periods, is_written_like,
    missing_periods, stamp_files,
};
pub use infer::{ColumnType, Hints, InferredDataset, LogHints, LogSize, Task};
pub use joins::{JoinLoader, resolve_joins};
pub use order::{BatchShard, Exchange, HoldoutSplit, Part, Ranks};
pub use parse::{Column, Columns, DataFrame, Given, Input, InputKind, Row, RowEnds, Values};
pub use profile::{InputCheck, InputProfile, Observer, SlotCheck};
pub use schema::{
    DatasetDesc, Format, HistoryDesc, HistoryTask, JoinDesc, Keep, OnBadRow, Schema, Shard,
    Shuffle, SideTable, SlotDesc, SlotType, Spelling, TextColumn, TimePart, Width, category_id,
};
pub use source::Reader;
pub use source::history::{Catalogue, GivenHistories, Past};
pub use source::stream::{RowStream, read_ahead_bytes};
pub use vectors::VectorFiles;
