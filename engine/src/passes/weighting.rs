//! Passes for the weights that come with the data, which become ordinary `mul` nodes.

use oxteam_base::{Result, Rule};

use crate::desc::LayerDesc;
use crate::graph::{Pooling, Program, Role, ValueId};
use crate::ops::builtin_ops;

/// Replaces each `embedding` node that reads a weighted slot by nodes that multiply each id's row by
/// its weight before they pool.
pub(super) fn weigh_ids(program: Program) -> Result<Program> {
    let ops = builtin_ops();
    program.rewrite(|program, node| {
        let (pooling, table, slots) = match (node.op.pooling(), &node.inputs[..]) {
            (Some(pooling), [slots @ .., table])
                if slots.iter().any(|slot| weights_of(program, *slot).is_some()) =>
            {
                (pooling, program.name(*table).to_owned(), slots)
            }
            _ => {
                program.nodes.push(node);
                return Ok(());
            }
        };
        let name = program.name(node.result).trim_end_matches("@PRE").to_owned();
        let mut parts = Vec::new();
        for (index, &slot) in slots.iter().enumerate() {
            let weights = weights_of(program, slot);
            let layer = |suffix: &str, op: &str| {
                LayerDesc::new(format!("{name}@{suffix}{index}"), op, [""; 0])
            };
            let look_up = |suffix: &str| layer(suffix, "embedding").with("table", &table);
            let mut add = |desc: LayerDesc, inputs: Vec<ValueId>| {
                let (call, _) = program.set_up(&desc, inputs, &ops)?;
                program.add_node(call, desc.name, Role::Internal)
            };
            let Some(weights) = weights else {
                parts.push(add(look_up("POOLED").with("pool", pooling), vec![slot])?);
                continue;
            };
            let rows = add(look_up("ROWS").with("pool", Pooling::None), vec![slot])?;
            let weighted = add(layer("WEIGHTED", "mul"), vec![rows, weights])?;
            parts.push(match pooling {
                Pooling::None => weighted,
                _ => add(layer("POOLED", "pool").with("pool", pooling), vec![weighted])?,
            });
        }
        let (call, _) = program.set_up(&LayerDesc::new(name, "concat", [""; 0]), parts, &ops)?;
        program.nodes.push(call.writing(node.result));
        Ok(())
    })
}

/// The weights of a slot's ids are the next slot.
fn weights_of(program: &Program, id: ValueId) -> Option<ValueId> {
    matches!(program.role(id), Role::Slot(slot) if program.slots[slot].weighted)
        .then_some(ValueId(id.0 + 1))
}

/// Multiplies the loss by each row's weight, if the data has one.
pub(super) fn weigh_rows(mut program: Program) -> Result<Program> {
    let (Some(loss), Some(weights)) = (program.loss, program.row_weights()) else {
        return Ok(program);
    };
    let name = program.name(loss).to_owned();
    // Stored models know the loss layer's own parameters, if it has any, by these names.
    for (id, param) in &mut program.params {
        if let Some(own) = param.name.strip_prefix(&format!("{name}.")) {
            param.name = format!("{name}@UNWEIGHTED.{own}");
            let before = std::mem::replace(&mut program.values[id.0].name, param.name.clone());
            program.by_name.remove(&before);
            program.by_name.insert(param.name.clone(), *id);
        }
    }
    program.demand(weights, Rule::Weight);
    program.rewrite(|program, mut node| {
        if node.result == loss {
            let row = program.value_type(loss).clone();
            node.result = program.add_value(format!("{name}@UNWEIGHTED"), row, Role::Internal)?;
            let (mul, inputs) = (LayerDesc::new(&name, "mul", [""; 0]), vec![node.result, weights]);
            program.nodes.push(node);
            node = program.set_up(&mul, inputs, &builtin_ops())?.0.writing(loss);
        }
        program.nodes.push(node);
        Ok(())
    })
}
