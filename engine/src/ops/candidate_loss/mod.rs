//! `candidate_softmax` and `bpr`: for each query, how badly its target scores among the candidates.
//!
//! A score is the dot product of a query and a candidate, over the temperature. All queries of a
//! batch share its candidates.

mod cpu;

use oxteam_base::config::require;
use oxteam_base::{Dtype, Result, Rule, ValueType};

use crate::device::cuda::{Epilogue, View};
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step};

const QUERIES: usize = 0;
const CANDIDATES: usize = 1;
const TARGETS: usize = 2;
const LOG_Q: usize = 3;

/// A GPU holds about this many scores at a time, and gives each query a block of threads.
const GPU_SCORES: usize = 1 << 25;
const GPU_BLOCK: usize = 256;

pub(super) struct CandidateLoss {
    width: usize,
    /// One over the temperature.
    scale: f32,
    is_pairwise: bool,
    /// Each query's target is the candidate at its own place, and `TARGETS` has their ids. Otherwise
    /// it has each target's place, or a negative number for none.
    is_in_batch: bool,
    has_log_q: bool,
}

pub(super) fn setup(
    layer: &mut LayerSetup<'_>,
    is_pairwise: bool,
) -> Result<(CandidateLoss, ValueType)> {
    let inputs = layer.raw_inputs();
    let takes = format!(
        "queries, candidates as wide, and for each query its target's place, or with a candidate for each query, their ids{}",
        if is_pairwise { "" } else { "; then optionally each candidate's log-Q" }
    );
    layer.expect((3..=4 - usize::from(is_pairwise)).contains(&inputs.len()), &takes)?;
    let [queries, candidates, targets] = [QUERIES, CANDIDATES, TARGETS].map(|input| &inputs[input]);
    let is_in_batch = targets.dtype() == Dtype::U64;
    let fits = [queries, candidates].iter().all(|it| it.dtype() == Dtype::F32)
        && queries.width() == candidates.width()
        && (targets.width(), targets.runs_of()) == (1, queries.runs_of())
        && (!is_in_batch || candidates.runs_of() == queries.runs_of())
        && inputs.get(LOG_Q).is_none_or(|log_q| *log_q == candidates.with_shape([1]));
    layer.expect(fits, &takes)?;
    let floats = (0..inputs.len()).filter(|input| inputs[*input].dtype() == Dtype::F32);
    floats.for_each(|input| layer.demand(input, Rule::Finite));
    let temperature = layer.optional("temperature")?.unwrap_or(1.0f32);
    require((1e-6..=1e6).contains(&temperature), "temperature", "must be from 1e-6 to 1e6")?;
    let (width, scale, has_log_q) = (queries.width(), 1.0 / temperature, inputs.len() > LOG_Q);
    Ok((
        CandidateLoss { width, scale, is_pairwise, is_in_batch, has_log_q },
        queries.with_shape([1]),
    ))
}

impl Op for CandidateLoss {
    /// In training, this also works out the gradients as if each loss had a gradient of 1. That is
    /// right up to a factor unless rows have weights, and saves computing all scores again.
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        self.check_targets(step)?;
        output.fill(0.0);
        step.with_kept(self, |step, gradients| {
            let gradients = step.training.then_some(gradients);
            self.sweep(step, Some(output), gradients.map(|all| (all, None)));
        });
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        if input >= TARGETS {
            gradient.fill(0.0);
            return Ok(());
        }
        let dy = step.output_gradient();
        let mut counted = self.targets(step).map(|(query, _)| dy[query]);
        let first = counted.next().unwrap_or(0.0);
        let common = counted.all(|other| other == first).then_some(first);
        step.with_kept(self, |step, all| {
            // One more float at the end says that they were computed again.
            if common.is_none() && all.len() == step.floats_before(TARGETS) {
                self.sweep(step, None, Some((&mut *all, Some(dy))));
                all.push(0.0);
            }
            let (own, factor) = (&all[step.floats_before(input)..], common.unwrap_or(1.0));
            gradient.iter_mut().zip(own).for_each(|(to, from)| *to = from * factor);
        });
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CandidateLoss {
    /// For one block of queries after the other, queues their scores, and then either their `losses`
    /// or the gradients of the scores in their place. `then` gets the block's queries and scores.
    fn launch_blocks(
        &self,
        step: &mut Launch<'_>,
        losses: View,
        mut then: impl FnMut(&mut Launch<'_>, std::ops::Range<usize>, View) -> Result<()>,
    ) -> Result<()> {
        let (queries, candidates) = (step.input(QUERIES), step.input(CANDIDATES));
        let (places, ids) = match step.input(TARGETS) {
            ids if self.is_in_batch => (View::default(), ids),
            places => (places, View::default()),
        };
        let (log_q, dy) = (step.input_if(self.has_log_q.then_some(LOG_Q)), step.output_gradient());
        let (count, kernel) =
            (candidates.items(), if self.is_pairwise { "bpr" } else { "candidate_softmax" });
        let most = (GPU_SCORES / count.max(1)).max(1).next_multiple_of(64);
        for first in (0..queries.items()).step_by(most) {
            let block = first..queries.items().min(first + most);
            let [scores, _] = step.scratch(block.len(), [count.max(1), 1])?;
            if count > 0 {
                let own = queries.items_in(block.clone()).matrix(self.width);
                step.product(scores, own, candidates.matrix(self.width).transpose())?;
            }
            step.run(
                kernel,
                block.len() * GPU_BLOCK,
                [&first, &count, &self.scale, &places, &ids, &log_q, &dy, &scores, &losses],
            )?;
            if count > 0 {
                then(step, block, scores)?;
            }
        }
        Ok(())
    }
}

impl CudaOp for CandidateLoss {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        self.launch_blocks(step, output, |_, _, _| Ok(()))
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        step.fill(gradient, 0.0)?;
        if input >= TARGETS {
            return Ok(());
        }
        let (queries, candidates) = (step.input(QUERIES), step.input(CANDIDATES));
        self.launch_blocks(step, View::default(), |step, block, scores| {
            let scores = scores.matrix(scores.width);
            if input == QUERIES {
                return step.product(
                    gradient.items_in(block),
                    scores,
                    candidates.matrix(self.width),
                );
            }
            let factors = [scores.transpose(), queries.items_in(block).matrix(self.width)];
            step.product_with(
                gradient,
                factors,
                Epilogue { accumulates: true, ..Epilogue::default() },
            )
        })
    }
}
