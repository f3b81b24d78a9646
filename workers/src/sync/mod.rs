//! The sync worker, which makes one update for each step of consecutive batches. Their gradients
//! are summed in the batches' order, so the result does not depend on the number of workers.

mod accumulator;
mod by_rank;

use oxteam_base::Result;
use oxteam_collective::Group;
use oxteam_dump::Chunk;
use oxteam_engine::{Scope, Update};

use self::accumulator::{GradientAccumulator, Submission};
use self::by_rank::StepsByRank;
use crate::context::{Shared, WorkerContext, WorkerLoop};
use crate::step::StageRun;
use crate::store::{Assignment, Contribution, Next};

pub(crate) fn worker_loop(stage: &StageRun<'_>) -> WorkerLoop {
    if !stage.training {
        return Box::new(infer);
    }
    let accumulator = GradientAccumulator::new(stage);
    Box::new(move |context| train(context, &accumulator))
}

/// For ranks that each have several batches in a step. `scope` is that of any of the workers.
pub(crate) fn loop_by_rank(
    stage: &StageRun<'_>,
    group: &Group,
    most_workers: usize,
    scope: &Scope,
) -> WorkerLoop {
    let steps = StepsByRank::new(stage, group, most_workers, scope);
    Box::new(move |context| steps.train(context))
}

/// A batch is parsed before its step is due. That cannot deadlock: batches are handed out in
/// order, so the earliest unfinished one always belongs to the step that may run.
fn train(context: &mut WorkerContext<'_>, accumulator: &GradientAccumulator) -> Result<()> {
    let segment = &context.shared.stage.segment;
    let turns = segment.size.turns();
    loop {
        let mut assignment = match next(context)? {
            Next::Work(assignment) => assignment,
            Next::End(positions) => return accumulator.finish(context, positions * turns),
        };
        let first = segment.position(assignment.batch).step * turns;
        for update in first..first + turns {
            accumulator.advance_to(context, update)?;
            let submission = contribute(context, &mut assignment, update)?;
            accumulator.submit(context, submission)?;
        }
    }
}

/// Reads a batch, or else takes on a position in which only other ranks have one.
fn next(context: &mut WorkerContext<'_>) -> Result<Next> {
    if context.read()? {
        let batch = context.batch_number();
        return Ok(Next::Work(Assignment { batch, is_idle: false, requests: Vec::new() }));
    }
    let (Shared { stage, store, links, .. }, step) = (context.shared, &mut context.step);
    let next = store.after_last_batch(step, links.batches(step))?;
    match &next {
        Next::Work(assignment) => links.send_no_rows(assignment.batch)?,
        Next::End(positions) => links.end_after_steps(positions / stage.segment.own_batches)?,
    }
    Ok(next)
}

/// Does the assignment's part of an update, which may be only to serve other ranks.
fn contribute(
    context: &mut WorkerContext<'_>,
    assignment: &mut Assignment,
    update: u64,
) -> Result<Submission> {
    let (Shared { stage, store, hooks, .. }, batch) = (context.shared, assignment.batch);
    let mut contribution = Contribution::default();
    let is_due = store.serve(&mut context.step, assignment, update, &mut contribution)?;
    // Where parameters are dumped, the batch's lines wait for theirs, which follow the update.
    let mut held_lines = (is_due && hooks.dumps_params()).then(Chunk::default);
    if is_due && !assignment.is_idle {
        context.pull()?;
        context.compute()?;
        let WorkerContext { step, lines, .. } = context;
        store.push(step, &mut contribution)?;
        step.count_update(stage.segment.size.per_update);
        hooks.format_rows(step, held_lines.as_mut().unwrap_or(lines));
        if held_lines.is_none() {
            hooks.send_lines(step, batch, lines)?;
        }
        hooks.finish_batch(step)?;
    }
    Ok(Submission { batch, contribution, held_lines })
}

/// Adds the updated parameters to the last batch's dump lines, and sends all that were held.
fn send_held_lines(
    context: &mut WorkerContext<'_>,
    (number, update): (u64, &Update),
    lines: &mut [(u64, Chunk)],
) -> Result<()> {
    let (hooks, step) = (&context.shared.hooks, &mut context.step);
    if let Some((_, last)) = lines.last_mut()
        && !update.is_empty()
    {
        step.scope.expose_update_gradients(update)?;
        hooks.format_params(step, last, step.stage.segment.size.dump_label(number))?;
    }
    lines.iter_mut().try_for_each(|(batch, lines)| hooks.send_lines(step, *batch, lines))
}

fn infer(context: &mut WorkerContext<'_>) -> Result<()> {
    let (Shared { stage, store, .. }, mut unused) = (context.shared, Contribution::default());
    while let Next::Work(mut assignment) = next(context)? {
        let step = stage.segment.position(assignment.batch).step;
        store.serve(&mut context.step, &mut assignment, step, &mut unused)?;
        if !assignment.is_idle {
            context.pull()?;
            context.compute()?;
            context.finish_batch()?;
        }
    }
    Ok(())
}
