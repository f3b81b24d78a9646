//! Listing, reading and writing many rows with their optimizer state, as checkpoints do.
//!
//! Rows come and go as arrays: the weights of all the ids, then each array of `TableSpec::state`.

use oxteam_base::{Result, prefer_huge_pages};
use rayon::slice::ParallelSliceMut;

use super::half::Rounding;
use super::index::Index;
use super::locks::STRIPES;
use super::stripe::{Stripe, Unseen, WAITING};
use super::{GpuTable, Table, WorkingSet};
use crate::device::simd::{prefetch, zip_row};
use crate::params::{PREFETCH_DISTANCE, RowRef};

/// How many ids go through one working set when a table is read or written in bulk.
pub(crate) const BULK: usize = 16_384;
/// Fewer ids are sorted on the calling thread.
const PARALLEL_IDS: usize = 1 << 18;

/// Some of a table's ids.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Which {
    /// Those that have weights.
    Admitted,
    /// Also those that only have counts.
    All,
    /// Of all, those that may have changed since `forget_changes`.
    Changed,
    /// Of those that have weights, the ones that may have changed.
    ChangedAdmitted,
}

impl Which {
    pub(super) fn is_only_changed(self) -> bool {
        matches!(self, Self::Changed | Self::ChangedAdmitted)
    }

    pub(super) fn is_only_admitted(self) -> bool {
        matches!(self, Self::Admitted | Self::ChangedAdmitted)
    }
}

impl Table {
    /// This rank's ids, ascending.
    pub fn ids(&self, which: Which) -> Result<Vec<u64>> {
        if self.is_on_disk() {
            let ids = self.sorted_ids(which)?;
            return Ok(ids.get(0..ids.count())?.into_owned());
        }
        if let Some(gpu) = &self.gpu {
            let mut ids = self.sorted(gpu.ids(which)?)?;
            if which == Which::ChangedAdmitted && self.policy.is_some() {
                let admitted = self.ids(Which::Admitted)?;
                ids.retain(|id| admitted.binary_search(id).is_ok());
            }
            return Ok(ids);
        }
        let stripes: Vec<_> = self.stripes.each().collect();
        let only_changed = which.is_only_changed() && self.is_lazy();
        let only_admitted = which.is_only_admitted();
        let is_wanted = |stripe: usize, row: u32| {
            (!only_changed || stripes[stripe].changes.has(row)) && (!only_admitted || row < WAITING)
        };
        if let Some(rows) = self.fixed_rows {
            let own = (self.shard.rank as u64..rows).step_by(self.shard.size).enumerate();
            let wanted = own.filter(|(at, _)| is_wanted(at % STRIPES, (at / STRIPES) as u32));
            return Ok(wanted.map(|(_, id)| id).collect());
        }
        let mut ids = Vec::new();
        if !only_changed {
            ids.reserve(stripes.iter().map(|stripe| stripe.len).sum());
            prefer_huge_pages(&mut ids);
        }
        for stripe in &stripes {
            let entries = stripe.index.iter().flat_map(Index::entries);
            ids.extend(entries.filter(|(_, row)| is_wanted(stripe.number, *row)).map(|(id, _)| id));
        }
        drop(stripes);
        self.sorted(ids)
    }

    fn sorted(&self, mut ids: Vec<u64>) -> Result<Vec<u64>> {
        if ids.len() < PARALLEL_IDS {
            ids.sort_unstable();
            return Ok(ids);
        }
        self.pool.install(|| {
            ids.par_sort_unstable();
            Ok(ids)
        })
    }

    pub fn forget_changes(&self) {
        self.stripes.each().for_each(|mut stripe| stripe.changes.clear());
        self.gpu.iter().for_each(GpuTable::forget_changes);
    }

    /// Whether ids have been dropped or counts have decayed since `forget_changes`.
    pub fn has_shrunk(&self) -> bool {
        self.stripes.each().any(|stripe| stripe.changes.has_shrunk)
            || self.gpu.as_ref().is_some_and(GpuTable::has_shrunk)
    }

    /// From the next `forget_changes` on, it lists the ids that it drops.
    pub fn record_removals(&self) {
        self.stripes.each().for_each(|mut stripe| stripe.changes.records_removals = true);
    }

