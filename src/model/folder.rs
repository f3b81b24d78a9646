//! Folders that appear, change and go in one step.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use oxteam_base::IoContext;
use oxteam_collective::Bytes;

use super::{CONFIG, DESCRIPTION, MANIFEST, METRICS, STATE, WEIGHTS};
use crate::collective::Group;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Model,
    Checkpoint,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Checkpoint => "checkpoint",
        }
    }
}

/// Fails if saving to `folder` would destroy something of another kind.
pub(crate) fn check_replaceable(folder: &Path, kind: Kind) -> Result<()> {
    let refuse = |problem: String| {
        Err(Error::config(format!(
            "{} {problem}; move it away, or save elsewhere",
            folder.display()
        )))
    };
    if !folder.exists() {
        return Ok(());
    }
    let Ok(entries) = fs::read_dir(folder) else {
        return refuse(format!("exists and is not a saved {}", kind.name()));
    };
    let own: &[&str] = if kind == Kind::Model {
        &[DESCRIPTION, WEIGHTS]
    } else {
        &[MANIFEST, STATE, CONFIG, METRICS, WEIGHTS]
    };
    let is_ours = |name: &str| {
        own.contains(&name) || (name.starts_with("shard-") && name.ends_with(".safetensors"))
    };
    match entries
        .flatten()
        .map(|entry| entry.file_name())
        .find(|name| !name.to_str().is_some_and(is_ours))
    {
        Some(name) => refuse(format!(
            "holds {}, which is no part of a saved {} and would be lost",
            name.display(),
            kind.name()
        )),
        None => Ok(()),
    }
}

/// All ranks `write` into a draft beside the folder, which then takes its place. So a failure or a
/// kill leaves what was there.
pub(super) fn publish(
    folder: &Path,
    group: &Group,
    write: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    // A link to a folder stays one.
    let folder = &folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let (draft, is_first) = (sibling(folder, "new")?, group.rank() == 0);
    let meet = |what: &str| group.exchange(what, |_| Bytes::default()).map(drop);
    if is_first {
        remove_plainly(&draft)?;
        fs::create_dir_all(&draft).cannot("create", &draft)?;
    }
    let written = meet("the start of a save").and_then(|()| write(&draft));
    match written.and_then(|()| if is_first { replace(folder, &draft) } else { Ok(()) }) {
        Ok(()) => meet("the end of a save"),
        Err(error) => {
            // The first error is the one to report.
            let _ = is_first.then(|| remove_plainly(&draft));
            Err(error)
        }
    }
}

fn replace(folder: &Path, draft: &Path) -> Result<()> {
    sync(draft)?;
    let old = sibling(folder, "old")?;
    let swapped = folder.exists() && swap(draft, folder);
    if !swapped {
        if folder.exists() {
            remove_plainly(&old)?;
            fs::rename(folder, &old).cannot("replace", folder)?;
        }
        fs::rename(draft, folder).cannot("create", folder)?;
    }
    sync(&folder.join(".."))?;
    remove_plainly(if swapped { draft } else { &old })
}

/// Some file systems cannot.
#[cfg(target_os = "linux")]
fn swap(a: &Path, b: &Path) -> bool {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn swap(_: &Path, _: &Path) -> bool {
    false
}

/// Puts a folder's entries on the disk, where the file system has such a call.
fn sync(folder: &Path) -> Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        synced => synced.cannot("write", folder),
    }
}

/// It vanishes whole, and is then emptied.
pub(crate) fn remove(folder: &Path) -> Result<()> {
    let old = sibling(folder, "old")?;
    remove_plainly(&old)?;
    fs::rename(folder, &old).cannot("remove", folder)?;
    remove_plainly(&old)
}

pub(super) fn sibling(path: &Path, suffix: &str) -> Result<PathBuf> {
    let unnamed = || Error::config(format!("{} does not name a place to save to", path.display()));
    Ok(path
        .with_file_name(format!(".{}.{suffix}", path.file_name().ok_or_else(unnamed)?.display())))
}

fn remove_plainly(folder: &Path) -> Result<()> {
    if folder.exists() { fs::remove_dir_all(folder).cannot("remove", folder) } else { Ok(()) }
}
