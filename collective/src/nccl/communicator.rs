//! One GPU's end of an NCCL communicator, with a stream and staging memory of its own.
//!
//! NCCL touches only device memory, so a wrong address cannot reach the host.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::null_mut;
use std::time::Instant;

use oxteam_base::Result;

use super::Watch;
use super::api::{
    self, Driver, Handle, IN_PROGRESS, NOT_READY, Nccl, UniqueId, check_cuda, data_type, reduction,
};
use crate::{Bytes, ElementType, Reduce, failure};

/// `CU_STREAM_NON_BLOCKING`.
const NON_BLOCKING: u32 = 1;

#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    AllReduce(Reduce),
    ReduceScatter(Reduce),
    Broadcast(usize),
    AllGather,
    Send(usize),
    Receive(usize),
    /// The bytes of the input for each rank, and those of the output from each.
    Exchange(&'a [Range<usize>], &'a [Range<usize>]),
}

pub(super) struct Communicator {
    driver: &'static Driver,
    nccl: &'static Nccl,
    device: c_int,
    context: Handle,
    stream: Handle,
    /// Null until it is connected, and after a failure.
    pub handle: Handle,
    /// The address and the size of its staging memory.
    staging: (u64, usize),
}

// SAFETY: CUDA's and NCCL's handles belong to no thread, and every use takes `&mut self`.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Not yet connected.
    pub fn new(gpu: usize) -> Result<Self> {
        let (driver, nccl, mut device, mut context) = (api::driver()?, api::nccl()?, 0, null_mut());
        // SAFETY: each call writes one handle.
        unsafe {
            check_cuda((driver.device_get)(&mut device, gpu as c_int), "find the GPU")?;
            check_cuda((driver.retain)(&mut context, device), "open the GPU")?;
        }
        let mut this = Self {
            driver,
            nccl,
            device,
            context,
            stream: null_mut(),
            handle: null_mut(),
            staging: (0, 0),
        };
        this.enter(|this| {
            // SAFETY: it writes one handle.
            let code = unsafe { (driver.stream_create)(&mut this.stream, NON_BLOCKING) };
            check_cuda(code, "create a stream")
        })?;
        Ok(this)
    }

    /// Waits for the other ranks, without a deadline.
    pub fn connect(&mut self, id: UniqueId, (rank, size): (usize, usize)) -> Result<()> {
        self.enter(|this| {
            this.nccl.check(
                // SAFETY: it writes one handle. NCCL takes the GPU from the current context.
                unsafe {
                    (this.nccl.init_rank)(&mut this.handle, size as c_int, id, rank as c_int)
                },
                "connect the ranks",
            )
        })
    }

    /// Copies `input` to the GPU, and `length` bytes of result back.
    pub fn stage(
        &mut self,
        operation: Operation<'_>,
        of: ElementType,
        input: &[u8],
        length: usize,
        watch: &Watch<'_>,
    ) -> Result<Bytes> {
        let (driver, stream, offset) =
            (self.driver, self.stream, input.len().next_multiple_of(256));
        let from = self.enter(|this| this.reserve(offset + length))?;
        let to = from + offset as u64;
        // SAFETY: the slice has that many bytes, and is borrowed until the stream has drained.
        self.copy(input.len(), || unsafe {
            (driver.upload)(from, input.as_ptr(), input.len(), stream)
        })?;
        self.queue(operation, of, (from, input.len()), (to, length))?;
        self.wait(watch)?;
        let mut words = vec![0u64; length.div_ceil(8)];
        // SAFETY: as above.
        self.copy(length, || unsafe {
            (driver.download)(words.as_mut_ptr().cast(), to, length, stream)
        })?;
        Ok(Bytes::from(words).slice(0..length))
    }

    /// The input and the output are each a device address and a length in bytes.
    pub fn queue(
        &mut self,
        operation: Operation<'_>,
        of: ElementType,
        (from, sent): (u64, usize),
        (to, received): (u64, usize),
    ) -> Result<()> {
        let (nccl, handle, stream, kind) = (self.nccl, self.handle, self.stream, data_type(of));
        if handle.is_null() {
            return Err(failure("an earlier NCCL call has failed"));
        }
        let (sent, received, bytes) =
            (sent / of.size(), received / of.size(), data_type(ElementType::U8));
        // SAFETY: the handles are valid, and the calls only queue work on device memory.
        let queue = |_: &mut Self| unsafe {
            let code = match operation {
                Operation::AllReduce(how) => {
                    (nccl.all_reduce)(from, to, sent, kind, reduction(how), handle, stream)
                }
                Operation::ReduceScatter(how) => {
                    (nccl.reduce_scatter)(from, to, received, kind, reduction(how), handle, stream)
                }
                Operation::Broadcast(root) => {
                    (nccl.broadcast)(from, to, sent, kind, root as c_int, handle, stream)
                }
                Operation::AllGather => (nccl.all_gather)(from, to, sent, kind, handle, stream),
                Operation::Send(peer) => {
                    (nccl.send)(from, sent, kind, peer as c_int, handle, stream)
                }
                Operation::Receive(peer) => {
                    (nccl.receive)(to, received, kind, peer as c_int, handle, stream)
                }
                Operation::Exchange(outgoing, incoming) => {
                    return grouped(nccl, || {
                        outgoing.iter().zip(incoming).zip(0..).try_for_each(
                            |((out, back), peer)| {
                                nccl.check(
                                    (nccl.send)(
                                        from + out.start as u64,
                                        out.len(),
                                        bytes,
                                        peer,
                                        handle,
                                        stream,
                                    ),
                                    "send",
                                )?;
                                nccl.check(
                                    (nccl.receive)(
                                        to + back.start as u64,
                                        back.len(),
                                        bytes,
                                        peer,
                                        handle,
                                        stream,
                                    ),
                                    "receive",
                                )
                            },
                        )
                    });
                }
            };
            nccl.check(code, "start a call")
        };
        self.enter(queue)
    }

    /// Waits for the stream. Past the deadline it aborts the communicator, which ends NCCL's kernels.
    pub fn wait(&mut self, watch: &Watch<'_>) -> Result<()> {
        let started = Instant::now();
        let waited = self.enter(|this| {
            loop {
                let mut state = 0;
                // SAFETY: the handles are valid, and the second call writes one int.
                match unsafe { (this.driver.stream_query)(this.stream) } {
                    NOT_READY => this.nccl.check(
                        // SAFETY: as above.
                        unsafe { (this.nccl.async_error)(this.handle, &mut state) },
                        "be asked",
                    )?,
                    code => return check_cuda(code, "finish an NCCL call"),
                }
                this.nccl
                    .check(if state == IN_PROGRESS { 0 } else { state }, "reach another rank")?;
                watch.pause(started)?;
            }
        });
        waited.inspect_err(|_| self.disconnect())
    }

    fn copy(&mut self, length: usize, start: impl FnOnce() -> c_int) -> Result<()> {
        self.enter(|this| {
            check_cuda(if length > 0 { start() } else { 0 }, "copy an array")?;
            // SAFETY: the handle is valid.
            check_cuda(unsafe { (this.driver.stream_synchronize)(this.stream) }, "copy an array")
        })
    }

    fn reserve(&mut self, bytes: usize) -> Result<u64> {
        if bytes.max(1) > self.staging.1 {
            self.free_staging();
            let (mut address, bytes) = (0, bytes.max(1 << 20));
            check_cuda(
                // SAFETY: it writes one address.
                unsafe { (self.driver.allocate)(&mut address, bytes) },
                &format!("allocate {bytes} bytes on the GPU"),
            )?;
            self.staging = (address, bytes);
        }
        Ok(self.staging.0)
    }

    fn free_staging(&mut self) {
        if let (address, 1..) = std::mem::take(&mut self.staging) {
            // SAFETY: it came from cuMemAlloc in the current context, and no work on it is queued.
            unsafe { (self.driver.free)(address) };
        }
    }

    /// Unlike ncclCommDestroy, this never waits for other ranks.
    fn disconnect(&mut self) {
        let handle = std::mem::replace(&mut self.handle, null_mut());
        if !handle.is_null() {
            // SAFETY: the handle is valid, and is used no more.
            let _ = self.enter(|this| Ok(unsafe { (this.nccl.abort)(handle) }));
        }
    }

    fn enter<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained while `self` lives.
        check_cuda(unsafe { (self.driver.push)(self.context) }, "use the GPU")?;
        let result = work(self);
        // SAFETY: it pops what was just pushed, and writes one handle.
        check_cuda(unsafe { (self.driver.pop)(&mut null_mut()) }, "use the GPU").and(result)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.disconnect();
        // A broken context has already failed a call.
        let _ = self.enter(|this| {
            if !this.stream.is_null() {
                // SAFETY: the stream is valid and is destroyed once.
                unsafe {
                    [
                        (this.driver.stream_synchronize)(this.stream),
                        (this.driver.stream_destroy)(this.stream),
                    ]
                };
            }
            this.free_staging();
            Ok(())
        });
        // SAFETY: it balances the retain.
        unsafe { (self.driver.release)(self.device) };
    }
}

/// The calls of `queue` start together, as a send and its receive must.
pub(super) fn grouped(nccl: &Nccl, queue: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: it takes no arguments, and the end below balances it.
    nccl.check(unsafe { (nccl.group_start)() }, "start a group of calls")?;
    let queued = queue();
    // SAFETY: as above.
    queued.and(nccl.check(unsafe { (nccl.group_end)() }, "start a group of calls"))
}
