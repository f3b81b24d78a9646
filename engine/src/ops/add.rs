//! `add`: the sum of inputs of one shape.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::device::simd::add_to;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Semantics, Step, onnx};

pub(super) struct Add {
    inputs: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Add, ValueType)> {
    let inputs = layer.all_inputs()?;
    layer.expect(inputs.iter().all(|input| *input == inputs[0]), "inputs of one shape")?;
    Ok((Add { inputs: inputs.len() }, inputs[0].clone()))
}

impl Op for Add {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        output.copy_from_slice(step.input(0).floats());
        (1..self.inputs).for_each(|input| add_to(output, step.input(input).floats()));
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        gradient.copy_from_slice(step.output_gradient());
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        Some(graph.op("Sum", &inputs.iter().map(|input| input.name.as_str()).collect::<Vec<_>>()))
    }

    fn semantics(&self) -> Option<Semantics> {
        Some(Semantics::Sum)
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Add {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.copy(output, step.input(0))?;
        (1..self.inputs).try_for_each(|input| step.add_to(output, step.input(input)))
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        step.copy(gradient, step.output_gradient())
    }
}
