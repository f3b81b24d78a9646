//! The area under the ROC curve, in bounded memory.
//!
//! Fixed buckets over 0..1 fail when scores crowd together, as they do at a low click rate. Here
//! each distinct score has its own bucket, so the area is exact, until there are `MAX_BUCKETS`;
//! then scores lose just enough low bits to fit. That depends only on the set of scores, never on
//! their order or on which worker saw them.

use std::hint::select_unpredictable;

use super::fractions::{self, Fractions};
use super::next;

pub(super) const MAX_BUCKETS: usize = 1 << 17;
/// Scores are sorted into the buckets this many at a time.
const PENDING: usize = 1 << 16;
pub(super) const IGNORED_ENTRY: u64 = u64::MAX;
pub(super) const NAN_ENTRY: u64 = u64::MAX - 1;

#[derive(Clone, Copy)]
struct Bucket {
    key: u64,
    /// Negatives and positives.
    counts: [u64; 2],
}

#[derive(Clone, Default)]
pub(super) struct Auc {
    /// Ascending.
    buckets: Vec<Bucket>,
    /// The number of low bits that keys have lost.
    shift: u32,
    /// Whole keys, with the label as their lowest bit.
    pending: Vec<u64>,
    saw_nan: bool,
    fractions: Fractions,
}

/// A key rises with the score. Probabilities are keyed by their distance from 0 or 1, whichever is
/// nearer, so that dropping bits costs the same relative precision at both ends.
fn key(score: f32) -> u64 {
    let bits = |x: f32| i64::from(x.to_bits());
    let signed = match score {
        ..0.0 => -bits(-score),
        ..0.5 => bits(score.abs()),
        ..=1.0 => 2 * bits(0.5) - bits(1.0 - score),
        _ => 2 * bits(0.5) + bits(score) - bits(1.0),
    };
    (signed + (1 << 31)) as u64
}

/// The score of a key, if that is from 0 to 1.
fn probability(key: u64) -> Option<f64> {
    let (signed, half) = (key.checked_sub(1 << 31)?, u64::from(0.5f32.to_bits()));
    let distance = f64::from(f32::from_bits(signed.min((2 * half).checked_sub(signed)?) as u32));
    Some(if signed <= half { distance } else { 1.0 - distance })
}

/// A row's key, with its label as the lowest bit; metrics.cu computes the same. As in PaddlePaddle,
/// a label above 1 is positive and one below 0 is ignored.
#[inline]
pub(super) fn entry(score: f32, label: f32) -> u64 {
    match label {
        _ if score.is_nan() => NAN_ENTRY,
        0.0.. => (key(score) << 1) | u64::from(label > 0.0),
        _ => IGNORED_ENTRY,
    }
}

impl Auc {
    #[inline]
    pub fn add(&mut self, entry: u64, [label, weight]: [f32; 2]) {
        match fractions::masses(label, weight) {
            Some(masses) if entry < NAN_ENTRY => self.fractions.add(entry >> 1, masses),
            _ => self.add_entry(entry),
        }
    }

    #[inline]
    fn add_entry(&mut self, entry: u64) {
        self.saw_nan |= entry == NAN_ENTRY;
        if entry < NAN_ENTRY {
            self.pending.push(entry);
            if self.pending.len() == PENDING {
                self.flush();
            }
        }
    }

    pub fn merge(&mut self, other: &mut Self) {
        other.pending.iter().for_each(|entry| self.add_entry(*entry));
        self.saw_nan |= other.saw_nan;
        self.fractions.merge(&other.fractions);
        // A few rows are cheaper to add one by one than by a merge, which visits every bucket.
        if other.shift == 0
            && other.buckets.iter().flat_map(|bucket| bucket.counts).sum::<u64>() < PENDING as u64
        {
            for (key, (label, count)) in other
                .buckets
                .iter()
                .flat_map(|it| [it.key; 2].into_iter().zip((0..).zip(it.counts)))
            {
                (0..count).for_each(|_| self.add_entry(key << 1 | label));
            }
            return;
        }
        self.coarsen(other.shift.saturating_sub(self.shift));
        let lost = self.shift - other.shift;
        let more = &other.buckets;
        self.absorb(more.len(), |at| Bucket { key: more[at].key >> lost, ..more[at] });
    }

    pub fn write(&mut self, words: &mut Vec<u64>) {
        self.flush();
        let has_fractions = self.fractions.rows > 0;
        let flags = u64::from(self.saw_nan) | u64::from(has_fractions) << 1;
        words.extend([self.shift.into(), flags, self.buckets.len() as u64]);
        words.extend(
            self.buckets.iter().flat_map(|bucket| [bucket.key, bucket.counts[0], bucket.counts[1]]),
        );
        if has_fractions {
            self.fractions.write(words);
        }
    }

