//! Streams, the events that order them, and captured graphs.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};
use oxteam_base::Result;

use super::{Context, Handle};

pub(crate) struct Event {
    raw: Handle<sys::CUevent>,
    pub(super) context: Arc<Context>,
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

/// A queue of device work. Dropping it waits for that work.
pub(crate) struct Stream {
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

    pub(super) fn unless_empty(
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

pub(crate) struct Graph {
    raw: Handle<sys::CUgraphExec>,
    context: Arc<Context>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        self.context.destroy(|| unsafe { sys::cuGraphExecDestroy(self.raw.0) });
    }
}
