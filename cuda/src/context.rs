//! GPUs and their contexts.

use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use oxteam_base::{Error, Result};

use crate::api::{Code, Driver, code_name, device_error};
use crate::device_waits::waiting_for_device;
use crate::libraries;

const NO_DEVICE: Code = CUresult::CUDA_ERROR_NO_DEVICE as Code;
const STUB_LIBRARY: Code = CUresult::CUDA_ERROR_STUB_LIBRARY as Code;
const DRIVER_MISMATCH: Code = CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH as Code;
const OUT_OF_MEMORY: Code = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code;
const NOT_READY: Code = CUresult::CUDA_ERROR_NOT_READY as Code;

fn check(api: &Driver, code: Code, action: &str) -> Result<()> {
    let advice = match code {
        0 => return Ok(()),
        NO_DEVICE => {
            "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or set trainer.device = \"cpu\""
        }
        STUB_LIBRARY => {
            "this libcuda is the toolkit's stub; take its `stubs` folder off LD_LIBRARY_PATH"
        }
        DRIVER_MISMATCH => {
            "libcuda and the kernel module differ in version; reboot, or reinstall the driver"
        }
        OUT_OF_MEMORY => {
            "lower dataset.batch_size or trainer.streams, or keep large tables in host memory with device = \"cpu\" on the table"
        }
        _ => "`oxteam doctor` tests the GPUs",
    };
    let mut name = null();
    // SAFETY: it writes a pointer to a static string, or null for a code that it does not know.
    let name = unsafe {
        (api.cuGetErrorName)(code, &mut name);
        code_name(code, name)
    };
    Err(device_error(format!("cannot {action}: {name}; {advice}")))
}

/// Starts the driver, and counts the GPUs. It fails if there are none.
pub fn device_count() -> Result<usize> {
    let (api, mut count) = (&libraries::driver()?.api, 0);
    // SAFETY: it takes no pointer.
    check(api, unsafe { (api.cuInit)(0) }, "start CUDA")?;
    // SAFETY: it writes one int.
    check(api, unsafe { (api.cuDeviceGetCount)(&mut count) }, "count the GPUs")?;
    check(api, if count == 0 { NO_DEVICE } else { 0 }, "start CUDA").map(|()| count as usize)
}

/// What a GPU is.
pub struct DeviceInfo {
    device: sys::CUdevice,
    /// The name of the product.
    pub name: String,
    /// The compute capability, such as 90 for sm_90.
    pub capability: u32,
    /// The size of its memory.
    pub bytes: usize,
}

impl DeviceInfo {
    /// Asks about a GPU that [`device_count`] has counted.
    pub fn query(ordinal: usize) -> Result<Self> {
        use sys::CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
        };
        let (api, action) = (&libraries::driver()?.api, format!("query GPU {ordinal}"));
        let (mut device, mut major, mut minor, mut bytes, mut name) = (0, 0, 0, 0, [0u8; 256]);
        // SAFETY: each call writes one value, or a name of at most the given length.
        unsafe {
            check(api, (api.cuDeviceGet)(&mut device, ordinal as i32), &action)?;
            check(api, (api.cuDeviceGetAttribute)(&mut major, MAJOR, device), &action)?;
            check(api, (api.cuDeviceGetAttribute)(&mut minor, MINOR, device), &action)?;
            check(api, (api.cuDeviceTotalMem_v2)(&mut bytes, device), &action)?;
            check(api, (api.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device), &action)?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        Ok(Self { device, name, capability: (10 * major + minor) as u32, bytes })
    }
}

/// A raw handle that threads may share. Its owner keeps it valid, and destroys it on drop.
#[derive(Clone, Copy)]
pub struct Handle<T>(pub T);

// SAFETY: the handles of NVIDIA's libraries belong to a context, not to a thread, and any use of
// one is an unsafe call.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// A GPU's primary context, which cuBLAS and other libraries in the process share.
pub struct Context {
    pub(crate) raw: Handle<sys::CUcontext>,
    pub(crate) api: &'static Driver,
    /// The GPU's number.
    pub ordinal: usize,
    /// What it is.
    pub info: DeviceInfo,
}

impl Context {
    /// Opens a GPU that [`device_count`] has counted.
    pub fn retain(ordinal: usize) -> Result<Arc<Self>> {
        let (api, info) = (&libraries::driver()?.api, DeviceInfo::query(ordinal)?);
        let mut raw = null_mut();
        // SAFETY: the device came from the driver, and the call writes one handle.
        let code = unsafe { (api.cuDevicePrimaryCtxRetain)(&mut raw, info.device) };
        check(api, code, &format!("open GPU {ordinal}"))?;
        Ok(Arc::new(Self { raw: Handle(raw), api, ordinal, info }))
    }

    /// Runs `work` with this context current.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        // SAFETY: the context is retained while `self` lives.
        self.check(unsafe { (self.api.cuCtxPushCurrent_v2)(self.raw.0) }, "use the GPU")?;
        let outcome = work();
        // SAFETY: it pops what was just pushed, and writes one handle.
        self.check(unsafe { (self.api.cuCtxPopCurrent_v2)(&mut null_mut()) }, "use the GPU")?;
        Ok(outcome)
    }

    /// Lets copies to and from `peer` go directly, if the two GPUs support peer access.
    pub fn enable_peer_access(&self, peer: &Self) -> Result<()> {
        // The call fails if they do not, or if access is on already. Copies work in any case.
        // SAFETY: both contexts are retained.
        self.enter(|| unsafe { (self.api.cuCtxEnablePeerAccess)(peer.raw.0, 0) }).map(drop)
    }

    /// The bytes of the GPU's memory that are free.
    pub(crate) fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        let ask = |api: &Driver| unsafe { (api.cuMemGetInfo_v2)(&mut free, &mut total) };
        self.call("ask for the free memory", ask).map(|()| free)
    }

    /// Adds the GPU's number and name to an error.
    pub fn label(&self, error: Error) -> Error {
        error.context(format!("GPU {} ({})", self.ordinal, self.info.name))
    }

    pub(crate) fn check(&self, code: Code, action: &str) -> Result<()> {
        check(self.api, code, action).map_err(|error| self.label(error))
    }

    /// Makes a call with this context current. Its error says "cannot" and then `action`.
    pub(crate) fn call(&self, action: &str, call: impl FnOnce(&Driver) -> Code) -> Result<()> {
        self.check(self.enter(|| call(self.api))?, action)
    }

    /// Makes a call that asks whether queued work has ended.
    pub(crate) fn has_ended(&self, query: impl FnOnce(&Driver) -> Code) -> Result<bool> {
        match self.enter(|| query(self.api))? {
            NOT_READY => Ok(false),
            code => self.check(code, "finish queued work").map(|()| true),
        }
    }

    /// Makes a call in a `drop`. Its error is ignored, since a broken context has failed the run.
    pub(crate) fn destroy(&self, call: impl FnOnce(&Driver) -> Code) {
        let _ = self.enter(|| call(self.api));
    }

    /// As `destroy`, for a call that may wait for the whole device.
    pub(crate) fn free(&self, call: impl FnOnce(&Driver) -> Code) {
        waiting_for_device(|| self.destroy(call));
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it balances `retain`, and every handle of this context held an `Arc` of it.
        waiting_for_device(|| unsafe { (self.api.cuDevicePrimaryCtxRelease_v2)(self.info.device) });
    }
}
