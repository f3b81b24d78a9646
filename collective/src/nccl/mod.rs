//! NCCL, for data in GPU memory. The ranks agree on each call over host memory first.

mod api;
mod communicator;

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use oxteam_base::{Cancel, Error, Result};
use parking_lot::{Condvar, Mutex};

pub(crate) use self::api::UniqueId;
pub(crate) use self::communicator::Operation;
use self::communicator::{Communicator, grouped};
use crate::mailbox::Endpoint;
use crate::{Bytes, ElementType, Group, Reduce, failure};

/// What ends a wait for NCCL early.
pub(crate) struct Watch<'a> {
    timeout: Duration,
    cancel: Option<&'a Cancel>,
    endpoint: Option<&'a Endpoint>,
    waiting_in: &'a dyn Fn() -> String,
}

impl Group {
    pub(crate) fn watch<'a>(&'a self, waiting_in: &'a dyn Fn() -> String) -> Watch<'a> {
        Watch {
            timeout: self.shared.timeout,
            cancel: self.cancel.as_ref(),
            endpoint: Some(&self.shared.endpoint),
            waiting_in,
        }
    }
}

impl Watch<'_> {
    /// Sleeps for a moment, or fails if a wait that began at `started` must end.
    fn pause(&self, started: Instant) -> Result<()> {
        let waited = started.elapsed();
        self.cancel
            .map_or(Ok(()), Cancel::check)
            .and(self.endpoint.map_or(Ok(()), Endpoint::check))?;
        if waited < self.timeout {
            std::thread::sleep((waited / 50).min(Duration::from_millis(10)));
            return Ok(());
        }
        let (rank, seconds) =
            (self.endpoint.map_or(0, |endpoint| endpoint.rank), self.timeout.as_secs_f64());
        Err(failure(format!(
            "rank {rank} has waited {seconds} s for NCCL in {}; NCCL_DEBUG=INFO says more",
            (self.waiting_in)()
        )))
    }

    /// The other ranks are in the same call, and must not wait for this one.
    fn fail(&self, error: &Error) {
        self.endpoint.inspect(|endpoint| endpoint.fail(error));
    }
}

/// Fails unless NCCL and that GPU are there.
pub(crate) fn check_gpu(gpu: usize) -> Result<()> {
    let (driver, mut count) = (api::nccl().and_then(|_| api::driver())?, 0);
    // SAFETY: it writes one int.
    api::check_cuda(unsafe { (driver.device_count)(&mut count) }, "count the GPUs")?;
    if gpu < count as usize {
        Ok(())
    } else {
        Err(api::device_error(format!("there is no GPU {gpu}; this process sees {count}")))
    }
}

/// A group's communicators: one of all members, and by peer one for receiving and one for sending.
/// Those are made on first use, and keep a waiting receive from holding up other calls.
pub(crate) struct GroupNccl {
    pub all: Link,
    pub pairs: Vec<[Link; 2]>,
}

impl GroupNccl {
    /// `host_only` has the same members.
    pub fn new(gpu: usize, id: UniqueId, host_only: &Group) -> Result<Self> {
        let link = || Link {
            gpu,
            communicator: Mutex::new(None),
            next_turn: Mutex::new(0),
            turn_ended: Condvar::new(),
        };
        let (rank, size) = (host_only.rank(), host_only.size());
        let this = Self { all: link(), pairs: (0..size).map(|_| [link(), link()]).collect() };
        let waiting_in = || format!("the making of {}", host_only.shared.name);
        this.all.open(id, (rank, size), &host_only.watch(&waiting_in)).map(|()| this)
    }
}

/// A communicator, and the order of its calls.
pub(crate) struct Link {
    gpu: usize,
    communicator: Mutex<Option<Communicator>>,
    next_turn: Mutex<u64>,
    turn_ended: Condvar,
}

/// Lets the next call start when it is dropped.
pub(crate) struct Turn<'a>(&'a Link);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.0.next_turn.lock() += 1;
        self.0.turn_ended.notify_all();
    }
}

