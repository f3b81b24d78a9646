//! Checking a model's tables, layers and metrics, and turning them into values and forward nodes.

use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::{Dtype, Error, Result, Rule, Slot, ValueType, names};

use crate::desc::{LayerDesc, MetricDesc, MetricOp, ModelDesc, TableDesc, counts_name};
use crate::device::Devices;
use crate::graph::{
    LayerSetup, MAX_FLOATS, MetricSpec, Node, Op, OpRegistry, Program, ROW_KEYS, Ranking, Role,
    ValueId, init_range,
};
use crate::ops::{ActivationKey, Cast, Linear};
use crate::params::{ParamSpec, TableSpec};

/// An op that has been set up for its inputs, and is not yet a node.
pub(super) struct Call {
    label: String,
    op: Arc<dyn Op>,
    inputs: Vec<ValueId>,
    output: ValueType,
}

impl Call {
    pub fn new(label: &str, op: impl Op, input: ValueId, output: ValueType) -> Self {
        Self { label: label.to_owned(), op: Arc::new(op), inputs: vec![input], output }
    }

    pub fn writing(self, result: ValueId) -> Node {
        Node::new(&self.label, self.op, self.inputs, result)
    }
}

pub(super) fn lower(model: &ModelDesc, slots: &[Slot], ops: &OpRegistry) -> Result<Program> {
    let mut program = Program { slots: slots.to_vec(), ..Program::default() };
    if model.layers.iter().any(|layer| layer.op == "dropout") {
        program.slots.push(Slot::new(ROW_KEYS.to_owned(), ValueType::ids([1])));
    }
    for (index, slot) in program.slots.clone().into_iter().enumerate() {
        program.add_value(slot.name, slot.value_type, Role::Slot(index))?;
    }
    for (index, table) in model.tables.iter().enumerate() {
        let counts_are_read = model.reads_table(&counts_name(&table.name));
        program
            .add_table(table, counts_are_read)
            .map_err(|error| error.at(format!("tables[{index}]")))?;
    }
    for (index, layer) in model.layers.iter().enumerate() {
        program.in_layer(index, |program| program.add_layer(layer, ops))?;
        program.devices.push(layer.device.clone());
    }
    for (index, metric) in model.metrics.iter().enumerate() {
        program.add_metric(metric).map_err(|error| error.at(format!("metrics[{index}]")))?;
    }
    program.resolve(&model.outputs, "outputs")?;
    if let Some(name) = &model.loss {
        let loss = program.row_value(name).map_err(|error| error.at("loss"))?;
        let (role, found) = (program.role(loss), program.value_type(loss));
        let usable = role == Role::Layer && found.width() == 1 && !found.is_variable_length();
        let problem =
            format!("the loss must be a layer with one value per row, but `{name}` is {found}");
        require(usable, "loss", problem)?;
        program.loss = Some(loss);
    }
    Ok(program)
}

impl Program {
    fn add_table(&mut self, desc: &TableDesc, counts_are_read: bool) -> Result<()> {
        desc.check()?;
        let clicks = desc.clicks.as_ref().map(|name| self.label_slot(name)).transpose();
        let clicks = clicks.map_err(|error| error.at("clicks"))?;
        if let Some(slot) = clicks {
            self.demand(ValueId(slot), Rule::Probability);
        }
        let init_range = init_range(desc.init_range, 0.01)?;
        self.push_table(TableSpec { clicks, ..TableSpec::new(desc.clone(), init_range) })?;
        if counts_are_read {
            let problem = format!(
                "a layer reads its counts, which it does not keep; give `{}` the key `clicks`",
                desc.name
            );
            require(desc.is_counted(), "name", problem)?;
            let counts = TableDesc::new(counts_name(&desc.name), 2);
            self.push_table(TableSpec { is_counts: true, ..TableSpec::new(counts, init_range) })?;
        }
        Ok(())
    }

    fn push_table(&mut self, spec: TableSpec) -> Result<()> {
        let (name, row) = (spec.desc.name.clone(), ValueType::floats([spec.desc.dim]));
        let id = self.add_value(name, row, Role::Table(self.tables.len()))?;
        self.values[id.0].frozen = spec.is_counts;
        self.tables.push((id, spec));
        Ok(())
    }

