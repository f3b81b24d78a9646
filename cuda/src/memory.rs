//! Device memory, and pinned host memory with the copies through it.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use oxteam_base::Result;

use crate::context::{Context, Handle};
use crate::device_waits::waiting_for_device;
use crate::stream::{Event, Stream};

/// Device memory, aligned to 256 bytes. It must outlive the queued work that uses it.
pub struct Memory {
    context: Arc<Context>,
    address: u64,
    bytes: usize,
}

impl Memory {
    /// No memory yet.
    pub fn empty(context: &Arc<Context>) -> Self {
        Self { context: Arc::clone(context), address: 0, bytes: 0 }
    }

    /// Uninitialised memory.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        const MB: usize = 1_000_000;
        let (bytes, mut address) = (bytes.max(1), 0);
        // SAFETY: it writes one address.
        let allocate = || unsafe { (context.api.cuMemAlloc_v2)(&mut address, bytes) };
        let code = waiting_for_device(|| context.enter(allocate))?;
        if code != 0 {
            let (free, total) = (context.free_bytes().unwrap_or(0) / MB, context.info.bytes / MB);
            let wanted = bytes.div_ceil(MB);
            context
                .check(code, &format!("allocate {wanted} MB, with {free} of {total} MB free"))?;
        }
        Ok(Self { context: Arc::clone(context), address, bytes })
    }

    /// Where it starts, or 0 if it is empty.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes room for `bytes`. To grow, it first waits for `user`, and loses its content.
    pub fn reserve(&mut self, bytes: usize, user: &Stream) -> Result<()> {
        if bytes > self.bytes {
            if self.bytes > 0 {
                user.synchronize()?;
            }
            // The old memory is freed first, so that the GPU never has to hold both.
            *self = Self::empty(&self.context);
            *self = Self::new(&self.context, with_headroom(bytes))?;
        }
        Ok(())
    }
}

/// Batches vary in their number of ids, and a slightly larger one should not need an allocation.
fn with_headroom(bytes: usize) -> usize {
    (bytes + bytes / 4).next_multiple_of(4096)
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: the address was allocated in this context, and is freed once.
            self.context.free(|api| unsafe { (api.cuMemFree_v2)(self.address) });
        }
    }
}

/// Page-locked host memory. The host can use it only after the last copy to or from it has ended.
pub struct Pinned {
    start: Handle<*mut u8>,
    bytes: usize,
    /// Recorded after the last copy.
    pub copied: Event,
    in_flight: bool,
}

impl Pinned {
    /// No memory yet.
    pub fn empty(context: &Arc<Context>) -> Result<Self> {
        Ok(Self {
            start: Handle(NonNull::<u64>::dangling().as_ptr().cast()),
            bytes: 0,
            copied: Event::new(context)?,
            in_flight: false,
        })
    }

    /// Makes room for `bytes`. If it has to grow, it loses its content.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.bytes {
            let context = Arc::clone(&self.copied.context);
            *self = Self::empty(&context)?;
            // The flags are 0 for ordinary memory, since write-combined memory is slow to read.
            let (mut start, bytes, flags) = (null_mut(), with_headroom(bytes), 0);
            // SAFETY: it writes one pointer.
            waiting_for_device(|| unsafe {
                let action = "allocate pinned host memory";
                context.call(action, |api| (api.cuMemHostAlloc)(&mut start, bytes, flags))
            })?;
            // SAFETY: the allocation has that many bytes, and a slice must not be uninitialised.
            unsafe { start.cast::<u8>().write_bytes(0, bytes) };
            (self.start, self.bytes) = (Handle(start.cast()), bytes);
        }
        Ok(())
    }

    /// Whether [`bytes`](Self::bytes) would return without waiting.
    pub fn is_ready(&mut self) -> Result<bool> {
        self.in_flight = self.in_flight && !self.copied.has_happened()?;
        Ok(!self.in_flight)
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
        // If the wait fails, a copy may still be running, so the memory is leaked.
        if self.bytes > 0 && self.bytes().is_ok() {
            // SAFETY: the pointer came from `cuMemHostAlloc`, and is freed once.
            self.copied.context.free(|api| unsafe { (api.cuMemFreeHost)(self.start.0.cast()) });
        }
    }
}

impl Stream {
    /// Queues a copy of the first `bytes` of `from`.
    pub fn upload(&self, to: u64, from: &mut Pinned, bytes: usize) -> Result<()> {
        let source = from.bytes()?[..bytes].as_ptr();
        // SAFETY: `track` keeps the host away from the memory until the copy has ended.
        let queued = self.unless_empty(bytes, "copy to the GPU", |api| unsafe {
            (api.cuMemcpyHtoDAsync_v2)(to, source.cast(), bytes, self.raw.0)
        });
        self.track(from, queued)
    }

    /// Queues copies into `to`. A piece is an offset in `to`, a device address and a byte count.
    pub fn download(
        &self,
        to: &mut Pinned,
        pieces: impl IntoIterator<Item = (usize, u64, usize)>,
    ) -> Result<()> {
        // No slice of the memory may exist while earlier pieces arrive.
        let (start, room) = to.bytes().map(|all| (all.as_mut_ptr(), all.len()))?;
        let queued = pieces.into_iter().try_for_each(|(offset, from, bytes)| {
            assert!(offset <= room && bytes <= room - offset);
            // SAFETY: the range is in bounds, and otherwise as in `upload`.
            self.unless_empty(bytes, "copy from the GPU", |api| unsafe {
                (api.cuMemcpyDtoHAsync_v2)(start.add(offset).cast(), from, bytes, self.raw.0)
            })
        });
        self.track(to, queued)
    }

    /// Marks `pinned` as in use until the work that is queued so far has ended.
    fn track(&self, pinned: &mut Pinned, queued: Result<()>) -> Result<()> {
        pinned.in_flight = true;
        // If the event cannot be recorded, only a wait for the whole stream makes the memory safe.
        self.record(&pinned.copied).inspect_err(|_| drop(self.synchronize())).and(queued)
    }
}
