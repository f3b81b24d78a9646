//! Removing the dumps and the bad rows of periods that are old, or were set aside.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use oxteam_base::Result;
use oxteam_dump::{Destination, FolderClaim};

use super::{Follower, PeriodReport};
use crate::store::{Client, remove_leftover};
use crate::trainer::RunContext;

/// The folder of bad rows in the output folder.
pub(super) const REJECTS: &str = "rejects";

impl Follower {
    /// After the run's first period, only the one that the `latest` has pushed out can be left.
    pub(super) fn remove_old_dumps(&mut self, latest: &PeriodReport) -> Result<()> {
        let has_swept = std::mem::replace(&mut self.has_swept, true);
        let most = if has_swept { usize::from(latest.is_trained()) } else { usize::MAX };
        let trained = self.state.periods.iter().rev().filter(|it| it.report.is_trained());
        let old = trained.skip(self.section.keep_dumps.unwrap_or(usize::MAX)).take(most);
        self.remove_outputs_of(&Vec::from_iter(old.map(|it| &*it.report.period)))
    }

    /// All ranks call it together. The run does not depend on a removal, so its failure is a warning.
    pub(super) fn remove_outputs_of(&self, periods: &[&str]) -> Result<()> {
        let context = RunContext::new(&self.trainer);
        // Bad rows that are to stay have been uploaded.
        context.mirror.iter().for_each(|mirror| mirror.forget(REJECTS));
        if periods.is_empty() {
            return Ok(());
        }
        let mut claims = Vec::new();
        for root in self.dump_root().into_iter().chain(self.final_rejects_root()) {
            let removed = match context.storage.client(&root) {
                Some(_) if !context.dist.is_rank_zero() => Ok(()),
                Some(client) => remove_remote(&root, periods, &client),
                None => remove_local(&root, periods, &context).map(|claim| claims.extend(claim)),
            };
            removed.unwrap_or_else(|error| tracing::warn!("{error}; old dumps stay for now"));
        }
        // The claims are held until all ranks have tried for them.
        context.all_gather("the removal of old dumps", &()).map(drop)
    }
}

/// Any of the ranks may share `root`, so the one that gets the claim does it.
fn remove_local(
    root: &Path,
    periods: &[&str],
    context: &RunContext,
) -> Result<Option<FolderClaim>> {
    let present = Vec::from_iter(periods.iter().filter(|period| root.join(period).is_dir()));
    if present.is_empty() {
        return Ok(None);
    }
    let (ranks, storage) = (context.dist.file_ranks, &context.desc.storage);
    let (to, has_peers) =
        (Destination { path: root, ranks, storage, inputs: &[] }, context.dist.comm.has_peers());
    let claim = if has_peers { FolderClaim::try_new(&to)? } else { None };
    if has_peers && claim.is_none() {
        return Ok(None);
    }
    for period in present {
        remove_leftover(&root.join(period));
        let above = Path::new(period).ancestors().skip(1);
        let above = above.take_while(|folder| !folder.as_os_str().is_empty());
        above.for_each(|folder| _ = fs::remove_dir(root.join(folder)));
    }
    Ok(claim)
}

/// One listing finds the files, however many periods there are.
fn remove_remote(root: &Path, periods: &[&str], client: &Client) -> Result<()> {
    if let [only] = periods {
        let folder = root.join(only);
        return client.remove_all(&folder, client.list(&folder)?.files());
    }
    let (periods, files) =
        (HashSet::<&Path>::from_iter(periods.iter().map(Path::new)), client.list(root)?);
    let is_old = |file: &&str| Path::new(file).ancestors().any(|it| periods.contains(it));
    client.remove_all(root, files.files().filter(is_old))
}
