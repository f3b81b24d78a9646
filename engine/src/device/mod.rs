//! What the processors offer: vector instructions, matrix products, and CUDA's streams and memory.

pub(crate) mod cuda;
mod devices;
pub(crate) mod math;
pub(crate) mod matmul;
mod shard;
pub(crate) mod simd;
mod wire;

pub use self::devices::Devices;
pub use self::matmul::Precision;
pub use self::shard::Shard;
pub use self::wire::Wire;
