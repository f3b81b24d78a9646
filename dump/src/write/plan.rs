//! Which of a folder's files a new dump replaces, whether the folder is local or remote.

use std::path::Path;

use oxteam_base::stream::scheme_of;
use oxteam_base::{Error, Result};

use super::parts::{Destination, FileKind, split_piece};
use crate::desc::DumpDesc;
use crate::marker::PartState;

/// The names of the files that a run writes, and of those that it removes or continues.
pub(crate) struct FolderPlan {
    pub new_parts: Vec<String>,
    pub old_markers: Vec<String>,
    pub old_parts: Vec<String>,
}

impl FolderPlan {
    /// Plans for a folder with the files `present`. It refuses to replace a file that another rank
    /// has finished, or that may not be a dump's. `read_marker` gives `None` for a bad marker.
    pub fn new(
        desc: &DumpDesc,
        to: &Destination<'_>,
        present: Vec<String>,
        keeps_files: bool,
        read_marker: impl Fn(&str) -> Option<Vec<PartState>>,
    ) -> Result<Self> {
        let new_parts = to.ranks.part_names(desc).map_err(|error| error.at("dump"))?;
        let named = |kind: FileKind| -> Vec<String> {
            let is_of_kind = |name: &&String| to.ranks.classify(desc, name) == Some(kind);
            present.iter().filter(is_of_kind).cloned().collect()
        };
        let listed_by = |kind: FileKind| {
            named(kind).into_iter().filter_map(|marker| read_marker(&marker)).flatten()
        };
        let refuse = |name: &str, why: &str| {
            Err(Error::config(format!("{} {why}", to.path.join(name).display())).at("dump.path"))
        };
        if let Some(part) = listed_by(FileKind::OtherMarker).find(|it| new_parts.contains(&it.name))
        {
            let why = "belongs to another rank; give each rank its own dump.filename, or none";
            return refuse(&part.name, why);
        }
        // Only a remote dump has pieces, so on this machine they are a dump's only if a marker says so.
        let parts = |kind: FileKind| {
            let is_listed = |name: &str| listed_by(FileKind::OurMarker).any(|it| it.name == name);
            let mut names = named(kind);
            names.retain(|it| {
                scheme_of(to.path).is_some() || split_piece(it).0 == it || is_listed(it)
            });
            names
        };
        let unknown = parts(FileKind::UnknownPart);
        if !keeps_files && !unknown.is_empty() {
            let ours: Vec<String> = listed_by(FileKind::OurMarker).map(|part| part.name).collect();
            if let Some(name) = unknown.iter().find(|name| !ours.contains(name)) {
                let why = "would be mistaken for part of the new dump, and no marker says that oxteam wrote it; remove it, or dump elsewhere";
                return refuse(name, why);
            }
        }
        let old_parts = [parts(FileKind::OurPart), unknown].concat();
        Ok(Self { new_parts, old_markers: named(FileKind::OurMarker), old_parts })
    }
}

pub(crate) fn overwrites_input(input: &Path) -> Error {
    let problem =
        format!("the dump would overwrite the input {}; choose another folder", input.display());
    Error::config(problem).at("dump.path")
}
