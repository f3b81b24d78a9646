//! One GPU's end of an NCCL communicator, with a stream of its own.
//!
//! It is non-blocking, so that every wait has a deadline. NCCL touches only device memory, so a wrong
//! address cannot reach the host. Calls must be made in the GPU's [`Turn`](super::Turn).

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use oxteam_base::Result;
use oxteam_cuda::{Context, Handle, NoDeviceWaits, Stream, device_count, waiting_for_device};

use super::Watchdog;
use super::api::{self, Comm, Config, IN_PROGRESS, Nccl, UniqueId, data_type, reduction};
use crate::array::{Array, ElementType, Reduce};
use crate::bytes::Bytes;
use crate::error::{collective_error, device_error};

/// Closing may wait for the other ranks to close too, which they need not do soon. By this time
/// NCCL has long sent what it had.
const LONGEST_CLOSE: Duration = Duration::from_secs(10);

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

pub(crate) struct Communicator {
    nccl: &'static Nccl,
    /// Null until it is connected, and after a failure.
    raw: Handle<Comm>,
    close_timeout: Duration,
    stream: Stream,
}

impl Communicator {
    /// Fails unless NCCL and this GPU are there.
    pub fn unconnected(gpu: usize, timeout: Duration) -> Result<Self> {
        let (nccl, count) = (api::nccl()?, device_count()?);
        if gpu >= count {
            return Err(device_error(format!("there is no GPU {gpu}; this process sees {count}")));
        }
        let context = Context::retain(gpu)?;
        Ok(Self {
            nccl,
            raw: Handle(null_mut()),
            close_timeout: timeout.min(LONGEST_CLOSE),
            stream: Stream::new(&context)?,
        })
    }

    /// Connects this thread's ends, each with its rank, and waits for the others.
    pub fn connect<'a>(
        ends: impl IntoIterator<Item = (usize, &'a mut Self)>,
        id: UniqueId,
        size: usize,
        watchdog: &Watchdog,
    ) -> Result<()> {
        let (nccl, mut ends) = (api::nccl()?, Vec::from_iter(ends));
        let _in_flight = NoDeviceWaits::begin();
        let started = nccl.grouped(|| {
            ends.iter_mut().try_for_each(|(rank, Self { raw, stream, .. })| {
                // SAFETY: it reads the config, and writes one handle, which stays in place until
                // `finish` returns. NCCL takes the GPU from the current context.
                let code = stream.context.enter(|| unsafe {
                    (nccl.init_rank)(&mut raw.0, size as _, id, *rank as _, &mut Config::new())
                });
                nccl.check(code?, "connect the ranks")
            })
        });
        Self::finish(ends.into_iter().map(|(_, end)| end), started, watchdog)
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.stream.context
    }

    /// The memory that [`run`](Self::run) needs for an input and an output of these sizes.
    pub fn staging_bytes(input: usize, output: usize) -> usize {
        input.next_multiple_of(256) + output
    }

    /// Copies `input` to the GPU's memory at `from`, runs the operation there, and copies `length`
    /// bytes back.
    pub fn run(
        &mut self,
        operation: Operation,
        input: &Array,
        length: usize,
        (from, watchdog): (u64, &Watchdog),
    ) -> Result<Bytes> {
        let to = from + Self::staging_bytes(input.bytes.len(), 0) as u64;
        self.stream.write(from, &input.bytes)?;
        self.call(
            operation,
            input.element_type,
            [(from, input.bytes.len()), (to, length)],
            watchdog,
        )?;
        let mut words = vec![0u64; length.div_ceil(8)];
        self.stream.read(&mut bytemuck::cast_slice_mut::<_, u8>(&mut words)[..length], to)?;
        Ok(Bytes::from(words).slice(0..length))
    }

    /// As [`queue`](Self::queue), and waits.
    pub fn call(
        &mut self,
        operation: Operation,
        of: ElementType,
        [input, output]: [(u64, usize); 2],
        watchdog: &Watchdog,
    ) -> Result<()> {
        let (_in_flight, queued) =
            (NoDeviceWaits::begin(), self.queue(operation, of, input, output));
        Self::finish([self], queued, watchdog)
    }

