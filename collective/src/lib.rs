//! Process groups over threads, MPI and NCCL. Applications depend on `oxteam`, never on this crate.
//!
//! A transport only carries messages to a rank's mailbox. Every collective is built on that here,
//! and starts with a message from each rank to each other that says what it was called with. So
//! all ranks see any disagreement, a stall has a name, and sums have one order on every transport.

mod array;
mod bytes;
mod calls;
mod channel;
mod cluster;
mod collectives;
mod group;
mod launcher;
mod mailbox;
mod mpi;
mod nccl;
mod pairs;
mod task;

pub use array::{Array, Element, ElementType, Reduce};
pub use bytes::Bytes;
pub use channel::{Channel, Sum, Traffic};
pub use cluster::{Cluster, GroupOptions};
pub use group::Group;
pub use launcher::{Launch, allowed_cores};
pub use mpi::probe_mpi;
pub use nccl::{GpuLinks, probe_nccl};
pub use task::Task;

use oxteam_base::{Error, ErrorKind};

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Collective, message)
}
