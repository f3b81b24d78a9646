//! From a program to what a scope runs: the needed nodes, with names resolved to buffers.

mod buckets;
mod stages;

use std::ops::Range;
use std::sync::Arc;

use oxteam_base::{Error, Result, Slot, ValueType};

pub(crate) use self::buckets::Bucket;
pub use self::stages::{Cut, Wanted};
use crate::exec::RootScope;
use crate::graph::{Access, Location, Node, Program, Role, Semantics, ValueId};
use crate::params::WorkingSet;
use crate::passes::RECEIVE;

/// How many items a buffer holds in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    /// One per row of the batch.
    Rows,
    /// As many as this slot, parameter or pulled table has.
    Like(Location),
}

/// A node with its values located.
pub(crate) struct Task {
    pub node: Node,
    pub inputs: Vec<Location>,
    /// The forward output and its gradient, for a backward node.
    pub backward: Option<(Location, Location)>,
    pub buffer: usize,
    /// For an in-place op whose operand must survive, where to copy it from.
    pub copy_from: Option<Location>,
}

impl Task {
    /// Whether it is an embedding layer.
    pub fn looks_up(&self) -> bool {
        self.node.op.pooling().is_some()
    }
}

/// Some of a step's tasks. A stage waits for the next one between its forward and backward tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// Those that write values.
    Forward,
    /// Those that write gradients.
    Backward,
    /// All.
    Both,
}

/// A task, as a listing or a drawing of the plan shows it.
pub struct TaskView<'a> {
    /// The op's name, with `_grad` for its gradient.
    pub label: &'a str,
    /// The values that it reads.
    pub reads: Vec<ValueId>,
    /// The value that it writes or adds to.
    pub result: ValueId,
}

/// The nodes that one kind of run needs, and the buffers that they share.
pub struct Plan {
    pub(crate) program: Arc<Program>,
    pub(crate) training: bool,
    pub(crate) tasks: Vec<Task>,
    pub(crate) buffers: Vec<(ValueType, Extent)>,
    /// Where each value is after a step, if it is still there.
    pub(crate) readable: Vec<Option<Location>>,
    /// The values that the host reads after every step.
    pub(crate) shown: Vec<ValueId>,
    pub(crate) buckets: Vec<Bucket>,
    /// What crosses between this stage and the one before, if there is one.
    pub cut_before: Option<Cut>,
    /// What crosses between this stage and the next, if there is one.
    pub cut_after: Option<Cut>,
}

impl Plan {
    /// Plans a step for the scopes of `root`. After it, slots, layers, parameters and their
    /// gradients can be read, and so can the values in `keep`, which the host may ask for, and in
    /// `shown`, which it always will. Other gradients are skipped, or share their buffers.
    pub fn new(
        root: &RootScope,
        training: bool,
        keep: &[ValueId],
        shown: &[ValueId],
    ) -> Result<Arc<Self>> {
        Self::checked(&root.program, training, !root.gpus().is_empty(), keep, shown).map(Arc::new)
    }

    /// The limit on the length of all its gradients together.
    pub(crate) fn clips(&self) -> Option<f32> {
        self.program.clip_global_norm.filter(|_| self.training)
    }

    /// The buffers with the layers' gradients, without the statistics that running totals take.
    pub(crate) fn clipped_layer_gradients(&self) -> impl Iterator<Item = usize> {
        let trained = self
            .program
            .params
            .iter()
            .filter(|(_, it)| it.total_keeps.is_none() && it.optimizer.is_some());
        trained.filter_map(|(id, _)| self.gradient_buffer(*id))
    }

    pub(crate) fn checked(
        program: &Arc<Program>,
        training: bool,
        on_gpus: bool,
        keep: &[ValueId],
        shown: &[ValueId],
    ) -> Result<Self> {
        // On a GPU a table's kernels serve all its layers at once, before and after the other ops.
        let plan = Self::build(program, training, on_gpus, keep, shown);
        let lacks_kernel =
            |task: &&Task| on_gpus && !task.looks_up() && task.node.op.cuda().is_none();
        match plan.tasks.iter().find(lacks_kernel) {
            Some(task) => Err(Error::config(format!(
                "{} has no CUDA kernel; use built-in ops, or the CPU, if only for that layer",
                plan.describe(task)
            ))
            .at("trainer.device")),
            None => Ok(plan),
        }
    }

