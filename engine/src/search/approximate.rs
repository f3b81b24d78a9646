//! Searching a graph of neighbours (HNSW), which looks at only a few of the items.

use instant_distance::{Builder, HnswMap, Point, Search};
use oxteam_base::{Pool, Result};

use super::{Found, ItemVectors, Query};
use crate::device::math::{dot, sum_of};
use crate::device::simd::vectorized;

/// The neighbours that are considered for each item while the graph is built.
const BUILDING_WIDTH: usize = 64;

/// An item's vector with one more float, which makes all equally long. A query has 0 there, so the
/// nearest item is the one with the largest dot product.
#[derive(Clone)]
struct Lifted(Box<[f32]>, f32);

impl Point for Lifted {
    fn distance(&self, other: &Self) -> f32 {
        let square = |a: f32, b: f32| (a - b) * (a - b);
        let own = vectorized(
            #[inline(always)]
            || sum_of([&self.0, &other.0], square),
        );
        own + square(self.1, other.1)
    }
}

/// An index of [`ItemVectors`].
pub struct NeighbourGraph(HnswMap<Lifted, u32>);

impl NeighbourGraph {
    /// A search keeps the `width` nearest items that it has met.
    pub fn new(items: &ItemVectors, width: usize, pool: &Pool) -> Result<Self> {
        let vectors = items.values.chunks_exact(items.dim);
        let longest = vectors.clone().map(|it| dot(it, it)).fold(0.0, f32::max);
        let points = vectors.map(|it| Lifted(it.into(), (longest - dot(it, it)).sqrt())).collect();
        let builder = Builder::default().seed(0).ef_construction(BUILDING_WIDTH).ef_search(width);
        pool.install(|| Ok(Self(builder.build(points, (0..items.count() as u32).collect()))))
    }

    /// The answers, without ranks. A query for which it finds too few items is searched for exactly.
    pub fn search(&self, items: &ItemVectors, queries: &[Query<'_>], top: usize) -> Vec<Found> {
        let mut search = Search::default();
        let answer = |query: &Query<'_>| {
            let point = Lifted(query.vector.into(), 0.0);
            let near = self.0.search(&point, &mut search).map(|it| *it.value);
            let kept = near.filter(|item| !query.excluded.contains(item)).take(top);
            let scored = kept.map(|item| (item, items.score(query.vector, item)));
            let mut found = Found { top: scored.collect(), rank: None };
            // With a query of zeros all items tie, and the graph cannot know which come first.
            if found.top.len() < top || query.vector.iter().all(|x| *x == 0.0) {
                return items.search(&[*query], 0..items.count(), top).remove(0);
            }
            found.cut(top);
            found
        };
        queries.iter().map(answer).collect()
    }
}
