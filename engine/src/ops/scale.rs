//! `scale`: `scale × x + bias`, with constants.

use oxteam_base::{Error, Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Semantics, Step, onnx};

pub(super) struct Scale {
    scale: f32,
    bias: f32,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Scale, ValueType)> {
    let [input] = layer.inputs()?;
    let op =
        Scale { scale: layer.required("scale")?, bias: layer.optional("bias")?.unwrap_or(0.0) };
    if !(op.scale.is_finite() && op.bias.is_finite()) {
        return Err(Error::config("`scale` and `bias` must be finite"));
    }
    Ok((op, input))
}

impl Op for Scale {
    fn forward(&self, _: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        output.iter_mut().for_each(|x| *x = self.scale * *x + self.bias);
        Ok(())
    }

    fn backward(&self, _: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        gradient.iter_mut().for_each(|g| *g *= self.scale);
        Ok(())
    }

    fn access(&self) -> Access {
        Access::InPlace
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let scaled = graph.with_float("Mul", &inputs[0].name, self.scale);
        Some(graph.with_float("Add", &scaled, self.bias))
    }

    fn semantics(&self) -> Option<Semantics> {
        Some(Semantics::Affine { scale: self.scale, bias: self.bias })
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Scale {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run("scale", output.len, [&self.scale, &self.bias, &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        step.run("scale", gradient.len, [&self.scale, &0f32, &gradient])
    }
}
