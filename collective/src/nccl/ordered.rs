//! A process group's communicators, whose calls start in order even from several threads.

use std::time::Instant;

use oxteam_base::Result;
use parking_lot::{Condvar, Mutex};

use super::communicator::Communicator;
use super::{Operation, UniqueId, Watchdog};
use crate::array::{Array, ElementType, Reduce};
use crate::bytes::Bytes;
use crate::error::collective_error;

pub(crate) struct GroupCommunicators {
    /// The communicator of all members.
    pub all: OrderedCommunicator,
    /// For each peer, one to receive on and one to send on, so that a receive that waits does not
    /// hold up other calls. Each is connected when it is first used.
    pub peers: Vec<[OrderedCommunicator; 2]>,
}

impl GroupCommunicators {
    pub fn connect(
        gpu: usize,
        id: UniqueId,
        rank: usize,
        size: usize,
        watchdog: &Watchdog,
    ) -> Result<Self> {
        let new = || OrderedCommunicator { gpu, ..Default::default() };
        let this = Self { all: new(), peers: (0..size).map(|_| [new(), new()]).collect() };
        this.all.connect(id, rank, size, watchdog).map(|()| this)
    }
}

#[derive(Default)]
pub(crate) struct OrderedCommunicator {
    gpu: usize,
    communicator: Mutex<Option<Communicator>>,
    next_turn: Mutex<u64>,
    turn_ended: Condvar,
}

/// Lets the next call start when it is dropped.
pub(crate) struct Turn<'a>(&'a OrderedCommunicator);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.0.next_turn.lock() += 1;
        self.0.turn_ended.notify_all();
    }
}

impl OrderedCommunicator {
    /// Waits for the calls before this one. It needs no timeout, since each of them has one.
    pub fn turn(&self, number: u64) -> Turn<'_> {
        self.turn_ended.wait_while(&mut self.next_turn.lock(), |next| *next < number);
        Turn(self)
    }

    pub fn is_connected(&self) -> bool {
        self.communicator.lock().is_some()
    }

    /// NCCL's call cannot be interrupted, so it runs on a thread that is abandoned at the timeout.
    pub fn connect(
        &self,
        id: UniqueId,
        rank: usize,
        size: usize,
        watchdog: &Watchdog,
    ) -> Result<()> {
        let (gpu, started) = (self.gpu, Instant::now());
        let connect = || {
            let builder = std::thread::Builder::new().name("nccl".to_owned());
            let thread = builder.spawn(move || Communicator::connect(gpu, id, rank, size))?;
            while !thread.is_finished() {
                watchdog.pause(started)?;
            }
            thread.join().unwrap_or_else(|_| Err(collective_error("NCCL did not connect")))
        };
        *self.communicator.lock() = Some(connect().inspect_err(|error| watchdog.fail(error))?);
        Ok(())
    }

    /// See [`Communicator::run`].
    pub fn run(
        &self,
        operation: Operation,
        input: &Array,
        length: usize,
        watchdog: &Watchdog,
    ) -> Result<Bytes> {
        self.with(watchdog, |communicator| communicator.run(operation, input, length, watchdog))
    }

    pub fn sum_in_place(&self, address: u64, floats: usize, watchdog: &Watchdog) -> Result<()> {
        let (sum, buffer) = (Operation::AllReduce(Reduce::Sum), (address, 4 * floats));
        self.with(watchdog, |communicator| {
            communicator.queue(sum, ElementType::F32, buffer, buffer)?;
            communicator.wait(watchdog)
        })
    }

    fn with<T>(
        &self,
        watchdog: &Watchdog,
        work: impl FnOnce(&mut Communicator) -> Result<T>,
    ) -> Result<T> {
        let unconnected = || Err(collective_error("NCCL is not connected"));
        let outcome = self.communicator.lock().as_mut().map_or_else(unconnected, work);
        outcome.inspect_err(|error| watchdog.fail(error))
    }
}
