//! Owned handles over the driver API.
//!
//! Each call makes its context current only while it lasts, so any thread may use any handle and
//! the caller's own context is left alone. Host memory that the device reads or writes is guarded
//! here; device memory is the callers' to keep in order, and a mistake there cannot reach the host.

mod memory;
mod module;
mod stream;

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use oxteam_base::{Error, Result};

pub(crate) use self::memory::Memory;
pub(crate) use self::memory::Pinned;
pub use self::module::Argument;
pub(crate) use self::module::Module;
pub(crate) use self::stream::{Event, Graph, Stream};
use super::device_error;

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

const LESS_MEMORY: &str = "lower dataset.batch_size or dataset.readers, or keep large tables in host memory with device = \"cpu\" on the table";

fn check(result: CUresult, action: &str) -> Result<()> {
    let advice = match result {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_NO_DEVICE => {
            "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or set trainer.device = \"cpu\""
        }
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            "this libcuda is the toolkit's stub; take its `stubs` folder off LD_LIBRARY_PATH"
        }
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            "libcuda and the kernel module differ in version; reboot, or reinstall the driver"
        }
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => LESS_MEMORY,
        _ => "`oxteam doctor` tests the GPUs",
    };
    Err(device_error(format!("cannot {action}: {result:?}; {advice}")))
}

pub(super) fn version() -> Result<(u32, u32)> {
    let mut version = 0;
    // SAFETY: it writes one int, and needs no cuInit.
    check(unsafe { sys::cuDriverGetVersion(&mut version) }, "ask for the driver's version")?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// Starts the driver. At least 1.
pub(super) fn device_count() -> Result<usize> {
    let mut count = 0;
    // SAFETY: cuInit may be repeated, and the second call writes one int.
    unsafe {
        check(sys::cuInit(0), "start CUDA")
            .and_then(|()| check(sys::cuDeviceGetCount(&mut count), "count the GPUs"))?
    };
    check(
        if count > 0 { CUresult::CUDA_SUCCESS } else { CUresult::CUDA_ERROR_NO_DEVICE },
        "start CUDA",
    )
    .map(|()| count as usize)
}

pub(crate) struct DeviceInfo {
    device: sys::CUdevice,
    pub name: String,
    /// 90 for sm_90.
    pub capability: u32,
    pub bytes: usize,
}

impl DeviceInfo {
    pub fn query(ordinal: usize) -> Result<Self> {
        use sys::CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
        };
        let (mut device, mut major, mut minor, mut bytes, mut name) = (0, 0, 0, 0, [0u8; 256]);
        let check = |result| check(result, &format!("query GPU {ordinal}"));
        // SAFETY: each call writes one value of its pointer's type, or at most 255 bytes of name.
        unsafe {
            check(sys::cuDeviceGet(&mut device, ordinal as i32))?;
            check(sys::cuDeviceGetAttribute(&mut major, MAJOR, device))?;
            check(sys::cuDeviceGetAttribute(&mut minor, MINOR, device))?;
            check(sys::cuDeviceTotalMem_v2(&mut bytes, device))?;
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        let name =
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { device, name, capability: (10 * major + minor) as u32, bytes })
    }
}

/// A handle of the driver's. Its owner keeps it valid, and destroys it on drop.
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
        let (info, mut raw) = (DeviceInfo::query(ordinal)?, null_mut());
        // SAFETY: the device came from cuDeviceGet, and the call writes one handle.
        let result = unsafe { sys::cuDevicePrimaryCtxRetain(&mut raw, info.device) };
        check(result, &format!("open GPU {ordinal}"))?;
        Ok(Arc::new(Self { raw: Handle(raw), ordinal, info }))
    }

    /// Runs `work` with this context current.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        // SAFETY: the context is retained while `self` lives.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.raw.0) }, "use the GPU")
            .map_err(|error| self.blame(error))?;
        let result = work();
        // SAFETY: it pops what was just pushed, and writes one handle.
        check(unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) }, "use the GPU").map(|()| result)
    }

    /// Lets copies to and from `peer` go directly, where the two GPUs are wired for that.
    pub fn connect(&self, peer: &Self) -> Result<()> {
        // It fails if they are not, or are connected already. Copies work in any case.
        // SAFETY: both contexts are retained.
        self.enter(|| unsafe { sys::cuCtxEnablePeerAccess(peer.raw.0, 0) }).map(drop)
    }

    pub fn blame(&self, error: Error) -> Error {
        error.context(format!("GPU {} ({})", self.ordinal, self.info.name))
    }

    fn call(&self, action: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        check(self.enter(call)?, action).map_err(|error| self.blame(error))
    }

    /// For a drop, which has nobody to tell. A broken context has already failed the run.
    fn destroy(&self, call: impl FnOnce() -> CUresult) {
        let _ = self.enter(call);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it balances `retain`, and every handle of this context held an `Arc` of it.
        let _ = unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.info.device) };
    }
}
