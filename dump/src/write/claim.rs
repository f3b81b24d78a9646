//! Choosing the one rank that clears a local dump folder, which any of the ranks may share.

use std::fs::{self, File};
use std::io::ErrorKind::{AlreadyExists, NotFound};
use std::path::PathBuf;

use oxteam_base::{IoContext, Result};

use super::Destination;

const PREFIX: &str = ".clearing-";

/// A file that only one rank of a job can create in a folder. It is removed on drop.
pub struct FolderClaim(PathBuf);

impl FolderClaim {
    /// Returns `None` if another rank has the claim, or if there is no folder.
    pub fn try_new(to: &Destination<'_>) -> Result<Option<Self>> {
        let path = to.path.join(format!("{PREFIX}{:016x}", to.ranks.job.unwrap_or(0)));
        let claim = match File::create_new(&path) {
            Err(error) if matches!(error.kind(), AlreadyExists | NotFound) => return Ok(None),
            created => created.map(|_| Self(path)).cannot("write to the dump folder", to.path)?,
        };
        // A job that was killed may have left its own.
        for entry in fs::read_dir(to.path).cannot("list", to.path)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(PREFIX) && entry.path() != claim.0 {
                drop(Self(entry.path()));
            }
        }
        Ok(Some(claim))
    }
}

impl Drop for FolderClaim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
