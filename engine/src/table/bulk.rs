//! Reading and writing many rows with their optimizer state, and knowing which have changed.

use oxteam_base::Result;

use super::stripes::Stripes;
use super::{ABSENT, BULK, WorkingSet};
use crate::optimizer::{PREFETCH_DISTANCE, RowRef};
use crate::simd::{prefetch, zip_row};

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

/// Gives `each` a stripe, some of the ids, the places of the stripe's among them, and where those ids start.
pub(super) fn in_bulk<T>(
    stripes: &Stripes<T>,
    ids: &[u64],
    assign_stripes: impl Fn(&mut WorkingSet),
    mut each: impl FnMut(&mut T, &[u64], &mut [RowRef], usize) -> Result<()>,
) -> Result<()> {
    let mut set = WorkingSet::new(1, 0);
    for (ids, first) in ids.chunks(BULK).zip((0..).step_by(BULK)) {
        set.assume_ids(ids);
        assign_stripes(&mut set);
        let WorkingSet { refs, stripe_ends, .. } = &mut set;
        stripes.visit(stripe_ends, 0, false, |stripe, range| {
            each(stripe, ids, &mut refs[range], first)
        })?;
    }
    Ok(())
}

/// Gives `each` every position, and its row if the store has it.
#[inline(always)]
pub(super) fn each_row(
    store: &mut [f32],
    stride: usize,
    refs: &[RowRef],
    mut each: impl FnMut(usize, Option<&mut [f32]>),
) {
    for (index, at) in refs.iter().enumerate() {
        if let Some(ahead) = refs.get(index + PREFETCH_DISTANCE) {
            prefetch(store, ahead.row as usize * stride);
            prefetch(store, (ahead.row as usize + 1) * stride - 1);
        }
        let start = at.row as usize * stride;
        each(at.position as usize, store.get_mut(start..start + stride));
    }
}

/// Copies a row's parts of these widths, or else zeros, to a place of each array.
#[inline(always)]
pub(super) fn scatter_row(
    row: Option<&[f32]>,
    widths: &[usize],
    arrays: &mut [&mut [f32]],
    place: usize,
) {
    let mut start = 0;
    for (array, width) in arrays.iter_mut().zip(widths) {
        let to = &mut array[place * width..][..*width];
        match row {
            Some(row) => zip_row(to, &row[start..], |_, value| value),
            None => to.fill(0.0),
        }
        start += width;
    }
}

/// The opposite, which passes over an empty array.
#[inline(always)]
pub(super) fn gather_row(row: &mut [f32], widths: &[usize], arrays: &[&[f32]], place: usize) {
    let mut start = 0;
    for (array, width) in arrays.iter().zip(widths) {
        if !array.is_empty() {
            zip_row(&mut row[start..][..*width], &array[place * width..], |_, value| value);
        }
        start += width;
    }
}

pub(super) fn sort_ids(mut ids: Vec<u64>) -> Vec<u64> {
    sort(&mut ids, oxteam_base::cores());
    ids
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
