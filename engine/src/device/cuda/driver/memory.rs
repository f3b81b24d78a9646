//! Device memory, and pinned host memory with the copies through it.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use oxteam_base::Result;

use super::{Context, Event, Handle, Stream, check};

/// Device memory, aligned to 256 bytes. It must outlive the queued work that uses it.
pub(crate) struct Memory {
    context: Arc<Context>,
    address: u64,
    bytes: usize,
}

impl Memory {
    pub(crate) fn empty(context: &Arc<Context>) -> Self {
        Self { context: Arc::clone(context), address: 0, bytes: 0 }
    }

    pub(crate) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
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
    pub(crate) fn reserve(&mut self, bytes: usize, user: &Stream) -> Result<()> {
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
pub(crate) struct Pinned {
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

impl Stream {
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
}
