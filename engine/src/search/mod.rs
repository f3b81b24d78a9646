//! Finding the items whose vectors have the largest dot products with a query's.

mod approximate;

use std::ops::Range;

pub use self::approximate::InvertedFile;
use crate::device::math::dot;
use crate::device::matmul::{Matrix, Multiplier, Onto};
use crate::device::simd::vectorized;

/// The items of a tile of scores, which has a row for each of them and a column for each query.
const TILE: usize = 256;

/// A vector for each item. Of two items with equal scores, the one with the lower number is better.
pub struct ItemVectors {
    dim: usize,
    values: Vec<f32>,
}

/// What to search for.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    /// As wide as the items' vectors.
    pub vector: &'a [f32],
    /// The items to leave out, in any order.
    pub excluded: &'a [u32],
    /// An item whose rank is wanted.
    pub target: Option<u32>,
}

/// The answer to a [`Query`].
#[derive(Clone, Default)]
pub struct Found {
    /// Items and their scores, the best first.
    pub top: Vec<(u32, f32)>,
    /// The number of items that beat the target, unless that is left out or its score is NaN.
    pub rank: Option<u32>,
}

impl Found {
    /// Keeps the best `top` in order. Returns the score to beat from now on.
    fn cut(&mut self, top: usize) -> f32 {
        // Adding 0 makes -0 equal to 0.
        self.top.sort_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0)));
        self.top.truncate(top);
        self.top.get(top - 1).map_or(f32::NEG_INFINITY, |(_, score)| *score)
    }

    /// Notes an item that may be among the best, and now and then raises the score to beat.
    #[inline(always)]
    fn offer(&mut self, scored: (u32, f32), top: usize, to_beat: &mut f32) {
        self.top.push(scored);
        if self.top.len() > top.saturating_add(top / 2) {
            *to_beat = self.cut(top);
        }
    }

    /// Adds the best of other items.
    pub fn merge(&mut self, other: &Self, top: usize) {
        self.top.extend(&other.top);
        self.cut(top);
    }
}

impl ItemVectors {
    /// So many queries are searched for together, at the least cost for each.
    pub const BLOCK: usize = 240;

    /// `values` has `dim` floats for each item.
    pub fn new(dim: usize, values: Vec<f32>) -> Self {
        Self { dim, values }
    }

    /// The floats of one vector.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The number of items.
    pub fn count(&self) -> usize {
        self.values.len() / self.dim
    }

