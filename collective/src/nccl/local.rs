//! NCCL between the GPUs of one process.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::time::Duration;

use oxteam_base::{Cancel, Result};
use parking_lot::Mutex;

use super::communicator::Communicator;
use super::{Operation, Watchdog, api};
use crate::array::ElementType;

/// A communicator for each of several GPUs, all driven by one thread.
pub struct LocalCommunicators {
    communicators: Mutex<Vec<Communicator>>,
    timeout: Duration,
}

impl LocalCommunicators {
    /// Connects these GPUs, which are then known by their positions in the list.
    pub fn new(gpus: &[usize], timeout: Duration) -> Result<Self> {
        let mut communicators: Vec<_> =
            gpus.iter().map(|gpu| Communicator::unconnected(*gpu)).collect::<Result<_>>()?;
        let (nccl, mut comms) = (api::nccl()?, vec![null_mut(); gpus.len()]);
        let gpus: Vec<_> = gpus.iter().map(|gpu| *gpu as c_int).collect();
        // SAFETY: it reads a number and writes a handle for each GPU.
        let code = unsafe { (nccl.init_all)(comms.as_mut_ptr(), gpus.len() as _, gpus.as_ptr()) };
        nccl.check(code, "connect the GPUs")?;
        for (communicator, comm) in communicators.iter_mut().zip(comms) {
            communicator.raw = comm;
        }
        Ok(Self { communicators: Mutex::new(communicators), timeout })
    }

    /// Makes copies of this many floats to the first GPU, and waits for them. Each of `copies` is
    /// the source's GPU, the source's address, and the target's address.
    pub fn gather(
        &self,
        copies: &[(usize, u64, u64)],
        floats: usize,
        cancel: &Cancel,
    ) -> Result<()> {
        let (mut all, bytes, none) = (self.communicators.lock(), 4 * floats, (0, 0));
        api::nccl()?.grouped(|| {
            copies.iter().try_for_each(|&(gpu, from, to)| {
                all[gpu].queue(Operation::Send(0), ElementType::F32, (from, bytes), none)?;
                all[0].queue(Operation::Receive(gpu), ElementType::F32, none, (to, bytes))
            })
        })?;
        let waiting_in = &|| "the gathering of gradients".to_owned();
        let watchdog =
            Watchdog { timeout: self.timeout, cancel: Some(cancel), endpoint: None, waiting_in };
        // Each is waited for even after a failure, so that none goes on using its memory.
        all.iter_mut().map(|communicator| communicator.wait(&watchdog)).fold(Ok(()), Result::and)
    }
}
