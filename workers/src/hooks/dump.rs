//! What each batch adds to the dump.

use oxteam_base::config::require;
use oxteam_base::{Error, Result};
use oxteam_dataset::DatasetDesc;
use oxteam_dump::{Chunk, DumpDesc, LineFormat};
use oxteam_engine::{ParamKind, Partition, Program, Role, Scope, ValueId};

use super::values::{is_parameter, resolve, unreadable};

/// The values and parameters to dump, and the format of their lines.
pub struct DumpHook {
    format: LineFormat,
    fields: Vec<ValueId>,
    params: Vec<ValueId>,
}

impl DumpHook {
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
        let growing =
            "is a growing table, whose rows have no fixed places (dump its embedding layer)";
        let params =
            resolve(program, &desc.params, "params", &|id| match program.param_kind(id) {
                Some(ParamKind::GrowingTable { .. }) => Some(growing),
                _ if is_parameter(program, id) => unreadable(program, id, training),
                _ => Some("is a value of each row (list it in dump.fields)"),
            })?;
        let names: Vec<&str> = fields.iter().map(|id| program.name(*id)).collect();
        let has_ins_id = dataset.has_ins_id();
        let has_prefix = has_ins_id || dataset.has_content() || dataset.in_memory;
        let format = LineFormat::new(desc, &names, has_prefix, has_ins_id, seed)?;
        Ok(Self { format, fields, params })
    }

    /// Makes rank 0 the only one to dump parameters. Tables are refused, as no rank has a whole one.
    pub fn share_with_ranks(&mut self, program: &Program, rank: usize) -> Result<()> {
        let whole = self.params.iter().all(|id| !matches!(program.role(*id), Role::Table(_)));
        let problem = "a table is shared out among the ranks; dump its embedding layer instead";
        require(whole, "params", problem)?;
        if rank > 0 {
            self.params.clear();
        }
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

    /// The values that the plan must make readable on the host.
    pub fn fields(&self) -> &[ValueId] {
        &self.fields
    }

    pub(super) fn has_params(&self) -> bool {
        !self.params.is_empty()
    }

    pub(super) fn format_rows(&self, scope: &Scope, chunk: &mut Chunk) {
        self.format.write_rows(chunk, scope.batch(), |field| scope.value(self.fields[field]));
    }

    pub(super) fn format_params(&self, scope: &Scope, chunk: &mut Chunk, batch: u64) -> Result<()> {
        let program = scope.plan().program();
        for id in &self.params {
            self.format.write_param(chunk, batch, program.name(*id), scope.read(*id)?.floats());
        }
        Ok(())
    }
}
