//! `sequence_softmax`: for each column, probabilities across the items of a row.

use std::iter::StepBy;
use std::ops::Range;

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::device::math::softmax;
use crate::graph::{CudaOp, Launch, LayerSetup, Op, Step, onnx};

const X: usize = 0;
const MASK: usize = 1;

pub(super) struct SequenceSoftmax {
    width: usize,
    has_mask: bool,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(SequenceSoftmax, ValueType)> {
    let inputs = layer.all_inputs()?;
    let (x, masks) = (&inputs[X], &inputs[MASK..]);
    let fits = x.is_variable_length() && (masks.is_empty() || masks == [x.with_shape([1])]);
    layer.expect(
        fits,
        "a variable-length value, and optionally a mask with a number for each item",
    )?;
    Ok((SequenceSoftmax { width: x.width(), has_mask: !masks.is_empty() }, x.clone()))
}

impl SequenceSoftmax {
    /// The elements of each column of each row.
    fn columns<'a>(&self, step: &Step<'a>) -> impl Iterator<Item = StepBy<Range<usize>>> + use<'a> {
        let (x, width) = (step.input(X), self.width);
        let rows = (0..x.rows()).map(|row| x.row_range(row));
        rows.flat_map(move |run| (0..width).map(move |at| (run.start + at..run.end).step_by(width)))
    }
}

impl Op for SequenceSoftmax {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let (x, mask) = (step.input(X).floats(), self.has_mask.then(|| step.input(MASK).floats()));
        for column in self.columns(step) {
            let values = step.scratch(column.len());
            for (value, at) in values.iter_mut().zip(column.clone()) {
                let is_masked = mask.is_some_and(|mask| mask[at / self.width] == 0.0);
                *value = if is_masked { f32::NEG_INFINITY } else { x[at] };
            }
            softmax(values);
            column.zip(values).for_each(|(at, value)| output[at] = *value);
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        if input == MASK {
            gradient.fill(0.0);
            return Ok(());
        }
        let (y, dy) = (step.output(), step.output_gradient());
        for column in self.columns(step) {
            let mean: f32 = column.clone().map(|at| y[at] * dy[at]).sum();
            column.for_each(|at| gradient[at] = y[at] * (dy[at] - mean));
        }
        Ok(())
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let places = graph.item_places(&inputs[X].name);
        let places = graph.with_ints("Unsqueeze", &places, &[1]);
        let ends = graph.with_ints("Reshape", inputs[X].lengths.as_ref()?, &[-1, 1, 1]);
        let mut counts = graph.op("Less", &[&places, &ends]);
        if self.has_mask {
            let mask = graph.op_with("Cast", &[&inputs[MASK].name], [onnx::int("to", onnx::BOOL)]);
            counts = graph.op("And", &[&counts, &mask]);
        }
        Some(graph.masked_softmax(&inputs[X].name, &counts, 1))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for SequenceSoftmax {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let (x, mask) = (step.input(X), step.input_if(self.has_mask.then_some(MASK)));
        let columns = step.rows * self.width;
        step.run("sequence_softmax", columns, [&self.width, &x.offsets, &x, &mask, &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        if input == MASK {
            return step.fill(gradient, 0.0);
        }
        let (y, dy, columns) = (step.output(), step.output_gradient(), step.rows * self.width);
        step.run("sequence_softmax_grad", columns, [&self.width, &y.offsets, &y, &dy, &gradient])
    }
}
