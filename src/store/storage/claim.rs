//! A run's hold on an output folder on another system. There are no locks, so the run that has
//! started last wins, and the other finds that out before it commits or removes anything.

use std::path::{Path, PathBuf};

use oxteam_base::{Error, ErrorKind, Result};

use super::{Client, Storage};

/// It has the id of the run that has started last.
const OWNER: &str = ".owner";

/// The folder, and what the run has written to its [`OWNER`].
pub(super) type Claim = (PathBuf, Vec<u8>);

impl Storage {
    /// Makes any other run in the folder fail at its next save.
    pub fn claim(&self, folder: &Path, run_id: u64) -> Result<()> {
        let id = format!("{run_id:016x}\n").into_bytes();
        self.write(&folder.join(OWNER), &id)?;
        self.share_claim(folder, &id);
        Ok(())
    }

    /// What another rank needs to share this one's claim. It is empty if there is none.
    pub fn claim_id(&self) -> Vec<u8> {
        self.0.claim.lock().as_ref().map(|(_, id)| id.clone()).unwrap_or_default()
    }

    pub fn share_claim(&self, folder: &Path, id: &[u8]) {
        *self.0.claim.lock() = (!id.is_empty()).then(|| (folder.to_owned(), id.to_vec()));
    }

    /// Fails if another run has taken over the folder that this one has claimed.
    pub fn check_claim(&self) -> Result<()> {
        let Some((folder, _)) = self.0.claim.lock().clone() else { return Ok(()) };
        self.client(&folder).map_or(Ok(()), |client| self.check_claim_with(&client))
    }

    pub fn check_claim_with(&self, client: &Client) -> Result<()> {
        let Some((folder, id)) = self.0.claim.lock().clone() else { return Ok(()) };
        if client.read(&folder.join(OWNER))? == Some(id) {
            return Ok(());
        }
        let problem = format!(
            "another run has taken over {}, so this one saves no more; give each run its own folder",
            folder.display()
        );
        Err(Error::new(ErrorKind::Io, problem))
    }
}
