//! Creating, replacing and removing folders atomically.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::{Path, PathBuf};

use oxteam_base::stream::scheme_of;
use oxteam_base::{Error, IoContext, Result};
use oxteam_collective::{Bytes, Group};
use oxteam_dump::new_run_id;

use super::deltas::NOTE_PREFIX;
use super::format::{
    CONFIG, FOLLOW, INPUTS, MANIFEST, METRICS, MODEL_FILE, STATE, WEIGHTS, is_side_file,
};
use super::storage::{SPARE, Storage};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FolderKind {
    Model,
    Checkpoint,
}

impl FolderKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Checkpoint => "checkpoint",
        }
    }
}

/// Fails if saving to `folder` would destroy anything but an earlier save of the same kind.
pub(crate) fn check_replaceable(folder: &Path, kind: FolderKind, storage: &Storage) -> Result<()> {
    let is_remote = scheme_of(folder).is_some();
    if !is_remote && !folder.exists() {
        return Ok(());
    }
    let own: &[&str] = match kind {
        FolderKind::Model => &[MODEL_FILE, INPUTS, WEIGHTS],
        FolderKind::Checkpoint => &[MANIFEST, STATE, CONFIG, METRICS, INPUTS, FOLLOW, WEIGHTS],
    };
    let is_ours = |name: &str| {
        own.contains(&name)
            // Hadoop's client writes under the second name, which a kill leaves.
            || (is_remote && (name == SPARE || name.ends_with("._COPYING_")))
            || name.starts_with(NOTE_PREFIX)
            || is_side_file(name)
            || (name.starts_with("shard-") && name.ends_with(".safetensors"))
    };
    let kind = kind.name();
    let names: std::io::Result<Vec<OsString>> = if is_remote {
        Ok(storage.names_in(folder)?.into_iter().map(OsString::from).collect())
    } else {
        fs::read_dir(folder).map(|all| all.flatten().map(|entry| entry.file_name()).collect())
    };
    let problem = if let Ok(names) = names {
        let Some(name) = names.iter().find(|name| !name.to_str().is_some_and(is_ours)) else {
            return Ok(());
        };
        format!("holds {}, which is no part of a saved {kind} and would be lost", name.display())
    } else {
        format!("exists and is not a saved {kind}")
    };
    Err(Error::config(format!("{} {problem}; move it away, or save elsewhere", folder.display())))
}

/// All ranks `write` into a staging folder beside `folder`, which rank 0 then renames into place.
/// So a failure or a kill leaves what was there before.
pub(super) fn publish(
    folder: &Path,
    group: &Group,
    write: &dyn Fn(&Path) -> Result<()>,
) -> Result<()> {
    // A symbolic link to the folder stays a link, and its target is replaced.
    let folder = &folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let (staging, is_first) = (sibling(folder, "new")?, group.rank() == 0);
    let barrier = |what: &str| group.exchange(what, |_| Bytes::default()).map(drop);
    if is_first {
        if staging.exists() {
            discard(&staging, folder)?;
        }
        fs::create_dir_all(&staging).cannot("create", &staging)?;
    }
    let written = barrier("the start of a save").and_then(|()| write(&staging));
    match written.and_then(|()| if is_first { replace(folder, &staging) } else { Ok(()) }) {
        Ok(()) => barrier("the end of a save"),
        Err(error) => {
            // The first error is the one to report.
            if is_first {
                let _ = fs::remove_dir_all(&staging);
            }
            Err(error)
        }
    }
}

fn replace(folder: &Path, staging: &Path) -> Result<()> {
    sync(staging)?;
    let old = discarded_name(folder)?;
    if folder.exists() && swap(staging, folder) {
        // The new one is in its place. Should this fail, the next save tries again.
        let _ = fs::rename(staging, &old);
    } else {
        if folder.exists() {
            fs::rename(folder, &old).cannot("replace", folder)?;
        }
        let put_back = |_: &std::io::Error| _ = fs::rename(&old, folder);
        fs::rename(staging, folder).inspect_err(put_back).cannot("create", folder)?;
    }
    sync(&folder.join(".."))?;
    discarded(folder).iter().for_each(|old| remove_leftover(old));
    Ok(())
}

/// Whether a missing folder is between the two renames that some file systems need to replace it.
pub(super) fn is_being_replaced(folder: &Path) -> bool {
    sibling(folder, "new").is_ok_and(|staging| staging.exists()) && !discarded(folder).is_empty()
}

/// Exchanges two folders in one step, and returns false if the file system cannot.
#[cfg(target_os = "linux")]
fn swap(a: &Path, b: &Path) -> bool {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn swap(_: &Path, _: &Path) -> bool {
    false
}

/// Flushes a folder's entries to the disk, where the file system can.
fn sync(folder: &Path) -> Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        synced => synced.cannot("write", folder),
    }
}

/// Renames the folder away in one step, and then deletes it. Only the first is an error if it
/// fails.
pub(crate) fn remove_folder(folder: &Path) -> Result<()> {
    discard(folder, folder)
}

/// Removes `version`, which is the folder `owner` or its staging folder.
fn discard(version: &Path, owner: &Path) -> Result<()> {
    let old = discarded_name(owner)?;
    fs::rename(version, &old).cannot("remove", version)?;
    remove_leftover(&old);
    Ok(())
}

/// A hidden name that is unique, so that a folder which could not be deleted is in nobody's way.
fn discarded_name(folder: &Path) -> Result<PathBuf> {
    sibling(folder, &format!("old-{:016x}", new_run_id()))
}

/// The folder's earlier versions that are still on the disk.
fn discarded(folder: &Path) -> Vec<PathBuf> {
    let Ok(old) = sibling(folder, "old") else { return Vec::new() };
    let start = old.file_name().unwrap_or_default().as_encoded_bytes();
    let is_version = |name: &OsString| {
        let rest = name.as_encoded_bytes().strip_prefix(start);
        rest.is_some_and(|rest| matches!((rest.first(), rest.len()), (None, _) | (Some(b'-'), 17)))
    };
    let entries = old.with_file_name(".").read_dir().into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name()).filter(is_version);
    names.map(|name| old.with_file_name(name)).collect()
}

/// A failure is only a warning: NFS and FUSE refuse while another process has a file open.
pub(crate) fn remove_leftover(folder: &Path) {
    if let Err(error) = fs::remove_dir_all(folder) {
        tracing::warn!("cannot remove {}, which is no longer needed: {error}", folder.display());
    }
}

/// The names in a folder. One that does not exist has none.
pub(crate) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>),
    };
    let entries = entries.cannot("list", folder)?;
    Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// Removes what a killed run was writing or removing, of the folders whose names have this prefix.
pub(super) fn remove_leftovers(folder: &Path, prefix: &str) -> Result<()> {
    let is_leftover =
        |name: &String| name.strip_prefix('.').is_some_and(|it| it.starts_with(prefix));
    names_in(folder)?
        .into_iter()
        .filter(is_leftover)
        .for_each(|name| remove_leftover(&folder.join(name)));
    Ok(())
}

/// The hidden name `.NAME.SUFFIX` beside `path`.
pub(super) fn sibling(path: &Path, suffix: &str) -> Result<PathBuf> {
    let unnamed = || Error::config(format!("{} does not name a place to save to", path.display()));
    let name = path.file_name().ok_or_else(unnamed)?;
    Ok(path.with_file_name(format!(".{}.{suffix}", name.display())))
}
