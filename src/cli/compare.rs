//! `oxteam compare`.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use oxteam::{Comparison, Error, Result};
use oxteam_base::IoContext;
use oxteam_base::config::require;

use crate::console;

/// A file may be replaced if it starts with this many of the new page's bytes.
const START: u64 = 200;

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
        let (page, mut start) = (comparison.page(), Vec::new());
        if path.is_file() {
            File::open(path)
                .and_then(|it| it.take(START).read_to_end(&mut start))
                .cannot("read", path)?;
        }
        let problem = format!(
            "{} is there, and is not a page of oxteam's; choose another name",
            path.display()
        );
        require(page.as_bytes().starts_with(&start), "--page", problem)?;
        std::fs::write(path, page).cannot("write", path)?;
    }
    if args.json {
        return console::print(&serde_json::to_string(&comparison).map_err(Error::other)?);
    }
    console::print(&comparison.to_string())
}
