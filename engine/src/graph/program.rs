//! The model as a static program of named values.

use std::collections::HashMap;
use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::{Dtype, Error, Result, Rule, Slot, ValueType, names};

use crate::desc::{MetricOp, TableDesc};
use crate::device::Devices;
use crate::graph::{MetricSpec, Op, Ranking};
use crate::params::{ParamSpec, StateArray, TableSpec};

/// In a program with dropout, a slot after the dataset's that has a random number for each row.
pub(crate) const ROW_KEYS: &str = "@ROW_KEYS";

/// A value's position in its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub(crate) usize);

/// Where a value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The batch's column of this number.
    Slot(usize),
    /// The dense parameter of this number.
    Param(usize),
    /// The rows of the table of this number that the batch uses.
    Table(usize),
    /// A layer's output.
    Layer,
    /// Made on the way to a layer's output: `x@PRE` before an activation, `x@FLOAT` from ids.
    Internal,
    /// `x@GRAD`, for this `x`.
    Gradient(ValueId),
    /// In the program of one stage, a value of another stage. Stages are numbered from 0.
    Remote(usize),
}

#[derive(Clone)]
pub(crate) struct Value {
    pub name: String,
    pub value_type: ValueType,
    pub role: Role,
    pub gradient: Option<ValueId>,
    /// It gets no gradient, though the loss may depend on it.
    pub frozen: bool,
}

/// What kind of parameter a name stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ParamKind {
    /// A layer's weights or biases, of this shape.
    Dense(Vec<usize>),
    /// A table whose ids are row numbers.
    FixedTable {
        /// The number of rows.
        rows: u64,
        /// Floats per row.
        dim: usize,
    },
    /// A table with a row for each id that it has met.
    GrowingTable {
        /// Floats per row.
        dim: usize,
    },
}

/// Training keeps only this `share` of the rows whose slot `label` is 0.
#[derive(Clone, Copy)]
pub(crate) struct Sampling {
    pub label: usize,
    pub share: f64,
}

/// One kernel call, which writes one value.
#[derive(Clone)]
pub(crate) struct Node {
    /// The op's name, for messages and profiles.
    pub label: String,
    pub op: Arc<dyn Op>,
    pub inputs: Vec<ValueId>,
    pub result: ValueId,
    pub backward: Option<Backward>,
    /// The number of the layer that it is part of, if any.
    pub layer: Option<usize>,
}

impl Node {
    /// A forward node outside any layer.
    pub fn new(label: &str, op: Arc<dyn Op>, inputs: Vec<ValueId>, result: ValueId) -> Self {
        Self { label: label.to_owned(), op, inputs, result, backward: None, layer: None }
    }
}

/// What makes a node the gradient of its op, not the op itself.
#[derive(Clone, Copy)]
pub(crate) struct Backward {
    pub input: usize,
    pub output: ValueId,
    pub output_gradient: ValueId,
    /// An earlier node has written the result, and this one adds to it.
    pub accumulate: bool,
}

/// A checked model: its values, and the forward and backward nodes that compute them.
#[derive(Clone, Default)]
pub struct Program {
    pub(crate) slots: Vec<Slot>,
    /// The slots come first, in their order.
    pub(crate) values: Vec<Value>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) params: Vec<(ValueId, ParamSpec)>,
    pub(crate) tables: Vec<(ValueId, TableSpec)>,
    pub(crate) metrics: Vec<MetricSpec>,
    pub(crate) ranking: Option<Ranking>,
    pub(crate) loss: Option<ValueId>,
    /// The device that each layer names.
    pub(crate) devices: Vec<Option<String>>,
    pub(crate) sampling: Option<Sampling>,
    /// `optimizer.clip_global_norm`.
    pub(crate) clip_global_norm: Option<f32>,
    pub(crate) rules: Vec<(usize, Rule)>,
    pub(crate) by_name: HashMap<String, ValueId>,
}

