//! `batch_norm`: each column with a mean of 0 and a variance of 1, times a gain `w` plus a bias `b`.
//!
//! Training takes the mean and variance of the batch. Everything else takes their running averages,
//! which are totals that travel as gradients do, like those of `data_norm`.

use oxteam_base::config::require;
use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::device::simd::vectorized;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};
use crate::params::Init;

/// The inputs, as in `BatchNormInput` of batch_norm.cu.
const X: usize = 0;
const W: usize = 1;
const B: usize = 2;
const SIZE: usize = 3;
const SUM: usize = 4;
const SQUARES: usize = 5;
/// The CPU sums this many columns at a time, and a GPU's thread this many rows.
const COLUMNS: usize = 64;
const ROWS: usize = 32;

pub(super) struct BatchNorm {
    width: usize,
    epsilon: f32,
}

/// For each column: the mean and variance of `x`, the mean of `dy`, and the covariance of the two.
type Moments<'a> = [&'a mut [f32]; 4];

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(BatchNorm, ValueType)> {
    let ([input], keeps) = (layer.inputs()?, layer.optional("decay")?.unwrap_or(0.9f32));
    let epsilon = layer.optional("epsilon")?.unwrap_or(1e-5f32);
    layer.expect(!input.is_variable_length(), "one item per row")?;
    require(keeps > 0.0 && keeps <= 1.0, "decay", "must be above 0, and at most 1")?;
    require(epsilon > 0.0 && epsilon.is_finite(), "epsilon", "must be a finite number above 0")?;
    layer.param("w", &[input.width()], Init::Constant(1.0))?;
    layer.param("b", &[input.width()], Init::Constant(0.0))?;
    // They start from next to nothing, so that even a short run ends with its own averages.
    for (name, first) in [("batch_size", 1e-3), ("batch_sum", 0.0), ("batch_square_sum", 1e-3)] {
        layer.running_total(name, input.width(), first, keeps)?;
    }
    Ok((BatchNorm { width: input.width(), epsilon }, input))
}

impl BatchNorm {
    /// The backward pass asks five times for the same, which are computed once.
    fn moments<'s>(&self, step: &'s mut Step<'_>, dy: &[f32]) -> Moments<'s> {
        let len = 4 * self.width;
        step.with_kept(self, |step, all| {
            if all.is_empty() || step.backward.is_none() {
                all.resize(len, 0.0);
                self.compute_moments(step, dy, self.split(all));
            }
            step.scratch(len).copy_from_slice(all);
            if step.backward.is_none() {
                all.clear();
            }
        });
        self.split(step.scratch(len))
    }

    fn split<'s>(&self, all: &'s mut [f32]) -> Moments<'s> {
        let mut arrays = all.chunks_exact_mut(self.width);
        [(); 4].map(|()| arrays.next().unwrap_or_default())
    }

    fn compute_moments(&self, step: &Step<'_>, dy: &[f32], mut moments: Moments<'_>) {
        let (x, width, is_training) = (step.input(X).floats(), self.width, step.training);
        let [size, sum, squares] = [SIZE, SUM, SQUARES].map(|input| step.input(input).floats());
        if !is_training {
            for at in 0..width {
                (moments[0][at], moments[1][at]) = (sum[at] / size[at], squares[at] / size[at]);
            }
            return;
        }
        let rows = (x.len() / width).max(1) as f64;
        for first in (0..width).step_by(COLUMNS) {
            // Doubles keep the variance of a column whose mean is far from zero.
            let (mut sums, end) = ([[0.0f64; COLUMNS]; 4], width.min(first + COLUMNS));
            vectorized(
                #[inline(always)]
                || {
                    for (x, dy) in x.chunks_exact(width).zip(dy.chunks_exact(width)) {
                        let pairs = x[first..end].iter().zip(&dy[first..end]);
                        for (at, (x, dy)) in (0..COLUMNS).zip(pairs) {
                            let (x, dy) = (f64::from(*x), f64::from(*dy));
                            sums[0][at] += x;
                            sums[1][at] += x * x;
                            sums[2][at] += dy;
                            sums[3][at] += x * dy;
                        }
                    }
                },
            );
            for at in first..end {
                let [x, xx, dy, xdy] = [0, 1, 2, 3].map(|sum| sums[sum][at - first] / rows);
                let all = [x, (xx - x * x).max(0.0), dy, xdy - x * dy];
                moments.iter_mut().zip(all).for_each(|(to, value)| to[at] = value as f32);
            }
        }
    }

    fn inverse_deviation(&self, variance: f32) -> f32 {
        1.0 / (variance + self.epsilon).sqrt()
    }
}

