//! The values that a run is asked to show, found in its program before it starts.

use oxteam_base::config::require;
use oxteam_base::{Error, Result, names};
use oxteam_dataset::DatasetDesc;
use oxteam_dump::{Chunk, DumpDesc, LineFormat};
use oxteam_engine::{ParamKind, Partition, Program, Role, Scope, ValueId};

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

pub(crate) fn find(program: &Program, name: &str, objection: Objection<'_>) -> Result<ValueId> {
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
pub(crate) fn unreadable(program: &Program, id: ValueId, training: bool) -> Option<&'static str> {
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

pub(crate) fn is_parameter(program: &Program, id: ValueId) -> bool {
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
