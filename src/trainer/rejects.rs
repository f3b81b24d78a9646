//! The files that skipped bad rows are written to, one for each rank.

use std::path::{Path, PathBuf};

use oxteam_base::Result;
use oxteam_dataset::Rejects;
use oxteam_dump::Ranks;

use super::Datasets;
use crate::config::TrainerDesc;

/// Where this rank writes its bad rows. Ranks that would share a file add their number to its name.
/// `output` is the local folder that stands for `trainer.output`.
pub(super) fn rejects_path(
    desc: &TrainerDesc,
    output: Option<&Path>,
    ranks: Ranks,
) -> Option<PathBuf> {
    let given = desc.dataset.rejects.clone();
    let is_shared = ranks.size > 1 && (given.is_none() || ranks.job.is_some());
    let path = given.or_else(|| Some(output?.join("rejects.tsv")))?;
    if !is_shared || path.metadata().is_ok_and(|file| !file.is_file()) {
        return Some(path);
    }
    let mut name = path.file_stem()?.to_owned();
    name.push(format!("-{:03}", ranks.rank));
    name.extend(path.extension().into_iter().flat_map(|extension| [".".as_ref(), extension]));
    Some(path.with_file_name(name))
}

/// Readies the files for a run. A resumed run cuts them back to its checkpoint's `lengths`. Rank 0
/// also cuts back or removes the files of an earlier run that had another number of ranks.
pub(super) fn open_rejects(
    datasets: &Datasets,
    (desc, output): (&TrainerDesc, Option<&Path>),
    ranks: Ranks,
    lengths: Option<&[(String, u64)]>,
) -> Result<()> {
    let Some(own) = &datasets.rejects else { return Ok(()) };
    let length = |file: &Rejects| {
        let saved = lengths.unwrap_or_default().iter().find(|(name, _)| *name == file.name());
        saved.map_or(0, |(_, length)| *length)
    };
    if lengths.is_some() {
        own.resume(length(own))?;
    }
    if ranks.rank > 0 || desc.trainer.mpi_size.is_some() {
        return Ok(());
    }
    let folder = own.path().parent().filter(|folder| *folder != Path::new(""));
    for entry in folder.unwrap_or(Path::new(".")).read_dir().into_iter().flatten().flatten() {
        let path = own.path().with_file_name(entry.file_name());
        if is_stale(&path, desc, output, ranks.size) && !datasets.inputs().contains(&path.as_path())
        {
            let file = Rejects::new(path);
            // This fails on a file that does not hold rejected rows, which is not ours to touch.
            let _ = file.resume(length(&file));
        }
    }
    Ok(())
}

/// Whether only a job of another size than `ranks` would write its bad rows to `path`.
fn is_stale(path: &Path, desc: &TrainerDesc, output: Option<&Path>, ranks: usize) -> bool {
    let is_path_of = |rank, size| {
        rejects_path(desc, output, Ranks { rank, size, job: Some(0) }).as_deref() == Some(path)
    };
    match path.file_stem().and_then(|stem| stem.to_str()?.rsplit_once('-')?.1.parse().ok()) {
        Some(rank) if is_path_of(rank, 2) => rank >= ranks || ranks == 1,
        _ => ranks > 1 && is_path_of(0, 1),
    }
}
