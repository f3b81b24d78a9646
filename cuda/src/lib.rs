//! CUDA's driver, NVRTC and cuBLAS. Applications depend on `oxteam`, never on this crate.
//!
//! The libraries are loaded at run time, so one binary serves machines with and without them. Each
//! call makes its context current only while it lasts, so any thread may use any handle, and the
//! caller's own context is left alone.
//!
//! These types keep the host away from its memory while the device reads or writes it. Callers must
//! order the uses of device memory themselves, but a mistake there cannot reach the host.

mod api;
mod device_waits;
mod folders;
mod libraries;

mod compile;
mod context;
mod memory;
mod module;
mod stream;

mod blas;
mod blas_lt;
mod probe;

pub use self::api::device_error;
pub use self::blas::{Blas, Factor};
pub use self::blas_lt::{Arithmetic, Epilogue};
pub use self::compile::{compile, kernels};
pub use self::context::{Context, DeviceInfo, Handle, device_count};
pub use self::device_waits::{NoDeviceWaits, waiting_for_device};
pub use self::folders::nvidia_folders;
pub use self::memory::{Memory, Pinned};
pub use self::module::{Argument, Module};
pub use self::probe::{CudaReport, probe_cuda};
pub use self::stream::{Event, Graph, RawStream, Stream};
