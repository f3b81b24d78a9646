//! The current files of a Delta Lake table, from its newest checkpoint and the commits after it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use oxteam_base::stream::{Input, StorageDesc};
use oxteam_base::{Cancel, Error, IoContext, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::parse::parquet::ParquetFile;

/// Reader features that need no support, or whose actual use is checked separately.
const FEATURES: [&str; 5] =
    ["columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "vacuumProtocolCheck"];
const COLUMN_MAPPING: &str = "delta.columnMapping.mode";

/// One line of a commit.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Action {
    add: Option<FileAction>,
    remove: Option<FileAction>,
    protocol: Option<Protocol>,
    meta_data: Option<Metadata>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FileAction {
    path: String,
    deletion_vector: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Protocol {
    reader_features: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Metadata {
    configuration: Option<BTreeMap<String, Option<String>>>,
}

#[derive(Default)]
struct Snapshot {
    /// Each file's URI, and whether a deletion vector takes rows from it.
    files: BTreeMap<String, bool>,
    features: Vec<String>,
    column_mapping: Option<String>,
}

/// The table's files, relative to its root. `log` lists the files in its `_delta_log`.
pub(super) fn current_files(
    log: &[PathBuf],
    storage: &StorageDesc,
    cancel: &Cancel,
) -> Result<BTreeSet<PathBuf>> {
    let mut commits = BTreeMap::<u64, &Path>::new();
    // The files of each checkpoint, by its version and its number of parts.
    let mut checkpoints = BTreeMap::<(u64, usize), BTreeSet<&Path>>::new();
    for file in log {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let parts: Vec<&str> = name.split('.').collect();
        let Ok(version) = parts[0].parse() else { continue };
        let count = match parts[1..] {
            ["json"] => {
                commits.insert(version, file);
                continue;
            }
            ["checkpoint", "parquet"] => 1,
            ["checkpoint", _, count, "parquet"] => count.parse().unwrap_or(0),
            _ => continue,
        };
        checkpoints.entry((version, count)).or_default().insert(file);
    }
    let (mut snapshot, mut next) = (Snapshot::default(), 0);
    let open = |file: &Path| Input::open(file, storage, cancel);
    if let Some(((version, _), parts)) =
        checkpoints.iter().rfind(|((_, count), parts)| parts.len() == *count)
    {
        for part in parts {
            open(part).and_then(|input| snapshot.add_checkpoint(input)).cannot("read", part)?;
        }
        next = version.saturating_add(1);
    }
    for ((version, commit), expected) in commits.range(next..).zip(next..=u64::MAX) {
        if *version != expected {
            return Err(unsupported(&format!(
                "lacks commit {expected}, or has it only in a kind of checkpoint"
            )));
        }
        open(commit).and_then(|input| snapshot.add_commit(input)).cannot("read", commit)?;
    }
    snapshot.into_files()
}

impl Snapshot {
    fn add_commit(&mut self, mut input: Input) -> Result<()> {
        let mut bytes = Vec::new();
        input.read_to_end(&mut bytes)?;
        let actions: Result<Vec<Action>, _> =
            serde_json::Deserializer::from_slice(&bytes).into_iter().collect();
        let actions = actions.map_err(|error| Error::data(format!("it is damaged ({error})")))?;
        // A file that gets a deletion vector is removed and added at once, in either order.
        for removed in actions.iter().filter_map(|action| action.remove.as_ref()) {
            self.files.remove(&removed.path);
        }
        for Action { add, protocol, meta_data, .. } in actions {
            self.files.extend(add.map(|add| (add.path, add.deletion_vector.is_some())));
            if let Some(protocol) = protocol {
                self.features = protocol.reader_features.unwrap_or_default();
            }
            if let Some(Metadata { configuration }) = meta_data {
                self.column_mapping =
                    configuration.and_then(|mut keys| keys.remove(COLUMN_MAPPING)?);
            }
        }
        Ok(())
    }

    /// A checkpoint has a row for each action that is still in effect.
    fn add_checkpoint(&mut self, input: Input) -> Result<()> {
        let columns = [
            "add.path",
            "add.deletionVector.storageType",
            "protocol.readerFeatures",
            "metaData.configuration.key",
            "metaData.configuration.value",
        ];
        ParquetFile::new(input)?.for_each_row(columns, |[path, vector, features, keys, values]| {
            let is_there = |text: &String| !text.is_empty();
            let has_vector = vector.iter().any(is_there);
            self.files.extend(path.into_iter().filter(is_there).map(|path| (path, has_vector)));
            self.features.extend(features);
            if let Some((_, mode)) = keys.iter().zip(values).find(|(key, _)| *key == COLUMN_MAPPING)
            {
                self.column_mapping = Some(mode);
            }
        })
    }

    fn into_files(self) -> Result<BTreeSet<PathBuf>> {
        if let Some(feature) = self.features.iter().find(|it| !FEATURES.contains(&it.as_str())) {
            return Err(unsupported(&format!("uses the feature `{feature}`")));
        } else if self.column_mapping.is_some_and(|mode| mode != "none") {
            return Err(unsupported("uses column mapping"));
        } else if self.files.values().any(|has_vector| *has_vector) {
            return Err(unsupported("marks deleted rows with deletion vectors"));
        } else if self.files.keys().any(|uri| uri.starts_with('/') || uri.contains(":/")) {
            return Err(unsupported("lists files by absolute paths"));
        }
        let path = |uri: &String| {
            OsString::from_vec(percent_encoding::percent_decode_str(uri).collect()).into()
        };
        Ok(self.files.keys().map(path).collect())
    }
}

fn unsupported(what: &str) -> Error {
    Error::data(format!(
        "its log {what}, which oxteam does not read; export the table to a plain folder of Parquet files"
    ))
}
