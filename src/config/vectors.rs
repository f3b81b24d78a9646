//! The entries of `trainer.init_vectors`.

use std::path::PathBuf;

use oxteam_base::setters;
use serde::{Deserialize, Serialize};

/// Pretrained vectors for the values of one slot.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct VectorsDesc {
    /// Files in which each row has an id or a text, and then its vector.
    pub files: Vec<PathBuf>,
    /// The slot whose values those are.
    pub slot: String,
    /// The table to fill. By default, the one that the slot is looked up in and that has the
    /// vectors' length.
    pub table: Option<String>,
}

impl VectorsDesc {
    /// The vectors in these files, for this slot.
    pub fn new(
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
        slot: impl Into<String>,
    ) -> Self {
        Self { files: files.into_iter().map(Into::into).collect(), slot: slot.into(), table: None }
    }

    setters! { some_into table: String }
}
