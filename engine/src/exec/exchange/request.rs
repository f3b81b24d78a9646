//! The asking side of an exchange: merging batches' ids, handing out the rows that come back, and
//! summing the batches' gradients.

use std::ops::Range;

use oxteam_base::{Batch, mix64};

use super::wire::{Rows, put_ids, put_rows};
use crate::device::simd::{specialize_width, vectorized, zip_row};
use crate::device::{Shard, Wire};
use crate::exec::{Gradients, Parameters, Plan};
use crate::params::{Distinct, WorkingSet};

/// The ranks that own the rows, and the lanes of each. Route `r` is lane `r % lanes` of rank
/// `r / lanes`.
#[derive(Clone, Copy)]
pub struct Routes {
    /// The number of ranks.
    pub ranks: usize,
    /// A power of two.
    pub lanes: usize,
}

impl Routes {
    /// The number of routes.
    pub fn count(self) -> usize {
        self.ranks * self.lanes
    }

    /// A route's share of so many floats of the dense parameters.
    pub fn share(self, route: usize, floats: usize) -> Range<usize> {
        floats * route / self.count()..floats * (route + 1) / self.count()
    }

    /// The shares of all of a rank's lanes.
    pub fn share_of_rank(self, rank: usize, floats: usize) -> Range<usize> {
        Self { lanes: 1, ..self }.share(rank, floats)
    }

    /// Lanes follow the bits that choose a table's stripe, so that they do not meet at its locks.
    #[inline]
    fn of(self, id: u64, fixed: bool) -> usize {
        let owner = Shard { rank: 0, size: self.ranks }.owner(id, fixed);
        let stripe = if fixed { id / self.ranks as u64 } else { mix64(id) };
        owner * self.lanes + (stripe as usize & (self.lanes - 1))
    }
}

/// Some of a batch's distinct ids, and their positions among all of them.
#[derive(Clone, Default)]
struct Asked {
    ids: Vec<u64>,
    positions: Vec<u32>,
}

/// One batch's distinct ids, by route and table.
#[derive(Default)]
pub struct BatchIds(Vec<Vec<Asked>>);

impl BatchIds {
    /// Gathers the batch's ids into `sets`, and makes room there for their rows.
    pub(crate) fn split(
        &mut self,
        plan: &Plan,
        routes: Routes,
        batch: &Batch,
        sets: &mut [WorkingSet],
    ) {
        self.0.resize_with(routes.count(), || vec![Asked::default(); sets.len()]);
        for asked in self.0.iter_mut().flatten() {
            asked.ids.clear();
            asked.positions.clear();
        }
        for (table, (set, (_, spec))) in sets.iter_mut().zip(&plan.program.tables).enumerate() {
            set.gather(spec, &plan.program.slots, batch);
            for (id, position) in set.ids().iter().zip(0..) {
                let asked = &mut self.0[routes.of(*id, spec.desc.rows.is_some())][table];
                asked.ids.push(*id);
                asked.positions.push(position);
            }
            let floats = set.ids().len() * spec.desc.dim;
            set.rows.floats_mut().resize(floats, 0.0);
        }
    }
}

#[derive(Default)]
struct MergedTable {
    /// The number of distinct ids.
    len: usize,
    /// For each id of each batch, its place among those.
    places: Vec<u32>,
    /// Where each batch's ids start in `places`.
    starts: Vec<usize>,
}

/// The ids that several batches have on one route, each once.
#[derive(Default)]
pub struct MergedIds {
    route: usize,
    tables: Vec<MergedTable>,
}

impl MergedIds {
    /// Returns the request for their rows.
    pub(crate) fn merge(
        &mut self,
        plan: &Plan,
        route: usize,
        batches: &[&BatchIds],
        distinct: &mut Distinct,
    ) -> Vec<u32> {
        let mut request = Vec::new();
        self.route = route;
        self.tables.resize_with(plan.program.tables.len(), MergedTable::default);
        for (table, MergedTable { len, places, starts }) in self.tables.iter_mut().enumerate() {
            let lists = || batches.iter().map(|batch| &batch.0[route][table].ids);
            places.clear();
            starts.clear();
            let ids = if let [only] = batches {
                let ids = &only.0[route][table].ids;
                starts.push(0);
                places.extend(0..ids.len() as u32);
                ids
            } else {
                distinct.reset(lists().map(Vec::len).sum());
                starts.extend(lists().map(|ids| distinct.add(ids.iter().copied()).start));
                distinct.number();
                places.extend_from_slice(distinct.positions());
                distinct.ids()
            };
            *len = ids.len();
            put_ids(&mut request, ids);
        }
        request
    }

    /// Copies the rows of the batch that was merged as number `index` out of the owner's answer.
    pub(crate) fn hand_out(
        &self,
        (params, plan): (&Parameters, &Plan),
        mut answer: &[u32],
        (index, batch): (usize, &BatchIds),
        sets: &mut [WorkingSet],
    ) {
        for (table, (merged, set)) in self.tables.iter().zip(sets).enumerate() {
            let (dim, own) = (set.rows.width(), set.rows.floats_mut());
            let rows = Rows::take(&mut answer, merged.len, dim, params.wire_of(plan, table));
            let positions = &batch.0[self.route][table].positions;
            let pairs = positions.iter().zip(&merged.places[merged.starts[index]..]);
            vectorized(
                #[inline(always)]
                || {
                    specialize_width!(dim => for (at, place) in pairs {
                        rows.copy(*place as usize, &mut own[*at as usize * dim..][..dim]);
                    })
                },
            );
        }
    }

    /// Appends the weighted sum of the merged batches' gradients, and of their counts, to `message`.
    pub(crate) fn sum_gradients(
        &self,
        (params, plan): (&Parameters, &Plan),
        batches: &[(&BatchIds, &Gradients, f32)],
        sums: &mut Vec<f32>,
        message: &mut Vec<u32>,
    ) {
        for (table, merged) in self.tables.iter().enumerate().filter(|it| plan.trains(it.0)) {
            let desc = &plan.program.tables[table].1.desc;
            let mut sum = |dim: usize, of: fn(&Gradients, usize) -> &[f32], is_weighted: bool| {
                sums.clear();
                sums.resize(merged.len * dim, 0.0);
                for ((ids, gradients, weight), start) in batches.iter().zip(&merged.starts) {
                    let pairs = (&ids.0[self.route][table].positions[..], &merged.places[*start..]);
                    let weight = if is_weighted { *weight } else { 1.0 };
                    add_rows(sums, pairs, of(gradients, table), weight, dim);
                }
                let wire = if is_weighted { params.wire_of(plan, table) } else { Wire::F32 };
                put_rows(message, sums, dim, wire);
            };
            sum(desc.dim, |all, table| &all.tables[table].values, true);
            if desc.is_counted() {
                sum(2, |all, table| all.tables[table].counts.as_flattened(), false);
            }
        }
    }
}

/// Adds the row at each of the positions to the sum at its place.
fn add_rows(
    sums: &mut [f32],
    (positions, places): (&[u32], &[u32]),
    rows: &[f32],
    weight: f32,
    dim: usize,
) {
    vectorized(
        #[inline(always)]
        || {
            specialize_width!(dim => for (at, place) in positions.iter().zip(places) {
                let (sum, row) = (&mut sums[*place as usize * dim..][..dim], &rows[*at as usize * dim..]);
                zip_row(sum, &row[..dim], |sum, g| sum + weight * g);
            })
        },
    );
}
