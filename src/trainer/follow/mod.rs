//! Training as data arrives: what [`TrainerBuilder::follow`](crate::TrainerBuilder::follow) reports, and
//! how its run and its published versions are steered from outside.

// A period is scored, judged, trained on, dumped and published, and then one checkpoint commits all of
// that. A run that is killed before it repeats the period from the same weights.

mod cleanup;
mod history;
mod judge;
mod period;
mod queue;
mod requests;
mod setup;
mod spool;
mod state;

use std::path::PathBuf;

use oxteam_base::stream::TICK;
use oxteam_base::{Error, Result, catch_panic};
use oxteam_engine::OpRegistry;

use self::history::PeriodHistory;
use self::queue::{Next, Queue};
pub use self::requests::{Decision, decide, decide_with};
pub(super) use self::setup::{adapt, check_section};
use self::state::FollowState;
pub use self::state::{Outcome, PeriodReport, periods, periods_with};
use super::gate::Gate;
use super::{MultiTrainer, RunContext};
use crate::config::{FollowDesc, TrainerDesc};
use crate::store::CheckpointDir;
pub use crate::store::{release_rollback, release_rollback_with, roll_back, roll_back_with};

/// One rank's part in the run. All ranks take each step together, and rank 0 decides on the next.
struct Follower {
    /// Its description is that of one period's run, which saves nothing.
    trainer: MultiTrainer,
    desc: TrainerDesc,
    section: FollowDesc,
    output: PathBuf,
    /// The folder of the periods.
    root: PathBuf,
    gate: Option<Gate>,
    state: FollowState,
    checkpoints: CheckpointDir,
    /// The stamp of the side tables' files when they were last read.
    tables_stamp: u64,
    /// The dumps that an earlier run may have left beyond `keep_dumps` have been removed.
    has_swept: bool,
    /// Only rank 0 has these.
    queue: Option<Queue>,
    history: Option<PeriodHistory>,
}

pub(super) fn run(
    trainer: MultiTrainer,
    ops: &OpRegistry,
    on_period: &mut dyn FnMut(&PeriodReport) -> Result<()>,
) -> Result<()> {
    catch_panic(|| Follower::start(trainer, ops)?.run(on_period))
}

impl Follower {
    fn run(mut self, on_period: &mut dyn FnMut(&PeriodReport) -> Result<()>) -> Result<()> {
        // Why the run has come to nothing so far, if it has had a period.
        let (mut failure, trained_before) = (None, self.state.trained);
        loop {
            let task = match self.next()? {
                Next::Period(task) => task,
                Next::Wait => {
                    self.write_page(false)?;
                    std::thread::sleep(TICK);
                    continue;
                }
                Next::Stop => return self.finish(),
                Next::End => {
                    return self
                        .finish()
                        .and_then(|()| self.check_progress(trained_before, failure));
                }
            };
            let in_period =
                |error: Error| error.context(format!("period {}", task.name.escape_debug()));
            let Some(record) = self.handle(&task).map_err(in_period)? else {
                self.queue.iter_mut().for_each(Queue::postpone);
                continue;
            };
            let report = record.report.clone();
            if !record.is_skipped {
                failure = report.reason.clone();
            }
            self.state.add(record);
            self.commit().map_err(in_period)?;
            if let Some(queue) = &mut self.queue {
                queue.finish(&task, &self.state)?;
                self.warn_of(&report);
            }
            self.remove_old_dumps(&report).map_err(in_period)?;
            on_period(&report)?;
            self.write_page(false)?;
        }
    }

    fn next(&mut self) -> Result<Next> {
        let (cancel, stops) =
            (self.trainer.cancel.current(), self.trainer.cancel.stops_following());
        cancel.check()?;
        let own = match &mut self.queue {
            _ if stops => Next::Stop,
            Some(queue) => queue.next(&mut self.state, &cancel)?,
            None => Next::Wait,
        };
        let mut all = self.trainer.dist.all_gather("the choice of a period", &own, &cancel)?;
        Ok(if all.iter().any(|it| matches!(it, Next::Stop)) {
            Next::Stop
        } else {
            all.swap_remove(0)
        })
    }

    /// Saves the weights and the state together.
    fn commit(&mut self) -> Result<()> {
        let (context, section) =
            (RunContext::new(&self.trainer), self.desc.checkpoint.clone().unwrap_or_default());
        context.push_outputs()?;
        let name =
            if context.dist.is_rank_zero() { self.checkpoints.next_name()? } else { String::new() };
        let path = self
            .checkpoints
            .folder
            .join(&context.all_gather("the naming of a checkpoint", &name)?[0]);
        let base = self.trainer.base.take().filter(|base| base.depth < section.deltas);
        let (saver, passes) =
            (context.saver(&self.trainer.inputs), self.trainer.datasets.main.shuffles().passes);
        let saved = saver.with_follow_state(&self.state)?.save_checkpoint(
            &path,
            &self.desc,
            passes,
            None,
            base.as_ref(),
        );
        self.trainer.base = Some(saved?);
        if context.dist.is_rank_zero() {
            self.checkpoints.prune(section.keep);
            self.state.write_list(&self.output, &self.trainer.storage)?;
        }
        Ok(())
    }

    fn warn_of(&self, report: &PeriodReport) {
        let Some(reason) = &report.reason else { return };
        let (period, output) = (report.period.escape_debug(), self.output.display());
        let advice = match self.state.refusals_in_a_row() {
            0 if self.state.periods.last().is_some_and(|it| it.failed_reads > 0) => {
                "; it gets another try at the next start, if not before".to_owned()
            }
            0 => String::new(),
            1 | 2 => {
                format!("; if that is a real change: oxteam periods {output} --accept {period}")
            }
            count => format!(
                "; that makes {count} in a row, and the model learns nothing meanwhile. If the data has really changed, or the model is still too young for the gate, accept the first of them with `oxteam periods {output} --accept PERIOD`"
            ),
        };
        tracing::warn!("period {period} is set aside: {reason}{advice}");
    }

    fn write_page(&mut self, is_last: bool) -> Result<()> {
        let Some(history) = &mut self.history else { return Ok(()) };
        if history.write_page(&self.desc, &self.state, is_last)? {
            match RunContext::new(&self.trainer).push_outputs() {
                // The next commit uploads it, or ends the run.
                Err(error) if !is_last => tracing::warn!("the report is not uploaded yet: {error}"),
                pushed => pushed?,
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.write_page(true)?;
        if self.queue.is_some() {
            self.state.write_list(&self.output, &self.trainer.storage)
        } else {
            Ok(())
        }
    }

    /// A run that ends by itself is one that a scheduler watches, by its exit code.
    fn check_progress(&self, trained_before: u64, failure: Option<String>) -> Result<()> {
        let (root, marker) = (self.root.display(), &self.section.marker);
        match failure {
            _ if self.state.trained > trained_before => Ok(()),
            Some(reason) => Err(Error::data(format!(
                "every period was set aside, so nothing is published; of the last one: {reason}"
            ))),
            None if self.state.trained > 0 => Ok(()),
            None => Err(Error::data(format!(
                "nothing is published, as no new folder below {root} has a file {marker}"
            ))),
        }
    }
}
