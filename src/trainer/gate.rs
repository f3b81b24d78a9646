//! The gate: the bounds that a model's metrics must keep for it to be saved.

use std::ops::RangeInclusive;

use oxteam_base::config::require;
use oxteam_base::{Result, names};
use oxteam_engine::{MetricOp, Program};

use crate::config::GateDesc;
use crate::report::Metrics;

/// Metrics by name, each with the values that pass.
pub(super) struct Gate(Vec<(String, RangeInclusive<f64>)>);

impl Gate {
    /// Error keys are relative to the gate's own.
    pub fn new(desc: &GateDesc, program: &Program) -> Result<Self> {
        let GateDesc { metric, min, max, calibration } = desc;
        let mut bounds = Vec::new();
        if metric.is_some() || min.or(*max).is_some() {
            let name = metric.as_deref().unwrap_or("loss");
            let ranked = program.ranking().into_iter().flat_map(|it| &it.metrics);
            let own = program.metric_names().chain(ranked.map(|it| it.name.as_str()));
            let known: Vec<&str> = own.chain(["loss"]).collect();
            let problem =
                format!("the model has no metric `{name}`; {}", names::suggest(name, &known));
            require(known.contains(&name), "metric", problem)?;
            require(min.or(*max).is_some(), "metric", "needs `min` or `max` beside it")?;
            let problem =
                "would be a floor under the loss; name a `metric`, or give the loss a `max`";
            require(metric.is_some() || min.is_none(), "min", problem)?;
            let range = min.unwrap_or(f64::NEG_INFINITY)..=max.unwrap_or(f64::INFINITY);
            require(!range.is_empty(), "min", "must be a number, and no more than `max`")?;
            bounds.push((name.to_owned(), range));
        }
        if let Some([least, most]) = *calibration {
            let problem = "must be the least and then the most that passes, as in [0.8, 1.25]";
            require(least <= most, "calibration", problem)?;
            let is_one = |name: &&str| program.metric_op(name) == Some(MetricOp::Calibration);
            let names: Vec<&str> = program.metric_names().filter(is_one).collect();
            let problem = "needs a metric with op = \"calibration\" in model.metrics";
            require(!names.is_empty(), "calibration", problem)?;
            bounds.extend(names.into_iter().map(|name| (name.to_owned(), least..=most)));
        }
        let problem = "is missing; a gate needs bounds, as in { metric = \"auc\", min = 0.6 }";
        require(!bounds.is_empty(), "metric", problem)?;
        Ok(Self(bounds))
    }

    /// Why these metrics do not pass, if they do not. An undefined one never does.
    pub fn objection(&self, metrics: &Metrics) -> Option<String> {
        let objection = |(name, range): &(String, RangeInclusive<f64>)| {
            let value =
                metrics.with_loss().find(|(own, _)| own == name).map_or(f64::NAN, |it| it.1);
            match value {
                _ if range.contains(&value) => None,
                _ if value < *range.start() => {
                    Some(format!("{name} {value:.5} is below {}", range.start()))
                }
                _ if value > *range.end() => {
                    Some(format!("{name} {value:.5} is above {}", range.end()))
                }
                _ => Some(format!("{name} is undefined")),
            }
        };
        let all: Vec<String> = self.0.iter().filter_map(objection).collect();
        (!all.is_empty()).then(|| all.join(", and "))
    }
}
