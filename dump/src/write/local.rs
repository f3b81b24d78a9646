//! A local dump folder: checking and clearing an older dump, continuing one, and the markers.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oxteam_base::stream::Output;
use oxteam_base::{Cancel, Error, IoContext, Result};

use super::parts::{Destination, Ranks};
use super::plan::{FolderPlan, overwrites_input};
use crate::desc::DumpDesc;
use crate::marker::{APPENDING, INCOMPLETE, Marker, PartState, SUCCESS};

pub(crate) struct OpenPart {
    pub output: Output,
    pub state: PartState,
}

pub(crate) struct LocalFolder {
    path: PathBuf,
    ranks: Ranks,
    /// The files of an appended or resumed dump that this run keeps, but does not write to.
    inherited: Vec<PartState>,
}

impl LocalFolder {
    /// Prepares the folder and opens this rank's files, truncated to `resume` if that is given.
    /// Nothing is removed or truncated until every check has passed.
    pub fn prepare(
        desc: &DumpDesc,
        to: &Destination<'_>,
        resume: Option<&[PartState]>,
        cancel: &Cancel,
    ) -> Result<(Self, Vec<OpenPart>)> {
        let (path, ranks) = (to.path, to.ranks);
        let keeps_files = desc.append || resume.is_some();
        let plan = Self::plan(desc, to, keeps_files, cancel)?;
        fs::create_dir_all(path).cannot("create the dump folder", path)?;
        let mut folder = Self::new(to);

        // Undo a failed append, or repeating it would write its rows twice.
        let undo = if desc.append { folder.read_marker(&ranks.marker(APPENDING))? } else { None };
        let rollback = resume.map(<[PartState]>::to_vec).or(undo);
        if keeps_files {
            folder.inherited = rollback
                .clone()
                .or(folder.read_marker(&ranks.marker(SUCCESS))?)
                .unwrap_or_default();
        }
        // Opening would create the file, and on the wrong machine that would leave two of one name.
        let is_gone = |state: &&PartState| state.bytes > 0 && !path.join(&state.name).exists();
        if let Some(state) = resume.into_iter().flatten().find(is_gone) {
            return Err(has_lost_lines(&path.join(&state.name)));
        }
        let mut parts = Vec::new();
        for name in plan.new_parts {
            let output = Output::open(&path.join(&name), cancel)?;
            let recorded = folder.inherited.extract_if(.., |state| state.name == name).last();
            let (length, empty) = (output.length()?, PartState::empty(name));
            let state = match recorded {
                _ if !keeps_files => empty,
                Some(state)
                    if state.bytes == length || (state.bytes < length && rollback.is_some()) =>
                {
                    state
                }
                _ if resume.is_some() => return Err(has_lost_lines(&path.join(empty.name))),
                _ if length == 0 => empty,
                _ => folder.count_unmarked(desc, PartState { bytes: length, ..empty })?,
            };
            let tail_hash = state.hash_tail(&output)?;
            if state.tail_hash.is_some() && state.tail_hash != tail_hash {
                return Err(has_lost_lines(&path.join(state.name)));
            }
            parts.push(OpenPart { output, state: PartState { tail_hash, ..state } });
        }
        if resume.is_some() {
            folder.check_inherited(cancel)?;
        } else {
            folder.inherited.retain(|state| plan.old_parts.contains(&state.name));
        }

        // Markers change first, so that a killed run never leaves `_SUCCESS` beside changed files.
        folder.mark_incomplete()?;
        if desc.append && resume.is_none() {
            let states = folder.all_states(parts.iter().map(|part| part.state.clone()).collect());
            folder.write_marker(ranks.marker(APPENDING), &states)?;
        }
        folder.remove(plan.old_markers.iter().filter(|name| {
            **name != ranks.marker(INCOMPLETE)
                && !(desc.append && **name == ranks.marker(APPENDING))
        }))?;
        if !keeps_files {
            let is_stale = |name: &&String| parts.iter().all(|part| part.state.name != **name);
            folder.remove(plan.old_parts.iter().filter(is_stale))?;
        }
        if rollback.is_some() {
            for state in &folder.inherited {
                let mut output = Output::open(&path.join(&state.name), cancel)?;
                output.truncate(state.bytes.min(output.length()?))?;
            }
        }
        parts.iter_mut().try_for_each(|part| part.output.truncate(part.state.bytes))?;
        Ok((folder, parts))
    }

    /// Fails if an inherited file no longer starts with what the checkpoint recorded.
    fn check_inherited(&self, cancel: &Cancel) -> Result<()> {
        for state in self.inherited.iter().filter(|state| state.bytes > 0) {
            let file = self.path.join(&state.name);
            let is_short = file.metadata().map_or(0, |file| file.len()) < state.bytes;
            if is_short
                || (state.tail_hash.is_some()
                    && state.tail_hash != state.hash_tail(&Output::open(&file, cancel)?)?)
            {
                return Err(has_lost_lines(&file));
            }
        }
        Ok(())
    }

