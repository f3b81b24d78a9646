//! Writing a dump, through a channel from the workers to writer threads.
//!
//! Batch `b` of an epoch goes to writer `b` modulo the number of writers. The channel is bounded
//! in bytes, so a slow disk or converter slows the workers down instead of filling memory.

mod claim;
mod local;
mod parts;
mod plan;
mod remote;

use std::collections::BTreeMap;
use std::sync::Arc;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use oxteam_base::stream::{TICK, duration_of};
use oxteam_base::{Cancel, Error, ErrorKind, Monitor, Result, Threads};
use parking_lot::Mutex;

pub use self::claim::FolderClaim;
use self::local::{LocalFolder, OpenPart};
pub use self::parts::{Destination, Ranks};
use self::remote::RemoteFolder;
use crate::desc::DumpDesc;
use crate::format::Chunk;
use crate::marker::PartState;

/// The limit on the memory of chunks that have been sent and not yet written.
const BYTES_IN_FLIGHT: usize = 16 << 20;
const CHUNKS_PER_WRITER: usize = 256;

/// The chunks that have been sent and not yet written.
#[derive(Default)]
struct Backlog {
    bytes: usize,
    /// Written chunks, for reuse.
    spare: Vec<Chunk>,
    /// With `ordered`, the batch that each writer needs next.
    expected: Vec<u64>,
    /// The part of `bytes` that writers hold back until an earlier batch arrives.
    held_bytes: usize,
}

struct Shared {
    backlog: Monitor<Backlog>,
    parts: Vec<Mutex<OpenPart>>,
    ordered: bool,
    cancel: Cancel,
}

enum Sink {
    Local(LocalFolder),
    Remote(Box<RemoteFolder>),
}

impl Sink {
    fn all_states(&self, own: Vec<PartState>) -> Vec<PartState> {
        match self {
            Self::Local(folder) => folder.all_states(own),
            Self::Remote(folder) => folder.states(),
        }
    }
}

/// Starts the converter now, so that even a file without lines is valid gzip, say. A remote file's
/// later piece is made only once it has lines.
fn start(OpenPart { output, state }: &mut OpenPart, desc: &DumpDesc) -> Result<()> {
    if let Some(line) = &desc.converter {
        output.convert_with(line, duration_of(desc.converter_timeout))?;
    }
    if parts::split_piece(&state.name).1 == 0 { output.begin_segment() } else { Ok(()) }
}

/// An open dump. It is complete only after [`finish`](Self::finish); dropping it earlier stops
/// its threads and converters, and leaves no marker.
pub struct Dump {
    sink: Sink,
    first_states: Vec<PartState>,
    shared: Arc<Shared>,
    /// Declared before the threads: closing the queues is what ends them.
    queues: Vec<Sender<(u64, Chunk)>>,
    threads: Threads,
}

impl Dump {
    /// Fails if [`open`](Self::open) would refuse the folder, which it leaves as it is.
    pub fn check(desc: &DumpDesc, to: &Destination<'_>, cancel: &Cancel) -> Result<()> {
        match RemoteFolder::of(desc, to, cancel)? {
            Some(_) => Ok(()),
            None => LocalFolder::plan(desc, to, desc.append, cancel).map(drop),
        }
    }

    /// Removes the folder's older dump, whichever ranks wrote it, except the files to `keep`.
    pub fn clear(
        desc: &DumpDesc,
        to: &Destination<'_>,
        keep: &[PartState],
        cancel: &Cancel,
    ) -> Result<()> {
        // Act as the only rank, which owns every file. `file_num` could exceed one rank's limit.
        let (own, desc) = (to.ranks, &desc.clone().file_num(1));
        let to = &Destination { ranks: Ranks::ALONE, ..*to };
        match RemoteFolder::of(desc, to, cancel)? {
            Some(folder) => folder.clear(desc, to, keep),
            None => LocalFolder::clear(desc, to, own, keep, cancel),
        }
    }

    /// Prepares the folder and starts the writers. With `resume`, the files are truncated to
    /// those states and continued.
    pub fn open(
        desc: &DumpDesc,
        to: &Destination<'_>,
        resume: Option<&[PartState]>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let (mut parts, sink) = match RemoteFolder::of(desc, to, cancel)? {
            Some(folder) => (folder.prepare(desc, to, resume)?, Sink::Remote(Box::new(folder))),
            None => {
                let (folder, parts) = LocalFolder::prepare(desc, to, resume, cancel)?;
                (parts, Sink::Local(folder))
            }
        };
        parts.iter_mut().try_for_each(|part| start(part, desc))?;
        let writers = parts.len();
        let first_states = sink.all_states(parts.iter().map(|part| part.state.clone()).collect());
        let backlog = Backlog { expected: (0..writers as u64).collect(), ..Backlog::default() };
        let shared = Arc::new(Shared {
            backlog: Monitor::new(backlog, cancel),
            parts: parts.into_iter().map(Mutex::new).collect(),
            ordered: desc.ordered,
            cancel: cancel.clone(),
        });
        let mut dump =
            Self { sink, first_states, shared, queues: Vec::new(), threads: Threads::new(cancel) };
        for writer in 0..writers {
            let (sender, queue) = bounded(CHUNKS_PER_WRITER);
            let shared = Arc::clone(&dump.shared);
            dump.queues.push(sender);
            dump.threads.spawn(format!("dump-writer-{writer}"), move || {
                shared.run_writer(writer, &queue)
            })?;
        }
        Ok(dump)
    }

