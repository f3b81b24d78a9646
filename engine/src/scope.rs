//! A worker's scope, and the three phases of its step: pull, compute and apply.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use oxteam_base::{Batch, Error, ErrorKind, Result, Tensor, names};

use crate::dense::Replica;
use crate::op::{Access, Scratch};
use crate::plan::{Extent, Location, Task};
use crate::simd::{add_to, zip_row};
use crate::table::WorkingSet;
use crate::{Plan, Role, RootScope, Step, ValueId};

/// Everything that kernels read.
pub(crate) struct Values {
    pub batch: Batch,
    pub tables: Vec<WorkingSet>,
    params: Vec<Replica>,
    buffers: Vec<Tensor>,
}

impl Values {
    #[inline]
    pub fn at(&self, location: Location) -> &Tensor {
        match location {
            Location::Slot(slot) => &self.batch.columns[slot],
            Location::Param(param) => &self.params[param].tensor,
            Location::Table(table) => &self.tables[table].rows,
            Location::Buffer(buffer) => &self.buffers[buffer],
        }
    }
}

/// One worker's values: its last batch, activations and gradients. Its parent is the root scope.
pub struct Scope {
    root: Arc<RootScope>,
    plan: Arc<Plan>,
    values: Values,
    /// Where this worker starts among stripes and chunks, so that workers do not queue up.
    turn: usize,
    scratch: Scratch,
    /// One contribution to a gradient that has several.
    partial: Vec<f32>,
}

/// The gradients of one batch, apart from their scope.
#[derive(Default)]
pub struct Gradients {
    rows: usize,
    dense: Vec<Vec<f32>>,
    /// Each table's distinct ids, and their gradients.
    tables: Vec<(Vec<u64>, Vec<f32>)>,
}

impl Scope {
    /// A copy of a slot, layer or gradient of the last batch, or else of a root scope's parameter.
    ///
    /// The gradient of a slot or layer is there only if `trainer.keep`, `trainer.fetch` or the
    /// dump names it.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let program = self.plan.program();
        let Some(id) = program.find(name) else {
            let known = names::suggest(name, program.value_ids().map(|id| program.name(id)));
            return Err(Error::config(format!("no value is named `{name}`; {known}")));
        };
        let missing = match (program.role(id), program.role(program.primal(id))) {
            (Role::Param(_) | Role::Table(_), _) => return self.root.get(name),
            (_, Role::Table(_)) => {
                "covers only the batch's rows; read the gradient of the embedding layer"
            }
            (Role::Gradient(_), _) if !self.plan.training => {
                "is not computed in a forward-only run"
            }
            _ if self.plan.readable[id.0].is_some() => return Ok(self.value(id).clone()),
            _ => "is not kept after a step; list it in trainer.keep",
        };
        Err(Error::config(format!("`{name}` {missing}")))
    }

    /// The parameters that all workers share.
    pub fn root(&self) -> &RootScope {
        &self.root
    }

    /// The number of rows in the last batch.
    pub fn rows(&self) -> usize {
        self.values.batch.rows()
    }

    /// The instance id of a row of the last batch; empty if there is none.
    pub fn ins_id(&self, row: usize) -> &[u8] {
        self.values.batch.ins_ids.get(row)
    }
}