    /// The input and the output are each a device address and a length in bytes.
    pub(super) fn queue(
        &mut self,
        operation: Operation,
        of: ElementType,
        (from, sent): (u64, usize),
        (to, received): (u64, usize),
    ) -> Result<()> {
        let (nccl, comm, stream, kind) = (self.nccl, self.raw.0, self.stream.raw.0, data_type(of));
        if comm.is_null() {
            return Err(collective_error("an earlier NCCL call has failed"));
        }
        let (sent, received) = (sent / of.size(), received / of.size());
        // SAFETY: the handles are valid, and the calls only queue work on device memory.
        self.stream.context.enter(|| unsafe {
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
        })?
    }

    /// Waits for what has been `started` on these ends. On a failure or a timeout it aborts them all,
    /// which ends NCCL's kernels.
    pub(super) fn finish<'a>(
        ends: impl IntoIterator<Item = &'a mut Self>,
        started: Result<()>,
        watchdog: &Watchdog,
    ) -> Result<()> {
        let (mut ends, since) = (Vec::from_iter(ends), Instant::now());
        let waited = started.and_then(|()| {
            ends.iter().try_for_each(|end| {
                // Until NCCL is ready, its kernel may not be on the stream.
                while !(end.is_ready()? && end.stream.is_idle()?) {
                    watchdog.pause(since)?;
                }
                Ok(())
            })
        });
        waited.inspect_err(|_| ends.iter_mut().for_each(|end| end.abort()))
    }

    /// Whether NCCL has done its part of the last call on the host.
    fn is_ready(&self) -> Result<bool> {
        let (nccl, mut state) = (self.nccl, 0);
        // SAFETY: the handle is valid or null, which NCCL refuses. The call writes one int.
        nccl.check(unsafe { (nccl.async_error)(self.raw.0, &mut state) }, "be asked")?;
        nccl.check(state, "reach another rank")?;
        if state == IN_PROGRESS {
            return Ok(false);
        }
        // Some releases keep a finished call in its thread's local storage until the communicator's
        // next use. That must come before this thread uses another one, or ends.
        // SAFETY: as above.
        nccl.check(unsafe { (nccl.count)(self.raw.0, &mut state) }, "be asked").map(|()| true)
    }

    /// Ends it at once. What it has not yet sent is lost.
    pub fn abort(&mut self) {
        let comm = std::mem::replace(&mut self.raw.0, null_mut());
        if !comm.is_null() {
            // SAFETY: the handle is valid, and is used no more.
            let _ = self.stream.context.enter(|| unsafe { (self.nccl.abort)(comm) });
        }
    }

    /// Sends what NCCL still holds, since a kernel can end before its data has left the machine, and
    /// then ends this thread's ends. They begin together, as each may wait for the others.
    pub(super) fn close(ends: &mut [Self]) {
        let mut open = Vec::from_iter(ends.iter_mut().filter(|end| !end.raw.0.is_null()));
        let Some(&&mut Self { nccl, close_timeout: timeout, .. }) = open.first() else { return };
        let started = nccl.grouped(|| {
            open.iter().try_for_each(|Self { raw, stream, .. }| {
                // SAFETY: the handle is valid.
                nccl.check(stream.context.enter(|| unsafe { (nccl.finalize)(raw.0) })?, "close")
            })
        });
        let watchdog = Watchdog { timeout, cancel: None, endpoint: None, waiting_in: &String::new };
        if Self::finish(open.iter_mut().map(|end| &mut **end), started, &watchdog).is_ok() {
            open.into_iter().for_each(Self::destroy);
        }
    }

    /// NCCL's source shows that this can wait for the other ranks of the machine, although the
    /// communicator is non-blocking. So it runs on a thread that is left behind at the deadline.
    fn destroy(&mut self) {
        let (nccl, context) = (self.nccl, Arc::clone(&self.stream.context));
        let (comm, (done, is_done)) =
            (std::mem::replace(&mut self.raw, Handle(null_mut())), mpsc::channel());
        let destroy = move || {
            let comm = comm;
            // SAFETY: the handle is valid, and is used no more.
            let _ = done.send(context.enter(|| unsafe { (nccl.destroy)(comm.0) }));
        };
        let ended = waiting_for_device(|| {
            let thread = std::thread::Builder::new().name("nccl".to_owned()).spawn(destroy).ok()?;
            is_done.recv_timeout(self.close_timeout).ok().map(|_| thread)
        });
        ended.map(std::thread::JoinHandle::join);
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        Self::close(std::slice::from_mut(self));
    }
}
