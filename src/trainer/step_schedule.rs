//! How many batches make a step, for the workers that combine them.
//!
//! Unless the config fixes that number, it follows how far the model has been trained, and not the
//! hardware: large steps are what many cores need, but early ones cost the model dearly.

use oxteam_base::Result;
use oxteam_engine::{Combine, Program, StageProgram, Wire};
use oxteam_workers::{Ramp, StepSize};

use super::MultiTrainer;
use super::stages::StagePlacement;
use crate::config::TrainerOptions;
use crate::store::Progress;

/// A step doubles once this ramp allows twice its size, which first happens after 64 batches.
const RAMP: Ramp = Ramp { batches_per_level: 64 };
/// Steps stop doubling at this size, unless there are more workers.
const FULL_SIZE: usize = 64;
/// A step holds each of its batches' gradients, so it stops growing at this many floats of them.
const FULL_WEIGHTS: usize = 1 << 27;

/// The size at which the default step stops doubling. With an optimizer that large steps do not
/// suit, it is just one batch for each worker.
pub(super) fn full_step_size(program: &Program, workers: usize) -> usize {
    if !program.layers_damp_themselves() {
        return workers;
    }
    FULL_SIZE.min(FULL_WEIGHTS / program.trained_layer_weights().max(1)).max(workers)
}

/// The sizes of a run's steps.
#[derive(Clone, Copy)]
pub(super) struct StepSchedule {
    /// The size that the run starts with.
    first: usize,
    growth: Option<Growth>,
}

#[derive(Clone, Copy)]
struct Growth {
    full_size: usize,
    /// While a step has more batches than the ramp allows, the ranks update one after another.
    /// Those of a pipeline cannot.
    takes_turns: bool,
}

impl StepSchedule {
    /// The schedule of a worker that does not combine batches.
    pub const SINGLE: Self = Self { first: 1, growth: None };

    /// The schedule of a training run. `readers` has each rank's number of readers.
    pub fn choose(trainer: &MultiTrainer, readers: &[usize]) -> Result<Self> {
        let (options, stages) = (&trainer.desc.trainer, &trainer.stages);
        let is_repeated = trainer.follows && trainer.scopes.is_some();
        if !is_repeated {
            warn_of_ignored_keys(options);
            let shares_table = |(stage, placed): (&StageProgram, &StagePlacement)| {
                placed.ranks.len() > 1
                    && stage.program.value_ids().any(|id| stage.program.table(id).is_some())
            };
            if options.wire != Wire::F32
                && !stages.partition.stages.iter().zip(&stages.all).any(shares_table)
            {
                tracing::warn!("trainer.wire has no effect, as no table is shared among ranks");
            }
        }
        if !options.combines_batches() {
            return stages.check_steps(options, None).map(|()| Self::SINGLE);
        }
        // Every rank that reads takes as many batches of a step as the one with the most threads.
        let reading = &stages.all[0].ranks;
        let most = reading.iter().map(|rank| stages.threads(0, readers[*rank])).max().unwrap_or(1);
        let (workers, logs) = (reading.len() * most, trainer.dist.is_rank_zero() && !is_repeated);
        let ranks = stages.all.iter().map(|stage| stage.ranks.len()).max().unwrap_or(1);
        let resumed = trainer.resume_point.as_ref().map(|point| &point.progress);
        // One worker gains nothing from larger steps.
        let grows = resumed.map_or(workers > 1, |progress| progress.steps_grow);
        if options.batches_per_step.is_some() || !grows {
            let batches = options.batches_per_step.unwrap_or(ranks.max(stages.all.len()));
            stages.check_steps(options, Some(batches))?;
            if logs {
                tracing::info!("each step takes {batches} batch(es)");
                warn_of_idleness(batches, workers, stages.all.len(), resumed.is_some());
            }
            return Ok(Self { first: batches, growth: None });
        }

        let least = ranks.next_multiple_of(reading.len());
        let can_share = |size: usize| size >= least && size.is_multiple_of(reading.len());
        let kept = resumed.filter(|it| !it.epoch_ended || can_share(it.batches_per_step));
        let mut first = kept.map_or(least, |progress| progress.batches_per_step);
        let mut full_size = full_step_size(&stages.partition.whole, workers);
        if let Some(size) = trainer.datasets.locked_step_size {
            (first, full_size) = (size, 0);
            if logs {
                tracing::warn!(
                    "steps stay at the checkpoint's {first} batch(es), which {} ranks cannot share evenly; to let them grow, resume from the end of an epoch",
                    reading.len()
                );
            }
        }
        stages.check_steps(options, Some(first))?;
        if logs && full_size > 0 {
            let last = first * full_size.div_ceil(first).next_power_of_two();
            tracing::info!("steps grow to {last} batch(es) as the model trains");
            warn_of_idleness(last, workers, stages.all.len(), resumed.is_some());
        }
        let takes_turns = !stages.partition.is_split() && first == reading.len();
        Ok(Self { first, growth: Some(Growth { full_size, takes_turns }) })
    }

