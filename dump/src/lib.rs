//! Dumps: per-row values formatted on the workers, and a bounded channel to writer threads;
//! reading and comparing what they wrote.
//! Applications depend on `oxteam`, never on this crate.

#![cfg_attr(not(test), forbid(unsafe_code))]

mod channel;
mod desc;
mod diff;
mod folder;
mod lines;
mod marker;
mod number;
mod parts;
mod read;
mod regression;
mod remote;
mod takeover;

pub use channel::Dump;
pub use desc::{DumpDesc, DumpEpochs, DumpFormat, DumpSample};
pub use diff::{DumpDifference, diff_dumps};
pub use lines::{Chunk, LineFormat};
pub use marker::{PartState, new_run_id};
pub use parts::{Destination, Ranks};
pub use read::{DumpField, DumpLine, DumpReader};
pub use regression::assert_dump_matches;
