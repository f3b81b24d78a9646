//! The folder of a run's checkpoints: listing, naming and pruning them.
//!
//! They are numbered in the order in which they were taken. One that has an extension, `.base` or
//! `.damaged`, is off the list: it is never resumed from, and does not count towards `keep`.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use oxteam_base::stream::scheme_of;
use oxteam_base::{ErrorKind, IoContext, Result};

use super::deltas::{RETIRED, dependent_of, path_to_base, sibling_name};
use super::storage::{DAMAGED, Storage};

const PREFIX: &str = "checkpoint-";

pub(crate) struct CheckpointDir {
    pub folder: PathBuf,
    pub storage: Storage,
    /// For each checkpoint that has been read, the number of its base if that is in this folder.
    bases: HashMap<u64, Option<u64>>,
}

impl CheckpointDir {
    pub fn new(folder: PathBuf, storage: &Storage) -> Self {
        Self { folder, storage: storage.clone(), bases: HashMap::new() }
    }

    /// That of a run with this output folder.
    pub fn of(output: &Path, storage: &Storage) -> Self {
        Self::new(output.join("checkpoints"), storage)
    }

    /// The listed checkpoints, oldest first.
    pub fn list(&self) -> Result<Vec<PathBuf>> {
        let listed = self.entries()?.into_iter().filter(|(_, path)| path.extension().is_none());
        Ok(listed.map(|(_, path)| path).collect())
    }

    /// A name with a higher number than any that is there, listed or not.
    pub fn next_name(&self) -> Result<String> {
        let last = self.entries()?.last().map_or(0, |(number, _)| *number);
        Ok(format!("{PREFIX}{:06}", last.saturating_add(1)))
    }

    /// Removes all but the newest `keep` and their bases. The run does not depend on that, so a
    /// failure is a warning.
    pub fn prune(&mut self, keep: usize) {
        if let Err(error) = self.remove_older(keep) {
            tracing::warn!("{error}; the older checkpoint stays for now");
        }
    }

    /// Takes every checkpoint off the list.
    pub fn clear(&mut self) -> Result<()> {
        self.remove_older(0)
    }

    /// Goes from the newest to the oldest, so that it meets each delta before its base. A
    /// checkpoint that a delta in another folder needs is retired instead of being removed.
    fn remove_older(&mut self, keep: usize) -> Result<()> {
        let (mut kept, mut outcome) = (0, Ok(()));
        let (mut needed_here, mut needed_elsewhere) = (BTreeSet::new(), BTreeSet::new());
        for (number, path) in self.entries()?.into_iter().rev() {
            let is_listed = path.extension().is_none();
            if is_listed && (kept < keep || needed_here.contains(&number)) {
                // A damaged checkpoint does not count as kept.
                if let Some(base) = self.base_of(number, &path)? {
                    needed_here.extend(base);
                    kept += 1;
                }
                continue;
            } else if !is_listed && path.extension() != Some(RETIRED.as_ref()) {
                continue;
            }
            let dependent = dependent_of(&path)?;
            if dependent.is_none() && !needed_elsewhere.contains(&number) {
                self.bases.remove(&number);
                outcome = outcome.and(self.storage.remove_folder(&path));
                continue;
            }
            needed_elsewhere.extend(self.base_of(number, &path)?.flatten());
            if is_listed {
                outcome = outcome.and(retire(&path, dependent));
            }
        }
        outcome
    }

    /// The number of a checkpoint's base, or an outer `None` if the checkpoint is damaged. The
    /// answer is cached, or saving would slow down as checkpoints add up.
    fn base_of(&mut self, number: u64, path: &Path) -> Result<Option<Option<u64>>> {
        if let Some(base) = self.bases.get(&number) {
            return Ok(Some(*base));
        }
        let base = match path_to_base(path, &self.storage) {
            Err(error) if error.kind() == ErrorKind::Data => return Ok(None),
            relative_path => {
                relative_path?.and_then(|relative_path| number_in(sibling_name(&relative_path)?))
            }
        };
        self.bases.insert(number, base);
        Ok(Some(base))
    }

    /// Removes what a killed run was writing or removing.
    pub fn remove_leftovers(&self) -> Result<()> {
        self.storage.remove_leftovers(&self.folder, PREFIX)
    }

    /// Takes a checkpoint off the list, and keeps its files.
    pub fn mark_damaged(path: &Path, storage: &Storage) -> Result<()> {
        if scheme_of(path).is_some() {
            return storage.write(&path.join(DAMAGED), b"");
        }
        fs::rename(path, path.with_extension(DAMAGED)).cannot("rename", path)
    }

    /// All checkpoints in the order of their numbers, with those that are off the list.
    fn entries(&self) -> Result<Vec<(u64, PathBuf)>> {
        let numbered = |name: String| Some((number_in(&name)?, self.folder.join(name)));
        let mut all: Vec<_> =
            self.storage.saves_in(&self.folder)?.into_iter().filter_map(numbered).collect();
        all.sort_by_key(|(number, _)| *number);
        Ok(all)
    }
}

fn number_in(name: &str) -> Option<u64> {
    name.strip_prefix(PREFIX)?.split('.').next()?.parse().ok()
}

/// Takes a checkpoint off the list, under a name by which the deltas on it still find it.
fn retire(path: &Path, dependent: Option<PathBuf>) -> Result<()> {
    let retired = path.with_extension(RETIRED);
    fs::rename(path, &retired).cannot("rename", path)?;
    if let Some(delta) = dependent {
        tracing::warn!(
            "{} is a delta on {}, which stays as {} for as long as it is needed. That delta has nothing of what is trained here from now on",
            delta.display(),
            path.display(),
            retired.display()
        );
    }
    Ok(())
}
