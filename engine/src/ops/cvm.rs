//! `cvm`: turns counts of shows and clicks into the logs of the shows and of the click rate.
//!
//! They are the first two of each group of `dim` columns, and the others pass through.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

pub(super) struct Cvm {
    dim: usize,
    groups: usize,
    /// Whether the two columns are transformed, and not removed.
    use_cvm: bool,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Cvm, ValueType)> {
    let [input] = layer.inputs()?;
    let (dim, use_cvm) =
        (layer.count("dim", Some(input.width()))?, layer.optional("use_cvm")?.unwrap_or(true));
    let fits = input.width().is_multiple_of(dim) && dim >= if use_cvm { 2 } else { 3 };
    layer.expect(
        fits && !input.is_variable_length(),
        "one item per row, in groups of `dim` columns that start with shows and clicks",
    )?;
    let op = Cvm { dim, groups: input.width() / dim, use_cvm };
    let width = op.groups * op.kept();
    Ok((op, ValueType::floats([width])))
}

impl Cvm {
    fn kept(&self) -> usize {
        if self.use_cvm { self.dim } else { self.dim - 2 }
    }
}

impl Op for Cvm {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        for (x, y) in
            step.input(0).floats().chunks_exact(self.dim).zip(output.chunks_exact_mut(self.kept()))
        {
            y.copy_from_slice(&x[self.dim - self.kept()..]);
            if self.use_cvm {
                y[0] = x[0].ln_1p();
                y[1] = x[1].ln_1p() - y[0];
            }
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        let groups = step
            .input(0)
            .floats()
            .chunks_exact(self.dim)
            .zip(step.output_gradient().chunks_exact(self.kept()));
        for ((x, dy), to) in groups.zip(gradient.chunks_exact_mut(self.dim)) {
            to[self.dim - self.kept()..].copy_from_slice(dy);
            let counts = if self.use_cvm {
                [(dy[0] - dy[1]) / (1.0 + x[0]), dy[1] / (1.0 + x[1])]
            } else {
                [0.0; 2]
            };
            to[..2].copy_from_slice(&counts);
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let groups = graph.reshape_rows(&inputs[0].name, &[self.groups, self.dim]);
        let [shows, clicks, rest] = [(0, 1), (1, 2), (2, self.dim as i64)].map(|(start, end)| {
            let [start, end, axis] = [start, end, 2].map(|number| graph.ints(&[number]));
            graph.op("Slice", &[&groups, &start, &end, &axis])
        });
        if !self.use_cvm {
            return Some(graph.op("Flatten", &[&rest]));
        }
        let [shows, clicks] = [shows, clicks].map(|count| {
            let above_one = graph.with_float("Add", &count, 1.0);
            graph.op("Log", &[&above_one])
        });
        let rate = graph.op("Sub", &[&clicks, &shows]);
        let all = graph.concat(&[shows, rate, rest][..self.dim.min(3)], 2);
        Some(graph.op("Flatten", &[&all]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Cvm {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run("cvm", output.len, [&self.dim, &self.kept(), &step.input(0), &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        step.run(
            "cvm_grad",
            gradient.len,
            [&self.dim, &self.kept(), &step.input(0), &step.output_gradient(), &gradient],
        )
    }
}
