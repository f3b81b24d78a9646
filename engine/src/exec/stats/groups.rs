//! GAUC: the mean of each group's own area.

use oxteam_base::Tensor;

use super::auc::{IGNORED_ENTRY, NAN_ENTRY};
use super::fractions::{area, masses};
use super::{MORE_FOLLOWS, next};

/// Each row's group and entry, since no group's area is known before the last row.
#[derive(Clone, Default)]
pub(super) struct Groups {
    whole: Vec<[u64; 2]>,
    /// The rows with a weight or a soft label, and the bits of those two.
    fractions: Vec<[u64; 3]>,
}

/// A row's group is its first id, if it has one.
pub(super) fn groups_of(ids: &Tensor) -> impl Iterator<Item = Option<u64>> {
    (0..ids.rows()).map(|row| ids.ids()[ids.row_range(row)].first().copied())
}

impl Groups {
    #[inline]
    pub fn add(&mut self, group: Option<u64>, entry: u64, [label, weight]: [f32; 2]) {
        match group {
            _ if entry == IGNORED_ENTRY => {}
            Some(group) if masses(label, weight).is_some() => {
                self.fractions.push([group, entry, bytemuck::cast([label, weight])]);
            }
            Some(group) => self.whole.push([group, entry]),
            None => {}
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.whole.extend(&other.whole);
        self.fractions.extend(&other.fractions);
    }

    pub fn write(&mut self, words: &mut Vec<u64>) {
        self.whole.sort_unstable();
        self.fractions.sort_unstable();
        let has_fractions = !self.fractions.is_empty();
        words.push(self.whole.len() as u64 | if has_fractions { MORE_FOLLOWS } else { 0 });
        words.extend(self.whole.as_flattened());
        words.extend(has_fractions.then_some(self.fractions.len() as u64));
        words.extend(self.fractions.as_flattened());
    }

    pub fn read(words: &mut impl Iterator<Item = u64>) -> Self {
        let count = next(words);
        let whole = (0..count & !MORE_FOLLOWS).map_while(|_| Some([words.next()?, words.next()?]));
        let whole = whole.collect();
        let count = if count & MORE_FOLLOWS == 0 { 0 } else { next(words) };
        let fractions =
            (0..count).map_while(|_| Some([words.next()?, words.next()?, words.next()?]));
        Self { whole, fractions: fractions.collect() }
    }

    /// The mean over the groups that have both classes, weighted by their rows.
    pub fn value(&mut self) -> f64 {
        self.whole.sort_unstable();
        self.fractions.sort_unstable();
        let (mut whole, mut fractions) = (&self.whole[..], &self.fractions[..]);
        let (mut sum, mut total, mut rows) = (0.0, 0.0, Vec::new());
        while let Some(group) =
            whole.first().map(|it| it[0]).into_iter().chain(fractions.first().map(|it| it[0])).min()
        {
            rows.clear();
            while let Some([_, entry]) = whole.first().filter(|row| row[0] == group) {
                rows.push((entry >> 1, [(!entry & 1) as f64, (entry & 1) as f64]));
                whole = &whole[1..];
            }
            while let Some([_, entry, bits]) = fractions.first().filter(|row| row[0] == group) {
                let [label, weight] = bytemuck::cast(*bits);
                rows.extend(masses(label, weight).map(|masses| (entry >> 1, masses)));
                fractions = &fractions[1..];
            }
            rows.sort_by_key(|(key, _)| *key);
            if rows.last().is_some_and(|(key, _)| *key == NAN_ENTRY >> 1) {
                return f64::NAN;
            }
            let (area, mass) = area(&rows);
            if !area.is_nan() {
                (sum, total) = (sum + mass * area, total + mass);
            }
        }
        sum / total
    }
}
