//! Summing several batches' gradients of one table.

use super::locks::STRIPES;
use super::{Distinct, Table, WorkingSet};
use crate::device::simd::{specialize_width, vectorized, zip_row};
use crate::params::RowRef;

/// One batch's gradient for each of its distinct ids.
#[derive(Default)]
pub(crate) struct TableGradient {
    pub values: Vec<f32>,
    /// The rows by stripe, as the batch's pull found them.
    refs: Vec<RowRef>,
    stripe_ends: [u32; STRIPES],
    /// The ids, if the update finds their rows again: on a GPU, and under a policy.
    pub ids: Vec<u64>,
    /// Under a policy, each id's shows and clicks.
    pub counts: Vec<[f32; 2]>,
}

/// A gradient, and its weight in a sum.
pub(crate) type WeightedGradient<'a> = (&'a TableGradient, f32);

impl TableGradient {
    pub fn clear(&mut self) {
        self.values.clear();
        self.refs.clear();
        self.ids.clear();
        self.counts.clear();
        self.stripe_ends = [0; STRIPES];
    }

    /// Records which rows of a table on the host it belongs to: those that were pulled into `set`.
    pub fn locate(&mut self, set: &WorkingSet, table: &Table) {
        if table.policy.is_some() {
            set.ids().clone_into(&mut self.ids);
            self.counts.clone_from(&set.counts);
        }
        self.refs.clone_from(&set.refs);
        self.stripe_ends = set.stripe_ends;
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.refs.len()
    }

    pub fn in_stripe(&self, stripe: usize) -> &[RowRef] {
        &self.refs[stripe.checked_sub(1).map_or(0, |before| self.stripe_ends[before]) as usize
            ..self.stripe_ends[stripe] as usize]
    }
}

/// A worker's memory for summing gradients.
#[derive(Default)]
pub(crate) struct Merger {
    pub(super) distinct: Distinct,
    pub(super) sums: Vec<f32>,
    pub(super) counts: Vec<[f32; 2]>,
    pub(super) refs: Vec<RowRef>,
    pub(super) updated: Vec<RowRef>,
}

impl Merger {
    /// Finds the distinct ids of the parts, their weighted sums and their counts.
    pub(super) fn sum_by_id(&mut self, parts: &[WeightedGradient<'_>], dim: usize) {
        self.distinct.reset(parts.iter().map(|(part, _)| part.ids.len()).sum());
        for (part, _) in parts {
            self.distinct.add(part.ids.iter().copied());
        }
        self.distinct.number();
        let rows = parts
            .iter()
            .flat_map(|(part, weight)| part.values.chunks(dim).map(move |row| (row, *weight)));
        self.sum(rows, dim);
        self.sum_counts(parts.iter().flat_map(|(part, _)| part.counts.iter().copied()));
    }

    /// `rows` has one for each id that was added.
    #[inline(always)]
    fn sum<'a>(&mut self, rows: impl Iterator<Item = (&'a [f32], f32)>, dim: usize) {
        self.sums.clear();
        self.sums.resize(self.distinct.ids().len() * dim, 0.0);
        let (mut positions, sums) = (self.distinct.positions().iter(), &mut self.sums[..]);
        rows.for_each(
            #[inline(always)]
            |(row, weight)| {
                let position = positions.next().map_or(0, |position| *position as usize);
                zip_row(&mut sums[position * dim..][..dim], row, |sum, g| sum + weight * g);
            },
        );
    }

    /// Sums one stripe of the parts by `key`. Each of `refs` then has a key as its row, and the position of its sum.
    pub(super) fn sum_stripe(
        &mut self,
        parts: &[WeightedGradient<'_>],
        stripe: usize,
        dim: usize,
        key: impl Fn(&TableGradient, &RowRef) -> u64,
    ) {
        self.distinct.reset(parts.iter().map(|(part, _)| part.in_stripe(stripe).len()).sum());
        for (part, _) in parts {
            self.distinct.add(part.in_stripe(stripe).iter().map(|at| key(part, at)));
        }
        self.distinct.number();
        self.sum_stripe_rows(parts, stripe, dim);
        self.refs.clear();
        let keys = self.distinct.ids().iter().zip(0..);
        self.refs.extend(keys.map(|(row, position)| RowRef { row: *row as u32, position }));
    }

    /// After `sum_stripe`.
    pub(super) fn sum_stripe_counts(&mut self, parts: &[WeightedGradient<'_>], stripe: usize) {
        self.sum_counts(parts.iter().flat_map(|(part, _)| {
            part.in_stripe(stripe).iter().map(|at| part.counts[at.position as usize])
        }));
    }

    /// Counts are not weighted.
    fn sum_counts(&mut self, counts: impl Iterator<Item = [f32; 2]>) {
        self.counts.clear();
        self.counts.resize(self.distinct.ids().len(), [0.0; 2]);
        for ([shows, clicks], position) in counts.zip(self.distinct.positions()) {
            let sum = &mut self.counts[*position as usize];
            *sum = [sum[0] + shows, sum[1] + clicks];
        }
    }

    fn sum_stripe_rows(&mut self, parts: &[WeightedGradient<'_>], stripe: usize, dim: usize) {
        vectorized(
            #[inline(always)]
            || {
                specialize_width!(dim => {
                    let rows = parts.iter().flat_map(|(part, weight)| {
                        part.in_stripe(stripe).iter().map(move |at| (&part.values[at.position as usize * dim..][..dim], *weight))
                    });
                    self.sum(rows, dim)
                })
            },
        );
    }
}
