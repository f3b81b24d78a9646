//! Checking a description and its data, without allocating the model or writing anything.

mod census;
mod page;

use std::fmt;

use oxteam_base::Cancel;
use oxteam_base::config::require;
use oxteam_dump::{Destination, Dump};

use self::census::Census;
use crate::builder::Blueprint;
use crate::lifecycle::{Mode, Outputs};
use crate::{Error, OnBadRow, Result, TrainerDesc};

/// What [`TrainerBuilder::check`](crate::TrainerBuilder::check) found. It displays as the page that
/// `oxteam check` prints.
#[derive(Clone, Debug)]
pub struct CheckReport(String);

impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(crate) fn run(
    desc: &TrainerDesc,
    mut blueprint: Blueprint,
    cancel: &Cancel,
) -> Result<CheckReport> {
    let mode = if desc.optimizer.is_some() { Mode::Train } else { Mode::Infer };
    let outputs = Outputs::new(desc, &blueprint.stages.partition, mode)?;
    blueprint.stages.check_listed_ranks(&desc.trainer)?;
    let plans = outputs.taps.plans(&blueprint.stages.partition)?;
    if let Some(path) = &desc.trainer.init_from {
        require(path.exists(), "trainer.init_from", format!("{} does not exist", path.display()))?;
    }
    let datasets = &mut blueprint.datasets;
    // Every bad row is counted before any of them ends the check.
    datasets.change(|dataset| {
        (dataset.on_bad_row, dataset.max_bad_share) = (OnBadRow::Skip, 1.0);
        dataset.in_memory = dataset.merge_by_lineid;
        (dataset.shuffle, dataset.slots_shuffle) = (crate::Shuffle::None, Vec::new());
    })?;
    datasets.prepare(mode, 1, cancel)?;
    if let (Some(dump), Some(path)) = (&desc.dump, &outputs.dump_path) {
        let (ranks, storage, inputs) = (blueprint.job.ranks, &desc.storage, &datasets.inputs());
        Dump::check(dump, &Destination { path, ranks, storage, inputs }, cancel)?;
    }
    datasets.keep_no_rejects();

    let main = Census::take(&mut datasets.main, cancel)?;
    judge(desc, &main)?;
    let in_eval = |error: Error| error.context("in the evaluation's rows");
    let eval =
        datasets.eval(mode).map(|eval| Census::take(eval, cancel)).transpose().map_err(in_eval)?;
    eval.iter().try_for_each(|eval| judge(desc, eval)).map_err(in_eval)?;
    Ok(CheckReport(page::write(
        &blueprint.footprint(desc),
        blueprint.datasets.main.schema().slots(),
        &plans,
        &main,
        eval.as_ref(),
    )))
}

/// Fails if a run would.
fn judge(desc: &TrainerDesc, census: &Census) -> Result<()> {
    let (read, skipped) = (census.tally.read, census.tally.skipped());
    let advice = match desc.dataset.on_bad_row {
        OnBadRow::Fail if skipped > 0 => "fix them, or set dataset.on_bad_row = \"skip\"",
        _ if skipped as f64 > desc.dataset.max_bad_share * read as f64 => {
            "fix them, or raise dataset.max_bad_share"
        }
        _ => return Ok(()),
    };
    let reasons = census
        .tally
        .skipped_by_reason
        .iter()
        .map(|(reason, count)| format!("\n{count:>10}  {reason}"));
    Err(Error::data(format!(
        "{skipped} of {read} rows are bad; {advice}{}",
        reasons.collect::<String>()
    )))
}
