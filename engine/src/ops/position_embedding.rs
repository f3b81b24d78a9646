//! `position_embedding` and `gap_embedding`: each item plus a learnt vector for its place in its row,
//! or for the time since the item before it.

use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::device::simd::{vectorized, zip_row};
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};
use crate::params::Init;

const X: usize = 0;
const TIMES: usize = 1;

/// The last bucket starts at 34 years, if times are in seconds.
pub(super) const GAP_BUCKETS: usize = 32;

/// 0 for a gap below 1, and then one more for each doubling.
#[inline(always)]
pub(super) fn gap_bucket(gap: f32) -> usize {
    ((gap.abs().to_bits() >> 23).saturating_sub(126) as usize).min(GAP_BUCKETS - 1)
}

/// The same in ONNX, as the number of powers of two that each gap has reached.
pub(super) fn onnx_gap_buckets(graph: &mut onnx::Graph, gaps: &str) -> String {
    let powers: Vec<f32> = (0..GAP_BUCKETS - 1).map(|power| (1u64 << power) as f32).collect();
    let powers = graph.constant(onnx::FLOAT, &[powers.len()], bytemuck::cast_slice(&powers).into());
    let sizes = graph.op("Abs", &[gaps]);
    let sizes = graph.with_ints("Unsqueeze", &sizes, &[-1]);
    let reached = graph.op("GreaterOrEqual", &[&sizes, &powers]);
    let ones = graph.op_with("Cast", &[&reached], [onnx::int("to", onnx::INT64)]);
    let axes = graph.ints(&[-1]);
    graph.op_with("ReduceSum", &[&ones, &axes], [onnx::int("keepdims", 0)])
}

/// What chooses an item's vector.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    FromStart,
    FromEnd,
    Gap,
}

pub(super) struct PositionEmbedding {
    place: Place,
    vectors: usize,
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(PositionEmbedding, ValueType)> {
    let [x] = layer.inputs()?;
    layer.expect(x.is_variable_length(), "a variable-length input")?;
    let from_end = layer.optional("from_end")?.unwrap_or(false);
    let vectors = layer.count("positions", None)?;
    declare(layer, if from_end { Place::FromEnd } else { Place::FromStart }, vectors, x)
}

pub(super) fn setup_gaps(layer: &mut LayerSetup<'_>) -> Result<(PositionEmbedding, ValueType)> {
    let [x, times] = layer.inputs()?;
    let fits = x.is_variable_length() && times == x.with_shape([1]);
    layer.expect(fits, "a variable-length value, and a time for each of its items")?;
    declare(layer, Place::Gap, GAP_BUCKETS + 1, x)
}

fn declare(
    layer: &mut LayerSetup<'_>,
    place: Place,
    vectors: usize,
    x: ValueType,
) -> Result<(PositionEmbedding, ValueType)> {
    layer.param("w", &[vectors, x.width()], Init::Uniform(0.03))?;
    Ok((PositionEmbedding { place, vectors, width: x.width() }, x))
}

impl PositionEmbedding {
    /// The place of the parameter among the inputs.
    fn w(&self) -> usize {
        1 + usize::from(self.place == Place::Gap)
    }

    /// Where each item's vector starts in the parameter.
    #[inline(always)]
    fn starts<'a>(&'a self, step: &Step<'a>) -> impl Iterator<Item = usize> + use<'a> {
        let times = step.input(self.w() - 1).floats();
        let runs = step.input(X).offsets().unwrap_or_default().windows(2);
        runs.map(|ends| (ends[0] as usize, ends[1] as usize)).flat_map(move |(first, end)| {
            (first..end).map(move |item| {
                let vector = match self.place {
                    Place::FromStart => item - first,
                    Place::FromEnd => end - 1 - item,
                    Place::Gap if item == first => GAP_BUCKETS,
                    Place::Gap => gap_bucket(times[item] - times[item - 1]),
                };
                vector.min(self.vectors - 1) * self.width
            })
        })
    }

    /// Queues the choice of each item's vector.
    fn launch_choice(&self, step: &mut Launch<'_>) -> Result<View> {
        let (x, times) = (step.input(X), step.input(self.w() - 1));
        let [chosen, _] = step.scratch(x.items(), [1, 1])?;
        let (place, rows) = (self.place as u32, step.rows);
        step.run(
            "choose_positions",
            x.items(),
            [&place, &self.vectors, &rows, &x.offsets, &times, &chosen],
        )?;
        Ok(chosen)
    }
}

impl Op for PositionEmbedding {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let w = step.input(self.w()).floats();
        output.copy_from_slice(step.input(X).floats());
        vectorized(
            #[inline(always)]
            || {
                for (y, start) in output.chunks_exact_mut(self.width).zip(self.starts(step)) {
                    zip_row(y, &w[start..], |x, w| x + w);
                }
            },
        );
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let dy = step.output_gradient();
        if input == X {
            zip_row(gradient, dy, |sum, g| sum + g);
        } else if input == self.w() {
            for (dy, start) in dy.chunks_exact(self.width).zip(self.starts(step)) {
                zip_row(&mut gradient[start..][..self.width], dy, |sum, g| sum + g);
            }
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Scatter
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        let (places, [zero, one]) =
            (graph.item_places(&inputs[X].name), [0, 1].map(|n| graph.int(n)));
        let chosen = match self.place {
            Place::FromStart => places,
            Place::FromEnd => {
                let ends = graph.with_ints("Unsqueeze", inputs[X].lengths.as_ref()?, &[1]);
                let lasts = graph.op("Sub", &[&ends, &one]);
                graph.op("Sub", &[&lasts, &places])
            }
            Place::Gap => {
                let times = graph.with_ints("Squeeze", &inputs[TIMES].name, &[2]);
                let before = graph.op("Sub", &[&places, &one]);
                let earlier = graph.op_with("Gather", &[&times, &before], [onnx::int("axis", 1)]);
                let gaps = graph.op("Sub", &[&times, &earlier]);
                let (buckets, own) =
                    (onnx_gap_buckets(graph, &gaps), graph.int(GAP_BUCKETS as i64));
                let is_first = graph.op("Equal", &[&places, &zero]);
                graph.op("Where", &[&is_first, &own, &buckets])
            }
        };
        let last = graph.int(self.vectors as i64 - 1);
        let chosen = graph.op("Clip", &[&chosen, &zero, &last]);
        let vectors = graph.op("Gather", &[&inputs[self.w()].name, &chosen]);
        Some(graph.op("Add", &[&inputs[X].name, &vectors]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for PositionEmbedding {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let (chosen, x, w) = (self.launch_choice(step)?, step.input(X), step.input(self.w()));
        step.run("position_embedding", output.len, [&self.width, &chosen, &x, &w, &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        let dy = step.output_gradient();
        if input == X {
            return step.add_to(gradient, dy);
        } else if input != self.w() {
            return Ok(());
        }
        let chosen = self.launch_choice(step)?;
        let (width, items) = (self.width, dy.items());
        step.run("position_embedding_grad", gradient.len, [&width, &items, &chosen, &dy, &gradient])
    }
}
