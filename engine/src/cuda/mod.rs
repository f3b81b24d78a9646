//! Training on CUDA devices. NVIDIA's libraries are loaded at run time, so one binary serves
//! machines with and without them.

mod blas;
mod compile;
mod driver;
mod frame;
mod home;
mod launch;
mod libraries;
mod scope;
mod staging;
mod table;

use std::sync::Arc;

use oxteam_base::{Error, ErrorKind, Result};

pub(crate) use self::driver::Memory;
use self::driver::{Context, Module};
pub(crate) use self::home::{DeviceDense, Home};
pub use self::launch::{CudaOp, Launch, View};
pub(crate) use self::launch::{Lane, Operand};
pub(crate) use self::scope::CudaScope;
pub(crate) use self::table::DeviceTable;
use crate::{Devices, Shard};

fn device_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, message)
}

/// A GPU with the kernels loaded.
pub(crate) struct Gpu {
    module: Module,
    context: Arc<Context>,
}

/// The GPUs of a trainer. The first one is the home of the parameters.
pub(crate) struct Gpus {
    all: Vec<Arc<Gpu>>,
    pub ordinals: Vec<usize>,
    pub sums_gradients: bool,
    pub home: Arc<Home>,
    tf32: bool,
}

impl Gpus {
    /// `None` for the CPU.
    pub fn open(devices: &Devices) -> Result<Option<Self>> {
        let Some(listed) = &devices.gpus else { return Ok(None) };
        let count = libraries::load_all().and_then(|()| driver::device_count())?;
        let mut ordinals = if listed.is_empty() { (0..count).collect() } else { listed.clone() };
        // With too few to share out, the launcher or the config has given each rank its own.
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
                &compile::cubin(context.info.capability)?,
                compile::kernels(),
            )?;
            Ok(Arc::new(Gpu { module, context }))
        };
        let all: Vec<_> = ordinals.iter().copied().map(open).collect::<Result<_>>()?;
        for away in &all[1..] {
            away.context
                .connect(&all[0].context)
                .and_then(|()| all[0].context.connect(&away.context))?;
        }
        let (home, sums_gradients) = (Arc::new(Home::new(&all[0])?), devices.sums_on_gpus);
        Ok(Some(Self { all, ordinals, sums_gradients, home, tf32: devices.tf32 }))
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
