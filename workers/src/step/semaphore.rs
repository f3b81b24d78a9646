//! A semaphore that admits the oldest batch first.

use std::collections::BTreeSet;

use oxteam_base::{Cancel, Monitor};

/// Limits how many workers of a stage compute at once. As the oldest batch goes first, a backward
/// pass comes before a new forward pass, and the two alternate once the pipeline is full.
pub(crate) struct Semaphore(Monitor<State>);

struct State {
    free: usize,
    /// The waiting batches, each with its worker.
    queue: BTreeSet<(u64, usize)>,
}

impl Semaphore {
    pub fn new(threads: usize, cancel: &Cancel) -> Self {
        Self(Monitor::new(State { free: threads, queue: BTreeSet::new() }, cancel))
    }

    /// After a cancellation this returns at once, and the worker fails at its next wait.
    pub fn acquire(&self, batch: u64, worker: usize) {
        let ticket = (batch, worker);
        let Ok(mut state) = self.0.wait_until(|_| true) else { return };
        state.queue.insert(ticket);
        drop(state);
        let admits = |state: &State| state.queue.iter().take(state.free).any(|it| *it == ticket);
        if let Ok(mut state) = self.0.wait_until(admits) {
            state.queue.remove(&ticket);
            state.free -= 1;
        }
    }

    pub fn release(&self) {
        self.0.update(|state| state.free += 1);
    }
}
