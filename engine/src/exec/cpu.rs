//! A worker's step on the CPU, whose phases run as they are called.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxteam_base::{Batch, Error, ErrorKind, Result, Tensor};

use crate::device::matmul::Epilogue;
use crate::device::simd::add_to;
use crate::exec::{
    Backend, Direction, Extent, Gradients, OnBucket, Parameters, Plan, Stats, Task, first_lock,
};
use crate::graph::{Access, Location, Scratch, Step, ValueId, Values};
use crate::params::{HostDense, TableGradient, WorkingSet};

pub(super) struct CpuScope {
    params: Arc<Parameters>,
    plan: Arc<Plan>,
    values: Values,
    loss: Option<f64>,
    first_lock: usize,
    scratch: Scratch,
    /// For each task, whether it is a ReLU or its gradient that the task before does in passing.
    is_fused: Vec<bool>,
    /// One contribution to a gradient that has several.
    partial: Vec<f32>,
}

impl CpuScope {
    pub fn new(params: &Arc<Parameters>, plan: &Arc<Plan>, worker: usize) -> Self {
        let values = Values {
            batch: Batch::new(&plan.program.slots),
            tables: plan.working_sets(),
            params: params.dense.on_host().iter().map(HostDense::replica).collect(),
            buffers: plan.buffers.iter().map(|(value_type, _)| Tensor::empty(value_type)).collect(),
        };
        Self {
            params: Arc::clone(params),
            plan: Arc::clone(plan),
            values,
            loss: None,
            first_lock: first_lock(worker),
            scratch: Scratch::new(params.precision),
            is_fused: (0..plan.tasks.len()).map(|index| plan.is_fused_relu(index)).collect(),
            partial: Vec::new(),
        }
    }

    fn run_task(&mut self, index: usize) -> Result<()> {
        let Self { plan, values, scratch, is_fused, partial, .. } = self;
        let (task, relu) =
            (&plan.tasks[index], plan.tasks.get(index + 1).filter(|_| is_fused[index + 1]));
        let mut result = std::mem::take(&mut values.buffers[task.buffer]);
        let outcome = fit(&mut result, plan.buffers[task.buffer].1, values).and_then(|()| {
            let epilogue = match relu.map(|relu| relu.backward) {
                None => Epilogue::None,
                Some(None) => Epilogue::Relu,
                Some(Some((y, _))) => Epilogue::ReluGradient(values.at(y).floats()),
            };
            let (inputs, backward, training) = (&task.inputs, task.backward, plan.training);
            let step = Step { values, inputs, backward, scratch, training, epilogue };
            run(task, step, result.floats_mut(), partial)
        });
        values.buffers[task.buffer] = result;
        outcome.map_err(|error| error.context(plan.describe(task)))
    }
}

impl Backend for CpuScope {
    fn batch(&self) -> &Batch {
        &self.values.batch
    }

    fn next_batch(&mut self) -> Result<&mut Batch> {
        Ok(&mut self.values.batch)
    }

    fn value(&self, location: Location) -> &Tensor {
        self.values.at(location)
    }

    fn working_sets(&mut self) -> (&Batch, &mut [WorkingSet]) {
        (&self.values.batch, &mut self.values.tables)
    }

    fn pull(&mut self) -> Result<()> {
        let Values { batch, tables, params: replicas, .. } = &mut self.values;
        self.params.pull_batch(&self.plan, batch, tables, self.first_lock)?;
        for (dense, replica) in self.params.dense.on_host().iter().zip(replicas) {
            dense.refresh(replica);
        }
        Ok(())
    }

