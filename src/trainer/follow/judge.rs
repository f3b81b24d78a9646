//! Scoring a period before it is trained on, and deciding whether it may be.

use oxteam_base::{Error, ErrorKind, Result, names};
use oxteam_dataset::{Dataset, InputProfile, Observer, Part, Shuffle, Source, Tally};
use serde::{Deserialize, Serialize};

use super::Follower;
use crate::report::{Metrics, truncate_warnings};
use crate::trainer::lifecycle::evaluation::score_period;
use crate::trainer::{RunContext, inputs};

/// What reading a period has shown.
pub(super) enum Verdict {
    /// With its metrics, unless there is no model to score it yet.
    Good(Option<Metrics>),
    Refused(Metrics, String),
    Failed(Fault),
}

/// Why a period could not be read.
#[derive(Deserialize, Serialize)]
pub(super) struct Fault {
    pub reason: String,
    /// The system is at fault and not the rows, so another try may work.
    pub may_pass: bool,
}

impl Fault {
    /// Fails with an error that is not about the period, and so must end the run.
    fn of(error: Error) -> Result<Self> {
        let may_pass = match error.kind() {
            ErrorKind::Data | ErrorKind::Config | ErrorKind::Numeric => false,
            ErrorKind::Io | ErrorKind::Command => true,
            _ => return Err(error),
        };
        Ok(Self { reason: error.without_key().to_string(), may_pass })
    }
}

impl Follower {
    /// Whether the run can go on after a pass has failed. Ranks and stages would be out of step.
    pub(super) fn outlives_failures(&self) -> bool {
        !self.trainer.dist.comm.has_peers() && !self.trainer.stages.partition.is_split()
    }

    /// Reads the trainer's files. If they are `accepted`, they need only be readable.
    pub(super) fn judge(&self, accepted: bool) -> Result<Verdict> {
        let (context, main) = (RunContext::new(&self.trainer), &self.trainer.datasets.main);
        let mut rows = main.with_source(Source::Files, main.schema().desc().files.clone());
        rows.change(|desc| (desc.shuffle, desc.in_memory) = (Shuffle::None, desc.merge_by_lineid))?;
        rows.keep_no_rejects();
        let is_warm = self.desc.trainer.init_from.is_some();
        let has_model = is_warm || self.state.trained > 0;
        if !(has_model && self.outlives_failures())
            && let Some(fault) = try_reading(&rows, &context)?
        {
            return Ok(Verdict::Failed(fault));
        } else if !has_model {
            return Ok(Verdict::Good(None));
        }

        let is_judged = !accepted
            && self.state.trained >= self.section.warmup_periods.unwrap_or((!is_warm).into());
        let observer =
            (is_judged && self.section.check_inputs).then(|| self.observer(&rows)).transpose()?;
        let mut score = || {
            if context.dist.reads() {
                rows.prepare(Part::All, 1, &context.cancel)?;
                // Training logs them.
                rows.assume_bad_rows_known();
            }
            score_period(&self.trainer, &mut rows, observer.as_ref(), &context)
        };
        let metrics = match score() {
            Err(error) if self.outlives_failures() => return Fault::of(error).map(Verdict::Failed),
            metrics => metrics?,
        };
        let mut objections = Vec::new();
        if let Some(gate) = self.gate.as_ref().filter(|_| is_judged) {
            objections.extend(gate.objection(&metrics));
            objections.extend(gate.drop_from(|metric| self.state.earlier_values(metric), &metrics));
        }
        if let Some(observer) = &observer {
            objections.extend(self.drift(observer, &rows, &context)?);
        }
        let objections = context.all_gather("the judging of a period", &objections)?.swap_remove(0);
        Ok(if objections.is_empty() {
            Verdict::Good(Some(metrics))
        } else {
            Verdict::Refused(metrics, objections.join("; "))
        })
    }

    fn observer(&self, rows: &Dataset) -> Result<Observer> {
        let (inputs, of_time) = (inputs::scored_slots(&self.desc)?, rows.schema().slots_of_time());
        let unchecked =
            names::resolve(
                &self.section.unchecked,
                "follow.unchecked",
                |name| Ok(name.to_owned()),
            )?;
        let is_checked = |name: &str| {
            inputs.contains(name)
                && !of_time.contains(name)
                && unchecked.iter().all(|it| it != name)
        };
        Ok(Observer::new(rows.schema(), &self.trainer.inputs.merged().before, is_checked))
    }

    /// How the period's columns are far from the model's, if they are.
    fn drift(
        &self,
        observer: &Observer,
        rows: &Dataset,
        context: &RunContext,
    ) -> Result<Option<String>> {
        let mut seen = InputProfile::default();
        inputs::collect(observer, &mut seen, context)?;
        seen.drop_constants(&self.trainer.inputs.run);
        let check = observer.check(&seen, &|origin| rows.reread(origin, &context.cancel));
        if !check.slots.iter().any(|slot| slot.is_far_off) {
            context.warn(&check.warnings);
            return Ok(None);
        }
        let found = truncate_warnings(check.warnings).join("; ");
        Ok(Some(format!(
            "{found} (list a slot whose values are meant to move on in follow.unchecked)"
        )))
    }
}

/// Parses the period, each rank a share of its files. A failure here leaves the ranks in step.
fn try_reading(rows: &Dataset, context: &RunContext) -> Result<Option<Fault>> {
    let own = match context.dist.reads().then(|| rows.try_share(&context.cancel)) {
        Some(Err(error)) => Err(Fault::of(error)?),
        Some(Ok(tally)) => Ok(tally),
        None => Ok(Tally::default()),
    };
    match context
        .all_gather("the reading of a period", &own)?
        .into_iter()
        .collect::<Result<Vec<_>, _>>()
    {
        Ok(shares) => rows.check_shares(&shares).err().map(Fault::of).transpose(),
        Err(fault) => Ok(Some(fault)),
    }
}