    fn build(
        program: &Arc<Program>,
        training: bool,
        fused_tables: bool,
        keep: &[ValueId],
        shown: &[ValueId],
    ) -> Self {
        let mut kept: Vec<bool> = program
            .value_ids()
            .map(|id| match (program.role(id), program.role(program.primal(id))) {
                (Role::Gradient(_), Role::Param(_)) => training,
                (Role::Gradient(_), Role::Table(_)) => training && !fused_tables,
                (role, _) => !matches!(role, Role::Gradient(_) | Role::Internal),
            })
            .collect();
        let is_fused =
            |node: &Node| fused_tables && node.backward.is_none() && node.op.pooling().is_some();
        let merged = program
            .nodes
            .iter()
            .filter(|node| is_fused(node))
            .filter_map(|node| program.values[node.result.0].gradient);
        let measured = program.metrics.iter().flat_map(|metric| &metric.inputs);
        for id in keep.iter().chain(shown).chain(measured).copied().chain(merged) {
            kept[id.0] |= training || !matches!(program.role(id), Role::Gradient(_));
        }

        let mut needed = kept.clone();
        let mut last_use = vec![None; kept.len()];
        let mut nodes = Vec::new();
        for (index, node) in program.nodes.iter().enumerate().rev() {
            if needed[node.result.0] {
                for id in reads(node) {
                    needed[id.0] = true;
                    last_use[id.0].get_or_insert(index);
                }
                nodes.push((index, node));
            }
        }

        let mut plan = Self {
            program: Arc::clone(program),
            training,
            tasks: Vec::new(),
            buffers: Vec::new(),
            readable: Vec::new(),
            shown: shown.to_vec(),
            buckets: Vec::new(),
            cut_before: None,
            cut_after: None,
        };
        let mut locations: Vec<Option<Location>> =
            program.value_ids().map(|id| fixed_location(program, id)).collect();
        let mut free: Vec<usize> = Vec::new();
        for (index, node) in nodes.into_iter().rev() {
            let at = |id: ValueId| locations[id.0].expect("a node comes after those that it reads");
            let dying = |id: &ValueId| !kept[id.0] && last_use[id.0] == Some(index);
            let operand = (node.op.access() == Access::InPlace)
                .then(|| node.backward.map_or(node.inputs[0], |b| b.output_gradient));
            let buffer = match (locations[node.result.0], operand.filter(dying).map(at)) {
                (Some(Location::Buffer(written)), _) | (_, Some(Location::Buffer(written))) => {
                    written
                }
                _ if is_fused(node) => plan.allocate(node.result, &mut Vec::new()),
                _ => plan.allocate(node.result, &mut free),
            };
            for id in reads(node).filter(dying) {
                if let Location::Buffer(dead) = at(id)
                    && dead != buffer
                    && !free.contains(&dead)
                {
                    free.push(dead);
                }
            }
            plan.tasks.push(Task {
                node: node.clone(),
                inputs: node.inputs.iter().copied().map(at).collect(),
                backward: node
                    .backward
                    .map(|backward| (at(backward.output), at(backward.output_gradient))),
                buffer,
                copy_from: operand.map(at).filter(|from| *from != Location::Buffer(buffer)),
            });
            locations[node.result.0] = Some(Location::Buffer(buffer));
        }
        plan.readable = locations
            .into_iter()
            .zip(kept)
            .map(|(location, kept)| if kept { location } else { None })
            .collect();
        plan.buckets = plan.find_buckets();
        plan
    }

    /// The program that it runs.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Whether it computes gradients.
    pub fn is_training(&self) -> bool {
        self.training
    }

    /// Each kernel call of a step, as its op and the value that it writes.
    pub fn task_names(&self) -> impl Iterator<Item = (&str, &str)> {
        self.tasks
            .iter()
            .map(|task| (task.node.label.as_str(), self.program.name(task.node.result)))
    }

