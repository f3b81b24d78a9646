//! Saving to another system. Each rank writes its files on its own machine and uploads them, and
//! then rank 0 uploads the manifest.

use std::path::{Path, PathBuf};

use oxteam_base::{Cancel, Pool, Result};
use oxteam_collective::{Bytes, Group};

use super::{Client, Listing, Storage};
use crate::store::folder::{self, names_in};
use crate::store::format::{MANIFEST, MODEL_FILE};

/// While a save replaces another, this folder within it holds a whole copy of the new one.
pub(in crate::store) const SPARE: &str = ".new";

impl Listing {
    /// The listed `folder` if it is a whole save, or else its spare copy if that is.
    pub(in crate::store) fn whole_copy(&self, folder: &Path) -> Option<PathBuf> {
        let is_whole = |prefix: &str| {
            [MANIFEST, MODEL_FILE].iter().any(|it| self.has(&format!("{prefix}{it}")))
        };
        if is_whole("") {
            return Some(folder.to_owned());
        }
        is_whole(&format!("{SPARE}/")).then(|| folder.join(SPARE))
    }
}

impl Storage {
    /// All ranks `write` their files of a save. After a failure or a kill, `folder` opens as what
    /// it was before, or as the new save.
    pub(in crate::store) fn publish(
        &self,
        folder: &Path,
        (group, pool): (&Group, &Pool),
        write: &dyn Fn(&Path) -> Result<()>,
    ) -> Result<()> {
        let Some(client) = self.client(folder) else {
            return folder::publish(folder, group, write);
        };
        client.check_writable()?;
        let staging = self.scratch_folder()?;
        write(staging.path())?;
        Upload { storage: self, client, staging: staging.path(), group, pool }.replace(folder)
    }
}

struct Upload<'a> {
    storage: &'a Storage,
    client: Client,
    staging: &'a Path,
    group: &'a Group,
    pool: &'a Pool,
}

impl Upload<'_> {
    fn replace(&self, folder: &Path) -> Result<()> {
        let (client, spare) = (&self.client, folder.join(SPARE));
        let mut old = Listing(Default::default());
        let replaces = self.on_first_rank(|| {
            old = client.list(folder)?;
            Ok(old.whole_copy(folder).as_deref() == Some(folder))
        })?;
        let (old_spare, old_own): (Vec<&str>, Vec<&str>) =
            old.files().partition(|file| file.starts_with(SPARE));
        if replaces {
            self.write(&spare, || client.remove_all(folder, old_spare.iter().copied()))?;
        }
        self.write(folder, || client.remove_all(folder, old_own.iter().copied()))?;
        let remove_spare = || {
            if replaces || !old_spare.is_empty() {
                let removed =
                    client.list(&spare).and_then(|it| client.remove_all(&spare, it.files()));
                removed.unwrap_or_else(|error| tracing::warn!("{error}; it is no longer needed"));
            }
            Ok(true)
        };
        self.on_first_rank(remove_spare).map(drop)
    }

    fn write(&self, folder: &Path, clear: impl FnOnce() -> Result<()>) -> Result<()> {
        self.on_first_rank(|| {
            self.storage.check_claim()?;
            clear().and_then(|()| self.client.create_folder(folder)).map(|()| true)
        })?;
        let mut names = names_in(self.staging)?;
        // A full version has both of these, and the first is its manifest.
        let manifest = [MANIFEST, MODEL_FILE].into_iter().find(|it| names.iter().any(|n| n == it));
        names.retain(|name| Some(name.as_str()) != manifest);
        let upload = |name: &str| self.client.upload(&self.staging.join(name), &folder.join(name));
        self.pool.run(&Cancel::default(), names.iter().map(|name| || upload(name)))?;
        self.group.exchange("the uploading of a save", |_| Bytes::default())?;
        manifest.map_or(Ok(()), |name| self.storage.check_claim().and_then(|()| upload(name)))
    }

    /// The other ranks wait for the answer.
    fn on_first_rank(&self, job: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let own = Bytes::from(vec![u8::from(self.group.rank() == 0 && job()?)]);
        Ok(self.group.exchange("the uploading of a save", |_| own.clone())?[0][0] == 1)
    }
}
