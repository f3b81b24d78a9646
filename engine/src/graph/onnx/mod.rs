//! What an op builds its ONNX form with.

mod graph;
pub(crate) mod proto;

pub use self::graph::{Graph, Operand};
pub(crate) use self::proto::{BOOL, FLOAT, INT64, int, ints};
