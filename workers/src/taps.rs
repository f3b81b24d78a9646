//! The values that a run is asked to show, found in its program before it starts.

use std::fmt::Write;

use oxteam_base::config::require;
use oxteam_base::{Dtype, Error, Result, Tensor, names};
use oxteam_dataset::DatasetDesc;
use oxteam_dump::{Chunk, DumpDesc, LineFormat};
use oxteam_engine::{ParamKind, Partition, Program, Role, Scope, ValueId};

use crate::epoch::Totals;

/// The values of a fetched tensor that a log line shows.
const FETCHED_VALUES: usize = 32;

/// Why a value cannot be shown, if it cannot.
type Objection<'a> = &'a dyn Fn(ValueId) -> Option<&'static str>;

/// The values that the list under `key` names.
fn resolve(
    program: &Program,
    given: &[String],
    key: &str,
    objection: Objection<'_>,
) -> Result<Vec<ValueId>> {
    names::resolve(given, key, |name| find(program, name, objection))
}

fn find(program: &Program, name: &str, objection: Objection<'_>) -> Result<ValueId> {
    let problem = match program.find(name).map(|id| (id, objection(id))) {
        Some((id, None)) => return Ok(id),
        Some((_, Some(reason))) => format!("`{name}` {reason}"),
        None if name.strip_suffix("@GRAD").is_some_and(|of| program.find(of).is_some()) => {
            format!(
                "`{name}` does not exist, as only floats that the loss depends on have a gradient"
            )
        }
        None => format!("no value is named `{name}`"),
    };
    let valid = program.value_ids().filter(|id| {
        objection(*id).is_none() && program.role(program.primal(*id)) != Role::Internal
    });
    Err(Error::config(format!(
        "{problem}; {}",
        names::suggest(name, valid.map(|id| program.name(id)))
    )))
}

/// What stands in the way of reading a value after any step.
fn unreadable(program: &Program, id: ValueId, training: bool) -> Option<&'static str> {
    match (program.role(id), program.role(program.primal(id))) {
        (Role::Gradient(_), Role::Table(_)) => {
            Some("covers only the rows of one batch (use the @GRAD of its embedding layer)")
        }
        (Role::Gradient(_), _) if !training => Some("is a gradient, which only training computes"),
        _ => None,
    }
}

/// The values of `trainer.keep`. Error keys are relative to the section.
pub fn keepable(program: &Program, given: &[String]) -> Result<Vec<ValueId>> {
    resolve(program, given, "keep", &|id| unreadable(program, id, true))
}

fn is_parameter(program: &Program, id: ValueId) -> bool {
    matches!(program.role(program.primal(id)), Role::Param(_) | Role::Table(_))
}

/// What each batch adds to the dump.
pub struct DumpTap {
    format: LineFormat,
    fields: Vec<ValueId>,
    params: Vec<ValueId>,
}

impl DumpTap {
    /// Refuses any name that cannot be dumped. Error keys are relative to the section.
    pub fn new(
        desc: &DumpDesc,
        dataset: &DatasetDesc,
        program: &Program,

        training: bool,
        seed: u64,
    ) -> Result<Self> {
        let fields = resolve(program, &desc.fields, "fields", &|id| {
            let whole = is_parameter(program, id)
                .then_some("is not a value of each row (list it in dump.params)");
            unreadable(program, id, training).or(whole)
        })?;
        let params = resolve(
            program,
            &desc.params,
            "params",
            &|id| match program.param_kind(id) {
                Some(ParamKind::GrowingTable { .. }) => Some(
                    "is a growing table, whose rows have no fixed places (dump its embedding layer)",
                ),
                _ if !is_parameter(program, id) => {
                    Some("is a value of each row (list it in dump.fields)")
                }
                _ => unreadable(program, id, training),
            },
        )?;
        let names: Vec<&str> = fields.iter().map(|id| program.name(*id)).collect();
        let has_ins_id = dataset.has_ins_id();
        let format = LineFormat::new(
            desc,
            &names,
            has_ins_id || dataset.has_content() || dataset.in_memory,
            has_ins_id,
            seed,
        )?;
        Ok(Self { format, fields, params })
    }

    /// Leaves the parameters to another rank's dump. A table, which no rank has whole, is refused.
    pub fn share_with_ranks(&mut self, program: &Program, rank: usize) -> Result<()> {
        let whole = self.params.iter().all(|id| !matches!(program.role(*id), Role::Table(_)));
        require(
            whole,
            "params",
            "a table is shared out among the ranks; dump its embedding layer instead",
        )?;
        self.params.retain(|_| rank == 0);
        Ok(())
    }

    /// Refuses the parameters of later stages, which update them in their own time.
    pub fn check_stages(&self, partition: &Partition) -> Result<()> {
        let Some(id) = self.params.iter().find(|id| partition.home(**id) > 0) else {
            return Ok(());
        };
        let (name, stage) = (partition.whole.name(*id), partition.describe(partition.home(*id)));
        let problem = format!(
            "`{name}` is in {stage}, and only the first stage's parameters can be dumped; list it in trainer.fetch"
        );
        Err(Error::config(problem).at("params"))
    }

    /// The values that the plan must show.
    pub fn fields(&self) -> &[ValueId] {
        &self.fields
    }

    pub(crate) fn has_params(&self) -> bool {
        !self.params.is_empty()
    }

    pub(crate) fn format_rows(&self, scope: &Scope, chunk: &mut Chunk) {
        self.format.write_rows(chunk, scope.batch(), |field| scope.value(self.fields[field]));
    }

    pub(crate) fn format_params(&self, scope: &Scope, chunk: &mut Chunk, batch: u64) -> Result<()> {
        let program = scope.plan().program();
        for id in &self.params {
            self.format.write_param(chunk, batch, program.name(*id), scope.read(*id)?.floats());
        }
        Ok(())
    }
}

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
