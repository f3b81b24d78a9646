//! Cutting a program into stages, one for each run of layers on a device.
//!
//! A stage is a program of its own, with the same value ids as the whole. What it receives stands in
//! as its slots, and its nodes keep their order, so a split step computes the same bits.

mod stage;

use std::sync::Arc;

use oxteam_base::{Error, Result};

pub(crate) use self::stage::RECEIVE;
use crate::program::Node;
use crate::{Devices, Plan, Program, Role, ValueId};

/// A program and its stages. One that is not split is its own only stage.
pub struct Partition {
    /// The program as it was given.
    pub whole: Arc<Program>,
    /// In the order of the forward pass.
    pub stages: Vec<StageProgram>,
    /// By value, the stage that makes or holds it.
    home: Vec<usize>,
    /// By cut, the values that go forward.
    crossing: Vec<Vec<ValueId>>,
}

/// A run of layers on one device, joined with their gradients.
pub struct StageProgram {
    /// As `trainer.device` or a layer names it.
    pub device: String,
    /// Its nodes, parameters and metrics.
    pub program: Arc<Program>,
}

/// What crosses the border between a stage and the next, for each batch.
#[derive(Clone, Default)]
pub struct Cut {
    /// Slots and layers.
    pub forward: Vec<ValueId>,
    /// Gradients.
    pub backward: Vec<ValueId>,
    /// Values of later stages on their way to the first, which dumps them.
    pub shown: Vec<ValueId>,
}

/// What a run reads after each step, apart from the loss and metrics.
#[derive(Clone, Copy, Default)]
pub struct Wanted<'a> {
    /// Whether it computes gradients.
    pub training: bool,
    /// In the first stage, now and then.
    pub kept: &'a [ValueId],
    /// In the first stage, always.
    pub shown: &'a [ValueId],
    /// In the stage that makes them.
    pub fetched: &'a [ValueId],
}

