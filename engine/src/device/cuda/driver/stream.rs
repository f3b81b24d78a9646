//! Streams, the events that order them, and captured graphs.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use cudarc::driver::result::{self, DriverError, event, graph, stream};
use cudarc::driver::sys::{self, CUresult};
use oxteam_base::Result;

use super::{Context, Handle};

pub(crate) struct Event {
    raw: Handle<sys::CUevent>,
    pub(super) context: Arc<Context>,
}

impl Event {
    /// An untimed event. A thread that waits for it sleeps, and leaves its core to other workers.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        Self::with_flags(context, CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32)
    }

    pub fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, 0)
    }

    fn with_flags(context: &Arc<Context>, flags: u32) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle. The checked layer cannot pass two flags.
        let create = || unsafe { sys::cuEventCreate(&mut raw, flags) }.result();
        context.call("create an event", create)?;
        Ok(Self { raw: Handle(raw), context: Arc::clone(context) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is valid.
        self.context.call("finish queued work", || unsafe { event::synchronize(self.raw.0) })
    }

    /// The time from `earlier` to this event. Both must be timed events that have completed.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        let mut milliseconds = 0.0;
        // cudarc offers only the _v2 form, which drivers before CUDA 12.8 lack.
        // SAFETY: that is the symbol's signature in cuda.h, and the call writes one float.
        self.context.call("time an op", || unsafe {
            let elapsed = sys::culib().get::<Elapsed>(b"cuEventElapsedTime".as_slice());
            let elapsed = elapsed.map_err(|_| DriverError(CUresult::CUDA_ERROR_NOT_FOUND))?;
            elapsed(&mut milliseconds, earlier.raw.0, self.raw.0).result()
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once; the driver keeps it for work that waits on it.
        self.context.destroy(|| unsafe { event::destroy(self.raw.0) });
    }
}

/// A queue of device work. Dropping it waits for that work.
pub(crate) struct Stream {
    pub raw: Handle<sys::CUstream>,
    pub context: Arc<Context>,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let create = || stream::create(stream::StreamKind::NonBlocking);
        let raw = context.call("create a stream", create)?;
        Ok(Self { raw: Handle(raw), context: Arc::clone(context) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is valid.
        self.context.call("finish queued work", || unsafe { stream::synchronize(self.raw.0) })
    }

    /// The event must be of this stream's context.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are valid.
        self.context.call("record an event", || unsafe { event::record(event.raw.0, self.raw.0) })
    }

    /// Makes later work wait for the event's latest recording. The event may be of any context.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both handles are valid.
        let wait = || unsafe { stream::wait_event(self.raw.0, event.raw.0, flags) };
        self.context.call("wait for an event", wait)
    }

    /// Sets this many 32-bit words to `bits`.
    pub fn fill(&self, address: u64, words: usize, bits: u32) -> Result<()> {
        // SAFETY: it touches device memory only.
        self.unless_empty(words, "clear memory", || unsafe {
            sys::cuMemsetD32Async(address, bits, words, self.raw.0).result()
        })
    }

    /// Queues a copy between two addresses, on one GPU or on two.
    pub fn copy(&self, to: (&Context, u64), from: (&Context, u64), bytes: usize) -> Result<()> {
        // SAFETY: they touch device memory only.
        self.unless_empty(bytes, "copy device memory", || unsafe {
            if to.0.raw.0 == from.0.raw.0 {
                result::memcpy_dtod_async(to.1, from.1, bytes, self.raw.0)
            } else {
                result::memcpy_peer_async(to.0.raw.0, to.1, from.0.raw.0, from.1, bytes, self.raw.0)
            }
        })
    }

    /// Copies pageable host memory to the device, after all earlier work, and waits.
    pub fn write<T: Pod>(&self, to: u64, from: &[T]) -> Result<()> {
        // SAFETY: the slice is borrowed until the stream has drained.
        self.unless_empty(size_of_val(from), "copy to the GPU", || unsafe {
            result::memcpy_htod_async(to, from, self.raw.0)
        })?;
        self.synchronize()
    }

    /// Copies from the device into pageable host memory, after all earlier work, and waits.
    pub fn read<T: Pod>(&self, to: &mut [T], from: u64) -> Result<()> {
        // SAFETY: as in `write`, and any bytes are a valid `Pod`.
        self.unless_empty(size_of_val(to), "copy from the GPU", || unsafe {
            result::memcpy_dtoh_async(to, from, self.raw.0)
        })?;
        self.synchronize()
    }

    pub(super) fn unless_empty(
        &self,
        size: usize,
        action: &str,
        call: impl FnOnce() -> Result<(), DriverError>,
    ) -> Result<()> {
        if size == 0 { Ok(()) } else { self.context.call(action, call) }
    }

    /// Records work as a graph instead of queuing it, until this thread calls `end_capture`.
    pub fn begin_capture(&self) -> Result<()> {
        // In this mode, other workers' threads stay free to allocate and to wait.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the handle is valid.
        self.context.call("capture a graph", || unsafe { stream::begin_capture(self.raw.0, mode) })
    }

    pub fn end_capture(&self) -> Result<Graph> {
        let (context, no_flags) = (&self.context, sys::CUgraphInstantiate_flags_enum(0));
        // SAFETY: the handle is valid.
        let captured =
            context.call("capture a graph", || unsafe { stream::end_capture(self.raw.0) })?;
        // SAFETY: the graph is valid.
        let made =
            context.call("prepare a graph", || unsafe { graph::instantiate(captured, no_flags) });
        // SAFETY: an executable graph does not depend on the one that it was made from.
        context.destroy(|| unsafe { graph::destroy(captured) });
        Ok(Graph { raw: Handle(made?), context: Arc::clone(context) })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both handles are valid, and a graph of ours touches device memory only.
        self.context.call("launch a graph", || unsafe { graph::launch(graph.raw.0, self.raw.0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.synchronize();
        // SAFETY: the handle is destroyed once.
        self.context.destroy(|| unsafe { stream::destroy(self.raw.0) });
    }
}

/// Captured work, which can be queued again with one call.
pub(crate) struct Graph {
    raw: Handle<sys::CUgraphExec>,
    context: Arc<Context>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        self.context.destroy(|| unsafe { graph::exec_destroy(self.raw.0) });
    }
}
