//! Threads that read, decompress and find row ends ahead of the readers, and the order in which
//! their rows are taken.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded, unbounded};
use oxteam_base::{Cancel, Error, Result, Threads};

use super::BlockReader;
use super::parallel::split_threads;
use crate::parse::block::{Block, FULL_BLOCK};
use crate::schema::DatasetDesc;

/// How far a thread reads ahead. A permit is good for one block or, if rows are so long that this
/// would not be two batches in all, for several.
const PERMITS: usize = 8;
const MOST_BLOCKS_PER_PERMIT: usize = 8;
/// Keeps a batch's offsets within 32 bits.
const MAX_BATCH_BYTES: usize = 1 << 31;

/// Consecutive rows of a block.
pub(super) type RowRange = (Arc<Block>, Range<usize>);

/// A block and its stored size, or `None` at the end of a file.
type Message = Result<Option<(Block, u64)>>;

/// A thread needs one of these to queue blocks. Dropping it wakes that thread, which may then take
/// over the core, so it is dropped only after the pass's lock is released.
pub(super) struct Permit(Receiver<()>);

impl Drop for Permit {
    fn drop(&mut self) {
        let _ = self.0.try_recv();
    }
}

/// Wakes one reader that waits for input. If none does, the next wait returns at once.
#[derive(Clone)]
pub(super) struct Bell(Sender<()>, Receiver<()>);

impl Bell {
    pub fn ring(&self) {
        let _ = self.0.try_send(());
    }

    pub fn wait(&self, stop: &Cancel) -> Result<()> {
        stop.recv_input(&self.1).map(drop)
    }
}

/// The blocks of every n-th file of the list, which one thread reads.
struct FileQueue {
    blocks: Receiver<(Message, Option<Permit>)>,
    /// What has been received, and comes after `current`.
    arrived: VecDeque<Message>,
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
    pub bell: Bell,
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
        let (desc, (ringer, listener)) = (&reader.schema.desc, bounded(1));
        let mut this = Self {
            queues: Vec::new(),
            turn: 0,
            batch_size: desc.batch_size,
            interleaved: desc.interleave > 1,
            bell: Bell(ringer, listener),
            disk_bytes: 0.0,
            found: Arc::default(),
            stop: stop.clone(),
        };
        let queues = most_queues(desc).min(order.len());
        for queue in 0..queues {
            let ((sender, blocks), (permits, receiver)) = (unbounded(), bounded(PERMITS));
            let mine: Vec<usize> = order[queue..].iter().step_by(queues).copied().collect();
            let (arrived, files_left) = (VecDeque::new(), mine.len());
            this.queues.push(FileQueue { blocks, arrived, files_left, current: None });
            let (reader, found, stop) = (reader.clone(), this.found.clone(), stop.clone());
            let (bell, rows_per_permit) =
                (this.bell.clone(), (2 * desc.batch_size).div_ceil(PERMITS));
            threads.spawn(format!("read-ahead-{queue}"), move || {
                // The rows and the blocks that the last permit is still good for.
                let mut allowed = (0_usize, 0);
                let mut post = |message: Message| {
                    let mut permit = None;
                    if allowed.0 == 0 || allowed.1 == 0 {
                        stop.send(&permits, ())?;
                        permit = Some(Permit(receiver.clone()));
                        allowed = (rows_per_permit, MOST_BLOCKS_PER_PERMIT);
                    }
                    let rows = message.iter().flatten().map(|(block, _)| block.rows().len()).sum();
                    allowed = (allowed.0.saturating_sub(rows), allowed.1 - 1);
                    let is_wanted = sender.send((message, permit)).is_ok();
                    bell.ring();
                    Ok(is_wanted)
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

    /// Receives blocks for the next batch, and appends their `permits`. Returns false if it needs
    /// one that has not come yet, for which the bell will ring. It looks no further than a file's end.
    pub fn has_batch(&mut self, permits: &mut Vec<Permit>) -> bool {
        let turn = self.turn.checked_rem(self.queues.len());
        let Some(queue) = turn.map(|turn| &mut self.queues[turn]) else { return true };
        let mut rows = match &queue.current {
            Some((block, ..)) if block.flushes => return true,
            Some((block, from, _)) => block.rows().len() - from,
            None => 0,
        };
        for index in 0.. {
            if rows >= self.batch_size {
                break;
            } else if index == queue.arrived.len() {
                let (message, permit) = match queue.blocks.try_recv() {
                    Ok(received) => received,
                    Err(error) => return error == TryRecvError::Disconnected,
                };
                queue.arrived.push_back(message);
                permits.extend(permit);
            }
            match &queue.arrived[index] {
                Ok(Some((block, _))) if !block.flushes => rows += block.rows().len(),
                _ => break,
            }
        }
        true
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
            } else if let Some((block, disk_bytes)) = queue.receive(&self.stop)? {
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

impl FileQueue {
    fn receive(&mut self, stop: &Cancel) -> Message {
        if let Some(message) = self.arrived.pop_front() {
            return message;
        }
        let Some((message, _permit)) = stop.recv_input(&self.blocks)? else {
            // A thread hangs up early only if it has failed, and its error is about to arrive.
            let _ = stop.closed().recv();
            return stop.check().map(|()| None);
        };
        message
    }
}

/// Even without interleaving there are two queues, so that the next file is read ahead.
fn most_queues(desc: &DatasetDesc) -> usize {
    desc.interleave.max(2)
}

/// The memory of the blocks that are queued for so many readers, or being parsed by them. Where
/// a batch is several blocks long, it is more.
pub fn read_ahead_bytes(desc: &DatasetDesc, readers: usize) -> usize {
    // Each splitting thread fills one block while its previous one waits.
    let of_queue = PERMITS + 1 + 2 * split_threads(desc, readers);
    (most_queues(desc).saturating_mul(of_queue).saturating_add(readers)).saturating_mul(FULL_BLOCK)
}
