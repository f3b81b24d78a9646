//! `cross`: a cross layer of DCNv2, `x0 × (x w + b) + x`. With a `rank`, `x v w` replaces `x w`.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};
use crate::params::Init;

const X0: usize = 0;
const X: usize = 1;
/// What `linear` nodes have made of `x`.
const MIXED: usize = 2;

pub(super) struct Cross;

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Cross, ValueType)> {
    let [first, last] = layer.inputs()?;
    let fits = first.with_shape([first.width()]) == last.with_shape([last.width()]);
    layer.expect(fits, "two inputs of one width: the features, and the layer before")?;
    let (width, has_rank) = (last.width(), layer.optional::<i64>("rank")?.is_some());
    let rank = layer.count("rank", Some(width))?;
    if has_rank {
        layer.param("v", &[width, rank], Init::glorot(width, rank))?;
    }
    layer.param("w", &[rank, width], Init::glorot(rank, width))?;
    layer.param("b", &[width], Init::Constant(0.0))?;
    layer.requests.projected = Some(X);
    Ok((Cross, last.with_shape([width])))
}

impl Op for Cross {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let [first, last, mixed] = [X0, X, MIXED].map(|input| step.input(input).floats());
        for (out, ((first, mixed), last)) in
            output.iter_mut().zip(first.iter().zip(mixed).zip(last))
        {
            *out = first * mixed + last;
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let dy = step.output_gradient();
        if input == X {
            gradient.copy_from_slice(dy);
        } else {
            let terms = dy.iter().zip(step.input(X0 + MIXED - input).floats());
            gradient.iter_mut().zip(terms).for_each(|(g, (dy, other))| *g = dy * other);
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let product = graph.op("Mul", &[&inputs[X0].name, &inputs[MIXED].name]);
        Some(graph.op("Add", &[&product, &inputs[X].name]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Cross {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run(
            "cross",
            output.len,
            [&step.input(X0), &step.input(X), &step.input(MIXED), &output],
        )
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        let dy = step.output_gradient();
        if input == X {
            return step.copy(gradient, dy);
        }
        step.run("mul", gradient.len, [&dy, &step.input(X0 + MIXED - input), &1u32, &gradient])
    }
}
