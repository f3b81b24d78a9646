//! `layer_norm`: each item with a mean of 0 and a variance of 1, times a gain `w` plus a bias `b`.

use oxteam_base::config::require;
use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};
use crate::params::Init;

const X: usize = 0;
const W: usize = 1;
const B: usize = 2;

pub(super) struct LayerNorm {
    width: usize,
    epsilon: f32,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(LayerNorm, ValueType)> {
    let ([input], epsilon) = (layer.inputs()?, layer.optional("epsilon")?.unwrap_or(1e-5f32));
    require(epsilon > 0.0 && epsilon.is_finite(), "epsilon", "must be a finite number above 0")?;
    layer.param("w", &[input.width()], Init::Constant(1.0))?;
    layer.param("b", &[input.width()], Init::Constant(0.0))?;
    Ok((LayerNorm { width: input.width(), epsilon }, input))
}

impl LayerNorm {
    /// The normalised elements, and one over the deviation.
    fn normalise<'x>(&self, x: &'x [f32]) -> (impl Iterator<Item = f32> + Clone + use<'x>, f32) {
        let mean = x.iter().sum::<f32>() / self.width as f32;
        let variance = x.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>() / self.width as f32;
        let scale = 1.0 / (variance + self.epsilon).sqrt();
        (x.iter().map(move |x| (x - mean) * scale), scale)
    }
}

impl Op for LayerNorm {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let [x, w, b] = [X, W, B].map(|input| step.input(input).floats());
        for (x, output) in x.chunks_exact(self.width).zip(output.chunks_exact_mut(self.width)) {
            let terms = self.normalise(x).0.zip(w.iter().zip(b));
            output.iter_mut().zip(terms).for_each(|(to, (x, (w, b)))| *to = x * w + b);
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let ([x, w], count) = ([X, W].map(|input| step.input(input).floats()), self.width as f32);
        let items = x.chunks_exact(self.width).zip(step.output_gradient().chunks_exact(self.width));
        gradient.fill(0.0);
        for (item, (x, dy)) in items.enumerate() {
            if input == B {
                gradient.iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy);
                continue;
            }
            let (normal, scale) = self.normalise(x);
            if input == W {
                gradient.iter_mut().zip(normal.zip(dy)).for_each(|(sum, (x, dy))| *sum += x * dy);
                continue;
            }
            let pairs = normal.zip(dy.iter().zip(w).map(|(dy, w)| dy * w));
            let (sum, along) =
                pairs.clone().fold((0.0, 0.0), |(sum, along), (x, g)| (sum + g, along + g * x));
            let to = gradient[item * self.width..].iter_mut();
            to.zip(pairs).for_each(|(to, (x, g))| *to = scale * (g - (sum + x * along) / count));
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let mean = graph.row_mean(&inputs[X].name, self.width);
        let centred = graph.op("Sub", &[&inputs[X].name, &mean]);
        let squares = graph.op("Mul", &[&centred, &centred]);
        let variance = graph.row_mean(&squares, self.width);
        let padded = graph.with_float("Add", &variance, self.epsilon);
        let deviation = graph.op("Sqrt", &[&padded]);
        let normal = graph.op("Div", &[&centred, &deviation]);
        let scaled = graph.op("Mul", &[&normal, &inputs[W].name]);
        Some(graph.op("Add", &[&scaled, &inputs[B].name]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for LayerNorm {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let [x, w, b] = [X, W, B].map(|input| step.input(input));
        step.run("layer_norm", output.items(), [&self.width, &self.epsilon, &x, &w, &b, &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        let (x, dy) = (step.input(X), step.output_gradient());
        match input {
            X => step.run(
                "layer_norm_grad",
                x.items(),
                [&self.width, &self.epsilon, &x, &step.input(W), &dy, &gradient],
            ),
            W => {
                let [terms, _] = step.scratch(x.items(), [self.width, 1])?;
                step.run(
                    "layer_norm_gain_terms",
                    x.items(),
                    [&self.width, &self.epsilon, &x, &dy, &terms],
                )?;
                step.sum_rows(gradient, terms.matrix(self.width))
            }
            _ => step.sum_rows(gradient, dy.matrix(self.width)),
        }
    }
}
