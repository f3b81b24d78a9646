//! The Hogwild worker. Each batch updates its table rows at once, and the dense weights get one
//! update for as many batches as are in flight.
//!
//! A dense gradient that is many updates old ruins a model, most of all early in training. So only
//! one batch is in flight at first, and that number grows until every worker has one.

mod throttle;

use oxteam_base::Result;
use oxteam_engine::Scope;

use self::throttle::Throttle;
use crate::context::{WorkerContext, WorkerLoop};
use crate::step::StageRun;

/// How Hogwild workers are scheduled.
#[derive(Clone, Copy, Debug, Default)]
pub struct HogwildOptions {
    /// All workers start at once, and every batch updates the dense weights by itself.
    pub plain: bool,
    /// Batches pull and update in the order that equally fast cores would give.
    pub deterministic: bool,
}

/// `scope` is that of any of the stage's workers.
pub(crate) fn worker_loop(
    stage: &StageRun<'_>,
    options: HogwildOptions,
    scope: &Scope,
) -> WorkerLoop {
    if stage.workers == 1 || !stage.training || (options.plain && !options.deterministic) {
        return Box::new(run_plain);
    }
    let throttle = Throttle::new(stage, options, scope);
    Box::new(move |context| run_throttled(context, &throttle))
}

/// This loop never waits for another worker.
fn run_plain(context: &mut WorkerContext<'_>) -> Result<()> {
    while context.read()? {
        context.pull()?;
        context.compute()?;
        context.apply()?;
        context.finish_batch()?;
    }
    Ok(())
}

fn run_throttled(context: &mut WorkerContext<'_>, throttle: &Throttle) -> Result<()> {
    // A batch is parsed before it is admitted, which gives the spare workers something to do.
    while context.read()? {
        let batch = context.batch_number();
        let permit = context.wait(|| throttle.admit(batch))?;
        context.pull()?;
        throttle.count_pull();
        context.compute()?;
        context.wait(|| throttle.await_turn(batch))?;
        context.apply_in_group(permit.group_size)?;
        if permit.is_awaited {
            // On a GPU, the update has not even been queued yet.
            context.step.synchronize()?;
            throttle.count_update(|| context.shared.store.flush(&mut context.step))?;
        }
        context.finish_batch()?;
    }
    throttle.end_at(context.shared.links.batches(&context.step));
    Ok(())
}
