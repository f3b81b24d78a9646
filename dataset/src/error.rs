//! Why a row is bad.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What is wrong with a row, without its file and line.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct RowError(Box<Details>);

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Details {
    reason: String,
    found: String,
}

impl RowError {
    /// `reason` says what was expected. Rows are counted by it, so it must not quote the row.
    #[cold]
    pub fn new(reason: impl Into<String>, found: impl fmt::Display) -> Self {
        Self(Box::new(Details { reason: reason.into(), found: found.to_string() }))
    }

    /// Adds the likely cause or fix, unless `hint` is empty.
    pub fn hint(mut self, hint: &str) -> Self {
        if !hint.is_empty() {
            self.0.found += &format!(" ({hint})");
        }
        self
    }

    pub fn reason(&self) -> &str {
        &self.0.reason
    }
}

impl fmt::Display for RowError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, found {}", self.0.reason, self.0.found)
    }
}

/// Quotes input text for a message: shortened, and with control characters escaped.
pub(crate) fn quote(text: &[u8]) -> String {
    const SHOWN: usize = 60;
    let shown = String::from_utf8_lossy(&text[..text.len().min(SHOWN)]);
    match text.len() {
        0 => "nothing".to_owned(),
        1..=SHOWN => format!("{shown:?}"),
        _ => format!("{shown:?}..."),
    }
}
