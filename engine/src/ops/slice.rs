//! `slice`: the columns from `start` up to `end`.

use oxteam_base::{Error, Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

pub(super) struct Slice {
    columns: std::ops::Range<usize>,
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Slice, ValueType)> {
    let [input] = layer.inputs()?;
    let width = input.width();
    let columns = layer.optional("start")?.unwrap_or(0)..layer.optional("end")?.unwrap_or(width);
    if columns.is_empty() || columns.end > width {
        return Err(Error::config(format!(
            "columns {columns:?} are not among the input's {width}; `end` is the first column left out"
        )));
    }
    let output = input.with_shape([columns.len()]);
    Ok((Slice { columns, width }, output))
}

impl Op for Slice {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let rows = step.input(0).floats().chunks_exact(self.width);
        for (to, from) in output.chunks_exact_mut(self.columns.len()).zip(rows) {
            to.copy_from_slice(&from[self.columns.clone()]);
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        gradient.fill(0.0);
        let rows = step.output_gradient().chunks_exact(self.columns.len());
        for (to, from) in gradient.chunks_exact_mut(self.width).zip(rows) {
            to[self.columns.clone()].copy_from_slice(from);
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let [start, end, axis] =
            [self.columns.start as i64, self.columns.end as i64, -1].map(|n| graph.ints(&[n]));
        Some(graph.op("Slice", &[&inputs[0].name, &start, &end, &axis]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Slice {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.copy_columns(output, step.input(0).starting_at(self.columns.start), self.columns.len())
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        step.fill(gradient, 0.0)?;
        step.copy_columns(
            gradient.starting_at(self.columns.start),
            step.output_gradient(),
            self.columns.len(),
        )
    }
}
