//! `attention`: for each query and head, a weighted sum of the values in its row.
//!
//! A query of fixed size counts as being at the place and time of its row's last item.

mod cpu;
mod onnx_form;

use bytemuck::{Pod, Zeroable};
use oxteam_base::config::require;
use oxteam_base::{Result, ValueType};

use super::position_embedding::GAP_BUCKETS;
use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, Step, onnx};
use crate::params::Init;

const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;
const TIMES: usize = 3;

#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Weights {
    Softmax,
    Silu,
}

pub(super) struct Attention {
    heads: usize,
    /// The columns that one head has of a query or a key, and of a value.
    key_dim: usize,
    value_dim: usize,
    scale: f32,
    weights: Weights,
    causal: bool,
    /// Each row has one query, and not one for each item.
    has_one_query: bool,
    /// The places among the inputs of the biases by distance and by time.
    by_distance: Option<usize>,
    by_time: Option<usize>,
}

pub(super) fn setup(layer: &mut LayerSetup<'_>) -> Result<(Attention, ValueType)> {
    let inputs = layer.all_inputs()?;
    let takes = "queries, variable-length keys as wide, their values, and optionally their times";
    layer.expect((3..=4).contains(&inputs.len()), takes)?;
    let [queries, keys, values] = [QUERIES, KEYS, VALUES].map(|input| &inputs[input]);
    let has_one_query = !queries.is_variable_length();
    let fits = keys.is_variable_length()
        && queries.width() == keys.width()
        && (has_one_query || queries.runs_of() == keys.runs_of())
        && values.runs_of() == keys.runs_of()
        && inputs.get(TIMES).is_none_or(|times| *times == keys.with_shape([1]));
    layer.expect(fits, takes)?;

    let heads = layer.count("heads", Some(1))?;
    let widths = [keys.width(), values.width()];
    let problem = format!("must divide the widths of the keys and of the values, {widths:?}");
    require(widths.iter().all(|width| width.is_multiple_of(heads)), "heads", problem)?;
    let [key_dim, value_dim] = widths.map(|width| width / heads);
    let causal = layer.optional("causal")?.unwrap_or(false);
    require(!(causal && has_one_query), "causal", "needs a query for each item")?;
    let scale = layer.optional("scale")?.unwrap_or(1.0 / (key_dim as f32).sqrt());
    require(scale.is_finite(), "scale", "must be finite")?;
    let weights = layer.optional("weights")?.unwrap_or(Weights::Softmax);

    let (mut next, distances) = (inputs.len().., layer.optional("distances")?);
    let mut bias = |name: &str, size: Option<usize>| match size {
        Some(size) => layer.param(name, &[size], Init::Constant(0.0)).map(|()| next.next()),
        None => Ok(None),
    };
    let op = Attention {
        heads,
        key_dim,
        value_dim,
        scale,
        weights,
        causal,
        has_one_query,
        by_distance: bias("by_distance", distances)?,
        by_time: bias("by_time", inputs.get(TIMES).map(|_| GAP_BUCKETS))?,
    };
    Ok((op, queries.with_shape([values.width()])))
}

impl Attention {
    fn is_times(&self, input: usize) -> bool {
        self.by_time.is_some() && input == TIMES
    }
}

impl Op for Attention {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        step.with_kept(self, |step, gradients| {
            gradients.clear();
            self.attend(step, output);
        });
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        step.with_kept(self, |step, gradients| {
            if gradients.is_empty() {
                self.differentiate(step, gradients);
            }
            gradient.copy_from_slice(&gradients[step.floats_before(input)..][..gradient.len()]);
        });
        Ok(())
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn onnx(&self, graph: &mut onnx::Graph, inputs: &[onnx::Operand]) -> Option<String> {
        self.onnx_form(graph, inputs)
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

/// As in attention.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AttentionShape {
    rows: u32,
    heads: u32,
    key_dim: u32,
    value_dim: u32,
    distances: u32,
    is_silu: u32,
    is_causal: u32,
    has_one_query: u32,
    scale: f32,
}

impl Attention {
    /// All of its kernels take the same arguments.
    fn launch(
        &self,
        step: &Launch<'_>,
        (kernel, threads): (&str, usize),
        [totals, result]: [View; 2],
    ) -> Result<()> {
        let [q, k, v] = [QUERIES, KEYS, VALUES].map(|input| step.input(input));
        let [times, by_distance, by_time] =
            [self.by_time.map(|_| TIMES), self.by_distance, self.by_time]
                .map(|it| step.input_if(it));
        let shape = AttentionShape {
            rows: step.rows as u32,
            heads: self.heads as u32,
            key_dim: self.key_dim as u32,
            value_dim: self.value_dim as u32,
            distances: by_distance.len as u32,
            is_silu: (self.weights == Weights::Silu).into(),
            is_causal: self.causal.into(),
            has_one_query: self.has_one_query.into(),
            scale: self.scale,
        };
        let dy = step.output_gradient();
        step.run(
            kernel,
            threads,
            [&shape, &k.offsets, &q, &k, &v, &times, &by_distance, &by_time, &dy, &totals, &result],
        )
    }
}

impl CudaOp for Attention {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let threads = output.items() * self.heads;
        let [totals, _] = step.scratch(threads, [2, 1])?;
        self.launch(step, ("attention_totals", threads), [totals, output])?;
        step.fill(output, 0.0)?;
        self.launch(step, ("attention", threads), [totals, output])
    }

    fn launch_backward(&self, step: &mut Launch<'_>, input: usize, gradient: View) -> Result<()> {
        step.fill(gradient, 0.0)?;
        if self.is_times(input) {
            return Ok(());
        }
        let (queries, buckets) =
            (step.input(QUERIES).items(), if input > VALUES { gradient.len } else { 1 });
        let [totals, terms] = step.scratch(queries, [2 * self.heads, buckets])?;
        self.launch(step, ("attention_totals", queries * self.heads), [totals, gradient])?;
        if input <= VALUES {
            let kernel =
                ["attention_query_grad", "attention_key_grad", "attention_value_grad"][input];
            return self.launch(step, (kernel, gradient.items() * self.heads), [totals, gradient]);
        }
        let is_of_time = Some(input) == self.by_time;
        let kernel = if is_of_time { "attention_time_terms" } else { "attention_distance_terms" };
        step.fill(terms, 0.0)?;
        self.launch(step, (kernel, queries), [totals, terms])?;
        step.sum_rows(gradient, terms.matrix(buckets))
    }
}
