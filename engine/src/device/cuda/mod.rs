//! CUDA's libraries, streams and memory. The libraries are loaded at run time, so one binary serves
//! machines with and without them.

mod blas;
mod compile;
mod driver;
mod libraries;
mod packer;
mod param_gpu;
mod queue;
mod view;

use std::sync::Arc;

use oxteam_base::{Error, ErrorKind, Result};

pub(crate) use self::blas::Blas;
use self::driver::Module;
pub(crate) use self::driver::{Argument, Context, Event, Graph, Memory, Pinned, Stream};
pub(crate) use self::packer::Packer;
pub(crate) use self::param_gpu::{ParamGpu, Utility};
pub(crate) use self::queue::{BLOCK, Queue};
pub(crate) use self::view::Operand;
pub use self::view::View;
use crate::device::{Devices, Shard};

/// What all other CUDA sources build on.
pub(crate) const COMMON_SOURCE: &str = include_str!("common.cu");

pub(crate) fn device_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, message)
}

/// A GPU with the kernels loaded.
pub(crate) struct Gpu {
    module: Module,
    pub context: Arc<Context>,
}

/// The GPUs of a trainer. The first one holds the parameters.
pub(crate) struct Gpus {
    pub all: Vec<Arc<Gpu>>,
    pub ordinals: Vec<usize>,
    /// A `sync` step's dense gradients are summed in GPU memory, not on the host.
    pub sums_gradients: bool,
    pub first: Arc<ParamGpu>,
    pub tf32: bool,
}

impl Gpus {
    /// Loads the kernels of `sources` on each GPU. `None` for the CPU.
    pub fn open(devices: &Devices, sources: &[&'static str]) -> Result<Option<Self>> {
        let Some(listed) = &devices.gpus else { return Ok(None) };
        let count = libraries::load_all().and_then(|()| driver::device_count())?;
        let mut ordinals = if listed.is_empty() { (0..count).collect() } else { listed.clone() };
        // The ranks on a machine divide the GPUs. If there are fewer GPUs than ranks, the launcher
        // or the config has already given each rank its own.
        let Shard { rank, size } = devices.neighbours;
        if ordinals.len() >= size {
            ordinals =
                ordinals[rank * ordinals.len() / size..(rank + 1) * ordinals.len() / size].to_vec();
        }
        if let Some(missing) = ordinals.iter().find(|ordinal| **ordinal >= count) {
            let problem = format!(
                "there is no GPU {missing}; this process sees {count}, numbered from 0 (`oxteam doctor` lists them)"
            );
            return Err(Error::config(problem));
        }
        let open = |ordinal: usize| {
            let context = Context::retain(ordinal)?;
            let module = Module::load(
                &context,
                &compile::cubin(sources, context.info.capability)?,
                compile::kernels(sources),
            )?;
            Ok(Arc::new(Gpu { module, context }))
        };
        let all: Vec<_> = ordinals.iter().copied().map(open).collect::<Result<_>>()?;
        for other in &all[1..] {
            other
                .context
                .enable_peer_access(&all[0].context)
                .and_then(|()| all[0].context.enable_peer_access(&other.context))?;
        }
        let (first, sums_gradients) = (Arc::new(ParamGpu::new(&all[0])?), devices.sums_on_gpus);
        Ok(Some(Self { all, ordinals, sums_gradients, first, tf32: devices.tf32 }))
    }
}

/// What this machine has of CUDA, for `oxteam doctor`.
pub struct CudaReport {
    /// The driver, NVRTC and cuBLAS: each one's version and place, or what is wrong with it.
    pub libraries: Vec<(&'static str, Result<String>)>,
    /// A description of each GPU, by number. `None` if there is no driver at all.
    pub gpus: Option<Result<Vec<String>>>,
}

/// Looks for CUDA's libraries and GPUs.
pub fn probe_cuda() -> CudaReport {
    let describe = |ordinal: usize| {
        let driver::DeviceInfo { name, capability, bytes, .. } =
            driver::DeviceInfo::query(ordinal)?;
        Ok(format!("{name}, sm_{capability}, {:.1} GB", bytes as f64 / 1e9))
    };
    let gpus = libraries::has_driver().then(|| {
        libraries::driver().and_then(|_| (0..driver::device_count()?).map(describe).collect())
    });
    CudaReport { libraries: libraries::report(), gpus }
}
