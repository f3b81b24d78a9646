//! Which values of a program tell whether it learns.

use oxteam_base::Rule;

use crate::graph::{Loss, Program, Role, Semantics, ValueId};

/// The labels of a loss with more columns or classes than this are not totalled.
const MOST_COLUMNS: usize = 4096;
/// A loss that is made of more terms than this is not taken apart.
const MOST_TERMS: usize = 1024;

/// One term of the model's loss.
pub(super) struct Head {
    pub loss: Loss,
    /// The slots of its label and of its rows' weights.
    pub label: ValueId,
    pub weight: Option<ValueId>,
    pub factor: f64,
}

/// The values of a whole program that are watched.
#[derive(Default)]
pub struct Probes {
    /// ReLU layers that the loss depends on.
    pub(super) layers: Vec<ValueId>,
    pub(super) predictions: Vec<ValueId>,
    /// All terms of the loss, or none if any is of an unknown kind.
    pub(super) heads: Vec<Head>,
    /// Slots of floats that layers read.
    pub(super) inputs: Vec<ValueId>,
}

impl Probes {
    /// A program without a loss has none.
    pub fn new(program: &Program) -> Self {
        let mut probes = Self::default();
        let Some(loss) = program.loss else { return probes };
        if !probes.add_heads(program, loss) {
            probes.heads.clear();
        }
        probes.predictions.sort_unstable();
        probes.predictions.dedup();
        probes.predictions.retain(|id| program.role(*id) == Role::Layer);
        let is_watched = |id: &ValueId| {
            matches!(program.producer(*id), Some((Some(Semantics::Relu), _)))
                && program.is_trained(*id)
                // One unit alone may well be a hinge, which is 0 where the model is right.
                && program.value_type(*id).width() > 1
        };
        let layers = program.value_ids().filter(|id| program.role(*id) == Role::Layer);
        probes.layers = layers.filter(is_watched).collect();
        // Slots are the first values, in their order.
        let floats = program.rules().iter().filter(|(_, rule)| *rule == Rule::Finite);
        let is_input = |id: &ValueId| probes.heads.iter().all(|head| head.label != *id);
        probes.inputs = floats.map(|(slot, _)| ValueId(*slot)).filter(is_input).collect();
        probes
    }

    /// Follows the loss back through sums and factors. Returns whether it knows every term.
    fn add_heads(&mut self, program: &Program, loss: ValueId) -> bool {
        let slot = |id: &ValueId| {
            let id = program.unconverted(*id);
            let (is_slot, of) = (matches!(program.role(id), Role::Slot(_)), program.value_type(id));
            (is_slot && !of.is_variable_length() && of.width() <= MOST_COLUMNS).then_some(id)
        };
        let (mut terms, mut all_known) = (vec![(loss, 1.0, None)], true);
        for _ in 0..MOST_TERMS {
            let Some((id, factor, weight)) = terms.pop() else { return all_known };
            match program.producer(id).unwrap_or_default() {
                (Some(Semantics::Sum), inputs) => {
                    terms.extend(inputs.iter().map(|input| (*input, factor, weight)))
                }
                (Some(Semantics::Affine { scale: scale @ 0.0.., bias: 0.0 }), [input]) => {
                    terms.push((*input, factor * f64::from(scale), weight))
                }
                (Some(Semantics::Product), [term, by] | [by, term])
                    if weight.is_none() && slot(by).is_some() =>
                {
                    terms.push((*term, factor, slot(by)))
                }
                (Some(Semantics::Loss(loss)), [prediction, label]) => {
                    self.predictions.push(program.unconverted(*prediction));
                    let is_small = !matches!(loss, Loss::Classes(count) if count > MOST_COLUMNS);
                    match slot(label) {
                        Some(label) if is_small => {
                            self.heads.push(Head { loss, label, weight, factor })
                        }
                        _ => all_known = false,
                    }
                }
                (_, inputs) => {
                    self.predictions.extend(inputs.first().map(|id| program.unconverted(*id)));
                    all_known = false;
                }
            }
        }
        false
    }
}

impl Program {
    /// The semantics and the inputs of the op that computes a value.
    fn producer(&self, id: ValueId) -> Option<(Option<Semantics>, &[ValueId])> {
        let node = self.nodes.iter().find(|node| node.result == id)?;
        Some((node.op.semantics(), &node.inputs))
    }

    fn unconverted(&self, id: ValueId) -> ValueId {
        match self.producer(id) {
            Some((Some(Semantics::Conversion), [input])) => self.unconverted(*input),
            _ => id,
        }
    }
}
