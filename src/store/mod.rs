//! Saving and loading: inference models, checkpoints, published versions, and other systems' files of weights.

mod checkpoint_dir;
mod checkpoint_metadata;
mod deltas;
mod exchange;
mod export;
mod folder;
mod format;
mod inference;
mod inputs;
mod inspect;
mod items;
mod load;
mod load_report;
mod open_remote;
mod paddle;
mod pinned;
mod progress;
mod published;
mod row_codec;
mod save;
mod saved;
mod statistics;
mod storage;
mod tensor_file;
#[cfg(test)]
mod tests;
mod warm_start;
mod weight_set;
mod write_weights;

use std::ops::Range;

pub(crate) use self::checkpoint_dir::CheckpointDir;
pub use self::export::ExportFormat;
pub(crate) use self::export::write_file;
pub(crate) use self::folder::{FolderKind, check_replaceable, names_in, remove_leftover};
pub(crate) use self::inference::InferenceModel;
pub(crate) use self::inputs::InputProfiles;
pub(crate) use self::items::{is_of_candidates, item_vectors};
pub(crate) use self::load::{load_weights, load_weights_with};
pub(crate) use self::load_report::LoadReport;
pub(crate) use self::progress::Progress;
pub(crate) use self::published::{Delta, PublishedDir, Update, Version, stamp_of};
pub use self::published::{release_rollback, release_rollback_with, roll_back, roll_back_with};
pub(crate) use self::save::{DeltaBase, Saver, check_parameter_names};
pub use self::saved::SavedModel;
pub(crate) use self::statistics::StatsTracker;
pub(crate) use self::storage::{Client, ScratchFolder, Storage};

/// Tables move to and from files in chunks of about this many floats, never whole.
const CHUNK_FLOATS: usize = 1 << 18;

/// The row numbers below `rows`, in chunks for a table with `dim` floats in a row.
fn row_chunks(rows: usize, dim: usize) -> impl Iterator<Item = Range<usize>> {
    let step = CHUNK_FLOATS.div_ceil(dim);
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

/// It does not stop at the first bad value, so that the loop can be vectorised.
fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}
