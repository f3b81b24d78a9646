//! The model folder: a readable description, and weights in safetensors files.

mod gather;
mod load;
mod save;
mod tensor_file;

use serde::{Deserialize, Serialize};

pub(crate) use self::load::load;
pub(crate) use self::save::{check_replaceable, save};
use crate::{DatasetDesc, ModelDesc};

const DESCRIPTION: &str = "model.toml";
const WEIGHTS: &str = "weights.safetensors";
const FORMAT_VERSION: u32 = 1;
/// Tables move to and from files in pieces of about this many floats, never whole.
const PIECE: usize = 1 << 20;

/// The part of `model.toml` that says where the weights are.
#[derive(Deserialize, Serialize)]
struct Layout {
    format_version: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    shards: Vec<Shard>,
}

/// A file with part of one large table, whose tensors are named as in `weights.safetensors`.
#[derive(Deserialize, Serialize)]
struct Shard {
    table: String,
    file: String,
    /// The position of the shard's first row among the table's, ascending by id.
    first_row: u64,
}

/// All of `model.toml`.
#[derive(Serialize)]
struct Description {
    #[serde(flatten)]
    layout: Layout,
    dataset: DatasetDesc,
    model: ModelDesc,
}

fn keys_name(table: &str) -> String {
    format!("{table}.keys")
}

fn values_name(table: &str) -> String {
    format!("{table}.values")
}
