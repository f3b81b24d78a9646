//! Reporting input drift: columns whose values are unlike those that the model was trained on.

use oxteam_base::{Error, Result};

/// If more columns than this have drifted, they have one cause, and listing them all is no help.
const MOST_WARNINGS: usize = 20;

pub(crate) fn truncate_warnings(mut warnings: Vec<String>) -> Vec<String> {
    if let Some(more @ 2..) = warnings.len().checked_sub(MOST_WARNINGS) {
        warnings.truncate(MOST_WARNINGS);
        warnings.push(format!("{more} more slots are unlike the training's"));
    }
    warnings
}

/// Under `strict`, any warning is an error.
pub(crate) fn enforce_strict(strict: bool, warnings: &[String]) -> Result<()> {
    if !strict || warnings.is_empty() {
        return Ok(());
    }
    Err(Error::data(format!(
        "the rows are unlike those that the model was trained on, and `strict` is set:\n  {}",
        warnings.join("\n  ")
    )))
}

pub(crate) fn no_profile_error() -> Error {
    Error::config(
        "`strict` needs a profile of the training's inputs, and these weights have none; train them further to get one, or leave `strict` out",
    )
}
