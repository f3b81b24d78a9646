//! The pass that cuts a program into stages, one for each run of layers on a device.
//!
//! A stage is a program of its own, with the same value ids as the whole. What it receives stands in
//! as its slots, and its nodes keep their order, so a split step computes the same bits.

mod stage;

use std::sync::Arc;

use oxteam_base::{Error, Result};

pub(crate) use self::stage::RECEIVE;
use crate::device::Devices;
use crate::graph::{Node, Program, Role, ValueId};

/// A program and its stages. One that is not split is its own only stage.
pub struct Partition {
    /// The program as it was given.
    pub whole: Arc<Program>,
    /// In the order of the forward pass.
    pub stages: Vec<StageProgram>,
    /// The stage that computes or holds each value.
    stage_of_value: Vec<usize>,
    /// For each stage but the last, the values that it sends to the next.
    pub(crate) crossing: Vec<Vec<ValueId>>,
}

/// A run of layers on one device, joined with their gradients.
pub struct StageProgram {
    /// As `trainer.device` or a layer names it.
    pub device: String,
    /// Its nodes, parameters and metrics.
    pub program: Arc<Program>,
}

impl Partition {
    /// Layers that name no device are on `default_device`. Error keys are relative to `[model]`.
    pub fn new(whole: Arc<Program>, default_device: &str) -> Result<Self> {
        let (mut devices, mut stage_of_layer) = (Vec::<String>::new(), Vec::new());
        for given in &whole.devices {
            let device = Devices::of_layer(given.as_deref(), default_device);
            if devices.last() != Some(&device) {
                devices.push(device);
            }
            stage_of_layer.push(devices.len() - 1);
        }
        let mut stage_of_value = vec![0; whole.values.len()];
        if devices.len() < 2 {
            let device = devices.pop().unwrap_or_else(|| default_device.to_owned());
            let stages = vec![StageProgram { device, program: Arc::clone(&whole) }];
            return Ok(Self { whole, stages, stage_of_value, crossing: Vec::new() });
        }
        find_stages(&whole, &stage_of_layer, &devices, &mut stage_of_value)?;

        let mut last_use = stage_of_value.clone();
        let forward = whole.nodes.iter().filter(|node| node.backward.is_none());
        let readers = forward.map(|node| (&node.inputs, stage_of_value[node.result.0]));
        let metrics =
            whole.metrics.iter().map(|it| (&it.inputs, latest(&stage_of_value, &it.inputs)));
        for (inputs, stage) in readers.chain(metrics) {
            inputs.iter().for_each(|id| last_use[id.0] = last_use[id.0].max(stage));
        }
        for (table, clicks) in
            whole.tables.iter().filter_map(|(id, table)| Some((id, table.clicks?)))
        {
            last_use[clicks] = last_use[clicks].max(stage_of_value[table.0]);
        }
        let crosses = |cut: usize| {
            whole
                .value_ids()
                .filter(|id| (stage_of_value[id.0]..last_use[id.0]).contains(&cut))
                .collect()
        };
        let crossing = (0..devices.len() - 1).map(crosses).collect();
        let mut partition = Self { whole, stages: Vec::new(), stage_of_value, crossing };
        for (stage, device) in devices.into_iter().enumerate() {
            let program = Arc::new(partition.program_of(stage));
            partition.stages.push(StageProgram { device, program });
        }
        Ok(partition)
    }

    /// Whether there are several stages.
    pub fn is_split(&self) -> bool {
        self.stages.len() > 1
    }

    /// The stage, from 0, that makes or holds a value. A gradient is complete in its value's stage.
    pub fn stage_of(&self, id: ValueId) -> usize {
        self.stage_of_value[id.0]
    }

    /// The stage that measures a metric: the first to have all its inputs.
    pub fn stage_of_metric(&self, metric: usize) -> usize {
        latest(&self.stage_of_value, &self.whole.metrics[metric].inputs)
    }

    /// A stage, for messages.
    pub fn describe(&self, stage: usize) -> String {
        format!("stage {} ({})", stage + 1, self.stages[stage].device)
    }

    fn stage_of_node(&self, node: &Node) -> usize {
        self.stage_of(node.backward.map_or(node.result, |backward| backward.output))
    }
}

fn latest(stage_of_value: &[usize], ids: &[ValueId]) -> usize {
    ids.iter().map(|id| stage_of_value[id.0]).max().unwrap_or(0)
}

/// Slots, and the casts that only metrics read, stay in the first stage.
fn find_stages(
    whole: &Program,
    stage_of_layer: &[usize],
    devices: &[String],
    stage_of_value: &mut [usize],
) -> Result<()> {
    // The view of a table's counts goes where that table does.
    let holder = |id: ValueId| match whole.role(id) {
        Role::Table(table) if whole.tables[table].1.is_counts => whole.tables[table - 1].0,
        _ => id,
    };
    let mut holders = vec![None; stage_of_value.len()];
    for node in whole.nodes.iter().filter(|node| node.backward.is_none()) {
        let Some(stage) = node.layer.map(|layer| stage_of_layer[layer]) else { continue };
        stage_of_value[node.result.0] = stage;
        for id in node.inputs.iter().filter(|id| whole.param_kind(**id).is_some()) {
            let id = &holder(*id);
            let (first, user) = *holders[id.0].get_or_insert((stage, node.result));
            if first != stage {
                let [a, b] = [(first, user), (stage, node.result)].map(|(stage, user)| {
                    let layer = whole.name(user).split('@').next().unwrap_or_default();
                    format!("`{layer}` in stage {} ({})", stage + 1, devices[stage])
                });
                let kind = if let Role::Table(_) = whole.role(*id) { "table" } else { "parameter" };
                return Err(Error::config(format!(
                    "the {kind} `{}` is read by {a} and by {b}, but only one stage can hold it; list those layers next to each other on one device, or give one a {kind} of its own",
                    whole.name(*id)
                ))
                .at("layers"));
            }
            stage_of_value[id.0] = stage;
        }
    }

    whole
        .value_ids()
        .for_each(|id| stage_of_value[id.0] = stage_of_value[holder(whole.primal(id)).0]);
    Ok(())
}
