//! `softmax_cross_entropy`: each row's loss from its logits and its class.

use oxteam_base::{Error, Result, Rule, ValueType};

use super::softmax::normalizer;
use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Loss, Op, Semantics, Step, onnx};

const LOGITS: usize = 0;
const LABEL: usize = 1;

pub(super) struct SoftmaxCrossEntropy {
    classes: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(SoftmaxCrossEntropy, ValueType)> {
    let [logits, label] = layer.inputs()?;
    let fits = logits.width() > 1 && label.width() == 1 && logits.runs_of() == label.runs_of();
    layer.expect(fits, "the logits of two classes or more, and one class number")?;
    layer.demand(LABEL, Rule::Class(logits.width() as u64));
    Ok((SoftmaxCrossEntropy { classes: logits.width() }, logits.with_shape([1])))
}

impl SoftmaxCrossEntropy {
    fn rows<'a>(&self, step: &Step<'a>) -> impl Iterator<Item = (&'a [f32], &'a f32)> {
        step.input(LOGITS).floats().chunks_exact(self.classes).zip(step.input(LABEL).floats())
    }
}

impl Op for SoftmaxCrossEntropy {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        for (loss, (logits, label)) in output.iter_mut().zip(self.rows(step)) {
            let class = *label as usize;
            let (Some(chosen), true) = (logits.get(class), class as f32 == *label) else {
                return Err(Error::data(format!(
                    "the label {label} is not a class from 0 to {}",
                    self.classes - 1
                )));
            };
            let (top, sum) = normalizer(logits);
            *loss = top - chosen + sum.ln();
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        if input == LABEL {
            gradient.fill(0.0);
            return Ok(());
        }
        let rows = self.rows(step).zip(step.output_gradient());
        for (row, ((logits, label), dy)) in gradient.chunks_exact_mut(self.classes).zip(rows) {
            let (top, sum) = normalizer(logits);
            for (class, (g, z)) in row.iter_mut().zip(logits).enumerate() {
                *g = ((z - top).exp() / sum - f32::from(class == *label as usize)) * dy;
            }
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let logs = graph.op("LogSoftmax", &[&inputs[LOGITS].name]);
        let class = graph.op_with("Cast", &[&inputs[LABEL].name], [onnx::int("to", onnx::INT64)]);
        let chosen = graph.op_with("GatherElements", &[&logs, &class], [onnx::int("axis", -1)]);
        Some(graph.op("Neg", &[&chosen]))
    }

    fn semantics(&self) -> Option<Semantics> {
        Some(Semantics::Loss(Loss::Classes(self.classes)))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for SoftmaxCrossEntropy {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        step.run(
            "softmax_cross_entropy",
            output.len,
            [&self.classes, &step.input(LOGITS), &step.input(LABEL), &output],
        )
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        if input == LABEL {
            return step.fill(gradient, 0.0);
        }
        let dy = step.output_gradient();
        step.run(
            "softmax_cross_entropy_grad",
            dy.len,
            [&self.classes, &step.input(LOGITS), &step.input(LABEL), &dy, &gradient],
        )
    }
}
