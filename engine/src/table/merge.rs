//! Summing several batches' gradients of one table.

use super::stripes::STRIPES;
use super::{Distinct, Table, WorkingSet};
use crate::Optimizer;
use crate::optimizer::RowRef;
use crate::simd::{specialize_width, vectorized, zip_row};

/// One batch's gradient for each of its distinct ids.
#[derive(Default)]
pub(crate) struct TableGradient {
    pub values: Vec<f32>,
    /// For a table on the host: the rows by stripe, as the batch's pull found them.
    refs: Vec<RowRef>,
    stripe_ends: [u32; STRIPES],
    /// For a table on a GPU.
    pub ids: Vec<u64>,
}

impl TableGradient {
    pub fn clear(&mut self) {
        self.values.clear();
        self.refs.clear();
        self.ids.clear();
        self.stripe_ends = [0; STRIPES];
    }

    /// It will be the gradient of the rows that were pulled into `set`.
    pub fn locate(&mut self, set: &WorkingSet) {
        self.refs.clone_from(&set.refs);
        self.stripe_ends = set.stripe_ends;
    }

    /// The rows that were located.
    pub fn len(&self) -> usize {
        self.refs.len()
    }

    fn in_stripe(&self, stripe: usize) -> &[RowRef] {
        &self.refs[stripe.checked_sub(1).map_or(0, |before| self.stripe_ends[before]) as usize
            ..self.stripe_ends[stripe] as usize]
    }
}

#[derive(Default)]
pub(crate) struct Merger {
    distinct: Distinct,
    sums: Vec<f32>,
    refs: Vec<RowRef>,
    every_row: Vec<RowRef>,
}

impl Merger {
    /// The distinct ids of the parts, and their weighted sums.
    pub fn by_id<'a>(
        &mut self,
        parts: impl Iterator<Item = (&'a TableGradient, f32)> + Clone,
        dim: usize,
    ) -> (&[u64], &[f32]) {
        self.distinct.reset(parts.clone().map(|(part, _)| part.ids.len()).sum());
        parts.clone().for_each(|(part, _)| _ = self.distinct.add(part.ids.iter().copied()));
        self.sum(
            parts.flat_map(|(part, weight)| part.values.chunks(dim).map(move |row| (row, weight))),
            dim,
        );
        (self.distinct.ids(), &self.sums)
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
}

impl Table {
    /// Updates one stripe from the weighted sum of the parts.
    pub fn apply_parts<'a>(
        &self,
        optimizer: &Optimizer,
        step: u64,
        stripe: usize,
        parts: impl Iterator<Item = (&'a TableGradient, f32)> + Clone,
        merger: &mut Merger,
    ) {
        let (dim, distinct) = (self.dim, &mut merger.distinct);
        distinct.reset(parts.clone().map(|(part, _)| part.in_stripe(stripe).len()).sum());
        parts.clone().for_each(|(part, _)| {
            _ = distinct.add(part.in_stripe(stripe).iter().map(|at| at.row.into()))
        });
        vectorized(
            #[inline(always)]
            || {
                specialize_width!(dim => {
                    let rows = parts.flat_map(|(part, weight)| {
                        part.in_stripe(stripe).iter().map(move |at| (&part.values[at.position as usize * dim..][..dim], weight))
                    });
                    merger.sum(rows, dim)
                })
            },
        );
        let Merger { distinct, sums, refs, every_row } = merger;
        refs.clear();
        refs.extend(
            distinct
                .ids()
                .iter()
                .zip(0..)
                .map(|(row, position)| RowRef { row: *row as u32, position }),
        );
        sums.resize(sums.len() + dim, 0.0);
        self.update(optimizer, step, self.stripes.lock(stripe).store(), refs, sums, every_row);
    }
}
