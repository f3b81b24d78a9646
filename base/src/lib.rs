//! What every oxteam crate shares: host tensors and batches, errors and cancellation, and file
//! and pipe streams. Applications depend on `oxteam`, never on this crate.

mod debug;
mod error;
mod tensor;
mod timed_mutex;

mod batch;
mod cancel;
pub mod history;
pub mod names;
mod pages;

pub mod config;
mod supervisor;

mod ordered_map;
mod pool;

pub mod stream;

pub use batch::{Batch, Origin, Rule, Slot, Texts, Transform};
pub use cancel::{Cancel, Monitor, Subscription};
pub use error::{Error, ErrorKind, IoContext, Result};
pub use ordered_map::OrderedMap;
pub use pages::{GrowingPages, Pages, prefer_huge_pages};
pub use pool::Pool;
pub use supervisor::{Threads, catch_panic, cores, run_scoped};
pub use tensor::{Dtype, Tensor, ValueType};
pub use timed_mutex::{TimedGuard, TimedMutex};

/// Scrambles 64 bits so that neighbouring inputs give unrelated outputs (SplitMix64's finaliser).
/// Initial weights and dump samples derive from it, so it must never change.
#[inline]
pub fn mix64(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}
