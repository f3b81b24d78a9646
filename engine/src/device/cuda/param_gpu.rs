//! A GPU that holds parameters, and the order in which streams may access them.

use std::sync::Arc;

use oxteam_base::Result;
use parking_lot::{Mutex, MutexGuard};

use super::{Event, Gpu, Memory, Queue};

/// The events that end the last write to the parameters, and the reads since then.
#[derive(Default)]
struct LastAccess {
    writer: Option<Arc<Event>>,
    readers: Vec<Arc<Event>>,
}

/// A queue and a staging buffer for work outside a worker's step, such as reading a parameter.
pub(crate) struct Utility {
    pub queue: Queue,
    pub buffer: Memory,
}

/// One of a trainer's GPUs. Its `read` and `write` are a readers-writer lock on the parameters
/// there that the GPU enforces with events, so the host never waits for it.
pub(crate) struct ParamGpu {
    pub gpu: Arc<Gpu>,
    last: Mutex<LastAccess>,
    utility: Mutex<Utility>,
}

impl ParamGpu {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let utility = Utility { queue: Queue::new(gpu)?, buffer: Memory::empty(&gpu.context) };
        Ok(Self { gpu: Arc::clone(gpu), last: Mutex::default(), utility: Mutex::new(utility) })
    }

    /// Taking this inside `read` or `write` could deadlock, so take it first.
    pub fn utility(&self) -> MutexGuard<'_, Utility> {
        self.utility.lock()
    }

    /// What `enqueue` puts on `queue` runs after all earlier writes.
    pub fn read<T>(&self, queue: &Queue, enqueue: impl FnOnce() -> Result<T>) -> Result<T> {
        self.access(queue, false, enqueue)
    }

    /// What `enqueue` puts on `queue` runs after all earlier reads and writes.
    pub fn write<T>(&self, queue: &Queue, enqueue: impl FnOnce() -> Result<T>) -> Result<T> {
        self.access(queue, true, enqueue)
    }

    fn access<T>(
        &self,
        queue: &Queue,
        writes: bool,
        enqueue: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut last = self.last.lock();
        let is_other = |event: &&Arc<Event>| !Arc::ptr_eq(event, &queue.accessed);
        let readers = if writes { &last.readers[..] } else { &[] };
        for event in last.writer.iter().chain(readers).filter(is_other) {
            queue.stream.wait(event)?;
        }
        let result = enqueue();
        queue.stream.record(&queue.accessed)?;
        if writes {
            last.readers.clear();
            last.writer = Some(Arc::clone(&queue.accessed));
        } else if last.readers.iter().all(|event| is_other(&event)) {
            last.readers.push(Arc::clone(&queue.accessed));
        }
        result
    }
}
