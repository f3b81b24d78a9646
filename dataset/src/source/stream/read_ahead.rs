//! Threads that read, decompress and find row ends ahead of the readers, and the order in which
//! their rows are taken.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_channel::{Receiver, bounded};
use oxteam_base::{Cancel, Error, Result, Threads};

use super::BlockReader;
use super::parallel::split_threads;
use crate::parse::block::{Block, FULL_BLOCK};
use crate::schema::DatasetDesc;

const BLOCKS_AHEAD: usize = 8;
/// Keeps a batch's offsets within 32 bits.
const MAX_BATCH_BYTES: usize = 1 << 31;

/// Consecutive rows of a block.
pub(super) type RowRange = (Arc<Block>, Range<usize>);

/// A block and its stored size, or `None` at the end of a file.
type Message = Result<Option<(Block, u64)>>;

/// A thread needs one of these for each message that it queues. Dropping it wakes that thread,
/// which may then take over the core, so it is dropped only after the pass's lock is released.
pub(super) struct Permit(Receiver<()>);

impl Drop for Permit {
    fn drop(&mut self) {
        let _ = self.0.try_recv();
    }
}

/// The blocks of every n-th file of the list, which one thread reads.
struct FileQueue {
    blocks: Receiver<(Message, Permit)>,
    files_left: usize,
    /// The block that rows are taken from, its next row, and the stored bytes per row.
    current: Option<(Arc<Block>, usize, f64)>,
}

/// The rows of the files, before any shuffle buffer.
pub(super) struct ReadAhead {
    queues: Vec<FileQueue>,
    turn: usize,
    batch_size: usize,
    /// The queues take turns after each batch, not only after each file.
    interleaved: bool,
    /// The permits of the messages that have been received.
    pub used_permits: Vec<Permit>,
    /// The stored bytes of the rows that have been taken.
    pub disk_bytes: f64,
    /// Rows that the threads have found.
    pub found: Arc<AtomicU64>,
    stop: Cancel,
}

impl ReadAhead {
    /// Starts the threads. `order` lists the indices of the files.
    pub fn start(
        reader: BlockReader,
        order: &[usize],
        threads: &mut Threads,
        stop: &Cancel,
    ) -> Result<Self> {
        let reader = Arc::new(reader);
        let desc = &reader.schema.desc;
        let mut this = Self {
            queues: Vec::new(),
            turn: 0,
            batch_size: desc.batch_size,
            interleaved: desc.interleave > 1,
            used_permits: Vec::with_capacity(BLOCKS_AHEAD),
            disk_bytes: 0.0,
            found: Arc::default(),
            stop: stop.clone(),
        };
        let queues = most_queues(desc).min(order.len());
        for queue in 0..queues {
            let ((sender, blocks), (permits, receiver)) =
                (bounded(BLOCKS_AHEAD), bounded(BLOCKS_AHEAD));
            let mine: Vec<usize> = order[queue..].iter().step_by(queues).copied().collect();
            this.queues.push(FileQueue { blocks, files_left: mine.len(), current: None });
            let (reader, found, stop) = (reader.clone(), this.found.clone(), stop.clone());
            threads.spawn(format!("read-ahead-{queue}"), move || {
                let post = |message: Message| {
                    Ok(stop.send(&permits, ())?
                        && stop.send(&sender, (message, Permit(receiver.clone())))?)
                };
                for file in mine {
                    let send = |block: Block, bytes: u64| {
                        found.fetch_add(block.rows().len() as u64, Ordering::Relaxed);
                        post(Ok(Some((block, bytes))))
                    };
                    let outcome = reader.read_part(file, &stop, send);
                    // An error waits in the queue, so timing cannot change which one is reported.
                    let failed = outcome.is_err();
                    if !post(outcome.map(|()| None))? || failed {
                        break;
                    }
                }
                Ok(())
            })?;
        }
        Ok(this)
    }

    /// Appends a batch's worth of rows, or what is left. Returns their number and their bytes.
    pub fn take_batch(&mut self, runs: &mut Vec<RowRange>) -> Result<(usize, usize)> {
        let (mut taken, mut bytes) = (0, 0);
        while taken < self.batch_size && !self.queues.is_empty() {
            self.turn %= self.queues.len();
            let queue = &mut self.queues[self.turn];
            if let Some((block, from, disk_bytes)) = queue.current.take() {
                let rows = block.rows().len();
                let to = rows.min(from + self.batch_size - taken);
                taken += to - from;
                bytes += block.size * (to - from) / rows;
                self.disk_bytes += disk_bytes * (to - from) as f64;
                queue.current = (to < rows).then(|| (Arc::clone(&block), to, disk_bytes));
                let flushes = block.flushes && to == rows;
                match runs.last_mut() {
                    Some((last, range)) if Arc::ptr_eq(last, &block) => range.end = to,
                    _ => runs.push((block, from..to)),
                }
                if bytes > MAX_BATCH_BYTES {
                    return Err(Error::data(
                        "one batch holds more than 2 GiB of text; lower dataset.batch_size",
                    ));
                }
                if flushes {
                    break;
                }
            } else if let Some((block, disk_bytes)) =
                receive(queue, &mut self.used_permits, &self.stop)?
            {
                match block.rows().len() {
                    0 if block.flushes && taken > 0 => break,
                    0 => self.disk_bytes += disk_bytes as f64,
                    rows => {
                        queue.current = Some((Arc::new(block), 0, disk_bytes as f64 / rows as f64))
                    }
                }
            } else if queue.files_left == 1 {
                self.queues.remove(self.turn);
            } else {
                queue.files_left -= 1;
                self.turn += usize::from(!self.interleaved);
            }
        }
        self.turn += usize::from(self.interleaved);
        Ok((taken, bytes))
    }
}

fn receive(queue: &FileQueue, used_permits: &mut Vec<Permit>, stop: &Cancel) -> Message {
    let received = queue.blocks.try_recv().map(Some).or_else(|_| {
        used_permits.clear();
        stop.recv_input(&queue.blocks)
    })?;
    let Some((message, permit)) = received else {
        // A thread hangs up early only if it has failed, and its error is about to arrive.
        let _ = stop.closed().recv();
        return stop.check().map(|()| None);
    };
    used_permits.push(permit);
    message
}

/// Even without interleaving there are two queues, so that the next file is read ahead.
fn most_queues(desc: &DatasetDesc) -> usize {
    desc.interleave.max(2)
}

/// The memory of the blocks that are queued for so many readers, or being parsed by them.
pub fn read_ahead_bytes(desc: &DatasetDesc, readers: usize) -> usize {
    // Each splitting thread fills one block while its previous one waits.
    let of_queue = BLOCKS_AHEAD + 1 + 2 * split_threads(desc, readers);
    (most_queues(desc).saturating_mul(of_queue).saturating_add(readers)).saturating_mul(FULL_BLOCK)
}
