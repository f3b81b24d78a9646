//! One rank's share of the dense parameters, where ranks update them without waiting for each other.

use std::ops::Range;
use std::sync::Arc;

use oxteam_base::Result;

use crate::exec::{Parameters, Plan, Update};
use crate::params::{HostDense, ParamSpec};

/// The master copy of a range of the dense floats, in the order of the plan's buckets. The root
/// scope has only the weights that this rank last fetched, until [`gather`](Self::gather).
pub struct DenseShard {
    params: Arc<Parameters>,
    plan: Arc<Plan>,
    /// Each parameter that the range meets, and the length of that piece.
    pieces: Vec<(usize, usize, HostDense)>,
}

impl DenseShard {
    /// Copies the range's weights and state from the root scope.
    pub(crate) fn new(
        params: &Arc<Parameters>,
        plan: &Arc<Plan>,
        range: Range<usize>,
    ) -> Result<Self> {
        let copy = |(param, part): (usize, Range<usize>)| {
            let spec =
                ParamSpec { shape: vec![part.len()], ..plan.program.params[param].1.clone() };
            let piece = HostDense::new(&spec, params.seed)?;
            for array in 0..arrays_of(plan, param) {
                piece.set(array, &params.dense.get(param, array)?[part.clone()]);
            }
            Ok((param, part.len(), piece))
        };
        let pieces = pieces_of(plan, range).map(copy).collect::<Result<_>>()?;
        Ok(Self { params: Arc::clone(params), plan: Arc::clone(plan), pieces })
    }

    /// The latest weights.
    pub fn weights(&self) -> Vec<f32> {
        self.pieces.iter().flat_map(|(.., piece)| piece.get(0)).collect()
    }

    /// Takes the mean gradient of the batches of `update`. The weights change once they have the
    /// gradients of `group_size` batches.
    pub fn apply(&self, update: &Update, group_size: usize, mut gradient: &[f32]) {
        for (_, len, piece) in &self.pieces {
            let own;
            (own, gradient) = gradient.split_at(*len);
            piece.apply_mean(update.info, group_size, own);
        }
    }

    /// Makes the update of a group that is not full, and returns the weights with their state.
    pub fn finish(&self) -> Vec<f32> {
        let mut floats = Vec::new();
        for (param, _, piece) in &self.pieces {
            piece.flush(self.params.clock.latest());
            (0..arrays_of(&self.plan, *param)).for_each(|array| floats.extend(piece.get(array)));
        }
        floats
    }

    /// Gives the root scope every rank's weights, from their ranges in order.
    pub fn set_weights(&self, all: &[f32]) -> Result<()> {
        let mut rest = all;
        pieces_of(&self.plan, 0..all.len()).try_for_each(|(param, part)| {
            let own;
            (own, rest) = rest.split_at(part.len());
            self.params.dense.set(param, 0, own)
        })
    }

    /// Gives the root scope what `finish` has returned for each of the ranges, in order.
    pub fn gather<'a>(&self, all: impl Iterator<Item = (Range<usize>, &'a [f32])>) -> Result<()> {
        let (plan, params) = (&self.plan, 0..self.plan.program.params.len());
        let mut whole =
            Vec::from_iter(params.map(|param| vec![Vec::new(); arrays_of(plan, param)]));
        for (range, mut floats) in all {
            for (param, part) in pieces_of(plan, range) {
                for array in &mut whole[param] {
                    let own;
                    (own, floats) = floats.split_at(part.len());
                    array.extend_from_slice(own);
                }
            }
        }
        for (param, arrays) in whole.iter().enumerate().filter(|(_, it)| !it[0].is_empty()) {
            for (array, values) in arrays.iter().enumerate() {
                self.params.dense.set(param, array, values)?;
            }
        }
        Ok(())
    }
}

fn arrays_of(plan: &Plan, param: usize) -> usize {
    1 + plan.program.params[param].1.state().len()
}

/// The parameters that a range of the dense floats meets, and the part of each that it covers.
fn pieces_of(plan: &Plan, range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let mut end = 0;
    plan.buckets.iter().flat_map(|bucket| &bucket.params).filter_map(move |(param, _, place)| {
        let start = end;
        end += place.len();
        let part = range.start.clamp(start, end) - start..range.end.clamp(start, end) - start;
        (!part.is_empty()).then_some((*param, part))
    })
}
