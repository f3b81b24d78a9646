//! `concat`: the inputs, flattened and side by side.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

pub(super) struct Concat {
    /// The columns of the output that each input fills.
    columns: Vec<std::ops::Range<usize>>,
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Concat, ValueType)> {
    let inputs = layer.all_inputs()?;
    let aligned = inputs.iter().all(|input| input.runs_of() == inputs[0].runs_of());
    layer.expect(
        aligned,
        "inputs with equally many items per row (`pool` a variable-length one first)",
    )?;
    let mut concat = Concat { columns: Vec::new(), width: 0 };
    for input in &inputs {
        concat.columns.push(concat.width..concat.width + input.width());
        concat.width += input.width();
    }
    let output = inputs[0].with_shape([concat.width]);
    Ok((concat, output))
}

impl Op for Concat {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        for (input, columns) in self.columns.iter().enumerate() {
            let rows = step.input(input).floats().chunks_exact(columns.len());
            for (to, from) in output.chunks_exact_mut(self.width).zip(rows) {
                to[columns.clone()].copy_from_slice(from);
            }
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let columns = &self.columns[input];
        let rows = step.output_gradient().chunks_exact(self.width);
        for (to, from) in gradient.chunks_exact_mut(columns.len()).zip(rows) {
            to.copy_from_slice(&from[columns.clone()]);
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        Some(graph.concat(&inputs.iter().map(|input| input.name.clone()).collect::<Vec<_>>(), -1))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Concat {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        self.columns.iter().enumerate().try_for_each(|(input, columns)| {
            step.copy_columns(output.starting_at(columns.start), step.input(input), columns.len())
        })
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        let columns = &self.columns[input];
        step.copy_columns(
            gradient,
            step.output_gradient().starting_at(columns.start),
            columns.len(),
        )
    }
}
