//! The losses over candidates on the CPU, for one block of queries and one tile of candidates at a time.
//!
//! A tile has a row for each candidate and a column for each query, so sums over candidates are sums
//! of whole vectors. A first pass over the tiles finds each query's totals, and a second the gradients.

use std::ops::Range;

use oxteam_base::{Error, Result};

use super::{CANDIDATES, CandidateLoss, LOG_Q, QUERIES, TARGETS};
use crate::device::math::{dot, exp, larger};
use crate::device::matmul::{Matrix, Multiplier, Onto};
use crate::device::simd::{vectorized, zip_row};
use crate::graph::Step;

/// Whole panels of a product, and together a quarter of a megabyte.
const BLOCK: usize = 240;
const TILE: usize = 256;
/// So many tiles are kept for the second pass. Any others are computed again.
const KEPT_TILES: usize = 64;

type PerQuery<T> = [T; BLOCK];

/// Some queries that have a target.
struct Block {
    len: usize,
    queries: PerQuery<usize>,
    targets: PerQuery<usize>,
    /// The targets' ids, in a batch whose candidates may repeat.
    ids: PerQuery<u64>,
    /// The targets' scores.
    own: PerQuery<f32>,
    /// Softmax: the largest score so far, and the sum of the exponentials of the scores less that.
    /// Pairwise: the number of negatives, and the sum of their weights.
    top: PerQuery<f32>,
    sum: PerQuery<f64>,
    /// Pairwise: the sum of the negatives' losses.
    losses: PerQuery<f64>,
}

/// What all tiles of a block read.
struct Tiles<'a> {
    op: &'a CandidateLoss,
    candidates: &'a [f32],
    ids: &'a [u64],
    log_q: &'a [f32],
    /// The block's queries over the temperature, one in each column.
    columns: Matrix<'a>,
}

impl Tiles<'_> {
    fn of(&self, range: &Range<usize>) -> Matrix<'_> {
        Matrix::new(
            &self.candidates[range.start * self.op.width..range.end * self.op.width],
            self.op.width,
        )
    }

    /// Fills `tile` with scores. Those that do not count are minus infinity.
    #[inline(always)]
    fn score(
        &self,
        range: &Range<usize>,
        block: &Block,
        tile: &mut [f32],
        multiplier: &mut Multiplier,
    ) {
        multiplier.product(tile, Onto::Zero, self.of(range), self.columns);
        for (candidate, scores) in range.clone().zip(tile.chunks_exact_mut(block.len)) {
            if let Some(log_q) = self.log_q.get(candidate) {
                scores.iter_mut().for_each(|score| *score -= log_q);
            }
            if let Some(id) = self.ids.get(candidate) {
                for (score, (own, target)) in
                    scores.iter_mut().zip(block.ids.iter().zip(&block.targets))
                {
                    *score = if (own == id) & (*target != candidate) {
                        f32::NEG_INFINITY
                    } else {
                        *score
                    };
                }
            }
        }
        if self.op.is_pairwise {
            block.targets_in(range).for_each(|(_, at)| tile[at] = f32::NEG_INFINITY);
        }
    }
}

impl Block {
    /// Each query whose target is in a tile, and the place of that score there.
    fn targets_in(&self, range: &Range<usize>) -> impl Iterator<Item = (usize, usize)> + use<'_> {
        let (range, targets) = (range.clone(), self.targets[..self.len].iter().enumerate());
        let start = range.start;
        let within = targets.filter(move |(_, target)| range.contains(target));
        within.map(move |(query, target)| (query, (target - start) * self.len + query))
    }

    /// Raises `top` to a tile's largest scores.
    #[inline(always)]
    fn raise_top(&mut self, tile: &[f32]) {
        let before = self.top;
        for scores in tile.chunks_exact(self.len) {
            self.top.iter_mut().zip(scores).for_each(|(top, score)| *top = larger(*top, *score));
        }
        for (sum, (before, top)) in self.sum.iter_mut().zip(before.iter().zip(&self.top)) {
            *sum *= f64::from(exp(before - top));
        }
    }

    /// Adds a tile's scores to the pairwise losses, and counts them.
    #[inline(always)]
    fn add_pairs(&mut self, tile: &[f32]) {
        // Factors of 2 at most can be multiplied up, so that logarithms are few.
        for rows in tile.chunks(64 * self.len) {
            let (mut margins, mut factors) = ([0.0f32; BLOCK], [1.0f32; BLOCK]);
            for scores in rows.chunks_exact(self.len) {
                for (query, score) in scores.iter().enumerate().take(BLOCK) {
                    let margin = score - self.own[query];
                    margins[query] += larger(margin, 0.0);
                    factors[query] *= 1.0 + exp(-margin.abs());
                    self.top[query] += f32::from(*score != f32::NEG_INFINITY);
                }
            }
            for query in 0..self.len {
                self.losses[query] += f64::from(margins[query] + factors[query].ln());
            }
        }
    }
}

