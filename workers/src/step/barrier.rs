//! A barrier that workers can leave, and that cancellation opens.

use oxteam_base::{Cancel, Monitor, Result};

struct Round {
    number: u64,
    members: usize,
    arrived: usize,
}

impl Round {
    fn open_if_full(&mut self) {
        if self.arrived == self.members {
            (self.number, self.arrived) = (self.number + 1, 0);
        }
    }
}

pub(crate) struct Barrier(Monitor<Round>);

impl Barrier {
    pub fn new(members: usize, cancel: &Cancel) -> Self {
        Self(Monitor::new(Round { number: 0, members, arrived: 0 }, cancel))
    }

    /// Waits until every member has arrived or left.
    pub fn meet(&self) -> Result<()> {
        let joined = self.0.update(|round| {
            let joined = round.number;
            round.arrived += 1;
            round.open_if_full();
            joined
        });
        self.0.wait_until(|round| round.number != joined).map(drop)
    }

    /// From now on, the others do not wait for this member.
    pub fn leave(&self) {
        self.0.update(|round| {
            round.members -= 1;
            round.open_if_full();
        });
    }
}
