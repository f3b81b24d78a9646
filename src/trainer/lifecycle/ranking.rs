//! The metrics of retrieval, which rank the whole catalogue for each held-out item.

use std::collections::BTreeMap;
use std::sync::Arc;

use oxteam_base::Result;
use oxteam_collective::Bytes;
use oxteam_dataset::{Catalogue, Past, Pasts};
use oxteam_engine::{Found, ItemVectors, MetricDesc, MetricOp, Query, Ranking, ValueId};
use oxteam_workers::{BatchCallback, BatchEvent};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::report::{Metrics, POPULAR};
use crate::trainer::RunContext;

/// Terms are summed as whole numbers of this part, so that their order does not matter.
const UNIT: f64 = (1u64 << 52) as f64;

/// Collects the vectors that the workers compute in a pass over the catalogue.
#[derive(Clone, Default)]
pub(super) struct VectorCollector(Arc<Mutex<BTreeMap<u64, Vec<f32>>>>);

impl VectorCollector {
    pub fn callback(&self, vectors: ValueId) -> Box<BatchCallback> {
        let batches = Arc::clone(&self.0);
        Box::new(move |BatchEvent { scope, .. }| {
            let own = scope.read(vectors)?.floats().to_vec();
            batches.lock().insert(scope.batch().origins[0].number, own);
            Ok(())
        })
    }

    /// Gives every rank the vectors of all.
    pub fn share(self, dim: usize, context: &RunContext) -> Result<ItemVectors> {
        let (numbers, values): (Vec<u64>, Vec<_>) =
            std::mem::take(&mut *self.0.lock()).into_iter().unzip();
        let sizes: Vec<_> = numbers.into_iter().zip(values.iter().map(Vec::len)).collect();
        let (what, own) = ("the sharing of the items' vectors", Bytes::from(values.concat()));
        drop(values);
        let sizes = context.all_gather(what, &sizes)?;
        let parts = context.dist.group(&context.cancel).exchange(what, |_| own.clone())?;
        let mut all = vec![0.0; sizes.iter().flatten().map(|(_, size)| size).sum()];
        for (sizes, part) in sizes.iter().zip(&parts) {
            let mut rest: &[f32] = part.view();
            for (number, size) in sizes {
                let start = *number as usize * Catalogue::BATCH * dim;
                all[start..start + size].copy_from_slice(&rest[..*size]);
                rest = &rest[*size..];
            }
        }
        Ok(ItemVectors::new(dim, all))
    }
}

/// How one way of ranking has done.
#[derive(Clone, Default, Deserialize, Serialize)]
struct Totals {
    /// For each metric, the sum of its terms.
    sums: Vec<u128>,
    /// For coverage: each item's best place in any user's list.
    places: Vec<u32>,
}

impl Totals {
    fn add(&mut self, metrics: &[MetricDesc], found: &Found) {
        for (sum, metric) in self.sums.iter_mut().zip(metrics) {
            let Some(rank) =
                found.rank.filter(|rank| metric.k.is_none_or(|k| (*rank as usize) < k))
            else {
                continue;
            };
            let divisor = match metric.op {
                MetricOp::Ndcg => (f64::from(rank) + 2.0).log2(),
                MetricOp::Mrr => f64::from(rank) + 1.0,
                _ => 1.0,
            };
            *sum += (UNIT / divisor) as u128;
        }
        for (place, (item, _)) in (0..).zip(&found.top) {
            self.places
                .get_mut(*item as usize)
                .into_iter()
                .for_each(|best| *best = place.min(*best));
        }
    }

    fn merge(&mut self, other: &Self) {
        self.sums.iter_mut().zip(&other.sums).for_each(|(sum, other)| *sum += other);
        self.places
            .iter_mut()
            .zip(&other.places)
            .for_each(|(best, other)| *best = *other.min(best));
    }
}

/// The model's totals and the baseline's, and what is known of the held-out items.
#[derive(Clone, Default, Deserialize, Serialize)]
struct Outcome {
    totals: [Totals; 2],
    queries: u64,
    /// The held-out items that are left out as their users have had them, and those that are unknown.
    repeated: u64,
    unknown: u64,
}

/// Ranks the catalogue for each row of an evaluation, on the workers' threads.
pub(super) struct Ranker {
    ranking: Ranking,
    items: ItemVectors,
    /// The longest list that any metric looks at.
    top: usize,
    allows_repeats: bool,
    outcome: Mutex<Outcome>,
}

