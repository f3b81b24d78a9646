//! Reading and writing many rows with their optimizer state, and knowing which have changed.

use oxteam_base::{Result, prefer_huge_pages};

use super::{ABSENT, BULK, STRIPES, Stripe, Table, WorkingSet};
use crate::optimizer::{PREFETCH_DISTANCE, RowRef};
use crate::simd::{prefetch, specialize_width};

/// A bit for each row that may have changed. Until it is first cleared, it records nothing.
#[derive(Default)]
pub(crate) struct Changes(Option<Vec<u64>>);

impl Changes {
    pub fn clear(&mut self) {
        self.0.get_or_insert_default().clear();
    }

    #[inline]
    pub fn mark(&mut self, rows: impl Iterator<Item = u32>) {
        let Some(words) = &mut self.0 else { return };
        for row in rows.filter(|row| *row != ABSENT).map(|row| row as usize) {
            if row / 64 >= words.len() {
                words.resize(row / 64 + 1, 0);
            }
            words[row / 64] |= 1 << (row % 64);
        }
    }

    pub fn has(&self, row: u32) -> bool {
        let word = |words: &Vec<u64>| words.get(row as usize / 64).copied().unwrap_or(0);
        self.0.as_ref().is_none_or(|words| word(words) >> (row % 64) & 1 == 1)
    }
}

impl Table {
    /// Ascending. With `changed`, only those that may have since [`forget_changes`](Self::forget_changes).
    pub fn ids(&self, changed: bool) -> Vec<u64> {
        let stripes: Vec<_> = self.stripes.each().collect();
        let own = (self.shard.rank as u64..self.rows.unwrap_or(0)).step_by(self.shard.size);
        let wanted = |stripe: usize, row: u32| !changed || stripes[stripe].changes.has(row);
        let fixed = own.enumerate().filter(|(at, _)| wanted(at % STRIPES, (at / STRIPES) as u32));
        let mut ids: Vec<u64> = fixed.map(|(_, id)| id).collect();
        let grown = stripes.iter().filter_map(|stripe| stripe.index()).map(|index| index.len());
        ids.reserve(if changed { 0 } else { grown.sum() });
        prefer_huge_pages(&mut ids);
        for (number, stripe) in stripes.iter().enumerate() {
            let entries = stripe.index().into_iter().flat_map(|index| index.entries());
            ids.extend(entries.filter(|(_, row)| wanted(number, *row)).map(|(id, _)| id));
        }
        drop(stripes);
        sort(&mut ids, std::thread::available_parallelism().map_or(1, usize::from));
        ids
    }

    pub fn forget_changes(&self) {
        self.stripes.each().for_each(|mut stripe| stripe.changes.clear());
    }

    /// Makes room for about so many more rows at once, which spares a growing table its rehashing.
    pub fn reserve(&self, rows: usize) -> Result<()> {
        let each = (rows + rows / 64) / STRIPES;
        self.stripes.each().try_for_each(|mut stripe| self.make_room(&mut stripe, each))
    }

    /// Fills the first array with the ids' weights, and the others with their optimizer state. An
    /// id without a row gives zeros.
    pub fn read_rows(&self, ids: &[u64], arrays: &mut [&mut [f32]]) -> Result<()> {
        let dim = self.dim;
        self.visit_rows(ids, false, |store, refs, first| {
            specialize_width!(dim => self.each_row(store, refs, |position, row| {
                for (number, array) in arrays.iter_mut().enumerate() {
                    let to = &mut array[(first + position) * dim..][..dim];
                    match &row {
                        Some(row) => to.copy_from_slice(&row[number * dim..][..dim]),
                        None => to.fill(0.0),
                    }
                }
            }))
        })
    }

    /// The opposite. The ids must be rows of a fixed table, and of a repeated one the last counts.
    pub fn write_rows(&self, ids: &[u64], arrays: &[&[f32]]) -> Result<()> {
        let dim = self.dim;
        self.visit_rows(ids, true, |store, refs, first| {
            specialize_width!(dim => self.each_row(store, refs, |position, row| {
                for (to, array) in row.unwrap_or_default().chunks_exact_mut(dim).zip(arrays) {
                    to.copy_from_slice(&array[(first + position) * dim..][..dim]);
                }
            }))
        })
    }

    /// Gives `each` a stripe's store, some of the ids' rows in it, and the id that their positions count from.
    fn visit_rows(
        &self,
        ids: &[u64],
        writes: bool,
        mut each: impl FnMut(&mut [f32], &[RowRef], usize),
    ) -> Result<()> {
        let mut set = WorkingSet::new(self.dim, 0);
        for (ids, first) in ids.chunks(BULK).zip((0..).step_by(BULK)) {
            set.assume_ids(ids);
            self.assign_stripes(&mut set);
            let WorkingSet { refs, stripe_ends, .. } = &mut set;
            self.stripes.visit(stripe_ends, 0, false, |stripe: &mut Stripe, range| {
                let refs = &mut refs[range];
                self.find_rows(stripe, ids, refs, writes.then_some(|_, _: &mut [f32]| ()))?;
                each(stripe.store(), refs, first);
                Ok(())
            })?;
        }
        Ok(())
    }

    #[inline(always)]
    fn each_row(
        &self,
        store: &mut [f32],
        refs: &[RowRef],
        mut each: impl FnMut(usize, Option<&mut [f32]>),
    ) {
        let stride = self.template.len();
        for (index, at) in refs.iter().enumerate() {
            if let Some(ahead) = refs.get(index + PREFETCH_DISTANCE) {
                prefetch(store, ahead.row as usize * stride);
                prefetch(store, (ahead.row as usize + 1) * stride - 1);
            }
            let row = (at.row != ABSENT).then(|| &mut store[at.row as usize * stride..][..stride]);
            each(at.position as usize, row);
        }
    }
}

fn sort(ids: &mut [u64], threads: usize) {
    if threads < 2 || ids.len() < 1 << 18 || ids.is_sorted() {
        return ids.sort_unstable();
    }
    let (low, _, high) = ids.select_nth_unstable(ids.len() / 2);
    let has_helper = std::thread::scope(|scope| {
        let helper = std::thread::Builder::new().spawn_scoped(scope, || sort(low, threads / 2));
        sort(high, threads - threads / 2);
        helper.is_ok()
    });
    if !has_helper {
        low.sort_unstable();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_sort_on_several_threads_sorts() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut ids: Vec<u64> = (0..700_001).map(|_| rng.u64(..)).collect();
        super::sort(&mut ids, 3);
        assert!(ids.is_sorted());
    }
}
