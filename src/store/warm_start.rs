//! Starting from a saved model that has other inputs.

use oxteam_base::Result;
use oxteam_dataset::Schema;
use oxteam_engine::{LayerDesc, ModelDesc, OpRegistry, Program, WarmStart};

use super::SavedModel;

impl SavedModel {
    /// How its weights go into `model`, of which `program` is built.
    pub(crate) fn warm_start(
        &self,
        (model, program): (&ModelDesc, &Program),
        ops: &OpRegistry,
    ) -> Result<WarmStart> {
        let Some((dataset, Some(saved))) = self.description() else {
            return Ok(WarmStart::default());
        };
        let has_other_inputs = |old: &LayerDesc| {
            model.layers.iter().any(|new| new.name == old.name && new.inputs != old.inputs)
        };
        // Building these ops would open links to other ranks.
        let transfers = |layer: &LayerDesc| matches!(layer.op.as_str(), "send" | "recv");
        if !saved.layers.iter().any(has_other_inputs) || saved.layers.iter().any(transfers) {
            return Ok(WarmStart::default());
        }
        // It may have an application's op that is gone. Then the weights load only by their shapes.
        match Program::new(saved, Schema::new(dataset)?.slots(), ops, None) {
            Ok(built) => WarmStart::new((saved, &built), (model, program)),
            Err(_) => Ok(WarmStart::default()),
        }
    }
}
