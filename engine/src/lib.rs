//! The model as data, and what runs it: programs, ops, autodiff, plans, scopes, tables, optimizers
//! and statistics. Applications depend on `oxteam`, never on this crate.

mod autodiff;
mod buckets;
mod cuda;
mod dense;
mod desc;
mod devices;
mod layer;
mod matmul;
mod onnx;
mod op;
mod ops;
mod optimizer;
mod persist;
mod plan;
mod program;
mod root;
mod scope;
mod shard;
mod simd;
mod split;
mod stats;
mod table;
mod update;
mod weighting;

pub use cuda::{CudaReport, probe_cuda};
pub use desc::{LayerDesc, MetricDesc, MetricOp, ModelDesc, TableDesc};
pub use devices::Devices;
pub use layer::{Init, LayerSetup};
pub use onnx::{OnnxData, to_onnx};
pub use op::{Op, OpRegistry, Step};
pub use ops::{PeerLink, Peers, builtin_ops};
pub use optimizer::{Optimizer, OptimizerDesc, OptimizerType};
pub use plan::{Half, Plan, TaskView};
pub use program::{Program, Role, ValueId};
pub use root::{ParamKind, RootScope, StageRoot};
pub use scope::{Gradients, OnBucket, Scope};
pub use shard::Shard;
pub use simd::vector_instructions;
pub use split::{Cut, Partition, StageProgram, Wanted};
pub use stats::Stats;
pub use update::{GpuRoutes, Update};