impl Ranker {
    pub fn new(ranking: &Ranking, items: ItemVectors, allows_repeats: bool) -> Arc<Self> {
        let top = ranking
            .metrics
            .iter()
            .filter(|it| it.op == MetricOp::Coverage)
            .filter_map(|it| it.k)
            .max();
        let places = top.map_or(Vec::new(), |_| vec![u32::MAX; items.count()]);
        let totals = Totals { sums: vec![0; ranking.metrics.len()], places };
        let outcome =
            Mutex::new(Outcome { totals: [totals.clone(), totals], ..Outcome::default() });
        Arc::new(Self {
            ranking: ranking.clone(),
            items,
            top: top.unwrap_or(1),
            allows_repeats,
            outcome,
        })
    }

    pub fn callback(self: &Arc<Self>, pasts: Pasts) -> Box<BatchCallback> {
        let ranker = Arc::clone(self);
        Box::new(move |event| ranker.add(event, &pasts))
    }

    fn add(&self, BatchEvent { scope, .. }: &BatchEvent<'_>, pasts: &Pasts) -> Result<()> {
        let (vectors, pasts) =
            (scope.read(self.ranking.towers[0])?, pasts.of_batch(scope.batch())?);
        let queries = queries(vectors.floats(), &pasts, self.allows_repeats);
        let found = self.items.search(&queries, 0..self.items.count(), self.top);
        let popular: Vec<Found> = queries.iter().map(|query| self.most_popular(query)).collect();
        let outcome = &mut *self.outcome.lock();
        for (totals, found) in outcome.totals.iter_mut().zip([found, popular]) {
            found.iter().for_each(|found| totals.add(&self.ranking.metrics, found));
        }
        for query in queries {
            outcome.queries += 1;
            outcome.unknown += u64::from(query.target.is_none());
            outcome.repeated +=
                u64::from(query.target.is_some_and(|it| query.excluded.contains(&it)));
        }
        Ok(())
    }

    /// Items are numbered by their popularity, and those to leave out are sorted.
    fn most_popular(&self, Query { excluded, target, .. }: &Query<'_>) -> Found {
        let offered =
            (0..self.items.count() as u32).filter(|item| excluded.binary_search(item).is_err());
        let rank =
            target.and_then(|target| Some(target - excluded.binary_search(&target).err()? as u32));
        Found { top: offered.take(self.top).map(|item| (item, 0.0)).collect(), rank }
    }

    /// Adds the values over all ranks to `metrics`, and returns warnings about the held-out items.
    pub fn finish(&self, metrics: &mut Metrics, context: &RunContext) -> Result<Vec<String>> {
        let mut all = context.all_gather("the metrics of retrieval", &*self.outcome.lock())?;
        let mut total = all.swap_remove(0);
        for other in all {
            total.totals.iter_mut().zip(&other.totals).for_each(|(own, other)| own.merge(other));
            total.queries += other.queries;
            total.repeated += other.repeated;
            total.unknown += other.unknown;
        }
        let Outcome { totals, queries, repeated, unknown } = total;
        for (prefix, Totals { sums, places }) in ["", POPULAR].iter().zip(&totals) {
            for (MetricDesc { name, op, k, .. }, sum) in self.ranking.metrics.iter().zip(sums) {
                let covered = || places.iter().filter(|place| Some(**place as usize) < *k).count();
                let value = match op {
                    MetricOp::Coverage => covered() as f64 / places.len() as f64,
                    _ => *sum as f64 / UNIT / queries as f64,
                };
                metrics.push(format!("{prefix}{name}"), value);
            }
        }
        let misses = [
            (
                repeated,
                "are ones that their users have had before, and count as misses; if such items may be recommended again, set eval.repeats = true",
            ),
            (unknown, "are not in the training's log, and count as misses"),
        ];
        let many = misses.into_iter().filter(|(count, _)| 20 * count > queries);
        Ok(many
            .map(|(count, what)| format!("{count} of {queries} held-out items {what}"))
            .collect())
    }
}

/// A query for each row, whose vectors are one after the other.
fn queries<'a>(vectors: &'a [f32], pasts: &'a [Past], allows_repeats: bool) -> Vec<Query<'a>> {
    let query = |(vector, Past { had, target }): (&'a [f32], &'a Past)| Query {
        vector,
        excluded: if allows_repeats { &[] } else { had },
        target: *target,
    };
    vectors.chunks_exact(vectors.len() / pasts.len().max(1)).zip(pasts).map(query).collect()
}