    /// Sends a batch's lines, waiting for room, and leaves `chunk` empty for the next batch.
    /// An ordered dump needs a chunk for every batch, even an empty one.
    pub fn send(&self, batch: u64, chunk: &mut Chunk) -> Result<()> {
        let Shared { backlog, ordered, cancel, .. } = &*self.shared;
        if chunk.lines == 0 && !ordered {
            return Ok(());
        }
        let writer = (batch % self.queues.len() as u64) as usize;
        // Once all chunks in flight are held back, only the one that they wait for can make room,
        // so it may exceed the limit. So may a chunk that is too large by itself.
        let admitted = |backlog: &Backlog| {
            let unblocks = backlog.bytes == backlog.held_bytes
                && (!ordered || backlog.expected[writer] == batch);
            unblocks || backlog.bytes + chunk.footprint() <= BYTES_IN_FLIGHT
        };
        let mut backlog = backlog.wait_until(admitted)?;
        backlog.bytes += chunk.footprint();
        let full = std::mem::replace(chunk, backlog.spare.pop().unwrap_or_default());
        drop(backlog);
        // A writer closes its queue only when it fails, and its own error then ends the run.
        cancel.send(&self.queues[writer], (batch, full)).map(drop)
    }

    /// Makes an ordered dump expect this batch next, for an epoch that is resumed there.
    pub fn start_at(&self, batch: u64) {
        let writers = self.queues.len() as u64;
        self.shared.backlog.update(|backlog| {
            (batch..batch + writers)
                .for_each(|next| backlog.expected[(next % writers) as usize] = next)
        });
    }

    /// The states of the files when they were opened.
    pub fn first_states(&self) -> &[PartState] {
        &self.first_states
    }

    /// Waits until every line has reached its file or converter, and then expects batch 0 again.
    pub fn end_epoch(&self) -> Result<()> {
        let mut backlog =
            self.shared.backlog.wait_until(|backlog| backlog.bytes == backlog.held_bytes)?;
        if backlog.held_bytes > 0 {
            return Err(Error::new(ErrorKind::Other, "a batch never reached the ordered dump"));
        }
        backlog.expected.iter_mut().zip(0..).for_each(|(expected, writer)| *expected = writer);
        Ok(())
    }

    /// Drains the channel and lets the converters finish, so that a run can later resume from
    /// the returned states. No batch may be in progress. Converters start again on demand.
    pub fn end_segment(&self) -> Result<Vec<PartState>> {
        drop(self.shared.backlog.wait_until(|backlog| backlog.bytes == backlog.held_bytes)?);
        let mut parts: Vec<_> = self.shared.parts.iter().map(Mutex::lock).collect();
        parts.iter_mut().for_each(|part| part.output.close_input());
        let mut states = Vec::new();
        for part in &mut parts {
            part.output.end_segment()?;
            part.state.bytes = part.output.length()?;
            part.state.tail_hash = part.state.hash_tail(&part.output)?;
            states.push(part.state.clone());
        }
        // A writer may have found its converter dead just before the locks were taken.
        self.shared.cancel.check()?;
        if let Sink::Remote(folder) = &self.sink {
            parts.iter_mut().try_for_each(|part| folder.end_piece(part))?;
        }
        Ok(self.sink.all_states(states))
    }

    /// Ends a segment, and waits until the files are on the disk.
    pub fn sync(&self) -> Result<Vec<PartState>> {
        let states = self.end_segment()?;
        self.shared.parts.iter().try_for_each(|part| part.lock().output.sync()).map(|()| states)
    }

    /// Ends the last segment, syncs the files and writes `_SUCCESS`. Returns their states.
    pub fn finish(self) -> Result<Vec<PartState>> {
        let states = self.sync()?;
        match &self.sink {
            Sink::Local(folder) => folder.mark_complete(&states),
            Sink::Remote(folder) => folder.mark_complete(&states),
        }?;
        Ok(states)
    }
}

