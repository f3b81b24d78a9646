//! Reading one version of a folder that a run may replace or remove at any moment.

use std::fs::File;
use std::io::ErrorKind::NotFound;
use std::os::unix::fs::MetadataExt;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use oxteam_base::stream::scheme_of;
use oxteam_base::{Error, ErrorKind, IoContext, Result};
use parking_lot::Mutex;

use super::folder::is_being_replaced;
use super::{ScratchFolder, Storage};

const ATTEMPTS: usize = 200;
const PAUSE: Duration = Duration::from_millis(10);

/// Calls `open` on the path that `locate` finds, and tries again if that was replaced meanwhile.
pub(super) fn open_one_version<T>(
    path: &Path,
    locate: impl Fn() -> Result<PathBuf>,
    open: impl Fn(&Path) -> Result<T>,
) -> Result<T> {
    for _ in 0..ATTEMPTS {
        let found = locate()?;
        // While it is open, no other folder can get its inode.
        let _held = found.is_dir().then(|| File::open(&found));
        let before = inode(&found);
        let outcome = open(&found);
        if before.is_none() && (found != path || is_being_replaced(path)) {
            std::thread::sleep(PAUSE);
        } else if before == inode(&found) {
            return outcome;
        }
    }
    Err(replaced(path))
}

fn inode(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// A file that gives the bytes that it had when it was first opened, or an error.
pub(super) struct PinnedFile {
    pub path: PathBuf,
    /// The open file, which stays readable after it has been removed or replaced.
    held: Option<Arc<File>>,
    identity: [i64; 3],
    /// A panic leaves it with a whole copy or none.
    remote: Option<AssertUnwindSafe<RemoteFile>>,
}

/// A remote file is downloaded when it is first opened, so that a rank fetches only what it reads.
/// If it has been replaced by then, its checksum shows that.
struct RemoteFile {
    storage: Storage,
    copy: Mutex<Option<ScratchFolder>>,
}

impl RemoteFile {
    fn open(&self, path: &Path) -> Result<File> {
        const COPY: &str = "copy";
        let mut copy = self.copy.lock();
        if let Some(folder) = &*copy {
            return open_listed(&folder.path().join(COPY));
        }
        let folder = self.storage.scratch_folder()?;
        let file = folder.path().join(COPY);
        if self.storage.client(path).map(|it| it.download(path, &file)).transpose()? != Some(true) {
            return Err(missing(path));
        }
        *copy = Some(folder);
        open_listed(&file)
    }
}

impl PinnedFile {
    /// As [`new`](Self::new), for a file that may be on another system.
    pub fn anywhere(path: PathBuf, held: bool, storage: &Storage) -> Result<Self> {
        if scheme_of(&path).is_none() {
            return Self::new(path, held);
        }
        let remote = RemoteFile { storage: storage.clone(), copy: Mutex::default() };
        Ok(Self { path, held: None, identity: [0; 3], remote: Some(AssertUnwindSafe(remote)) })
    }

    /// A file that is not `held` open takes no descriptor, but fails once it has been replaced.
    pub fn new(path: PathBuf, held: bool) -> Result<Self> {
        let file = open_listed(&path)?;
        let identity = identity(&file).cannot("read", &path)?;
        Ok(Self { path, held: held.then(|| Arc::new(file)), identity, remote: None })
    }

    pub fn open(&self) -> Result<Arc<File>> {
        if let Some(file) = &self.held {
            return Ok(Arc::clone(file));
        } else if let Some(remote) = &self.remote {
            return remote.open(&self.path).map(Arc::new);
        }
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == NotFound => return Err(replaced(&self.path)),
            opened => opened.cannot("read", &self.path)?,
        };
        if identity(&file).cannot("read", &self.path)? != self.identity {
            return Err(replaced(&self.path));
        }
        Ok(Arc::new(file))
    }
}

/// Opens a file that its folder must have. Its absence counts as damage, and no other failure does.
fn open_listed(path: &Path) -> Result<File> {
    match File::open(path) {
        Err(error) if error.kind() == NotFound => Err(missing(path)),
        opened => opened.cannot("read", path),
    }
}

fn missing(path: &Path) -> Error {
    Error::data(format!("{} is missing", path.display()))
}

/// The inode number and the modification time, since a new file may get a removed one's inode.
fn identity(file: &File) -> std::io::Result<[i64; 3]> {
    file.metadata().map(|it| [it.ino() as i64, it.mtime(), it.mtime_nsec()])
}

fn replaced(path: &Path) -> Error {
    let problem = "was replaced or removed while it was read; try again, or read a copy";
    Error::new(ErrorKind::Io, format!("{} {problem}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::fs;

    use super::*;

    #[test]
    fn a_file_that_is_not_held_fails_once_it_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let [path, next] = ["shard", "next"].map(|name| folder.path().join(name));
        fs::write(&path, "old").and_then(|()| fs::write(&next, "new")).unwrap();
        let pinned = PinnedFile::new(path.clone(), false).unwrap();
        assert_eq!(std::io::read_to_string(&*pinned.open().unwrap()).unwrap(), "old");
        fs::rename(next, path).unwrap();
        assert_eq!(pinned.open().unwrap_err().kind(), ErrorKind::Io);
    }

    #[test]
    fn a_folder_that_is_replaced_while_it_is_opened_is_opened_again() {
        let temp = tempfile::tempdir().unwrap();
        let (folder, calls) = (temp.path().join("model"), Cell::new(0));
        fs::create_dir(&folder).unwrap();
        let open = |path: &Path| {
            if calls.replace(calls.get() + 1) == 0 {
                fs::remove_dir(path).and_then(|()| fs::create_dir(path))?;
            }
            Ok(calls.get())
        };
        assert_eq!(open_one_version(&folder, || Ok(folder.clone()), open).unwrap(), 2);
    }
}
