//! The gate: the bounds that a model's metrics must keep for it to be saved, or for a period to be trained on.

use std::ops::RangeInclusive;

use oxteam_base::config::require;
use oxteam_base::{Result, names};
use oxteam_engine::{MetricOp, Program};

use crate::config::GateDesc;
use crate::report::Metrics;

const RECENT: usize = 10;

pub(super) struct Gate {
    /// Metrics by name, each with the values that pass.
    bounds: Vec<(String, RangeInclusive<f64>)>,
    max_drop: Option<MaxDrop>,
}

struct MaxDrop {
    metric: String,
    op: MetricOp,
    most: f64,
    recent: usize,
}

impl Gate {
    /// Error keys are relative to the gate's own.
    pub fn new(desc: &GateDesc, program: &Program) -> Result<Self> {
        let GateDesc { metric, min, max, max_drop, recent_periods: recent, calibration } = desc;
        let (mut bounds, name) = (Vec::new(), metric.as_deref().unwrap_or("loss"));
        if metric.is_some() || min.or(*max).is_some() {
            let ranked = program.ranking().into_iter().flat_map(|it| &it.metrics);
            let own = program.metric_names().chain(ranked.map(|it| it.name.as_str()));
            let known: Vec<&str> = own.chain(["loss"]).collect();
            let problem =
                format!("the model has no metric `{name}`; {}", names::suggest(name, &known));
            require(known.contains(&name), "metric", problem)?;
            require(
                min.or(*max).or(*max_drop).is_some(),
                "metric",
                "needs `min` or `max` beside it, or under --follow `max_drop`",
            )?;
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
            let problem = "needs such a metric; add { name = \"calibration\", op = \"calibration\", inputs = [PREDICTION, LABEL] } to model.metrics";
            require(!names.is_empty(), "calibration", problem)?;
            bounds.extend(names.into_iter().map(|name| (name.to_owned(), least..=most)));
        }
        let problem = "is missing; a gate needs bounds, as in { metric = \"auc\", min = 0.6 }";
        require(!bounds.is_empty() || max_drop.is_some(), "metric", problem)?;
        require(
            recent.is_none() || max_drop.is_some(),
            "recent_periods",
            "needs `max_drop` beside it",
        )?;
        let Some(most) = *max_drop else { return Ok(Self { bounds, max_drop: None }) };
        // Any loss is better when it is lower, as log loss is.
        let (op, recent) =
            (program.metric_op(name).unwrap_or(MetricOp::LogLoss), recent.unwrap_or(RECENT));
        require(most >= 0.0, "max_drop", "must be 0 or more")?;
        require(
            op.merit(0.0).is_some(),
            "max_drop",
            format!("`{name}` cannot be better or worse; bound it with `min` and `max`"),
        )?;
        require((1..=500).contains(&recent), "recent_periods", "must be from 1 to 500")?;
        Ok(Self { bounds, max_drop: Some(MaxDrop { metric: name.to_owned(), op, most, recent }) })
    }

    /// Why these metrics are too far below the earlier ones, if they are. `earlier` gives a metric's values,
    /// the newest first.
    pub fn drop_from(
        &self,
        earlier: impl Fn(&str) -> Vec<f64>,
        metrics: &Metrics,
    ) -> Option<String> {
        let MaxDrop { metric, op, most, recent } = self.max_drop.as_ref()?;
        let (mut earlier, merit) =
            (earlier(metric), |value: f64| op.merit(value).unwrap_or(f64::NAN));
        earlier.truncate(*recent);
        earlier.sort_by(|a, b| merit(*a).total_cmp(&merit(*b)));
        let (usual, value) =
            (*earlier.get(earlier.len().checked_sub(1)? / 2)?, value_of(metrics, metric));
        (merit(usual) - merit(value) > *most)
            .then(|| format!("{metric} {value:.5} is worse than the recent periods' {usual:.5} by more than {most}"))
    }

    /// Why these metrics do not pass, if they do not. An undefined one never does.
    pub fn objection(&self, metrics: &Metrics) -> Option<String> {
        let objection = |(name, range): &(String, RangeInclusive<f64>)| {
            let value = value_of(metrics, name);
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
        let all: Vec<String> = self.bounds.iter().filter_map(objection).collect();
        (!all.is_empty()).then(|| all.join(", and "))
    }
}

fn value_of(metrics: &Metrics, name: &str) -> f64 {
    metrics.with_loss().find(|(own, _)| *own == name).map_or(f64::NAN, |(_, value)| value)
}
