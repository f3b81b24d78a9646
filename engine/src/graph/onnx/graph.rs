//! An ONNX graph under construction.

use super::proto::{self, Attribute, FLOAT, INT64, int};

/// A value of the graph. It is flat: `[rows, width]` or, padded, `[rows, items, width]`. Ids are
/// `[rows, ids]`, and a parameter has its own shape.
#[derive(Clone, Default)]
pub struct Operand {
    pub(crate) name: String,
    pub(crate) width: usize,
    /// If it is variable-length, the name of each row's number of items.
    pub(crate) lengths: Option<String>,
}

/// A graph that is being built. Each call returns the name of its result.
#[derive(Default)]
pub struct Graph {
    pub(crate) proto: proto::Graph,
    names: usize,
}

impl Graph {
    /// It starts with `@`, as no name in a model can.
    pub(crate) fn fresh_name(&mut self) -> String {
        self.names += 1;
        format!("@{}", self.names)
    }

    pub(crate) fn add_node(
        &mut self,
        op: &str,
        inputs: &[&str],
        output: Vec<String>,
    ) -> &mut proto::Node {
        let input = inputs.iter().map(ToString::to_string).collect();
        self.proto.node.push_mut(proto::Node {
            input,
            output,
            op_type: op.to_owned(),
            ..Default::default()
        })
    }

    pub(crate) fn op(&mut self, op: &str, inputs: &[&str]) -> String {
        self.op_with(op, inputs, [])
    }

    pub(crate) fn op_with<const N: usize>(
        &mut self,
        op: &str,
        inputs: &[&str],
        attributes: [Attribute; N],
    ) -> String {
        let name = self.fresh_name();
        self.add_node(op, inputs, vec![name.clone()]).attribute = attributes.into();
        name
    }

    /// `op` of `input` and a float.
    pub(crate) fn with_float(&mut self, op: &str, input: &str, value: f32) -> String {
        let value = self.float(value);
        self.op(op, &[input, &value])
    }

    /// `op` of `input` and a list, such as a shape or axes.
    pub(crate) fn with_ints(&mut self, op: &str, input: &str, values: &[i64]) -> String {
        let values = self.ints(values);
        self.op(op, &[input, &values])
    }

    pub(crate) fn concat(&mut self, inputs: &[String], axis: i64) -> String {
        let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
        self.op_with("Concat", &inputs, [int("axis", axis)])
    }

    /// Gives each row this shape.
    pub(crate) fn reshape_rows(&mut self, input: &str, shape: &[usize]) -> String {
        let shape: Vec<i64> = [0].iter().chain(shape).map(|size| *size as i64).collect();
        self.with_ints("Reshape", input, &shape)
    }

    /// The mean over the last axis, of this `width`.
    pub(crate) fn row_mean(&mut self, input: &str, width: usize) -> String {
        let sum = self.with_ints("ReduceSum", input, &[-1]);
        self.with_float("Div", &sum, width as f32)
    }

    /// The numbers from 0 of the items in a padded row of `input`.
    pub(crate) fn item_places(&mut self, input: &str) -> String {
        let (shape, [zero, one]) = (self.op("Shape", &[input]), [0, 1].map(|n| self.int(n)));
        let padded = self.op("Gather", &[&shape, &one]);
        self.op("Range", &[&zero, &padded, &one])
    }

    /// The softmax of the elements that count, and zeros for the others.
    pub(crate) fn masked_softmax(&mut self, input: &str, counts: &str, axis: i64) -> String {
        let [lowest, zero] = [f32::MIN, 0.0].map(|value| self.float(value));
        let masked = self.op("Where", &[counts, input, &lowest]);
        let all = self.op_with("Softmax", &[&masked], [int("axis", axis)]);
        self.op("Where", &[counts, &all, &zero])
    }

    pub(crate) fn float(&mut self, value: f32) -> String {
        self.constant(FLOAT, &[], value.to_le_bytes().into())
    }

    pub(crate) fn int(&mut self, value: i64) -> String {
        self.constant(INT64, &[], value.to_le_bytes().into())
    }

    pub(crate) fn ints(&mut self, values: &[i64]) -> String {
        self.constant(INT64, &[values.len()], bytemuck::cast_slice(values).into())
    }

    pub(crate) fn constant(
        &mut self,
        data_type: i32,
        shape: &[usize],
        raw_data: Vec<u8>,
    ) -> String {
        let name = self.fresh_name();
        self.add_tensor(&name, data_type, shape).raw_data = raw_data;
        name
    }

    pub(crate) fn add_tensor(
        &mut self,
        name: &str,
        data_type: i32,
        shape: &[usize],
    ) -> &mut proto::Tensor {
        let dims = shape.iter().map(|size| *size as i64).collect();
        self.proto.initializer.push_mut(proto::Tensor {
            dims,
            data_type,
            name: name.to_owned(),
            ..Default::default()
        })
    }
}
