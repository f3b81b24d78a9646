//! Rounds: the batches of one rank that fetch their rows and send their gradients together.
//!
//! A round is read ahead, so that its ids travel while the round before it computes. Each of its
//! phases is a list of jobs, by batch or by route, which the rank's workers share. However many
//! workers a rank has, it sends each other rank one message in a phase.

mod message;
mod team;

use oxteam_base::Result;
use oxteam_collective::Channel;
use oxteam_engine::{BatchIds, Combine, Gradients, LoadedBatch, MergedIds, Routes};
use parking_lot::{Mutex, RwLock};

pub(crate) use self::message::{Header, Message, Outbox};
pub(crate) use self::team::Team;
use crate::context::WorkerContext;
use crate::step::{BatchState, Phase, WorkerStep};

/// A table has no more stripes than this.
const MOST_LANES: usize = 32;

/// Routes that give each worker a job, even on the rank that has `most_workers`.
pub(crate) fn routes(ranks: usize, most_workers: usize) -> Routes {
    Routes { ranks, lanes: most_workers.div_ceil(ranks).next_power_of_two().min(MOST_LANES) }
}

/// One batch of a round.
pub(crate) struct Member {
    number: u64,
    rows: usize,
    loaded: Mutex<LoadedBatch>,
    ids: BatchIds,
}

pub(crate) struct Round {
    routes: Routes,
    /// The number of the rank whose round it is.
    rank: usize,
    pub header: Header,
    /// Its batches in their order, once it is closed.
    pub members: Vec<Member>,
    /// Their gradients, for which only the round that computes has memory.
    pub gradients: Vec<RwLock<Gradients>>,
    /// The batches that have been read so far, and the memory of earlier ones.
    read: Mutex<Vec<Member>>,
    spare: Mutex<Vec<Member>>,
    merged: Vec<RwLock<MergedIds>>,
    outbox: Outbox,
    /// Each owner's rows, once they have arrived.
    pub answers: Vec<Message>,
}

impl Round {
    pub fn new(routes: Routes, rank: usize) -> Self {
        let (header, members, gradients, read, spare, answers) = Default::default();
        let merged = (0..routes.count()).map(|_| RwLock::default()).collect();
        Self {
            routes,
            rank,
            header,
            members,
            gradients,
            read,
            spare,
            merged,
            outbox: Outbox::new(routes),
            answers,
        }
    }

    /// Makes the second round, which has been read, the one that computes.
    pub fn rotate(rounds: &mut [Self; 2]) {
        rounds.reverse();
        let [current, last] = rounds;
        current.gradients = std::mem::take(&mut last.gradients);
        let count = current.gradients.len().max(current.members.len());
        current.gradients.resize_with(count, RwLock::default);
    }

    /// Starts it afresh, with no batches.
    pub fn open(&mut self, header: Header) {
        self.spare.get_mut().append(&mut self.members);
        self.answers.clear();
        self.header = header;
    }

    /// Reads the segment's next batch into it, if there is one.
    pub fn read(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        let mut member = self.spare.lock().pop().unwrap_or_else(|| {
            let (number, rows, ids) = Default::default();
            Member { number, rows, loaded: LoadedBatch::new(step.scope.plan()).into(), ids }
        });
        let (loaded, ids) = (member.loaded.get_mut(), &mut member.ids);
        if !step.read_ahead(loaded)? {
            self.spare.lock().push(member);
            return Ok(());
        }
        step.totals.rows_used += loaded.sampled_out as u64;
        step.timed(Phase::Pull, |step| step.scope.split_ids_ahead(loaded, self.routes, ids));
        (member.number, member.rows) = (loaded.batch().number, loaded.batch().rows());
        self.read.lock().push(member);
        Ok(())
    }

    /// Ends the reading.
    pub fn close(&mut self) {
        self.members.append(self.read.get_mut());
        self.members.sort_unstable_by_key(|member| member.number);
        self.header.rows = self.members.iter().map(|member| member.rows).sum();
        self.header.batches = self.members.iter().filter(|member| member.rows > 0).count();
    }

    /// The route of a job. Each rank starts with the next, so that none gets all first messages.
    pub fn route(&self, job: usize) -> usize {
        (job + (self.rank + 1) * self.routes.lanes) % self.routes.count()
    }

    /// Merges the ids of one route, and sends the request that this completes.
    pub fn request(
        &self,
        step: &mut WorkerStep<'_>,
        job: usize,
        (channel, tag): (&Channel, u64),
    ) -> Result<()> {
        let (route, ids) = (self.route(job), Vec::from_iter(self.members.iter().map(|it| &it.ids)));
        let message = step.timed(Phase::Pull, |step| {
            let words = step.scope.merge_ids(route, &ids, &mut self.merged[route].write());
            self.outbox.put(route, self.header, words)
        });
        message.map_or(Ok(()), |(rank, message)| channel.post(rank, [tag, 0], message.0))
    }

    /// Takes a batch through the model, and keeps its gradients unless its loss is not finite.
    /// The batch stays in the worker's scope for the hooks.
    pub fn compute(&self, context: &mut WorkerContext<'_>, index: usize) -> Result<()> {
        let (member, lanes) = (&self.members[index], self.routes.lanes);
        context.step.timed(Phase::Pull, |WorkerStep { scope, .. }| {
            scope.take_over(&mut member.loaded.lock())?;
            for (route, merged) in self.merged.iter().enumerate() {
                let answer = self.answers[route / lanes].section(route % lanes);
                scope.accept_rows(&merged.read(), answer, (index, &member.ids));
            }
            Result::<()>::Ok(())
        })?;
        context.step.state = BatchState::Read;
        context.pull()?;
        context.compute()?;
        let gradients = &mut *self.gradients[index].write();
        context.step.timed(Phase::Apply, |step| step.scope.export_gradients(gradients, true))?;
        context.step.synchronize()
    }

    /// Sums the gradients of one route, and sends the message that this completes. A lane's section
    /// has its share of the mean of so many `dense` gradients, and then those of the tables.
    pub fn push(
        &self,
        step: &mut WorkerStep<'_>,
        job: usize,
        (dense, how): (usize, Combine),
        (channel, tag): (&Channel, u64),
    ) -> Result<()> {
        let route = self.route(job);
        let message = step.timed(Phase::Apply, |step| {
            let (share, mut batches) = (self.routes.share(route, dense), Vec::new());
            let guards = Vec::from_iter(self.gradients.iter().map(RwLock::read));
            let mut mean = vec![0.0; share.len()];
            for (member, gradients) in self.members.iter().zip(&guards) {
                let weight = member.rows as f32 / self.header.rows.max(1) as f32;
                gradients.add_dense(share.clone(), weight, &mut mean);
                batches.push((
                    &member.ids,
                    &**gradients,
                    if how == Combine::AsOne { weight } else { 1.0 },
                ));
            }
            let mut words = Vec::from_iter(mean.into_iter().map(f32::to_bits));
            step.scope.sum_gradients(&self.merged[route].read(), &batches, &mut words);
            self.outbox.put(route, self.header, words)
        });
        message.map_or(Ok(()), |(rank, message)| channel.post(rank, [tag, 0], message.0))
    }
}

/// The floats that `words` hold.
pub(crate) fn floats(words: &[u32]) -> impl Iterator<Item = f32> {
    words.iter().copied().map(f32::from_bits)
}
