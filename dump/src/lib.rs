//! Dumps: per-row values formatted on the workers, and a bounded channel to writer threads.
//! Applications depend on `oxteam`, never on this crate.

#![cfg_attr(not(test), forbid(unsafe_code))]

mod channel;
mod desc;
mod folder;
mod lines;
mod number;
mod parts;

pub use channel::Dump;
pub use desc::{DumpDesc, DumpEpochs, DumpFormat, DumpSample};
pub use folder::PartState;
pub use lines::{Chunk, LineFormat};
pub use parts::Ranks;
