//! Early stopping: which evaluation is the best, and when to slow down or give up for a better one.

use oxteam_base::Result;
use oxteam_base::config::require;
use oxteam_dump::DumpEpochs;
use oxteam_engine::MetricOp;

use crate::config::TrainerDesc;
use crate::report::Record;

pub(super) struct EarlyStopping {
    patience: u32,
    metric: String,
    op: MetricOp,
    min_delta: f64,
    /// The factor of the learning rates, and the evaluations that make a plateau.
    plateau: Option<(f64, u32)>,
}

impl EarlyStopping {
    /// `None` without `eval.patience`. It also checks the other keys of `[eval]` that training
    /// uses.
    pub fn of(desc: &TrainerDesc) -> Result<Option<Self>> {
        let Some(eval) = &desc.eval else { return Ok(None) };
        require(eval.every_batches != Some(0), "eval.every_batches", "must be 1 or more")?;
        let is_used = eval.plateau_patience.is_none() || eval.plateau_factor.is_some();
        require(is_used, "eval.plateau_patience", "has no effect without eval.plateau_factor")?;
        let Some(patience) = eval.patience else {
            let problem = "has no effect without eval.patience";
            require(eval.metric.is_none(), "eval.metric", problem)?;
            require(eval.min_delta.is_none(), "eval.min_delta", problem)?;
            require(eval.plateau_factor.is_none(), "eval.plateau_factor", problem)?;
            return Ok(None);
        };
        require(patience > 0, "eval.patience", "must be 1 or more")?;
        let problem = "needs trainer.output, where the best model is kept";
        require(desc.trainer.output.is_some(), "eval.patience", problem)?;
        let last_only = desc.trainer.epochs > 1
            && desc.dump.as_ref().is_some_and(|dump| dump.epochs == DumpEpochs::Last);
        let problem =
            "must be \"all\" with eval.patience, since any epoch may turn out to be the last";
        require(!last_only, "dump.epochs", problem)?;
        let min_delta = eval.min_delta.unwrap_or(0.0);
        let is_valid = min_delta.is_finite() && min_delta >= 0.0;
        require(is_valid, "eval.min_delta", "must be a finite number, 0 or more")?;
        let plateau = eval.plateau_factor.map(|it| (it, eval.plateau_patience.unwrap_or(1)));
        if let Some((factor, length)) = plateau {
            require(
                factor > 0.0 && factor < 1.0,
                "eval.plateau_factor",
                "must be above 0 and below 1",
            )?;
            require(length > 0, "eval.plateau_patience", "must be 1 or more")?;
            let problem = format!(
                "must be above eval.plateau_patience, which is {length}, or the run would stop before its rate falls"
            );
            require(length < patience, "eval.patience", problem)?;
        }

        let metric = desc.deciding_metric().to_owned();
        let op = desc.ordered_metric(&metric).map_err(|error| error.at("eval.metric"))?;
        Ok(Some(Self { patience, metric, op, min_delta, plateau }))
    }

    /// Makes `record` the best evaluation and returns true, or counts it as one more since the
    /// best. Until there is a best, an evaluation whose metric is undefined, or that the gate has
    /// not `passed`, does not count.
    pub fn update_best(
        &self,
        record: &Record,
        passed: bool,
        best: &mut Option<(Record, u32)>,
    ) -> bool {
        let to_beat = best.as_ref().map(|(best, _)| best);
        let is_best = passed && is_better(record, to_beat, (&self.metric, self.op), self.min_delta);
        match best {
            _ if is_best => *best = Some((record.clone(), 0)),
            Some((_, since)) => *since += 1,
            None => {}
        }
        is_best
    }

    /// Whether the latest evaluation has completed a plateau, and training goes on.
    pub fn is_on_plateau(&self, best: Option<&(Record, u32)>) -> bool {
        let ends_one = |((_, length), (_, since)): ((f64, u32), &(Record, u32))| {
            (1..self.patience).contains(since) && since.is_multiple_of(length)
        };
        self.plateau.zip(best).is_some_and(ends_one)
    }

    /// The share of each learning rate that is left after this many plateaus.
    pub fn rate_factor(&self, plateaus: u32) -> f64 {
        self.plateau.map_or(1.0, |(factor, _)| factor.powf(plateaus.into()))
    }

    pub fn should_stop(&self, best: Option<&(Record, u32)>) -> bool {
        best.is_some_and(|(_, since)| *since >= self.patience)
    }
}

/// Whether an evaluation has the metric, and beats any `best` one by more than `min_delta`.
pub(crate) fn is_better(
    record: &Record,
    best: Option<&Record>,
    (metric, op): (&str, MetricOp),
    min_delta: f64,
) -> bool {
    let merit = |record: &Record| op.merit(record.get(metric)?);
    merit(record)
        .is_some_and(|own| best.and_then(merit).is_none_or(|other| own > other + min_delta))
}
