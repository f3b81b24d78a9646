//! How the batches of several ranks meet, to fetch their rows of the sharded tables.
//!
//! A step has lanes, and each rank has at most one batch in each. The workers that hold a lane on
//! the ranks ask each other for rows and serve each other, while other workers do so in other lanes.
//! A rank that has no batch for a lane still serves it, as a ghost. The epoch ends at the first step
//! that starts with nothing but ghosts.

use oxteam_base::Result;
use oxteam_collective::{Bytes, Channel, Group};
use oxteam_engine::Gradients;
use parking_lot::Mutex;

use crate::WorkerContext;

/// A lane of a step.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub step: u64,
    pub lane: usize,
}

impl Place {
    pub fn key(self) -> [u64; 2] {
        [self.step, self.lane as u64]
    }
}

/// What a worker does next.
pub(super) enum Turn {
    /// It has read a batch, and asked for its rows.
    Batch(Place),
    /// It serves these requests. The number is that of the batch which this rank lacks.
    Ghost(Place, u64, Requests),
    /// No rank has a batch from this step on.
    End(u64),
}

/// Each rank's request: nothing from a ghost, and else the batch's rows and then its ids.
pub(super) struct Requests(Vec<Bytes>);

#[derive(Default)]
struct Ghosts {
    next: u64,
    end: Option<u64>,
}

pub(super) struct Lockstep {
    ranks: usize,
    /// The lanes of a step that this rank's own batches take, or one if they take none.
    pub own_lanes: usize,
    pub requests: Channel,
    pub rows: Channel,
    ghosts: Mutex<Ghosts>,
}

impl Lockstep {
    pub fn new(group: &Group, own_lanes: usize) -> Self {
        let (requests, rows) = (
            group.channel("the request for rows of step"),
            group.channel("the table rows of step"),
        );
        Self {
            ranks: group.size(),
            own_lanes: own_lanes.max(1),
            requests,
            rows,
            ghosts: Mutex::default(),
        }
    }

    pub fn next_turn(&self, context: &mut WorkerContext<'_>) -> Result<Turn> {
        let place_of = |batch: u64| Place {
            step: batch / self.own_lanes as u64,
            lane: (batch % self.own_lanes as u64) as usize,
        };
        if context.read()? {
            let place = place_of(context.batch_number());
            let mut requests = vec![vec![context.scope().rows() as u64]; self.ranks];
            context.pulling(|scope| scope.ask_for_rows(&mut requests));
            requests.into_iter().enumerate().try_for_each(|(owner, request)| {
                self.requests.post(owner, place.key(), request.into())
            })?;
            return Ok(Turn::Batch(place));
        }
        // One ghost at a time, so that none goes beyond the end.
        let mut ghosts = context.wait(|| self.ghosts.lock());
        if let Some(end) = ghosts.end {
            return Ok(Turn::End(end));
        }
        let batch = ghosts.next.max(context.batches());
        let (place, requests) = (place_of(batch), self.haunt(place_of(batch), context)?);
        ghosts.next = batch + 1;
        if place.lane == 0 && requests.0.iter().all(|request| request.is_empty()) {
            return Ok(Turn::End(*ghosts.end.insert(place.step)));
        }
        Ok(Turn::Ghost(place, batch, requests))
    }

    /// Says that this rank has no batch at `place`, and waits for the others' requests.
    pub fn haunt(&self, place: Place, context: &mut WorkerContext<'_>) -> Result<Requests> {
        (0..self.ranks)
            .try_for_each(|rank| self.requests.post(rank, place.key(), Bytes::default()))?;
        self.await_requests(place, context)
    }

    pub fn await_requests(
        &self,
        place: Place,
        context: &mut WorkerContext<'_>,
    ) -> Result<Requests> {
        context.wait_for_ranks(|| self.requests.take(place.key())).map(Requests)
    }

    /// Sends each rank its rows, and readies its entry of `parts` for their gradients. Returns
    /// whether each rank has a batch.
    pub fn serve(
        &self,
        place: Place,
        requests: &Requests,
        parts: &mut [Gradients],
        context: &mut WorkerContext<'_>,
    ) -> Result<Vec<bool>> {
        let own = context.rank();
        // This rank's own rows come last, so that the others' are under way meanwhile.
        for rank in (1..=self.ranks).map(|offset| (own + offset) % self.ranks) {
            let request: &[u64] = requests.0[rank].view();
            parts[rank]
                .reset(context.scope().plan(), request.first().map_or(0, |rows| *rows as usize));
            if let [_, ids @ ..] = request {
                self.rows.post(
                    rank,
                    place.key(),
                    context.pulling(|scope| scope.serve(ids, &mut parts[rank]))?.into(),
                )?;
            }
        }
        Ok(requests.0.iter().map(|request| !request.is_empty()).collect())
    }

    /// Takes the batch's rows from their owners, and the layers' parameters from this rank.
    pub fn pull(&self, place: Place, context: &mut WorkerContext<'_>) -> Result<()> {
        for (owner, rows) in
            context.wait_for_ranks(|| self.rows.take(place.key()))?.iter().enumerate()
        {
            context.pulling(|scope| scope.accept_rows(owner, rows.view()));
        }
        context.pull()
    }
}
