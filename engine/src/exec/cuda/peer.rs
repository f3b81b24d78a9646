//! How a scope reaches the parameters on another GPU. Only copies cross between the two, so they
//! need no peer access.

use std::sync::Arc;

use oxteam_base::Result;

use super::parts::TablePart;
use crate::device::cuda::{Arena, Context, Event, Gpu, Memory, Queue, Stream};
use crate::params::{GpuIds, Part};

/// A stream and buffers of the scope's own on that GPU.
pub(super) struct Peer {
    pub queue: Queue,
    /// The rows or gradients of that GPU's parts, here and in the same layout there.
    here: Memory,
    there: Memory,
    bytes: usize,
    /// The first of the batch's distinct ids that it holds, their number, and their copy there.
    first: u32,
    count: usize,
    pub ids: GpuIds,
    /// A copy of the frame's output, or of its loss alone.
    pub output: Memory,
    /// For handing work over to that stream, and back.
    sent: Event,
    answered: Event,
    own: Arc<Context>,
}

impl Peer {
    pub fn new(own: &Arc<Context>, other: &Arc<Gpu>, output_bytes: usize) -> Result<Self> {
        Ok(Self {
            queue: Queue::urgent(other)?,
            here: Memory::empty(own),
            there: Memory::empty(&other.context),
            bytes: 0,
            first: 0,
            count: 0,
            ids: GpuIds::default(),
            output: Memory::new(&other.context, output_bytes)?,
            sent: Event::new(own)?,
            answered: Event::new(&other.context)?,
            own: Arc::clone(own),
        })
    }

    /// Gives its GPU's parts their places. `local` is the scope's own stream.
    pub fn lay_out(&mut self, parts: &mut [TablePart], local: &Stream) -> Result<()> {
        let end = Arena::lay_out(&mut self.here, local, |arena| {
            parts.iter_mut().for_each(|it| it.part.values = arena.take(it.part.bytes()));
            arena.take(0)
        })?;
        (self.bytes, self.first) = ((end - self.here.address()) as usize, parts[0].part.first);
        self.count = parts.iter().map(|it| it.part.count as usize).sum();
        let sizes = [self.bytes, 8 * self.count, 4 * self.count];
        let [_, ids, slots] = Arena::lay_out(&mut self.there, &self.queue.stream, |arena| {
            sizes.map(|it| arena.take(it))
        })?;
        self.ids = GpuIds { ids, slots, ..GpuIds::default() };
        Ok(())
    }

    /// One of its parts as kernels there see it, with further flags.
    pub fn translate(&self, mut part: Part, mode: u32) -> Part {
        part.values = part.values - self.here.address() + self.there.address();
        (part.first, part.mode) = (part.first - self.first, part.mode | mode);
        part
    }

    /// Makes its later work wait for the scope's earlier work.
    pub fn follow(&self, local: &Stream) -> Result<()> {
        local.record(&self.sent).and_then(|()| self.queue.stream.wait(&self.sent))
    }

    /// Makes the scope's later work wait for its earlier work.
    pub fn join(&self, local: &Stream) -> Result<()> {
        self.queue.stream.record(&self.answered).and_then(|()| local.wait(&self.answered))
    }

    /// Queues the copy of its share of the batch's distinct ids, which are at that address here.
    pub fn send_ids(&self, all: u64) -> Result<()> {
        self.send(self.ids.ids, all + 8 * u64::from(self.first), 8 * self.count)
    }

    pub fn fetch_rows(&self) -> Result<()> {
        let (here, there) = (self.here.address(), self.there.address());
        self.queue.stream.copy((&self.own, here), (&self.queue.gpu.context, there), self.bytes)
    }

    /// Queues the copy of the parts' gradients, and of the frame's output at that address.
    pub fn send_gradients(&self, output: u64) -> Result<()> {
        self.send(self.output.address(), output, self.output.bytes())?;
        self.send(self.there.address(), self.here.address(), self.bytes)
    }

    fn send(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.queue.stream.copy((&self.queue.gpu.context, to), (&self.own, from), bytes)
    }
}
