//! Owned handles over the driver API.
//!
//! Each call makes its context current only while it lasts, so any thread may use any handle and
//! the caller's own context is left alone. Host memory that the device reads or writes is guarded
//! here; device memory is the callers' to keep in order, and a mistake there cannot reach the host.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};
use oxteam_base::{Error, Result};

use super::device_error;

pub(super) const SYMBOLS: &[&str] = &[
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

pub(super) struct DeviceInfo {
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
pub(super) struct Handle<T>(pub T);

// SAFETY: the driver API is thread-safe, and its handles belong to a context, not to a thread.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// A GPU's primary context, which cuBLAS and other libraries in the process share.
pub(super) struct Context {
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

/// Device memory, aligned to 256 bytes. It must outlive the queued work that uses it.
pub(crate) struct Memory {
    context: Arc<Context>,
    address: u64,
    bytes: usize,
}

impl Memory {
    pub(super) fn empty(context: &Arc<Context>) -> Self {
        Self { context: Arc::clone(context), address: 0, bytes: 0 }
    }

    pub(super) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let (mut address, bytes) = (0, bytes.max(1));
        // SAFETY: it writes one address.
        let result = context.enter(|| unsafe { sys::cuMemAlloc_v2(&mut address, bytes) })?;
        if result != CUresult::CUDA_SUCCESS {
            let (mut free, mut total) = (0, 0);
            // SAFETY: it writes two sizes.
            context.destroy(|| unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) });
            let action = format!(
                "allocate {} MB, with {} of {} MB free",
                bytes.div_ceil(1_000_000),
                free / 1_000_000,
                total / 1_000_000
            );
            check(result, &action).map_err(|error| context.blame(error))?;
        }
        Ok(Self { context: Arc::clone(context), address, bytes })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Grows to `bytes` and some more, losing the content, once `user` has finished with it.
    pub(super) fn reserve(&mut self, bytes: usize, user: &Stream) -> Result<()> {
        if bytes > self.bytes {
            if self.bytes > 0 {
                user.synchronize()?;
            }
            // Freed first, so that both never have to fit.
            *self = Self::empty(&self.context);
            *self = Self::new(&self.context, with_headroom(bytes))?;
        }
        Ok(())
    }
}

/// Batches vary in their number of ids, and should not each allocate anew.
fn with_headroom(bytes: usize) -> usize {
    (bytes + bytes / 4).next_multiple_of(4096)
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: the address came from cuMemAlloc in this context, and is freed once.
            self.context.destroy(|| unsafe { sys::cuMemFree_v2(self.address) });
        }
    }
}

/// Page-locked host memory. The host gets at it only after the last copy through it has ended.
pub(super) struct Pinned {
    start: Handle<*mut u8>,
    bytes: usize,
    /// Recorded after the last copy.
    pub copied: Event,
    in_flight: bool,
}

impl Pinned {
    pub fn empty(context: &Arc<Context>) -> Result<Self> {
        Ok(Self {
            start: Handle(NonNull::<u64>::dangling().as_ptr().cast()),
            bytes: 0,
            copied: Event::new(context)?,
            in_flight: false,
        })
    }

    /// Grows to `bytes` and some more, losing the content.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.bytes {
            let context = Arc::clone(&self.copied.context);
            *self = Self::empty(&context)?;
            let (mut start, bytes) = (null_mut(), with_headroom(bytes));
            // SAFETY: it writes one pointer. No flags, as write-combined memory is slow to read.
            context.call("allocate pinned host memory", || unsafe {
                sys::cuMemHostAlloc(&mut start, bytes, 0)
            })?;
            // SAFETY: the allocation has that many bytes, and a slice must not be uninitialised.
            unsafe { start.cast::<u8>().write_bytes(0, bytes) };
            (self.start, self.bytes) = (Handle(start.cast()), bytes);
        }
        Ok(())
    }

    /// Waits for any copy, and returns the memory.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        if self.in_flight {
            self.copied.synchronize()?;
            self.in_flight = false;
        }
        // SAFETY: the memory is initialised and ours, and the device has finished with it.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start.0, self.bytes) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // If the wait fails, a copy may still be running, and the memory is left to it.
        if self.bytes > 0 && self.bytes().is_ok() {
            // SAFETY: the pointer came from cuMemHostAlloc, and is freed once.
            self.copied.context.destroy(|| unsafe { sys::cuMemFreeHost(self.start.0.cast()) });
        }
    }
}

pub(super) struct Event {
    raw: Handle<sys::CUevent>,
    context: Arc<Context>,
}

