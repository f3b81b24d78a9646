//! A remote dump folder, whose files can be neither appended to nor truncated. So a part file
//! ends at each checkpoint, and goes on in a new piece. A resumed run removes the later pieces.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use oxteam_base::config::require;
use oxteam_base::stream::{Input, Output, Remote, split_remote};
use oxteam_base::{Cancel, IoContext, Result};
use parking_lot::Mutex;

use super::local::{OpenPart, has_lost_lines};
use super::parts::{Destination, Ranks, next_piece, split_piece};
use super::plan::{FolderPlan, overwrites_input};
use super::start;
use crate::desc::DumpDesc;
use crate::marker::{INCOMPLETE, Marker, PartState, SUCCESS};

pub(crate) struct RemoteFolder {
    path: PathBuf,
    ranks: Ranks,
    client: Remote,
    desc: DumpDesc,
    /// The pieces that this run has written or has inherited.
    ended: Mutex<Vec<PartState>>,
    cancel: Cancel,
}

impl RemoteFolder {
    /// `None` for a local folder.
    pub fn of(desc: &DumpDesc, to: &Destination<'_>, cancel: &Cancel) -> Result<Option<Self>> {
        let Some(client) = Remote::of(to.path, to.storage) else { return Ok(None) };
        client.check_writable().map_err(|error| error.at("dump.path"))?;
        let problem = "a failed append could not be undone on another system; dump to a new folder";
        require(!desc.append, "dump.append", problem)?;
        let (path, desc, ended) = (to.path.to_owned(), desc.clone(), Mutex::default());
        Ok(Some(Self { path, ranks: to.ranks, client, desc, ended, cancel: cancel.clone() }))
    }

    /// Removes the older dump, or what came after the checkpoint, and opens this rank's files.
    pub fn prepare(
        &self,
        desc: &DumpDesc,
        to: &Destination<'_>,
        resume: Option<&[PartState]>,
    ) -> Result<Vec<OpenPart>> {
        let (mut plan, kept) = self.plan(desc, to, resume.unwrap_or_default())?;
        // A job's first rank has cleared the folder, and another rank may keep files of this one's name.
        if resume.is_some() && self.ranks.job.is_some() {
            plan.old_parts.clear();
        }
        self.remove_older(&plan, &kept)?;
        self.put(&self.ranks.marker(INCOMPLETE), "")?;
        let open = |name: String| {
            let pieces = kept.iter().map(|it| &*it.name).filter(|it| split_piece(it).0 == name);
            self.open(pieces.max_by_key(|it| split_piece(it).1).map_or(name.clone(), next_piece))
        };
        let parts = plan.new_parts.into_iter().map(open).collect();
        *self.ended.lock() = kept;
        parts
    }

    /// Removes the older dump, except the files to `keep`.
    pub fn clear(&self, desc: &DumpDesc, to: &Destination<'_>, keep: &[PartState]) -> Result<()> {
        let (plan, kept) = self.plan(desc, to, keep)?;
        self.remove_older(&plan, &kept)
    }

    /// Also returns the files to `keep` that are there. It fails if lines of them are not.
    fn plan(
        &self,
        desc: &DumpDesc,
        to: &Destination<'_>,
        keep: &[PartState],
    ) -> Result<(FolderPlan, Vec<PartState>)> {
        let Self { path, client, cancel, .. } = self;
        client.create_folder(path, cancel).cannot("create the dump folder", path)?;
        let listed = client.list(path, cancel)?.into_iter();
        let sizes: BTreeMap<String, Option<u64>> =
            listed.filter_map(|(file, size)| Some((self.name_of(&file)?, size))).collect();
        let mut kept = Vec::new();
        for state in keep {
            match sizes.get(&state.name) {
                None if state.lines == 0 => {}
                Some(size) if self.converts() || size.is_none_or(|it| it == state.bytes) => {
                    kept.push(state.clone())
                }
                _ => return Err(has_lost_lines(&path.join(&state.name))),
            }
        }
        let read_marker = |name: &str| {
            let mut bytes = Vec::new();
            Input::remote(&path.join(name), client, cancel).ok()?.read_to_end(&mut bytes).ok()?;
            Some(Marker::parse(&bytes).ok()?.files)
        };
        let present = sizes.into_keys().collect();
        let plan = FolderPlan::new(desc, to, present, !keep.is_empty(), read_marker)?;
        let is_replaced = |input: &&&Path| {
            self.may_be_here(input)
                && self.name_of(input).is_some_and(|it| plan.old_parts.contains(&it))
        };
        match to.inputs.iter().find(is_replaced) {
            Some(input) => Err(overwrites_input(input)),
            None => Ok((plan, kept)),
        }
    }

    fn remove_older(&self, plan: &FolderPlan, kept: &[PartState]) -> Result<()> {
        let kept = BTreeSet::from_iter(kept.iter().map(|state| &state.name));
        let parts = plan.old_parts.iter().filter(|name| !kept.contains(name));
        // Markers are removed first, so that a killed run never leaves one beside changed files.
        let mut files = plan.old_markers.iter().chain(parts).map(|name| self.path.join(name));
        files.try_for_each(|file| self.client.remove(&file, &self.cancel).cannot("remove", &file))
    }

    fn open(&self, name: String) -> Result<OpenPart> {
        let output = Output::remote(&self.path.join(&name), &self.client, &self.cancel)?;
        Ok(OpenPart { output, state: PartState::empty(name) })
    }

    /// After the end of a segment, moves on to the file's next piece, unless this one was never made.
    pub fn end_piece(&self, part: &mut OpenPart) -> Result<()> {
        if part.output.has_begun() {
            let next = self.open(next_piece(&part.state.name))?;
            self.ended.lock().push(std::mem::replace(part, next).state);
            start(part, &self.desc)?;
        }
        Ok(())
    }

    /// The pieces that are whole.
    pub fn states(&self) -> Vec<PartState> {
        let mut states = self.ended.lock().clone();
        states.sort_by(|a, b| split_piece(&a.name).cmp(&split_piece(&b.name)));
        states
    }

    fn converts(&self) -> bool {
        self.desc.converter.is_some()
    }

    pub fn mark_complete(&self, files: &[PartState]) -> Result<()> {
        self.put(&self.ranks.marker(SUCCESS), &self.ranks.marker_json(files, self.converts())?)?;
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
