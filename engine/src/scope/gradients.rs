//! A batch's gradients apart from their scope, for updates that several batches make together.

use crate::Program;
use crate::simd::zip_row;
use crate::table::Distinct;

/// The gradients of all parameters over some rows. Those that are not trained have none.
#[derive(Default)]
pub struct Gradients {
    pub(crate) rows: usize,
    pub(crate) dense: Vec<Vec<f32>>,
    /// Each table's distinct ids, and their gradients.
    pub(crate) tables: Vec<(Vec<u64>, Vec<f32>)>,
}

impl Gradients {
    /// Empties it for so many rows of `program`, keeping its memory.
    pub(super) fn reset(&mut self, program: &Program, rows: usize) {
        self.rows = rows;
        self.dense.resize_with(program.params.len(), Vec::new);
        self.dense.iter_mut().for_each(Vec::clear);
        self.tables.resize_with(program.tables.len(), Default::default);
        for (ids, values) in &mut self.tables {
            ids.clear();
            values.clear();
        }
    }

    /// Becomes the row-weighted mean of `parts`, summed in their order.
    pub(super) fn set_mean(&mut self, program: &Program, parts: &[&Self], distinct: &mut Distinct) {
        let total = parts.iter().map(|part| part.rows).sum();
        self.reset(program, total);
        let weighted = || {
            parts
                .iter()
                .filter(|part| part.rows > 0)
                .map(|part| (part, part.rows as f32 / total as f32))
        };
        for (param, sum) in self.dense.iter_mut().enumerate() {
            for (part, weight) in weighted() {
                sum.resize(part.dense[param].len(), 0.0);
                zip_row(sum, &part.dense[param], |sum, g| sum + weight * g);
            }
        }
        for (table, (ids, sum)) in self.tables.iter_mut().enumerate() {
            let dim = program.tables[table].desc.dim;
            distinct.reset(weighted().map(|(part, _)| part.tables[table].0.len()).sum());
            weighted().for_each(|(part, _)| _ = distinct.add(part.tables[table].0.iter().copied()));
            ids.extend(distinct.ids());
            sum.resize(ids.len() * dim, 0.0);
            let rows = weighted().flat_map(|(part, weight)| {
                part.tables[table].1.chunks(dim).map(move |row| (row, weight))
            });
            for (position, (row, weight)) in distinct.positions().iter().zip(rows) {
                zip_row(&mut sum[*position as usize * dim..][..dim], row, |sum, g| {
                    sum + weight * g
                });
            }
        }
    }
}