impl Event {
    /// A thread that waits for it sleeps, and leaves its core to the workers that are parsing.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        Self::with_flags(context, CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32)
    }

    pub fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, 0)
    }

    fn with_flags(context: &Arc<Context>, flags: u32) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        context.call("create an event", || unsafe { sys::cuEventCreate(&mut raw, flags) })?;
        Ok(Self { raw: Handle(raw), context: Arc::clone(context) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is valid.
        self.context.call("finish queued work", || unsafe { sys::cuEventSynchronize(self.raw.0) })
    }

    /// Both must be timed, and have happened.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        let mut milliseconds = 0.0;
        // cudarc offers only the _v2 form, which drivers before CUDA 12.8 lack.
        // SAFETY: that is the symbol's signature in cuda.h, and the call writes one float.
        self.context.call("time an op", || unsafe {
            let elapsed = sys::culib().get::<Elapsed>(b"cuEventElapsedTime".as_slice());
            elapsed.map_or(CUresult::CUDA_ERROR_NOT_FOUND, |elapsed| {
                elapsed(&mut milliseconds, earlier.raw.0, self.raw.0)
            })
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once; the driver keeps it for work that still waits on it.
        self.context.destroy(|| unsafe { sys::cuEventDestroy_v2(self.raw.0) });
    }
}

/// A kernel's argument. An integer may be wider than its parameter, which takes its low bytes.
pub trait Argument {
    /// Where its bytes are.
    fn bytes(&self) -> &[u8];
}

impl<T: Pod> Argument for T {
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// The compiled kernels, each with its number of parameters.
pub(super) struct Module {
    raw: Handle<sys::CUmodule>,
    functions: HashMap<&'static str, (Handle<sys::CUfunction>, usize)>,
    context: Arc<Context>,
}

impl Module {
    pub fn load(
        context: &Arc<Context>,
        cubin: &[u8],
        kernels: impl Iterator<Item = (&'static str, usize)>,
    ) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the image is a whole cubin, from NVRTC or checked against its hash.
        context.call("load the kernels", || unsafe {
            sys::cuModuleLoadData(&mut raw, cubin.as_ptr().cast())
        })?;
        let mut module =
            Self { raw: Handle(raw), functions: HashMap::new(), context: Arc::clone(context) };
        for (name, parameters) in kernels {
            let (mut function, symbol) = (null_mut(), CString::new(name).unwrap_or_default());
            // SAFETY: the name ends in a NUL, and the call writes one handle.
            context.call("find a kernel", || unsafe {
                sys::cuModuleGetFunction(&mut function, raw, symbol.as_ptr())
            })?;
            module.functions.insert(name, (Handle(function), parameters));
        }
        Ok(module)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is unloaded once, after the streams that held its `Gpu` have been drained.
        self.context.destroy(|| unsafe { sys::cuModuleUnload(self.raw.0) });
    }
}

/// A queue of device work. Dropping it waits for that work.
pub(super) struct Stream {
    pub raw: Handle<sys::CUstream>,
    pub context: Arc<Context>,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one handle.
        context.call("create a stream", || unsafe { sys::cuStreamCreate(&mut raw, flags) })?;
        Ok(Self { raw: Handle(raw), context: Arc::clone(context) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is valid.
        self.context.call("finish queued work", || unsafe { sys::cuStreamSynchronize(self.raw.0) })
    }

    /// The event must be of this stream's context.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are valid.
        self.context
            .call("record an event", || unsafe { sys::cuEventRecord(event.raw.0, self.raw.0) })
    }

    /// Later work waits for the event as it was last recorded, in any context.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are valid.
        self.context.call("wait for an event", || unsafe {
            sys::cuStreamWaitEvent(self.raw.0, event.raw.0, 0)
        })
    }

    pub fn launch(
        &self,
        module: &Module,
        kernel: &str,
        grid: [usize; 2],
        block: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        /// Each argument's place is at least as large as any parameter.
        #[derive(Clone, Copy)]
        #[repr(align(16))]
        struct Cell([u8; 96]);
        let (function, parameters) = module.functions[kernel];
        assert_eq!(arguments.len(), parameters, "the arguments of {kernel}");
        if grid.contains(&0) {
            return Ok(());
        }
        let mut cells = [Cell([0; _]); 12];
        arguments.iter().enumerate().for_each(|(at, argument)| {
            cells[at].0[..argument.bytes().len()].copy_from_slice(argument.bytes())
        });
        let mut pointers: [*mut c_void; 12] =
            cells.each_mut().map(|cell| cell.0.as_mut_ptr().cast());
        let ([x, y], block) = (grid.map(|blocks| blocks as u32), block as u32);
        // SAFETY: there is a cell for each parameter, which the driver copies before it returns.
        self.context.call("launch a kernel", || unsafe {
            sys::cuLaunchKernel(
                function.0,
                x,
                y,
                1,
                block,
                1,
                1,
                0,
                self.raw.0,
                pointers.as_mut_ptr(),
                null_mut(),
            )
        })
    }

    pub fn fill(&self, address: u64, words: usize, bits: u32) -> Result<()> {
        // SAFETY: it touches device memory only.
        self.unless_empty(words, "clear memory", || unsafe {
            sys::cuMemsetD32Async(address, bits, words, self.raw.0)
        })
    }

    /// A copy between two addresses of one GPU, or of two.
    pub fn copy(&self, to: (&Context, u64), from: (&Context, u64), bytes: usize) -> Result<()> {
        // SAFETY: they touch device memory only.
        self.unless_empty(bytes, "copy device memory", || unsafe {
            if to.0.raw.0 == from.0.raw.0 {
                sys::cuMemcpyDtoDAsync_v2(to.1, from.1, bytes, self.raw.0)
            } else {
                sys::cuMemcpyPeerAsync(to.1, to.0.raw.0, from.1, from.0.raw.0, bytes, self.raw.0)
            }
        })
    }

    /// Queues a copy of the first `bytes` of `from`.
    pub fn upload(&self, to: u64, from: &mut Pinned, bytes: usize) -> Result<()> {
        let source = from.bytes()?[..bytes].as_ptr();
        // SAFETY: the range is in bounds, and `guard` keeps the host out until the copy has ended.
        let queued = self.unless_empty(bytes, "copy to the GPU", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, source.cast(), bytes, self.raw.0)
        });
        self.guard(from, queued)
    }

    /// Queues copies into `to`, each an offset there, a device address and a length in bytes.
    pub fn download(
        &self,
        to: &mut Pinned,
        mut pieces: impl Iterator<Item = (usize, u64, usize)>,
    ) -> Result<()> {
        let (start, room) = to.bytes().map(|all| (all.as_mut_ptr(), all.len()))?;
        let queued = pieces.try_for_each(|(offset, from, bytes)| {
            assert!(offset <= room && bytes <= room - offset);
            // SAFETY: as in `upload`.
            self.unless_empty(bytes, "copy from the GPU", || unsafe {
                sys::cuMemcpyDtoHAsync_v2(start.add(offset).cast(), from, bytes, self.raw.0)
            })
        });
        self.guard(to, queued)
    }

    fn guard(&self, pinned: &mut Pinned, queued: Result<()>) -> Result<()> {
        pinned.in_flight = true;
        // Without the event, only draining the stream makes the memory the host's again.
        self.record(&pinned.copied).inspect_err(|_| drop(self.synchronize())).and(queued)
    }

    /// Copies ordinary memory to the device, after all earlier work, and waits.
    pub fn write<T: Pod>(&self, to: u64, from: &[T]) -> Result<()> {
        let bytes = size_of_val(from);
        // SAFETY: the slice has that many bytes, and is borrowed until the stream has drained.
        self.unless_empty(bytes, "copy to the GPU", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), bytes, self.raw.0)
        })?;
        self.synchronize()
    }

    /// Copies from the device into ordinary memory, after all earlier work, and waits.
    pub fn read<T: Pod>(&self, to: &mut [T], from: u64) -> Result<()> {
        let bytes = size_of_val(to);
        // SAFETY: as in `write`, and any bytes are a valid `Pod`.
        self.unless_empty(bytes, "copy from the GPU", || unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, bytes, self.raw.0)
        })?;
        self.synchronize()
    }

    fn unless_empty(
        &self,
        size: usize,
        action: &str,
        call: impl FnOnce() -> CUresult,
    ) -> Result<()> {
        if size == 0 { Ok(()) } else { self.context.call(action, call) }
    }

    /// From now until `end_capture`, on this thread, work is recorded instead of queued.
    pub fn begin_capture(&self) -> Result<()> {
        // Other workers' threads stay free to allocate and to wait.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the handle is valid.
        self.context
            .call("capture a graph", || unsafe { sys::cuStreamBeginCapture_v2(self.raw.0, mode) })
    }

    pub fn end_capture(&self) -> Result<Graph> {
        let (mut graph, mut raw) = (null_mut(), null_mut());
        // SAFETY: it writes one handle.
        self.context.call("capture a graph", || unsafe {
            sys::cuStreamEndCapture(self.raw.0, &mut graph)
        })?;
        // SAFETY: the graph is valid, and the call writes one handle.
        let made = self.context.call("prepare a graph", || unsafe {
            sys::cuGraphInstantiateWithFlags(&mut raw, graph, 0)
        });
        // SAFETY: an executable graph does not depend on the one that it was made from.
        self.context.destroy(|| unsafe { sys::cuGraphDestroy(graph) });
        made.map(|()| Graph { raw: Handle(raw), context: Arc::clone(&self.context) })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both handles are valid, and a graph of ours touches device memory only.
        self.context
            .call("launch a graph", || unsafe { sys::cuGraphLaunch(graph.raw.0, self.raw.0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.synchronize();
        // SAFETY: the handle is destroyed once.
        self.context.destroy(|| unsafe { sys::cuStreamDestroy_v2(self.raw.0) });
    }
}

pub(super) struct Graph {
    raw: Handle<sys::CUgraphExec>,
    context: Arc<Context>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        self.context.destroy(|| unsafe { sys::cuGraphExecDestroy(self.raw.0) });
    }
}
