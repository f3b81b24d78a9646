//! The steps of a run, as types that admit only the right order.
//!
//! [`MultiTrainer::train`] and [`MultiTrainer::infer`] take them all. Dropping a step ends the
//! run: its threads and converters stop, its dump is not marked as complete, and the runs of
//! any other ranks fail.
//!
//! ```
//! # use oxteam::{*, lifecycle::Mode};
//! # let desc = TrainerDesc::new(DatasetDesc::new([SlotDesc::id("item")]));
//! # let mut trainer = MultiTrainer::builder(desc).rows([Row::new().ids([7])]).build()?;
//! let ready = trainer.initialize(Mode::Infer)?.init_trainer_env()?.init_other_env()?;
//! let report = ready.run()?.finalize()?;
//! assert_eq!(report.rows_used, 1);
//! # Ok::<(), Error>(())
//! ```
//!
//! Leaving a step out does not compile:
//!
//! ```compile_fail,E0599
//! # use oxteam::{*, lifecycle::Mode};
//! # fn skip(trainer: &mut MultiTrainer) -> Result<()> {
//! trainer.initialize(Mode::Train)?.run()?;
//! # Ok(()) }
//! ```

mod diagnosis;
mod epoch;
pub(super) mod evaluation;
mod monitor;
mod ranking;
mod run;
mod setup;

use oxteam_base::Result;

pub(super) use self::monitor::table_sizes;
use self::run::Run;
use self::setup::prepare_run;
use super::{MultiTrainer, RunContext};
use crate::report::Report;

/// What a run does with the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Forward, backward and update.
    Train,
    /// Forward only.
    Infer,
}

/// A run that has been checked, and whose files are listed.
#[must_use]
pub struct Initialized<'a>(Run<'a>);

oxteam_base::opaque_debug!(Initialized<'a>);

/// A run whose workers have their scopes.
#[must_use]
pub struct TrainerEnv<'a>(Run<'a>);

oxteam_base::opaque_debug!(TrainerEnv<'a>);

/// A run whose dump is open.
#[must_use]
pub struct Ready<'a>(Run<'a>);

oxteam_base::opaque_debug!(Ready<'a>);

/// A run whose epochs are over.
#[must_use = "the dump is complete and the model is saved only after `finalize`"]
pub struct Finished<'a>(Run<'a>);

oxteam_base::opaque_debug!(Finished<'a>);

impl<'a> Initialized<'a> {
    pub(super) fn new(trainer: &'a mut MultiTrainer, mode: Mode) -> Result<Self> {
        let context = RunContext::new(trainer);
        match prepare_run(trainer, &context, mode) {
            Ok(prepared) => Ok(Self(Run::new(trainer, context, prepared))),
            Err(error) => {
                trainer.end_run();
                trainer.dist.propagate(Err(trainer.desc.annotate(error)))
            }
        }
    }

    /// Gives each worker a child of the root scope.
    pub fn init_trainer_env(mut self) -> Result<TrainerEnv<'a>> {
        self.0.step(Run::make_scopes)?;
        Ok(TrainerEnv(self.0))
    }
}

impl<'a> TrainerEnv<'a> {
    /// Locks the output folder, clears or cuts back the dump, and starts the dump's writer threads
    /// and their converters.
    pub fn init_other_env(mut self) -> Result<Ready<'a>> {
        self.0.step(Run::open_outputs)?;
        Ok(Ready(self.0))
    }
}

impl<'a> Ready<'a> {
    /// Runs the epochs, with one thread per worker.
    pub fn run(mut self) -> Result<Finished<'a>> {
        self.0.step(Run::run_epochs)?;
        Ok(Finished(self.0))
    }
}

impl Finished<'_> {
    /// Saves the model and marks the dump as complete.
    pub fn finalize(mut self) -> Result<Report> {
        self.0.step(Run::finalize)
    }
}
