//! Collecting one rank's gradients for an update, and making that update.
//!
//! No thread is set aside for updates. Any worker that waits for one works on it, so a worker that
//! is early parses its next batch first, and all that are waiting share the update's jobs.

use std::sync::Arc;
use std::time::Instant;

use oxteam_base::{Monitor, Result};
use oxteam_dump::Chunk;
use oxteam_engine::Update;
use parking_lot::Mutex;

use super::send_held_lines;
use crate::context::WorkerContext;
use crate::step::{SPIN_TIME, StageRun};
use crate::store::Contribution;

/// What a worker hands in for one position of a step.
pub(super) struct Submission {
    pub batch: u64,
    pub contribution: Contribution,
    /// Dump lines that are sent only after the update.
    pub held_lines: Option<Chunk>,
}

struct RunningUpdate {
    number: u64,
    update: Update,
    /// The held dump lines, with their batches' numbers.
    lines: Mutex<Vec<(u64, Chunk)>>,
}

struct State {
    /// The updates made in this epoch, which is also the number of the one whose batches may run.
    updates: u64,
    submitted: Vec<Submission>,
    /// A worker has taken the submissions, to start the update.
    taken: bool,
    running: Option<Arc<RunningUpdate>>,
    /// The submissions of the epoch up to the end of this segment, once they are known.
    total: u64,
}

/// What a waiting worker has to do.
enum Task {
    Start(u64, Vec<Submission>),
    Join(Arc<RunningUpdate>),
    Done,
}

pub(super) struct GradientAccumulator {
    /// The submissions that make a full update.
    per_update: u64,
    state: Monitor<State>,
    spins: bool,
}

impl GradientAccumulator {
    pub fn new(stage: &StageRun<'_>) -> Self {
        let state = State {
            updates: stage.segment.first_step * stage.segment.size.turns(),
            submitted: Vec::new(),
            taken: false,
            running: None,
            total: u64::MAX,
        };
        Self {
            per_update: stage.segment.own_batches,
            state: Monitor::new(state, stage.cancel),
            spins: stage.may_spin(),
        }
    }

    pub fn submit(&self, context: &mut WorkerContext<'_>, submission: Submission) -> Result<()> {
        let (updates, count) = self.state.update(|state| {
            state.submitted.push(submission);
            (state.updates, state.submitted.len() as u64)
        });
        // A later stage updates at once, as its next batch comes only after the first stage's.
        if count == self.per_update && context.shared.stage.index > 0 {
            self.advance_to(context, updates + 1)?;
        }
        Ok(())
    }

    /// Makes the remaining updates for `total` submissions. The last update may be short of some.
    pub fn finish(&self, context: &mut WorkerContext<'_>, total: u64) -> Result<()> {
        self.state.update(|state| state.total = total);
        self.advance_to(context, total.div_ceil(self.per_update))
    }

    /// Returns once the epoch has had this many updates, and works on them meanwhile.
    pub fn advance_to(&self, context: &mut WorkerContext<'_>, updates: u64) -> Result<()> {
        let store = &context.shared.store;
        loop {
            let (running, mut is_last) = match context.wait(|| self.next_task(updates))? {
                Task::Done => return Ok(()),
                Task::Join(running) => (running, false),
                Task::Start(number, submitted) => {
                    let running = Arc::new(start_update(context, number, submitted)?);
                    self.state.update(|state| state.running = Some(Arc::clone(&running)));
                    let has_no_jobs = running.update.is_empty();
                    (running, has_no_jobs)
                }
            };
            is_last |= store.work_on(&mut context.step, &running.update)?;
            if is_last {
                send_held_lines(
                    context,
                    (running.number, &running.update),
                    &mut running.lines.lock(),
                )?;
                self.state.update(|state| {
                    state.updates += 1;
                    (state.taken, state.running) = (false, None);
                });
            }
            if let Some(running) = Arc::into_inner(running) {
                store.recycle(running.update);
            }
        }
    }

    fn next_task(&self, updates: u64) -> Result<Task> {
        let is_full = |state: &State| {
            let left = state.total.saturating_sub(state.updates.saturating_mul(self.per_update));
            !state.taken && state.submitted.len() as u64 == left.min(self.per_update)
        };
        let has_jobs = |state: &State| {
            state.running.as_ref().is_some_and(|running| running.update.has_jobs_left())
        };
        let has_task =
            |state: &State| state.updates >= updates || is_full(state) || has_jobs(state);
        let started = Instant::now();
        while self.spins
            && started.elapsed() < SPIN_TIME
            && !has_task(&*self.state.wait_until(|_| true)?)
        {
            std::thread::yield_now();
        }
        let mut state = self.state.wait_until(has_task)?;
        Ok(match state.running.clone() {
            _ if state.updates >= updates => Task::Done,
            Some(running) => Task::Join(running),
            None => {
                state.taken = true;
                Task::Start(state.updates, std::mem::take(&mut state.submitted))
            }
        })
    }
}

fn start_update(
    context: &mut WorkerContext<'_>,
    number: u64,
    mut submitted: Vec<Submission>,
) -> Result<RunningUpdate> {
    submitted.sort_unstable_by_key(|it| it.batch);
    let held = submitted.iter_mut().filter_map(|it| Some((it.batch, it.held_lines.take()?)));
    let lines = Mutex::new(held.collect());
    let contributions = submitted.into_iter().map(|it| it.contribution).collect();
    let update = context.shared.store.start_update(&mut context.step, number, contributions)?;
    Ok(RunningUpdate { number, update, lines })
}