    /// The ids that have been dropped since `forget_changes`, in any order, unless they are not all known.
    pub fn removed_ids(&self, with_waiting: bool) -> Option<Vec<u64>> {
        let mut ids = Vec::new();
        for stripe in self.stripes.each() {
            ids.extend(stripe.changes.removed(with_waiting)?.iter().flatten());
        }
        (!self.gpu.as_ref().is_some_and(GpuTable::has_shrunk)).then_some(ids)
    }

    /// Drops ids from a table on the host that only scores.
    pub fn remove(&self, ids: &[u64]) -> Result<()> {
        self.visit_ids(ids, |stripe, ids, refs, _| {
            stripe.remove_from_disk(ids, refs)?;
            refs.iter().for_each(|at| stripe.remove(ids[at.position as usize]));
            Ok(())
        })
    }

    /// Makes room in an empty table for about `ids` ids.
    pub fn reserve(&self, ids: usize) -> Result<()> {
        if let Some(gpu) = self.on_gpu() {
            return gpu.reserve(ids);
        } else if self.is_on_disk() {
            return Ok(());
        }
        // Under a policy, many of the ids may never get rows.
        let (each, with_rows) = ((ids + ids / 64) / STRIPES, self.policy.is_none());
        self.stripes.each().try_for_each(|mut stripe| stripe.reserve(each, with_rows))
    }

    /// Fills as many arrays as are given. An id without a row gives zeros. Weights that are read
    /// without their state have caught up.
    pub fn read_rows(&self, ids: &[u64], arrays: &mut [&mut [f32]]) -> Result<()> {
        if let Some(gpu) = self.on_gpu() {
            return gpu.read_rows(ids, arrays);
        }
        let widths = &self.layout.widths;
        self.visit_ids(ids, |stripe, ids, refs, first| {
            stripe.find(ids, refs, Unseen::Absent)?;
            stripe.with_rows(refs, None, |store, stride, refs| {
                each_row(store, stride, refs, |position, row| {
                    scatter_row(row.as_deref(), widths, arrays, first + position);
                })
            });
            if let (Some(decay), [weights]) = (self.decay(None), &mut *arrays) {
                stripe.catch_up_copies(decay, refs, &mut weights[first * self.layout.dim..]);
            }
            if let Some(counts) = arrays.get_mut(widths.len()) {
                for at in refs {
                    let [shows, clicks, age] = stripe.counts_or_zeros(at.row);
                    counts.as_chunks_mut().0[first + at.position as usize] =
                        [shows, clicks, age, f32::from(at.row < WAITING)];
                }
            }
            Ok(())
        })
    }

    /// Writes the arrays that are not empty. Of an id that is repeated, the last row counts. A fixed
    /// table must have all of the ids.
    pub fn write_rows(&self, ids: &[u64], arrays: &[&[f32]]) -> Result<()> {
        if let Some(gpu) = self.on_gpu() {
            return gpu.write_rows(ids, arrays);
        }
        self.layout.check_range(arrays.first().copied().unwrap_or_default())?;
        let widths = &self.layout.widths;
        let counts: &[[f32; 4]] = arrays.get(widths.len()).map_or(&[], |all| all.as_chunks().0);
        // Weights that come without their state owe no decay.
        let decay = self
            .decay(None)
            .filter(|_| arrays.get(widths.len() - 1).is_none_or(|it| it.is_empty()));
        let write = |stripe: &mut Stripe, refs: &[RowRef], first: usize| {
            stripe.with_rows(refs, Some(Rounding::Nearest), |store, stride, refs| {
                each_row(store, stride, refs, |position, mut row| {
                    gather_row(row.as_deref_mut(), widths, arrays, first + position);
                    if let (Some(decay), Some(row)) = (&decay, row) {
                        decay.mark(row);
                    }
                });
            });
        };
        self.visit_ids(ids, |stripe, ids, refs, first| {
            let Some(policy) = &self.policy else {
                stripe.find(ids, refs, Unseen::Blank)?;
                write(stripe, refs, first);
                return Ok(());
            };
            // One at a time, since an id may come twice, and its row moves when it is admitted.
            for at in refs {
                stripe.find(ids, std::slice::from_mut(at), Unseen::Waiting)?;
                let place = first + at.position as usize;
                if at.row >= WAITING && counts.get(place).is_none_or(|counts| counts[3] == 1.0) {
                    stripe.admit(ids[at.position as usize], at);
                }
                write(stripe, &[*at], first);
                if let Some([shows, clicks, age, _]) = counts.get(place) {
                    *stripe.counts(at.row) = [*shows, *clicks, *age];
                }
                stripe.mark(&[*at]);
            }
            policy.keep_to_budget(stripe, ids[0])
        })
    }

