//! Checking a description and its data, without allocating the model or writing anything but
//! the cache.

mod page;
mod scan;

use std::fmt;
use std::path::Path;

use oxteam_base::config::require;
use oxteam_base::{Cancel, Error, Result};
use oxteam_dataset::{Dataset, OnBadRow, Shuffle};
use oxteam_dump::{Destination, Dump};

use self::page::render_check;
use self::scan::DataScan;
use super::Mode;
use super::builder::TrainerParts;
use super::memory::MemoryEstimate;
use super::outputs::Outputs;
use crate::config::TrainerDesc;

/// What [`TrainerBuilder::check`](crate::TrainerBuilder::check) found. It displays as the page that
/// `oxteam check` prints.
#[derive(Clone, Debug)]
pub struct CheckReport(String);

impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(super) fn check_run(
    desc: &TrainerDesc,
    mut parts: TrainerParts,
    cancel: &Cancel,
) -> Result<CheckReport> {
    let mode = if desc.optimizer.is_some() { Mode::Train } else { Mode::Infer };
    super::follow::check_section(
        desc,
        &parts.stages.partition.whole,
        parts.datasets.main.schema(),
    )?;
    // The config may well be meant for `--follow`, so that section gets no warning.
    let plain = TrainerDesc { follow: None, ..desc.clone() };
    let outputs = Outputs::new(&plain, &parts.stages.partition, mode, &parts.storage)?;
    parts.stages.check_listed_ranks(&desc.trainer)?;
    check_disks(desc)?;
    let plans = outputs.values.plans(&parts.stages.partition)?;
    if let Some(path) = &desc.trainer.init_from {
        let exists =
            !parts.storage.names_in(path).map_err(|it| it.at("trainer.init_from"))?.is_empty();
        require(
            exists || path.exists(),
            "trainer.init_from",
            format!("{} does not exist", path.display()),
        )?;
    }
    let datasets = &mut parts.datasets;
    let model = (datasets.main.schema(), &*parts.stages.partition.whole);
    super::init_vectors::load(desc, model, None, &|_| false, cancel)?;
    // Every bad row is counted before any of them ends the check.
    datasets.change(|dataset| {
        (dataset.on_bad_row, dataset.max_bad_share) = (OnBadRow::Skip, 1.0);
        dataset.in_memory = dataset.merge_by_lineid;
        (dataset.shuffle, dataset.slots_shuffle) = (Shuffle::None, Vec::new());
    })?;
    datasets.prepare(mode, 1, cancel)?;
    if let (Some(dump), Some(path)) = (&desc.dump, &outputs.dump_path) {
        let (ranks, storage, inputs) = (parts.dist.file_ranks, &desc.storage, &datasets.inputs());
        Dump::check(dump, &Destination { path, ranks, storage, inputs }, cancel)?;
    }
    datasets.keep_no_rejects();

    let scan = |dataset: &mut Dataset| {
        let scan = DataScan::run(dataset, cancel)?;
        check_bad_rows(desc, &scan).map(|()| scan)
    };
    let main = scan(&mut datasets.main)?;
    let eval = datasets.eval(mode).map(scan).transpose();
    let eval = eval.map_err(|error| error.context("in the evaluation's rows"))?;
    let schema = datasets.main.schema();
    let memory = MemoryEstimate::new(desc, &parts.stages, schema.readers());
    Ok(CheckReport(render_check(&memory, schema.slots(), &plans, &main, eval.as_ref())))
}

/// Fails if a table's `disk` folder could not be written to. A run makes that folder, so the
/// nearest one that exists is tried, with a nameless file that leaves nothing behind.
fn check_disks(desc: &TrainerDesc) -> Result<()> {
    for (index, table) in desc.model.iter().flat_map(|model| &model.tables).enumerate() {
        let Some(folder) = &table.disk else { continue };
        let nearest = folder.ancestors().find(|it| it.exists()).unwrap_or(Path::new("."));
        if let Err(error) = tempfile::tempfile_in(nearest) {
            let problem = format!(
                "cannot keep table `{}` in {}: {error}; choose a folder that the run may write to",
                table.name,
                folder.display()
            );
            return Err(Error::config(problem).at(format!("model.tables[{index}].disk")));
        }
    }
    Ok(())
}

/// Fails if a run would fail on the bad rows that the scan has found.
fn check_bad_rows(desc: &TrainerDesc, scan: &DataScan) -> Result<()> {
    let (read, skipped) = (scan.tally.read, scan.tally.skipped());
    let advice = match desc.dataset.on_bad_row {
        OnBadRow::Fail if skipped > 0 => "fix them, or set dataset.on_bad_row = \"skip\"",
        _ if skipped as f64 > desc.dataset.max_bad_share * read as f64 => {
            "fix them, or raise dataset.max_bad_share"
        }
        _ => return Ok(()),
    };
    let mut message = format!("{skipped} of {read} rows are bad; {advice}");
    for (reason, count) in &scan.tally.skipped_by_reason {
        message += &format!("\n{count:>10}  {reason}");
    }
    Err(Error::data(message))
}