impl Partition {
    /// Layers that name no device are on `default_device`. Error keys are relative to `[model]`.
    pub fn new(whole: Arc<Program>, default_device: &str) -> Result<Self> {
        let (mut devices, mut stage_of_node) = (Vec::<String>::new(), Vec::new());
        for (given, end) in &whole.placements {
            let device = Devices::of_layer(given.as_deref(), default_device);
            if devices.last() != Some(&device) {
                devices.push(device);
            }
            stage_of_node.resize(*end, devices.len() - 1);
        }
        let mut home = vec![0; whole.values.len()];
        if devices.len() < 2 {
            let device = devices.pop().unwrap_or_else(|| default_device.to_owned());
            let stages = vec![StageProgram { device, program: Arc::clone(&whole) }];
            return Ok(Self { whole, stages, home, crossing: Vec::new() });
        }
        find_homes(&whole, &stage_of_node, &devices, &mut home)?;

        let mut last_use = home.clone();
        let forward = whole.nodes.iter().filter(|node| node.backward.is_none());
        let readers = forward.map(|node| (&node.inputs, home[node.result.0]));
        let metrics = whole.metrics.iter().map(|it| (&it.inputs, latest(&home, &it.inputs)));
        for (inputs, stage) in readers.chain(metrics) {
            inputs.iter().for_each(|id| last_use[id.0] = last_use[id.0].max(stage));
        }
        for (table, clicks) in
            whole.tables.iter().filter_map(|table| Some((table.value, table.clicks?)))
        {
            last_use[clicks] = last_use[clicks].max(home[table.0]);
        }
        let crosses = |cut: usize| {
            whole.value_ids().filter(|id| (home[id.0]..last_use[id.0]).contains(&cut)).collect()
        };
        let crossing = (0..devices.len() - 1).map(crosses).collect();
        let mut partition = Self { whole, stages: Vec::new(), home, crossing };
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
    pub fn home(&self, id: ValueId) -> usize {
        self.home[id.0]
    }

    /// The stage that measures a metric: the first to have all its inputs.
    pub fn home_of_metric(&self, metric: usize) -> usize {
        latest(&self.home, &self.whole.metrics[metric].inputs)
    }

    /// A stage, for messages.
    pub fn describe(&self, stage: usize) -> String {
        format!("stage {} ({})", stage + 1, self.stages[stage].device)
    }

    /// Each stage's plan. A stage sends back the gradients that the one before turns out to need.
    pub fn plans(&self, wanted: Wanted<'_>) -> Result<Vec<Arc<Plan>>> {
        let program = &self.whole;
        let travels = |id: &&ValueId| match program.role(**id) {
            Role::Param(_) | Role::Table(_) => false,
            Role::Gradient(_) => wanted.training,
            _ => true,
        };
        let mut guests: Vec<ValueId> =
            wanted.kept.iter().chain(wanted.shown).filter(travels).copied().collect();
        guests.sort_unstable();
        guests.dedup();

        let (mut plans, mut inlet) = (Vec::new(), None::<Cut>);
        for (index, stage) in self.stages.iter().enumerate() {
            let own = |ids: &[ValueId]| -> Vec<ValueId> {
                ids.iter().copied().filter(|id| self.home(*id) == index).collect()
            };
            let forward = self.crossing.get(index).cloned();
            let mut keep = [own(&guests), own(wanted.fetched)].concat();
            keep.extend(forward.iter().chain(inlet.iter().map(|cut| &cut.backward)).flatten());
            let shown = if index == 0 { own(wanted.shown) } else { Vec::new() };
            let on_gpus = stage.device.starts_with("cuda");
            let mut plan = Plan::checked(&stage.program, wanted.training, on_gpus, &keep, &shown)?;
            plan.outlet = forward.map(|forward| Cut {
                forward,
                backward: plan.received().map(|task| task.node.result).collect(),
                shown: guests.iter().copied().filter(|id| self.home(*id) > index).collect(),
            });
            plan.inlet = std::mem::replace(&mut inlet, plan.outlet.clone());
            plans.push(Arc::new(plan));
        }
        Ok(plans)
    }

    fn stage_of(&self, node: &Node) -> usize {
        self.home(node.backward.map_or(node.result, |backward| backward.output))
    }
}

fn latest(home: &[usize], ids: &[ValueId]) -> usize {
    ids.iter().map(|id| home[id.0]).max().unwrap_or(0)
}

/// Slots, and the casts that only metrics read, stay in the first stage.
fn find_homes(
    whole: &Program,
    stage_of_node: &[usize],
    devices: &[String],
    home: &mut [usize],
) -> Result<()> {
    let mut holders = vec![None; home.len()];
    for (node, stage) in whole.nodes.iter().zip(stage_of_node.iter().copied()) {
        home[node.result.0] = stage;
        for id in node.inputs.iter().filter(|id| whole.param_kind(**id).is_some()) {
            let id = &whole
                .tables
                .iter()
                .find(|it| it.value == *id)
                .and_then(|it| it.counts_of)
                .unwrap_or(*id);
            let (first, user) = *holders[id.0].get_or_insert((stage, node.result));
            if first != stage {
                let [a, b] = [(first, user), (stage, node.result)].map(|(stage, user)| {
                    let layer = whole.name(user).split('@').next().unwrap_or_default();
                    format!("`{layer}` in stage {} ({})", stage + 1, devices[stage])
                });
                return Err(Error::config(format!(
                    "the table `{}` is read by {a} and by {b}, but only one stage can hold it; list those layers next to each other on one device, or give one a table of its own",
                    whole.name(*id)
                ))
                .at("layers"));
            }
            home[id.0] = stage;
        }
    }
    for table in &whole.tables {
        home[table.value.0] = home[table.counts_of.unwrap_or(table.value).0];
    }
    whole.value_ids().for_each(|id| home[id.0] = home[whole.primal(id).0]);
    Ok(())
}