    fn compute(
        &mut self,
        direction: Direction,
        mut times: Option<&mut [Duration]>,
        mut on_bucket: Option<&mut OnBucket<'_>>,
    ) -> Result<()> {
        let mut next_bucket = 0;
        for index in self.plan.range_of(direction) {
            let started = times.is_some().then(Instant::now);
            if !self.is_fused[index] {
                self.run_task(index)?;
            }
            if let (Some(times), Some(started)) = (&mut times, started) {
                times[index] += started.elapsed();
            }
            if let Some(ready) = &mut on_bucket
                && let Some(bucket) = self.plan.buckets.get(next_bucket)
                && bucket.complete_after == index
            {
                ready(next_bucket, self.read_bucket(bucket)?)?;
                next_bucket += 1;
            }
        }
        Ok(())
    }

    fn clip(&mut self, limit: f32) -> Result<()> {
        let (plan, buffers) = (&self.plan, &mut self.values.buffers);
        let tables =
            plan.program.tables.iter().enumerate().filter(|(table, _)| plan.trains(*table));
        let all = || {
            plan.clipped_layer_gradients()
                .chain(tables.clone().filter_map(|(_, (id, _))| plan.gradient_buffer(*id)))
        };
        let norm =
            all().map(|buffer| sum_of_squares(buffers[buffer].floats())).sum::<f64>().sqrt() as f32;
        if norm > limit {
            let factor = limit / norm;
            all().for_each(|buffer| {
                buffers[buffer].floats_mut().iter_mut().for_each(|g| *g *= factor)
            });
        }
        Ok(())
    }

    fn fill(&mut self, buffer: usize, floats: &[f32]) -> Result<()> {
        floats.clone_into(self.values.buffers[buffer].floats_mut());
        Ok(())
    }

    fn measure(&mut self, stats: &mut Stats) -> Result<()> {
        let value = |id: ValueId| self.values.at(self.plan.location(id));
        self.loss = stats.record(self.plan.program(), value);
        Ok(())
    }

    fn loss(&mut self) -> Result<Option<f64>> {
        Ok(self.loss)
    }

    /// It also refreshes this scope's dense weights from the result.
    fn apply(&mut self, group_size: usize) -> Result<()> {
        let Self { params, plan, values, first_lock, .. } = self;
        if !plan.training {
            return Ok(());
        }
        let info = params.next_update(1, values.batch.rows());
        for (index, (table, set)) in params.tables.iter().zip(&mut values.tables).enumerate() {
            if let Some(buffer) = plan.gradient_buffer(plan.program.tables[index].0) {
                table.apply(info, set, values.buffers[buffer].floats_mut(), *first_lock)?;
            }
        }
        for (index, (dense, replica)) in
            params.dense.on_host().iter().zip(&mut values.params).enumerate()
        {
            if let Some(buffer) = plan.gradient_buffer(plan.program.params[index].0) {
                dense.apply(
                    info,
                    group_size,
                    values.buffers[buffer].floats(),
                    replica,
                    *first_lock,
                );
            }
        }
        Ok(())
    }

    fn export_dense(&mut self, out: &mut Gradients) -> Result<()> {
        for (bucket, to) in self.plan.buckets.iter().zip(&mut out.dense) {
            self.append_bucket(bucket, to)?;
        }
        Ok(())
    }

    fn export_table(&mut self, table: usize, out: &mut TableGradient) -> Result<()> {
        if let Some(buffer) = self.plan.gradient_buffer(self.plan.program.tables[table].0) {
            std::mem::swap(&mut out.values, self.values.buffers[buffer].floats_mut());
        }
        out.locate(&self.values.tables[table], &self.params.tables[table]);
        Ok(())
    }
}

/// Its lanes are summed apart, so that it vectorises and gives the same bits on any processor.
fn sum_of_squares(values: &[f32]) -> f64 {
    let ((groups, rest), mut sums) = (values.as_chunks::<16>(), [0.0; 16]);
    let mut add =
        |group: &[f32]| sums.iter_mut().zip(group).for_each(|(sum, g)| *sum += f64::from(g * g));
    groups.iter().for_each(|group| add(group));
    add(rest);
    sums.iter().sum()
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
