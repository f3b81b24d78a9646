//! Reader threads that parse for fewer workers, as a GPU wants many cores but few streams, and for
//! tables on disk, whose rows should be asked for early.
//!
//! Workers take the batches in their order, just as they would from the dataset itself.

use crossbeam_channel::{Receiver, Sender, bounded};
use oxteam_base::{Batch, Cancel, Monitor, Result};
use oxteam_dataset::Pass;
use oxteam_engine::RowFetcher;

use super::Segment;

pub(crate) struct ReaderPool {
    /// A reader gets an empty batch before it takes its rows, so the earliest rows never lack one.
    empty: (Sender<Batch>, Receiver<Batch>),
    parsed: Monitor<Parsed>,
    pub readers: usize,
    /// Asks for a batch's rows of tables on disk, while the batch waits for a worker.
    pub fetcher: Option<RowFetcher>,
}

struct Parsed {
    batches: Vec<Batch>,
    /// The number of the batch that a worker takes next.
    next: u64,
    readers_left: usize,
}

impl Parsed {
    fn place_of_next(&self) -> Option<usize> {
        self.batches.iter().position(|batch| batch.number == self.next)
    }
}

impl ReaderPool {
    /// A pool whose readers are at most `ahead` batches ahead of the workers.
    pub fn new(pass: &Pass<'_>, readers: usize, ahead: usize, cancel: &Cancel) -> Self {
        let (empty, readers) = (bounded(ahead), readers.min(ahead));
        while empty.0.try_send(pass.new_batch()).is_ok() {}
        let (batches, next) = (Vec::with_capacity(ahead), pass.reader().batches());
        let parsed = Monitor::new(Parsed { batches, next, readers_left: readers }, cancel);
        Self { empty, parsed, readers, fetcher: None }
    }

    /// One reader's work, up to the end of the segment.
    pub fn read(&self, pass: &Pass<'_>, segment: &Segment<'_>, cancel: &Cancel) -> Result<()> {
        let (mut reader, mut fetcher) = (pass.reader(), self.fetcher.clone());
        while let Some(mut batch) = cancel.recv(&self.empty.1)? {
            if !reader.read_unless(&mut batch, &|next| segment.ends_before(next))? {
                self.give_back(batch);
                break;
            }
            fetcher.iter_mut().try_for_each(|fetcher| fetcher.fetch(&batch))?;
            self.parsed.update(|parsed| parsed.batches.push(batch));
        }
        self.parsed.update(|parsed| parsed.readers_left -= 1);
        Ok(())
    }

    /// Swaps `batch` for the next one. At the end of the segment it returns false instead.
    pub fn take(&self, batch: &mut Batch) -> Result<bool> {
        loop {
            let is_due =
                |parsed: &Parsed| parsed.place_of_next().is_some() || parsed.readers_left == 0;
            drop(self.parsed.wait_until(is_due)?);
            // The batch after this one may be there already, so the other workers must look again.
            let (taken, has_ended) = self.parsed.update(|parsed| {
                let taken = parsed.place_of_next().map(|place| parsed.batches.swap_remove(place));
                parsed.next += u64::from(taken.is_some());
                (taken, parsed.readers_left == 0)
            });
            match taken {
                Some(taken) => self.give_back(std::mem::replace(batch, taken)),
                None if has_ended => return Ok(false),
                None => continue,
            }
            return Ok(true);
        }
    }

    fn give_back(&self, batch: Batch) {
        // The channel has room for all batches.
        let _ = self.empty.0.try_send(batch);
    }
}
