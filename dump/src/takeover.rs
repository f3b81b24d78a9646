//! Which of a folder's files a new dump takes over.

use std::path::Path;

use oxteam_base::{Error, Result};

use crate::parts::Found;
use crate::{Destination, DumpDesc, PartState};

/// File names in the folder.
pub(crate) struct Takeover {
    /// The files that the run will write.
    pub own: Vec<String>,
    pub markers: Vec<String>,
    /// The part files of an older dump.
    pub older: Vec<String>,
}

impl Takeover {
    /// Refuses a file that another rank has finished, or that may not be a dump at all.
    /// `read_marker` gives nothing for a damaged marker, which vouches for nothing.
    pub fn plan(
        desc: &DumpDesc,
        to: &Destination<'_>,
        present: Vec<String>,
        keeps_files: bool,
        read_marker: impl Fn(&str) -> Option<Vec<PartState>>,
    ) -> Result<Self> {
        let own = to.ranks.part_names(desc).map_err(|error| error.at("dump"))?;
        let named = |kind: Found| {
            present.iter().filter(move |name| to.ranks.classify(desc, name) == Some(kind))
        };
        let listed_by = |kind: Found| -> Vec<String> {
            named(kind)
                .filter_map(|marker| read_marker(marker))
                .flatten()
                .map(|state| state.name)
                .collect()
        };
        let refuse = |name: &str, why: &str| {
            Err(Error::config(format!("{} {why}", to.path.join(name).display())).at("dump.path"))
        };
        if let Some(name) = listed_by(Found::OtherMarker).iter().find(|name| own.contains(name)) {
            return refuse(
                name,
                "belongs to another rank; give each rank its own dump.filename, or none",
            );
        }
        let mut unknown = named(Found::UnknownPart).filter(|_| !keeps_files).peekable();
        let ours = unknown.peek().map(|_| listed_by(Found::OurMarker)).unwrap_or_default();
        if let Some(name) = unknown.find(|name| !ours.contains(name)) {
            return refuse(
                name,
                "would be mistaken for part of the new dump, and no marker says that oxteam wrote it; remove it, or dump elsewhere",
            );
        }
        let older = named(Found::OurPart).chain(named(Found::UnknownPart)).cloned().collect();
        Ok(Self { own, markers: named(Found::OurMarker).cloned().collect(), older })
    }
}

pub(crate) fn overwrites_input(input: &Path) -> Error {
    let problem =
        format!("the dump would overwrite the input {}; choose another folder", input.display());
    Error::config(problem).at("dump.path")
}
