//! Process groups over threads, MPI and NCCL. Applications depend on `oxteam`, never on this crate.
//!
//! A transport only carries messages to a rank's mailbox, and every collective is built on that.
//! Each starts with a handshake, in which every rank tells every other what it was called with.
//! So all ranks see any disagreement, and a timeout can name the rank that is missing. Sums take
//! the ranks in the same order on every transport.

mod array;
mod bytes;
mod error;
mod launcher;

mod transport;

mod nccl;

mod group;

mod cluster;

pub use self::array::{Array, Element, ElementType, Reduce};
pub use self::bytes::Bytes;
pub use self::cluster::Cluster;
pub use self::group::{Channel, Group, GroupOptions, Sum, Task, Traffic};
pub use self::launcher::{Launch, allowed_cores};
pub use self::nccl::{LocalCommunicators, probe_nccl};
pub use self::transport::probe_mpi;
