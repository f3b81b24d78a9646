//! `fm` and `dot_pairs`: the dot products of each pair of a row's vectors, as their sum or one by one.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::device::simd::{specialize_width, vectorized, zip_row};
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

/// A row is `fields` vectors of `dim`, side by side.
pub(super) struct Interaction {
    fields: usize,
    dim: usize,
    summed: bool,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>, summed: bool) -> Result<(Interaction, ValueType)> {
    let ([input], dim) = (layer.inputs()?, layer.count("dim", None)?);
    let fields = input.width() / dim;
    let fits = !input.is_variable_length() && fields * dim == input.width() && fields > 1;
    layer.expect(fits, &format!("two vectors of {dim} or more, side by side in each row"))?;
    let op = Interaction { fields, dim, summed };
    let width = op.width();
    Ok((op, ValueType::floats([width])))
}

impl Interaction {
    fn width(&self) -> usize {
        if self.summed { 1 } else { self.fields * (self.fields - 1) / 2 }
    }

    /// The later vector of each pair and the earlier, in the order of the output.
    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        (1..self.fields).flat_map(|later| (0..later).map(move |earlier| (later, earlier)))
    }

    #[inline(always)]
    fn multiply(&self, x: &[f32], output: &mut [f32], sum: &mut [f32], dim: usize) {
        let dot =
            |a: &[f32], b: &[f32]| a[..dim].iter().zip(&b[..dim]).map(|(a, b)| a * b).sum::<f32>();
        for (x, output) in
            x.chunks_exact(self.fields * dim).zip(output.chunks_exact_mut(self.width()))
        {
            if !self.summed {
                self.pairs()
                    .zip(output)
                    .for_each(|((a, b), to)| *to = dot(&x[a * dim..], &x[b * dim..]));
                continue;
            }
            // Each vector times the sum of those before it. The usual formula subtracts large squares.
            sum[..dim].fill(0.0);
            output[0] = 0.0;
            for vector in x.chunks_exact(dim) {
                output[0] += dot(vector, sum);
                zip_row(&mut sum[..dim], vector, |sum, x| sum + x);
            }
        }
    }

    #[inline(always)]
    fn differentiate(
        &self,
        x: &[f32],
        dy: &[f32],
        gradient: &mut [f32],
        sum: &mut [f32],
        dim: usize,
    ) {
        let rows = x.chunks_exact(self.fields * dim).zip(dy.chunks_exact(self.width()));
        for ((x, dy), gradient) in rows.zip(gradient.chunks_exact_mut(self.fields * dim)) {
            if self.summed {
                sum[..dim].fill(0.0);
                x.chunks_exact(dim)
                    .for_each(|vector| zip_row(&mut sum[..dim], vector, |sum, x| sum + x));
                gradient.copy_from_slice(x);
                gradient
                    .chunks_exact_mut(dim)
                    .for_each(|to| zip_row(to, sum, |x, sum| dy[0] * (sum - x)));
                continue;
            }
            gradient.fill(0.0);
            for ((a, b), dy) in self.pairs().zip(dy) {
                zip_row(&mut gradient[a * dim..][..dim], &x[b * dim..], |sum, x| sum + dy * x);
                zip_row(&mut gradient[b * dim..][..dim], &x[a * dim..], |sum, x| sum + dy * x);
            }
        }
    }
}

impl Op for Interaction {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let (x, dim) = (step.input(0).floats(), self.dim);
        let sum = step.scratch(dim);
        vectorized(
            #[inline(always)]
            || specialize_width!(dim in [8, 16] => self.multiply(x, output, sum, dim)),
        );
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        let (x, dy, dim) = (step.input(0).floats(), step.output_gradient(), self.dim);
        let sum = step.scratch(dim);
        vectorized(
            #[inline(always)]
            || specialize_width!(dim in [8, 16] => self.differentiate(x, dy, gradient, sum, dim)),
        );
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let vectors = graph.reshape_rows(&inputs[0].name, &[self.fields, self.dim]);
        let turned = graph.op_with("Transpose", &[&vectors], [onnx::ints("perm", [0, 2, 1])]);
        let products = graph.op("MatMul", &[&vectors, &turned]);
        let places: Vec<i64> = self.pairs().map(|(a, b)| (a * self.fields + b) as i64).collect();
        let (products, places) = (graph.op("Flatten", &[&products]), graph.ints(&places));
        let pairs = graph.op_with("Gather", &[&products, &places], [onnx::int("axis", 1)]);
        Some(if self.summed { graph.with_ints("ReduceSum", &pairs, &[-1]) } else { pairs })
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Interaction {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let kernel = if self.summed { "fm" } else { "dot_pairs" };
        step.run(kernel, output.len, [&self.fields, &self.dim, &step.input(0), &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        let (summed, x, dy) = (u32::from(self.summed), step.input(0), step.output_gradient());
        step.run(
            "interaction_grad",
            gradient.len,
            [&summed, &self.fields, &self.dim, &x, &dy, &gradient],
        )
    }
}
