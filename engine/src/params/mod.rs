//! All that outlives a step: dense parameters, tables, and the optimizers that update them.

mod dense;
mod init;
mod optimizer;
mod spec;
mod table;

pub use self::dense::GpuRoutes;
pub(crate) use self::dense::{DenseParams, GpuDense, HostDense, Replica};
pub use self::init::Init;
pub(crate) use self::init::Initializer;
pub use self::optimizer::StateArray;
pub(crate) use self::optimizer::{
    Clock, Decay, GpuRule, Optimizer, PREFETCH_DISTANCE, RowRef, Rows, UpdateInfo,
};
pub(crate) use self::spec::{ParamSpec, TableSpec};
pub(crate) use self::table::{
    BULK, Distinct, GpuIds, GpuTable, Lookup, Merger, Part, Table, TableGradient, WeightedGradient,
    Which, WorkingSet, lane_shift,
};
pub use self::table::{INDEX_BYTES, SortedIds, TableSize};

/// The kernels of the optimizers, then those of the tables, which call them.
pub(crate) const PARAM_KERNELS: [&str; 3] =
    [include_str!("optimizer/optimizer.cu"), table::TABLE_KERNELS[0], table::TABLE_KERNELS[1]];
