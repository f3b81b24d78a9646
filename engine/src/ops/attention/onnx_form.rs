//! Attention in ONNX, on padded rows. Scores have the shape `[rows, heads, queries, items]`.

use super::{Attention, KEYS, QUERIES, TIMES, VALUES, Weights};
use crate::graph::onnx::{Graph, Operand, int, ints};
use crate::ops::position_embedding::onnx_gap_buckets;

impl Attention {
    pub(super) fn onnx_form(&self, graph: &mut Graph, inputs: &[Operand]) -> Option<String> {
        let mut queries = inputs[QUERIES].name.clone();
        if self.has_one_query {
            queries = graph.with_ints("Unsqueeze", &queries, &[1]);
        }
        let mut by_head = |name: &str, dim: usize, order: [usize; 4]| {
            let split = graph.with_ints("Reshape", name, &[0, 0, self.heads as i64, dim as i64]);
            graph.op_with("Transpose", &[&split], [ints("perm", order)])
        };
        let q = by_head(&queries, self.key_dim, [0, 2, 1, 3]);
        let k = by_head(&inputs[KEYS].name, self.key_dim, [0, 2, 3, 1]);
        let v = by_head(&inputs[VALUES].name, self.value_dim, [0, 2, 1, 3]);
        let products = graph.op("MatMul", &[&q, &k]);
        let mut scores = graph.with_float("Mul", &products, self.scale);

        let (places, one) = (graph.item_places(&inputs[KEYS].name), graph.int(1));
        let ends = graph.with_ints("Reshape", inputs[KEYS].lengths.as_ref()?, &[-1, 1, 1, 1]);
        let own = match self.has_one_query {
            true => graph.op("Sub", &[&ends, &one]),
            false => graph.with_ints("Unsqueeze", &places, &[1]),
        };
        if let Some(input) = self.by_distance {
            let signed = graph.op("Sub", &[&own, &places]);
            let (distances, size) =
                (graph.op("Abs", &[&signed]), graph.op("Size", &[&inputs[input].name]));
            let last = graph.op("Sub", &[&size, &one]);
            let buckets = graph.op("Min", &[&distances, &last]);
            let biases = graph.op("Gather", &[&inputs[input].name, &buckets]);
            scores = graph.op("Add", &[&scores, &biases]);
        }
        if let Some(input) = self.by_time {
            let of_keys = graph.with_ints("Reshape", &inputs[TIMES].name, &[0, 1, 1, -1]);
            let of_queries = match self.has_one_query {
                true => graph.op_with("GatherElements", &[&of_keys, &own], [int("axis", 3)]),
                false => graph.with_ints("Unsqueeze", &inputs[TIMES].name, &[1]),
            };
            let gaps = graph.op("Sub", &[&of_queries, &of_keys]);
            let buckets = onnx_gap_buckets(graph, &gaps);
            let biases = graph.op("Gather", &[&inputs[input].name, &buckets]);
            scores = graph.op("Add", &[&scores, &biases]);
        }

        let mut counts = graph.op("Less", &[&places, &ends]);
        if self.causal {
            let is_earlier = graph.op("LessOrEqual", &[&places, &own]);
            counts = graph.op("And", &[&counts, &is_earlier]);
        }
        let weights = if self.weights == Weights::Softmax {
            graph.masked_softmax(&scores, &counts, 3)
        } else {
            let (gates, zero) = (graph.op("Sigmoid", &[&scores]), graph.float(0.0));
            let all = graph.op("Mul", &[&scores, &gates]);
            graph.op("Where", &[&counts, &all, &zero])
        };
        let sums = graph.op("MatMul", &[&weights, &v]);
        let by_query = graph.op_with("Transpose", &[&sums], [ints("perm", [0, 2, 1, 3])]);
        let shape: &[i64] = if self.has_one_query { &[0, -1] } else { &[0, 0, -1] };
        Some(graph.with_ints("Reshape", &by_query, shape))
    }
}
