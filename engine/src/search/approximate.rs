//! An inverted file (IVF): items are clustered, and a search looks only at the most promising clusters.
//!
//! Building and searching are both matrix products, which is why it is built in seconds where a graph
//! of neighbours takes many minutes.

use oxteam_base::{Pool, Result, mix64};
use rayon::prelude::*;

use super::{Found, ItemVectors, Query};
use crate::device::math::dot;
use crate::device::matmul::{Matrix, Multiplier, Onto};

/// The items for each cluster that k-means learns from, and its number of rounds.
const SAMPLE_PER_CLUSTER: usize = 32;
const ROUNDS: usize = 8;
/// The most scores of one product, unless a single row has more.
const TILE_FLOATS: usize = 1 << 17;

struct Cluster {
    items: Vec<u32>,
    /// Their vectors, a column for each.
    columns: Vec<f32>,
}

/// An index of [`ItemVectors`], with a copy of them.
pub struct InvertedFile {
    /// The [`typical_vectors`] of the clusters, a column for each.
    centres: Vec<f32>,
    clusters: Vec<Cluster>,
    probes: usize,
}

impl InvertedFile {
    /// A search looks at the `probes` clusters whose centres score best.
    pub fn new(items: &ItemVectors, probes: usize, pool: &Pool) -> Result<Self> {
        let (count, dim) = (items.count(), items.dim);
        let wanted = (2 * count.isqrt()).min(count);
        // Items are numbered by popularity, so a sample takes them in the order of their hashes.
        let mut order = Vec::from_iter(0..count as u32);
        pool.install(|| {
            order.par_sort_unstable_by_key(|item| mix64((*item).into()));
            let sample = &order[..count.min(SAMPLE_PER_CLUSTER * wanted)];
            let mut centres = items.gather(&order[..wanted]);
            for _ in 0..ROUNDS {
                centres = means(items, &assign(items, sample, &centres));
            }
            order.par_sort_unstable();
            let members = assign(items, &order, &centres);
            let centres = transposed(&typical_vectors(items, &members), dim);
            let cluster = |own: Vec<u32>| Cluster {
                columns: transposed(&items.gather(&own), dim),
                items: own,
            };
            let clusters: Vec<Cluster> = members.into_par_iter().map(cluster).collect();
            Ok(Self { centres, probes: probes.min(clusters.len()), clusters })
        })
    }

    /// The answers, without ranks. A query for which it finds too few items is searched for exactly.
    pub fn search(&self, items: &ItemVectors, queries: &[Query<'_>], top: usize) -> Vec<Found> {
        let mut scorer = Scorer::new(items.dim);
        let mut found = vec![Found::default(); queries.len()];
        let mut to_beat = vec![f32::NEG_INFINITY; queries.len()];
        // With a query of zeros all items tie, and the centres cannot say which come first.
        let is_directed = |at: &usize| queries[*at].vector.iter().any(|x| *x != 0.0);
        let directed = Vec::from_iter((0..queries.len()).filter(is_directed));
        let vector = |at: usize| queries[at].vector;

        let (mut visitors, mut ranked) = (vec![Vec::new(); self.clusters.len()], Vec::new());
        scorer.each_row(&directed, vector, &self.centres, |at, scores| {
            ranked.clear();
            ranked.extend(scores.iter().copied().zip(0..));
            ranked.select_nth_unstable_by(self.probes - 1, |a, b| b.0.total_cmp(&a.0));
            ranked[..self.probes].iter().for_each(|(_, it): &(_, usize)| visitors[*it].push(at));
        });
        // Cluster by cluster, so that each comes from memory once for all of its queries.
        for (cluster, visitors) in self.clusters.iter().zip(&visitors) {
            scorer.each_row(visitors, vector, &cluster.columns, |at, scores| {
                let (found, least) = (&mut found[at], &mut to_beat[at]);
                for (item, score) in cluster.items.iter().zip(scores) {
                    if *score >= *least && !queries[at].excluded.contains(item) {
                        found.offer((*item, *score), top, least);
                    }
                }
            });
        }
        found.iter_mut().for_each(|found| _ = found.cut(top));

        let short = Vec::from_iter((0..queries.len()).filter(|at| found[*at].top.len() < top));
        let again = Vec::from_iter(short.iter().map(|at| queries[*at]));
        for (at, exact) in short.iter().zip(items.search(&again, 0..items.count(), top)) {
            found[*at] = exact;
        }
        found
    }
}

/// Multiplies many vectors by one matrix, a tile at a time.
struct Scorer {
    dim: usize,
    multiplier: Multiplier,
    rows: Vec<f32>,
    scores: Vec<f32>,
}

impl Scorer {
    fn new(dim: usize) -> Self {
        Self { dim, multiplier: Multiplier::default(), rows: Vec::new(), scores: Vec::new() }
    }

    /// Gives `each` every key, and its vector's dot products with the `columns`.
    fn each_row<'a, K: Copy>(
        &mut self,
        keys: &[K],
        vector: impl Fn(K) -> &'a [f32],
        columns: &[f32],
        mut each: impl FnMut(K, &[f32]),
    ) {
        let Self { dim, multiplier, rows, scores } = self;
        let len = columns.len() / *dim;
        for keys in keys.chunks(TILE_FLOATS.div_ceil(len)) {
            rows.clear();
            keys.iter().for_each(|key| rows.extend_from_slice(vector(*key)));
            scores.resize(keys.len() * len, 0.0);
            let (left, right) = (Matrix::new(rows, *dim), Matrix::new(columns, len));
            multiplier.product(scores, Onto::Zero, left, right);
            keys.iter().zip(scores.chunks_exact(len)).for_each(|(key, row)| each(*key, row));
        }
    }
}

