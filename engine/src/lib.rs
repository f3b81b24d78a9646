//! The model as data, and what runs it. Applications depend on `oxteam`, never on this crate.

mod desc;
mod device;

mod params;
mod search;

mod graph;

mod ops;

mod passes;

mod exec;

mod models;

pub use desc::{
    LayerDesc, MetricDesc, MetricOp, ModelDesc, OptimizerDesc, OptimizerOverride, OptimizerType,
    Preset, PresetSettings, PresetTask, Schedule, TableDesc, TablePrecision, WhenFull,
};
pub use device::simd::vector_instructions;
pub use device::{Devices, Precision, Shard, Wire};
pub use exec::{
    BatchIds, Combine, Cut, DenseShard, Direction, Findings, Gradients, Health, LoadedBatch,
    MergedIds, OnBucket, OnnxData, Plan, Probes, RankGradients, RootScope, Routes, RowFetcher,
    RowServer, Scope, StageRoot, Stats, TableChange, TaskView, Update, Wanted, to_onnx,
};
pub use graph::{LayerSetup, Op, OpRegistry, ParamKind, Program, Ranking, Role, Step, ValueId};
pub use ops::{PeerLink, Peers, builtin_ops};
pub use oxteam_cuda::{CudaReport, probe_cuda};
pub use params::{GpuRoutes, INDEX_BYTES, Init, SortedIds, StateArray, TableSize};
pub use passes::{Carried, Partition, StageProgram, WarmStart};
pub use search::{Found, InvertedFile, ItemVectors, Query};
