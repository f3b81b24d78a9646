//! The program of one stage.

use std::sync::Arc;

use oxteam_base::{Result, Slot};

use super::Partition;
use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, Node, Op, Program, Role, Step, ValueId};

/// The label of the node that stands for a gradient from the next stage.
pub(crate) const RECEIVE: &str = "recv";

impl Partition {
    pub(super) fn program_of(&self, stage: usize) -> Program {
        let (whole, is_own) = (&*self.whole, |id: ValueId| self.stage_of(id) == stage);
        let mut program = whole.clone();
        for id in whole.value_ids().filter(|id| !is_own(*id) && whole.primal(*id) == *id) {
            program.values[id.0].role = Role::Remote(self.stage_of(id));
        }
        if let Some(cut) = stage.checked_sub(1) {
            self.receive_as_slots(&mut program, &self.crossing[cut]);
        }
        program.params.retain(|(id, _)| is_own(*id));
        for (index, (id, _)) in program.params.iter().enumerate() {
            program.values[id.0].role = Role::Param(index);
        }
        program.tables.retain(|(id, _)| is_own(*id));
        for (index, (id, table)) in program.tables.iter_mut().enumerate() {
            program.values[id.0].role = Role::Table(index);
            for slot in table.slots.iter_mut().chain(&mut table.clicks) {
                // Slots are the first values of the whole, in their order.
                if let Role::Slot(own) = program.values[*slot].role {
                    *slot = own;
                }
            }
        }
        // Every stage lists every metric, so that the stages' statistics can be merged.
        for (index, metric) in program.metrics.iter_mut().enumerate() {
            if self.stage_of_metric(index) != stage {
                metric.inputs.clear();
            }
        }
        program.loss = whole.loss.filter(|loss| is_own(*loss));
        program.nodes = self.nodes_of(stage);
        program
    }

    fn receive_as_slots(&self, program: &mut Program, received: &[ValueId]) {
        program.slots.clear();
        program.sampling = None;
        for id in received {
            program.values[id.0].role = Role::Slot(program.slots.len());
            program.slots.push(match self.whole.role(*id) {
                Role::Slot(slot) => self.whole.slots[slot].clone(),
                _ => Slot::new(program.name(*id).to_owned(), program.value_type(*id).clone()),
            });
        }
    }

    /// The forward nodes, the gradients that later stages have begun to sum, and the backward nodes.
    fn nodes_of(&self, stage: usize) -> Vec<Node> {
        let whole = &self.whole;
        let is_backward = |node: &Node| matches!(whole.role(node.result), Role::Gradient(_));
        let later = whole.nodes.iter().filter(|node| self.stage_of_node(node) > stage);
        let mut received: Vec<ValueId> =
            later.map(|node| node.result).filter(|id| self.stage_of(*id) <= stage).collect();
        received.sort_unstable_by_key(|id| whole.primal(*id));
        received.dedup();
        let receive = |result| Node::new(RECEIVE, Arc::new(Received), Vec::new(), result);
        let own = whole.nodes.iter().filter(|node| self.stage_of_node(node) == stage).cloned();
        let (backward, forward): (Vec<_>, Vec<_>) = own.partition(is_backward);
        forward.into_iter().chain(received.into_iter().map(receive)).chain(backward).collect()
    }
}

/// It only claims a buffer, which the scope fills between the two halves of a step.
struct Received;

impl Op for Received {
    fn forward(&self, _: &mut Step<'_>, _: &mut [f32]) -> Result<()> {
        Ok(())
    }

    fn backward(&self, _: &mut Step<'_>, _: usize, _: &mut [f32]) -> Result<()> {
        unreachable!("it has no inputs")
    }

    fn access(&self) -> Access {
        Access::Inputs
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Received {
    fn launch_forward(&self, _: &mut Launch<'_>, _: View) -> Result<()> {
        Ok(())
    }

    fn launch_backward(&self, _: &mut Launch<'_>, _: usize, _: View) -> Result<()> {
        unreachable!("it has no inputs")
    }
}
