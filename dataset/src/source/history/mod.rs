//! Users' histories, built from a log of events, and the batches that are made from them.
//!
//! The log is parsed once. Its events are sorted by user and time, and kept in temporary files, so
//! only the catalogue of items has to fit in memory.

mod batches;
mod catalogue;
mod columns;
mod events;
mod examples;
mod given;
mod sorter;
mod spool;
mod vectors;

pub(crate) use self::batches::{CatalogueSource, HistoryBuffers, HistorySource};
pub use self::catalogue::Catalogue;
pub(crate) use self::events::EventLog;
pub use self::examples::{Examples, Past};
pub(crate) use self::examples::{Histories, Split};
pub use self::given::GivenHistories;