/// For the workers crate.
#[doc(hidden)]
impl Scope {
    pub fn new(root: &Arc<RootScope>, plan: &Arc<Plan>, worker: usize) -> Self {
        let program = plan.program();
        let values = Values {
            batch: Batch::new(&program.slots),
            tables: program
                .tables
                .iter()
                .map(|table| WorkingSet::new(table.desc.dim, program.slots.len()))
                .collect(),
            params: root.dense.iter().map(|dense| dense.replica()).collect(),
            buffers: plan.buffers.iter().map(|(value_type, _)| Tensor::empty(value_type)).collect(),
        };
        let (root, plan) = (Arc::clone(root), Arc::clone(plan));
        Self {
            root,
            plan,
            values,
            turn: worker * 13,
            scratch: Scratch::default(),
            partial: Vec::new(),
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn batch(&self) -> &Batch {
        &self.values.batch
    }

    /// Where a reader puts the next batch.
    pub fn batch_mut(&mut self) -> &mut Batch {
        &mut self.values.batch
    }

    /// A value that the plan keeps.
    #[inline]
    pub fn value(&self, id: ValueId) -> &Tensor {
        self.values.at(self.plan.readable[id.0].expect("the plan was told to keep it"))
    }

    /// Copies what the batch needs from the root scope: dense weights and table rows.
    pub fn pull(&mut self) -> Result<()> {
        let program = self.plan.program();
        for ((table, spec), set) in
            self.root.tables.iter().zip(&program.tables).zip(&mut self.values.tables)
        {
            set.gather(spec, &program.slots, &self.values.batch);
            table.pull(set, self.plan.gradient_buffer(spec.value).is_some(), self.turn)?;
        }
        self.root
            .dense
            .iter()
            .zip(&mut self.values.params)
            .for_each(|(dense, replica)| dense.refresh(replica));
        Ok(())
    }

    /// Runs the plan, touching nothing shared. Each task's time is added to `times`, if given.
    pub fn compute(&mut self, mut times: Option<&mut [Duration]>) -> Result<()> {
        let Self { plan, values, scratch, partial, .. } = self;
        for (index, task) in plan.tasks.iter().enumerate() {
            let started = times.is_some().then(Instant::now);
            let mut result = std::mem::take(&mut values.buffers[task.buffer]);
            let outcome = fit(&mut result, plan.buffers[task.buffer].1, values).and_then(|()| {
                let step = Step { values, inputs: &task.inputs, backward: task.backward, scratch };
                run(task, step, result.floats_mut(), partial)
            });
            values.buffers[task.buffer] = result;
            outcome.map_err(|error| {
                error.context(format!(
                    "op `{}` of `{}`",
                    task.node.label,
                    plan.program.name(task.node.result)
                ))
            })?;
            if let (Some(times), Some(started)) = (&mut times, started) {
                times[index] += started.elapsed();
            }
        }
        Ok(())
    }

    /// Updates the root scope from the gradients, and this scope's dense weights from the result.
    pub fn apply(&mut self) -> Result<()> {
        let Self { root, plan, values, turn, .. } = self;
        let (true, Some(optimizer)) = (plan.training, &root.optimizer) else { return Ok(()) };
        let step = root.steps.fetch_add(1, Ordering::Relaxed) + 1;
        for ((table, spec), set) in
            root.tables.iter().zip(&plan.program.tables).zip(&mut values.tables)
        {
            if let Some(buffer) = plan.gradient_buffer(spec.value) {
                table.apply(optimizer, step, set, values.buffers[buffer].floats_mut(), *turn)?;
            }
        }
        for ((dense, (id, _)), replica) in
            root.dense.iter().zip(&plan.program.params).zip(&mut values.params)
        {
            if let Some(buffer) = plan.gradient_buffer(*id) {
                dense.apply(optimizer, step, values.buffers[buffer].floats(), replica, *turn);
            }
        }
        Ok(())
    }

    /// Copies the batch's gradients out, for an update that several batches make together.
    pub fn export_gradients(&self, out: &mut Gradients) {
        let Self { plan, values, .. } = self;
        let copy = |id: ValueId, to: &mut Vec<f32>| {
            to.clear();
            to.extend(
                plan.gradient_buffer(id).map_or(&[][..], |buffer| values.buffers[buffer].floats()),
            );
        };
        out.rows = self.rows();
        out.dense.resize_with(plan.program.params.len(), Vec::new);
        out.tables.resize_with(plan.program.tables.len(), Default::default);
        plan.program.params.iter().zip(&mut out.dense).for_each(|((id, _), to)| copy(*id, to));
        for ((spec, set), (ids, to)) in
            plan.program.tables.iter().zip(&values.tables).zip(&mut out.tables)
        {
            ids.clear();
            ids.extend(set.distinct.ids());
            copy(spec.value, to);
        }
    }

    /// Applies the row-weighted mean of `parts`, summed in their order, as one update.
    /// This scope's gradients of parameters become that mean.
    pub fn apply_mean(&mut self, parts: &[&Gradients]) -> Result<()> {
        let Self { root, plan, values, turn, .. } = self;
        let total: usize = parts.iter().map(|part| part.rows).sum();
        if total == 0 {
            return Ok(());
        }
        let weighted = || {
            parts
                .iter()
                .filter(|part| part.rows > 0)
                .map(|part| (part, part.rows as f32 / total as f32))
        };
        for (param, (id, spec)) in plan.program.params.iter().enumerate() {
            let Some(buffer) = plan.gradient_buffer(*id) else { continue };
            let sum = zeroed(&mut values.buffers[buffer], spec.shape.iter().product());
            weighted().for_each(|(part, weight)| {
                zip_row(sum, &part.dense[param], |sum, g| sum + weight * g)
            });
        }
        for (table, (spec, set)) in plan.program.tables.iter().zip(&mut values.tables).enumerate() {
            let Some(buffer) = plan.gradient_buffer(spec.value) else { continue };
            set.distinct.reset(weighted().map(|(part, _)| part.tables[table].0.len()).sum());
            weighted()
                .for_each(|(part, _)| _ = set.distinct.add(part.tables[table].0.iter().copied()));
            let dim = spec.desc.dim;
            let sum = zeroed(&mut values.buffers[buffer], set.distinct.ids().len() * dim);
            let rows = weighted().flat_map(|(part, weight)| {
                part.tables[table].1.chunks(dim).map(move |row| (row, weight))
            });
            for (position, (row, weight)) in set.distinct.positions().iter().zip(rows) {
                zip_row(&mut sum[*position as usize * dim..][..dim], row, |sum, g| {
                    sum + weight * g
                });
            }
            root.tables[table].pull(set, true, *turn)?;
        }
        self.apply()
    }
}

fn zeroed(buffer: &mut Tensor, len: usize) -> &mut [f32] {
    let floats = buffer.floats_mut();
    floats.clear();
    floats.resize(len, 0.0);
    floats
}

/// Gives a buffer this step's size and, if it is variable-length, its run lengths.
fn fit(buffer: &mut Tensor, extent: Extent, values: &Values) -> Result<()> {
    let items = match extent {
        Extent::Rows => values.batch.rows(),
        Extent::Like(location) => {
            let like = values.at(location);
            buffer.offsets_mut().clear();
            buffer.offsets_mut().extend(like.offsets().unwrap_or_default());
            like.items()
        }
    };
    let (len, floats) = (items * buffer.width(), buffer.floats_mut());
    floats.try_reserve(len.saturating_sub(floats.len())).map_err(|_| {
        Error::new(
            ErrorKind::Io,
            format!("cannot allocate {:.1} GB; lower dataset.batch_size", 4e-9 * len as f64),
        )
    })?;
    floats.resize(len, 0.0);
    Ok(())
}

fn run(task: &Task, mut step: Step<'_>, result: &mut [f32], partial: &mut Vec<f32>) -> Result<()> {
    let (op, backward) = (&task.node.op, task.node.backward);
    let mut call = |result: &mut [f32]| {
        if let Some(operand) = task.copy_from {
            result.copy_from_slice(step.values.at(operand).floats());
        }
        match backward {
            Some(backward) => op.backward(&mut step, backward.input, result),
            None => op.forward(&mut step, result),
        }
    };
    match (backward.map(|backward| backward.accumulate), op.access()) {
        (Some(false), Access::Scatter) => {
            result.fill(0.0);
            call(result)
        }
        (Some(true), access) if access != Access::Scatter => {
            if partial.len() < result.len() {
                partial.resize(result.len(), 0.0);
            }
            call(&mut partial[..result.len()])?;
            add_to(result, partial);
            Ok(())
        }
        _ => call(result),
    }
}