    /// The kernel calls in a direction, without the tasks that only receive a gradient.
    pub fn view(&self, direction: Direction) -> impl Iterator<Item = TaskView<'_>> {
        self.tasks[self.range_of(direction)].iter().filter(|task| !self.receives(task)).map(
            |task| {
                let Node { label, result, .. } = &task.node;
                TaskView { label, reads: reads(&task.node).collect(), result: *result }
            },
        )
    }

    pub(crate) fn range_of(&self, direction: Direction) -> Range<usize> {
        let is_forward = |task: &Task| self.program.primal(task.node.result) == task.node.result;
        match direction {
            Direction::Forward => 0..self.tasks.partition_point(is_forward),
            Direction::Backward => self.tasks.partition_point(is_forward)..self.tasks.len(),
            Direction::Both => 0..self.tasks.len(),
        }
    }

    /// The tasks that stand for gradients from the next stage.
    pub(crate) fn received(&self) -> impl Iterator<Item = &Task> {
        self.tasks[self.range_of(Direction::Backward)].iter().take_while(|task| self.receives(task))
    }

    /// Whether a task is a ReLU, or its gradient, that the task before can do in passing on the CPU.
    pub(crate) fn is_fused_relu(&self, index: usize) -> bool {
        let [.., before, task] = &self.tasks[..=index] else { return false };
        let adds = |task: &Task| task.node.backward.map(|backward| backward.accumulate);
        before.node.op.applies_epilogue()
            && matches!(task.node.op.semantics(), Some(Semantics::Relu))
            && matches!((adds(before), adds(task)), (None, None) | (Some(false), Some(false)))
            && (task.buffer, task.copy_from) == (before.buffer, None)
    }

    fn receives(&self, task: &Task) -> bool {
        task.node.inputs.is_empty() && task.node.label == RECEIVE
    }

    /// Where the gradient of `id` is after a step, if the plan computes it.
    pub(crate) fn gradient_buffer(&self, id: ValueId) -> Option<usize> {
        self.readable[self.program.values[id.0].gradient?.0]?.buffer()
    }

    /// Whether a step changes the table of this number.
    pub(crate) fn trains(&self, table: usize) -> bool {
        self.training && self.program.is_trained(self.program.tables[table].0)
    }

    /// An empty working set for each table.
    pub(crate) fn working_sets(&self) -> Vec<WorkingSet> {
        let slots = self.program.slots.len();
        self.program
            .tables
            .iter()
            .map(|(_, table)| WorkingSet::new(table.desc.dim, slots))
            .collect()
    }

    /// Where a value is after a step. The plan must have been told to keep it.
    pub(crate) fn location(&self, id: ValueId) -> Location {
        self.readable[id.0].expect("the plan was told to keep it")
    }

    /// A task, for messages.
    pub(crate) fn describe(&self, task: &Task) -> String {
        format!("op `{}` of `{}`", task.node.label, self.program.name(task.node.result))
    }

    /// A free buffer is reused only for a value of the same type, so that none is resized in a step.
    fn allocate(&mut self, id: ValueId, free: &mut Vec<usize>) -> usize {
        let program = &self.program;
        let value_type = program.value_type(id);
        // A later stage may lack the slot whose lengths the value has, but then it has received
        // another value with those lengths.
        let has_runs = |slot: &Slot| slot.value_type.runs_of() == value_type.runs_of();
        let like = match program.role(program.primal(id)) {
            Role::Param(_) | Role::Table(_) => fixed_location(program, program.primal(id)),
            _ if !value_type.is_variable_length() => None,
            _ => program.slots.iter().position(has_runs).map(Location::Slot),
        };
        let wanted = (value_type.clone(), like.map_or(Extent::Rows, Extent::Like));
        match free.iter().rposition(|buffer| self.buffers[*buffer] == wanted) {
            Some(found) => free.remove(found),
            None => {
                self.buffers.push(wanted);
                self.buffers.len() - 1
            }
        }
    }
}

fn fixed_location(program: &Program, id: ValueId) -> Option<Location> {
    match program.role(id) {
        Role::Slot(slot) => Some(Location::Slot(slot)),
        Role::Param(param) => Some(Location::Param(param)),
        Role::Table(table) => Some(Location::Table(table)),
        _ => None,
    }
}

/// The values that must be intact when `node` runs.
fn reads(node: &Node) -> impl Iterator<Item = ValueId> {
    let access = node.op.access();
    let inputs =
        if node.backward.is_some() && access == Access::InPlace { &[] } else { &node.inputs[..] };
    let output = match access {
        Access::Any | Access::InPlace => node.backward.map(|it| it.output),
        _ => None,
    };
    inputs
        .iter()
        .copied()
        .chain(output)
        .chain(node.backward.map(|backward| backward.output_gradient))
}
