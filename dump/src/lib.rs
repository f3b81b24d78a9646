//! Dumps, which are text files of per-row values: formatting, writing, reading and comparing them.
//! Applications depend on `oxteam`, never on this crate.

#![cfg_attr(not(test), forbid(unsafe_code))]

mod desc;
mod marker;

mod format;
mod read;

mod diff;
mod write;

pub use desc::{DumpDesc, DumpEpochs, DumpFormat, DumpSample};
pub use diff::{DumpDifference, assert_dump_matches, check_dump_matches, diff_dumps};
pub use format::{Chunk, LineFormat};
pub use marker::{PartState, new_run_id};
pub use read::{DumpField, DumpLine, DumpReader, read_dump, read_dump_params, read_dump_until};
pub use write::{Destination, Dump, FolderClaim, Ranks};
