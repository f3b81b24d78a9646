//! The folder of a run's checkpoints, which are numbered in the order of their taking.

use std::fs;
use std::path::{Path, PathBuf};

use oxteam_base::IoContext;

use crate::{Result, SavedModel, model};

const PREFIX: &str = "checkpoint-";

pub(crate) struct Shelf(pub PathBuf);

impl Shelf {
    /// The oldest first.
    pub fn list(&self) -> Result<Vec<PathBuf>> {
        let numbered = |name: String| {
            Some((name.strip_prefix(PREFIX)?.parse::<u64>().ok()?, self.0.join(name)))
        };
        let mut all: Vec<_> = self.names()?.into_iter().filter_map(numbered).collect();
        all.sort();
        Ok(all.into_iter().map(|(_, path)| path).collect())
    }

    /// After any that is there, whole or not.
    pub fn next_name(&self) -> Result<String> {
        let number =
            |name: &String| name.strip_prefix(PREFIX)?.split('.').next()?.parse::<u64>().ok();
        Ok(format!(
            "{PREFIX}{:06}",
            self.names()?.iter().filter_map(number).max().unwrap_or(0).saturating_add(1)
        ))
    }

    /// Removes all but the newest `keep` and their bases. Deltas go before their bases.
    pub fn prune(&self, keep: usize) -> Result<()> {
        let (all, mut needed) = (self.list()?, Vec::new());
        let mut kept = 0;
        for path in all.iter().rev() {
            let own = path.canonicalize().cannot("read", path)?;
            // One that does not open is no checkpoint to count on.
            if kept < keep
                && let Ok(checkpoint) = SavedModel::open_checkpoint(&own)
            {
                needed.extend(checkpoint.folders().map(Path::to_owned));
                kept += 1;
            }
            if kept == keep && !needed.contains(&own) {
                model::remove(path)?;
            }
        }
        Ok(())
    }

    /// Removes what a killed run was writing or removing.
    pub fn tidy(&self) -> Result<()> {
        let is_leftover =
            |name: &String| name.strip_prefix('.').is_some_and(|name| name.starts_with(PREFIX));
        let mut leftovers =
            self.names()?.into_iter().filter(is_leftover).map(|name| self.0.join(name));
        leftovers.try_for_each(|path| fs::remove_dir_all(&path).cannot("remove", &path))
    }

    /// Takes a checkpoint off the list, and keeps its files.
    pub fn set_aside(path: &Path) -> Result<()> {
        fs::rename(path, path.with_extension("damaged")).cannot("rename", path)
    }

    fn names(&self) -> Result<Vec<String>> {
        if !self.0.is_dir() {
            return Ok(Vec::new());
        }
        let entries = fs::read_dir(&self.0)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .cannot("list", &self.0)?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }
}
