//! Where workers compute: the value of `trainer.device`.

use oxteam_base::{Error, Result};

use crate::Shard;

/// The CPU, or a list of GPUs.
#[derive(Clone, Debug, Default)]
pub struct Devices {
    /// `None` for the CPU; empty for all GPUs.
    pub(crate) gpus: Option<Vec<usize>>,
    pub(crate) tf32: bool,
    /// A step's gradients of the layers stay on the GPUs, and are summed there.
    pub sums_on_gpus: bool,
    /// This rank's place among those that share the tables.
    pub shard: Shard,
    /// Its place among those on this machine, which share the listed GPUs.
    pub neighbours: Shard,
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

    /// Whether workers compute on GPUs.
    pub fn are_gpus(&self) -> bool {
        self.gpus.is_some()
    }
}
