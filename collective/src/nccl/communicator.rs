//! One GPU's end of an NCCL communicator, with a stream of its own.
//!
//! NCCL touches only device memory, so a wrong address cannot reach the host.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::null_mut;
use std::time::Instant;

use oxteam_base::Result;

use super::Watchdog;
use super::api::{self, Comm, IN_PROGRESS, Nccl, UniqueId, data_type, reduction};
use super::stream::Stream;
use crate::array::{Array, ElementType, Reduce};
use crate::bytes::Bytes;
use crate::error::collective_error;

#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    AllReduce(Reduce),
    ReduceScatter(Reduce),
    Broadcast(usize),
    AllGather,
    Send(usize),
    Receive(usize),
    /// The bytes of the input that go to each rank, and those of the output that come from each.
    AllToAll(&'a [Range<usize>], &'a [Range<usize>]),
}

pub(super) struct Communicator {
    nccl: &'static Nccl,
    stream: Stream,
    /// Null until it is connected, and after a failure.
    pub raw: Comm,
}

// SAFETY: CUDA's and NCCL's handles belong to no thread, and every use takes `&mut self`.
unsafe impl Send for Communicator {}

impl Communicator {
    pub fn unconnected(gpu: usize) -> Result<Self> {
        Ok(Self { stream: Stream::new(gpu)?, nccl: api::nccl()?, raw: null_mut() })
    }

    /// Waits for the other ranks, without a timeout.
    pub fn connect(gpu: usize, id: UniqueId, rank: usize, size: usize) -> Result<Self> {
        let mut this = Self::unconnected(gpu)?;
        this.stream.enter(|| {
            // SAFETY: it writes one handle. NCCL takes the GPU from the current context.
            let code = unsafe { (this.nccl.init_rank)(&mut this.raw, size as _, id, rank as _) };
            this.nccl.check(code, "connect the ranks")
        })?;
        Ok(this)
    }

    /// Copies `input` to the GPU, runs the operation there, and copies `length` bytes back.
    pub fn run(
        &mut self,
        operation: Operation,
        input: &Array,
        length: usize,
        watchdog: &Watchdog,
    ) -> Result<Bytes> {
        let offset = input.bytes.len().next_multiple_of(256);
        let from = self.stream.staging(offset + length)?;
        let to = from + offset as u64;
        self.stream.upload(from, &input.bytes)?;
        self.queue(operation, input.element_type, (from, input.bytes.len()), (to, length))?;
        self.wait(watchdog)?;
        let mut words = vec![0u64; length.div_ceil(8)];
        self.stream.download(&mut bytemuck::cast_slice_mut(&mut words)[..length], to)?;
        Ok(Bytes::from(words).slice(0..length))
    }

    /// The input and the output are each a device address and a length in bytes.
    pub fn queue(
        &mut self,
        operation: Operation,
        of: ElementType,
        (from, sent): (u64, usize),
        (to, received): (u64, usize),
    ) -> Result<()> {
        let (nccl, comm, stream, kind) = (self.nccl, self.raw, self.stream.raw, data_type(of));
        if comm.is_null() {
            return Err(collective_error("an earlier NCCL call has failed"));
        }
        let (sent, received) = (sent / of.size(), received / of.size());
        // SAFETY: the handles are valid, and the calls only queue work on device memory.
        self.stream.enter(|| unsafe {
            let code = match operation {
                Operation::AllReduce(how) => {
                    (nccl.all_reduce)(from, to, sent, kind, reduction(how), comm, stream)
                }
                Operation::ReduceScatter(how) => {
                    (nccl.reduce_scatter)(from, to, received, kind, reduction(how), comm, stream)
                }
                Operation::Broadcast(root) => {
                    (nccl.broadcast)(from, to, sent, kind, root as c_int, comm, stream)
                }
                Operation::AllGather => (nccl.all_gather)(from, to, sent, kind, comm, stream),
                Operation::Send(peer) => (nccl.send)(from, sent, kind, peer as c_int, comm, stream),
                Operation::Receive(peer) => {
                    (nccl.receive)(to, received, kind, peer as c_int, comm, stream)
                }
                Operation::AllToAll(outgoing, incoming) => {
                    let byte = data_type(ElementType::U8);
                    return nccl.grouped(|| {
                        for ((out, back), peer) in outgoing.iter().zip(incoming).zip(0..) {
                            let (from, to) = (from + out.start as u64, to + back.start as u64);
                            let code = (nccl.send)(from, out.len(), byte, peer, comm, stream);
                            nccl.check(code, "send")?;
                            let code = (nccl.receive)(to, back.len(), byte, peer, comm, stream);
                            nccl.check(code, "receive")?;
                        }
                        Ok(())
                    });
                }
            };
            nccl.check(code, "start a call")
        })
    }

    /// Waits for the stream. On a failure or a timeout it aborts, which ends NCCL's kernels.
    pub fn wait(&mut self, watchdog: &Watchdog) -> Result<()> {
        let (nccl, started, mut state) = (self.nccl, Instant::now(), 0);
        let waited = self.stream.enter(|| {
            while !self.stream.is_idle()? {
                // SAFETY: the handle is valid, and the call writes one int.
                nccl.check(unsafe { (nccl.async_error)(self.raw, &mut state) }, "be asked")?;
                if state != IN_PROGRESS {
                    nccl.check(state, "reach another rank")?;
                }
                watchdog.pause(started)?;
            }
            Ok(())
        });
        waited.inspect_err(|_| self.abort())
    }

    /// Unlike `ncclCommDestroy`, this never waits for other ranks.
    fn abort(&mut self) {
        let comm = std::mem::replace(&mut self.raw, null_mut());
        if !comm.is_null() {
            // SAFETY: the handle is valid, and is used no more.
            let _ = self.stream.enter(|| Ok(unsafe { (self.nccl.abort)(comm) }));
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