    fn remove<'a>(&self, names: impl Iterator<Item = &'a String>) -> Result<()> {
        let mut files = names.map(|name| self.path.join(name));
        files.try_for_each(|file| fs::remove_file(&file).cannot("remove", &file))
    }

    fn new(to: &Destination<'_>) -> Self {
        Self { path: to.path.to_owned(), ranks: to.ranks, inherited: Vec::new() }
    }

    /// Removes the files that a run to `to` would replace, except those to `keep`. The folder is
    /// marked as incomplete in the name of the rank `own`.
    pub fn clear(
        desc: &DumpDesc,
        to: &Destination<'_>,
        own: Ranks,
        keep: &[PartState],
        cancel: &Cancel,
    ) -> Result<()> {
        let plan = Self::plan(desc, to, !keep.is_empty(), cancel)?;
        let folder = Self { ranks: own, ..Self::new(to) };
        if !plan.old_parts.is_empty() {
            folder.mark_incomplete()?;
        }
        folder.remove(plan.old_markers.iter().filter(|name| **name != own.marker(INCOMPLETE)))?;
        folder.remove(plan.old_parts.iter().filter(|name| keep.iter().all(|it| it.name != **name)))
    }

    /// Finds what a run would replace, and changes nothing. It fails if that includes an input, or
    /// a file that another run is writing.
    pub fn plan(
        desc: &DumpDesc,
        to: &Destination<'_>,
        keeps_files: bool,
        cancel: &Cancel,
    ) -> Result<FolderPlan> {
        let mut present = Vec::new();
        if to.path.is_dir() {
            for entry in fs::read_dir(to.path).cannot("list", to.path)? {
                present.extend(entry.cannot("list", to.path)?.file_name().into_string());
            }
        }
        let read_marker = |name: &str| Self::new(to).read_marker(name).ok()?;
        let plan = FolderPlan::new(desc, to, present, keeps_files, read_marker)?;
        let older: Vec<PathBuf> = plan.old_parts.iter().map(|name| to.path.join(name)).collect();
        let identity = |path: &Path| {
            path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
        };
        let replaced: Vec<_> = older.iter().filter_map(|part| identity(part)).collect();
        let is_replaced = |input: &&&Path| {
            !replaced.is_empty() && identity(input).is_some_and(|file| replaced.contains(&file))
        };
        if let Some(input) = to.inputs.iter().find(is_replaced) {
            return Err(overwrites_input(input));
        }
        for part in older.iter().filter(|part| part.is_file() && !part.is_symlink()) {
            // This fails if another run has locked the file.
            Output::open(part, cancel)?;
        }
        Ok(plan)
    }

    /// The states of this run's files, with those that it inherited.
    pub fn all_states(&self, mut states: Vec<PartState>) -> Vec<PartState> {
        states.extend(self.inherited.iter().cloned());
        states.sort_by(|a, b| a.name.cmp(&b.name));
        states
    }

    /// Without this marker, a failed run's files would pass for a dump that has no markers.
    fn mark_incomplete(&self) -> Result<()> {
        let path = self.path.join(self.ranks.marker(INCOMPLETE));
        File::create(&path).map(drop).cannot("create", &path)
    }

    /// Writes `_SUCCESS` atomically.
    pub fn mark_complete(&self, files: &[PartState]) -> Result<()> {
        // It is written as `_APPENDING` and then renamed, so that the two never exist together.
        self.write_marker(self.ranks.marker(APPENDING), files)?;
        let incomplete = self.path.join(self.ranks.marker(INCOMPLETE));
        match fs::remove_file(&incomplete) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.cannot("remove", &incomplete)?,
        }
        let marker = self.path.join(self.ranks.marker(SUCCESS));
        fs::rename(self.path.join(self.ranks.marker(APPENDING)), &marker).cannot("write", &marker)
    }

    fn write_marker(&self, name: String, files: &[PartState]) -> Result<()> {
        let (draft, path) = (self.path.join(format!(".{name}.tmp")), self.path.join(name));
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(self.ranks.marker_json(files, false)?.as_bytes())?;
            file.sync_data()?;
            fs::rename(&draft, &path)
        };
        write().cannot("write", &path)
    }

    fn read_marker(&self, name: &str) -> Result<Option<Vec<PartState>>> {
        let path = self.path.join(name);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => {
                Ok(Some(Marker::parse(&read.cannot("read", &path)?).cannot("read", &path)?.files))
            }
        }
    }

    /// Counts the lines of a file that matches no marker. Appending to it is safe only if it is
    /// plain text that ends with a whole line.
    fn count_unmarked(&self, desc: &DumpDesc, mut state: PartState) -> Result<PartState> {
        let path = self.path.join(&state.name);
        let mut file = BufReader::new(File::open(&path).cannot("read", &path)?);
        let mut whole = false;
        while desc.converter.is_none()
            && let bytes @ [.., last] = file.fill_buf().cannot("read", &path)?
        {
            state.lines += memchr::memchr_iter(b'\n', bytes).count() as u64;
            whole = *last == b'\n';
            let count = bytes.len();
            file.consume(count);
        }
        if !whole {
            let marker = self.ranks.marker(SUCCESS);
            let problem = format!(
                "{} may have been cut off, as no {marker} matches it; move it away, or do not append",
                path.display()
            );
            return Err(Error::config(problem).at("dump.append"));
        }
        Ok(state)
    }
}

pub(super) fn has_lost_lines(file: &Path) -> Error {
    Error::data(format!(
        "{} has lost lines that were dumped before the checkpoint, or another run has written it; restore it (from the machine that wrote it, if the folder is not shared), or start a new run with trainer.init_from and another trainer.output",
        file.display()
    ))
}
