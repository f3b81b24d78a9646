//! The values and metrics that a run logs as it goes.

use std::fmt::Write;

use oxteam_base::config::require;
use oxteam_base::{Dtype, Result, Tensor, names};
use oxteam_engine::{Partition, Program, Role, Scope, ValueId};

use crate::epoch::Totals;
use crate::taps::{find, is_parameter, unreadable};

/// The values of a fetched tensor that a log line shows.
const FETCHED_VALUES: usize = 32;

#[derive(Clone, Copy)]
enum Fetched {
    Value(ValueId),
    Metric(usize),
}

/// What worker 0 logs every so many of its batches.
pub struct FetchTap {
    items: Vec<Fetched>,
    pub(crate) period: u64,
}

impl FetchTap {
    /// Error keys are relative to the `[trainer]` section.
    pub fn new(given: &[String], period: u64, program: &Program, training: bool) -> Result<Self> {
        require(period > 0, "print_period", "must be 1 or more")?;
        let objection = |id| match program.role(id) {
            Role::Table(_) => Some("is a table (fetch its embedding layer)"),
            _ => unreadable(program, id, training),
        };
        let items = names::resolve(given, "fetch", |name| {
            match program.metric_names().position(|metric| metric == name) {
                Some(metric) => Ok(Fetched::Metric(metric)),
                None => find(program, name, &objection).map(Fetched::Value),
            }
        })?;
        Ok(Self { items, period })
    }

    /// What a stage has of it.
    pub fn of_stage(&self, partition: &Partition, stage: usize) -> Self {
        let is_own = |item: &Fetched| match *item {
            Fetched::Value(id) => partition.home(id) == stage,
            Fetched::Metric(metric) => partition.home_of_metric(metric) == stage,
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

    /// Whether it logs anything that a later batch changes.
    pub(crate) fn has_running_values(&self, program: &Program) -> bool {
        self.items
            .iter()
            .any(|item| !matches!(item, Fetched::Value(id) if !is_parameter(program, *id)))
    }

    /// Logs `batch: [2], loss[1]:[0.69], p[2]:[0.5 0.4]`. The loss is the batch's mean, and a
    /// metric covers this worker's batches so far.
    pub(crate) fn log(
        &self,
        scope: &mut Scope,
        totals: &mut Totals,
        loss: Option<f64>,
    ) -> Result<()> {
        if self.items.is_empty() {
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
                Fetched::Value(id) => match loss.filter(|_| program.loss() == Some(id)) {
                    Some(loss) => (program.name(id), (1, (loss as f32).to_string())),
                    None => (program.name(id), show(&*scope.read(id)?)),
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