    /// Gives a run's progress its first size.
    pub fn start(&self, progress: &mut Progress) {
        (progress.batches_per_step, progress.steps_grow) = (self.first, self.growth.is_some());
    }

    /// The size of the next steps after this many `updates`, and for how many steps it holds at
    /// least. A step doubles only where the epoch's batches so far make whole steps of the new
    /// size.
    pub fn next(&self, progress: &Progress, updates: u64) -> (StepSize, u64) {
        let (mut batches, mut steps) = (progress.batches_per_step, progress.steps);
        let Some(Growth { full_size, takes_turns }) = self.growth else {
            return (StepSize::fixed(batches), u64::MAX);
        };
        let allowed = RAMP.width(updates);
        while batches < full_size && 2 * batches as u64 <= allowed && steps.is_multiple_of(2) {
            (batches, steps) = (2 * batches, steps / 2);
        }
        let steps_until = |size: usize| {
            RAMP.start_of(size as u64).saturating_sub(updates).div_ceil(batches as u64).max(1)
        };
        let (per_update, left) = if takes_turns && batches == self.first && allowed < batches as u64
        {
            let per_update = 1 << allowed.ilog2();
            (per_update, steps_until(batches.min(2 * per_update)))
        } else if batches < full_size {
            (batches, (steps + steps_until(2 * batches)).next_multiple_of(2) - steps)
        } else {
            (batches, u64::MAX)
        };
        (StepSize { batches, per_update, how: Combine::AsGroup }, left)
    }
}

fn warn_of_ignored_keys(options: &TrainerOptions) {
    let (worker, combines) = (options.worker_name(), options.combines_batches());
    let keys = [
        ("batches_per_step", options.batches_per_step.is_some() && !combines),
        ("plain_hogwild", options.plain_hogwild && worker != "hogwild"),
        ("deterministic", options.deterministic && worker != "hogwild" && !combines),
    ];
    for (key, _) in keys.into_iter().filter(|(_, is_ignored)| *is_ignored) {
        tracing::warn!("trainer.{key} has no effect on the `{worker}` worker");
    }
}

fn warn_of_idleness(batches: usize, workers: usize, stages: usize, is_resumed: bool) {
    let resumed = "a resumed run keeps its checkpoint's step, so in a new one, ";
    let when = if is_resumed { resumed } else { "" };
    // The pipeline fills and drains in each step, which takes as long as a batch per later stage.
    let (rounds, later) = (batches.div_ceil(workers), stages - 1);
    if batches < workers {
        let idle = workers - batches;
        tracing::warn!(
            "{idle} of {workers} workers will idle; {when}raise trainer.batches_per_step"
        );
    } else if rounds <= later {
        tracing::warn!(
            "the stages will mostly wait for each other; {when}raise trainer.batches_per_step to {} or so, or set trainer.staleness",
            4 * later * workers
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each change as [batch, step size, update size], with a pause every `pause_every` steps.
    fn changes(ranks: usize, pause_every: u64, mut updates: u64) -> Vec<[u64; 3]> {
        let growth = Some(Growth { full_size: FULL_SIZE, takes_turns: true });
        let (steps, mut progress) = (StepSchedule { first: ranks, growth }, Progress::default());
        steps.start(&mut progress);
        let (mut batches, mut changes) = (0, Vec::<[u64; 3]>::new());
        while batches < 100_000 {
            let (step, left) = steps.next(&progress, updates);
            let (size, per_update) = (step.batches as u64, step.per_update as u64);
            assert_eq!(batches % size, 0);
            changes.push([batches, size, per_update]);
            let taken = left.min(pause_every).min(100_000) * size;
            (batches, updates) = (batches + taken, updates + taken);
            (progress.batches_per_step, progress.steps) = (step.batches, batches / size);
        }
        changes.dedup_by(|later, earlier| later[1..] == earlier[1..]);
        changes
    }

    #[test]
    fn steps_double_at_the_same_batches_however_often_the_run_pauses() {
        let starts = [0, 64, 192, 448, 960, 3872, 15_936];
        let expected: Vec<_> =
            (0..7).map(|level| [starts[level], 1 << level, 1 << level]).collect();
        assert_eq!(changes(1, u64::MAX, 0), expected);
        for (ranks, updates) in [(1, 0), (3, 0), (16, 0), (1, 77), (5, 1001)] {
            for pause_every in [1, 2, 7] {
                assert_eq!(changes(ranks, pause_every, updates), changes(ranks, u64::MAX, updates));
            }
        }
    }

    #[test]
    fn many_ranks_take_turns_until_an_update_may_have_a_batch_of_each() {
        let expected = [[0, 6, 1], [66, 6, 2], [192, 6, 4], [324, 6, 6], [708, 12, 12]];
        assert_eq!(changes(6, u64::MAX, 0)[..5], expected);
    }

    #[test]
    fn a_model_that_has_been_trained_goes_on_with_large_steps() {
        assert_eq!(changes(1, u64::MAX, 20_000), [[0, 64, 64]]);
    }
}
