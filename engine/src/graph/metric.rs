//! A metric of a program.

use oxteam_base::config::require;
use oxteam_base::{Dtype, Result, Rule, ValueType};

use crate::desc::{MetricDesc, MetricOp};
use crate::graph::ValueId;

#[derive(Clone)]
pub(crate) struct MetricSpec {
    pub name: String,
    pub op: MetricOp,
    /// Empty in a stage that leaves the metric to another.
    pub inputs: Vec<ValueId>,
    /// Its last input is the rows' weights.
    pub is_weighted: bool,
}

/// The metrics that rank the whole catalogue. No step computes them.
#[derive(Clone)]
pub struct Ranking {
    /// The user's vector, and the candidates' vectors.
    pub towers: [ValueId; 2],
    /// They all have those inputs.
    pub metrics: Vec<MetricDesc>,
}

impl MetricSpec {
    pub fn weights(&self) -> Option<ValueId> {
        if self.is_weighted { self.inputs.last().copied() } else { None }
    }

    /// Checks the inputs' types, and returns what the metric demands of its label.
    pub fn check(op: MetricOp, inputs: &[&ValueType]) -> Result<Option<Rule>> {
        match (op, inputs) {
            (MetricOp::Sum | MetricOp::Mean, _) => {
                require(inputs.len() == 1, "inputs", "takes one input").map(|()| None)
            }
            (MetricOp::Gauc, [prediction, label, group]) if group.dtype() == Dtype::U64 => {
                Self::check(MetricOp::Auc, &[prediction, label])
            }
            (MetricOp::Gauc, _) => {
                let takes =
                    "takes a prediction, a label, and the `id` or `category` slot to group by";
                require(false, "inputs", takes).map(|()| None)
            }
            (_, [prediction, label]) => {
                let takes_classes =
                    matches!(op, MetricOp::Auc | MetricOp::LogLoss | MetricOp::Accuracy);
                let is_single = takes_classes || prediction.width() == 1;
                require(
                    is_single,
                    "inputs",
                    format!("takes one prediction per row, not {prediction}"),
                )?;
                let fits = label.width() == 1
                    && !label.is_variable_length()
                    && !prediction.is_variable_length();
                require(
                    fits,
                    "inputs",
                    format!(
                        "takes a prediction and one label per row, not {prediction} and {label}"
                    ),
                )?;
                Ok(match (op, prediction.width()) {
                    (MetricOp::Auc | MetricOp::Calibration | MetricOp::Mae | MetricOp::Rmse, _) => {
                        None
                    }
                    (_, 1) => Some(Rule::Probability),
                    (_, classes) => Some(Rule::Class(classes as u64)),
                })
            }
            _ => require(false, "inputs", "takes two inputs: a prediction and a label")
                .map(|()| None),
        }
    }
}