    fn add_layer(&mut self, desc: &LayerDesc, ops: &OpRegistry) -> Result<()> {
        names::check(&desc.name).map_err(|error| error.at("name"))?;
        ops.get(&desc.op).map_err(|error| error.at("op"))?;
        desc.device.iter().try_for_each(|device| Devices::check_layers(device))?;
        let inputs = self.resolve(&desc.inputs, "inputs")?;
        require(!inputs.is_empty(), "inputs", "a layer needs at least one input")?;
        let (mut call, activation) = self.set_up(desc, inputs, ops)?;
        if let Some(activation) = activation {
            let output = call.output.clone();
            let before = self.add_node(call, format!("{}@PRE", desc.name), Role::Internal)?;
            let (label, op) = activation.op();
            call = Call { label: label.to_owned(), op, inputs: vec![before], output };
        }
        self.add_node(call, desc.name.clone(), Role::Layer).map(drop)
    }

    /// Runs the op's shape rule, and adds the casts and parameters that it asks for.
    pub(super) fn set_up(
        &mut self,
        desc: &LayerDesc,
        mut inputs: Vec<ValueId>,
        ops: &OpRegistry,
    ) -> Result<(Call, Option<ActivationKey>)> {
        let mut setup = LayerSetup::new(desc, self, &inputs);
        let activation = setup.optional("activation")?;
        let (op, output) = ops.get(&desc.op)?(&mut setup)?;
        let requests = setup.finish()?;
        let known_runs = output.runs_of().is_none_or(|slot| self.find(slot).is_some());
        if output.dtype() != Dtype::F32
            || !(1..=MAX_FLOATS).contains(&output.width())
            || !known_runs
        {
            return Err(Error::config(format!(
                "the output would be {output}; a row holds from 1 to {MAX_FLOATS} floats"
            )));
        }
        for (input, rule) in requests.rules {
            self.demand(inputs[input], rule);
        }
        if !requests.raw_ids {
            inputs = self.as_floats(&inputs)?;
        }
        if requests.row_keys {
            inputs.extend(self.find(ROW_KEYS));
        }
        if let Some(table) = requests.table {
            inputs.iter().for_each(|slot| self.look_up(table, *slot));
            inputs.push(self.tables[table].0);
        }
        let first_param = inputs.len();
        for param in requests.params {
            inputs.push(self.add_param(param)?);
        }
        if let Some(input) = requests.projected {
            let params = inputs.split_off(first_param);
            inputs.push(self.project(&desc.name, inputs[input], &params)?);
        }
        Ok((Call { label: desc.op.clone(), op, inputs, output }, activation))
    }

    /// Layers that declare a parameter of the same name share it.
    fn add_param(&mut self, param: ParamSpec) -> Result<ValueId> {
        if let Some((id, first)) = self.params.iter().find(|(_, it)| it.name == param.name) {
            let (name, known, own) = (&param.name, &first.shape, &param.shape);
            let problem = format!("`{name}` has the shape {known:?}, and this layer needs {own:?}");
            require(known == own, "share", problem)?;
            let problem = format!("`{name}` holds running totals, which only one layer can keep");
            require(first.total_keeps.or(param.total_keeps).is_none(), "share", problem)?;
            return Ok(*id);
        }
        let (row, role) = (ValueType::floats(&param.shape[1..]), Role::Param(self.params.len()));
        let id = self.add_value(param.name.clone(), row, role)?;
        self.params.push((id, param));
        Ok(id)
    }

    /// Multiplies `input` by each of `params` in turn, and adds the last of them, which is a bias.
    fn project(&mut self, layer: &str, mut input: ValueId, params: &[ValueId]) -> Result<ValueId> {
        for (index, matrix) in params[..params.len() - 1].iter().enumerate() {
            let (of, units) = (self.value_type(input), self.value_type(*matrix).width());
            let op = Linear { features: of.width(), units, bias: index + 2 == params.len() };
            let own = &params[index..=index + usize::from(op.bias)];
            let mut call = Call::new("linear", op, input, of.with_shape([units]));
            call.inputs.extend(own);
            let own_name = self.name(*matrix).rsplit('.').next().unwrap_or_default();
            input = self.add_node(call, format!("{layer}.{own_name}@PRODUCT"), Role::Internal)?;
        }
        Ok(input)
    }

    /// Appends a node that writes a new value.
    pub(super) fn add_node(&mut self, call: Call, name: String, role: Role) -> Result<ValueId> {
        let result = self.add_value(name, call.output.clone(), role)?;
        self.nodes.push(call.writing(result));
        Ok(result)
    }

