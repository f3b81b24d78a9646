//! The downpour worker, with which ranks train without waiting for each other's steps.
//!
//! Every rank is also a parameter server. Its workers take a round of batches that rank 0 has
//! granted, pull its rows and the dense weights from all servers, and push its gradients back. At the
//! end of a segment the ranks gather the dense weights, so that all have the same again.

mod schedule;
mod server;

use oxteam_base::{Result, run_scoped};
use oxteam_collective::{Channel, Group};
use oxteam_engine::{Combine, Scope};
use parking_lot::{Mutex, RwLock};

use self::schedule::{Ask, Grant, Schedule, Wish};
use self::server::{LEAVE, PULL, PUSH, Server};
use crate::context::{WorkerContext, WorkerLoop};
use crate::ranks::Communicator;
use crate::rounds::{Header, Message, Round, Team, floats, routes};
use crate::step::{Phase, StageRun, WorkerStep};
use crate::store::Channels;

/// A rank has a server thread for this many of its workers.
const WORKERS_PER_SERVER: usize = 2;

struct Downpour {
    group: Group,
    team: Team,
    all_workers: u64,
    /// Pulls and pushes are counted apart, but reach a server through one channel.
    channels: Channels,
    /// The asks that go to rank 0, and its grants.
    schedule: [Channel; 2],
    server: Server,
    /// It changes only between phases.
    state: RwLock<State>,
}

struct State {
    /// The round that computes, and the one that is read.
    rounds: [Round; 2],
    /// The batches that the latter has been granted.
    granted: usize,
    /// For each, the number of updates that this rank had seen when it asked for its rows.
    pulled_at: [u64; 2],
    /// The answer to an ask has yet to be taken.
    has_asked: bool,
    /// The round whose gradients are on their way.
    pushed: Option<u64>,
    /// The rounds that rank 0 has yet to hear are finished.
    finished: Vec<u64>,
    /// A receipt has asked for a pause.
    passes_on_pause: bool,
}

/// All ranks call this together. `scope` is that of any of the workers.
pub(crate) fn worker_loop(
    stage: &StageRun<'_>,
    communicator: &Communicator,
    [most_workers, all_workers]: [usize; 2],
    scope: &Scope,
) -> Result<WorkerLoop> {
    // Waits that spun would take the cores of the workers or of the servers.
    let group = communicator.group.until(stage.cancel).without_spinning(communicator.timeout);
    let (rank, routes) = (group.rank(), routes(group.size(), most_workers));
    let inbox = group.channel("the serving of parameters, after batch");
    let channels = Channels {
        gradients: inbox.counted_apart(),
        requests: inbox,
        rows: group.channel("the weights for batch"),
        dense: group.channel("the update from batch"),
    };
    let dense_len = scope.plan().bucket_sizes().sum();
    let (served, spare) = Default::default();
    let server = Server {
        rank,
        routes,
        dense_len,
        dense: scope.new_dense_shard(routes.share_of_rank(rank, dense_len))?,
        inbox: (channels.requests.clone(), stage.segment.first_step),
        rows: channels.rows.clone(),
        receipts: channels.dense.counted_apart(),
        present: Mutex::new((0..group.size()).collect()),
        served,
        spare,
    };
    let (granted, pulled_at, has_asked, pushed, finished, passes_on_pause) = Default::default();
    let rounds = [(); 2].map(|()| Round::new(routes, rank));
    let downpour = Downpour {
        team: Team::new(stage),
        all_workers: all_workers as u64,
        channels,
        schedule: [(); 2].map(|()| group.channel("the dealing of batches, after batch")),
        server,
        state: RwLock::new(State {
            rounds,
            granted,
            pulled_at,
            has_asked,
            pushed,
            finished,
            passes_on_pause,
        }),
        group,
    };
    Ok(Box::new(move |context| match context.index() {
        0 => downpour.train_and_serve(context),
        _ => downpour.train(context),
    }))
}

impl Downpour {
    fn train_and_serve(&self, context: &mut WorkerContext<'_>) -> Result<()> {
        let (stage, server) = (&context.shared.stage, &self.server);
        let mut jobs: Vec<Box<dyn FnOnce() -> Result<()> + Send>> = Vec::new();
        for thread in 0..stage.workers.div_ceil(WORKERS_PER_SERVER) {
            let tables = context.scope().new_server(thread);
            jobs.push(Box::new(|| server.run(tables, stage.segment.wants_pause)));
        }
        if server.rank == 0 {
            let (segment, trained) = (&stage.segment, context.scope().updates());
            let batches = segment.first_step..segment.end();
            let schedule = Schedule::new(batches, self.all_workers, stage.staleness, trained);
            jobs.push(Box::new(|| schedule.run(server.routes.ranks, &self.schedule, segment)));
        }
        jobs.push(Box::new(|| self.train(context)));
        run_scoped(stage.cancel, "downpour", jobs)?;

        let own = server.dense.finish().into();
        let all =
            self.group.exchange("the gathering of the layers' weights", |_| Clone::clone(&own))?;
        let shares = (0..all.len()).map(|rank| server.routes.share_of_rank(rank, server.dense_len));
        self.channels.count_traffic(&mut context.step);
        server.dense.gather(shares.zip(all.iter().map(|floats| floats.view())))
    }

