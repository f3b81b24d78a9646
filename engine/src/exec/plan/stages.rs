//! The plans of a pipeline's stages, and what passes between them.

use std::sync::Arc;

use oxteam_base::Result;

use crate::exec::Plan;
use crate::graph::{Role, ValueId};
use crate::passes::Partition;

/// What crosses the border between a stage and the next, for each batch.
#[derive(Clone, Default)]
pub struct Cut {
    /// The slots and layers that go forward.
    pub forward: Vec<ValueId>,
    /// The gradients that come back.
    pub backward: Vec<ValueId>,
    /// Values of later stages on their way to the first, which dumps them.
    pub shown: Vec<ValueId>,
}

/// What a run reads after each step, apart from the loss and metrics.
#[derive(Clone, Copy, Default)]
pub struct Wanted<'a> {
    /// Whether it computes gradients.
    pub training: bool,
    /// Values that the first stage must be able to read.
    pub kept: &'a [ValueId],
    /// Values that the first stage reads after every step.
    pub shown: &'a [ValueId],
    /// Values that the stage which computes them must be able to read.
    pub fetched: &'a [ValueId],
}

impl Partition {
    /// Each stage's plan. A stage sends back the gradients that the one before turns out to need.
    pub fn plans(&self, wanted: Wanted<'_>) -> Result<Vec<Arc<Plan>>> {
        let program = &self.whole;
        let travels = |id: &&ValueId| match program.role(**id) {
            Role::Param(_) | Role::Table(_) => false,
            Role::Gradient(_) => wanted.training,
            _ => true,
        };
        let mut sent_back: Vec<ValueId> =
            wanted.kept.iter().chain(wanted.shown).filter(travels).copied().collect();
        sent_back.sort_unstable();
        sent_back.dedup();

        let (mut plans, mut cut_before) = (Vec::new(), None::<Cut>);
        for (index, stage) in self.stages.iter().enumerate() {
            let own = |ids: &[ValueId]| -> Vec<ValueId> {
                ids.iter().copied().filter(|id| self.stage_of(*id) == index).collect()
            };
            let forward = self.crossing.get(index).cloned();
            let mut keep = [own(&sent_back), own(wanted.fetched)].concat();
            keep.extend(forward.iter().chain(cut_before.iter().map(|cut| &cut.backward)).flatten());
            let shown = if index == 0 { own(wanted.shown) } else { Vec::new() };
            let on_gpus = stage.device.starts_with("cuda");
            let mut plan = Plan::checked(&stage.program, wanted.training, on_gpus, &keep, &shown)?;
            plan.cut_after = forward.map(|forward| Cut {
                forward,
                backward: plan.received().map(|task| task.node.result).collect(),
                shown: sent_back.iter().copied().filter(|id| self.stage_of(*id) > index).collect(),
            });
            plan.cut_before = std::mem::replace(&mut cut_before, plan.cut_after.clone());
            plans.push(Arc::new(plan));
        }
        Ok(plans)
    }
}
