//! Early stopping: which evaluation is the best, and when to give up on a better one.

use oxteam_base::config::require;
use oxteam_base::{Error, Result, names};
use oxteam_dump::DumpEpochs;
use oxteam_engine::{MetricOp, Program};

use crate::config::TrainerDesc;
use crate::report::Record;

pub(super) struct EarlyStopping {
    patience: u32,
    metric: String,
    op: MetricOp,
    min_delta: f64,
}

impl EarlyStopping {
    /// Also checks the section's other keys for training.
    pub fn of(desc: &TrainerDesc, program: &Program) -> Result<Option<Self>> {
        let Some(eval) = &desc.eval else { return Ok(None) };
        require(eval.every_batches != Some(0), "eval.every_batches", "must be 1 or more")?;
        let Some(patience) = eval.patience else {
            require(eval.metric.is_none(), "eval.metric", "has no effect without eval.patience")?;
            return require(
                eval.min_delta.is_none(),
                "eval.min_delta",
                "has no effect without eval.patience",
            )
            .map(|()| None);
        };
        require(patience > 0, "eval.patience", "must be 1 or more")?;
        require(
            desc.trainer.output.is_some(),
            "eval.patience",
            "needs trainer.output, where the best model is kept",
        )?;
        let last_only = desc.trainer.epochs > 1
            && desc.dump.as_ref().is_some_and(|dump| dump.epochs == DumpEpochs::Last);
        require(
            !last_only,
            "dump.epochs",
            "must be \"all\" with eval.patience, since any epoch may turn out to be the last",
        )?;
        let (metric, min_delta) =
            (eval.metric.clone().unwrap_or("loss".to_owned()), eval.min_delta.unwrap_or(0.0));
        require(
            min_delta.is_finite() && min_delta >= 0.0,
            "eval.min_delta",
            "must be a finite number, 0 or more",
        )?;
        let ranks = |name: &&str| program.metric_op(name).is_some_and(|op| op.merit(0.0).is_some());
        let op = match program.metric_op(&metric).filter(|_| ranks(&metric.as_str())) {
            _ if metric == "loss" => MetricOp::LogLoss,
            Some(op) => op,
            None => {
                let known =
                    names::suggest(&metric, program.metric_names().filter(ranks).chain(["loss"]));
                return Err(Error::config(format!(
                    "`{metric}` is no metric that can be better or worse; {known}"
                ))
                .at("eval.metric"));
            }
        };
        Ok(Some(Self { patience, metric, op, min_delta }))
    }

    /// Makes an evaluation the best, or counts it against that. Returns whether it is the best.
    /// One whose metric is undefined is passed over until there is a best.
    pub fn judge(&self, record: &Record, best: &mut Option<(Record, u32)>) -> bool {
        let merit = |record: &Record| self.op.merit(record.get(&self.metric)?);
        let to_beat = best.as_ref().and_then(|(best, _)| merit(best));
        let is_best = merit(record)
            .is_some_and(|own| to_beat.is_none_or(|other| own > other + self.min_delta));
        match best {
            _ if is_best => *best = Some((record.clone(), 0)),
            Some((_, since)) => *since += 1,
            None => {}
        }
        is_best
    }

    pub fn should_stop(&self, best: Option<&(Record, u32)>) -> bool {
        best.is_some_and(|(_, since)| *since >= self.patience)
    }
}
