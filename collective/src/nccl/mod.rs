//! NCCL, for data in GPU memory. The ranks agree on each call over host memory first.

mod api;
mod communicator;
mod local;
mod turn;

use std::time::{Duration, Instant};

use oxteam_base::{Cancel, Result};

pub use self::api::probe_nccl;
pub(crate) use self::api::{SHARED_GPU, UniqueId};
pub(crate) use self::communicator::{Communicator, Operation};
pub use self::local::LocalCommunicators;
pub(crate) use self::turn::Turn;
use crate::error::collective_error;
use crate::transport::Endpoint;

/// Ends a wait for NCCL at a timeout, on cancellation, or when another rank has failed.
pub(crate) struct Watchdog<'a> {
    pub timeout: Duration,
    pub cancel: Option<&'a Cancel>,
    pub endpoint: Option<&'a Endpoint>,
    /// Names the call, for the error at the timeout.
    pub waiting_in: &'a dyn Fn() -> String,
}

impl Watchdog<'_> {
    /// Sleeps for a moment, or fails if a wait that began at `started` must end.
    fn pause(&self, started: Instant) -> Result<()> {
        let waited = started.elapsed();
        self.cancel.map_or(Ok(()), Cancel::check)?;
        self.endpoint.map_or(Ok(()), Endpoint::check)?;
        if waited < self.timeout {
            std::thread::sleep((waited / 50).min(Duration::from_millis(10)));
            return Ok(());
        }
        let rank = self.endpoint.map_or(0, |endpoint| endpoint.rank);
        let (seconds, what) = (self.timeout.as_secs_f64(), (self.waiting_in)());
        Err(collective_error(format!(
            "rank {rank} has waited {seconds} s for NCCL in {what}; NCCL_DEBUG=INFO says more"
        )))
    }
}
