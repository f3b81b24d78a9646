//! `mse`: each row's mean squared difference between a prediction and a target.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Loss, Op, Semantics, Step, onnx};

pub(super) struct Mse {
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Mse, ValueType)> {
    let [prediction, target] = layer.inputs()?;
    let alike = prediction.width() == target.width() && prediction.runs_of() == target.runs_of();
    layer.expect(alike, "a prediction and a target of one width")?;
    Ok((Mse { width: prediction.width() }, prediction.with_shape([1])))
}

impl Op for Mse {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let [predictions, targets] =
            [0, 1].map(|input| step.input(input).floats().chunks_exact(self.width));
        for (loss, (prediction, target)) in output.iter_mut().zip(predictions.zip(targets)) {
            *loss = prediction.iter().zip(target).map(|(p, t)| (p - t) * (p - t)).sum::<f32>()
                / self.width as f32;
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let (this, other) = (step.input(input).floats(), step.input(1 - input).floats());
        let dy = step.output_gradient();
        for (at, g) in gradient.iter_mut().enumerate() {
            *g = 2.0 * (this[at] - other[at]) * dy[at / self.width] / self.width as f32;
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let difference = graph.op("Sub", &[&inputs[0].name, &inputs[1].name]);
        let square = graph.op("Mul", &[&difference, &difference]);
        Some(graph.row_mean(&square, self.width))
    }

    fn semantics(&self) -> Option<Semantics> {
        Some(Semantics::Loss(Loss::Squared))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Mse {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run("mse", output.len, [&self.width, &step.input(0), &step.input(1), &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        step.run(
            "mse_grad",
            gradient.len,
            [
                &self.width,
                &step.input(input),
                &step.input(1 - input),
                &step.output_gradient(),
                &gradient,
            ],
        )
    }
}
