//! Streams, the events that order them, and captured graphs.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use cudarc::driver::sys;
use oxteam_base::Result;

use crate::api::{Code, Driver};
use crate::context::{Context, Handle};
use crate::device_waits::NoDeviceWaits;

/// A stream as other libraries take it.
pub type RawStream = sys::CUstream;

/// A point in a stream's work.
pub struct Event {
    raw: Handle<sys::CUevent>,
    pub(crate) context: Arc<Context>,
}

impl Event {
    /// An untimed event. A thread that waits for it sleeps, and leaves its core to other workers.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        Self::with_flags(context, CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32)
    }

    /// An event for [`since`](Self::since).
    pub fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, 0)
    }

    fn with_flags(context: &Arc<Context>, flags: u32) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        context.call("create an event", |api| unsafe { (api.cuEventCreate)(&mut raw, flags) })?;
        Ok(Self { raw: Handle(raw), context: Arc::clone(context) })
    }

    /// Waits for its latest recording.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is valid.
        let wait = |api: &Driver| unsafe { (api.cuEventSynchronize)(self.raw.0) };
        self.context.call("finish queued work", wait)
    }

    pub(crate) fn has_happened(&self) -> Result<bool> {
        // SAFETY: the handle is valid.
        self.context.has_ended(|api| unsafe { (api.cuEventQuery)(self.raw.0) })
    }

    /// The time from `earlier` to this event. Both must be timed events that have completed.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the handles are valid, and the call writes one float.
        self.context.call("time an op", |api| unsafe {
            (api.cuEventElapsedTime)(&mut milliseconds, earlier.raw.0, self.raw.0)
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once; the driver keeps it for work that waits on it.
        self.context.destroy(|api| unsafe { (api.cuEventDestroy_v2)(self.raw.0) });
    }
}

/// A queue of device work. Dropping it waits for that work.
pub struct Stream {
    /// The driver's handle.
    pub raw: Handle<RawStream>,
    /// Its GPU.
    pub context: Arc<Context>,
}