    pub fn read(words: &mut impl Iterator<Item = u64>) -> Self {
        let (shift, flags) = (next(words) as u32, next(words));
        let buckets = (0..next(words))
            .map(|_| Bucket { key: next(words), counts: [next(words), next(words)] })
            .collect();
        let fractions = if flags & 2 == 0 { Fractions::default() } else { Fractions::read(words) };
        Self { buckets, shift, saw_nan: flags & 1 != 0, fractions, ..Self::default() }
    }

    /// NaN unless there are both classes.
    pub fn value(&mut self) -> f64 {
        self.flush();
        if self.fractions.rows > 0 && !self.saw_nan {
            return fractions::area(&self.masses()).0;
        }
        let (mut negatives, mut positives, mut twice_area) = (0, 0, 0);
        for Bucket { counts: [negative, positive], .. } in &self.buckets {
            twice_area += u128::from(*positive) * u128::from(2 * negatives + negative);
            (negatives, positives) = (negatives + negative, positives + positive);
        }
        if self.saw_nan {
            f64::NAN
        } else {
            twice_area as f64 / (2.0 * negatives as f64 * positives as f64)
        }
    }

    /// The negatives and positives at each key, ascending, with any lost bits of the keys as zeros.
    fn masses(&mut self) -> Vec<(u64, [f64; 2])> {
        self.flush();
        let mut all = self.fractions.settled();
        let shift = self.shift.max(self.fractions.shift);
        let whole_key = |key: u64, lost: u32| key << lost >> shift << shift;
        all.iter_mut().for_each(|(key, _)| *key = whole_key(*key, self.fractions.shift));
        let whole = self.buckets.iter();
        all.extend(whole.map(|it| (whole_key(it.key, self.shift), it.counts.map(|it| it as f64))));
        all.sort_by_key(|(key, _)| *key);
        all
    }

    pub fn calibration_curve(&mut self) -> Option<Vec<[f64; 2]>> {
        let masses = self.masses();
        let whole: u64 = self.buckets.iter().flat_map(|bucket| bucket.counts).sum();
        let (rows, mass) = (whole + self.fractions.rows, fractions::area(&masses).1);
        if mass == 0.0 {
            return None;
        }
        let each = (rows / (rows / 100).clamp(1, 20)) as f64 * (mass / rows as f64);
        let (mut curve, mut open) = (Vec::new(), [0.0; 3]);
        for (index, (key, [negative, positive])) in masses.iter().enumerate() {
            let (count, score) = (negative + positive, probability(*key)?);
            open = [open[0] + count, open[1] + count * score, open[2] + positive];
            if open[0] >= each || (index + 1 == masses.len() && open[0] >= each / 2.0) {
                curve.push([open[1] / open[0], open[2] / open[0]]);
                open = [0.0; 3];
            }
        }
        (!curve.is_empty()).then_some(curve)
    }

    fn flush(&mut self) {
        let (mut pending, shift) = (std::mem::take(&mut self.pending), self.shift);
        pending.sort_unstable();
        self.absorb(pending.len(), |at| {
            let entry = pending[at];
            Bucket { key: entry >> (1 + shift), counts: [!entry & 1, entry & 1] }
        });
        pending.clear();
        self.pending = pending;
    }

    /// Merges in `count` ascending buckets whose keys have lost the same bits.
    fn absorb(&mut self, count: usize, more: impl Fn(usize) -> Bucket) {
        // The old ones move to the end, where the merged ones never overtake them.
        let total = self.buckets.len() + count;
        self.buckets.reserve_exact((total + 1).next_multiple_of(PENDING / 4) - self.buckets.len());
        self.buckets.resize(total + 1, Bucket::END);
        self.buckets.copy_within(..total - count, count);
        let (all, mut open) = (&mut self.buckets[..], Bucket::END);
        let (mut from_old, mut from_more, mut len) = (count, 0, 0);
        // Which side is next, and whether its key is new, cannot be predicted.
        for _ in 0..total {
            let other = if from_more < count { more(from_more) } else { Bucket::END };
            let takes_old = all[from_old].key <= other.key;
            let pick = |old, other| select_unpredictable(takes_old, old, other);
            let Bucket { key, counts: [negative, positive] } = all[from_old];
            let (key, counts) = (
                pick(key, other.key),
                [pick(negative, other.counts[0]), pick(positive, other.counts[1])],
            );
            (from_old, from_more) =
                (from_old + usize::from(takes_old), from_more + usize::from(!takes_old));
            let is_new = key != open.key;
            let before = open.counts.map(|count| select_unpredictable(is_new, 0, count));
            open = Bucket { key, counts: [before[0] + counts[0], before[1] + counts[1]] };
            len += usize::from(is_new);
            all[len - 1] = open;
        }
        self.buckets.truncate(len);
        while self.buckets.len() > MAX_BUCKETS {
            self.coarsen(1);
        }
    }

