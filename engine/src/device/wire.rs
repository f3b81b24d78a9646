//! The value of `trainer.wire`.

use serde::{Deserialize, Serialize};

/// The number format in which table rows and their gradients travel between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Wire {
    /// 32-bit floats.
    #[default]
    F32,
    /// bfloat16.
    Bf16,
    /// A byte for each float, and one for the scale that up to 32 floats of a row share.
    Int8,
}
