//! A config's text, kept so that an error can point into it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use oxteam_base::{Error, Result};
use toml::de::{DeTable, DeValue};

use super::{confusables, segments};

#[derive(Debug)]
pub(crate) struct ConfigText {
    path: PathBuf,
    text: String,
    /// Each overridden key, and the override as it was given.
    pub(super) overrides: Vec<(String, String)>,
}

impl ConfigText {
    pub(super) fn new(path: &Path, text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').to_owned();
        Self { path: path.to_owned(), text, overrides: Vec::new() }
    }

    pub(super) fn parse(&self) -> Result<toml::Table> {
        self.text.parse().map_err(|error: toml::de::Error| {
            let span = error.span().unwrap_or(0..0);
            let (problem, span) = self
                .confusable_at_fault(span.start)
                .unwrap_or((error.message().trim().to_owned(), span));
            Error::config(format!("the config is not valid TOML: {problem}"))
                .with_excerpt(self.excerpt(span))
        })
    }

    /// If a confusable character causes the syntax error at `at`, returns advice on it and its
    /// place. It is the cause if its line parses with all such characters replaced, but not with
    /// this one kept.
    fn confusable_at_fault(&self, at: usize) -> Option<(String, Range<usize>)> {
        let at = self.text.floor_char_boundary(at);
        let start = self.text[..at].rfind('\n').map_or(0, |end| end + 1);
        let line = self.text[start..].lines().next()?;
        let is_right = |kept: Option<usize>| {
            let mut text = self.text[..start].to_owned();
            for (place, c) in line.char_indices() {
                match confusables::plain(c) {
                    Some(plain) if kept != Some(place) => text += plain,
                    _ => text.push(c),
                }
            }
            let end = text.len();
            text += &self.text[start + line.len()..];
            DeTable::parse(&text)
                .err()
                .is_none_or(|error| error.span().is_some_and(|span| span.start > end))
        };
        if !is_right(None) {
            return None;
        }
        let mut odd = line.char_indices().filter(|(_, c)| confusables::plain(*c).is_some());
        let (place, c) = odd.find(|(place, _)| !is_right(Some(*place)))?;
        Some((confusables::advice(c), start + place..start + place + c.len_utf8()))
    }

    /// Shows where the error's key was set: in an override, or on a line.
    pub fn annotate(&self, error: Error) -> Error {
        let Some(key) = error.key() else { return error };
        // A URL may hold a password, which must not reach a job's log.
        if key.starts_with("storage") && error.to_string().contains("s3_endpoint") {
            return error;
        }
        let (span, depth) = self.locate(key);
        // An override is to blame if it set the key or a table around it, or made the key's table.
        let to_blame = |overridden: &str| {
            let shared =
                segments(key).zip(segments(overridden)).take_while(|(a, b)| a == b).count();
            shared == segments(overridden).count()
                || (shared == segments(key).count() && shared > depth)
        };
        match (self.overrides.iter().rfind(|(overridden, _)| to_blame(overridden)), span) {
            (Some((_, given)), _) => {
                error.with_excerpt(format!("  --> --set {given}{}", confusables::note(given)))
            }
            (None, Some(span)) => {
                let marked = self.text.get(span.clone()).and_then(|text| text.lines().next());
                let note = confusables::note(marked.unwrap_or_default());
                error.with_excerpt(self.excerpt(span) + &note)
            }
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
                DeValue::Array(list) => {
                    let entry = segment.parse().ok().and_then(|index: usize| list.get(index));
                    entry.map(|inner| (inner.span(), inner))
                }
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
        let (column, gutter) = (lead.chars().count(), " ".repeat(number.to_string().len()));
        let line = format!("{lead}{rest}").replace(char::is_control, " ");
        let place = format!("{}:{number}:{}", self.path.display(), column + 1);
        let marks = " ".repeat(column) + &"^".repeat(marked);
        format!("{gutter}--> {place}\n{number} | {line}\n{gutter} | {marks}")
    }
}
