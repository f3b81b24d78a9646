//! The `[model]` and `[optimizer]` sections of a config.

mod layer;
mod metric;
mod model;
mod optimizer;
mod preset;
mod table;

pub use self::layer::LayerDesc;
pub use self::metric::{MetricDesc, MetricOp};
pub use self::model::ModelDesc;
pub use self::optimizer::{OptimizerDesc, OptimizerOverride, OptimizerType, Schedule};
pub use self::preset::{Preset, PresetSettings, PresetTask};
pub(crate) use self::table::counts_name;
pub use self::table::{TableDesc, TablePrecision, WhenFull};

/// The schema of a table whose keys depend on the op or the optimizer.
#[cfg(feature = "schema")]
fn any_keys(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({ "type": "object", "additionalProperties": true })
}
