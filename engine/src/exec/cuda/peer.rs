//! How a scope on another GPU reaches the parameters.

use std::sync::Arc;

use oxteam_base::Result;

use super::frame::Frame;
use crate::device::cuda::{Event, Gpu, Memory, Queue, Stream};
use crate::graph::Program;

/// A stream and buffers of the scope's own on the parameters' GPU.
pub(super) struct PeerAccess {
    pub queue: Queue,
    /// Copies of the frame's `located` part and of its output, and each table's rows or gradients.
    pub located: Memory,
    pub output: Memory,
    pub tables: Vec<Memory>,
    /// For handing work over to that stream, and back.
    sent: Event,
    answered: Event,
}

impl PeerAccess {
    pub fn new(own: &Gpu, other: &Arc<Gpu>, program: &Program) -> Result<Self> {
        let empty = || Memory::empty(&other.context);
        Ok(Self {
            queue: Queue::new(other)?,
            located: empty(),
            output: empty(),
            tables: program.tables.iter().map(|_| empty()).collect(),
            sent: Event::new(&own.context)?,
            answered: Event::new(&other.context)?,
        })
    }

    /// Where the frame's input would start, for offsets into its `located` part.
    pub fn base(&self, frame: &Frame) -> u64 {
        self.located.address().saturating_sub(frame.located.start as u64)
    }

    /// Lets `enqueue` queue work on the parameters' GPU, between this scope's earlier and later work.
    pub fn run<T>(
        &self,
        local: &Stream,
        enqueue: impl FnOnce(&Self, &Stream) -> Result<T>,
    ) -> Result<T> {
        let remote = &self.queue.stream;
        local.record(&self.sent).and_then(|()| remote.wait(&self.sent))?;
        let queued = enqueue(self, remote);
        remote.record(&self.answered).and_then(|()| local.wait(&self.answered)).and(queued)
    }
}
