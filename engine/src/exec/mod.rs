//! Running a program: plans, the shared parameters, workers' scopes, updates and statistics.

mod backend;
mod cpu;
mod cuda;
mod exchange;
mod gradients;
mod health;
mod onnx;
mod parameters;
mod plan;
mod root;
mod scope;
mod stats;
mod update;

pub use self::backend::OnBucket;
use self::backend::{Backend, first_lock};
use self::cpu::CpuScope;
use self::cuda::{CudaScope, STEP_KERNELS};
pub use self::exchange::{BatchIds, DenseShard, MergedIds, Routes, RowServer};
pub use self::gradients::{Gradients, RankGradients};
pub use self::health::{Findings, Health, Probes};
pub use self::onnx::{OnnxData, to_onnx};
use self::parameters::Parameters;
use self::plan::{Bucket, Extent, Task};
pub use self::plan::{Cut, Direction, Plan, TaskView, Wanted};
pub use self::root::{RootScope, StageRoot, TableChange};
pub use self::scope::{LoadedBatch, RowFetcher, Scope};
use self::stats::MetricBuffers;
pub use self::stats::Stats;
use self::update::UpdateScratch;
pub use self::update::{Combine, Update};
use crate::device::cuda::DEVICE_KERNELS;
use crate::ops::OP_KERNELS;
use crate::params::PARAM_KERNELS;

/// The parts of the one CUDA program. Each may use what those before it define.
pub(crate) fn cuda_sources() -> Vec<&'static str> {
    let metrics = [include_str!("stats/metrics.cu")];
    [&DEVICE_KERNELS[..], &PARAM_KERNELS, &STEP_KERNELS, &metrics, OP_KERNELS].concat()
}

#[cfg(test)]
mod tests {
    use oxteam_cuda::{compile, kernels};

    #[test]
    #[ignore = "needs NVRTC 12 and 13; tests/cuda/run.sh installs them and runs this"]
    fn every_kernel_compiles_without_spills_or_warnings() {
        let sources = super::cuda_sources();
        for capability in [70, 80, 90] {
            let (cubin, log) =
                compile(&sources.concat(), capability, &["--ptxas-options=-v"]).unwrap();
            assert!(cubin.starts_with(b"\x7fELF") && !log.contains("warning"), "{log}");
            for (name, _) in kernels(&sources) {
                let properties = log.split_once(&format!("Function properties for {name}\n"));
                let line = properties.and_then(|(_, rest)| rest.lines().next()).expect(name);
                let clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
                assert!(line.ends_with(clean), "{name} on sm_{capability}: {line}");
            }
            assert_eq!(log.matches("Compiling entry function").count(), kernels(&sources).count());
        }
    }
}
