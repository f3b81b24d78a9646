//! A remote dump folder, whose files can be neither appended to nor truncated.

use std::io::Read;
use std::path::{Path, PathBuf};

use oxteam_base::config::require;
use oxteam_base::stream::{Input, Output, Remote, split_remote};
use oxteam_base::{Cancel, IoContext, Result};

use super::local::OpenPart;
use super::parts::{Destination, Ranks};
use super::plan::{FolderPlan, overwrites_input};
use crate::desc::DumpDesc;
use crate::marker::{INCOMPLETE, Marker, PartState, SUCCESS};

pub(crate) struct RemoteFolder {
    path: PathBuf,
    ranks: Ranks,
    client: Remote,
    converts: bool,
    cancel: Cancel,
}

impl RemoteFolder {
    /// `None` for a local folder.
    pub fn of(desc: &DumpDesc, to: &Destination<'_>, cancel: &Cancel) -> Result<Option<Self>> {
        let Some(client) = Remote::of(to.path, to.storage) else { return Ok(None) };
        client.check_writable().map_err(|error| error.at("dump.path"))?;
        let problem = "a failed append could not be undone on another system; dump to a new folder";
        require(!desc.append, "dump.append", problem)?;
        let (path, converts) = (to.path.to_owned(), desc.converter.is_some());
        Ok(Some(Self { path, ranks: to.ranks, client, converts, cancel: cancel.clone() }))
    }

    /// Removes the older dump, and opens this rank's files.
    pub fn prepare(
        &self,
        desc: &DumpDesc,
        to: &Destination<'_>,
        resume: Option<&[PartState]>,
    ) -> Result<Vec<OpenPart>> {
        let Self { path, client, cancel, .. } = self;
        let problem = "a dump on another system cannot be cut back, and so cannot be resumed";
        require(resume.is_none(), "dump.path", problem)?;
        let open = |name: String| {
            let output = Output::remote(&path.join(&name), client, cancel)?;
            Ok(OpenPart { output, state: PartState::empty(name) })
        };
        let own = self.clear(desc, to)?;
        self.put(&self.ranks.marker(INCOMPLETE), "")?;
        own.into_iter().map(open).collect()
    }

    /// Removes the older dump, and returns the names of the files that this rank will write.
    pub fn clear(&self, desc: &DumpDesc, to: &Destination<'_>) -> Result<Vec<String>> {
        let Self { path, client, cancel, .. } = self;
        client.create_folder(path, cancel).cannot("create the dump folder", path)?;
        let present =
            client.list(path, cancel)?.iter().filter_map(|(file, _)| self.name_of(file)).collect();
        let read_marker = |name: &str| {
            let mut bytes = Vec::new();
            Input::open(&path.join(name), to.storage, cancel).ok()?.read_to_end(&mut bytes).ok()?;
            Some(Marker::parse(&bytes).ok()?.files)
        };
        let plan = FolderPlan::new(desc, to, present, false, read_marker)?;
        let is_replaced = |input: &&&Path| {
            self.may_be_here(input)
                && self.name_of(input).is_some_and(|it| plan.old_parts.contains(&it))
        };
        if let Some(input) = to.inputs.iter().find(is_replaced) {
            return Err(overwrites_input(input));
        }
        // Markers are removed first, so that a killed run never leaves one beside changed files.
        for file in plan.old_markers.iter().chain(&plan.old_parts).map(|name| path.join(name)) {
            client.remove(&file, cancel).cannot("remove", &file)?;
        }
        Ok(plan.new_parts)
    }

    pub fn mark_complete(&self, files: &[PartState]) -> Result<()> {
        self.put(&self.ranks.marker(SUCCESS), &self.ranks.marker_json(files, self.converts)?)?;
        let incomplete = self.path.join(self.ranks.marker(INCOMPLETE));
        self.client.remove(&incomplete, &self.cancel).cannot("remove", &incomplete)
    }

    fn put(&self, name: &str, text: &str) -> Result<()> {
        let mut output = Output::remote(&self.path.join(name), &self.client, &self.cancel)?;
        output.write(text.as_bytes())?;
        output.end_segment()
    }

    /// The name of a file that is directly in the folder. A client may make the folder absolute.
    fn name_of(&self, file: &Path) -> Option<String> {
        let below_host = |path: &Path| PathBuf::from(split_remote(&path.to_string_lossy()).1);
        let file = below_host(file);
        let name = file.file_name()?.to_str()?.to_owned();
        file.parent()?.ends_with(below_host(&self.path)).then_some(name)
    }

    /// Whether `file` may be on the folder's host. A path that names no host may be on any.
    fn may_be_here(&self, file: &Path) -> bool {
        let (file, folder) = (file.to_string_lossy(), self.path.to_string_lossy());
        let (theirs, ours) = (split_remote(&file).0, split_remote(&folder).0);
        !theirs.is_empty() && (theirs.starts_with(ours) || ours.starts_with(theirs))
    }
}
