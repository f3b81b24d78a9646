//! Folders in `TMPDIR`. What a killed process has left there, the next one removes.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use oxteam_base::{IoContext, Result};
use tempfile::TempDir;

const PREFIX: &str = "oxteam-scratch-";
/// Its process holds a lock on this file.
const LOCK: &str = "lock";

pub(super) struct Scratch {
    root: TempDir,
    _lock: File,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        let parent = std::env::temp_dir();
        remove_abandoned(&parent);
        let create = || {
            let private = Permissions::from_mode(0o700);
            let root = tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir()?;
            // The file gets its name once it is locked. Without locks, the folder is never swept.
            let draft = root.path().join("draft");
            let lock = File::create(&draft)?;
            if lock.try_lock().is_ok() {
                fs::rename(draft, root.path().join(LOCK))?;
            }
            std::io::Result::Ok(Self { root, _lock: lock })
        };
        create().cannot("make a folder in TMPDIR,", &parent)
    }
}

fn remove_abandoned(parent: &Path) {
    let user = rustix::process::geteuid().as_raw();
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.metadata().is_ok_and(|it| it.is_dir() && it.uid() == user)
            && let Ok(lock) = File::options().write(true).open(entry.path().join(LOCK))
            && lock.try_lock().is_ok()
        {
            // The next process tries again.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// An empty folder, which is removed on drop.
pub(crate) struct ScratchFolder {
    folder: TempDir,
    _root: Arc<Scratch>,
}

impl ScratchFolder {
    pub(super) fn new(root: Arc<Scratch>) -> Result<Self> {
        let parent = root.root.path();
        let folder = TempDir::new_in(parent).cannot("make a folder in TMPDIR,", parent)?;
        Ok(Self { folder, _root: root })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}