impl Link {
    /// Waits for the calls before number `number`, each of which has a deadline.
    pub fn turn(&self, number: u64) -> Turn<'_> {
        self.turn_ended.wait_while(&mut self.next_turn.lock(), |next| *next < number);
        Turn(self)
    }

    pub fn is_open(&self) -> bool {
        self.communicator.lock().is_some()
    }

    /// NCCL's call cannot be stopped. So it has a thread, which is left behind at the deadline.
    pub fn open(&self, id: UniqueId, place: (usize, usize), watch: &Watch<'_>) -> Result<()> {
        let (gpu, started) = (self.gpu, Instant::now());
        let open = || {
            let connect = move || {
                Communicator::new(gpu).and_then(|mut new| new.connect(id, place).map(|()| new))
            };
            let thread = std::thread::Builder::new().name("nccl".to_owned()).spawn(connect)?;
            while !thread.is_finished() {
                watch.pause(started)?;
            }
            thread.join().unwrap_or_else(|_| Err(failure("NCCL did not connect")))
        };
        *self.communicator.lock() = Some(open().inspect_err(|error| watch.fail(error))?);
        Ok(())
    }

    pub fn stage(
        &self,
        operation: Operation<'_>,
        of: ElementType,
        input: &[u8],
        length: usize,
        watch: &Watch<'_>,
    ) -> Result<Bytes> {
        self.with(watch, |communicator| communicator.stage(operation, of, input, length, watch))
    }

    pub fn sum_in_place(&self, address: u64, floats: usize, watch: &Watch<'_>) -> Result<()> {
        self.with(watch, |communicator| {
            communicator.queue(
                Operation::AllReduce(Reduce::Sum),
                ElementType::F32,
                (address, 4 * floats),
                (address, 4 * floats),
            )?;
            communicator.wait(watch)
        })
    }

    fn with<T>(
        &self,
        watch: &Watch<'_>,
        work: impl FnOnce(&mut Communicator) -> Result<T>,
    ) -> Result<T> {
        let outcome = self
            .communicator
            .lock()
            .as_mut()
            .ok_or_else(|| failure("NCCL is not connected"))
            .and_then(work);
        outcome.inspect_err(|error| watch.fail(error))
    }
}

/// NCCL between the GPUs of one process.
pub struct GpuLinks {
    communicators: Mutex<Vec<Communicator>>,
    timeout: Duration,
}

impl GpuLinks {
    /// Connects these GPUs, which are then known by their places in the list.
    pub fn new(gpus: &[usize], timeout: Duration) -> Result<Self> {
        let mut communicators: Vec<_> =
            gpus.iter().map(|gpu| Communicator::new(*gpu)).collect::<Result<_>>()?;
        let (nccl, mut handles) = (api::nccl()?, vec![null_mut(); gpus.len()]);
        let ordinals: Vec<_> = gpus.iter().map(|gpu| *gpu as std::ffi::c_int).collect();
        nccl.check(
            // SAFETY: it reads that many numbers, and writes that many handles.
            unsafe {
                (nccl.init_all)(handles.as_mut_ptr(), ordinals.len() as _, ordinals.as_ptr())
            },
            "connect the GPUs",
        )?;
        communicators
            .iter_mut()
            .zip(handles)
            .for_each(|(communicator, handle)| communicator.handle = handle);
        Ok(Self { communicators: Mutex::new(communicators), timeout })
    }

    /// Copies so many floats to the first GPU for each of `moves`: a GPU, an address there, and
    /// an address on the first. It waits for them.
    pub fn gather(
        &self,
        moves: &[(usize, u64, u64)],
        floats: usize,
        cancel: &Cancel,
    ) -> Result<()> {
        let (mut all, bytes, none) = (self.communicators.lock(), 4 * floats, (0, 0));
        grouped(api::nccl()?, || {
            moves.iter().try_for_each(|&(gpu, from, to)| {
                all[gpu].queue(Operation::Send(0), ElementType::F32, (from, bytes), none)?;
                all[0].queue(Operation::Receive(gpu), ElementType::F32, none, (to, bytes))
            })
        })?;
        let waiting_in = || "the gathering of gradients".to_owned();
        let watch = Watch {
            timeout: self.timeout,
            cancel: Some(cancel),
            endpoint: None,
            waiting_in: &waiting_in,
        };
        // Each is waited for even after a failure, so that none goes on using its memory.
        all.iter_mut().map(|communicator| communicator.wait(&watch)).fold(Ok(()), Result::and)
    }
}

/// The NCCL that this process would use.
pub fn probe_nccl() -> Result<String> {
    let (_, version, path) = api::find_nccl()?;
    // Releases from 2.9 on have a digit more.
    let major = if *version >= 10_000 { 10_000 } else { 1000 };
    Ok(format!(
        "{}.{}.{}, {}",
        version / major,
        version % major / 100,
        version % 100,
        path.display()
    ))
}
