//! Running a program: plans, the shared parameters, workers' scopes, updates and statistics.

mod backend;
mod cpu;
mod cuda;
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
use self::cuda::CudaScope;
pub use self::gradients::Gradients;
pub use self::health::{Findings, Health, Probes};
pub use self::onnx::{OnnxData, to_onnx};
use self::parameters::Parameters;
use self::plan::{Bucket, Extent, Task};
pub use self::plan::{Cut, Direction, Plan, TaskView, Wanted};
pub use self::root::{RootScope, StageRoot};
pub use self::scope::Scope;
use self::stats::MetricBuffers;
pub use self::stats::Stats;
use self::update::UpdateScratch;
pub use self::update::{Combine, Update};
use crate::device::cuda::COMMON_SOURCE;
use crate::ops::OP_KERNELS;
use crate::params::PARAM_KERNELS;

/// The parts of the one CUDA program. Each may use what those before it define.
pub(crate) fn cuda_sources() -> Vec<&'static str> {
    [&[COMMON_SOURCE][..], &PARAM_KERNELS, &[include_str!("stats/metrics.cu")], OP_KERNELS].concat()
}
