//! The files and folders of saves, on this machine or on another system, as each path says.
//!
//! Another system cannot rename. So a save there is whole once it has its manifest, which is
//! written last and removed first.

mod claim;
mod client;
mod save;
mod scratch;

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::Path;
use std::sync::{Arc, Weak};

use oxteam_base::stream::{Remote, StorageDesc};
use oxteam_base::{Cancel, IoContext, Result};
use parking_lot::Mutex;

pub(crate) use self::client::{Client, Listing};
pub(super) use self::save::SPARE;
use self::scratch::Scratch;
pub(crate) use self::scratch::ScratchFolder;
use super::format::MANIFEST;
use super::{folder, write_file};

/// A remote checkpoint with this file is listed as if it had been renamed to `NAME.damaged`.
pub(super) const DAMAGED: &str = "damaged";

#[derive(Clone)]
pub(crate) struct Storage(Arc<Shared>);

struct Shared {
    desc: StorageDesc,
    /// Gives the signal of the run that is under way.
    cancel: Box<dyn Fn() -> Cancel + Send + Sync>,
    scratch: Mutex<Weak<Scratch>>,
    claim: Mutex<Option<claim::Claim>>,
}

impl Default for Storage {
    fn default() -> Self {
        Self::new(&StorageDesc::default(), Cancel::default)
    }
}

impl Storage {
    pub fn new(desc: &StorageDesc, cancel: impl Fn() -> Cancel + Send + Sync + 'static) -> Self {
        let (desc, cancel) = (desc.clone(), Box::new(cancel));
        Self(Arc::new(Shared { desc, cancel, scratch: Mutex::default(), claim: Mutex::default() }))
    }

    /// For a call that belongs to no run.
    pub fn checked(desc: &StorageDesc) -> Result<Self> {
        desc.check().map_err(|error| error.at("storage"))?;
        Ok(Self::new(desc, Cancel::default))
    }

    pub fn desc(&self) -> &StorageDesc {
        &self.0.desc
    }

    /// `None` for a local path.
    pub fn client(&self, path: &Path) -> Option<Client> {
        Remote::of(path, self.desc()).map(|remote| Client::new(remote, &(self.0.cancel)()))
    }

    /// A new folder in `TMPDIR`, for files on their way to or from another system.
    pub fn scratch_folder(&self) -> Result<ScratchFolder> {
        let mut known = self.0.scratch.lock();
        let scratch = known.upgrade().map_or_else(|| Scratch::new().map(Arc::new), Ok)?;
        *known = Arc::downgrade(&scratch);
        ScratchFolder::new(scratch)
    }

    /// The names in a folder. One that does not exist has none.
    pub fn names_in(&self, folder: &Path) -> Result<Vec<String>> {
        let Some(client) = self.client(folder) else { return folder::names_in(folder) };
        Ok(client.list(folder)?.names().into_iter().map(str::to_owned).collect())
    }

    /// The same, without the saves that are being written or removed.
    pub fn saves_in(&self, folder: &Path) -> Result<Vec<String>> {
        let Some(client) = self.client(folder) else { return folder::names_in(folder) };
        let files = client.list(folder)?;
        let listed = |name: &str| match files.has(&format!("{name}/{DAMAGED}")) {
            true => format!("{name}.{DAMAGED}"),
            false => name.to_owned(),
        };
        Ok(files.saves().map(listed).collect())
    }

    /// Whether there is something to open. On another system, that is a whole save.
    pub fn has_save(&self, folder: &Path) -> Result<bool> {
        let Some(client) = self.client(folder) else { return Ok(folder.exists()) };
        Ok(client.list(folder)?.whole_copy(folder).is_some())
    }

    /// A small file, or `None` if it does not exist.
    pub fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        if let Some(client) = self.client(path) {
            return client.read(path);
        }
        match fs::read(path) {
            Err(error) if error.kind() == NotFound => Ok(None),
            bytes => bytes.cannot("read", path).map(Some),
        }
    }

    pub fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        match self.client(path) {
            Some(client) => client.write(path, bytes),
            None => write_file(path, |out| Ok(out.write_all(bytes)?)),
        }
    }

    /// Removes a small file, and returns whether it was there.
    pub fn remove(&self, path: &Path) -> Result<bool> {
        match self.client(path) {
            Some(client) if client.read(path)?.is_none() => Ok(false),
            Some(client) => client.remove(path).map(|()| true),
            None => match fs::remove_file(path) {
                Err(error) if error.kind() == NotFound => Ok(false),
                removed => removed.cannot("remove", path).map(|()| true),
            },
        }
    }

    /// No reader takes what is left for a save, if this fails halfway.
    pub fn remove_folder(&self, folder: &Path) -> Result<()> {
        let Some(client) = self.client(folder) else { return folder::remove_folder(folder) };
        self.check_claim()?;
        client.remove_all(folder, client.list(folder)?.files())
    }

    /// Removes what a killed run was writing or removing, of the saves whose names have this prefix.
    pub fn remove_leftovers(&self, folder: &Path, prefix: &str) -> Result<()> {
        let Some(client) = self.client(folder) else {
            return folder::remove_leftovers(folder, prefix);
        };
        let files = client.list(folder)?;
        let folders = files.files().filter_map(|file| Some(file.split_once('/')?.0));
        let is_leftover = |name: &&str| {
            let stem = name.strip_suffix(".full").or(name.strip_suffix(".delta")).unwrap_or(name);
            let number = stem.strip_prefix(prefix);
            number.is_some_and(|it| it.parse::<u64>().is_ok())
                && !files.has(&format!("{name}/{MANIFEST}"))
        };
        for name in BTreeSet::from_iter(folders.filter(is_leftover)) {
            let removed = self.remove_folder(&folder.join(name));
            removed.unwrap_or_else(|error| tracing::warn!("{error}; it is no longer needed"));
        }
        Ok(())
    }
}
