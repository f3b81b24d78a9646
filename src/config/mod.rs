//! The description of a run: its sections, and reading, checking, comparing and printing it.

mod confusables;
mod desc;
mod flat;
mod follow;
mod history;
mod lint;
mod optimizer;
mod options;
mod overrides;
mod parse;
mod print;
mod sections;
mod text;
mod vectors;

pub use self::desc::TrainerDesc;
pub(crate) use self::flat::FlatConfig;
pub use self::follow::{FollowDesc, PublishDesc, RowType};
pub(crate) use self::history::check_history;
pub(crate) use self::lint::config_warnings;
pub use self::options::{StageDesc, TrainerOptions};
pub(crate) use self::parse::parse_config;
pub use self::parse::storage_from;
pub(crate) use self::print::{resolved_config, resolved_path, write_resolved};
pub use self::sections::{CheckpointDesc, EvalDesc, GateDesc};
pub use self::vectors::VectorsDesc;

/// The names and indices of a key such as `model.layers[2].units`.
fn segments(key: &str) -> impl Iterator<Item = &str> {
    key.split(['.', '[', ']']).filter(|segment| !segment.is_empty())
}