impl Program {
    /// The value of that name.
    pub fn find(&self, name: &str) -> Option<ValueId> {
        self.by_name.get(name).copied()
    }

    /// Every value.
    pub fn value_ids(&self) -> impl Iterator<Item = ValueId> + use<> {
        (0..self.values.len()).map(ValueId)
    }

    /// A value's name.
    pub fn name(&self, id: ValueId) -> &str {
        &self.values[id.0].name
    }

    /// Where a value comes from.
    pub fn role(&self, id: ValueId) -> Role {
        self.values[id.0].role
    }

    /// The value that `id` is the gradient of, or else `id` itself.
    pub fn primal(&self, id: ValueId) -> ValueId {
        if let Role::Gradient(of) = self.role(id) { of } else { id }
    }

    /// The loss, which has one value per row.
    pub fn loss(&self) -> Option<ValueId> {
        self.loss
    }

    /// The names of the metrics, in order.
    pub fn metric_names(&self) -> impl Iterator<Item = &str> {
        self.metrics.iter().map(|metric| metric.name.as_str())
    }

    /// The metrics that rank the whole catalogue, which are not among those names.
    pub fn ranking(&self) -> Option<&Ranking> {
        self.ranking.as_ref()
    }

    /// Whether there are any weights.
    pub fn has_parameters(&self) -> bool {
        !self.params.is_empty() || !self.tables.is_empty()
    }

    /// The number of the layers' weights and biases that the loss depends on.
    pub fn trained_layer_weights(&self) -> usize {
        let trained = self.params.iter().filter(|(id, _)| self.is_trained(*id));
        trained.map(|(_, param)| param.shape.iter().product::<usize>()).sum()
    }

    /// What kind of parameter a value is, if it is one.
    pub fn param_kind(&self, id: ValueId) -> Option<ParamKind> {
        match self.role(id) {
            Role::Param(index) => Some(ParamKind::Dense(self.params[index].1.shape.clone())),
            Role::Table(index) => Some(match self.tables[index].1.desc {
                TableDesc { rows: Some(rows), dim, .. } => ParamKind::FixedTable { rows, dim },
                TableDesc { dim, .. } => ParamKind::GrowingTable { dim },
            }),
            _ => None,
        }
    }

    /// The slots that are looked up in a table.
    pub fn slots_of(&self, table: ValueId) -> &[usize] {
        if let Role::Table(index) = self.role(table) { &self.tables[index].1.slots } else { &[] }
    }

    /// The ids that a row looks up in a table, given the mean number in each variable-length slot.
    pub fn ids_per_row(&self, table: ValueId, items: &dyn Fn(&str) -> f64) -> f64 {
        let types = self.slots_of(table).iter().map(|slot| &self.slots[*slot].value_type);
        types.map(|of| of.runs_of().map_or(of.width() as f64, items)).sum()
    }

    /// What the model demands of each slot that it reads.
    pub fn rules(&self) -> &[(usize, Rule)] {
        &self.rules
    }

    /// Whether training can change any weight.
    pub fn can_learn(&self) -> bool {
        let layers = self.params.iter().map(|(id, param)| (*id, param.optimizer));
        let mut all = layers.chain(self.tables.iter().map(|(id, table)| (*id, table.optimizer)));
        all.any(|(id, optimizer)| self.is_trained(id) && optimizer.is_some_and(|it| it.has_rate()))
    }

    /// Whether the loss depends on a value.
    pub fn is_trained(&self, id: ValueId) -> bool {
        self.values[id.0].gradient.is_some()
    }

    /// Whether the config keeps a parameter from changing.
    pub fn is_frozen(&self, id: ValueId) -> bool {
        self.values[id.0].frozen
    }

    /// What a parameter keeps beside its weights.
    pub fn state_of(&self, id: ValueId) -> Vec<StateArray> {
        match self.role(id) {
            Role::Param(index) => self.params[index].1.state(),
            Role::Table(index) => self.tables[index].1.state(),
            _ => Vec::new(),
        }
    }

