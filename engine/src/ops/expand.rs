//! `expand`: repeats a row's first input for each item of its second, which is variable-length.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::device::simd::zip_row;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

const X: usize = 0;
const LIKE: usize = 1;

pub(super) struct Expand {
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Expand, ValueType)> {
    let [x, like] = layer.inputs()?;
    let fits = !x.is_variable_length() && like.is_variable_length();
    layer.expect(fits, "a value of each row, and then a variable-length one")?;
    Ok((Expand { width: x.width() }, like.with_shape(x.shape())))
}

impl Expand {
    /// Each row's part of the output.
    fn runs<'a>(&self, step: &Step<'a>) -> impl Iterator<Item = std::ops::Range<usize>> + use<'a> {
        let (offsets, width) = (step.input(LIKE).offsets().unwrap_or_default(), self.width);
        offsets.windows(2).map(move |ends| ends[0] as usize * width..ends[1] as usize * width)
    }
}

impl Op for Expand {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        for (run, x) in self.runs(step).zip(step.input(X).floats().chunks_exact(self.width)) {
            output[run].chunks_exact_mut(self.width).for_each(|item| item.copy_from_slice(x));
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        if input != X {
            return Ok(());
        }
        for (run, sum) in self.runs(step).zip(gradient.chunks_exact_mut(self.width)) {
            for dy in step.output_gradient()[run].chunks_exact(self.width) {
                zip_row(sum, dy, |sum, g| sum + g);
            }
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Scatter
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let runs = graph.op_with("Shape", &[&inputs[LIKE].name], [onnx::int("end", 2)]);
        let (one, x) = (graph.ints(&[1]), graph.with_ints("Unsqueeze", &inputs[X].name, &[1]));
        let shape = graph.concat(&[runs, one], 0);
        Some(graph.op("Expand", &[&x, &shape]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Expand {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let x = step.input(X);
        step.run(
            "expand",
            output.len,
            [&self.width, &step.input(LIKE).offsets, &x.items(), &x, &output],
        )
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        let (count, offsets) =
            (if input == X { gradient.len } else { 0 }, step.input(LIKE).offsets);
        step.run("expand_grad", count, [&self.width, &offsets, &step.output_gradient(), &gradient])
    }
}
