//! What this machine has of CUDA, for `oxteam doctor`.

use oxteam_base::Result;

use crate::context::{DeviceInfo, device_count};
use crate::libraries::{self, Loaded};

/// The libraries and the GPUs that were found.
pub struct CudaReport {
    /// The driver, NVRTC and cuBLAS: each one's version and place, or what is wrong with it. Cards
    /// of different ages may need two releases of one.
    pub libraries: Vec<(&'static str, Result<String>)>,
    /// A description of each GPU, by number. `None` if there is no driver at all.
    pub gpus: Option<Result<Vec<String>>>,
}

/// Looks for CUDA's libraries and GPUs.
pub fn probe_cuda() -> CudaReport {
    let gpus: Result<Vec<_>> =
        device_count().and_then(|count| (0..count).map(DeviceInfo::query).collect());
    let capabilities = match &gpus {
        Ok(gpus) => gpus.iter().map(|gpu| gpu.capability).collect(),
        Err(_) => vec![u32::MAX],
    };
    let mut found = vec![("driver", libraries::driver().map(describe))];
    found.extend(capabilities.iter().map(|it| ("NVRTC", libraries::nvrtc(*it).map(describe))));
    found.extend(capabilities.iter().map(|it| ("cuBLAS", libraries::cublas(*it).map(describe))));
    found.dedup_by_key(|(name, text)| (*name, text.clone().map_err(|error| error.to_string())));
    let of_gpu = |DeviceInfo { name, capability, bytes, .. }| {
        format!("{name}, sm_{capability}, {:.1} GB", bytes as f64 / 1e9)
    };
    let gpus = gpus.map(|gpus| gpus.into_iter().map(of_gpu).collect());
    CudaReport { libraries: found, gpus: libraries::has_driver().then_some(gpus) }
}

fn describe<T>(Loaded { version: (major, minor), folder, .. }: &Loaded<T>) -> String {
    match folder.is_absolute() {
        true => format!("CUDA {major}.{minor}, in {}", folder.display()),
        false => format!("CUDA {major}.{minor}, on the library path"),
    }
}
