//! `data_norm`: each column less its mean, over its deviation, as running totals over the data have them.
//!
//! The totals are parameters whose "gradients" are the batch's means of what they total. So they
//! travel and are averaged as any gradient is, under every worker.

use oxteam_base::config::require;
use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};

const X: usize = 0;
const SIZE: usize = 1;
const SUM: usize = 2;
const SQUARES: usize = 3;
/// Keeps the deviation of a constant column above zero; `LEAST_VARIANCE` in data_norm.cu.
const LEAST_VARIANCE: f32 = 1e-5;

pub(super) struct DataNorm {
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(DataNorm, ValueType)> {
    let ([input], keeps) = (layer.inputs()?, layer.optional("decay")?.unwrap_or(0.9999f32));
    layer.expect(!input.is_variable_length(), "one item per row")?;
    require(keeps > 0.0 && keeps <= 1.0, "decay", "must be above 0, and at most 1")?;
    for (name, first) in [("batch_size", 1e4), ("batch_sum", 0.0), ("batch_square_sum", 1e4)] {
        layer.running_total(name, input.width(), first, keeps)?;
    }
    Ok((DataNorm { width: input.width() }, input))
}

impl DataNorm {
    /// Each column's mean, and one over its deviation.
    fn columns<'s>(&self, step: &'s mut Step<'_>) -> &'s [[f32; 2]] {
        let [size, sum, squares] = [SIZE, SUM, SQUARES].map(|input| step.input(input).floats());
        let columns = step.scratch(2 * self.width).as_chunks_mut().0;
        for (at, column) in columns.iter_mut().enumerate() {
            *column = [sum[at] / size[at], (size[at] / squares[at]).sqrt()];
        }
        columns
    }
}

impl Op for DataNorm {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let values = output.iter_mut().zip(step.input(X).floats());
        values
            .zip(self.columns(step).iter().cycle())
            .for_each(|((to, x), [mean, scale])| *to = (x - mean) * scale);
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let (x, dy) = (step.input(X), step.output_gradient());
        let columns = self.columns(step);
        if input == X {
            gradient
                .iter_mut()
                .zip(dy)
                .zip(columns.iter().cycle())
                .for_each(|((to, dy), [_, scale])| *to = dy * scale);
            return Ok(());
        }
        gradient.fill(0.0);
        for row in x.floats().chunks_exact(self.width) {
            for ((total, x), [mean, _]) in gradient.iter_mut().zip(row).zip(columns) {
                *total += match input {
                    SIZE => 1.0,
                    SUM => *x,
                    _ => (x - mean) * (x - mean) + LEAST_VARIANCE,
                };
            }
        }
        gradient.iter_mut().for_each(|total| *total /= x.items() as f32);
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let [x, size, sum, squares] =
            [X, SIZE, SUM, SQUARES].map(|input| inputs[input].name.as_str());
        let (mean, precision) = (graph.op("Div", &[sum, size]), graph.op("Div", &[size, squares]));
        let (centred, scale) = (graph.op("Sub", &[x, &mean]), graph.op("Sqrt", &[&precision]));
        Some(graph.op("Mul", &[&centred, &scale]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl DataNorm {
    fn launch(&self, step: &Launch<'_>, term: usize, from: View, to: View) -> Result<()> {
        let [size, sum, squares] = [SIZE, SUM, SQUARES].map(|input| step.input(input));
        step.run("data_norm", to.len, [&term, &self.width, &size, &sum, &squares, &from, &to])
    }
}

impl CudaOp for DataNorm {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        self.launch(step, SQUARES + 1, step.input(X), output)
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        match input {
            X => self.launch(step, X, step.output_gradient(), gradient),
            SIZE => step.fill(gradient, 1.0),
            _ => {
                let [terms, _] = step.scratch(step.input(X).items(), [self.width, 1])?;
                self.launch(step, input, step.input(X), terms)?;
                step.sum_rows(gradient, terms.matrix(self.width))
            }
        }
    }
}
