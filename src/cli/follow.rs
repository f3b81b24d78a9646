//! `oxteam periods` and `oxteam rollback`, which steer what `train --follow` does and has published.

use std::path::PathBuf;

use oxteam::follow::{self, Decision, PeriodReport};
use oxteam::{Error, Result, SavedModel};

use crate::console;
use crate::storage::StorageArgs;

#[derive(clap::Args)]
pub struct PeriodsArgs {
    /// The trainer.output of `train --follow`, which may be running
    output: PathBuf,
    /// Train on these periods although they fail the gate or have changed, and judge later ones anew
    #[arg(long, value_name = "PERIOD", num_args = 1..)]
    accept: Vec<String>,
    /// Set these periods aside without reading them
    #[arg(long, value_name = "PERIOD", num_args = 1..)]
    skip: Vec<String>,
    /// Print a line of JSON for each period
    #[arg(long, conflicts_with_all = ["accept", "skip"])]
    json: bool,
    #[command(flatten)]
    storage: StorageArgs,
}

pub fn periods(args: &PeriodsArgs) -> Result<()> {
    let storage = &args.storage.read()?;
    let known = follow::periods_with(&args.output, storage)?;
    if let Some(both) = args.accept.iter().find(|name| args.skip.contains(name)) {
        return Err(Error::config(format!("period {both} cannot be both accepted and skipped")));
    } else if args.accept.is_empty() && args.skip.is_empty() {
        return known.iter().try_for_each(|period| print(period, args.json));
    }
    for (names, decision, verb) in
        [(&args.accept, Decision::Accept, "trained on"), (&args.skip, Decision::Skip, "set aside")]
    {
        for name in names.iter().map(|name| name.trim_end_matches('/')) {
            follow::decide_with(&args.output, name, decision, storage)?;
            let when = if known.iter().any(|it| it.period == name) {
                "at the run's next look"
            } else {
                "when it comes; the run has not met one of that name"
            };
            console::print(&format!("period {name} will be {verb} {when}"))?;
        }
    }
    Ok(())
}

pub fn print(period: &PeriodReport, json: bool) -> Result<()> {
    console::print(&if json {
        serde_json::to_string(period).map_err(Error::other)?
    } else {
        period.to_string()
    })
}

#[derive(clap::Args)]
pub struct RollbackArgs {
    /// A folder of published versions, such as OUTPUT/published
    published: PathBuf,
    /// The version to go back to [default: the one before the current]
    #[arg(long, value_name = "VERSION")]
    to: Option<u64>,
    /// End the rollback, so that the newest version is used again
    #[arg(long, conflicts_with = "to")]
    release: bool,
    #[command(flatten)]
    storage: StorageArgs,
}

pub fn rollback(args: &RollbackArgs) -> Result<()> {
    console::init_logging();
    let storage = &args.storage.read()?;
    if !args.release {
        let version = follow::roll_back_with(&args.published, args.to, storage)?;
        return console::print(&format!(
            "version {version} is current, until `oxteam rollback --release`"
        ));
    }
    let before = if follow::release_rollback_with(&args.published, storage)? {
        ""
    } else {
        "there was no rollback; "
    };
    let version = SavedModel::open_with(&args.published, storage)?.version().unwrap_or_default();
    console::print(&format!("{before}version {version} is current"))
}
