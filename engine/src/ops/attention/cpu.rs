//! Attention on the CPU: matrix products for one head of one row at a time.

use std::ops::Range;

use super::{Attention, KEYS, QUERIES, TIMES, VALUES, Weights};
use crate::device::math::{dot, logistic, silu_slope, softmax};
use crate::device::matmul::{Matrix, Multiplier, Onto};
use crate::device::simd::{vectorized, zip_row};
use crate::graph::Step;
use crate::ops::position_embedding::gap_bucket;

/// The queries and the items of a row that has items.
struct Run {
    queries: Range<usize>,
    items: Range<usize>,
}

impl Run {
    fn pairs(&self) -> usize {
        self.queries.len() * self.items.len()
    }
}

/// The floats of each input, and none for those that the layer lacks.
type Inputs<'a> = [&'a [f32]; 6];

fn inputs_of<'a>(step: &Step<'a>) -> Inputs<'a> {
    std::array::from_fn(|at| if at < step.inputs.len() { step.input(at).floats() } else { &[] })
}

/// One head's columns of some items, in a matrix with `heads × dim` columns.
#[derive(Clone, Copy)]
struct Part {
    first: usize,
    count: usize,
    stride: usize,
    dim: usize,
}

impl Part {
    /// Copies it out of `all`, to the start of `room`, which then starts after it.
    #[inline(always)]
    fn gather<'a>(self, all: &[f32], room: &mut &'a mut [f32]) -> Matrix<'a> {
        let copy = take(room, self.count * self.dim);
        for (to, from) in copy.chunks_exact_mut(self.dim).zip(all[self.first..].chunks(self.stride))
        {
            zip_row(to, from, |_, x| x);
        }
        Matrix::new(copy, self.dim)
    }

    /// Writes `scale × a × b` to its place in `all`.
    #[inline(always)]
    fn write_product(
        self,
        all: &mut [f32],
        (scale, a, b): (f32, Matrix<'_>, Matrix<'_>),
        (room, multiplier): (&mut [f32], &mut Multiplier),
    ) {
        let product = &mut room[..self.count * self.dim];
        multiplier.product(product, Onto::Zero, a, b);
        for (to, from) in all[self.first..].chunks_mut(self.stride).zip(product.chunks(self.dim)) {
            zip_row(&mut to[..self.dim], from, |_, x| x * scale);
        }
    }
}

fn take<'a>(room: &mut &'a mut [f32], len: usize) -> &'a mut [f32] {
    room.split_off_mut(..len).expect("`room_for` has counted it")
}

