//! The dump folder: what a run finds there, what it clears away, and the marker that it leaves.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oxteam_base::stream::Output;
use oxteam_base::{Cancel, Error, IoContext, Result, mix64};
use serde::{Deserialize, Serialize};

use crate::parts::Found;
use crate::{DumpDesc, Ranks};

/// How much a part file holds at the end of a segment.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PartState {
    /// The file's name in the folder.
    pub name: String,
    /// Lines written, before any converter.
    pub lines: u64,
    /// The file's length.
    pub bytes: u64,
}

/// The content of `_SUCCESS-<rank>`.
#[derive(Deserialize, Serialize)]
struct Marker {
    run_id: String,
    rank: usize,
    ranks: usize,
    files: Vec<PartState>,
}

/// An open part file, and its state when the run began.
pub(crate) type OpenPart = (Output, PartState);

pub(crate) struct Folder {
    path: PathBuf,
    ranks: Ranks,
    /// Files of the dump that is being appended to, which this run does not write.
    inherited: Vec<PartState>,
}

impl Folder {
    /// Makes the folder ready and opens this rank's files, cut back to `resume` if that is given.
    /// Nothing is removed or cut until every check has passed.
    pub fn prepare(
        desc: &DumpDesc,
        path: &Path,
        ranks: Ranks,
        inputs: &[PathBuf],
        resume: Option<&[PartState]>,
        cancel: &Cancel,
    ) -> Result<(Self, Vec<OpenPart>)> {
        let names = ranks.part_names(desc).map_err(|error| error.at("dump"))?;
        fs::create_dir_all(path).cannot("create the dump folder", path)?;
        let keeps_files = desc.append || resume.is_some();
        let mut folder = Self { path: path.to_owned(), ranks, inherited: Vec::new() };
        let (markers, older) = folder.survey(desc, &names, keeps_files, cancel)?;
        refuse_to_replace_inputs(path, &older, inputs)?;

        // An append that failed is undone, or its rows would be there twice after the next.
        let undo = if desc.append { folder.read_marker(&ranks.undo_name())? } else { None };
        let cut_back = resume.map(<[PartState]>::to_vec).or(undo);
        if keeps_files {
            folder.inherited =
                cut_back.clone().or(folder.read_marker(&ranks.marker_name())?).unwrap_or_default();
        }
        let mut parts = Vec::new();
        for name in names {
            let output = Output::open(&path.join(&name), cancel)?;
            let recorded = folder.inherited.extract_if(.., |state| state.name == name).last();
            let (length, empty) = (output.length()?, PartState { name, lines: 0, bytes: 0 });
            let state = match recorded {
                _ if !keeps_files => empty,
                Some(state)
                    if state.bytes == length || (state.bytes < length && cut_back.is_some()) =>
                {
                    state
                }
                _ if resume.is_some() => {
                    let file = path.join(empty.name);
                    return Err(Error::data(format!(
                        "{} has lost lines that were dumped before; start afresh",
                        file.display()
                    )));
                }
                _ if length == 0 => empty,
                _ => folder.count_unmarked(desc, PartState { bytes: length, ..empty })?,
            };
            parts.push((output, state));
        }
        folder.inherited.retain(|state| older.contains(&state.name));

        // Markers go first, so that no kill can leave one beside changed files.
        let undoable = desc.append && resume.is_none();
        if undoable {
            folder.write_marker(
                ranks.undo_name(),
                folder.all_states(parts.iter().map(|(_, state)| state.clone()).collect()),
            )?;
        }
        let markers = markers.iter().filter(|name| !(desc.append && **name == ranks.undo_name()));
        let stale = older
            .iter()
            .filter(|name| !keeps_files && parts.iter().all(|(_, state)| state.name != **name));
        markers.chain(stale).try_for_each(|name| {
            fs::remove_file(path.join(name)).cannot("remove", &path.join(name))
        })?;
        for state in folder.inherited.iter().filter(|_| cut_back.is_some()) {
            let mut output = Output::open(&path.join(&state.name), cancel)?;
            output.cut(state.bytes.min(output.length()?))?;
        }
        parts.iter_mut().try_for_each(|(output, state)| output.cut(state.bytes))?;
        Ok((folder, parts))
    }

