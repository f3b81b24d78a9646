//! `pool`: one item per row from a variable-length value. An empty row gives zeros.

use std::ops::Range;

use oxteam_base::{Error, Result, ValueType};

use crate::device::cuda::View;
use crate::device::simd::zip_row;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Pooling, Step, onnx};

impl Pooling {
    /// The items of a run of `count` that count, and the weight of each.
    #[inline(always)]
    fn weigh(self, count: usize) -> (Range<usize>, f32) {
        match self {
            Self::First => (0..count.min(1), 1.0),
            Self::Last => (count.saturating_sub(1)..count, 1.0),
            Self::Mean => (0..count, 1.0 / count.max(1) as f32),
            Self::Sqrt => (0..count, 1.0 / (count.max(1) as f32).sqrt()),
            Self::Sum | Self::Max | Self::None => (0..count, 1.0),
        }
    }

    /// Pools into `out` the `count` items that start at `values[start(0)]`, `values[start(1)]`, ...
    #[inline(always)]
    pub(super) fn forward(
        self,
        out: &mut [f32],
        values: &[f32],
        count: usize,
        start: impl Fn(usize) -> usize,
    ) {
        let (items, weight) = self.weigh(count);
        if items.is_empty() {
            return out.fill(0.0);
        }
        match self {
            Self::Max => {
                fold(out, values, items, start, 1.0, |best, x| if x > best { x } else { best })
            }
            _ => fold(out, values, items, start, weight, |sum, x| sum + x),
        }
    }

    /// Pools `[rows, items, width]`, of whose items each row has as many as it has in `like`.
    pub(super) fn onnx(self, graph: &mut onnx::Graph, items: &str, like: &onnx::Operand) -> String {
        if self == Self::None {
            return items.to_owned();
        }
        let lengths = like.lengths.clone().unwrap_or_else(|| graph.ints(&[like.width as i64]));
        let (places, [zero, one]) = (graph.item_places(items), [0, 1].map(|n| graph.int(n)));
        let places = graph.with_ints("Unsqueeze", &places, &[1]);
        let ends = graph.with_ints("Reshape", &lengths, &[-1, 1, 1]);
        let (test, border) = match self {
            Self::First => ("Less", graph.op("Min", &[&ends, &one])),
            Self::Last => ("Equal", graph.op("Sub", &[&ends, &one])),
            _ => ("Less", ends),
        };
        let counts = graph.op(test, &[&places, &border]);
        let filler = graph.float(if self == Self::Max { f32::MIN } else { 0.0 });
        let (kept, axes) = (graph.op("Where", &[&counts, items, &filler]), graph.ints(&[1]));
        let lengths = graph.with_ints("Reshape", &lengths, &[-1, 1]);
        if self == Self::Max {
            let best = graph.op_with(
                "ReduceMax",
                &[&kept],
                [onnx::ints("axes", [1]), onnx::int("keepdims", 0)],
            );
            let (any, nothing) = (graph.op("Greater", &[&lengths, &zero]), graph.float(0.0));
            return graph.op("Where", &[&any, &best, &nothing]);
        }
        let sum = graph.op_with("ReduceSum", &[&kept, &axes], [onnx::int("keepdims", 0)]);
        if !matches!(self, Self::Mean | Self::Sqrt) {
            return sum;
        }
        let count = graph.op_with("Cast", &[&lengths], [onnx::int("to", onnx::FLOAT)]);
        let count = graph.with_float("Max", &count, 1.0);
        let divisor = if self == Self::Sqrt { graph.op("Sqrt", &[&count]) } else { count };
        graph.op("Div", &[&sum, &divisor])
    }

    /// Adds those items' shares of `dy` to `gradient`, which is laid out as `values` is.
    #[inline(always)]
    pub(super) fn backward(
        self,
        gradient: &mut [f32],
        dy: &[f32],
        values: &[f32],
        count: usize,
        start: impl Fn(usize) -> usize,
    ) {
        let (items, weight) = self.weigh(count);
        if self != Self::Max {
            for item in items {
                zip_row(&mut gradient[start(item)..][..dy.len()], dy, |sum, g| sum + weight * g);
            }
            return;
        }
        for (column, dy) in dy.iter().enumerate() {
            let places = items.clone().map(|item| start(item) + column);
            if let Some(best) =
                places.reduce(|best, at| if values[at] > values[best] { at } else { best })
            {
                gradient[best] += dy;
            }
        }
    }
}

/// Combines the `items`, of which there is at least one, and multiplies by `weight`. It takes a
/// group of columns at a time, which stays in registers.
#[inline(always)]
fn fold(
    out: &mut [f32],
    values: &[f32],
    items: Range<usize>,
    start: impl Fn(usize) -> usize,
    weight: f32,
    combine: impl Fn(f32, f32) -> f32,
) {
    let mut done = 0;
    macro_rules! groups_of {
        ($($lanes:literal),*) => {$(
            while out.len() - done >= $lanes {
                let mut group = [0.0; $lanes];
                group.copy_from_slice(&values[start(items.start) + done..][..$lanes]);
                for item in items.start + 1..items.end {
                    let item = &values[start(item) + done..][..$lanes];
                    group = std::array::from_fn(|lane| combine(group[lane], item[lane]));
                }
                zip_row(&mut out[done..done + $lanes], &group, |_, x| x * weight);
                done += $lanes;
            }
        )*};
    }
    groups_of!(32, 16, 8, 4, 2, 1);
}

pub(super) struct Pool {
    pooling: Pooling,
    width: usize,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Pool, ValueType)> {
    let [input] = layer.inputs()?;
    layer.expect(input.is_variable_length(), "a variable-length input")?;
    let pooling = layer.optional("pool")?.unwrap_or(Pooling::Sum);
    if pooling == Pooling::None {
        return Err(
            Error::config("only an embedding layer can leave its items unpooled").at("pool")
        );
    }
    Ok((Pool { pooling, width: input.width() }, ValueType::floats(input.shape())))
}

impl Op for Pool {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let x = step.input(0);
        for (row, out) in output.chunks_exact_mut(self.width).enumerate() {
            let run = x.row_range(row);
            self.pooling.forward(out, x.floats(), run.len() / self.width, |item| {
                run.start + item * self.width
            });
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, _: usize, gradient: &mut [f32]) -> Result<()> {
        let x = step.input(0);
        for (row, dy) in step.output_gradient().chunks_exact(self.width).enumerate() {
            let run = x.row_range(row);
            self.pooling.backward(gradient, dy, x.floats(), run.len() / self.width, |item| {
                run.start + item * self.width
            });
        }
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Scatter
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        Some(self.pooling.onnx(graph, &inputs[0].name, &inputs[0]))
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Pool {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let x = step.input(0);
        step.run("pool", output.len, [&(self.pooling as u32), &self.width, &x.offsets, &x, &output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, _: usize, gradient: View) -> Result<()> {
        let (x, dy) = (step.input(0), step.output_gradient());
        step.run(
            "pool_grad",
            dy.len,
            [&(self.pooling as u32), &self.width, &x.offsets, &x, &dy, &gradient],
        )
    }
}