    fn coarsen(&mut self, bits: u32) {
        self.shift += bits;
        self.buckets.iter_mut().for_each(|bucket| bucket.key >>= bits);
        self.buckets.dedup_by(|later, kept| {
            let same = later.key == kept.key;
            if same {
                kept.add(later);
            }
            same
        });
    }
}

impl Bucket {
    /// Above every key.
    const END: Self = Self { key: u64::MAX, counts: [0; 2] };

    fn add(&mut self, other: &Self) {
        self.counts = [self.counts[0] + other.counts[0], self.counts[1] + other.counts[1]];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The area from the rank sum, where tied scores share their mean rank.
    fn exact(rows: &[(f32, f32)]) -> f64 {
        let mut rows = rows.to_vec();
        rows.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut below, mut rank_sum, mut positives) = (0.0, 0.0, 0.0);
        for tied in rows.chunk_by(|a, b| a.0 == b.0) {
            let hits = tied.iter().filter(|row| row.1 > 0.0).count() as f64;
            rank_sum += hits * (below + (tied.len() as f64 + 1.0) / 2.0);
            (below, positives) = (below + tied.len() as f64, positives + hits);
        }
        (rank_sum - positives * (positives + 1.0) / 2.0) / (positives * (below - positives))
    }

    fn measure(rows: &[(f32, f32)], workers: usize) -> f64 {
        let mut total = Auc::default();
        for share in rows.chunks(rows.len().div_ceil(workers)) {
            let mut part = Auc::default();
            share.iter().for_each(|(score, label)| part.add(entry(*score, *label), [*label, 1.0]));
            total.merge(&mut part);
        }
        total.value()
    }

    #[test]
    fn it_stays_near_the_exact_area_wherever_scores_crowd() {
        let spreads: [fn(f32) -> f32; 5] = [
            |u| u,
            |u| 1e-4 * u * u,
            |u| 0.5 + 1e-3 * (u - 0.5),
            |u| 1.0 - 1e-5 * (1.0 - u),
            |u| 40.0 * (u - 0.5),
        ];
        let mut rng = fastrand::Rng::with_seed(4);
        for spread in spreads {
            for (count, tolerance) in [(101, 1e-12), (400_000, 1e-5)] {
                let draw = |_| {
                    let u = rng.f32();
                    (spread(u), f32::from(rng.f32() < u * u))
                };
                let rows: Vec<_> = (0..count).map(draw).collect();
                let area = measure(&rows, 1);
                assert!((area - exact(&rows)).abs() < tolerance, "{area} against {}", exact(&rows));
                assert_eq!(measure(&rows, 7).to_bits(), area.to_bits());
            }
        }
    }

    #[test]
    fn a_weight_or_a_soft_label_counts_as_that_many_rows() {
        let mut rng = fastrand::Rng::with_seed(5);
        let (mut repeated, mut parts) = (Vec::new(), vec![Auc::default(); 3]);
        for row in 0..300_000 {
            let (score, shows) = (rng.f32(), 1 << rng.usize(0..3));
            let clicks = (0..shows).filter(|_| rng.f32() < score).count();
            repeated.extend((0..shows).map(|show| (score, f32::from(show < clicks))));
            let label = clicks as f32 / shows as f32;
            parts[row % 3].add(entry(score, label), [label, shows as f32]);
        }
        let merged = |order: [usize; 3]| {
            let (mut total, mut words) = (Auc::default(), Vec::new());
            order.iter().for_each(|part| total.merge(&mut parts[*part].clone()));
            total.write(&mut words);
            Auc::read(&mut words.into_iter()).value()
        };
        assert!((merged([0, 1, 2]) - exact(&repeated)).abs() < 1e-5);
        assert_eq!(merged([0, 1, 2]).to_bits(), merged([2, 0, 1]).to_bits());
    }

    #[test]
    fn one_class_has_no_area_and_negative_labels_are_ignored() {
        assert!(measure(&[(0.1, 1.0), (0.9, 1.0)], 1).is_nan());
        assert_eq!(measure(&[(0.1, 0.0), (0.9, 1.0), (0.95, -1.0)], 1), 1.0);
    }
}
