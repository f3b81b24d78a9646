//! A sample of a slot's distinct ids, which does not depend on the order in which they came.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const CAPACITY: usize = 512;
/// A slot with at most this many ids is taken as a fixed set, such as yes and no.
const FEW: usize = 32;
/// Ids whose hash is at most this are noted in every batch, and the others only in sampled ones.
pub(super) const ALWAYS_NOTED: u32 = u32::MAX / 64;

/// This runs for every id of an epoch, so it uses only operations that vectorise well.
#[inline(always)]
pub(super) fn hash(id: u64) -> u32 {
    ((id >> 32) as u32).wrapping_mul(0x85eb_ca6b).wrapping_add(id as u32).wrapping_mul(0x9e37_79b1)
        ^ 0xa54f_f53a
}

/// The ids with the smallest hashes (a "k minimum values" sketch). Each has two counts: in the
/// sampled batches, and in all batches.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(from = "Stored", into = "Stored")]
pub(super) struct Sketch {
    /// Ascending, and separate from the counts so that a search touches few cache lines.
    hashes: Vec<u32>,
    counts: Vec<[u64; 2]>,
}

type Stored = BTreeMap<u32, [u64; 2]>;

impl From<Stored> for Sketch {
    fn from(stored: Stored) -> Self {
        let (hashes, counts) = stored.into_iter().take(CAPACITY).unzip();
        Self { hashes, counts }
    }
}

impl From<Sketch> for Stored {
    fn from(sketch: Sketch) -> Self {
        sketch.hashes.into_iter().zip(sketch.counts).collect()
    }
}

/// The share of ids that training has not met, estimated from the overlap of two sketches.
pub(super) struct Novelty {
    pub share: f64,
    /// The number of distinct ids that the estimate rests on.
    pub distinct: u64,
    /// The share to expect in further rows from the training's distribution.
    pub expected: f64,
    /// In a slot with few ids, the share of the training's values whose id has not come again.
    pub vanished: Option<f64>,
}

impl Sketch {
    pub fn is_empty(&self) -> bool {
        self.hashes.is_empty()
    }

    /// Whether one id makes up nine tenths of the values.
    pub fn is_dominated(&self) -> bool {
        let counts = self.counts.iter().map(|[sampled, _]| *sampled as f64);
        self.hashes.len() < CAPACITY
            && counts.clone().fold(0.0, f64::max) > 0.9 * counts.sum::<f64>()
    }

    /// The sketch holds every id that was noted and whose hash is at most this.
    pub fn limit(&self) -> u32 {
        self.hashes.get(CAPACITY - 1).copied().unwrap_or(u32::MAX)
    }

    /// Whether the id with this hash has certainly not been noted.
    pub fn lacks(&self, hash: u32) -> bool {
        hash <= self.limit() && !self.is_empty() && self.hashes.binary_search(&hash).is_err()
    }

    pub fn note(&mut self, sorted_hashes: &[u32], is_sampled: bool) {
        for run in sorted_hashes.chunk_by(|a, b| a == b) {
            let Some([sampled, all]) = self.entry(run[0]) else { break };
            let count = run.len() as u64;
            (*sampled, *all) = (*sampled + if is_sampled { count } else { 0 }, *all + count);
        }
    }

    pub fn merge(&mut self, other: &Self, combine: fn(u64, u64) -> u64) {
        for (hash, counts) in other.hashes.iter().zip(&other.counts) {
            let Some(own) = self.entry(*hash) else { break };
            *own = [0, 1].map(|index| combine(own[index], counts[index]));
        }
    }

    /// The counts of a hash, which is inserted if it is new. `None` if it is too large to keep.
    fn entry(&mut self, hash: u32) -> Option<&mut [u64; 2]> {
        let place = self.hashes.binary_search(&hash).unwrap_or_else(|place| {
            if place < CAPACITY {
                self.hashes.truncate(CAPACITY - 1);
                self.counts.truncate(CAPACITY - 1);
                self.hashes.insert(place, hash);
                self.counts.insert(place, [0; 2]);
            }
            place
        });
        self.counts.get_mut(place)
    }

    /// The hashes up to `limit`, counted over all batches if each noted them, else the sampled.
    fn counts(&self, limit: u32) -> impl Iterator<Item = (u32, u64)> {
        let index = usize::from(limit <= ALWAYS_NOTED);
        let counts = self.hashes.iter().zip(&self.counts).map(move |(hash, it)| (*hash, it[index]));
        counts.filter(move |(hash, count)| *hash <= limit && *count > 0)
    }

    /// The Good-Turing estimate that the next id is new: the share of ids that came only once.
    pub fn expected_new(&self, limit: u32) -> f64 {
        let counts = || self.counts(limit.min(self.limit())).map(|(_, count)| count as f64);
        let once = counts().filter(|count| *count == 1.0).count();
        (once as f64 + 0.5) / (counts().sum::<f64>() + 1.0)
    }

    pub fn novelty(&self, trained: &Self) -> Option<Novelty> {
        let limit = self.limit().min(trained.limit());
        let mut counts: Vec<(u64, bool)> =
            self.counts(limit).map(|(hash, count)| (count, trained.lacks(hash))).collect();
        counts.sort_unstable();
        // In a sample, one frequent new id would be weighted as if there were many like it.
        if limit < u32::MAX {
            counts.pop_if(|(_, is_new)| *is_new);
        }
        let total: u64 = counts.iter().map(|(count, _)| count).sum();
        let new: u64 = counts.iter().filter(|(_, is_new)| *is_new).map(|(count, _)| count).sum();
        (total > 0 && !trained.is_empty()).then(|| Novelty {
            share: new as f64 / total as f64,
            distinct: counts.len() as u64,
            expected: trained.expected_new(limit),
            vanished: (trained.hashes.len() <= FEW).then(|| trained.share_not_in(self)),
        })
    }

    fn share_not_in(&self, other: &Self) -> f64 {
        let counts = || self.counts(u32::MAX);
        let gone: u64 = counts().filter(|(hash, _)| other.lacks(*hash)).map(|it| it.1).sum();
        gone as f64 / counts().map(|(_, count)| count).sum::<u64>().max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(ids: impl IntoIterator<Item = u64>) -> Sketch {
        let (mut hashes, mut sketch) =
            (Vec::from_iter(ids.into_iter().map(hash)), Sketch::default());
        hashes.sort_unstable();
        sketch.note(&hashes, true);
        sketch
    }

    #[test]
    fn parts_merge_into_the_sketch_of_the_whole() {
        let mut merged = of(3000..9000);
        merged.merge(&of(0..5000), u64::saturating_add);
        assert_eq!(merged, of((0..5000).chain(3000..9000)));
    }

    #[test]
    fn the_share_of_new_ids_is_estimated_and_foreseen() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw = |count| Vec::from_iter((0..count).map(|_| random.u64(0..50_000)));
        // After as many draws as there are ids, 1/e of them have not come.
        let novelty = of(draw(20_000)).novelty(&of(draw(50_000))).unwrap();
        assert!((novelty.share - 0.368).abs() < 0.08, "{}", novelty.share);
        assert!((novelty.expected - 0.368).abs() < 0.08, "{}", novelty.expected);
    }
}