    /// A table's description. `None` for the view of a table's counts, which has no memory of its own.
    pub fn table(&self, id: ValueId) -> Option<&TableDesc> {
        let Role::Table(index) = self.role(id) else { return None };
        let table = &self.tables[index].1;
        (!table.is_counts).then_some(&table.desc)
    }

    /// The tables that are in host memory when the workers are on `devices`.
    ///
    /// One with a budget or with row-wise state is often far larger than any GPU. If its size is
    /// known, it goes there only while half of their memory is left for the rest.
    pub fn host_tables(&self, devices: &Devices) -> Vec<ValueId> {
        let (mut room, mut stays) = (devices.gpu_bytes() as f64 / 2.0, true);
        let on_host = self.tables.iter().filter(|(_, spec)| {
            let bytes = spec.bytes_if_large().unwrap_or(0.0);
            if !spec.is_counts {
                stays = devices.keeps_tables_on_host()
                    || spec.desc.device.is_some()
                    || spec.needs_host().is_some()
                    || bytes > room;
                room -= if stays { 0.0 } else { bytes };
            }
            stays
        });
        on_host.map(|(id, _)| *id).collect()
    }

    /// The op of the metric of that name.
    pub fn metric_op(&self, name: &str) -> Option<MetricOp> {
        self.metrics.iter().find(|metric| metric.name == name).map(|metric| metric.op)
    }

    /// What one row of a value holds.
    pub fn value_type(&self, id: ValueId) -> &ValueType {
        &self.values[id.0].value_type
    }

    /// A value's type as floats. Categories and lists of ids are refused.
    pub(crate) fn float_type(&self, id: ValueId) -> Result<ValueType> {
        let (name, found) = (self.name(id), self.value_type(id));
        match self.role(id) {
            Role::Slot(slot) if self.slots[slot].hashed => Err(Error::config(format!(
                "`{name}` is a category; turn it into numbers with an `embedding` layer"
            ))),
            _ if found.dtype() == Dtype::U64 && found.is_variable_length() => {
                Err(Error::config(format!(
                    "`{name}` holds any number of ids; pass it through an `embedding` layer or, if it is a label or a count, give the slot `width = 1`"
                )))
            }
            _ => Ok(found.with_shape(found.shape())),
        }
    }

    pub(crate) fn add_value(
        &mut self,
        name: String,
        value_type: ValueType,
        role: Role,
    ) -> Result<ValueId> {
        let id = ValueId(self.values.len());
        let fresh = self.by_name.insert(name.clone(), id).is_none();
        require(
            fresh,
            "name",
            format!("the name `{name}` is already taken by a slot, table, layer or parameter"),
        )?;
        self.values.push(Value { name, value_type, role, gradient: None, frozen: false });
        Ok(id)
    }

    /// The slot of that name, which has one number in each row.
    pub(crate) fn label_slot(&self, name: &str) -> Result<usize> {
        let is_label = |slot: &&Slot| {
            let of = &slot.value_type;
            of.width() == 1 && !of.is_variable_length() && !slot.hashed && slot.name != ROW_KEYS
        };
        self.slots.iter().position(|slot| slot.name == name && is_label(&slot)).ok_or_else(|| {
            let known =
                names::suggest(name, self.slots.iter().filter(is_label).map(|slot| &slot.name));
            Error::config(format!("`{name}` is no slot with one number in each row; {known}"))
        })
    }

    /// If `input` is a slot, a row whose value there breaks `rule` becomes a bad row.
    pub(crate) fn demand(&mut self, input: ValueId, rule: Rule) {
        if let Role::Slot(slot) = self.role(input)
            && !self.rules.iter().any(|known| known.0 == slot && known.1 == rule)
        {
            self.rules.push((slot, rule));
        }
    }
}
