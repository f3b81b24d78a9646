//! The model as a static program of named values, and the interface that ops implement.

mod launch;
mod layer;
mod metric;
pub(crate) mod onnx;
mod op;
mod program;
mod step;

pub use self::launch::{CudaOp, Launch};
pub(crate) use self::launch::{Views, Workspace};
pub use self::layer::LayerSetup;
pub(crate) use self::layer::{MAX_FLOATS, init_range};
pub(crate) use self::metric::MetricSpec;
pub use self::metric::Ranking;
pub use self::op::{Access, Loss, Op, OpRegistry, Pooling, Semantics};
pub(crate) use self::program::{Backward, Node, ROW_KEYS, Sampling};
pub use self::program::{ParamKind, Program, Role, ValueId};
pub use self::step::Step;
pub(crate) use self::step::{Location, Scratch, Values};
