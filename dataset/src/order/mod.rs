//! The order of the rows, and which of them go to the hold-out and to each rank.

mod holdout;
mod permutation;
mod ranks;
mod shard;

pub(crate) use self::holdout::HeldOutLines;
pub use self::holdout::{HoldoutSplit, Part};
pub(crate) use self::permutation::{Permutation, derive_key};
pub(crate) use self::ranks::SAME_ORDER;
pub use self::ranks::{Exchange, Ranks};
pub use self::shard::BatchShard;