    fn train(&self, context: &mut WorkerContext<'_>) -> Result<()> {
        let (team, routes, tag) = (&self.team, self.server.routes.count(), self.server.inbox.1);
        loop {
            team.meet(context, |context| self.begin_round(&mut context.step))?;
            let (granted, members) = {
                let State { rounds: [current, next], granted, .. } = &*self.state.read();
                team.jobs(*granted).try_for_each(|_| next.read(&mut context.step))?;
                (*granted, current.members.len())
            };
            if granted + members == 0 {
                context.step.totals.reached_end = true;
                return Ok(());
            }
            team.meet(context, |context| self.receive_weights(&mut context.step))?;
            self.pull_and_compute(context)?;
            team.meet(context, |_| Ok(()))?;
            let [current, _] = &self.state.read().rounds;
            for job in team.jobs(if members > 0 { routes } else { 0 }) {
                let what = (self.server.dense_len, Combine::AsGroup);
                current.push(&mut context.step, job, what, (&self.channels.gradients, tag))?;
            }
        }
    }

    /// Moves on by a round, and finds out how many batches the one after it may read.
    fn begin_round(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        let state = &mut *self.state.write();
        self.await_receipts(step, state)?;
        state.pushed =
            (!state.rounds[0].members.is_empty()).then_some(state.rounds[0].header.round);
        Round::rotate(&mut state.rounds);
        state.pulled_at.reverse();

        let mut grant = Grant::default();
        if std::mem::take(&mut state.has_asked) {
            grant = self.await_grant(step)?;
        }
        if grant.batches == 0 && state.rounds[0].members.is_empty() {
            self.await_receipts(step, state)?;
            if self.ask(step, state, Wish::Wait)? {
                grant = self.await_grant(step)?;
            }
            if grant.batches == 0 {
                self.leave(step, state)?;
            }
        }
        let Grant { first, batches, group_size } = grant;
        if let (Some(reader), 1..) = (&step.reader, batches) {
            reader.assign(first);
        }
        state.granted = batches as usize;
        let group_size = group_size as usize;
        state.rounds[1].open(Header { flags: PULL, round: first, group_size, ..Header::default() });
        Ok(())
    }

    /// Ends the reading of the next round, and waits for the current one's rows and dense weights.
    fn receive_weights(&self, step: &mut WorkerStep<'_>) -> Result<()> {
        let state = &mut *self.state.write();
        let next = &mut state.rounds[1];
        next.close();
        state
            .finished
            .extend((state.granted > 0 && next.members.is_empty()).then_some(next.header.round));
        state.pulled_at[1] = step.scope.updates();
        state.has_asked = self.ask(step, state, Wish::Ahead)?;

        let current = &mut state.rounds[0];
        if current.members.is_empty() {
            return Ok(());
        }
        let take = || Message::take_all(&self.channels.rows, current.header.round);
        (current.answers, current.header.flags) = (step.wait(Phase::WaitForRanks, take)?, PUSH);
        step.timed(Phase::Pull, |_| {
            let mut weights = Vec::with_capacity(self.server.dense_len);
            for answer in &current.answers {
                weights.extend(floats(answer.section(self.server.routes.lanes)));
            }
            self.server.dense.set_weights(&weights)
        })
    }

    fn pull_and_compute(&self, context: &mut WorkerContext<'_>) -> Result<()> {
        let State { rounds: [current, next], pulled_at, .. } = &*self.state.read();
        let pulls = if next.members.is_empty() { 0 } else { self.server.routes.count() };
        for job in self.team.jobs(pulls + current.members.len()) {
            let Some(index) = job.checked_sub(pulls) else {
                next.request(
                    &mut context.step,
                    job,
                    (&self.channels.requests, self.server.inbox.1),
                )?;
                continue;
            };
            current.compute(context, index)?;
            let WorkerContext { shared, step, lines, .. } = context;
            current.gradients[index].write().clip_dense(step.scope.plan());
            step.pulled_at = pulled_at[0];
            step.count_update(current.header.group_size);
            shared.hooks.run(step, lines)?;
        }
        Ok(())
    }

    /// Returns whether it has asked. A rank that has run out of data asks for no batches.
    fn ask(&self, step: &WorkerStep<'_>, state: &mut State, wish: Wish) -> Result<bool> {
        if wish != Wish::Leave && step.reader.as_ref().is_none_or(|reader| reader.has_ended()) {
            return Ok(false);
        }
        let (batches, wants_pause) = (
            step.stage.workers as u64,
            state.passes_on_pause || (step.stage.segment.wants_pause)(),
        );
        let ask = Ask { wish, batches, wants_pause, finished: std::mem::take(&mut state.finished) };
        self.schedule[0].post(0, [self.server.inbox.1, 0], ask.to_words().into()).map(|()| true)
    }

    fn await_grant(&self, step: &mut WorkerStep<'_>) -> Result<Grant> {
        let take = || self.schedule[1].take_from(0, [self.server.inbox.1, 0]);
        Ok(Grant::from_words(step.wait(Phase::WaitForRanks, take)?.view()))
    }

    fn await_receipts(&self, step: &mut WorkerStep<'_>, state: &mut State) -> Result<()> {
        let Some(round) = state.pushed.take() else { return Ok(()) };
        let receipts = step.wait(Phase::WaitForRanks, || self.server.receipts.take([round, 0]))?;
        state.passes_on_pause |= receipts.iter().any(|receipt| receipt[0] == 1);
        state.finished.push(round);
        Ok(())
    }

    fn leave(&self, step: &WorkerStep<'_>, state: &mut State) -> Result<()> {
        self.ask(step, state, Wish::Leave)?;
        let ((inbox, tag), header) =
            (&self.server.inbox, Header { flags: LEAVE, ..Header::default() });
        (0..self.group.size())
            .try_for_each(|rank| inbox.post(rank, [*tag, 0], Message::new(header, &[]).0))
    }
}