impl Op for BatchNorm {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let [x, w, b] = [X, W, B].map(|input| step.input(input).floats());
        let [mean, gain, ..] = self.moments(step, x);
        gain.iter_mut().zip(w).for_each(|(it, w)| *it = w * self.inverse_deviation(*it));
        vectorized(
            #[inline(always)]
            || {
                for (x, y) in x.chunks_exact(self.width).zip(output.chunks_exact_mut(self.width)) {
                    let terms = x.iter().zip(&*mean).zip(gain.iter().zip(b));
                    y.iter_mut()
                        .zip(terms)
                        .for_each(|(y, ((x, mean), (w, b)))| *y = (x - mean) * w + b);
                }
            },
        );
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        if input == SIZE {
            gradient.fill(1.0);
            return Ok(());
        }
        let ([x, w], dy) = ([X, W].map(|input| step.input(input).floats()), step.output_gradient());
        let (width, rows) = (self.width, step.input(X).items() as f32);
        let [mean, variance, dy_mean, covariance] = self.moments(step, dy);
        if input != X {
            for (at, to) in gradient.iter_mut().enumerate() {
                *to = match input {
                    W => rows * covariance[at] * self.inverse_deviation(variance[at]),
                    B => rows * dy_mean[at],
                    SUM => mean[at],
                    _ => variance[at] * rows / (rows - 1.0).max(1.0),
                };
            }
            return Ok(());
        }
        let (gain, slope) = (variance, covariance);
        for at in 0..width {
            let scale = self.inverse_deviation(gain[at]);
            (gain[at], slope[at]) = (w[at] * scale, slope[at] * scale * scale);
        }
        let inputs = x.chunks_exact(width).zip(dy.chunks_exact(width));
        for ((x, dy), dx) in inputs.zip(gradient.chunks_exact_mut(width)) {
            let [mean, gain, dy_mean, slope] =
                [&mean, &gain, &dy_mean, &slope].map(|it| &it[..width]);
            for at in 0..width {
                dx[at] = gain[at] * (dy[at] - dy_mean[at] - (x[at] - mean[at]) * slope[at]);
            }
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let [x, w, b, size, sum, squares] =
            [X, W, B, SIZE, SUM, SQUARES].map(|input| inputs[input].name.as_str());
        let (mean, variance) = (graph.op("Div", &[sum, size]), graph.op("Div", &[squares, size]));
        let padded = graph.with_float("Add", &variance, self.epsilon);
        let deviation = graph.op("Sqrt", &[&padded]);
        let (centred, gain) = (graph.op("Sub", &[x, &mean]), graph.op("Div", &[w, &deviation]));
        let scaled = graph.op("Mul", &[&centred, &gain]);
        Some(graph.op("Add", &[&scaled, b]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl BatchNorm {
    /// Queues the computation of each column's `Moments`.
    fn launch_moments(&self, step: &mut Launch<'_>, dy: View) -> Result<View> {
        let (x, width) = (step.input(X), self.width);
        let (rows, tiles) = (x.items(), x.items().div_ceil(ROWS));
        // The sums of a column in a tile are four doubles.
        let [moments, sums] = step.scratch(width, [4, 8 * tiles.max(1)])?;
        if step.training {
            step.run("batch_norm_sums", tiles * width, [&width, &rows, &ROWS, &x, &dy, &sums])?;
            step.run("batch_norm_moments", width, [&rows, &tiles, &sums, &moments])?;
        } else {
            let [size, sum, squares] = [SIZE, SUM, SQUARES].map(|input| step.input(input));
            step.run("batch_norm_averages", width, [&size, &sum, &squares, &moments])?;
        }
        Ok(moments)
    }
}

impl CudaOp for BatchNorm {
    fn launch_forward(&self, step: &mut Launch<'_>, y: View) -> Result<()> {
        let [x, w, b] = [X, W, B].map(|input| step.input(input));
        let moments = self.launch_moments(step, x)?;
        step.run("batch_norm", y.len, [&self.width, &self.epsilon, &moments, &w, &b, &x, &y])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, to: View) -> Result<()> {
        if input == SIZE {
            return step.fill(to, 1.0);
        }
        let (x, w, dy) = (step.input(X), step.input(W), step.output_gradient());
        let (moments, Self { width, epsilon }) = (self.launch_moments(step, dy)?, self);
        if input == X {
            step.run("batch_norm_grad", to.len, [width, epsilon, &moments, &w, &x, &dy, &to])
        } else {
            step.run("batch_norm_param_grad", *width, [&input, &x.items(), epsilon, &moments, &to])
        }
    }
}
