//! `oxteam dump diff`.

use std::path::PathBuf;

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

/// Returns the exit code.
pub fn run(DumpCommand::Diff { a, b, tolerance }: &DumpCommand) -> Result<u8> {
    match diff_dumps(a, b, *tolerance)? {
        None => console::print("the dumps match").map(|()| 0),
        Some(difference) => console::print(&format!("the dumps differ: {difference}")).map(|()| 1),
    }
}
