//! Queueing a plan's ops, one by one or as a CUDA graph.

use std::time::Duration;

use oxteam_base::Result;

use crate::device::cuda::{Event, View};
use crate::exec::{CudaScope, Direction, Task};
use crate::graph::{Access, CudaOp, Launch};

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
                .chain(self.workspace.addresses()),
        );
        let repeats = signature == previous;
        if frame.graph.as_ref().is_none_or(|(_, captured)| captured != signature) {
            let needs_the_host =
                |task: &Task| task.node.op.cuda().is_some_and(CudaOp::needs_the_host);
            if !repeats
                || self.plan.tasks.iter().all(Task::looks_up)
                || self.plan.tasks.iter().any(needs_the_host)
            {
                return self.queue_tasks(direction, false);
            }
            self.queue.stream.begin_capture()?;
            let (queued, graph) =
                (self.queue_tasks(direction, false), self.queue.stream.end_capture());
            let frame = &mut self.frames[self.current];
            frame.graph = Some((queued.and(graph)?, frame.signatures[0].clone()));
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
        let range = self.plan.range_of(direction);
        let (frame, queue) = (&self.frames[self.current], &self.queue);
        let record_time =
            |index: usize| if timed { queue.stream.record(&self.timers[index]) } else { Ok(()) };
        for (index, task) in range.clone().zip(&self.plan.tasks[range.clone()]) {
            record_time(index)?;
            let step = Launch {
                queue,
                workspace: &mut self.workspace,
                views: &frame.views,
                inputs: &task.inputs,
                backward: task.backward,
                batch: frame.batch.number,
                training: self.plan.training,
            };
            queue_task(task, step, frame.partial)
                .map_err(|error| error.context(self.plan.describe(task)))?;
        }
        record_time(range.end)
    }
}

/// Embedding layers have no kernels of their own: the table's gather has done their work.
fn queue_task(task: &Task, mut step: Launch<'_>, partial: u64) -> Result<()> {
    let Some(op) = task.node.op.cuda() else { return Ok(()) };
    let (result, access) = (step.views.buffers[task.buffer], task.node.op.access());
    let accumulate = task.node.backward.map(|backward| backward.accumulate);
    let separate = accumulate == Some(true) && access != Access::Scatter;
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
