//! Turns at a stage's threads.

use std::collections::BTreeSet;

use oxteam_base::{Cancel, Monitor};

/// Lets so many workers compute at once. The oldest batch goes first, so a backward half comes
/// before a new forward one, and the two alternate once the pipeline is full.
pub(crate) struct Gate(Monitor<State>);

struct State {
    free: usize,
    /// Batches, and their workers.
    queue: BTreeSet<(u64, usize)>,
}

impl State {
    fn admits(&self, ticket: (u64, usize)) -> bool {
        self.queue.iter().take(self.free).any(|waiting| *waiting == ticket)
    }
}

impl Gate {
    pub fn new(threads: usize, cancel: &Cancel) -> Self {
        Self(Monitor::new(State { free: threads, queue: BTreeSet::new() }, cancel))
    }

    /// After a cancellation it is open to all, who then fail at their next wait.
    pub fn enter(&self, batch: u64, worker: usize) {
        let ticket = (batch, worker);
        let Ok(mut state) = self.0.wait_until(|_| true) else { return };
        state.queue.insert(ticket);
        drop(state);
        if let Ok(mut state) = self.0.wait_until(|state| state.admits(ticket)) {
            state.queue.remove(&ticket);
            state.free -= 1;
        }
    }

    pub fn leave(&self) {
        self.0.update(|state| state.free += 1);
    }
}
