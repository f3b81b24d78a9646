//! The memory that a model needs, and the memory that there is.

use std::fs;

use oxteam_engine::{Devices, Optimizer, ParamKind, Program, Role, ValueId};

use crate::{Error, Result, TrainerDesc};

/// A growing table's index takes this much for each id, on average.
const INDEX_BYTES: f64 = 20.0;

/// Sizes in bytes, as floats so that no product overflows.
pub(crate) struct Footprint<'a> {
    pub desc: &'a TrainerDesc,
    pub program: &'a Program,
    /// Floats for each weight: itself and its optimizer state.
    copies: f64,
    pub workers: usize,
    pub on_gpus: bool,
    /// The ranks that share the tables.
    ranks: f64,
}

impl<'a> Footprint<'a> {
    pub fn new(
        desc: &'a TrainerDesc,
        program: &'a Program,
        optimizer: Option<Optimizer>,
        workers: usize,
        devices: &Devices,
    ) -> Self {
        let copies = 1.0 + optimizer.map_or(0, |optimizer| optimizer.initial_state().len()) as f64;
        Self {
            desc,
            program,
            copies,
            workers,
            on_gpus: devices.are_gpus(),
            ranks: devices.shard.size as f64,
        }
    }

    pub fn parameters(&self) -> impl Iterator<Item = (ValueId, ParamKind)> {
        self.program.value_ids().filter_map(|id| Some((id, self.program.param_kind(id)?)))
    }

    /// With its optimizer state. A growing table is taken to hold so many `ids`.
    pub fn bytes_of(&self, kind: &ParamKind, ids: f64) -> f64 {
        match *kind {
            ParamKind::Dense(ref shape) => {
                4.0 * self.copies * shape.iter().product::<usize>() as f64
            }
            ParamKind::FixedTable { rows, dim } => {
                4.0 * self.copies * rows as f64 * dim as f64 / self.ranks
            }
            ParamKind::GrowingTable { dim } => ids * (INDEX_BYTES + 4.0 * self.copies * dim as f64),
        }
    }

    pub fn is_on_host(&self, id: ValueId) -> bool {
        let tables = self.desc.model.iter().flat_map(|model| &model.tables);
        !self.on_gpus
            || tables
                .filter(|table| table.name == self.program.name(id))
                .any(|table| table.device.is_some() || self.ranks > 1.0)
    }

    /// What a worker holds of the layers' parameters: a copy and a gradient.
    pub fn replica_bytes(&self) -> f64 {
        let dense = self.parameters().filter(|(_, kind)| matches!(kind, ParamKind::Dense(_)));
        2.0 * dense.map(|(_, kind)| self.bytes_of(&kind, 0.0) / self.copies).sum::<f64>()
    }

    /// One worker's values for a batch, if none shared a buffer. `items` gives the mean number of
    /// values in a row of the named slot.
    pub fn batch_bytes(&self, items: impl Fn(&str) -> f64) -> f64 {
        let program = self.program;
        let is_per_row = |id: &ValueId| {
            !matches!(program.role(program.primal(*id)), Role::Param(_) | Role::Table(_))
        };
        let floats = program.value_ids().filter(is_per_row).map(|id| {
            let of = program.value_type(id);
            of.width() as f64 * of.runs_of().map_or(1.0, &items)
        });
        4.0 * floats.sum::<f64>() * self.desc.dataset.batch_size as f64
    }

    /// Refuses a model whose parameters the host cannot hold, before any is allocated.
    pub fn check(&self) -> Result<()> {
        let on_host = || {
            self.parameters()
                .filter(|(id, _)| self.is_on_host(*id))
                .map(|(id, kind)| (self.bytes_of(&kind, 0.0), id))
        };
        let replicas = if self.on_gpus { 0.0 } else { self.workers as f64 * self.replica_bytes() };
        let needed = on_host().map(|(bytes, _)| bytes).sum::<f64>() + replicas;
        let largest = on_host().max_by(|a, b| a.0.total_cmp(&b.0));
        let (Some(limit), Some((_, largest))) =
            (memory_limit().filter(|limit| needed > *limit), largest)
        else {
            return Ok(());
        };
        let advice = match self.program.role(largest) {
            Role::Table(_) => "without `rows`, a table holds only the ids that occur",
            _ => "make its layer smaller, or lower dataset.readers",
        };
        Err(Error::config(format!(
            "the parameters would take {}, and this process may use {} of memory; the largest is `{}` ({advice})",
            show_bytes(needed),
            show_bytes(limit),
            self.program.name(largest)
        ))
        .at("model"))
    }
}

/// The least of the machine's memory with its swap, the container's, and the process's address
/// space, where Linux tells them.
pub(crate) fn memory_limit() -> Option<f64> {
    let number_after = |path: &str, label: &str| -> Option<f64> {
        fs::read_to_string(path).ok()?.split_once(label)?.1.split_whitespace().next()?.parse().ok()
    };
    let swap = number_after("/proc/meminfo", "SwapTotal:").unwrap_or(0.0) * 1024.0;
    let limits = [
        number_after("/proc/meminfo", "MemTotal:").map(|kib| kib * 1024.0 + swap),
        number_after("/sys/fs/cgroup/memory.max", "").map(|bytes| bytes + swap),
        number_after("/sys/fs/cgroup/memory/memory.limit_in_bytes", "").map(|bytes| bytes + swap),
        number_after("/proc/self/limits", "Max address space"),
    ];
    limits.into_iter().flatten().reduce(f64::min)
}

pub(crate) fn show_bytes(bytes: f64) -> String {
    let units = [("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)];
    let unit = units.into_iter().find(|(_, size)| bytes >= *size);
    unit.map_or(format!("{:.0} B", bytes.abs()), |(name, size)| {
        format!("{:.1} {name}", bytes / size)
    })
}