impl Shared {
    fn run_writer(&self, writer: usize, queue: &Receiver<(u64, Chunk)>) -> Result<()> {
        let mut held = BTreeMap::new();
        loop {
            self.cancel.check()?;
            let (batch, mut chunk) = match queue.recv_timeout(TICK) {
                Ok(message) => message,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                Err(RecvTimeoutError::Timeout) => {
                    let mut part = self.parts[writer].lock();
                    // Reported under the lock, so that `end_segment` cannot miss it.
                    part.output.check().inspect_err(|error| self.cancel.fail(error.clone()))?;
                    continue;
                }
            };
            let is_early = |backlog: &mut Backlog| {
                let is_early = backlog.expected[writer] != batch;
                backlog.held_bytes += if is_early { chunk.footprint() } else { 0 };
                is_early
            };
            if self.ordered && self.backlog.update(is_early) {
                held.insert(batch, chunk);
                continue;
            }
            while let Some(next) = self.write(writer, chunk, &mut held)? {
                chunk = next;
            }
        }
    }

    /// Writes a chunk, and returns the held one that follows it, if there is one.
    fn write(
        &self,
        writer: usize,
        mut chunk: Chunk,
        held: &mut BTreeMap<u64, Chunk>,
    ) -> Result<Option<Chunk>> {
        let mut part = self.parts[writer].lock();
        part.output.write(chunk.bytes())?;
        part.state.lines += chunk.lines;
        drop(part);
        Ok(self.backlog.update(|backlog| {
            backlog.bytes -= chunk.footprint();
            chunk.clear();
            backlog.spare.push(chunk);
            backlog.expected[writer] += self.parts.len() as u64;
            held.remove(&backlog.expected[writer])
                .inspect(|next| backlog.held_bytes -= next.footprint())
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::LineFormat;

    fn open(desc: &DumpDesc, path: &std::path::Path, resume: Option<&[PartState]>) -> Dump {
        let (ranks, storage) = (Ranks::ALONE, &Default::default());
        Dump::open(
            desc,
            &Destination { path, ranks, storage, inputs: &[] },
            resume,
            &Cancel::default(),
        )
        .unwrap()
    }

    /// Sends one parameter line of `size` zeros as the given batch.
    fn send(dump: &Dump, batch: u64, size: usize) {
        let (format, mut chunk) = (
            LineFormat::new(&DumpDesc::new(["x"]), &[], false, false, 0).unwrap(),
            Chunk::default(),
        );
        format.write_param(&mut chunk, batch, "p", &vec![0.0; size]);
        dump.send(batch, &mut chunk).unwrap();
    }

    #[test]
    fn a_resumed_dump_is_cut_back_to_its_segment_even_behind_gzip() {
        let folder = tempfile::tempdir().unwrap();
        let (desc, cancel) = (DumpDesc::new(["x"]).converter("gzip"), Cancel::default());
        let dump = open(&desc, folder.path(), None);
        send(&dump, 0, 1);
        let segment = dump.end_segment().unwrap();
        send(&dump, 1, 2);
        assert!(dump.end_segment().unwrap()[0].bytes > segment[0].bytes);
        drop(dump);
        assert!(!folder.path().join("_SUCCESS-000").exists());

        let dump = open(&desc, folder.path(), Some(&segment));
        send(&dump, 1, 3);
        assert_eq!(dump.end_segment().unwrap()[0].lines, 2);
        dump.finish().unwrap();
        let mut input = oxteam_base::stream::Input::open(
            &folder.path().join("part-000-00000"),
            &Default::default(),
            &cancel,
        )
        .unwrap()
        .decompressed()
        .unwrap();
        assert_eq!(std::io::read_to_string(&mut input).unwrap(), "(0,0,p)0\n(0,1,p)0,0,0\n");
    }

    #[test]
    fn an_ordered_dump_gets_through_when_later_batches_fill_the_channel() {
        let folder = tempfile::tempdir().unwrap();
        let desc = DumpDesc::new(["x"]).ordered(true).file_num(2);
        let dump = open(&desc, folder.path(), None);
        // Five of these fill the channel, and the earliest come last.
        let size = BYTES_IN_FLIGHT / 11;
        (3..8).rev().for_each(|batch| send(&dump, batch, size));
        std::thread::scope(|scope| {
            for batch in (0..3).rev() {
                let dump = &dump;
                scope.spawn(move || send(dump, batch, size));
            }
        });
        dump.end_epoch().unwrap();
        dump.finish().unwrap();
        for (writer, expected) in ["0246", "1357"].into_iter().enumerate() {
            let text =
                std::fs::read_to_string(folder.path().join(format!("part-000-0000{writer}")))
                    .unwrap();
            assert_eq!(text.lines().map(|line| &line[3..4]).collect::<String>(), expected);
        }
    }
}
