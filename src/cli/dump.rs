//! `oxteam dump diff`.

use std::path::PathBuf;
use std::process::ExitCode;

use oxteam::{Result, diff_dumps};

use crate::console;

#[derive(clap::Subcommand)]
pub enum DumpCommand {
    /// Compare two dumps, whatever their line order and file count; exit 1 if they differ
    #[command(after_help = "Example:\n  oxteam dump diff baseline out/dump --tolerance 1e-5")]
    Diff {
        /// A dump's folder, or one file
        a: PathBuf,
        /// The dump to compare it with
        b: PathBuf,
        /// How far two values may be apart
        #[arg(long, value_name = "X", default_value_t = 0.0)]
        tolerance: f64,
    },
}

pub fn run(DumpCommand::Diff { a, b, tolerance }: &DumpCommand) -> Result<ExitCode> {
    match diff_dumps(a, b, *tolerance)? {
        None => console::print("the dumps match").map(|()| ExitCode::SUCCESS),
        Some(difference) => {
            console::print(&format!("the dumps differ: {difference}")).map(|()| ExitCode::FAILURE)
        }
    }
}
