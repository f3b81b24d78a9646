//! The values and metrics that a run logs as it goes.

use std::fmt::Write;

use oxteam_base::config::require;
use oxteam_base::{Dtype, Result, Tensor, names};
use oxteam_engine::{Partition, Program, Role, ValueId};

use super::values::{find, is_parameter, unreadable};
use crate::step::WorkerStep;

/// A log line shows at most this many of a tensor's values.
const FETCHED_VALUES: usize = 32;

#[derive(Clone, Copy)]
enum Fetched {
    Value(ValueId),
    Metric(usize),
}

/// What worker 0 logs once in every `period` of its batches.
pub struct FetchHook {
    items: Vec<Fetched>,
    period: u64,
}

impl FetchHook {
    /// Error keys are relative to the `[trainer]` section.
    pub fn new(given: &[String], period: u64, program: &Program, training: bool) -> Result<Self> {
        require(period > 0, "print_period", "must be 1 or more")?;
        let refusal = |id| match program.role(id) {
            Role::Table(_) => Some("is a table (fetch its embedding layer)"),
            _ => unreadable(program, id, training),
        };
        let items = names::resolve(given, "fetch", |name| {
            match program.metric_names().position(|metric| metric == name) {
                Some(metric) => Ok(Fetched::Metric(metric)),
                None => find(program, name, &refusal).map(Fetched::Value),
            }
        })?;
        Ok(Self { items, period })
    }

    /// The part of it that a stage computes, and so logs.
    pub fn of_stage(&self, partition: &Partition, stage: usize) -> Self {
        let is_own = |item: &Fetched| match *item {
            Fetched::Value(id) => partition.stage_of(id) == stage,
            Fetched::Metric(metric) => partition.stage_of_metric(metric) == stage,
        };
        Self { items: self.items.iter().copied().filter(is_own).collect(), period: self.period }
    }

    /// The values that the plan must keep.
    pub fn values(&self) -> impl Iterator<Item = ValueId> {
        self.items
            .iter()
            .filter_map(|item| if let Fetched::Value(id) = item { Some(*id) } else { None })
    }

    pub(crate) fn has_metrics(&self) -> bool {
        self.items.iter().any(|item| matches!(item, Fetched::Metric(_)))
    }

    /// Whether it logs a metric or a parameter, which a later batch would change.
    pub(super) fn reads_shared_state(&self, program: &Program) -> bool {
        self.has_metrics() || self.values().any(|id| is_parameter(program, id))
    }

    /// Logs `batch: [2], loss[1]:[0.69], p[2]:[0.5 0.4]`. The loss is the batch's mean, and a
    /// metric covers this worker's batches so far.
    pub(super) fn log_if_due(&self, step: &mut WorkerStep<'_>, loss: Option<f64>) -> Result<()> {
        let WorkerStep { worker, scope, totals, .. } = step;
        if *worker > 0 || self.items.is_empty() || !totals.finished.is_multiple_of(self.period) {
            return Ok(());
        }
        scope.collect(&mut totals.stats)?;
        let (batch, mut stats) = (totals.finished, totals.earlier.clone().unwrap_or_default());
        stats.merge(&mut totals.stats);
        let program = scope.plan().program();
        let mut line = format!("batch: [{batch}]");
        for item in &self.items {
            let (name, (count, values)) = match *item {
                Fetched::Metric(index) => {
                    let name = program.metric_names().nth(index).unwrap_or_default();
                    (name, (1, (stats.metric(program, index) as f32).to_string()))
                }
                Fetched::Value(id) => match loss {
                    Some(loss) if program.loss() == Some(id) => {
                        (program.name(id), (1, (loss as f32).to_string()))
                    }
                    _ => (program.name(id), show(&*scope.read(id)?)),
                },
            };
            let _ = write!(line, ", {name}[{count}]:[{values}]");
        }
        tracing::info!(target: "oxteam::fetch", "{line}");
        Ok(())
    }
}

fn show(tensor: &Tensor) -> (usize, String) {
    fn join<T: ToString>(values: &[T]) -> (usize, String) {
        let mut shown: Vec<String> = values.iter().take(FETCHED_VALUES).map(T::to_string).collect();
        shown.extend((values.len() > FETCHED_VALUES).then(|| "...".to_owned()));
        (values.len(), shown.join(" "))
    }
    if tensor.dtype() == Dtype::F32 { join(tensor.floats()) } else { join(tensor.ids()) }
}
