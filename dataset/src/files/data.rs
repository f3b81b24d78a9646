//! What a caller gives to be read: files, or a data frame in their place.

use std::path::PathBuf;

use arrow_array::RecordBatch;
use oxteam_base::config::require;
use oxteam_base::stream::StorageDesc;
use oxteam_base::{Cancel, Error, Result};

use super::{DataFile, resolve};
use crate::parse::DataFrame;
use crate::schema::Schema;

pub(crate) const EMPTY_FRAME: &str =
    "the data frame has no rows; if it came from a stream, that can be read only once";

/// Rows to train on, score or describe.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Data {
    /// Files, folders and glob patterns.
    Files(Vec<PathBuf>),
    /// Columns in memory, which slots find by their names.
    Frame(DataFrame),
}

impl Data {
    /// What messages call a data frame.
    pub(crate) const NAME: &str = "<data>";

    pub(crate) fn resolve(&self, storage: &StorageDesc, cancel: &Cancel) -> Result<Vec<DataFile>> {
        match self {
            Self::Files(entries) => resolve(entries, storage, cancel),
            Self::Frame(frame) if frame.rows() == 0 => Err(Error::data(EMPTY_FRAME)),
            Self::Frame(frame) => Ok(vec![DataFile::of_frame(frame, Self::NAME)]),
        }
    }
}

impl From<DataFrame> for Data {
    fn from(frame: DataFrame) -> Self {
        Self::Frame(frame)
    }
}

impl From<RecordBatch> for Data {
    fn from(batch: RecordBatch) -> Self {
        Self::Frame(batch.into())
    }
}

/// Refuses the keys that a data frame cannot honour. Error keys are relative to `[dataset]`.
pub(crate) fn check_for_frame(Schema { desc, is_scored, .. }: &Schema) -> Result<()> {
    let problem = "is for files, but these rows are in a data frame; remove it";
    require(desc.cache.is_none(), "cache", problem)?;
    require(desc.pipe_command.is_none(), "pipe_command", problem)?;
    let problem = "libsvm and libffm number their values, but a data frame names its columns; set dataset.format = \"parquet\"";
    require(!desc.format.is_numbered(), "format", problem)?;
    for (is_given, key) in desc.prefixes().into_iter().zip(["ins_id", "content", "logkey"]) {
        let problem =
            "nothing comes before the slots in a data frame; name a column, as in ins_id = \"id\"";
        let is_unused = *is_scored && !desc.merge_by_lineid;
        require(!is_given || is_unused, key, problem)?;
    }
    Ok(())
}
