//! Queueing a plan's ops, one by one or as a CUDA graph.

use std::time::Duration;

use oxteam_base::Result;

use super::frame::Frame;
use crate::device::cuda::{Epilogue, Event, Queue, View};
use crate::exec::{CudaScope, Direction, Plan, Task};
use crate::graph::{Access, CudaOp, Launch, Workspace};

impl CudaScope {
    /// Queues all ops. Once a frame has had the same addresses and shapes twice in a row, they are
    /// captured as a graph, which later batches like them replay.
    pub(super) fn queue_step(&mut self) -> Result<()> {
        let direction = Direction::Both;
        let frame = &mut self.frames[self.current];
        let [signature, previous] = &mut frame.signatures;
        std::mem::swap(signature, previous);
        signature.clear();
        let views = frame.views.slots.iter().chain(&frame.views.buffers);
        signature.extend(
            views
                .flat_map(|view| [view.address, view.len as u64, view.offsets])
                .chain(self.workspace.addresses())
                .chain([frame.batch.rows() as u64]),
        );
        let repeats = signature == previous;
        if frame.graph.as_ref().is_none_or(|(_, captured)| captured != signature) {
            let needs_the_host =
                |task: &Task| task.node.op.cuda().is_some_and(CudaOp::needs_the_host);
            if !repeats
                || self.captures_left == 0
                || self.plan.tasks.iter().all(Task::looks_up)
                || self.plan.tasks.iter().any(needs_the_host)
            {
                return self.queue_tasks(direction, false);
            }
            let Self { queue, frames, current, workspace, plan, .. } = self;
            let frame = &mut frames[*current];
            match queue
                .stream
                .capture(|| queue_tasks(plan, direction, frame, queue, workspace, &[]))
            {
                Ok(graph) => frame.graph = Some((graph, frame.signatures[0].clone())),
                // Other code in the process can break a capture. Any other error now comes again.
                Err(error) => {
                    self.queue_tasks(direction, false)?;
                    self.captures_left -= 1;
                    if self.captures_left == 0 {
                        tracing::warn!(
                            "a worker goes on without CUDA graphs, which is slower: {error}"
                        );
                    }
                    return Ok(());
                }
            }
        }
        self.frames[self.current]
            .graph
            .iter()
            .try_for_each(|(graph, _)| self.queue.stream.replay(graph))
    }

    pub(super) fn compute_timed(
        &mut self,
        direction: Direction,
        times: &mut [Duration],
    ) -> Result<()> {
        while self.timers.len() <= times.len() {
            self.timers.push(Event::timed(&self.queue.gpu.context)?);
        }
        self.queue_tasks(direction, true)?;
        self.queue.stream.synchronize()?;
        for index in
            self.plan.range_of(direction).filter(|index| !self.plan.tasks[*index].looks_up())
        {
            times[index] += self.timers[index + 1].since(&self.timers[index])?;
        }
        Ok(())
    }

    pub(super) fn queue_tasks(&mut self, direction: Direction, timed: bool) -> Result<()> {
        let (frame, timers) =
            (&self.frames[self.current], if timed { &self.timers[..] } else { &[] });
        queue_tasks(&self.plan, direction, frame, &self.queue, &mut self.workspace, timers)
    }
}

/// If there are `timers`, each task's is recorded before it.
fn queue_tasks(
    plan: &Plan,
    direction: Direction,
    frame: &Frame,
    queue: &Queue,
    workspace: &mut Workspace,
    timers: &[Event],
) -> Result<()> {
    let range = plan.range_of(direction);
    let record_time = |index: usize| timers.get(index).map_or(Ok(()), |it| queue.stream.record(it));
    // Unlike the CPU, cuBLASLt cannot take a gradient back through a ReLU from its output alone.
    let is_fused = |index: usize| {
        plan.tasks
            .get(index)
            .is_some_and(|task| task.backward.is_none() && plan.is_fused_relu(index))
    };
    workspace.products.forget_all();
    for (index, task) in range.clone().zip(&plan.tasks[range.clone()]) {
        record_time(index)?;
        if is_fused(index) {
            continue;
        }
        let step = Launch {
            queue,
            workspace,
            views: &frame.views,
            inputs: &task.inputs,
            backward: task.backward,
            batch: frame.batch.number,
            rows: frame.batch.rows(),
            training: plan.training,
            epilogue: Epilogue { relu: is_fused(index + 1), ..Epilogue::default() },
        };
        queue_task(task, step, frame.partial)
            .map_err(|error| error.context(plan.describe(task)))?;
        let result = frame.views.buffers[task.buffer];
        workspace.products.forget(result.address, 4 * result.len);
    }
    record_time(range.end)
}

/// Embedding layers have no kernels of their own: the table's gather has done their work.
fn queue_task(task: &Task, mut step: Launch<'_>, partial: u64) -> Result<()> {
    let Some(op) = task.node.op.cuda() else { return Ok(()) };
    let (result, access) = (step.views.buffers[task.buffer], task.node.op.access());
    let accumulate = task.node.backward.map(|backward| backward.accumulate);
    let is_of_first = task.node.backward.is_some_and(|backward| backward.input == 0);
    step.epilogue.accumulates =
        accumulate == Some(true) && is_of_first && task.node.op.applies_epilogue();
    let separate =
        accumulate == Some(true) && access != Access::Scatter && !step.epilogue.accumulates;
    let target = if separate { View { address: partial, ..result } } else { result };
    if let Some(operand) = task.copy_from {
        step.copy(target, step.views.at(operand))?;
    }
    if accumulate == Some(false) && access == Access::Scatter {
        step.fill(target, 0.0)?;
    }
    match task.node.backward {
        Some(backward) => op.launch_backward(&mut step, backward.input, target)?,
        None => op.launch_forward(&mut step, target)?,
    }
    if separate { step.add_to(result, target) } else { Ok(()) }
}