    /// The markers and the part files that this run takes over. It refuses to take over a file that
    /// a run is writing, that another rank has finished, or that may not be a dump at all.
    fn survey(
        &self,
        desc: &DumpDesc,
        own: &[String],
        keeps_files: bool,
        cancel: &Cancel,
    ) -> Result<(Vec<String>, Vec<String>)> {
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.path).cannot("list", &self.path)? {
            let name =
                entry.cannot("list", &self.path)?.file_name().into_string().unwrap_or_default();
            found.extend(self.ranks.classify(desc, &name).map(|kind| (kind, name)));
        }
        let named = |kind: Found| {
            found.iter().filter(move |(other, _)| *other == kind).map(|(_, name)| name.clone())
        };
        // A damaged marker vouches for nothing.
        let listed_by = |kind: Found| -> Vec<String> {
            named(kind)
                .filter_map(|marker| self.read_marker(&marker).ok()?)
                .flatten()
                .map(|state| state.name)
                .collect()
        };
        let parts: Vec<String> = named(Found::OurPart).chain(named(Found::UnknownPart)).collect();
        for part in parts
            .iter()
            .map(|name| self.path.join(name))
            .filter(|part| part.is_file() && !part.is_symlink())
        {
            Output::open(&part, cancel)?;
        }
        let refuse = |name: &str, why: &str| {
            Err(Error::config(format!("{} {why}", self.path.join(name).display())).at("dump.path"))
        };
        if let Some(name) = listed_by(Found::OtherMarker).iter().find(|name| own.contains(name)) {
            return refuse(
                name,
                "belongs to another rank; give each rank its own dump.filename, or none",
            );
        }
        let ours = listed_by(Found::OurMarker);
        if let Some(name) =
            named(Found::UnknownPart).find(|name| !keeps_files && !ours.contains(name))
        {
            return refuse(
                &name,
                "would be mistaken for part of the new dump, and no marker says that oxteam wrote it; remove it, or dump elsewhere",
            );
        }
        Ok((named(Found::OurMarker).collect(), parts))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The states of this run's files, with those that it inherited.
    pub fn all_states(&self, mut states: Vec<PartState>) -> Vec<PartState> {
        states.extend(self.inherited.iter().cloned());
        states.sort_by(|a, b| a.name.cmp(&b.name));
        states
    }

    /// Declares the dump complete, in one step.
    pub fn mark_complete(&self, files: Vec<PartState>) -> Result<()> {
        // Written as the undo record and then renamed, so that the two never stand side by side.
        self.write_marker(self.ranks.undo_name(), files)?;
        let marker = self.path.join(self.ranks.marker_name());
        fs::rename(self.path.join(self.ranks.undo_name()), &marker).cannot("write", &marker)
    }

    fn write_marker(&self, name: String, files: Vec<PartState>) -> Result<()> {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let run_id = format!("{:016x}", mix64(now ^ mix64(std::process::id().into())));
        let marker = Marker { run_id, rank: self.ranks.rank, ranks: self.ranks.size, files };
        let (draft, path) = (self.path.join(format!(".{name}.tmp")), self.path.join(name));
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all((serde_json::to_string_pretty(&marker)? + "\n").as_bytes())?;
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
                let marker = serde_json::from_slice::<Marker>(&read.cannot("read", &path)?);
                Ok(Some(
                    marker
                        .map_err(|error| Error::data(error.to_string()))
                        .cannot("read", &path)?
                        .files,
                ))
            }
        }
    }

    /// Counts the lines of a file that no marker vouches for, if it is safe to append to.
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
            let marker = self.ranks.marker_name();
            let problem = format!(
                "{} may have been cut off, as no {marker} matches it; move it away, or do not append",
                path.display()
            );
            return Err(Error::config(problem).at("dump.append"));
        }
        Ok(state)
    }
}

fn refuse_to_replace_inputs(folder: &Path, older: &[String], inputs: &[PathBuf]) -> Result<()> {
    let identity = |path: &Path| {
        path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
    };
    let doomed: Vec<_> = older.iter().filter_map(|name| identity(&folder.join(name))).collect();
    match inputs.iter().find(|input| {
        !doomed.is_empty() && identity(input).is_some_and(|file| doomed.contains(&file))
    }) {
        Some(input) => {
            let problem = format!(
                "the dump would overwrite the input {}; choose another folder",
                input.display()
            );
            Err(Error::config(problem).at("dump.path"))
        }
        None => Ok(()),
    }
}
