//! `row_sum`: the sum of each row's columns.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

pub(super) struct RowSum {
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(RowSum, ValueType)> {
    let [input] = layer.inputs()?;
    Ok((RowSum { width: input.width() }, input.with_shape([1])))
}

impl Op for RowSum {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let rows = step.input(0).floats().chunks_exact(self.width);
        output
            .iter_mut()
            .zip(rows)
            .for_each(|(sum, row)| *sum = row.iter().fold(0.0, |sum, x| sum + x));
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        gradient
            .chunks_exact_mut(self.width)
            .zip(step.output_gradient())
            .for_each(|(row, dy)| row.fill(*dy));
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        Some(graph.with_ints("ReduceSum", &inputs[0].name, &[-1]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for RowSum {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run("row_sum", output.len, [&self.width, &step.input(0), &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        step.run("row_sum_grad", gradient.len, [&self.width, &step.output_gradient(), &gradient])
    }
}
