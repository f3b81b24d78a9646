//! Rows that count in an AUC as other than one whole negative or positive: those with a weight, or
//! with a label between 0 and 1.

use super::auc::MAX_BUCKETS;
use super::next;

/// Masses are whole multiples of this, so that their sums do not depend on the order.
const UNIT: f64 = 1.0 / (1u64 << 44) as f64;

/// A row's masses: how much it counts as a negative and as a positive. `None` for an ordinary row.
#[inline]
pub(super) fn masses(label: f32, weight: f32) -> Option<[f64; 2]> {
    let split = |share: f64| [1.0 - share, share].map(|share| share * f64::from(weight));
    (weight != 1.0 || is_soft(label)).then(|| split(f64::from(label).min(1.0)))
}

#[inline]
pub(super) fn is_soft(label: f32) -> bool {
    label > 0.0 && label < 1.0
}

#[derive(Clone, Default)]
pub(super) struct Fractions {
    /// Keys and their masses. Settling sorts them, and adds up those with equal keys.
    buckets: Vec<(u64, [u128; 2])>,
    /// The number of low bits that keys have lost.
    pub shift: u32,
    pub rows: u64,
}

impl Fractions {
    pub fn add(&mut self, key: u64, masses: [f64; 2]) {
        self.rows += 1;
        self.buckets.push((key >> self.shift, masses.map(|mass| (mass / UNIT).round() as u128)));
        self.make_room();
    }

    pub fn merge(&mut self, other: &Self) {
        self.coarsen(other.shift.saturating_sub(self.shift));
        let lost = self.shift - other.shift;
        self.buckets.extend(other.buckets.iter().map(|(key, masses)| (key >> lost, *masses)));
        self.rows += other.rows;
        self.make_room();
    }

    pub fn write(&mut self, words: &mut Vec<u64>) {
        self.settle();
        words.extend([self.shift.into(), self.rows, self.buckets.len() as u64]);
        for (key, masses) in &self.buckets {
            words.push(*key);
            words.extend(masses.iter().flat_map(|mass| [*mass as u64, (mass >> 64) as u64]));
        }
    }

    pub fn read(words: &mut impl Iterator<Item = u64>) -> Self {
        let (shift, rows, count) = (next(words) as u32, next(words), next(words));
        let bucket = |_| {
            let key = words.next()?;
            Some((key, [(); 2].map(|()| u128::from(next(words)) | u128::from(next(words)) << 64)))
        };
        Self { buckets: (0..count).map_while(bucket).collect(), shift, rows }
    }

    /// The keys, each without the low [`shift`](Self::shift) bits that it then has, and their masses.
    pub fn settled(&mut self) -> Vec<(u64, [f64; 2])> {
        self.settle();
        let buckets = self.buckets.iter();
        buckets.map(|(key, masses)| (*key, masses.map(|mass| mass as f64 * UNIT))).collect()
    }

    fn make_room(&mut self) {
        if self.buckets.len() >= 2 * MAX_BUCKETS {
            self.settle();
        }
    }

    fn settle(&mut self) {
        // This sort gains from the part that is in order already.
        self.buckets.sort_by_key(|(key, _)| *key);
        loop {
            self.buckets.dedup_by(|later, kept| {
                if later.0 == kept.0 {
                    kept.1 = [0, 1].map(|class| kept.1[class].saturating_add(later.1[class]));
                }
                later.0 == kept.0
            });
            if self.buckets.len() <= MAX_BUCKETS {
                return;
            }
            self.coarsen(1);
        }
    }

    fn coarsen(&mut self, bits: u32) {
        self.shift += bits;
        self.buckets.iter_mut().for_each(|(key, _)| *key >>= bits);
    }
}

/// The area, and the whole mass, of rows or buckets in ascending order of their keys. The area is NaN
/// unless there are both classes.
pub(super) fn area(ascending: &[(u64, [f64; 2])]) -> (f64, f64) {
    let (mut negatives, mut positives, mut area) = (0.0, 0.0, 0.0);
    for tied in ascending.chunk_by(|a, b| a.0 == b.0) {
        let [negative, positive] =
            [0, 1].map(|class| tied.iter().map(|it| it.1[class]).sum::<f64>());
        area += positive * (negatives + negative / 2.0);
        (negatives, positives) = (negatives + negative, positives + positive);
    }
    (area / (negatives * positives), negatives + positives)
}