    /// Fills `pairs` with each id's shows and clicks.
    pub fn read_counts(&self, ids: &[u64], pairs: &mut [f32]) -> Result<()> {
        if let Some(gpu) = self.on_gpu() {
            return gpu.read_counts(ids, pairs);
        }
        self.visit_ids(ids, |stripe, ids, refs, first| {
            stripe.find(ids, refs, Unseen::Absent)?;
            stripe.copy_counts(refs, &mut pairs[2 * first..]);
            Ok(())
        })
    }

    /// Sets each id's shows and clicks. An unseen id gets no weights by this.
    pub fn write_counts(&self, ids: &[u64], pairs: &[f32]) -> Result<()> {
        if let Some(gpu) = self.on_gpu() {
            return gpu.write_counts(ids, pairs);
        }
        self.visit_ids(ids, |stripe, ids, refs, first| {
            stripe.find(ids, refs, Unseen::Waiting)?;
            for at in &*refs {
                let pair = &pairs[2 * (first + at.position as usize)..][..2];
                stripe.counts(at.row)[..2].copy_from_slice(pair);
            }
            stripe.mark(refs);
            Ok(())
        })
    }

    /// Takes the ids in chunks. `each` gets a stripe, the chunk, the positions in it of the stripe's
    /// ids, and where the chunk starts. Their rows are in memory by then.
    fn visit_ids(
        &self,
        ids: &[u64],
        mut each: impl FnMut(&mut Stripe, &[u64], &mut [RowRef], usize) -> Result<()>,
    ) -> Result<()> {
        let mut set = WorkingSet::new(1, 0);
        for (ids, first) in ids.chunks(BULK).zip((0..).step_by(BULK)) {
            set.assume_ids(ids);
            self.sort_by_stripe(&mut set);
            let WorkingSet { refs, stripe_ends, .. } = &mut set;
            self.stripes.visit(stripe_ends, 0, false, |stripe, range| {
                if self.is_on_disk() {
                    stripe.fetch_all(ids, &mut refs[range.clone()])?;
                }
                each(stripe, ids, &mut refs[range], first)
            })?;
        }
        Ok(())
    }
}

/// Gives `each` every position, and its row if the store has it.
#[inline(always)]
fn each_row(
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

/// Copies each part of a row, or else zeros, to `place` in that part's array.
#[inline(always)]
fn scatter_row(row: Option<&[f32]>, widths: &[usize], arrays: &mut [&mut [f32]], place: usize) {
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

/// Fills each part of a row from `place` in that part's array, unless the array is empty.
#[inline(always)]
fn gather_row(row: Option<&mut [f32]>, widths: &[usize], arrays: &[&[f32]], place: usize) {
    let Some(row) = row else { return };
    let mut start = 0;
    for (array, width) in arrays.iter().zip(widths) {
        if !array.is_empty() {
            zip_row(&mut row[start..][..*width], &array[place * width..], |_, value| value);
        }
        start += width;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::desc::TableDesc;
    use crate::device::Devices;
    use crate::params::TableSpec;

    #[test]
    fn ids_that_are_sorted_on_several_threads_are_sorted() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut ids: Vec<u64> = (0..PARALLEL_IDS + 1).map(|_| rng.u64(..)).collect();
        let spec = TableSpec::new(TableDesc::new("ids", 1), 0.0);
        let table = Table::new(&spec, 0, &Devices::default(), None).unwrap();
        table.write_rows(&ids, &[]).unwrap();
        ids.sort_unstable();
        assert!(table.ids(Which::Admitted).unwrap() == ids);
    }
}
