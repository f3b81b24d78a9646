//! What each batch adds to the dump.

use oxteam_base::config::require;
use oxteam_base::{Error, Result};
use oxteam_dataset::DatasetDesc;
use oxteam_dump::{Chunk, DumpDesc, LineFormat};
use oxteam_engine::{ParamKind, Partition, Program, Role, ValueId};

use super::Hooks;
use super::values::{is_parameter, resolve, unreadable};
use crate::step::{Phase, WorkerStep};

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
        let default_prefix = has_ins_id || dataset.has_content() || dataset.in_memory;
        let format = LineFormat::new(desc, &names, default_prefix, has_ins_id, seed)?;
        Ok(Self { format, fields, params })
    }

    /// Leaves the parameters to rank 0. Tables are refused, as no rank has a whole one.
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
        let Some(id) = self.params.iter().find(|id| partition.stage_of(**id) > 0) else {
            return Ok(());
        };
        let (name, stage) =
            (partition.whole.name(*id), partition.describe(partition.stage_of(*id)));
        let problem = format!(
            "`{name}` is in {stage}, and only the first stage's parameters can be dumped; list it in trainer.fetch"
        );
        Err(Error::config(problem).at("params"))
    }

    /// The values that the plan must make readable on the host.
    pub fn fields(&self) -> &[ValueId] {
        &self.fields
    }
}

impl Hooks<'_> {
    pub fn dumps_params(&self) -> bool {
        self.dump.is_some_and(|(hook, _)| !hook.params.is_empty())
    }

    pub fn format_rows(&self, step: &mut WorkerStep<'_>, lines: &mut Chunk) {
        let Some((DumpHook { format, fields, .. }, _)) = self.dump else { return };
        step.timed(Phase::Format, |WorkerStep { scope, .. }| {
            format.write_rows(lines, scope.batch(), |field| scope.value(fields[field]));
        });
    }

    pub fn format_params(
        &self,
        step: &mut WorkerStep<'_>,
        lines: &mut Chunk,
        label: u64,
    ) -> Result<()> {
        let Some((DumpHook { format, params, .. }, _)) = self.dump else { return Ok(()) };
        step.timed(Phase::Format, |WorkerStep { scope, .. }| {
            for id in params {
                let name = scope.plan().program().name(*id);
                format.write_param(lines, label, name, scope.read(*id)?.floats());
            }
            Ok(())
        })
    }

    pub fn send_lines(
        &self,
        step: &mut WorkerStep<'_>,
        batch: u64,
        lines: &mut Chunk,
    ) -> Result<()> {
        let Some((_, dump)) = self.dump else { return Ok(()) };
        step.wait(Phase::WaitForDump, || dump.send(batch, lines))
    }
}
