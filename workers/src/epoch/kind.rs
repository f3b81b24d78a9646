//! The kinds of worker, and their names.

use std::collections::BTreeMap;
use std::sync::Arc;

use oxteam_base::{Error, Result, names};

use crate::context::DeviceWorker;

/// A kind of worker.
#[derive(Clone)]
pub enum WorkerKind {
    /// Each worker updates the shared parameters in its own time.
    Hogwild,
    /// The batches of a step make one update.
    Sync,
    /// Ranks update each other's shards of the parameters in their own time.
    Downpour,
    /// A pipeline of stages.
    Heter,
    /// An application's own, with the function that makes one worker for one segment.
    Custom(Arc<dyn Fn() -> Box<dyn DeviceWorker> + Send + Sync>),
}

/// The kinds of worker that `trainer.worker` can name.
#[derive(Clone)]
pub struct WorkerRegistry(BTreeMap<String, WorkerKind>);

impl Default for WorkerRegistry {
    fn default() -> Self {
        Self(BTreeMap::from([
            ("hogwild".to_owned(), WorkerKind::Hogwild),
            ("sync".to_owned(), WorkerKind::Sync),
            ("downpour".to_owned(), WorkerKind::Downpour),
            ("heter".to_owned(), WorkerKind::Heter),
        ]))
    }
}

impl WorkerRegistry {
    /// Adds a kind, or replaces the one of that name. `make` is called per worker and segment.
    pub fn add<W: DeviceWorker + 'static>(
        &mut self,
        name: &str,
        make: impl Fn() -> W + Send + Sync + 'static,
    ) {
        self.0.insert(name.to_owned(), WorkerKind::Custom(Arc::new(move || Box::new(make()))));
    }

    /// The kind of that name.
    pub fn get(&self, name: &str) -> Result<&WorkerKind> {
        self.0.get(name).ok_or_else(|| {
            let known = names::suggest(name, self.0.keys());
            Error::config(format!("unknown worker `{name}`; {known}"))
        })
    }
}
