//! `gelu` and `silu`, as layers or as any layer's `activation`. Their gradients need their input.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::device::math::{logistic, normal, silu_slope};
use crate::device::simd::vectorized;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

#[derive(Clone, Copy)]
pub(super) enum SmoothRelu {
    Gelu,
    Silu,
}

impl SmoothRelu {
    pub(super) fn setup(self, layer: &LayerSetup<'_>) -> Result<(Self, ValueType)> {
        let [input] = layer.inputs()?;
        Ok((self, input))
    }
}

impl Op for SmoothRelu {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let pairs = output.iter_mut().zip(step.input(0).floats());
        vectorized(
            #[inline(always)]
            || match self {
                Self::Gelu => pairs.for_each(|(y, x)| *y = x * normal(*x)[0]),
                Self::Silu => pairs.for_each(|(y, x)| *y = x * logistic(*x)),
            },
        );
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        let (x, dy) = (step.input(0).floats(), step.output_gradient());
        vectorized(
            #[inline(always)]
            || {
                for (g, (x, dy)) in gradient.iter_mut().zip(x.iter().zip(dy)) {
                    *g = dy
                        * match self {
                            Self::Gelu => normal(*x)[0] + x * normal(*x)[1],
                            Self::Silu => silu_slope(*x),
                        };
                }
            },
        );
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let x = &inputs[0].name;
        let gate = match self {
            Self::Silu => graph.op("Sigmoid", &[x]),
            Self::Gelu => {
                let scaled = graph.with_float("Mul", x, std::f32::consts::FRAC_1_SQRT_2);
                let erf = graph.op("Erf", &[&scaled]);
                let doubled = graph.with_float("Add", &erf, 1.0);
                graph.with_float("Mul", &doubled, 0.5)
            }
        };
        Some(graph.op("Mul", &[x, &gate]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for SmoothRelu {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run("smooth_relu", output.len, [&(*self as u32), &step.input(0), &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        let (x, dy) = (step.input(0), step.output_gradient());
        step.run("smooth_relu_grad", gradient.len, [&(*self as u32), &x, &dy, &gradient])
    }
}
