//! Weights that come with the data, as ordinary ops: one for each id, and one for each row.

use oxteam_base::Result;

use crate::ops::Pooling;
use crate::{LayerDesc, Program, Role, ValueId, builtin_ops};

/// In the name of the look-up that a weighted embedding starts with.
pub(crate) const UNWEIGHTED_ROWS: &str = "@ROWS";

impl Program {
    /// The weights of a slot's ids, if it has any.
    pub(crate) fn weights_of(&self, id: ValueId) -> Option<ValueId> {
        // Slots are the first values, in their order.
        matches!(self.role(id), Role::Slot(slot) if self.slots[slot].weighted)
            .then_some(ValueId(id.0 + 1))
    }

    /// An `embedding` layer that multiplies each row by its id's weight before it pools.
    pub(crate) fn add_weighted_embedding(
        &mut self,
        desc: &LayerDesc,
        inputs: &[ValueId],
        pooling: Pooling,
        role: Role,
    ) -> Result<ValueId> {
        let only = |keys: &[&str]| {
            let mut kept = desc.keys.clone();
            kept.retain(|key, _| keys.contains(&key));
            kept
        };
        let (ops, mut parts) = (builtin_ops(), Vec::new());
        for (index, input) in inputs.iter().enumerate() {
            let weights = self.weights_of(*input);
            let mut add = |step: &str, op: &str, keys: toml::Table, inputs: Vec<ValueId>| {
                let layer = LayerDesc {
                    keys,
                    ..LayerDesc::new(format!("{}{step}{index}", desc.name), op, [""; 0])
                };
                self.add_op(&layer, inputs, Role::Internal, &ops)
            };
            let Some(weights) = weights else {
                parts.push(add("@POOLED", "embedding", only(&["table", "pool"]), vec![*input])?);
                continue;
            };
            let mut unpooled = only(&["table"]);
            unpooled.insert("pool".to_owned(), "none".into());
            let rows = add(UNWEIGHTED_ROWS, "embedding", unpooled, vec![*input])?;
            let weighted = add("@WEIGHTED", "mul", toml::Table::new(), vec![rows, weights])?;
            parts.push(match pooling {
                Pooling::None => weighted,
                _ => add("@POOLED", "pool", only(&["pool"]), vec![weighted])?,
            });
        }
        let layer = LayerDesc {
            keys: only(&["activation"]),
            ..LayerDesc::new(&desc.name, "concat", [""; 0])
        };
        self.add_op(&layer, parts, role, &ops)
    }

    /// The layer `name`, which is `loss` times the row's weight.
    pub(crate) fn add_weighted_loss(
        &mut self,
        name: &str,
        loss: ValueId,
        weight: ValueId,
    ) -> Result<ValueId> {
        self.demand(weight, oxteam_base::Rule::Weight);
        self.add_op(
            &LayerDesc::new(name, "mul", [""; 0]),
            vec![loss, weight],
            Role::Layer,
            &builtin_ops(),
        )
    }
}
