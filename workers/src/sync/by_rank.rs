//! Sync training on several ranks that each have several batches in a step, which form a round.
//!
//! In a step, a rank sends each other rank four messages: the rows that it was asked for, the next
//! step's ids, its gradients, and its share of the summed dense gradients. Only the worker that ends
//! a phase waits for other ranks. The epoch ends at the first step in which no rank has a batch.

use oxteam_base::Result;
use oxteam_collective::Group;
use oxteam_dump::Chunk;
use oxteam_engine::{Gradients, RankGradients, Routes, Scope, Update};
use parking_lot::{Mutex, RwLock};

use super::send_held_lines;
use crate::context::{Shared, WorkerContext};
use crate::rounds::{Header, Message, Outbox, Round, Team, floats, routes};
use crate::step::{Phase, StageRun, WorkerStep};
use crate::store::Channels;

// The flags of a request.
const HAS_BATCHES: u64 = 1;
const WANTS_PAUSE: u64 = 2;

pub(super) struct StepsByRank {
    team: Team,
    rank: usize,
    routes: Routes,
    /// The dense gradients that travel in host memory.
    dense: usize,
    channels: Channels,
    /// For each route, the gradients of the rows that it was served.
    served: Vec<Mutex<Gradients>>,
    answers: Outbox,
    /// This rank's share of the summed dense gradients.
    sums: Outbox,
    /// Where parameters are dumped, the lines of each position wait for the update.
    held_lines: Mutex<Vec<(u64, Chunk)>>,
    /// It changes only between phases.
    state: RwLock<State>,
}

struct State {
    /// The round that computes and the one that is read, and whether each is a step of the segment.
    rounds: [Round; 2],
    exists: [bool; 2],
    /// Every rank's request, and later its gradients.
    incoming: Vec<Message>,
    /// The next step's requests are taken early, so that the disk reads while this step computes.
    fetches_ahead: bool,
    /// Those requests.
    early: Option<Vec<Message>>,
    update: Option<Update>,
}

impl StepsByRank {
    pub fn new(stage: &StageRun<'_>, group: &Group, most_workers: usize, scope: &Scope) -> Self {
        let (rank, routes) = (group.rank(), routes(group.size(), most_workers));
        let rounds = [(); 2].map(|()| Round::new(routes, rank));
        Self {
            team: Team::new(stage),
            rank,
            routes,
            dense: if scope.sums_on_gpus() { 0 } else { scope.plan().bucket_sizes().sum() },
            channels: Channels::new(&group.until(stage.cancel)),
            served: (0..routes.count()).map(|_| Mutex::default()).collect(),
            answers: Outbox::new(routes),
            sums: Outbox::new(Routes { ranks: 1, ..routes }),
            held_lines: Mutex::default(),
            state: RwLock::new(State {
                rounds,
                exists: [false; 2],
                incoming: Vec::new(),
                fetches_ahead: false,
                early: None,
                update: None,
            }),
        }
    }

    pub fn train(&self, context: &mut WorkerContext<'_>) -> Result<()> {
        let mut next = context.shared.stage.segment.first_step;
        loop {
            self.team.meet(context, |context| self.begin_step(context, next))?;
            let exists = self.state.read().exists;
            if exists == [false; 2] {
                context.step.totals.reached_end = true;
                self.channels.count_traffic(&mut context.step);
                return Ok(());
            }
            self.serve_and_read(&mut context.step)?;
            self.team.meet(context, |context| self.receive_rows(&mut context.step))?;
            if self.state.read().fetches_ahead {
                self.exchange_requests(context)?;
            }
            self.compute(context)?;
            if exists[0] {
                self.update(context)?;
            }
            next += 1;
        }
    }

    /// Ends the last step, and moves on to the one before `next`.
    fn begin_step(&self, context: &mut WorkerContext<'_>, next: u64) -> Result<()> {
        let (state, segment) = (&mut *self.state.write(), &context.shared.stage.segment);
        if let Some(update) = state.update.take() {
            self.end_update(context, update, &mut state.rounds[0])?;
        }
        Round::rotate(&mut state.rounds);
        state.exists[0] = state.exists[1];
        if state.exists[0] {
            state.incoming = match state.early.take() {
                Some(requests) => requests,
                None => self.take_requests(&mut context.step, next - 1)?,
            };
            let flags = state.incoming.iter().fold(0, |flags, it| flags | it.header().flags);
            if flags & WANTS_PAUSE != 0 {
                segment.pause_after(next - 1);
            }
            if flags & HAS_BATCHES == 0 {
                segment.end_epoch_at(next - 1);
                state.exists[0] = false;
            }
        }
        state.exists[1] = next < segment.end();
        state.rounds[1].open(Header { round: next, ..Header::default() });
        Ok(())
    }

