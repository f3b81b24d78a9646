//! `layer_norm`: each item with a mean of 0 and a variance of 1, times a gain `w` plus a bias `b`.

use oxteam_base::config::require;
use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::device::math::sum_of;
use crate::device::simd::vectorized;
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
    /// An item's mean, and one over its deviation.
    #[inline(always)]
    fn moments(&self, x: &[f32]) -> [f32; 2] {
        let mean = sum_of([x, x], |x, _| x) / self.width as f32;
        let variance = sum_of([x, x], |x, _| (x - mean) * (x - mean)) / self.width as f32;
        [mean, 1.0 / (variance + self.epsilon).sqrt()]
    }

    #[inline(always)]
    fn input_gradient(&self, [x, w, dy]: [&[f32]; 3], gradient: &mut [f32]) {
        let ([mean, scale], count) = (self.moments(x), self.width as f32);
        gradient.iter_mut().zip(dy.iter().zip(w)).for_each(|(g, (dy, w))| *g = dy * w);
        let sum = sum_of([gradient, x], |g, _| g) / count;
        let along = sum_of([gradient, x], |g, x| g * (x - mean)) * scale * scale / count;
        gradient.iter_mut().zip(x).for_each(|(g, x)| *g = scale * (*g - sum - (x - mean) * along));
    }
}

impl Op for LayerNorm {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let [x, w, b] = [X, W, B].map(|input| step.input(input).floats());
        vectorized(
            #[inline(always)]
            || {
                for (x, y) in x.chunks_exact(self.width).zip(output.chunks_exact_mut(self.width)) {
                    let ([mean, scale], terms) = (self.moments(x), x.iter().zip(w.iter().zip(b)));
                    y.iter_mut()
                        .zip(terms)
                        .for_each(|(y, (x, (w, b)))| *y = (x - mean) * scale * w + b);
                }
            },
        );
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let ([x, w], width) = ([X, W].map(|input| step.input(input).floats()), self.width);
        let items = x.chunks_exact(width).zip(step.output_gradient().chunks_exact(width));
        if input != X {
            gradient.fill(0.0);
        }
        vectorized(
            #[inline(always)]
            || {
                for (item, (x, dy)) in items.enumerate() {
                    match input {
                        X => {
                            self.input_gradient([x, w, dy], &mut gradient[item * width..][..width])
                        }
                        W => {
                            let ([mean, scale], terms) = (self.moments(x), x.iter().zip(dy));
                            gradient
                                .iter_mut()
                                .zip(terms)
                                .for_each(|(sum, (x, dy))| *sum += (x - mean) * scale * dy);
                        }
                        _ => gradient.iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy),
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
