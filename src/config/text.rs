//! A config's text, kept so that an error can point into it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

use super::segments;
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct ConfigText {
    path: PathBuf,
    text: String,
    /// Each overridden key, and the override as it was given.
    pub(super) overrides: Vec<(String, String)>,
}

impl ConfigText {
    pub(super) fn new(path: &Path, text: &str) -> Self {
        Self {
            path: path.to_owned(),
            text: text.trim_start_matches('\u{feff}').to_owned(),
            overrides: Vec::new(),
        }
    }

    pub(super) fn parse(&self) -> Result<toml::Table> {
        self.text.parse().map_err(|error: toml::de::Error| {
            let problem =
                Error::config(format!("the config is not valid TOML: {}", error.message().trim()));
            problem.with_excerpt(self.excerpt(error.span().unwrap_or(0..0)))
        })
    }

    /// Shows where the error's key was set: in an override, or on a line.
    pub fn annotate(&self, error: Error) -> Error {
        let Some(key) = error.key() else { return error };
        let (span, depth) = self.locate(key);
        // An override is to blame if it set the key or a table around it, or made the key's table.
        let to_blame = |overridden: &str| {
            let shared =
                segments(key).zip(segments(overridden)).take_while(|(a, b)| a == b).count();
            shared == segments(overridden).count()
                || (shared == segments(key).count() && shared > depth)
        };
        match (self.overrides.iter().rfind(|(overridden, _)| to_blame(overridden)), span) {
            (Some((_, given)), _) => error.with_excerpt(format!("  --> --set {given}")),
            (None, Some(span)) => error.with_excerpt(self.excerpt(span)),
            (None, None) => error.with_excerpt(format!("  --> {}", self.path.display())),
        }
    }

    /// The place of the deepest part of `key` that the text has, and the depth of that part.
    fn locate(&self, key: &str) -> (Option<Range<usize>>, usize) {
        let Ok(root) = DeTable::parse(&self.text) else { return (None, 0) };
        let root = DeValue::Table(root.into_inner());
        let (mut value, mut span, mut depth) = (&root, None, 0);
        for segment in segments(key) {
            let found = match value {
                DeValue::Table(table) => table.get_key_value(segment).map(|(key, inner)| {
                    // From the key to the end of its value, unless that is a section's header.
                    (key.span().start..key.span().end.max(inner.span().end), inner)
                }),
                DeValue::Array(list) => segment
                    .parse()
                    .ok()
                    .and_then(|index: usize| list.get(index))
                    .map(|inner| (inner.span(), inner)),
                _ => None,
            };
            let Some((place, inner)) = found else { break };
            (value, span, depth) = (inner.get_ref(), Some(place), depth + 1);
        }
        (span, depth)
    }

    fn excerpt(&self, span: Range<usize>) -> String {
        let (before, after) = self.text.split_at(self.text.floor_char_boundary(span.start));
        let (number, lead) =
            (before.matches('\n').count() + 1, before.rsplit('\n').next().unwrap_or_default());
        let rest = after.lines().next().unwrap_or_default();
        let marked = rest[..rest.floor_char_boundary(span.len())].chars().count().max(1);
        let (column, gutter) = (lead.chars().count(), number.to_string().len());
        let line = format!("{lead}{rest}").replace(char::is_control, " ");
        let place = format!("{}:{number}:{}", self.path.display(), column + 1);
        format!(
            "{:gutter$}--> {place}\n{number} | {line}\n{:gutter$} | {}{}",
            "",
            "",
            " ".repeat(column),
            "^".repeat(marked)
        )
    }
}
