//! Tables whose rows are shared out among ranks by id.
//!
//! A batch asks each owner for its distinct ids' rows, and sends each their gradients. A request
//! holds the count of each table's ids, and then the ids. Rows, gradients and counts follow its order.

use oxteam_base::mix64;

use crate::table::WorkingSet;
use crate::{Gradients, Program};

/// Which of a table's rows a rank holds.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    /// From 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
}

impl Default for Shard {
    fn default() -> Self {
        Self { rank: 0, size: 1 }
    }
}

impl Shard {
    /// The rank that holds an id of a fixed table, or of a growing one.
    #[inline]
    pub fn owner(self, id: u64, fixed: bool) -> usize {
        // Another hash than that of a table's stripes and index, whose bits would all be alike.
        (if fixed { id % self.size as u64 } else { ((mix64(!id) >> 32) * self.size as u64) >> 32 })
            as usize
    }
}

/// For each owner and table, the places of the ids that were asked for among a batch's distinct ones.
#[derive(Default)]
pub(crate) struct Routes(Vec<Vec<Vec<u32>>>);

impl Routes {
    /// Appends each owner's request to its entry of `requests`, and makes room for the rows.
    pub fn ask(
        &mut self,
        program: &Program,
        shard: Shard,
        sets: &mut [WorkingSet],
        requests: &mut [Vec<u64>],
    ) {
        self.0.resize_with(shard.size, || vec![Vec::new(); sets.len()]);
        self.0.iter_mut().flatten().for_each(Vec::clear);
        for (table, (set, spec)) in sets.iter_mut().zip(&program.tables).enumerate() {
            let (ids, fixed) = (set.distinct.ids(), spec.desc.rows.is_some());
            ids.iter()
                .zip(0..)
                .for_each(|(id, place)| self.0[shard.owner(*id, fixed)][table].push(place));
            set.rows.floats_mut().resize(ids.len() * spec.desc.dim, 0.0);
        }
        for (request, routes) in requests.iter_mut().zip(&self.0) {
            request.extend(routes.iter().map(|places| places.len() as u64));
            for (places, set) in routes.iter().zip(&*sets) {
                request.extend(places.iter().map(|place| set.distinct.ids()[*place as usize]));
            }
        }
    }

    pub fn accept(&self, owner: usize, mut rows: &[f32], sets: &mut [WorkingSet]) {
        for (places, set) in self.0[owner].iter().zip(sets) {
            let (dim, own) = (set.rows.width(), set.rows.floats_mut());
            let theirs;
            (theirs, rows) = rows.split_at(places.len() * dim);
            crate::simd::specialize_width!(dim => for (place, row) in places.iter().zip(theirs.chunks_exact(dim)) {
                own[*place as usize * dim..][..dim].copy_from_slice(row);
            });
        }
    }

    /// A table that is not trained has none.
    pub fn gradients_for(
        &self,
        owner: usize,
        program: &Program,
        gradients: &Gradients,
    ) -> Vec<f32> {
        let mut out = Vec::new();
        for ((places, table), spec) in
            self.0[owner].iter().zip(&gradients.tables).zip(&program.tables)
        {
            let (dim, start) = (spec.desc.dim, out.len());
            out.resize(
                start + if program.is_trained(spec.value) { places.len() * dim } else { 0 },
                0.0,
            );
            crate::simd::specialize_width!(dim => for (place, row) in places.iter().zip(out[start..].chunks_exact_mut(dim)) {
                row.copy_from_slice(&table.values[*place as usize * dim..][..dim]);
            });
            if spec.desc.is_counted() && program.is_trained(spec.value) {
                out.extend(places.iter().flat_map(|place| table.counts[*place as usize]));
            }
        }
        out
    }
}