    fn take_requests(&self, step: &mut WorkerStep<'_>, number: u64) -> Result<Vec<Message>> {
        step.wait(Phase::WaitForRanks, || Message::take_all(&self.channels.requests, number))
    }

    /// The rows travel while the next step is parsed.
    fn serve_and_read(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        let State { rounds: [current, next], exists, incoming, .. } = &*self.state.read();
        let serves = if exists[0] { self.routes.count() } else { 0 };
        let reads = if exists[1] { step.stage.segment.own_batches as usize } else { 0 };
        for job in self.team.jobs(serves + reads) {
            if job >= serves {
                next.read(step)?;
                continue;
            }
            let (route, lanes) = (current.route(job), self.routes.lanes);
            let request = incoming[route / lanes].section(route % lanes);
            let message = step.timed(Phase::Pull, |step| {
                let rows = step.scope.server().serve(request, &mut self.served[route].lock())?;
                Result::<_>::Ok(self.answers.put(route, current.header, rows))
            })?;
            if let Some((rank, message)) = message {
                self.channels.rows.post(rank, [current.header.round, 0], message.0)?;
            }
        }
        Ok(())
    }

    fn receive_rows(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        let State { rounds: [current, next], exists, fetches_ahead, .. } = &mut *self.state.write();
        *fetches_ahead = exists[1] && step.scope.fetches_ahead();
        next.close();
        next.header.flags = if next.members.is_empty() { 0 } else { HAS_BATCHES }
            | if (step.stage.segment.wants_pause)() { WANTS_PAUSE } else { 0 };
        if exists[0] {
            let take = || Message::take_all(&self.channels.rows, current.header.round);
            current.answers = step.wait(Phase::WaitForRanks, take)?;
        }
        Ok(())
    }

    /// Sends the next step's requests, and waits for those of the other ranks.
    fn exchange_requests(&self, context: &mut WorkerContext<'_>) -> Result<()> {
        let number = self.state.read().rounds[1].header.round;
        for job in self.team.jobs(self.routes.count()) {
            let to = (&self.channels.requests, number);
            self.state.read().rounds[1].request(&mut context.step, job, to)?;
        }
        self.team.meet(context, |context| {
            self.state.write().early = Some(self.take_requests(&mut context.step, number)?);
            Ok(())
        })
    }

    /// Computes this step, after a job for each route that prepares the next.
    fn compute(&self, context: &mut WorkerContext<'_>) -> Result<()> {
        let State { rounds: [current, next], exists, early, .. } = &*self.state.read();
        let (Shared { stage, hooks, .. }, lanes) = (context.shared, self.routes.lanes);
        let routes = if exists[1] { self.routes.count() } else { 0 };
        for job in self.team.jobs(routes + current.members.len()) {
            if job < routes {
                let step = &mut context.step;
                match early {
                    Some(requests) => step.timed(Phase::Pull, |step| {
                        step.scope.server().fetch_ahead(requests[job / lanes].section(job % lanes))
                    }),
                    None => next.request(step, job, (&self.channels.requests, next.header.round)),
                }?;
                continue;
            }
            current.compute(context, job - routes)?;
            let WorkerContext { step, lines, .. } = context;
            step.count_update(stage.segment.size.per_update);
            hooks.format_rows(step, lines);
            match hooks.dumps_params() {
                true => self.held_lines.lock().push((step.batch_number(), std::mem::take(lines))),
                false => hooks.send_lines(step, step.batch_number(), lines)?,
            }
            hooks.finish_batch(step)?;
        }
        Ok(())
    }

    fn update(&self, context: &mut WorkerContext<'_>) -> Result<()> {
        let (team, how) = (&self.team, context.shared.stage.segment.size.how);
        team.meet(context, |_| Ok(()))?;
        let number = self.state.read().rounds[0].header.round;
        for job in team.jobs(self.routes.count()) {
            let to = (&self.channels.gradients, number);
            self.state.read().rounds[0].push(&mut context.step, job, (self.dense, how), to)?;
        }
        team.meet(context, |context| {
            let take = || Message::take_all(&self.channels.gradients, number);
            self.state.write().incoming = context.step.wait(Phase::WaitForRanks, take)?;
            Ok(())
        })?;
        context.step.timed(Phase::Apply, |step| self.take_in_gradients(step, number))?;
        team.meet(context, |context| self.start_update(&mut context.step, number))?;
        let update = &self.state.read().update;
        update
            .iter()
            .try_for_each(|it| context.shared.store.work_on(&mut context.step, it).map(drop))
    }

