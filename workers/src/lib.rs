//! The `DeviceWorker` trait and its kinds, which wire the dataset, the engine, the dump and the
//! process groups together. Applications depend on `oxteam`, never on this crate.

#![forbid(unsafe_code)]

mod step;

mod hooks;
mod ranks;

mod pipeline;
mod store;

mod context;

mod rounds;

mod downpour;
mod heter;
mod hogwild;
mod sync;

mod epoch;

pub use context::{DeviceWorker, WorkerContext};
pub use epoch::{
    Epoch, EpochProgress, EpochRun, EpochTotals, StageScopes, WorkerKind, WorkerRegistry,
    WorkerScopes,
};
pub use hogwild::HogwildOptions;
pub use hooks::{BatchCallback, BatchEvent, DumpHook, FetchHook, kept_values};
pub use ranks::{Communicator, PeerLinks, RowExchange};
pub use step::{Profile, Ramp, StepSize, UpdateStats};
