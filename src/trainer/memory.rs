//! The memory that a model needs, and the memory that there is.

use oxteam_base::{Dtype, Error, Result};
use oxteam_engine::{INDEX_BYTES, ParamKind, Program, Role, ValueId};
use rustix::process::{Resource, getrlimit};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::Stages;
use super::stages::StagePlacement;
use super::step_schedule::full_step_size;
use crate::config::TrainerDesc;

/// Estimates in bytes. They are floats, so that no product overflows.
pub(super) struct MemoryEstimate<'a> {
    pub desc: &'a TrainerDesc,
    pub program: &'a Program,
    pub stages: &'a Stages,
    pub readers: usize,
}

impl<'a> MemoryEstimate<'a> {
    pub fn new(desc: &'a TrainerDesc, stages: &'a Stages, readers: usize) -> Self {
        Self { desc, program: &stages.partition.whole, stages, readers }
    }

    /// The parameters of this rank's stages.
    pub fn parameters(&self) -> impl Iterator<Item = (ValueId, ParamKind)> {
        let own = self.program.value_ids().filter(|id| self.placement(*id).comm.is_some());
        own.filter_map(|id| Some((id, self.program.param_kind(id)?)))
    }

    /// The size of a parameter with its state. A growing table is assumed to hold this many `ids`,
    /// all admitted, or as many as its budget allows.
    pub fn bytes_of(&self, id: ValueId, ids: f64) -> f64 {
        let (ranks, state) = (self.placement(id).ranks.len() as f64, self.program.state_of(id));
        let row =
            |dim: usize| 4.0 * state.iter().fold(dim, |floats, array| floats + array.width) as f64;
        match (self.program.param_kind(id), self.program.table(id)) {
            (Some(ParamKind::Dense(shape)), _) => row(1) * shape.iter().product::<usize>() as f64,
            (Some(ParamKind::FixedTable { rows, .. }), Some(table)) => {
                row(table.weight_words()) * rows as f64 / ranks
            }
            (_, Some(table)) => (ids * (INDEX_BYTES as f64 + row(table.weight_words())))
                .min(table.memory_gb.map_or(f64::MAX, |gb| gb * 1e9)),
            _ => 0.0,
        }
    }

    pub fn is_on_host(&self, id: ValueId) -> bool {
        let devices = &self.placement(id).devices;
        !devices.are_gpus() || self.program.host_tables(devices).contains(&id)
    }

    /// The number of a stage's workers on one rank, if all ranks have as many readers as this one.
    pub fn workers(&self, stage: usize) -> usize {
        let last_rank = self.stages.all.iter().flat_map(|stage| &stage.ranks).max().unwrap_or(&0);
        self.stages.workers(stage, 0, &vec![self.readers; last_rank + 1])
    }

    /// The memory of the workers on the host, or of those on GPUs: a copy and a gradient of their
    /// dense parameters, and a batch of every value, as if no buffers were shared. `items` gives
    /// the mean number of values in a row of the named slot. Without it, batches are left out.
    pub fn worker_bytes(&self, on_host: bool, items: Option<&dyn Fn(&str) -> f64>) -> f64 {
        let program = self.program;
        let gradient_bytes = |id: ValueId| match (program.param_kind(id), items) {
            (Some(ParamKind::Dense(shape)), _) => 4.0 * shape.iter().product::<usize>() as f64,
            (Some(_), Some(items)) => program.ids_per_row(id, items) * self.batch_bytes(id, items),
            _ => 0.0,
        };
        let bytes = |id: ValueId| match program.role(program.primal(id)) {
            Role::Param(_) => gradient_bytes(program.primal(id)),
            Role::Table(_) => 0.0,
            _ => items.map_or(0.0, |items| self.batch_bytes(id, items)),
        };
        let is_counted = |id: &ValueId| {
            self.placement(*id).comm.is_some() && self.placement(*id).devices.are_gpus() != on_host
        };
        let workers: Vec<usize> =
            (0..self.stages.all.len()).map(|stage| self.workers(stage)).collect();
        let total = |id: ValueId| {
            let held = if items.is_some() { self.gradients_held(id) } else { 0 };
            bytes(id) * workers[self.stages.partition.stage_of(id)] as f64
                + held as f64 * gradient_bytes(id)
        };
        program.value_ids().filter(is_counted).map(total).sum()
    }

