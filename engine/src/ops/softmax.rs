//! `softmax`: each row as probabilities.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

pub(super) struct Softmax {
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Softmax, ValueType)> {
    let [input] = layer.inputs()?;
    Ok((Softmax { width: input.width() }, input))
}

/// The largest logit, and the sum of the exponentials of the logits less that one.
pub(super) fn normalizer(logits: &[f32]) -> (f32, f32) {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    (top, logits.iter().map(|z| (z - top).exp()).sum())
}

impl Op for Softmax {
    fn forward(&self, _: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        for row in output.chunks_exact_mut(self.width) {
            let (top, sum) = normalizer(row);
            row.iter_mut().for_each(|z| *z = (*z - top).exp() / sum);
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        for (row, y) in
            gradient.chunks_exact_mut(self.width).zip(step.output().chunks_exact(self.width))
        {
            let mean: f32 = row.iter().zip(y).map(|(g, y)| g * y).sum();
            row.iter_mut().zip(y).for_each(|(g, y)| *g = y * (*g - mean));
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::InPlace
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        Some(graph.op("Softmax", &[&inputs[0].name]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Softmax {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run("softmax", output.items(), [&self.width, &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        step.run("softmax_grad", gradient.items(), [&self.width, &step.output(), &gradient])
    }
}
