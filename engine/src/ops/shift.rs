//! What negative sampling adds to a logit before the loss, in training only.

use oxteam_base::Result;

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, Op, Semantics, Step, onnx};

pub(crate) struct Shift(pub f32);

impl Op for Shift {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        if step.training {
            output.iter_mut().for_each(|logit| *logit += self.0);
        }
        Ok(())
    }

    fn backward(&self, _: &mut Step<'_>, _: usize, _: &mut [f32]) -> Result<()> {
        Ok(())
    }

    fn access(&self) -> Access {
        Access::InPlace
    }

    fn onnx(&self, _: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        Some(inputs[0].name.clone())
    }

    fn semantics(&self) -> Option<Semantics> {
        Some(Semantics::Conversion)
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Shift {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run("shift", if step.training { output.len } else { 0 }, [&self.0, &output])
    }

    fn launch_backward(&self, _: &mut Launch<'_>, _: usize, _: View) -> Result<()> {
        Ok(())
    }
}