    fn add_metric(&mut self, desc: &MetricDesc) -> Result<()> {
        let name = &desc.name;
        names::check(&name.replace('@', "_")).map_err(|error| error.at("name"))?;
        let ranked = self.ranking.iter().flat_map(|it| &it.metrics).map(|it| &it.name[..]);
        let free = !["loss", "rows"]
            .into_iter()
            .chain(self.metric_names())
            .chain(ranked)
            .any(|taken| taken == name);
        require(
            free,
            "name",
            format!("reports already have an entry `{name}`; choose another name"),
        )?;
        let given = self.resolve(&desc.inputs, "inputs")?;
        if desc.op.ranks_items() {
            return self.add_ranking_metric(desc, &given);
        }
        require(desc.k.is_none(), "k", "is only for `recall`, `ndcg`, `mrr` and `coverage`")?;
        // The groups of GAUC stay ids.
        let numbers = if desc.op == MetricOp::Gauc { given.len().min(2) } else { given.len() };
        let (numbers, groups) = given.split_at(numbers);
        let mut inputs = [&self.as_floats(numbers)?[..], groups].concat();
        let types: Vec<&ValueType> = inputs.iter().map(|id| self.value_type(*id)).collect();
        if let Some(rule) = MetricSpec::check(desc.op, &types)? {
            self.demand(given[1], rule);
        }
        let mut is_weighted = false;
        if !matches!(desc.op, MetricOp::Sum | MetricOp::Mean)
            && let Some(weights) = self.row_weights()
        {
            self.demand(weights, Rule::Weight);
            inputs.push(weights);
            is_weighted = true;
        }
        self.metrics.push(MetricSpec { name: name.clone(), op: desc.op, inputs, is_weighted });
        Ok(())
    }

    fn add_ranking_metric(&mut self, desc: &MetricDesc, inputs: &[ValueId]) -> Result<()> {
        let needs_k = matches!(desc.op, MetricOp::Recall | MetricOp::Coverage);
        let fits = desc.k.map_or(!needs_k, |k| (1..=100_000).contains(&k));
        require(fits, "k", "is the number of top items that count, from 1 to 100,000")?;
        let are_towers = |ids: &[ValueId; 2]| {
            let [user, items] = ids.map(|id| self.value_type(id));
            ids.iter().all(|id| self.role(*id) == Role::Layer)
                && (!user.is_variable_length() && items.is_variable_length())
                && user.width() == items.width()
        };
        let takes =
            "takes two layers: a vector for each row's user, and one as wide for each candidate";
        let towers = inputs
            .try_into()
            .ok()
            .filter(are_towers)
            .ok_or_else(|| Error::config(takes).at("inputs"))?;
        let ranking = self.ranking.get_or_insert(Ranking { towers, metrics: Vec::new() });
        ranking.metrics.push(desc.clone());
        require(
            ranking.towers == towers,
            "inputs",
            "must be those of the other metrics of retrieval",
        )
    }

    /// The slot of type `weight`.
    pub(super) fn row_weights(&self) -> Option<ValueId> {
        self.slots.iter().position(|slot| slot.is_row_weight).map(ValueId)
    }

    /// The slots and layers of these names.
    fn resolve(&self, given: &[String], key: &str) -> Result<Vec<ValueId>> {
        names::resolve(given, key, |name| self.row_value(name))
    }

    fn row_value(&self, name: &str) -> Result<ValueId> {
        let per_row = |id: &ValueId| {
            matches!(self.role(*id), Role::Slot(_) | Role::Layer) && self.name(*id) != ROW_KEYS
        };
        self.find(name).filter(per_row).ok_or_else(|| {
            let nearest =
                names::suggest(name, self.value_ids().filter(per_row).map(|id| self.name(id)));
            Error::config(format!("no slot or earlier layer is named `{name}`; {nearest}"))
        })
    }

    /// The same values as finite floats, through a cast where they are ids.
    fn as_floats(&mut self, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let mut convert = |id: ValueId| {
            let floats = self.float_type(id).map_err(|error| error.at("inputs"))?;
            if self.value_type(id).dtype() == Dtype::F32 {
                self.demand(id, Rule::Finite);
                return Ok(id);
            }
            let name = format!("{}@FLOAT", self.name(id));
            match self.find(&name) {
                Some(cast) => Ok(cast),
                None => self.add_node(Call::new("cast", Cast, id, floats), name, Role::Internal),
            }
        };
        inputs.iter().map(|id| convert(*id)).collect()
    }

    fn look_up(&mut self, table: usize, input: ValueId) {
        let Role::Slot(slot) = self.role(input) else { return };
        let table = &mut self.tables[table].1;
        if !table.slots.contains(&slot) {
            table.slots.push(slot);
        }
        if let (Some(rows), false) = (table.desc.rows, self.slots[slot].hashed) {
            let rule = Rule::TableRow(table.desc.name.clone(), rows);
            self.demand(input, rule);
        }
    }
}
