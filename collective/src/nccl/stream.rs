//! What NCCL needs of the CUDA driver: a stream on a GPU, and a staging buffer for host arrays.
//!
//! It uses cudarc's checked layer. The safe layer would leave its context current on the caller's
//! thread, where an application may have a context of its own.

use std::ptr::null_mut;

use cudarc::driver::result::{self, DriverError, stream::StreamKind};
use cudarc::driver::sys::{self, CUresult};
use oxteam_base::Result;

use crate::error::device_error;

/// The driver's functions that this file calls. cudarc would panic on one that is missing.
const SYMBOLS: &str = "cuInit cuDeviceGet cuDeviceGetCount cuDevicePrimaryCtxRetain \
    cuDevicePrimaryCtxRelease_v2 cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuMemAlloc_v2 cuMemFree_v2 \
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuStreamCreate cuStreamDestroy_v2 cuStreamQuery \
    cuStreamSynchronize";

fn check<T>(outcome: Result<T, DriverError>, action: &str) -> Result<T> {
    outcome.map_err(|DriverError(code)| {
        device_error(format!("cannot {action}: {code:?}; `oxteam doctor` tests the GPUs"))
    })
}

/// Starts the driver, and fails unless it has this GPU.
pub(super) fn start_driver(gpu: usize) -> Result<()> {
    // SAFETY: this loads NVIDIA's library, whose initialisers have no preconditions.
    let driver = unsafe { sys::is_culib_present().then(|| sys::culib()) };
    let missing = "NCCL needs a GPU, and no NVIDIA driver (libcuda.so.1) was found";
    let driver = driver.ok_or_else(|| device_error(missing))?;
    for name in SYMBOLS.split(' ') {
        // SAFETY: the symbol is looked up but not called.
        unsafe { driver.get::<*const ()>(name.as_bytes()) }.map_err(|_| {
            device_error(format!("the NVIDIA driver is too old, as it lacks {name}; update it"))
        })?;
    }
    check(result::init(), "start CUDA")?;
    let count = check(result::device::get_count(), "count the GPUs")?;
    if gpu >= count as usize {
        return Err(device_error(format!("there is no GPU {gpu}; this process sees {count}")));
    }
    Ok(())
}

pub(super) struct Stream {
    device: sys::CUdevice,
    context: sys::CUcontext,
    pub raw: sys::CUstream,
    /// The address and the size of the staging buffer.
    staging: (u64, usize),
}

impl Stream {
    pub fn new(gpu: usize) -> Result<Self> {
        start_driver(gpu)?;
        let device = check(result::device::get(gpu as i32), "find the GPU")?;
        // SAFETY: the device came from the driver.
        let context = check(unsafe { result::primary_ctx::retain(device) }, "open the GPU")?;
        let mut this = Self { device, context, raw: null_mut(), staging: (0, 0) };
        this.raw =
            this.call("create a stream", || result::stream::create(StreamKind::NonBlocking))?;
        Ok(this)
    }

    /// Runs `work` with the GPU's context current.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained while `self` lives.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.context) }.result(), "use the GPU")?;
        let outcome = work();
        // SAFETY: it pops what was just pushed, and writes one handle.
        check(unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) }.result(), "use the GPU")
            .and(outcome)
    }

    fn call<T>(&self, action: &str, call: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        self.enter(|| check(call(), action))
    }

    /// Whether all queued work has ended.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the handle is valid.
        self.call("finish an NCCL call", || match unsafe { sys::cuStreamQuery(self.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => code.result().map(|()| true),
        })
    }

    /// The address of the staging buffer, which first grows to `bytes`. The stream must be idle.
    pub fn staging(&mut self, bytes: usize) -> Result<u64> {
        if bytes.max(1) > self.staging.1 {
            self.free_staging();
            let bytes = bytes.max(1 << 20);
            let action = format!("allocate {bytes} bytes on the GPU");
            // SAFETY: the memory is uninitialised, but only the device uses it.
            self.staging = (self.call(&action, || unsafe { result::malloc_sync(bytes) })?, bytes);
        }
        Ok(self.staging.0)
    }

    fn free_staging(&mut self) {
        if let (address, 1..) = std::mem::take(&mut self.staging) {
            // SAFETY: it was allocated in this context, and no work on it is queued.
            let _ = self.call("free memory", || unsafe { result::free_sync(address) });
        }
    }

    /// Copies to the GPU, and waits for the stream.
    pub fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the slice is borrowed until the stream has drained.
        self.copy(from.len(), || unsafe { result::memcpy_htod_async(to, from, self.raw) })
    }

    /// Copies from the GPU, and waits for the stream.
    pub fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: as in `upload`.
        self.copy(to.len(), || unsafe { result::memcpy_dtoh_async(to, from, self.raw) })
    }

    fn copy(&self, bytes: usize, queue: impl FnOnce() -> Result<(), DriverError>) -> Result<()> {
        self.call("copy an array", || {
            if bytes > 0 {
                queue()?;
            }
            // SAFETY: the handle is valid.
            unsafe { result::stream::synchronize(self.raw) }
        })
    }
}

impl Drop for Stream {
    // Errors are ignored, since a broken context has already failed a call.
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: the stream is valid, and is destroyed once.
            let _ = self.call("destroy a stream", || unsafe {
                result::stream::synchronize(self.raw).and(result::stream::destroy(self.raw))
            });
        }
        self.free_staging();
        // SAFETY: it balances the retain in `new`.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}
