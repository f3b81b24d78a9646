//! The pass for `model.negative_sampling`, which keeps predictions calibrated.

use oxteam_base::{Error, Result};

use super::lower::Call;
use crate::desc::ModelDesc;
use crate::graph::{Program, Role, Sampling};
use crate::ops::Shift;

const LOSS_OP: &str = "sigmoid_cross_entropy";

/// Among the rows that are kept, the odds of a click are higher by one over the share. This adds the
/// logarithm of that to the logit before the loss, so that the model itself learns the true odds.
pub(super) fn sample_negatives(mut program: Program, model: &ModelDesc) -> Result<Program> {
    let Some(share) = model.negative_sampling else { return Ok(program) };
    let (layer, label) =
        check(&program, model, share).map_err(|error| error.at("negative_sampling"))?;
    program.sampling = Some(Sampling { label, share });
    program.rewrite(|program, mut node| {
        if node.layer == Some(layer) && node.label == LOSS_OP {
            let (logit, name) = (node.inputs[0], format!("{}@SAMPLED", model.layers[layer].name));
            let shift = Call::new(
                "shift",
                Shift(-share.ln() as f32),
                logit,
                program.value_type(logit).clone(),
            );
            node.inputs[0] = program.add_node(shift, name, Role::Internal)?;
        }
        program.nodes.push(node);
        Ok(())
    })
}

/// Returns the numbers of the loss's layer and of its label's slot.
fn check(program: &Program, model: &ModelDesc, share: f64) -> Result<(usize, usize)> {
    if !(share > 0.0 && share <= 1.0) {
        return Err(Error::config(
            "is the share of negatives that are kept: above 0, and at most 1",
        ));
    }
    let loss =
        model.layers.iter().enumerate().find(|(_, it)| Some(&it.name) == model.loss.as_ref());
    match loss.map(|(number, layer)| (number, layer.op.as_str(), &layer.inputs[..])) {
        Some((number, LOSS_OP, [_, label])) => Ok((number, program.label_slot(label)?)),
        _ => Err(Error::config(
            "needs a model.loss that is one `sigmoid_cross_entropy`, whose logit it corrects",
        )),
    }
}