    /// This rank's share of the dense gradients comes first, as the others wait for its sum.
    fn take_in_gradients(&self, step: &mut WorkerStep<'_>, number: u64) -> Result<()> {
        let (incoming, lanes) = (&self.state.read().incoming, self.routes.lanes);
        let dense_words =
            |lane: usize| self.routes.share(self.rank * lanes + lane, self.dense).len();
        let sums = if self.dense > 0 { lanes } else { 0 };
        for job in self.team.jobs(sums + self.routes.count()) {
            if let Some(route) = job.checked_sub(sums) {
                let words =
                    &incoming[route / lanes].section(route % lanes)[dense_words(route % lanes)..];
                step.scope.server().accept(words, &mut self.served[route].lock());
                continue;
            }
            let rows = incoming.iter().map(|it| it.header().rows).sum::<usize>().max(1);
            let mut mean = vec![0.0; dense_words(job)];
            for message in incoming {
                let weight = message.header().rows as f32 / rows as f32;
                mean.iter_mut()
                    .zip(floats(message.section(job)))
                    .for_each(|(sum, g)| *sum += weight * g);
            }
            let words = mean.into_iter().map(f32::to_bits).collect();
            let Some((_, message)) = self.sums.put(job, Header::default(), words) else { continue };
            for rank in
                (1..=self.routes.ranks).map(|offset| (self.rank + offset) % self.routes.ranks)
            {
                self.channels.dense.post(rank, [number, 0], message.0.clone())?;
            }
        }
        Ok(())
    }

    fn start_update(&self, step: &mut WorkerStep<'_>, number: u64) -> Result<()> {
        let State { rounds: [current, _], incoming, update, .. } = &mut *self.state.write();
        let of_rank = |(message, lanes): (&Message, &[Mutex<Gradients>])| {
            let Header { rows, batches, .. } = message.header();
            let lanes = lanes.iter().map(|lane| std::mem::take(&mut *lane.lock())).collect();
            RankGradients { rows, batches, lanes }
        };
        let ranks =
            Vec::from_iter(incoming.iter().zip(self.served.chunks(self.routes.lanes)).map(of_rank));
        let mut dense = Vec::new();
        if step.scope.sums_on_gpus() {
            let own = current.gradients.iter_mut().take(current.members.len());
            dense.extend(own.map(|it| std::mem::take(it.get_mut())));
        } else if self.dense > 0 {
            let sums =
                step.wait(Phase::WaitForRanks, || Message::take_all(&self.channels.dense, number))?;
            let mut all = Vec::with_capacity(self.dense);
            for message in &sums {
                (0..self.routes.lanes).for_each(|lane| all.extend(floats(message.section(lane))));
            }
            let (mean, mut rest) = (dense.push_mut(Gradients::default()), &all[..]);
            mean.reset(step.scope.plan(), ranks.iter().map(|rank| rank.rows).sum());
            for (bucket, size) in mean.dense.iter_mut().zip(step.scope.plan().bucket_sizes()) {
                bucket.extend_from_slice(rest.split_off(..size).unwrap_or_default());
            }
        }
        *update = Some(step.scope.start_update_of_ranks(dense, ranks, step.stage.segment.size.how));
        Ok(())
    }

    /// Sends the lines that have waited for the update, and keeps its memory for the next.
    fn end_update(
        &self,
        context: &mut WorkerContext<'_>,
        update: Update,
        round: &mut Round,
    ) -> Result<()> {
        if context.shared.hooks.dumps_params() {
            let (number, positions) =
                (round.header.round, context.shared.stage.segment.own_batches);
            let lines = &mut *self.held_lines.lock();
            lines.sort_unstable_by_key(|(batch, _)| *batch);
            let idle = number * positions + lines.len() as u64..(number + 1) * positions;
            lines.extend(idle.map(|batch| (batch, Chunk::default())));
            send_held_lines(context, (number, &update), &mut std::mem::take(lines))?;
        }
        let Update { parts, ranks, .. } = update;
        let lanes = ranks.into_iter().flat_map(|rank| rank.lanes);
        self.served.iter().zip(lanes).for_each(|(served, lane)| *served.lock() = lane);
        if context.step.scope.sums_on_gpus() {
            round.gradients.iter_mut().zip(parts).for_each(|(own, part)| *own.get_mut() = part);
        }
        Ok(())
    }
}
