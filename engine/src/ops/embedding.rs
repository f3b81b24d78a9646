//! `embedding`: each input slot's table rows, pooled, side by side.
//!
//! The kernels see only the batch's distinct rows, which the scope has pulled. So the gradient
//! of a repeated id is summed here, before the optimizer sees it.

use oxteam_base::{Error, Result, ValueType};

use crate::device::simd::{specialize_width, vectorized, zip_row};
use crate::graph::{Access, LayerSetup, Op, Pooling, Step, onnx};

/// All slots are done for this many rows at a time, so that the outputs stay in the L1 cache.
const TILE: usize = 32;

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
    #[inline(always)]
    fn gather(&self, step: &Step<'_>, output: &mut [f32], dim: usize) {
        let (table, width) = (step.input(self.slots).floats(), self.slots * dim);
        for (tile, output) in output.chunks_mut(TILE * width).enumerate() {
            for slot in 0..self.slots {
                let ids = step.lookup(slot, self.slots);
                let outputs =
                    output.chunks_exact_mut(width).map(move |row| &mut row[slot * dim..][..dim]);
                if ids.single || self.pooling == Pooling::None {
                    for (out, position) in outputs.zip(&ids.positions[tile * TILE..]) {
                        zip_row(out, &table[*position as usize * dim..][..dim], |_, x| x);
                    }
                } else {
                    for (out, row) in outputs.zip(tile * TILE..) {
                        let run = &ids.positions[ids.column.row_range(row)];
                        self.pooling
                            .forward(out, table, run.len(), move |item| run[item] as usize * dim);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn scatter(&self, step: &Step<'_>, gradient: &mut [f32], dim: usize) {
        let (table, width) = (step.input(self.slots).floats(), self.slots * dim);
        for (tile, dy) in step.output_gradient().chunks(TILE * width).enumerate() {
            for slot in 0..self.slots {
                let ids = step.lookup(slot, self.slots);
                let dys = dy.chunks_exact(width).map(move |row| &row[slot * dim..][..dim]);
                if ids.single || self.pooling == Pooling::None {
                    for (dy, position) in dys.zip(&ids.positions[tile * TILE..]) {
                        zip_row(&mut gradient[*position as usize * dim..][..dim], dy, |sum, g| {
                            sum + g
                        });
                    }
                } else {
                    for (dy, row) in dys.zip(tile * TILE..) {
                        let run = &ids.positions[ids.column.row_range(row)];
                        self.pooling.backward(gradient, dy, table, run.len(), move |item| {
                            run[item] as usize * dim
                        });
                    }
                }
            }
        }
    }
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
