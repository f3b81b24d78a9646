//! How a delta finds its base, and how a base knows that a delta needs it.
//!
//! A delta names its base in `state.json`. A delta that is not saved beside its base also leaves a
//! note in the base's folder, so that the base's run does not remove it. On another system
//! there are no notes, and so no such deltas.

use std::fs;
use std::io::ErrorKind::NotFound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use oxteam_base::stream::{real_path, scheme_of};
use oxteam_base::{Error, ErrorKind, IoContext, Result};

use super::Storage;
use super::checkpoint_metadata::CheckpointMetadata;

/// The extension of a checkpoint that stays only for other folders' deltas.
pub(crate) const RETIRED: &str = "base";
pub(super) const NOTE_PREFIX: &str = "needed-by-";

/// The relative path from a delta to its base, or `None` for a full checkpoint.
pub(crate) fn path_to_base(checkpoint: &Path, storage: &Storage) -> Result<Option<PathBuf>> {
    Ok(CheckpointMetadata::open(checkpoint, storage)?
        .state
        .base
        .map(|(relative_path, _)| relative_path))
}

/// The name of a base that is in the same folder as its delta.
pub(crate) fn sibling_name(relative_path: &Path) -> Option<&str> {
    match relative_path.components().collect::<Vec<_>>()[..] {
        [Component::ParentDir, Component::Normal(name)] => name.to_str(),
        _ => None,
    }
}

pub(super) fn open_base(
    delta: &Path,
    relative_path: &Path,
    id: u64,
    storage: &Storage,
) -> Result<CheckpointMetadata> {
    let named = delta.join(relative_path);
    let problem = match find(&named, id, storage)? {
        Some(found) => return Ok(found),
        None if real_path(&named).is_ok_and(|it| storage.has_save(&it).unwrap_or(false)) => {
            "has been replaced"
        }
        None => "is missing",
    };
    // Another folder may only be unmounted or moved, which says nothing of the delta's bytes.
    let problem = format!("{} {problem}", named.display());
    Err(match sibling_name(relative_path) {
        Some(_) => Error::data(problem),
        None => Error::new(ErrorKind::Io, problem + "; put it back, or remove the deltas on it"),
    })
}

/// The checkpoint with that id, whether it is still at `named` or has been retired.
fn find(named: &Path, id: u64, storage: &Storage) -> Result<Option<CheckpointMetadata>> {
    for path in [named.with_added_extension(RETIRED), named.to_owned()] {
        let path = match real_path(&path) {
            Err(error) if error.kind() == NotFound => continue,
            found => found.cannot("read", &path)?,
        };
        if !storage.has_save(&path)? {
            continue;
        }
        let checkpoint = CheckpointMetadata::open(&path, storage)?;
        if checkpoint.state.id == id {
            return Ok(Some(checkpoint));
        }
    }
    Ok(None)
}

/// Notes in `base` that `delta` needs it. Both paths must be canonical.
pub(super) fn leave_note(base: &Path, delta: &Path, delta_id: u64) {
    let note = base.join(format!("{NOTE_PREFIX}{delta_id:016x}"));
    if let Err(error) = fs::write(&note, relative(base, delta).as_os_str().as_bytes()) {
        tracing::warn!(
            "cannot write {}: {error}; {} needs that checkpoint, and nothing keeps its run from removing it",
            note.display(),
            delta.display()
        );
    }
}

/// A delta that has left a note in this checkpoint, and is still there.
pub(crate) fn dependent_of(checkpoint: &Path) -> Result<Option<PathBuf>> {
    if scheme_of(checkpoint).is_some() {
        return Ok(None);
    }
    for entry in checkpoint.read_dir().cannot("list", checkpoint)? {
        let name = entry.cannot("list", checkpoint)?.file_name();
        let id = name.to_str().and_then(|name| name.strip_prefix(NOTE_PREFIX));
        let Some(Ok(id)) = id.map(|id| u64::from_str_radix(id, 16)) else { continue };
        let note = checkpoint.join(name);
        let relative_path = fs::read(&note).cannot("read", &note)?;
        let delta = checkpoint.join(std::ffi::OsStr::from_bytes(&relative_path));
        // A delta that cannot be read now may still be intact, so it counts.
        match find(&delta, id, &Storage::default()) {
            Ok(Some(found)) => return Ok(Some(found.path)),
            Ok(None) => {}
            Err(_) => return Ok(Some(delta)),
        }
    }
    Ok(None)
}

/// The path of `to` relative to `from`, which stays right as long as both move together.
pub(super) fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    let up = from.components().skip(shared).map(|_| Component::ParentDir);
    up.chain(to.components().skip(shared)).collect()
}