    /// How many batches' gradients of a parameter this rank holds until a step's update.
    fn gradients_held(&self, id: ValueId) -> usize {
        let (options, ranks) = (&self.desc.trainer, self.placement(id).ranks.len());
        if options.is_downpour() && ranks > 1 && self.program.is_trained(id) {
            // Those of a round, its messages, and the weights as they come back.
            return self.readers + 3;
        }
        if !options.combines_batches() || !self.program.is_trained(id) {
            return 0;
        }
        let default = match ranks * self.readers {
            1 => 1,
            workers => full_step_size(self.program, workers).next_power_of_two(),
        };
        options.batches_per_step.unwrap_or(default).div_ceil(ranks)
    }

    /// The size of a per-row value for a full batch.
    pub fn batch_bytes(&self, id: ValueId, items: &dyn Fn(&str) -> f64) -> f64 {
        let of = self.program.value_type(id);
        let item = of.width() as f64 * if of.dtype() == Dtype::F32 { 4.0 } else { 8.0 };
        of.runs_of().map_or(item, |slot| item * items(slot) + 4.0)
            * self.desc.dataset.batch_size as f64
    }

    /// The ids to reckon with before any data is read: a table with a budget will fill it.
    fn most_ids(&self, id: ValueId) -> f64 {
        let budget = self.program.table(id).and_then(|table| table.memory_gb);
        if budget.is_some() { 1e30 } else { 0.0 }
    }

    fn placement(&self, id: ValueId) -> &StagePlacement {
        &self.stages.all[self.stages.partition.stage_of(id)]
    }

    /// Refuses a model whose parameters the host cannot hold, before any is allocated.
    pub fn check(&self) -> Result<()> {
        let on_host = self.parameters().filter(|(id, _)| self.is_on_host(*id));
        let sizes: Vec<_> =
            on_host.map(|(id, _)| (self.bytes_of(id, self.most_ids(id)), id)).collect();
        let needed =
            sizes.iter().map(|(bytes, _)| bytes).sum::<f64>() + self.worker_bytes(true, None);
        let largest = sizes.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
        let exceeded = memory_limit().filter(|limit| needed > *limit);
        let Some((limit, (_, largest))) = exceeded.zip(largest) else { return Ok(()) };
        let advice = match self.program.role(largest) {
            Role::Table(_) if self.most_ids(largest) > 0.0 => "lower its memory_gb",
            Role::Table(_) => "without `rows`, a table holds only the ids that occur",
            _ => "make its layer smaller, or lower dataset.readers",
        };
        let (needed, limit, name) =
            (show_bytes(needed), show_bytes(limit), self.program.name(largest));
        let problem = format!(
            "the parameters would take {needed}, and this process may use {limit} of memory; the largest is `{name}` ({advice})"
        );
        Err(Error::config(problem).at("model"))
    }
}

/// The memory that the process may use: that of the machine or its cgroup, plus the swap, or the
/// limit on its address space if that is lower.
pub(super) fn memory_limit() -> Option<f64> {
    let with_swap = || {
        let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
        system.refresh_memory();
        let nothing = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, nothing);
        let cgroup = system.process(own).and_then(|process| process.cgroup_limits());
        let memory = cgroup.map_or(system.total_memory(), |cgroup| cgroup.total_memory);
        (memory > 0).then(|| memory + system.total_swap())
    };
    let limits = [with_swap(), getrlimit(Resource::As).current];
    limits.into_iter().flatten().min().map(|bytes| bytes as f64)
}

pub(super) fn show_bytes(bytes: f64) -> String {
    let units = [("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)];
    let unit = units.into_iter().find(|(_, size)| bytes >= *size);
    unit.map_or(format!("{:.0} B", bytes.abs()), |(name, size)| {
        format!("{:.1} {name}", bytes / size)
    })
}
