//! Warnings about the data, each of which a run gives only once.

use std::sync::{Arc, OnceLock};

/// Clones are the same warning.
#[derive(Clone, Debug, Default)]
pub(crate) struct Warning {
    text: Arc<OnceLock<String>>,
    is_quiet: bool,
}

impl Warning {
    /// One that only keeps its text, so that the cache can give it whenever the rows are read.
    pub fn quiet() -> Self {
        Self { is_quiet: true, ..Self::default() }
    }

    pub fn give(&self, text: impl FnOnce() -> String) {
        self.text.get_or_init(|| {
            let text = text();
            if !self.is_quiet {
                tracing::warn!("{text}");
            }
            text
        });
    }

    /// Makes sure that it is never logged.
    pub fn withhold(&self) {
        self.text.get_or_init(String::new);
    }

    /// `None` if it has not been given.
    pub fn text(&self) -> Option<&str> {
        self.text.get().map(String::as_str)
    }
}
