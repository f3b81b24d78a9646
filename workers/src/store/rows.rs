//! How single batches fetch rows of sharded tables from other ranks.
//!
//! Each rank has at most one batch in each position of a step. The workers that hold one position
//! on all ranks ask each other for rows and serve each other, so there is no server thread. A rank
//! with no batch in a position still serves it. The epoch ends at the first step that starts with
//! no batch on any rank.

use oxteam_base::Result;
use oxteam_collective::Bytes;
use oxteam_engine::{Gradients, MergedIds, Routes};

use super::{Assignment, Contribution, Next, Sharded};
use crate::step::{Phase, Position, WorkerStep};

// A request has a word of these flags, a word for the batch's number of rows, and then the ids.
const HAS_BATCH: u32 = 1;
const WANTS_PAUSE: u32 = 2;

fn any_has(requests: &[Bytes], flag: u32) -> bool {
    requests.iter().any(|request| request.view::<u32>()[0] & flag != 0)
}

/// Only the first position of a step asks for a pause.
fn pause_flag(step: &WorkerStep<'_>, position: Position) -> u32 {
    if position.index == 0 && (step.stage.segment.wants_pause)() { WANTS_PAUSE } else { 0 }
}

/// Requests are matched by step and position, and rows and gradients by update and position.
fn request_tag(position: Position) -> [u64; 2] {
    [position.step, position.index as u64]
}

impl Sharded {
    /// The tag of the current batch's rows and gradients.
    pub fn tag_of_batch(&self, step: &WorkerStep<'_>) -> [u64; 2] {
        let segment = &step.stage.segment;
        let position = segment.position(step.batch_number());
        [segment.size.update_of(position.step, self.rank), position.index as u64]
    }

    /// Sends each rank the ids that the current batch needs from it.
    pub fn request(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        let position = step.stage.segment.position(step.batch_number());
        let header = [HAS_BATCH | pause_flag(step, position), step.scope.rows() as u32];
        let requests = step.timed(Phase::Pull, |WorkerStep { scope, outgoing, .. }| {
            scope.split_ids(Routes { ranks: self.ranks, lanes: 1 }, &mut outgoing.ids);
            outgoing.requests.resize_with(self.ranks, MergedIds::default);
            let to_owner = |(owner, merged)| scope.merge_ids(owner, &[&outgoing.ids], merged);
            Vec::from_iter(outgoing.requests.iter_mut().enumerate().map(to_owner))
        });
        for (owner, ids) in requests.iter().enumerate() {
            self.channels.requests.post(
                owner,
                request_tag(position),
                [&header[..], ids].concat().into(),
            )?;
        }
        Ok(())
    }

    /// Tells all ranks that this one has no batch in `position`, and returns their requests.
    fn request_nothing(&self, step: &mut WorkerStep<'_>, position: Position) -> Result<Vec<Bytes>> {
        let header = Bytes::from(vec![pause_flag(step, position), 0]);
        for rank in 0..self.ranks {
            self.channels.requests.post(rank, request_tag(position), header.clone())?;
        }
        self.await_requests(step, position)
    }

    fn await_requests(&self, step: &mut WorkerStep<'_>, position: Position) -> Result<Vec<Bytes>> {
        let requests =
            step.wait(Phase::WaitForRanks, || self.channels.requests.take(request_tag(position)))?;
        if any_has(&requests, WANTS_PAUSE) {
            step.stage.segment.pause_after(position.step);
        }
        Ok(requests)
    }

    /// Takes on the next position after this rank's `batches`, unless the segment ends there.
    pub fn next_idle(&self, step: &mut WorkerStep<'_>, batches: u64) -> Result<Next> {
        // The lock is held until the requests have arrived, so that no worker goes beyond the end.
        let mut next = step.wait(Phase::WaitForWorkers, || self.next_idle.lock());
        let segment = &step.stage.segment;
        let batch = next.max(batches).max(segment.first_step * segment.own_batches);
        if segment.ends_before(batch) {
            return Ok(Next::End(segment.end() * segment.own_batches));
        }
        let position = segment.position(batch);
        let requests = self.request_nothing(step, position)?;
        *next = batch + 1;
        if position.index == 0 && !any_has(&requests, HAS_BATCH) {
            segment.end_epoch_at(position.step);
            return Ok(Next::End(batch));
        }
        Ok(Next::Work(Assignment { batch, is_idle: true, requests }))
    }

    /// See [`ParameterStore::serve`](super::ParameterStore::serve).
    pub fn serve(
        &self,
        step: &mut WorkerStep<'_>,
        assignment: &mut Assignment,
        update: u64,
        Contribution { parts, awaited }: &mut Contribution,
        spare: &dyn Fn() -> Gradients,
    ) -> Result<bool> {
        let segment = &step.stage.segment;
        let own = segment.position(assignment.batch);
        let is_due = |rank: usize| segment.size.update_of(own.step, rank) == update;
        if assignment.requests.is_empty() {
            assignment.requests = self.await_requests(step, own)?;
        }
        // Where a step's batches do not divide evenly, the lower ranks have one more position,
        // and the worker that holds this rank's last position serves that one too.
        let is_last = own.index as u64 + 1 == segment.own_batches;
        let positions = if is_last { self.positions - own.index } else { 1 };
        parts.resize_with(positions * self.ranks, spare);
        awaited.clear();
        for (index, parts) in (own.index..).zip(parts.chunks_mut(self.ranks)) {
            let (tag, is_extra) = ([update, index as u64], index > own.index);
            if is_extra {
                assignment.requests = self.request_nothing(step, Position { index, ..own })?;
            }
            let request_of =
                |rank| if is_due(rank) { assignment.requests[rank].view() } else { &[0, 0] };
            awaited.extend((0..self.ranks).map(|rank| request_of(rank)[0] & HAS_BATCH != 0));
            // This rank serves itself last, so that the others' rows travel meanwhile.
            for rank in (1..=self.ranks).map(|offset| (self.rank + offset) % self.ranks) {
                let (request, part) = (request_of(rank), &mut parts[rank]);
                part.reset(step.scope.plan(), request[1] as usize);
                if request[0] & HAS_BATCH != 0 {
                    let rows =
                        step.timed(Phase::Pull, |it| it.scope.server().serve(&request[2..], part))?;
                    self.channels.rows.post(rank, tag, rows.into())?;
                }
            }
            if step.stage.training && request_of(self.rank)[0] & HAS_BATCH == 0 {
                self.push_zeros(step, tag)?;
            }
        }
        Ok(is_due(self.rank))
    }

    /// Waits for the current batch's rows from their owners.
    pub fn receive(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        let tag = self.tag_of_batch(step);
        let answers = step.wait(Phase::WaitForRanks, || self.channels.rows.take(tag))?;
        for (owner, rows) in answers.iter().enumerate() {
            step.timed(Phase::Pull, |WorkerStep { scope, outgoing, .. }| {
                scope.accept_rows(&outgoing.requests[owner], rows.view(), (0, &outgoing.ids));
            });
        }
        Ok(())
    }
}
