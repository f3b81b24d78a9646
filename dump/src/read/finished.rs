//! Checking a dump against its markers. A dump without any marker counts as finished.

use std::path::Path;

use oxteam_base::{Error, IoContext, Result};

use super::{DumpReader, name_starts_with, starting_with};
use crate::marker::{APPENDING, INCOMPLETE, Marker, SUCCESS};

/// A dump whose run has finished on every rank.
pub(crate) struct FinishedDump {
    pub reader: DumpReader,
    markers: Vec<Marker>,
}

impl FinishedDump {
    /// Opens a folder, which must have the markers of all ranks, or a single file. Either fails if
    /// a marker says that the run has not finished.
    pub fn open(path: &Path) -> Result<Self> {
        let (reader, mut markers) = (DumpReader::open(path)?, Vec::new());
        if path.is_dir() {
            check_finished(path)?;
            for file in starting_with(path, SUCCESS)? {
                let bytes = std::fs::read(&file).cannot("read", &file)?;
                markers.push(Marker::parse(&bytes).cannot("read", &file)?);
            }
        } else if name_starts_with(path, "part-") {
            check_finished(&path.with_file_name("."))?;
        }
        let ranks = markers.iter().map(|marker| marker.ranks).max().unwrap_or(0);
        match (0..ranks).find(|rank| markers.iter().all(|marker| marker.rank != *rank)) {
            Some(rank) => Err(Error::data(format!(
                "{} is a dump of {ranks} ranks, and lacks {SUCCESS}{rank:03}; that rank has failed, or its files have yet to be copied here",
                path.display()
            ))),
            None => Ok(Self { reader, markers }),
        }
    }

    /// After all lines have been read, fails if a file has both fewer lines and fewer bytes than
    /// its marker says. Compressing a file reduces only its bytes, and a converter may drop lines.
    pub fn check_lines(&self) -> Result<()> {
        let DumpReader { files, line_counts, .. } = &self.reader;
        let markers = self.markers.iter().filter(|marker| !marker.converted_later);
        for state in markers.flat_map(|marker| &marker.files) {
            let mut counted = files.iter().zip(line_counts);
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
