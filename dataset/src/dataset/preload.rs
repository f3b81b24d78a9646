//! Loading the next pass's rows while this one trains.

use crossbeam_channel::{Receiver, bounded};
use oxteam_base::{Cancel, Error, ErrorKind, Pool, Result, Threads, catch_panic};

use super::Dataset;
use crate::order::Part;

/// A dataset that is being loaded in the background. Dropping it stops that.
pub struct Preload {
    outcome: Receiver<Result<Dataset>>,
    stop: Cancel,
    _thread: Threads,
}

impl Preload {
    /// Lists the files and starts to load `part` of them. Error keys are relative to `[dataset]`.
    pub fn start(mut dataset: Dataset, part: Part) -> Result<Self> {
        let (stop, (done, outcome)) = (Cancel::default(), bounded(1));
        dataset.prepare(part, 1, &stop)?;
        let (mut thread, cancel) = (Threads::new(&stop), stop.clone());
        thread.spawn("preload".to_owned(), move || {
            // In the trainer's pool, a long preload would hold up saving and all other bulk work.
            let loaded = catch_panic(|| {
                dataset.split(&cancel)?;
                dataset.load_own(0, &Pool::default(), &cancel)
            });
            // Nobody is waiting if the preload was dropped.
            let _ = done.send(loaded.map(|()| dataset));
            Ok(())
        })?;
        Ok(Self { outcome, stop, _thread: thread })
    }

    /// Waits for the rows, and puts them in the place of `current`.
    pub fn replace(self, current: &mut Dataset, cancel: &Cancel) -> Result<()> {
        let stopped = || Error::new(ErrorKind::Cancelled, "the preload has stopped");
        let mut next = cancel.recv(&self.outcome)?.ok_or_else(stopped)??;
        let now = &current.schema().desc;
        next.change(|desc| *desc = now.clone().files(desc.files.clone()))?;
        next.load(0, cancel)?;
        next.passes = current.passes;
        *current = next;
        Ok(())
    }
}

impl Drop for Preload {
    fn drop(&mut self) {
        self.stop.fail(Error::new(ErrorKind::Cancelled, "the preload was dropped"));
    }
}