/// Turns scores into gradients, up to a factor for each query, and returns their sums. `from` is what
/// each query's scores are measured from.
#[inline(always)]
fn weigh(tile: &mut [f32], from: &[f32], is_pairwise: bool) -> PerQuery<f32> {
    let mut sums = [0.0; BLOCK];
    for scores in tile.chunks_exact_mut(from.len()) {
        for (score, (from, sum)) in scores.iter_mut().zip(from.iter().zip(&mut sums)) {
            let odds = exp(*score - from);
            *score = if is_pairwise { odds / (1.0 + odds) } else { odds };
            *sum += *score;
        }
    }
    sums
}

impl CandidateLoss {
    /// Each query that has a target, and that target's place.
    pub(super) fn targets<'a>(
        &self,
        step: &Step<'a>,
    ) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        let targets = step.input(TARGETS);
        let places = targets.floats().iter().enumerate().filter(|(_, place)| **place >= 0.0);
        let own = (0..targets.ids().len()).map(|query| (query, query));
        places.map(|(query, place)| (query, *place as usize)).chain(own)
    }

    pub(super) fn check_targets(&self, step: &Step<'_>) -> Result<()> {
        let count = step.input(CANDIDATES).items();
        let is_wrong =
            |place: &&f32| **place >= 0.0 && (**place as usize >= count || place.fract() != 0.0);
        step.input(TARGETS).floats().iter().find(is_wrong).map_or(Ok(()), |place| {
            Err(Error::data(format!(
                "the target {place} is no place among the batch's {count} candidates"
            )))
        })
    }

    /// Computes the `losses`, and the `gradients` of the queries and then of the candidates. Those are
    /// for the given gradients of the losses, or else for ones.
    pub(super) fn sweep(
        &self,
        step: &mut Step<'_>,
        mut losses: Option<&mut [f32]>,
        mut gradients: Option<(&mut Vec<f32>, Option<&[f32]>)>,
    ) {
        if let Some((all, _)) = &mut gradients {
            all.clear();
            all.resize(step.floats_before(TARGETS), 0.0);
        }
        let (total, mut targets) = (self.targets(step).count(), self.targets(step));
        let size = total.div_ceil(total.div_ceil(BLOCK).max(1)).next_multiple_of(16).max(1);
        for first in (0..total).step_by(size) {
            let mut block = Block {
                len: size.min(total - first),
                queries: [0; BLOCK],
                targets: [0; BLOCK],
                ids: [0; BLOCK],
                own: [0.0; BLOCK],
                top: [if self.is_pairwise { 0.0 } else { f32::MIN }; BLOCK],
                sum: [0.0; BLOCK],
                losses: [0.0; BLOCK],
            };
            for (at, (query, target)) in targets.by_ref().take(size).enumerate() {
                (block.queries[at], block.targets[at]) = (query, target);
                block.ids[at] = step.input(TARGETS).ids().get(target).copied().unwrap_or(0);
            }
            let gradients = gradients.as_mut().map(|(all, dy)| (&mut all[..], *dy));
            vectorized(
                #[inline(always)]
                || self.sweep_block(step, &mut block, gradients),
            );
            let Some(losses) = &mut losses else { continue };
            for at in 0..block.len {
                losses[block.queries[at]] = match self.is_pairwise {
                    true => block.losses[at] as f32 / block.top[at].max(1.0),
                    false => block.top[at] - block.own[at] + block.sum[at].ln() as f32,
                };
            }
        }
    }

    #[inline(always)]
    fn sweep_block(
        &self,
        step: &mut Step<'_>,
        block: &mut Block,
        gradients: Option<(&mut [f32], Option<&[f32]>)>,
    ) {
        let [queries, candidates] = [QUERIES, CANDIDATES].map(|input| step.input(input).floats());
        let log_q = if self.has_log_q { step.input(LOG_Q).floats() } else { &[] };
        let (ids, width, len) = (step.input(TARGETS).ids(), self.width, block.len);
        let count = candidates.len() / width;
        let ranges =
            (0..count).step_by(TILE).map(|start| start..count.min(start + TILE)).enumerate();
        let kept = if gradients.is_some() { count.div_ceil(TILE).min(KEPT_TILES) } else { 0 };
        let (room, multiplier) =
            step.scratch.split(len * (3 * width + count.div_ceil(TILE) + (kept + 1) * TILE) + 16);
        let start = room.as_ptr().align_offset(64);
        let (stored, room) = room[start..].split_at_mut(len * (kept + 1) * TILE);
        let (rows, room) = room.split_at_mut(len * width);
        let (columns, room) = room.split_at_mut(len * width);
        let (of_rows, origins) = room.split_at_mut(len * width);
        for (at, row) in rows.chunks_exact_mut(width).enumerate() {
            zip_row(row, &queries[block.queries[at] * width..], |_, x| x * self.scale);
            row.iter().enumerate().for_each(|(column, x)| columns[column * len + at] = *x);
            block.own[at] = dot(row, &candidates[block.targets[at] * width..][..width]);
        }
        let tiles = Tiles { op: self, candidates, ids, log_q, columns: Matrix::new(columns, len) };
        let place_of = |number: usize, range: &Range<usize>| {
            let start = number.min(kept) * TILE * len;
            start..start + range.len() * len
        };

        for (number, range) in ranges.clone() {
            let (tile, from) =
                (&mut stored[place_of(number, &range)], &mut origins[number * len..][..len]);
            tiles.score(&range, block, tile, multiplier);
            if self.is_pairwise {
                block.add_pairs(tile);
                from.copy_from_slice(&block.own[..len]);
            } else {
                let mut own = block.own;
                block.targets_in(&range).for_each(|(query, at)| own[query] = tile[at]);
                block.own = own;
                block.raise_top(tile);
                from.copy_from_slice(&block.top[..len]);
            }
            let sums = weigh(tile, from, self.is_pairwise);
            block.sum.iter_mut().zip(sums).for_each(|(sum, part)| *sum += f64::from(part));
        }

        let Some((all, dy)) = gradients else { return };
        let (of_queries, of_candidates) = all.split_at_mut(queries.len());
        let dy: PerQuery<f32> = block.queries.map(|query| dy.map_or(1.0, |dy| dy[query]));
        of_rows.fill(0.0);
        // Backwards, as the latest tiles are the likeliest to be in a cache.
        for (number, range) in ranges.rev() {
            let (tile, from) =
                (&mut stored[place_of(number, &range)], &origins[number * len..][..len]);
            if number >= kept {
                tiles.score(&range, block, tile, multiplier);
                weigh(tile, from, self.is_pairwise);
            }
            let mut factors = [0.0; BLOCK];
            for at in 0..len {
                factors[at] = match self.is_pairwise {
                    true => dy[at] / larger(block.top[at], 1.0),
                    false => dy[at] * exp(from[at] - block.top[at]) / block.sum[at] as f32,
                };
            }
            for row in tile.chunks_exact_mut(len) {
                row.iter_mut().zip(&factors).for_each(|(weight, factor)| *weight *= factor);
            }
            for (query, at) in block.targets_in(&range) {
                tile[at] -= if self.is_pairwise {
                    factors[query] * block.sum[query] as f32
                } else {
                    dy[query]
                };
            }
            let (tile, own) = (Matrix::new(tile, len), range.start * width..range.end * width);
            multiplier.product(
                &mut of_candidates[own],
                Onto::Output,
                tile,
                Matrix::new(rows, width),
            );
            multiplier.product(of_rows, Onto::Output, tile.transpose(), tiles.of(&range));
        }
        for (query, row) in block.queries.iter().zip(of_rows.chunks_exact(width)) {
            zip_row(&mut of_queries[query * width..][..width], row, |_, g| g * self.scale);
        }
    }
}
