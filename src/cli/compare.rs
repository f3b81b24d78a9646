//! `oxteam compare`.

use std::path::PathBuf;

use oxteam::{Comparison, Error, Result};
use oxteam_base::IoContext;

use crate::console;

#[derive(clap::Args)]
pub struct CompareArgs {
    /// The output folders of training runs; the others' AUCs are tested against the first's
    #[arg(value_name = "RUN", num_args = 2.., required = true)]
    runs: Vec<PathBuf>,
    /// Also write an HTML page with the runs' curves
    #[arg(long, value_name = "FILE")]
    page: Option<PathBuf>,
    /// Do not test the AUCs, for which each run's held-out rows are scored again
    #[arg(long)]
    no_test: bool,
    /// Print the comparison as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &CompareArgs) -> Result<()> {
    let comparison = Comparison::of(&args.runs, !args.no_test)?;
    if let Some(path) = &args.page {
        std::fs::write(path, comparison.page()).cannot("write", path)?;
    }
    if args.json {
        return console::print(&serde_json::to_string(&comparison).map_err(Error::other)?);
    }
    console::print(&comparison.to_string())
}
