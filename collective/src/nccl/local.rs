//! NCCL between the GPUs of one process.

use std::time::Duration;

use oxteam_base::{Cancel, Result};
use oxteam_cuda::NoDeviceWaits;
use parking_lot::Mutex;

use super::{Communicator, Operation, Turn, UniqueId, Watchdog, api};
use crate::array::ElementType;

/// A communicator for each of several GPUs, all driven by one thread.
pub struct LocalCommunicators {
    communicators: Mutex<Vec<Communicator>>,
    ascending_gpus: Vec<usize>,
    timeout: Duration,
}

impl LocalCommunicators {
    /// Connects these GPUs, which are then known by their positions in the list.
    pub fn new(gpus: &[usize], timeout: Duration) -> Result<Self> {
        let all = gpus.iter().map(|gpu| Communicator::unconnected(*gpu, timeout));
        let (communicators, mut ascending_gpus) = (all.collect::<Result<_>>()?, gpus.to_vec());
        ascending_gpus.sort_unstable();
        let this = Self { communicators: Mutex::new(communicators), ascending_gpus, timeout };
        this.in_turn("the connecting of this process's GPUs", None, |all, watchdog| {
            Communicator::connect(
                all.iter_mut().enumerate(),
                UniqueId::new()?,
                gpus.len(),
                watchdog,
            )
        })?;
        Ok(this)
    }

    /// Makes copies of this many floats to the first GPU, and waits for them. Each of `copies` is
    /// the source's GPU, the source's address, and the target's address.
    pub fn gather(
        &self,
        copies: &[(usize, u64, u64)],
        floats: usize,
        cancel: &Cancel,
    ) -> Result<()> {
        self.in_turn("the gathering of gradients", Some(cancel), |all, watchdog| {
            let (_in_flight, bytes, none) = (NoDeviceWaits::begin(), 4 * floats, (0, 0));
            let queued = api::nccl()?.grouped(|| {
                copies.iter().try_for_each(|&(gpu, from, to)| {
                    all[gpu].queue(Operation::Send(0), ElementType::F32, (from, bytes), none)?;
                    all[0].queue(Operation::Receive(gpu), ElementType::F32, none, (to, bytes))
                })
            });
            Communicator::finish(all.iter_mut(), queued, watchdog)
        })
    }

    fn in_turn(
        &self,
        what: &str,
        cancel: Option<&Cancel>,
        work: impl FnOnce(&mut [Communicator], &Watchdog) -> Result<()>,
    ) -> Result<()> {
        let waiting_in = &|| what.to_owned();
        let watchdog = Watchdog { timeout: self.timeout, cancel, endpoint: None, waiting_in };
        let turns = self.ascending_gpus.iter().map(|gpu| Turn::take(*gpu, &watchdog));
        let _turns: Vec<Turn> = turns.collect::<Result<_>>()?;
        work(&mut self.communicators.lock(), &watchdog)
    }
}

impl Drop for LocalCommunicators {
    fn drop(&mut self) {
        Communicator::close(self.communicators.get_mut());
    }
}
