//! One NCCL call at a time on each GPU.
//!
//! Calls of two communicators can deadlock unless every GPU that they share runs them in the same
//! order. So a call starts only once it has the turn on all its GPUs. Turns are waited for in
//! ascending order of rank and GPU, which cannot deadlock.

use std::time::Instant;

use oxteam_base::Result;
use parking_lot::Mutex;

use super::Watchdog;

/// The GPUs whose turn is taken. All groups of the process share its GPUs, and so this list.
static TAKEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// The right to make NCCL calls on a GPU.
pub(crate) struct Turn(usize);

impl Turn {
    pub fn try_take(gpu: usize) -> Option<Self> {
        let mut taken = TAKEN.lock();
        (!taken.contains(&gpu)).then(|| {
            taken.push(gpu);
            Self(gpu)
        })
    }

    pub fn take(gpu: usize, watchdog: &Watchdog) -> Result<Self> {
        let started = Instant::now();
        loop {
            match Self::try_take(gpu) {
                Some(turn) => return Ok(turn),
                None => watchdog.pause(started)?,
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        TAKEN.lock().retain(|gpu| *gpu != self.0);
    }
}
