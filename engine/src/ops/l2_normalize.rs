//! `l2_normalize`: each item divided by its length. Zeros stay zeros.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::device::math::dot;
use crate::device::simd::vectorized;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

/// A shorter item is divided by this instead, as in PyTorch.
const LEAST_LENGTH: f32 = 1e-12;

pub(super) struct L2Normalize {
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(L2Normalize, ValueType)> {
    let [input] = layer.inputs()?;
    Ok((L2Normalize { width: input.width() }, input))
}

impl Op for L2Normalize {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let items = step.input(0).floats().chunks_exact(self.width);
        vectorized(
            #[inline(always)]
            || {
                for (y, x) in output.chunks_exact_mut(self.width).zip(items) {
                    let scale = 1.0 / dot(x, x).sqrt().max(LEAST_LENGTH);
                    y.iter_mut().zip(x).for_each(|(y, x)| *y = x * scale);
                }
            },
        );
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        let [x, dy] =
            [step.input(0).floats(), step.output_gradient()].map(|it| it.chunks_exact(self.width));
        vectorized(
            #[inline(always)]
            || {
                for (g, (x, dy)) in gradient.chunks_exact_mut(self.width).zip(x.zip(dy)) {
                    // Zeros have no direction to turn, and PyTorch's gradient of 10^12 would wreck a run.
                    let length = dot(x, x).sqrt();
                    let scale = if length < LEAST_LENGTH { 0.0 } else { 1.0 / length };
                    let along = dot(x, dy) * scale * scale;
                    for (g, (x, dy)) in g.iter_mut().zip(x.iter().zip(dy)) {
                        *g = (dy - x * along) * scale;
                    }
                }
            },
        );
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let last = 1 + usize::from(inputs[0].lengths.is_some());
        let length = graph.op_with("ReduceL2", &[&inputs[0].name], [onnx::ints("axes", [last])]);
        let divisor = graph.with_float("Max", &length, LEAST_LENGTH);
        Some(graph.op("Div", &[&inputs[0].name, &divisor]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for L2Normalize {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let x = step.input(0);
        step.run("l2_normalize", x.items(), [&self.width, &LEAST_LENGTH, &x, &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        let (x, dy) = (step.input(0), step.output_gradient());
        step.run("l2_normalize_grad", x.items(), [&self.width, &LEAST_LENGTH, &x, &dy, &gradient])
    }
}
