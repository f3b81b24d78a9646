//! Where workers compute: the value of `trainer.device`, or of a layer's `device`.

use oxteam_base::config::require;
use oxteam_base::{Error, Pool, Result};

use crate::device::{Precision, Shard, Wire};

/// The CPU, or a list of GPUs.
#[derive(Clone, Debug, Default)]
pub struct Devices {
    /// `None` for the CPU; empty for all GPUs.
    pub(crate) gpus: Option<Vec<usize>>,
    pub(crate) tf32: bool,
    /// `trainer.plain_gpu`.
    pub plain_gpu: bool,
    /// The number format of matrix products.
    pub precision: Precision,
    /// That of table rows and their gradients between ranks.
    pub wire: Wire,
    /// A `sync` step's dense gradients stay on the GPUs, and are summed there.
    pub sums_on_gpus: bool,
    /// This rank's place among those that share the tables.
    pub shard: Shard,
    /// Its place among those on this machine, which share the listed GPUs.
    pub neighbours: Shard,
    /// The bytes of host memory that the process may use.
    pub memory_limit: Option<f64>,
    /// The threads for bulk work.
    pub pool: Pool,
}

impl Devices {
    /// Reads `cpu`, `cuda` or `cuda:0,2`. With `tf32`, GPUs may multiply matrices in TensorFloat-32.
    pub fn parse(text: &str, tf32: bool) -> Result<Self> {
        let numbers = |list: &str| {
            list.split(',').map(|number| number.trim().parse().ok()).collect::<Option<Vec<usize>>>()
        };
        let gpus = match (text, text.strip_prefix("cuda:").and_then(numbers)) {
            ("cpu", _) => None,
            ("cuda", _) => Some(Vec::new()),
            (_, Some(list)) if (1..list.len()).all(|at| !list[..at].contains(&list[at])) => {
                Some(list)
            }
            _ => {
                return Err(Error::config(format!(
                    "`{text}` is no device; write cpu, cuda for all GPUs, or cuda:0,2 with each GPU once"
                )));
            }
        };
        Ok(Self { gpus, tf32, ..Self::default() })
    }

    /// The devices of a pipeline's stage, whose `device` has been checked.
    pub fn of_stage(device: &str, tf32: bool) -> Result<Self> {
        Self::parse(if device.starts_with("cpu:") { "cpu" } else { device }, tf32)
    }

    /// Checks a layer's `device`.
    pub(crate) fn check_layers(device: &str) -> Result<()> {
        let is_pool = device.strip_prefix("cpu:").is_some_and(|pool| pool.parse::<u16>().is_ok());
        require(
            is_pool || Self::parse(device, false).is_ok(),
            "device",
            format!(
                "`{device}` is no device; write cpu, cpu:N for threads of its own, cuda or cuda:N"
            ),
        )
    }

    /// A layer's device in a canonical spelling. Plain `cuda` means the GPUs that `default` lists.
    pub(crate) fn of_layer(given: Option<&str>, default: &str) -> String {
        let text = match given {
            Some("cuda") if default.starts_with("cuda") => default,
            given => given.unwrap_or(default),
        };
        let Some((kind, list)) = text.split_once(':') else { return text.to_owned() };
        let numbers = list.split(',').filter_map(|number| number.trim().parse::<usize>().ok());
        match (kind, numbers.map(|number| number.to_string()).collect::<Vec<_>>().join(",")) {
            ("cpu", pool) if pool == "0" => "cpu".to_owned(),
            (_, list) => format!("{kind}:{list}"),
        }
    }

    /// Whether all tables are in host memory.
    pub(crate) fn keeps_tables_on_host(&self) -> bool {
        !self.are_gpus() || self.plain_gpu || self.shard.size > 1
    }

    /// Whether workers compute on GPUs.
    pub fn are_gpus(&self) -> bool {
        self.gpus.is_some()
    }
}