    /// All vectors, one after the other.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    fn of(&self, items: Range<usize>) -> &[f32] {
        &self.values[items.start * self.dim..items.end * self.dim]
    }

    fn vector(&self, item: u32) -> &[f32] {
        self.of(item as usize..item as usize + 1)
    }

    fn gather(&self, items: &[u32]) -> Vec<f32> {
        items.iter().flat_map(|item| self.vector(*item)).copied().collect()
    }

    fn score(&self, vector: &[f32], item: u32) -> f32 {
        dot(vector, self.vector(item))
    }

    /// The exact answers among these `items`, on the calling thread. `top` is 1 or more.
    pub fn search(&self, queries: &[Query<'_>], items: Range<usize>, top: usize) -> Vec<Found> {
        let (mut found, mut multiplier) =
            (vec![Found::default(); queries.len()], Multiplier::default());
        let size = queries.len().div_ceil(queries.len().div_ceil(Self::BLOCK).max(1)).max(1);
        for (queries, found) in queries.chunks(size).zip(found.chunks_mut(size)) {
            vectorized(
                #[inline(always)]
                || self.search_block(queries, (items.clone(), top), found, &mut multiplier),
            );
        }
        found
    }

    #[inline(always)]
    fn search_block(
        &self,
        queries: &[Query<'_>],
        (items, top): (Range<usize>, usize),
        found: &mut [Found],
        multiplier: &mut Multiplier,
    ) {
        let len = queries.len();
        let columns: Vec<f32> =
            (0..self.dim * len).map(|at| queries[at % len].vector[at / len]).collect();
        let target = |query: &Query<'_>| query.target.filter(|it| !query.excluded.contains(it));
        let targets: Vec<u32> = queries.iter().map(|query| target(query).unwrap_or(0)).collect();
        let own: Vec<f32> = queries
            .iter()
            .map(|it| target(it).map_or(f32::NAN, |item| self.score(it.vector, item)))
            .collect();
        // A target gets the very score that the others are compared with, so that it cannot beat itself.
        let mut fixed: Vec<(u32, usize, f32)> = Vec::new();
        for (number, query) in queries.iter().enumerate() {
            fixed.extend(query.excluded.iter().map(|item| (*item, number, f32::NEG_INFINITY)));
            fixed.extend(target(query).map(|item| (item, number, own[number])));
        }
        fixed.retain(|(item, ..)| items.contains(&(*item as usize)));
        fixed.sort_unstable_by_key(|(item, ..)| std::cmp::Reverse(*item));

        let has_targets = own.iter().any(|score| !score.is_nan());
        let (mut to_beat, mut better) = (vec![f32::NEG_INFINITY; len], vec![0u32; len]);
        let mut room = vec![0.0; TILE * len + 16];
        let start = room.as_ptr().align_offset(64);
        for first in items.clone().step_by(TILE) {
            let end = items.end.min(first + TILE);
            let tile = &mut room[start..][..(end - first) * len];
            multiplier.product(
                tile,
                Onto::Zero,
                Matrix::new(self.of(first..end), self.dim),
                Matrix::new(&columns, len),
            );
            while let Some((item, query, score)) = fixed.pop_if(|(item, ..)| (*item as usize) < end)
            {
                tile[(item as usize - first) * len + query] = score;
            }
            for (item, scores) in (first as u32..).zip(tile.chunks_exact(len)) {
                if has_targets {
                    for (better, (score, (own, target))) in
                        better.iter_mut().zip(scores.iter().zip(own.iter().zip(&targets)))
                    {
                        *better += u32::from((score > own) | ((score == own) & (item < *target)));
                    }
                }
                // A sum vectorises, and `any` does not.
                if scores
                    .iter()
                    .zip(&to_beat)
                    .map(|(score, least)| u32::from(score > least))
                    .sum::<u32>()
                    == 0
                {
                    continue;
                }
                for (found, (score, least)) in found.iter_mut().zip(scores.iter().zip(&mut to_beat))
                {
                    if score > least {
                        found.offer((item, *score), top, least);
                    }
                }
            }
        }
        for (found, (better, own)) in found.iter_mut().zip(better.into_iter().zip(own)) {
            found.cut(top);
            found.rank = (!own.is_nan()).then_some(better);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_are_those_of_sorting_all_scores() {
        let mut rng = fastrand::Rng::with_seed(3);
        for (items, dim, count, top) in [(700, 5, 250, 10), (300, 16, 1, 1), (9, 3, 7, 20)] {
            // Small whole numbers have exact products, and many ties.
            let mut draw = |len: usize| Vec::from_iter((0..len).map(|_| rng.i8(-2..=2).into()));
            let (all, vectors) = (ItemVectors::new(dim, draw(items * dim)), draw(count * dim));
            let lists: Vec<Vec<u32>> =
                (0..count).map(|_| (0..6).map(|_| rng.u32(..items as u32)).collect()).collect();
            let queries: Vec<Query> = (vectors.chunks(dim).zip(&lists))
                .map(|(vector, list)| Query { vector, excluded: &list[1..], target: Some(list[0]) })
                .collect();
            let [first, second] =
                [0..items / 2, items / 2..items].map(|part| all.search(&queries, part, top));
            for (at, (query, found)) in
                queries.iter().zip(all.search(&queries, 0..items, top)).enumerate()
            {
                let kept = (0..items as u32).filter(|item| !query.excluded.contains(item));
                let mut sorted: Vec<_> =
                    kept.map(|item| (item, all.score(query.vector, item))).collect();
                sorted.sort_by_key(|(item, score)| (-*score as i32, *item));
                let rank = sorted.iter().position(|(item, _)| Some(*item) == query.target);
                sorted.truncate(top);
                assert_eq!((&found.top, found.rank), (&sorted, rank.map(|it| it as u32)));
                let mut merged = first[at].clone();
                merged.merge(&second[at], top);
                assert_eq!(merged.top, sorted);
            }
        }
    }
}
