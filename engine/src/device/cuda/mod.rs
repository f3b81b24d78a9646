//! A trainer's GPUs, and what all work on them needs.

mod arena;
mod packer;
mod param_gpu;
mod products;
mod queue;
mod sort;
mod view;

use std::sync::Arc;

use oxteam_base::{Error, Result};
pub(crate) use oxteam_cuda::{
    Argument, Context, Epilogue, Event, Factor, Graph, Memory, Pinned, Stream, device_error,
};
use oxteam_cuda::{Blas, DeviceInfo, Module};

pub(crate) use self::arena::Arena;
pub(crate) use self::packer::Packer;
pub(crate) use self::param_gpu::{ParamGpu, Utility};
pub(crate) use self::products::{ProductOptions, Products};
pub(crate) use self::queue::{BLOCK, Queue, WARP};
pub(crate) use self::sort::Sort;
pub use self::view::View;
use crate::device::{Devices, Shard};

/// What all other CUDA sources build on.
pub(crate) const DEVICE_KERNELS: [&str; 3] =
    [include_str!("common.cu"), include_str!("products.cu"), include_str!("sort.cu")];

/// A GPU with the kernels loaded.
pub(crate) struct Gpu {
    module: Module,
    pub context: Arc<Context>,
}

/// The GPUs of a trainer. Each holds a shard of the tables, and the first also the dense parameters.
pub(crate) struct Gpus {
    pub all: Vec<Arc<ParamGpu>>,
    pub ordinals: Vec<usize>,
    /// A `sync` step's dense gradients are summed in GPU memory, not on the host.
    pub sums_gradients: bool,
    pub products: ProductOptions,
    /// `trainer.plain_gpu`.
    pub is_plain: bool,
}

impl Gpus {
    /// Loads the kernels of `sources` on each GPU. `None` for the CPU.
    pub fn open(devices: &Devices, sources: &[&'static str]) -> Result<Option<Self>> {
        if !devices.are_gpus() {
            return Ok(None);
        }
        let count = oxteam_cuda::device_count()?;
        let ordinals = devices.own_gpus(count);
        if let Some(missing) = ordinals.iter().find(|ordinal| **ordinal >= count) {
            let problem = format!(
                "there is no GPU {missing}; this process sees {count}, numbered from 0 (`oxteam doctor` lists them)"
            );
            return Err(Error::config(problem));
        }
        let open = |ordinal: usize| {
            let context = Context::retain(ordinal)?;
            let module = Module::load(&context, sources)?;
            Blas::check_library(&context)?;
            ParamGpu::new(&Arc::new(Gpu { module, context })).map(Arc::new)
        };
        let all: Vec<_> = ordinals.iter().copied().map(open).collect::<Result<_>>()?;
        let contexts = || all.iter().map(|it| &it.gpu.context);
        for own in contexts() {
            let mut others = contexts().filter(|other| other.ordinal != own.ordinal);
            others.try_for_each(|other| own.enable_peer_access(other))?;
        }
        let oldest = contexts().map(|context| context.info.capability).min().unwrap_or(0);
        let products = ProductOptions::new(devices, oldest);
        let (sums_gradients, is_plain) = (devices.sums_on_gpus, devices.plain_gpu);
        Ok(Some(Self { all, ordinals, sums_gradients, products, is_plain }))
    }

    pub fn first(&self) -> &ParamGpu {
        &self.all[0]
    }
}

impl Devices {
    /// The numbers of this rank's GPUs, on a machine that has `count`.
    fn own_gpus(&self, count: usize) -> Vec<usize> {
        let listed = self.gpus.clone().unwrap_or_default();
        let all = if listed.is_empty() { (0..count).collect() } else { listed };
        // The ranks on a machine divide the GPUs. If there are fewer GPUs than ranks, the launcher
        // or the config has already given each rank its own.
        let Shard { rank, size } = self.neighbours;
        match all.len() {
            len if len >= size => all[rank * len / size..(rank + 1) * len / size].to_vec(),
            _ => all,
        }
    }

    /// What this rank's GPUs are. There are none if there is no driver to ask.
    fn found_gpus(&self) -> Vec<DeviceInfo> {
        let count = self.gpus.as_ref().and_then(|_| oxteam_cuda::device_count().ok()).unwrap_or(0);
        let existing = self.own_gpus(count).into_iter().filter(|ordinal| *ordinal < count);
        existing.filter_map(|ordinal| DeviceInfo::query(ordinal).ok()).collect()
    }

    /// The number of GPUs that this rank will use, and at least one.
    pub fn gpu_count(&self) -> usize {
        self.found_gpus().len().max(1)
    }

    /// The memory that they have for something that is divided evenly between them.
    pub(crate) fn gpu_bytes(&self) -> usize {
        let gpus = self.found_gpus();
        gpus.iter().map(|gpu| gpu.bytes).min().unwrap_or(0) * gpus.len()
    }
}
