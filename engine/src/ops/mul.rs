//! `mul`: the elementwise product. An input of width 1 multiplies every column of the other.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Semantics, Step, onnx};

pub(super) struct Mul {
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Mul, ValueType)> {
    let [a, b] = layer.inputs()?;
    let fits = a == b || (a.runs_of() == b.runs_of() && a.width().min(b.width()) == 1);
    layer.expect(fits, "two inputs of one shape, or one of width 1")?;
    let output = if a.width() >= b.width() { a } else { b };
    Ok((Mul { width: output.width() }, output))
}

impl Mul {
    /// `out = wide × other`, where `other` is as wide or has one value per item.
    fn multiply(&self, out: &mut [f32], wide: &[f32], other: &[f32]) {
        if other.len() == wide.len() {
            out.iter_mut().zip(wide.iter().zip(other)).for_each(|(out, (a, b))| *out = a * b);
        } else {
            for ((out, wide), factor) in
                out.chunks_exact_mut(self.width).zip(wide.chunks_exact(self.width)).zip(other)
            {
                out.iter_mut().zip(wide).for_each(|(out, a)| *out = a * factor);
            }
        }
    }
}

impl Op for Mul {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let wide = usize::from(step.input(0).width() < self.width);
        self.multiply(output, step.input(wide).floats(), step.input(1 - wide).floats());
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let (dy, other) = (step.output_gradient(), step.input(1 - input).floats());
        if step.input(input).width() == self.width {
            self.multiply(gradient, dy, other);
        } else {
            for (g, (dy, other)) in gradient
                .iter_mut()
                .zip(dy.chunks_exact(self.width).zip(other.chunks_exact(self.width)))
            {
                *g = dy.iter().zip(other).map(|(dy, x)| dy * x).sum();
            }
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        Some(graph.op("Mul", &[&inputs[0].name, &inputs[1].name]))
    }

    fn semantics(&self) -> Option<Semantics> {
        Some(Semantics::Product)
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Mul {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let wide = usize::from(step.input(0).width < self.width);
        let other = step.input(1 - wide);
        step.run(
            "mul",
            output.len,
            [&step.input(wide), &other, &(self.width / other.width), &output],
        )
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        let (dy, other) = (step.output_gradient(), step.input(1 - input));
        if gradient.width == self.width {
            step.run("mul", gradient.len, [&dy, &other, &(self.width / other.width), &gradient])
        } else {
            step.run("mul_rows", gradient.len, [&self.width, &dy, &other, &gradient])
        }
    }
}
