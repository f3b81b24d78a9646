//! Training and forward-only runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use oxteam::lifecycle::Mode;
use oxteam::{CancelHandle, Error, MultiTrainer, ProgressMeter};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use serde_json::json;

use crate::arrow::Data;
use crate::call::{Attendant, attended};
use crate::config::Config;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Flags {
    trains: bool,
    resume: bool,
    overwrite: bool,
    /// It gets each epoch as JSON.
    on_epoch: Option<Py<PyAny>>,
    /// It has the methods `show` and `clear`.
    bar: Option<Py<PyAny>>,
}

struct Run {
    flags: Flags,
    meter: Arc<ProgressMeter>,
    cancel: CancelHandle,
    is_interrupted: AtomicBool,
}

impl Attendant for Run {
    type Request = String;

    fn serve(&self, py: Python<'_>, epoch: String) -> PyResult<()> {
        match &self.flags.on_epoch {
            Some(callback) if !self.is_interrupted.load(Ordering::Relaxed) => {
                callback.call1(py, (epoch,)).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn tick(&self, py: Python<'_>) -> PyResult<()> {
        let Some(bar) = &self.flags.bar else {
            self.meter.log_if_due();
            return Ok(());
        };
        bar.call_method1(py, "show", self.meter.status()).map(drop)
    }

    fn make_room(&self, py: Python<'_>) -> PyResult<()> {
        self.flags.bar.iter().try_for_each(|bar| bar.call_method0(py, "clear").map(drop))
    }

    /// `KeyboardInterrupt` and `SystemExit` are requests to stop, and any `Exception` is a failure.
    fn interrupt(&self, py: Python<'_>, cause: &PyErr, is_first: bool) {
        self.is_interrupted.store(true, Ordering::Relaxed);
        if !is_first || cause.is_instance_of::<PyException>(py) {
            self.cancel.cancel();
        } else if self.cancel.stop() {
            tracing::warn!("stopping after a checkpoint; a second interrupt stops at once");
        }
    }
}

/// Returns the report as JSON.
#[pyfunction]
pub fn run(
    py: Python<'_>,
    config: &Config,
    data: Option<&Data>,
    eval_data: Option<&Data>,
    flags: Flags,
) -> PyResult<String> {
    let (mode, mut desc) = (if flags.trains { Mode::Train } else { Mode::Infer }, config.0.clone());
    desc.trainer.resume |= flags.resume;
    desc.trainer.overwrite |= flags.overwrite;
    let meter = Arc::new(ProgressMeter::new(if flags.trains { desc.trainer.epochs } else { 1 }));
    if mode == Mode::Infer {
        desc = crate::call::cancellable(py, |_| desc.for_inference())?;
    }
    let mut builder = MultiTrainer::builder(desc);
    // Whether there are any files decides the default format of `data`, so this comes first.
    builder = eval_data.into_iter().fold(builder, |it, data| it.eval_data(data.0.clone()));
    builder = data.into_iter().fold(builder, |it, data| it.data(data.0.clone()));
    let (cancel, calls_back) = (builder.cancel_handle(), flags.on_epoch.is_some());
    let run = Run { flags, meter: Arc::clone(&meter), cancel, is_interrupted: false.into() };
    attended(py, &run, |requests| {
        let (batches, epochs) = (Arc::clone(&meter), Arc::clone(&meter));
        let mut trainer = builder
            .on_batch(move |event| {
                batches.record_batch(event);
                Ok(())
            })
            .on_epoch(move |event| {
                epochs.log_epoch(event);
                if calls_back {
                    let epoch = json!({"epoch": event.epoch, "seconds": event.seconds, "train": event.train, "eval": event.eval});
                    requests.ask(epoch.to_string());
                }
                Ok(())
            })
            .build()?;
        let ready = trainer.initialize(mode)?.init_trainer_env()?.init_other_env()?;
        meter.start();
        let report = ready.run()?.finalize()?;
        report.profile.iter().for_each(|profile| tracing::info!("{profile}"));
        serde_json::to_string(&report).map_err(Error::other)
    })
}
