//! Marker files, which lie beside the part files and say what state a rank's dump is in.

use oxteam_base::stream::Output;
use oxteam_base::{Error, Result, mix64};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

const TAIL_BYTES: u64 = 64 << 10;
// A marker's name is one of these prefixes, followed by the rank.
/// Written last. It lists the finished files.
pub(crate) const SUCCESS: &str = "_SUCCESS-";
/// Exists while a run appends. It lists the files' earlier states, so that a failure can be undone.
pub(crate) const APPENDING: &str = "_APPENDING-";
/// An empty file that exists from a run's start until its success.
pub(crate) const INCOMPLETE: &str = "_INCOMPLETE-";

/// How much a part file holds at a point from which a run can resume.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PartState {
    /// The file's name in the folder.
    #[serde(deserialize_with = "name_in_folder")]
    pub name: String,
    /// Lines written, before any converter.
    pub lines: u64,
    /// The file's length. For a remote file, the bytes written before any converter.
    pub bytes: u64,
    /// A hash of the last bytes within that length, to detect a rewrite by another run.
    #[serde(rename = "ending", default, skip_serializing_if = "Option::is_none")]
    pub(crate) tail_hash: Option<u64>,
}

/// A run truncates the files that a marker or a checkpoint names, so all must be in the folder.
fn name_in_folder<'de, D: serde::Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let name = String::deserialize(from)?;
    if name.contains('/') {
        return Err(serde::de::Error::custom(format!("{name} is outside the dump folder")));
    }
    Ok(name)
}

impl PartState {
    pub(crate) fn empty(name: String) -> Self {
        Self { name, lines: 0, bytes: 0, tail_hash: None }
    }

    /// Computes the `tail_hash` of `file` at this state's length.
    pub(crate) fn hash_tail(&self, file: &Output) -> Result<Option<u64>> {
        Ok(file.bytes_before(self.bytes, TAIL_BYTES)?.map(|bytes| xxh3_64(&bytes)))
    }
}

/// The JSON content of a `_SUCCESS` or `_APPENDING` marker.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Marker {
    pub run_id: String,
    pub rank: usize,
    pub ranks: usize,
    pub files: Vec<PartState>,
    /// Whether the bytes were counted before a converter, and so are not the lengths of the files.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub converted_later: bool,
}

impl Marker {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).map_err(|error| Error::data(error.to_string()))
    }
}

/// An id that no other run has.
pub fn new_run_id() -> u64 {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    mix64(now ^ mix64(std::process::id().into()))
}
