//! Contexts, memory, streams and kernels, over cudarc's checked layer (`result`).
//!
//! Each call makes its context current only while it lasts, so any thread may use any handle and
//! the caller's own context is left alone. cudarc's safe layer does not do that: it leaves its
//! context current. The raw layer (`sys`) is used where the checked one lacks a call.
//!
//! These types keep the host away from its memory while the device reads or writes it. Callers must
//! order the uses of device memory themselves, but a mistake there cannot reach the host.

mod memory;
mod module;
mod stream;

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUresult};
use oxteam_base::{Error, Result};

pub(crate) use self::memory::Memory;
pub(crate) use self::memory::Pinned;
pub use self::module::Argument;
pub(crate) use self::module::Module;
pub(crate) use self::stream::{Event, Graph, Stream};
use super::device_error;

/// Every function of the driver that is called, directly or through cudarc's checked layer.
pub(super) const SYMBOLS: &[&str] = &[
    "cuCtxEnablePeerAccess",
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetCount",
    "cuDeviceGetName",
    "cuDevicePrimaryCtxRelease_v2",
    "cuDevicePrimaryCtxRetain",
    "cuDeviceTotalMem_v2",
    "cuDriverGetVersion",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventElapsedTime",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuGraphDestroy",
    "cuGraphExecDestroy",
    "cuGraphInstantiateWithFlags",
    "cuGraphLaunch",
    "cuInit",
    "cuLaunchKernel",
    "cuMemAlloc_v2",
    "cuMemFreeHost",
    "cuMemFree_v2",
    "cuMemGetInfo_v2",
    "cuMemHostAlloc",
    "cuMemcpyDtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyPeerAsync",
    "cuMemsetD32Async",
    "cuModuleGetFunction",
    "cuModuleLoadData",
    "cuModuleUnload",
    "cuStreamBeginCapture_v2",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamEndCapture",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
];

fn check<T>(outcome: Result<T, DriverError>, action: &str) -> Result<T> {
    outcome.map_err(|DriverError(code)| driver_error(code, action))
}

fn driver_error(code: CUresult, action: &str) -> Error {
    let advice = match code {
        CUresult::CUDA_ERROR_NO_DEVICE => {
            "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or set trainer.device = \"cpu\""
        }
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            "this libcuda is the toolkit's stub; take its `stubs` folder off LD_LIBRARY_PATH"
        }
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            "libcuda and the kernel module differ in version; reboot, or reinstall the driver"
        }
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            "lower dataset.batch_size or dataset.readers, or keep large tables in host memory with device = \"cpu\" on the table"
        }
        _ => "`oxteam doctor` tests the GPUs",
    };
    device_error(format!("cannot {action}: {code:?}; {advice}"))
}

pub(super) fn version() -> Result<(u32, u32)> {
    let mut version = 0;
    // SAFETY: it writes one int, and needs no cuInit.
    let code = unsafe { sys::cuDriverGetVersion(&mut version) };
    check(code.result(), "ask for the driver's version")?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// Starts the driver, and counts the GPUs. It fails if there are none.
pub(super) fn device_count() -> Result<usize> {
    check(result::init(), "start CUDA")?;
    match check(result::device::get_count(), "count the GPUs")? {
        0 => Err(driver_error(CUresult::CUDA_ERROR_NO_DEVICE, "start CUDA")),
        count => Ok(count as usize),
    }
}

pub(crate) struct DeviceInfo {
    device: sys::CUdevice,
    pub name: String,
    /// The compute capability, such as 90 for sm_90.
    pub capability: u32,
    pub bytes: usize,
}

impl DeviceInfo {
    pub fn query(ordinal: usize) -> Result<Self> {
        use sys::CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
        };
        // SAFETY: the device comes from the driver.
        let query = || unsafe {
            let device = result::device::get(ordinal as i32)?;
            let attribute = |which| result::device::get_attribute(device, which);
            let capability = (10 * attribute(MAJOR)? + attribute(MINOR)?) as u32;
            let bytes = result::device::total_mem(device)?;
            Ok(Self { device, name: result::device::get_name(device)?, capability, bytes })
        };
        check(query(), &format!("query GPU {ordinal}"))
    }
}

/// A raw handle that threads may share. Its owner keeps it valid, and destroys it on drop.
#[derive(Clone, Copy)]
pub(crate) struct Handle<T>(pub T);

// SAFETY: the driver API is thread-safe, and its handles belong to a context, not to a thread.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// A GPU's primary context, which cuBLAS and other libraries in the process share.
pub(crate) struct Context {
    raw: Handle<sys::CUcontext>,
    ordinal: usize,
    pub info: DeviceInfo,
}

impl Context {
    pub fn retain(ordinal: usize) -> Result<Arc<Self>> {
        let info = DeviceInfo::query(ordinal)?;
        // SAFETY: the device came from the driver.
        let retained = unsafe { result::primary_ctx::retain(info.device) };
        let raw = check(retained, &format!("open GPU {ordinal}"))?;
        Ok(Arc::new(Self { raw: Handle(raw), ordinal, info }))
    }

    /// Runs `work` with this context current.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        // SAFETY: the context is retained while `self` lives.
        self.check(unsafe { sys::cuCtxPushCurrent_v2(self.raw.0) }.result(), "use the GPU")?;
        let outcome = work();
        // SAFETY: it pops what was just pushed, and writes one handle.
        check(unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) }.result(), "use the GPU")?;
        Ok(outcome)
    }

    /// Lets copies to and from `peer` go directly, if the two GPUs support peer access.
    pub fn enable_peer_access(&self, peer: &Self) -> Result<()> {
        // The call fails if they do not, or if access is on already. Copies work in any case.
        // SAFETY: both contexts are retained.
        self.enter(|| unsafe { sys::cuCtxEnablePeerAccess(peer.raw.0, 0) }).map(drop)
    }

    /// Adds the GPU's number and name to an error.
    pub fn label(&self, error: Error) -> Error {
        error.context(format!("GPU {} ({})", self.ordinal, self.info.name))
    }

    fn check<T>(&self, outcome: Result<T, DriverError>, action: &str) -> Result<T> {
        check(outcome, action).map_err(|error| self.label(error))
    }

    /// Makes a call with this context current. Its error says "cannot" and then `action`.
    fn call<T>(&self, action: &str, call: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        self.check(self.enter(call)?, action)
    }

    /// Makes a call in a `drop`. Its error is ignored, since a broken context has failed the run.
    fn destroy(&self, call: impl FnOnce() -> Result<(), DriverError>) {
        let _ = self.enter(call);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it balances `retain`, and every handle of this context held an `Arc` of it.
        let _ = unsafe { result::primary_ctx::release(self.info.device) };
    }
}