impl Attention {
    fn runs<'a>(&self, step: &Step<'a>) -> impl Iterator<Item = Run> + use<'a> {
        let (ends, has_one_query) =
            (step.input(KEYS).offsets().unwrap_or_default(), self.has_one_query);
        ends.windows(2).enumerate().filter(|(_, ends)| ends[0] < ends[1]).map(move |(row, ends)| {
            let items = ends[0] as usize..ends[1] as usize;
            Run { queries: if has_one_query { row..row + 1 } else { items.clone() }, items }
        })
    }

    fn room_for(&self, run: &Run) -> usize {
        5 * run.pairs() + 3 * run.items.len() * (self.key_dim + self.value_dim)
    }

    /// A head's part of the queries, the keys, the values and the output.
    fn parts(&self, Run { queries, items }: &Run, head: usize) -> [Part; 4] {
        let (keys, values) = (self.key_dim, self.value_dim);
        [(queries, keys), (items, keys), (items, values), (queries, values)].map(|(of, dim)| {
            let stride = self.heads * dim;
            Part { first: of.start * stride + head * dim, count: of.len(), stride, dim }
        })
    }

    /// The number of its row's items that a query sees.
    fn seen_by(&self, query: usize, run: &Run) -> usize {
        if self.causal { query + 1 } else { run.items.len() }
    }

    /// Calls `each` with the place of each score that counts, and its bucket in the bias `input`.
    #[inline(always)]
    fn for_each_bucket(
        &self,
        inputs: &Inputs<'_>,
        input: usize,
        run: &Run,
        mut each: impl FnMut(usize, usize),
    ) {
        let (count, last) = (run.items.len(), inputs[input].len() - 1);
        for query in 0..run.queries.len() {
            let own = if self.has_one_query { count - 1 } else { query };
            let keys = 0..self.seen_by(query, run);
            if Some(input) == self.by_time {
                let times = &inputs[TIMES][run.items.clone()];
                keys.for_each(|key| each(query * count + key, gap_bucket(times[own] - times[key])));
            } else {
                keys.for_each(|key| each(query * count + key, own.abs_diff(key).min(last)));
            }
        }
    }

    /// The sum of the biases for each of a row's scores.
    #[inline(always)]
    fn biases<'a>(&self, inputs: &Inputs<'_>, run: &Run, room: &mut &'a mut [f32]) -> &'a [f32] {
        let biases = take(room, run.pairs());
        biases.fill(0.0);
        for input in self.by_distance.into_iter().chain(self.by_time) {
            let table = inputs[input];
            self.for_each_bucket(inputs, input, run, |at, bucket| biases[at] += table[bucket]);
        }
        biases
    }

    /// Turns the products of queries and keys into `scores`, and gives their `weights`.
    #[inline(always)]
    fn weigh(&self, run: &Run, biases: &[f32], scores: &mut [f32], weights: &mut [f32]) {
        scores.iter_mut().zip(biases).for_each(|(score, bias)| *score = *score * self.scale + bias);
        let rows = weights.chunks_exact_mut(run.items.len()).zip(scores.chunks(run.items.len()));
        for (query, (weights, scores)) in rows.enumerate() {
            let (weights, unseen) = weights.split_at_mut(self.seen_by(query, run));
            unseen.fill(0.0);
            if self.weights == Weights::Silu {
                weights.iter_mut().zip(scores).for_each(|(weight, x)| *weight = x * logistic(*x));
            } else {
                zip_row(weights, scores, |_, x| x);
                softmax(weights);
            }
        }
    }

    pub(super) fn attend(&self, step: &mut Step<'_>, output: &mut [f32]) {
        let inputs = inputs_of(step);
        output.fill(0.0);
        vectorized(
            #[inline(always)]
            || {
                for run in self.runs(step) {
                    let (mut room, multiplier) = step.scratch.split(self.room_for(&run));
                    let biases = self.biases(&inputs, &run, &mut room);
                    for head in 0..self.heads {
                        let (parts, room) = (self.parts(&run, head), &mut &mut *room);
                        let [q, k, v] =
                            [QUERIES, KEYS, VALUES].map(|at| parts[at].gather(inputs[at], room));
                        let (scores, weights) = (take(room, run.pairs()), take(room, run.pairs()));
                        multiplier.product(scores, Onto::Zero, q, k.transpose());
                        self.weigh(&run, biases, scores, weights);
                        let weights = Matrix::new(weights, run.items.len());
                        parts[3].write_product(output, (1.0, weights, v), (room, multiplier));
                    }
                }
            },
        );
    }

    /// Turns the gradients of the `weights` into those of the `scores`.
    #[inline(always)]
    fn weigh_back(&self, run: &Run, [scores, weights]: [&[f32]; 2], gradients: &mut [f32]) {
        let [scores, weights] = [scores, weights].map(|it| it.chunks_exact(run.items.len()));
        let rows = gradients.chunks_exact_mut(run.items.len()).zip(scores.zip(weights));
        for (query, (gradients, (scores, weights))) in rows.enumerate() {
            let (gradients, unseen) = gradients.split_at_mut(self.seen_by(query, run));
            unseen.fill(0.0);
            if self.weights == Weights::Silu {
                gradients.iter_mut().zip(scores).for_each(|(g, x)| *g *= silu_slope(*x));
            } else {
                let mean = dot(gradients, &weights[..gradients.len()]);
                zip_row(gradients, weights, |g, weight| weight * (g - mean));
            }
        }
    }

    /// Makes `all` the gradients of all inputs, one after the other.
    pub(super) fn differentiate(&self, step: &mut Step<'_>, all: &mut Vec<f32>) {
        let (inputs, dy) = (inputs_of(step), step.output_gradient());
        all.resize(step.floats_before(step.inputs.len()), 0.0);
        let mut rest = &mut all[..];
        let mut gradients = inputs.map(|input| take(&mut rest, input.len()));
        vectorized(
            #[inline(always)]
            || {
                for run in self.runs(step) {
                    let (mut room, multiplier) = step.scratch.split(self.room_for(&run));
                    let (biases, of_biases) =
                        (self.biases(&inputs, &run, &mut room), take(&mut room, run.pairs()));
                    of_biases.fill(0.0);
                    for head in 0..self.heads {
                        let (parts, room) = (self.parts(&run, head), &mut &mut *room);
                        let [q, k, v] =
                            [QUERIES, KEYS, VALUES].map(|at| parts[at].gather(inputs[at], room));
                        let dy = parts[3].gather(dy, room);
                        let [scores, weights, of_scores] =
                            [(); 3].map(|()| take(room, run.pairs()));
                        multiplier.product(scores, Onto::Zero, q, k.transpose());
                        self.weigh(&run, biases, scores, weights);
                        multiplier.product(of_scores, Onto::Zero, dy, v.transpose());
                        self.weigh_back(&run, [scores, weights], of_scores);
                        zip_row(of_biases, of_scores, |sum, g| sum + g);
                        let [weights, of_scores] =
                            [weights, of_scores].map(|it| Matrix::new(it, run.items.len()));
                        let products = [
                            (self.scale, of_scores, k),
                            (self.scale, of_scores.transpose(), q),
                            (1.0, weights.transpose(), dy),
                        ];
                        for (input, product) in products.into_iter().enumerate() {
                            parts[input].write_product(
                                gradients[input],
                                product,
                                (room, multiplier),
                            );
                        }
                    }
                    for input in self.by_distance.into_iter().chain(self.by_time) {
                        let table = &mut *gradients[input];
                        self.for_each_bucket(&inputs, input, &run, |at, bucket| {
                            table[bucket] += of_biases[at]
                        });
                    }
                }
            },
        );
    }
}
