//! Ids as floats. The program inserts it where an `id` slot is used as a label or a number.

use oxteam_base::Result;

use crate::device::cuda::View;
use crate::graph::{CudaOp, Launch, Op, Semantics, Step, onnx};

pub(crate) struct Cast;

impl Op for Cast {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        output.iter_mut().zip(step.input(0).ids()).for_each(|(x, id)| *x = *id as f32);
        Ok(())
    }

    fn backward(&self, _: &mut Step<'_>, _: usize, _: &mut [f32]) -> Result<()> {
        unreachable!("ids have no gradient")
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        Some(graph.op_with("Cast", &[&inputs[0].name], [onnx::int("to", onnx::FLOAT)]))
    }

    fn semantics(&self) -> Option<Semantics> {
        Some(Semantics::Conversion)
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Cast {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run("cast", output.len, [&step.input(0), &output])
    }

    fn launch_backward(&self, _: &mut Launch<'_>, _: usize, _: View) -> Result<()> {
        unreachable!("ids have no gradient")
    }
}
