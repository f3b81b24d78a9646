//! The entries of `dataset.joins`.

use std::path::PathBuf;

use oxteam_base::setters;
use serde::{Deserialize, Serialize};

use super::Format;

/// A side table, such as a list of items, whose columns slots can read as if each row had them.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct JoinDesc {
    /// The table's files, folders and glob patterns.
    #[serde(default)]
    pub files: Vec<PathBuf>,
    /// The slot or the column that holds each row's key, or its list of keys.
    pub on: String,
    /// The table's column of keys. By default the one named like `on`, or else the first.
    pub key: Option<String>,
    /// Goes before the name of each of the table's columns, to tell them from others.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub prefix: String,
    /// The columns to take from the table, without the prefix. By default, all that slots name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
    /// The names of all the table's columns in order, if its files have no header.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// How the files are written. By default, that is detected.
    pub format: Option<Format>,
    /// CSV and TSV: the character between cells. By default, that is detected.
    pub separator: Option<char>,
}

impl JoinDesc {
    /// A join of these files to the slot or column `on`.
    pub fn new(files: impl IntoIterator<Item = impl Into<PathBuf>>, on: impl Into<String>) -> Self {
        Self {
            files: files.into_iter().map(Into::into).collect(),
            on: on.into(),
            key: None,
            prefix: String::new(),
            columns: Vec::new(),
            names: Vec::new(),
            format: None,
            separator: None,
        }
    }

    setters! {
        some_into key: String,
        into prefix: String,
        list columns: String,
        list names: String,
        some format: Format,
        some separator: char,
    }

    /// The place among `columns` of the one that slots call `heading`.
    pub(crate) fn supplies(&self, heading: &str) -> Option<usize> {
        let name = heading.strip_prefix(&self.prefix)?;
        self.columns.iter().position(|column| column == name)
    }
}