/// Groups some items by their nearest centre, on the current pool. Empty groups are left out.
fn assign(items: &ItemVectors, some: &[u32], centres: &[f32]) -> Vec<Vec<u32>> {
    let halves = Vec::from_iter(centres.chunks_exact(items.dim).map(|it| dot(it, it) / 2.0));
    let columns = transposed(centres, items.dim);
    let nearest_of = |some: &[u32]| {
        let mut nearest = Vec::with_capacity(some.len());
        let each = |_, scores: &[f32]| nearest.push(nearest_centre(scores, &halves));
        Scorer::new(items.dim).each_row(some, |item| items.vector(item), &columns, each);
        nearest
    };
    let nearest: Vec<usize> = some.par_chunks(4096).flat_map_iter(nearest_of).collect();
    let mut members = vec![Vec::new(); halves.len()];
    nearest.iter().zip(some).for_each(|(centre, item)| members[*centre].push(*item));
    members.retain(|own| !own.is_empty());
    members
}

/// The distance is least where the dot product, less half the centre's squared length, is greatest.
fn nearest_centre(scores: &[f32], halves: &[f32]) -> usize {
    let mut best = (f32::NEG_INFINITY, 0);
    for (first, (scores, halves)) in (0..).step_by(32).zip(scores.chunks(32).zip(halves.chunks(32)))
    {
        let closeness = scores.iter().zip(halves).map(|(score, half)| score - half);
        // A sum vectorises, and a running maximum does not.
        if closeness.clone().map(|it| u32::from(it > best.0)).sum::<u32>() > 0 {
            best = closeness.zip(first..).fold(best, |a, b| if b.0 > a.0 { b } else { a });
        }
    }
    best.1
}

fn means(items: &ItemVectors, members: &[Vec<u32>]) -> Vec<f32> {
    let mut means = vec![0.0; members.len() * items.dim];
    means.par_chunks_mut(items.dim).zip(members).for_each(|(mean, own)| {
        for item in own {
            mean.iter_mut().zip(items.vector(*item)).for_each(|(sum, x)| *sum += x);
        }
        mean.iter_mut().for_each(|sum| *sum /= own.len() as f32);
    });
    means
}

/// The clusters' means, each stretched to the mean length of its items.
///
/// A loose cluster has a short mean, yet its best item scores far above that. Ranked by their plain
/// means, the tight clusters would take the probes.
fn typical_vectors(items: &ItemVectors, members: &[Vec<u32>]) -> Vec<f32> {
    let length = |vector: &[f32]| dot(vector, vector).sqrt();
    let mut vectors = means(items, members);
    vectors.par_chunks_mut(items.dim).zip(members).for_each(|(mean, own)| {
        let total: f32 = own.iter().map(|item| length(items.vector(*item))).sum();
        let stretch = total / own.len() as f32 / length(mean);
        // A mean of zeros has no direction.
        if stretch.is_finite() {
            mean.iter_mut().for_each(|x| *x *= stretch);
        }
    });
    vectors
}

fn transposed(rows: &[f32], dim: usize) -> Vec<f32> {
    (0..dim).flat_map(|column| rows.iter().skip(column).step_by(dim).copied()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_is_ranked_by_a_vector_as_long_as_its_items() {
        let loose = [3.0, 4.0, 3.0, -4.0];
        let (tight, opposed) = ([0.0, 2.0, 0.0, 4.0], [1.0, 0.0, -1.0, 0.0]);
        let items = ItemVectors::new(2, [loose, tight, opposed].concat());
        let vectors = typical_vectors(&items, &[vec![0, 1], vec![2, 3], vec![4, 5]]);
        assert_eq!(vectors, [5.0, 0.0, 0.0, 3.0, 0.0, 0.0]);
    }

    #[test]
    fn few_probes_find_most_of_clustered_items_and_all_probes_find_all() {
        let (mut rng, dim, top) = (fastrand::Rng::with_seed(5), 12, 5);
        // Small whole numbers have exact products, and many ties.
        let topics: Vec<f32> = (0..40 * dim).map(|_| rng.i8(-9..=9).into()).collect();
        let mut draw = |count: usize| {
            let around = topics.iter().cycle().take(count * dim);
            Vec::from_iter(around.map(|x| x + f32::from(rng.i8(-1..=1))))
        };
        let (items, mut vectors) = (ItemVectors::new(dim, draw(4000)), draw(100));
        vectors[..dim].fill(0.0);
        let excluded = Vec::from_iter(0..500);
        let query = |vector| Query { vector, excluded: &excluded, target: None };
        let queries = Vec::from_iter(vectors.chunks(dim).map(query));
        let exact = items.search(&queries, 0..items.count(), top);
        let hits = |probes: usize| {
            let index = InvertedFile::new(&items, probes, &Pool::default()).unwrap();
            let found = index.search(&items, &queries, top);
            assert!(found.iter().all(|it| it.top.len() == top) && found[0].top == exact[0].top);
            let shared =
                |(a, b): (&Found, &Found)| a.top.iter().filter(|x| b.top.contains(x)).count();
            found.iter().zip(&exact).map(shared).sum::<usize>()
        };
        let [one, few, all] = [1, 8, 1000].map(hits);
        assert!(one < few && few > 475 && all == 500, "{one}, {few}, {all}");
    }
}
