//! The shared cursor that deals a file list out as numbered raw batches.
//!
//! Lane threads read, inflate and find row ends ahead of the workers. The cursor's lock covers
//! only the dealing of row ranges; parsing happens on the worker that takes them.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded};
use oxteam_base::stream::Input;
use oxteam_base::{Cancel, Error, ErrorKind, Result, Subscription, Threads};
use parking_lot::Mutex;

use crate::Schema;
use crate::blocks::{Block, Pool, Splitter};

const BLOCKS_AHEAD: usize = 8;
/// Keeps a batch's offsets within 32 bits.
const MAX_BATCH_BYTES: usize = 1 << 31;

/// A batch's rows, still as text.
#[derive(Default)]
pub(crate) struct RawBatch {
    pub number: u64,
    pub pieces: Vec<(Arc<Block>, Range<usize>)>,
    pub progress: Option<f64>,
}

/// A block, or `None` at the end of a file.
type Message = Result<Option<Block>>;

/// Every n-th file of the list, read by one thread.
struct Lane {
    blocks: Receiver<Message>,
    files_left: usize,
    /// The block being dealt, and its next row.
    current: Option<(Arc<Block>, usize)>,
}

struct Position {
    lanes: Vec<Lane>,
    turn: usize,
    next_batch: u64,
    disk_bytes: f64,
}

pub(crate) struct Cursor {
    position: Mutex<Position>,
    batch_size: usize,
    /// Lanes take turns after each batch, not only after each file.
    interleaved: bool,
    total_bytes: u64,
    /// Fires with the run's cancel, and also when the cursor is dropped.
    stop: Cancel,
    _follows_run: Subscription,
    threads: Threads,
}

impl Cursor {
    pub fn open(schema: &Arc<Schema>, files: &Arc<[PathBuf]>, cancel: &Cancel) -> Result<Self> {
        let (stop, follows_run) = cancel.child();
        let mut cursor = Self {
            position: Mutex::new(Position {
                lanes: Vec::new(),
                turn: 0,
                next_batch: 0,
                disk_bytes: 0.0,
            }),
            batch_size: schema.desc.batch_size,
            interleaved: schema.desc.interleave > 1,
            total_bytes: files
                .iter()
                .filter_map(|file| file.metadata().ok())
                .map(|file| file.len())
                .sum(),
            threads: Threads::new(&stop),
            _follows_run: follows_run,
            stop,
        };
        // Even without interleaving there are two lanes, so that the next file is read ahead.
        let lanes = schema.desc.interleave.max(2).min(files.len());
        let pool = Pool::default();
        for lane in 0..lanes {
            let (sender, blocks) = bounded(BLOCKS_AHEAD);
            let mine = (lane..files.len()).step_by(lanes);
            cursor.position.get_mut().lanes.push(Lane {
                blocks,
                files_left: mine.len(),
                current: None,
            });
            let (schema, files, pool, stop) =
                (Arc::clone(schema), Arc::clone(files), pool.clone(), cursor.stop.clone());
            cursor.threads.spawn(format!("read-ahead-{lane}"), move || {
                for file in mine {
                    if let Err(error) = read_file(&schema, &files, file, &pool, &sender, &stop) {
                        // In order, so that the reported error does not depend on timing.
                        return stop.send(&sender, Err(error)).map(drop);
                    }
                }
                Ok(())
            })?;
        }
        Ok(cursor)
    }

    /// Takes the next batch's rows. Returns false at the end of the list.
    pub fn next(&self, raw: &mut RawBatch) -> Result<bool> {
        raw.pieces.clear();
        let mut position = self.position.lock();
        // A failure is sticky, so that no other reader mistakes it for the end of a file.
        self.stop.check()?;
        self.deal(&mut position, raw).inspect_err(|error| self.stop.fail(error.clone()))?;
        if raw.pieces.is_empty() {
            return Ok(false);
        }
        raw.number = position.next_batch;
        raw.progress = (self.total_bytes > 0)
            .then(|| (position.disk_bytes / self.total_bytes as f64).min(1.0));
        position.next_batch += 1;
        if self.interleaved {
            position.turn += 1;
        }
        Ok(true)
    }

    fn deal(&self, position: &mut Position, raw: &mut RawBatch) -> Result<()> {
        let (mut wanted, mut bytes) = (self.batch_size, 0);
        while wanted > 0 && !position.lanes.is_empty() {
            position.turn %= position.lanes.len();
            let lane = &mut position.lanes[position.turn];
            if let Some((block, from)) = lane.current.take() {
                let rows = block.rows();
                let to = rows.len().min(from + wanted);
                wanted -= to - from;
                bytes += (rows[to - 1].end - rows[from].start) as usize;
                position.disk_bytes +=
                    block.disk_bytes as f64 * (to - from) as f64 / rows.len() as f64;
                lane.current = (to < rows.len()).then(|| (Arc::clone(&block), to));
                raw.pieces.push((block, from..to));
                if bytes > MAX_BATCH_BYTES {
                    return Err(Error::data(
                        "one batch holds more than 2 GiB of text; lower dataset.batch_size",
                    ));
                }
            } else if let Some(block) = self.receive(lane)? {
                if block.rows().is_empty() {
                    position.disk_bytes += block.disk_bytes as f64;
                } else {
                    lane.current = Some((Arc::new(block), 0));
                }
            } else if lane.files_left == 1 {
                position.lanes.remove(position.turn);
            } else {
                lane.files_left -= 1;
                position.turn += usize::from(!self.interleaved);
            }
        }
        Ok(())
    }

    fn receive(&self, lane: &Lane) -> Message {
        self.stop.recv(&lane.blocks)?.unwrap_or_else(|| {
            // A lane hangs up early only while it dies, and its cause is about to arrive.
            let _ = self.stop.closed().recv();
            self.stop.check().map(|()| None)
        })
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.stop.fail(Error::new(ErrorKind::Cancelled, "the pass has ended"));
    }
}

fn read_file(
    schema: &Schema,
    files: &[PathBuf],
    file: usize,
    pool: &Pool,
    lane: &Sender<Message>,
    stop: &Cancel,
) -> Result<()> {
    let input = Input::open(&files[file], schema.desc.pipe_command.as_deref(), stop)?;
    let mut splitter = Splitter::new(schema, input, file as u32, pool.clone());
    loop {
        let block = splitter.next_block().map_err(|error| match error.kind() {
            ErrorKind::Data => {
                error.context(format!("{}:{}", files[file].display(), splitter.line()))
            }
            _ => error.context(format!("cannot read {}", files[file].display())),
        })?;
        let ended = block.is_none();
        if !stop.send(lane, Ok(block))? || ended {
            return Ok(());
        }
    }
}
