//! `embedding`: each input slot's table rows, pooled, side by side.
//!
//! The kernels see only the batch's distinct rows, which the scope has pulled. So the gradient
//! of a repeated id is summed here, before the optimizer sees it.

use oxteam_base::{Error, Result, ValueType};

use crate::device::simd::{prefetch, specialize_width, vectorized, zip_row};
use crate::graph::{Access, LayerSetup, Op, Pooling, Step, onnx};
use crate::params::Lookup;

/// Slots with one id in each row are done for this many rows at a time, so that the outputs stay in
/// the L1 cache. Any other slot is done for all rows at once, so that its table rows stay there.
const TILE: usize = 32;
/// How many rows ahead a slot's part of the output is prefetched.
const AHEAD: usize = 8;

pub(super) struct Embedding {
    /// The number of slots, which is also the table's place among the inputs.
    slots: usize,
    dim: usize,
    pooling: Pooling,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Embedding, ValueType)> {
    let (inputs, table) = layer.look_up()?;
    let pooling = layer.optional("pool")?.unwrap_or(Pooling::Sum);
    let output = match (pooling, &inputs[..]) {
        (Pooling::None, [slot]) if slot.is_variable_length() => slot.with_shape([table.dim]),
        (Pooling::None, [slot]) => slot.with_shape([slot.width(), table.dim]),
        (Pooling::None, _) => {
            return Err(Error::config("\"none\" takes a single input slot").at("pool"));
        }
        _ => ValueType::floats([inputs.len() * table.dim]),
    };
    Ok((Embedding { slots: inputs.len(), dim: table.dim, pooling }, output))
}

// Closures take `dim` by value: once its address escapes, it is no longer known to be constant.
impl Embedding {
    fn is_single(&self, ids: Lookup<'_>) -> bool {
        ids.single || self.pooling == Pooling::None
    }

    #[inline(always)]
    fn gather(&self, step: &Step<'_>, output: &mut [f32], dim: usize) {
        let (table, width) = (step.input(self.slots).floats(), self.slots * dim);
        let slots = (0..self.slots).map(|slot| (slot, step.lookup(slot, self.slots)));
        for (tile, output) in output.chunks_mut(TILE * width).enumerate() {
            for (slot, ids) in slots.clone().filter(|(_, ids)| self.is_single(*ids)) {
                let rows = output.chunks_exact_mut(width).zip(&ids.positions[tile * TILE..]);
                for (row, position) in rows {
                    let from = &table[*position as usize * dim..][..dim];
                    zip_row(&mut row[slot * dim..][..dim], from, |_, x| x);
                }
            }
        }
        let mut seen = 0;
        for (slot, ids) in slots.filter(|(_, ids)| !self.is_single(*ids)) {
            prefetch_new_rows(table, ids, dim, &mut seen);
            for (row, out) in output.chunks_exact_mut(width).enumerate() {
                prefetch(out, AHEAD * width + slot * dim);
                let (out, run) = (&mut out[slot * dim..][..dim], ids.of_row(row));
                self.pooling.forward(out, table, run.len(), move |item| run[item] as usize * dim);
            }
        }
    }

    #[inline(always)]
    fn scatter(&self, step: &Step<'_>, gradient: &mut [f32], dim: usize) {
        let (table, width) = (step.input(self.slots).floats(), self.slots * dim);
        let slots = (0..self.slots).map(|slot| (slot, step.lookup(slot, self.slots)));
        for (tile, dy) in step.output_gradient().chunks(TILE * width).enumerate() {
            for (slot, ids) in slots.clone().filter(|(_, ids)| self.is_single(*ids)) {
                for (dy, position) in dy.chunks_exact(width).zip(&ids.positions[tile * TILE..]) {
                    let to = &mut gradient[*position as usize * dim..][..dim];
                    zip_row(to, &dy[slot * dim..][..dim], |sum, g| sum + g);
                }
            }
        }
        let mut seen = 0;
        for (slot, ids) in slots.filter(|(_, ids)| !self.is_single(*ids)) {
            prefetch_new_rows(gradient, ids, dim, &mut seen);
            for (row, dy) in step.output_gradient().chunks_exact(width).enumerate() {
                prefetch(dy, AHEAD * width + slot * dim);
                let (dy, run) = (&dy[slot * dim..][..dim], ids.of_row(row));
                let start = move |item: usize| run[item] as usize * dim;
                self.pooling.backward(gradient, dy, table, run.len(), start);
            }
        }
    }
}

/// Ids are numbered as they first occur, so a slot's new rows follow the floats `seen` before it.
#[inline(always)]
fn prefetch_new_rows(rows: &[f32], ids: Lookup<'_>, dim: usize, seen: &mut usize) {
    const MOST_FLOATS: usize = 64 << 10;
    let end = (ids.positions.iter().copied().fold(0, u32::max) as usize + 1) * dim;
    (*seen..end.min(*seen + MOST_FLOATS)).step_by(16).for_each(|at| prefetch(rows, at));
    *seen = end.max(*seen);
}

impl Op for Embedding {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let dim = self.dim;
        vectorized(
            #[inline(always)]
            || specialize_width!(dim => self.gather(step, output, dim)),
        );
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        let dim = self.dim;
        vectorized(
            #[inline(always)]
            || specialize_width!(dim => self.scatter(step, gradient, dim)),
        );
        Ok(())
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let (slots, table) = (&inputs[..self.slots], &inputs[self.slots].name);
        if slots.iter().all(|slot| {
            slot.lengths.is_none() && (slot.width == 1 || self.pooling == Pooling::None)
        }) {
            let all =
                graph.concat(&slots.iter().map(|slot| slot.name.clone()).collect::<Vec<_>>(), 1);
            let items = graph.op("Gather", &[table, &all]);
            return Some(graph.op("Flatten", &[&items]));
        }
        let pool = |slot: &onnx::Operand| {
            let items = graph.op("Gather", &[table, &slot.name]);
            self.pooling.onnx(graph, &items, slot)
        };
        let pooled: Vec<String> = slots.iter().map(pool).collect();
        Some(graph.concat(&pooled, -1))
    }

    fn pooling(&self) -> Option<Pooling> {
        Some(self.pooling)
    }

    fn access(&self) -> Access {
        Access::Scatter
    }
}
