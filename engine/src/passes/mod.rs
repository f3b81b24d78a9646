//! From a model's description to its program: lowering, and then passes that each rewrite it.

mod autodiff;
mod lower;
mod optimizers;
mod partition;
mod sampling;
mod warm_start;
mod weighting;

use oxteam_base::{Result, Slot};

pub(crate) use self::partition::RECEIVE;
pub use self::partition::{Partition, StageProgram};
pub use self::warm_start::{Carried, WarmStart};
use crate::desc::{ModelDesc, OptimizerDesc};
use crate::graph::{Node, OpRegistry, Program};

impl Program {
    /// Builds `model` over `slots`. Without an optimizer, parameters have no state and never change.
    pub fn new(
        model: &ModelDesc,
        slots: &[Slot],
        ops: &OpRegistry,
        optimizer: Option<&OptimizerDesc>,
    ) -> Result<Self> {
        let in_model = |error: oxteam_base::Error| error.at("model");
        let mut program = lower::lower(model, slots, ops)
            .and_then(weighting::weigh_ids)
            .and_then(weighting::weigh_rows)
            .and_then(|program| sampling::sample_negatives(program, model))
            .map_err(in_model)?;
        if let Some(desc) = optimizer {
            program = optimizers::assign(program, desc).map_err(|error| error.at("optimizer"))?;
        }
        autodiff::differentiate(program).map_err(in_model)
    }

    /// The frame of a pass that replaces forward nodes. `replace` gets each node in turn, and the
    /// program with the nodes before it. It appends that node, or others that write the same value.
    fn rewrite(mut self, mut replace: impl FnMut(&mut Self, Node) -> Result<()>) -> Result<Self> {
        for node in std::mem::take(&mut self.nodes) {
            match node.layer {
                Some(layer) => self.in_layer(layer, |program| replace(program, node))?,
                None => replace(&mut self, node)?,
            }
        }
        Ok(self)
    }

    /// The nodes that `append` adds, and its error, belong to the layer of this number.
    fn in_layer(
        &mut self,
        layer: usize,
        append: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let start = self.nodes.len();
        append(self).map_err(|error| error.at(format!("layers[{layer}]")))?;
        self.nodes[start..].iter_mut().for_each(|node| node.layer = Some(layer));
        Ok(())
    }
}
