//! The area under the ROC curve, in bounded memory.
//!
//! Fixed buckets over 0..1 fail when scores crowd together, as they do at a low click rate. Here
//! each distinct score has its own bucket, so the area is exact, until there are `MAX_BUCKETS`;
//! then scores lose just enough low bits to fit. That depends only on the set of scores, never on
//! their order or on which worker saw them.

use std::hint::select_unpredictable;

use oxteam_base::Tensor;

use super::next;

const MAX_BUCKETS: usize = 1 << 17;
/// Scores are sorted into the buckets this many at a time.
const PENDING: usize = 1 << 16;
const IGNORED_ENTRY: u64 = u64::MAX;
const NAN_ENTRY: u64 = u64::MAX - 1;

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
    /// The low bits that keys have lost.
    shift: u32,
    /// Whole keys, with the label as their lowest bit.
    pending: Vec<u64>,
    spare: Vec<Bucket>,
    saw_nan: bool,
}

/// Rises with the score. Probabilities are keyed by their distance from 0 or 1, whichever is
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

/// The opposite, for a key of a score from 0 to 1.
fn probability(key: u64) -> Option<f64> {
    let (signed, half) = (key.checked_sub(1 << 31)?, u64::from(0.5f32.to_bits()));
    let distance = f64::from(f32::from_bits(signed.min((2 * half).checked_sub(signed)?) as u32));
    Some(if signed <= half { distance } else { 1.0 - distance })
}

/// A row as the buckets take it; metrics.cu computes the same. As in PaddlePaddle, a label above
/// 0 is positive and one below 0 is ignored.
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
    pub fn add(&mut self, score: f32, label: f32) {
        self.add_entry(entry(score, label));
    }

    #[inline]
    pub fn add_entry(&mut self, entry: u64) {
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
        // A few rows wait with the others, as going through all buckets for them would cost more.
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
        words.extend([self.shift.into(), self.saw_nan.into(), self.buckets.len() as u64]);
        words.extend(
            self.buckets.iter().flat_map(|bucket| [bucket.key, bucket.counts[0], bucket.counts[1]]),
        );
    }

    pub fn read(words: &mut impl Iterator<Item = u64>) -> Self {
        let (shift, saw_nan) = (next(words) as u32, next(words) != 0);
        let buckets = (0..next(words))
            .map(|_| Bucket { key: next(words), counts: [next(words), next(words)] })
            .collect();
        Self { buckets, shift, saw_nan, ..Self::default() }
    }

    /// NaN unless there are both classes.
    pub fn value(&mut self) -> f64 {
        self.flush();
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

    pub fn calibration_curve(&mut self) -> Option<Vec<[f64; 2]>> {
        self.flush();
        let rows: u64 = self.buckets.iter().flat_map(|bucket| bucket.counts).sum();
        let (each, mut curve, mut open) =
            ((rows / (rows / 100).clamp(1, 20)) as f64, Vec::new(), [0.0; 3]);
        for (index, Bucket { key, counts: [negative, positive] }) in self.buckets.iter().enumerate()
        {
            let (count, score) = ((negative + positive) as f64, probability(key << self.shift)?);
            open = [open[0] + count, open[1] + count * score, open[2] + *positive as f64];
            if open[0] >= each || (index + 1 == self.buckets.len() && open[0] >= each / 2.0) {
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

    /// Merges in so many ascending buckets of the same shift.
    fn absorb(&mut self, count: usize, more: impl Fn(usize) -> Bucket) {
        std::mem::swap(&mut self.buckets, &mut self.spare);
        self.spare.push(Bucket::END);
        let (old, total) = (&self.spare[..], self.spare.len() - 1 + count);
        self.buckets.resize(total.max(self.buckets.len()), Bucket::END);
        let (merged, mut open) = (&mut self.buckets[..], Bucket::END);
        let (mut from_old, mut from_more, mut len) = (0, 0, 0);
        // Which side is next, and whether its key is new, cannot be predicted.
        for _ in 0..total {
            let other = if from_more < count { more(from_more) } else { Bucket::END };
            let takes_old = old[from_old].key <= other.key;
            let pick = |old, other| select_unpredictable(takes_old, old, other);
            let Bucket { key, counts: [negative, positive] } = old[from_old];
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
            merged[len - 1] = open;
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

/// Each row's group and entry, since no group's area is known before the last row.
#[derive(Clone, Default)]
pub(super) struct Groups(Vec<[u64; 2]>);

/// A row's group is its first id, if it has one.
pub(super) fn groups_of(ids: &Tensor) -> impl Iterator<Item = Option<u64>> {
    (0..ids.rows()).map(|row| ids.ids()[ids.row_range(row)].first().copied())
}

impl Groups {
    pub fn add(
        &mut self,
        groups: impl Iterator<Item = Option<u64>>,
        entries: impl Iterator<Item = u64>,
    ) {
        let rows = groups.zip(entries).filter(|(_, entry)| *entry != IGNORED_ENTRY);
        self.0.extend(rows.filter_map(|(group, entry)| Some([group?, entry])));
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }

    pub fn write(&mut self, words: &mut Vec<u64>) {
        self.0.sort_unstable();
        words.push(self.0.len() as u64);
        words.extend(self.0.as_flattened());
    }

    pub fn read(words: &mut impl Iterator<Item = u64>) -> Self {
        Self((0..next(words)).map_while(|_| Some([words.next()?, words.next()?])).collect())
    }

    /// Over the groups that have both classes.
    pub fn value(&mut self) -> f64 {
        self.0.sort_unstable();
        let (mut sum, mut rows) = (0.0, 0);
        for group in self.0.chunk_by(|a, b| a[0] == b[0]) {
            let (mut negatives, mut positives, mut twice_area) = (0, 0, 0.0);
            for tied in group.chunk_by(|a, b| a[1] >> 1 == b[1] >> 1) {
                let positive = tied.iter().filter(|row| row[1] & 1 == 1).count();
                twice_area += positive as f64 * (2 * negatives + tied.len() - positive) as f64;
                (negatives, positives) = (negatives + tied.len() - positive, positives + positive);
            }
            if group[group.len() - 1][1] == NAN_ENTRY {
                return f64::NAN;
            }
            if negatives > 0 && positives > 0 {
                sum +=
                    group.len() as f64 * twice_area / (2.0 * negatives as f64 * positives as f64);
                rows += group.len();
            }
        }
        sum / rows as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// By ranks, with ties sharing theirs.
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
            share.iter().for_each(|(score, label)| part.add(*score, *label));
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
    fn one_class_has_no_area_and_negative_labels_are_ignored() {
        assert!(measure(&[(0.1, 1.0), (0.9, 1.0)], 1).is_nan());
        assert_eq!(measure(&[(0.1, 0.0), (0.9, 1.0), (0.95, -1.0)], 1), 1.0);
    }
}