impl Stream {
    /// A stream that does not wait for the default one.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Self::with_priority(context, 0)
    }

    /// A stream whose blocks start before those that ordinary streams have queued.
    pub fn urgent(context: &Arc<Context>) -> Result<Self> {
        Self::with_priority(context, -1)
    }

    fn with_priority(context: &Arc<Context>, priority: i32) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one handle.
        context.call("create a stream", |api| unsafe {
            (api.cuStreamCreateWithPriority)(&mut raw, flags, priority)
        })?;
        Ok(Self { raw: Handle(raw), context: Arc::clone(context) })
    }

    /// Waits for all that is queued.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is valid.
        let wait = |api: &Driver| unsafe { (api.cuStreamSynchronize)(self.raw.0) };
        self.context.call("finish queued work", wait)
    }

    /// Whether all queued work has ended.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the handle is valid.
        self.context.has_ended(|api| unsafe { (api.cuStreamQuery)(self.raw.0) })
    }

    /// The event must be of this stream's context.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are valid.
        let record = |api: &Driver| unsafe { (api.cuEventRecord)(event.raw.0, self.raw.0) };
        self.context.call("record an event", record)
    }

    /// Makes later work wait for the event's latest recording. The event may be of any context.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are valid.
        let wait = |api: &Driver| unsafe { (api.cuStreamWaitEvent)(self.raw.0, event.raw.0, 0) };
        self.context.call("wait for an event", wait)
    }

    /// Sets this many 32-bit words to `bits`.
    pub fn fill(&self, address: u64, words: usize, bits: u32) -> Result<()> {
        // SAFETY: it touches device memory only.
        self.unless_empty(words, "clear memory", |api| unsafe {
            (api.cuMemsetD32Async)(address, bits, words, self.raw.0)
        })
    }

    /// Queues a copy between two addresses, on one GPU or on two.
    pub fn copy(&self, to: (&Context, u64), from: (&Context, u64), bytes: usize) -> Result<()> {
        let (target, source, stream) = (to.0.raw.0, from.0.raw.0, self.raw.0);
        // SAFETY: they touch device memory only.
        self.unless_empty(bytes, "copy device memory", |api| unsafe {
            if target == source {
                (api.cuMemcpyDtoDAsync_v2)(to.1, from.1, bytes, stream)
            } else {
                (api.cuMemcpyPeerAsync)(to.1, target, from.1, source, bytes, stream)
            }
        })
    }

    /// Copies pageable host memory to the device, after all earlier work, and waits.
    pub fn write<T: Pod>(&self, to: u64, from: &[T]) -> Result<()> {
        let bytes = size_of_val(from);
        // SAFETY: the slice is borrowed until the stream has drained.
        self.unless_empty(bytes, "copy to the GPU", |api| unsafe {
            (api.cuMemcpyHtoDAsync_v2)(to, from.as_ptr().cast(), bytes, self.raw.0)
        })?;
        self.synchronize()
    }

    /// Copies from the device into pageable host memory, after all earlier work, and waits.
    pub fn read<T: Pod>(&self, to: &mut [T], from: u64) -> Result<()> {
        let bytes = size_of_val(to);
        // SAFETY: as in `write`, and any bytes are a valid `Pod`.
        self.unless_empty(bytes, "copy from the GPU", |api| unsafe {
            (api.cuMemcpyDtoHAsync_v2)(to.as_mut_ptr().cast(), from, bytes, self.raw.0)
        })?;
        self.synchronize()
    }

    pub(crate) fn unless_empty(
        &self,
        size: usize,
        action: &str,
        call: impl FnOnce(&Driver) -> Code,
    ) -> Result<()> {
        if size == 0 { Ok(()) } else { self.context.call(action, call) }
    }

    /// Records what `enqueue` puts on this stream as a graph, and runs none of it. `enqueue` must
    /// not allocate, free or wait.
    ///
    /// It fails if any other code in the process waits for the whole device meanwhile. The stream
    /// can be used as before even then.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // In this mode, other threads stay free to wait for their own streams.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let (context, action, stream) = (&self.context, "capture a graph", self.raw.0);
        let (mut captured, mut raw, no_waits) = (null_mut(), null_mut(), NoDeviceWaits::begin());
        // SAFETY: the handle is valid.
        context.call(action, |api| unsafe { (api.cuStreamBeginCapture_v2)(stream, mode) })?;
        let queued = enqueue();
        // SAFETY: it writes one handle, which is null if the capture has been invalidated.
        context.call(action, |api| unsafe { (api.cuStreamEndCapture)(stream, &mut captured) })?;
        drop(no_waits);
        // SAFETY: the graph is valid, and the call writes one handle.
        let made = queued.and_then(|()| unsafe {
            context.call(action, |api| (api.cuGraphInstantiateWithFlags)(&mut raw, captured, 0))
        });
        // SAFETY: an executable graph does not depend on the one that it was made from.
        context.destroy(|api| unsafe { (api.cuGraphDestroy)(captured) });
        made.map(|()| Graph { raw: Handle(raw), context: Arc::clone(context) })
    }

    /// Queues a graph's work.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both handles are valid, and a graph of ours touches device memory only.
        let launch = |api: &Driver| unsafe { (api.cuGraphLaunch)(graph.raw.0, self.raw.0) };
        self.context.call("launch a graph", launch)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.synchronize();
        // SAFETY: the handle is destroyed once.
        self.context.destroy(|api| unsafe { (api.cuStreamDestroy_v2)(self.raw.0) });
    }
}

/// Captured work, which can be queued again with one call.
pub struct Graph {
    raw: Handle<sys::CUgraphExec>,
    context: Arc<Context>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        self.context.destroy(|api| unsafe { (api.cuGraphExecDestroy)(self.raw.0) });
    }
}
