//! `sigmoid_cross_entropy`: each row's loss from logits and labels, averaged over its columns.

use oxteam_base::{Result, Rule, ValueType};

use super::activation::sigmoid;
use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Loss, Op, Semantics, Step, onnx};

const LOGITS: usize = 0;
const LABELS: usize = 1;

pub(super) struct SigmoidCrossEntropy {
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(SigmoidCrossEntropy, ValueType)> {
    let [logits, labels] = layer.inputs()?;
    let alike = logits.width() == labels.width() && logits.runs_of() == labels.runs_of();
    layer.expect(alike, "logits and labels of one width")?;
    layer.demand(LABELS, Rule::Probability);
    Ok((SigmoidCrossEntropy { width: logits.width() }, logits.with_shape([1])))
}

impl SigmoidCrossEntropy {
    /// The pairs of a logit and its label, row by row.
    fn rows<'a>(
        &self,
        step: &Step<'a>,
    ) -> impl Iterator<Item = impl Iterator<Item = (&'a f32, &'a f32)>> {
        let [logits, labels] =
            [LOGITS, LABELS].map(|input| step.input(input).floats().chunks_exact(self.width));
        logits.zip(labels).map(|(logits, labels)| logits.iter().zip(labels))
    }
}

impl Op for SigmoidCrossEntropy {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        for (loss, row) in output.iter_mut().zip(self.rows(step)) {
            let terms = row.map(|(z, y)| z.max(0.0) - z * y + (-z.abs()).exp().ln_1p());
            *loss = terms.sum::<f32>() / self.width as f32;
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let rows = self.rows(step).zip(step.output_gradient());
        for (gradients, (row, dy)) in gradient.chunks_exact_mut(self.width).zip(rows) {
            let dy = dy / self.width as f32;
            for (g, (z, y)) in gradients.iter_mut().zip(row) {
                *g = dy * if input == LOGITS { sigmoid(*z) - y } else { -z };
            }
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let (logits, labels) = (&inputs[LOGITS].name, &inputs[LABELS].name);
        let (soft, product) = (graph.op("Softplus", &[logits]), graph.op("Mul", &[logits, labels]));
        let terms = graph.op("Sub", &[&soft, &product]);
        Some(graph.row_mean(&terms, self.width))
    }

    fn semantics(&self) -> Option<Semantics> {
        Some(Semantics::Loss(Loss::Binary))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for SigmoidCrossEntropy {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run(
            "sigmoid_cross_entropy",
            output.len,
            [&self.width, &step.input(LOGITS), &step.input(LABELS), &output],
        )
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        let (logits, labels, dy) = (step.input(LOGITS), step.input(LABELS), step.output_gradient());
        step.run(
            "sigmoid_cross_entropy_grad",
            gradient.len,
            [&self.width, &u32::from(input == LOGITS), &logits, &labels, &dy, &gradient],
        )
    }
}
