//! Checking a dump against its markers. A dump without any marker counts as finished.

use std::path::Path;

use oxteam_base::{Error, IoContext, Result};

use super::{DumpReader, name_starts_with, starting_with};
use crate::marker::{APPENDING, INCOMPLETE, SUCCESS};

impl DumpReader {
    /// Opens a folder, which must have the markers of all ranks, or a single file. Either fails if
    /// a marker says that the run has not finished.
    pub(crate) fn open_finished(path: &Path) -> Result<Self> {
        let reader = Self::open(path)?;
        if path.is_dir() {
            check_finished(path)?;
        } else if name_starts_with(path, "part-") {
            check_finished(&path.with_file_name("."))?;
        }
        let markers: Vec<_> = reader.markers.iter().cloned().collect::<Result<_>>()?;
        let ranks = markers.iter().map(|marker| marker.ranks).max().unwrap_or(0);
        match (0..ranks).find(|rank| markers.iter().all(|marker| marker.rank != *rank)) {
            Some(rank) => Err(Error::data(format!(
                "{} is a dump of {ranks} ranks, and lacks {SUCCESS}{rank:03}; that rank has failed, or its files have yet to be copied here",
                path.display()
            ))),
            None => Ok(reader),
        }
    }

    /// After all lines have been read, fails if a file has both fewer lines and fewer bytes than
    /// its marker says. Compressing a file reduces only its bytes, and a converter may drop lines.
    pub(crate) fn check_lines(&self) -> Result<()> {
        let markers = self.markers.iter().flatten().filter(|marker| !marker.converted_later);
        for state in markers.flat_map(|marker| &marker.files) {
            let mut counted = self.files.iter().zip(&self.line_counts);
            if let Some((file, lines)) = counted.find(|(file, _)| file.ends_with(&state.name))
                && *lines < state.lines
                && file.metadata().cannot("read", file)?.len() < state.bytes
            {
                return Err(Error::data(format!(
                    "{} has {lines} lines, and had {} when its marker was written; copy or dump it again",
                    file.display(),
                    state.lines
                )));
            }
        }
        Ok(())
    }
}

fn check_finished(folder: &Path) -> Result<()> {
    for kind in [INCOMPLETE, APPENDING] {
        if let Some(marker) = starting_with(folder, kind)?.first() {
            return Err(Error::data(format!(
                "the dump is incomplete: {} says that its run has failed or is still going; let a run finish it",
                marker.display()
            )));
        }
    }
    Ok(())
}
