//! The dump folder: what a run finds there, what it clears away, and the marker that it leaves.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oxteam_base::stream::Output;
use oxteam_base::{Cancel, Error, IoContext, Result, mix64};
use serde::{Deserialize, Serialize};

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
        let mut older = Vec::new();
        for entry in fs::read_dir(path).cannot("list", path)? {
            let name = entry.cannot("list", path)?.file_name();
            older.extend(name.into_string().ok().filter(|name| ranks.replaces(desc, name)));
        }
        refuse_to_replace_inputs(path, &older, inputs)?;

        let mut folder = Self { path: path.to_owned(), ranks, inherited: Vec::new() };
        let keeps_files = desc.append || resume.is_some();
        if keeps_files {
            folder.inherited =
                resume.map_or_else(|| folder.read_marker(), |states| Ok(states.to_vec()))?;
        }
        let mut parts = Vec::new();
        for name in names {
            let output = Output::open(&path.join(&name), cancel)?;
            let recorded = folder.inherited.extract_if(.., |state| state.name == name).last();
            let (length, empty) = (output.length()?, PartState { name, lines: 0, bytes: 0 });
            let state = match (resume, recorded) {
                _ if !keeps_files => empty,
                (Some(_), Some(state)) if state.bytes <= length => state,
                (Some(_), _) => {
                    let file = path.join(empty.name);
                    return Err(Error::data(format!(
                        "{} has lost lines that were dumped before; start afresh",
                        file.display()
                    )));
                }
                (None, Some(state)) if state.bytes == length => state,
                (None, _) if length == 0 => empty,
                (None, _) => folder.count_unmarked(desc, PartState { bytes: length, ..empty })?,
            };
            parts.push((output, state));
        }
        folder.inherited.retain(|state| path.join(&state.name).exists());

        // Markers go first, so that no kill can leave one beside changed files.
        older.sort_by_key(|name| name.starts_with("part-"));
        for name in older {
            let stays = name.starts_with("part-")
                && (keeps_files || parts.iter().any(|(_, state)| state.name == name));
            if !stays {
                fs::remove_file(path.join(&name)).cannot("remove", &path.join(&name))?;
            }
        }
        parts.iter_mut().try_for_each(|(output, state)| output.cut(state.bytes))?;
        Ok((folder, parts))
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
    pub fn write_marker(&self, files: Vec<PartState>) -> Result<()> {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let run_id = format!("{:016x}", mix64(now ^ mix64(std::process::id().into())));
        let marker = Marker { run_id, rank: self.ranks.rank, ranks: self.ranks.size, files };
        let name = self.ranks.marker_name();
        let (draft, path) = (self.path.join(format!(".{name}.tmp")), self.path.join(name));
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all((serde_json::to_string_pretty(&marker)? + "\n").as_bytes())?;
            file.sync_data()?;
            fs::rename(&draft, &path)
        };
        write().cannot("write", &path)
    }

    fn read_marker(&self) -> Result<Vec<PartState>> {
        let path = self.path.join(self.ranks.marker_name());
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            read => {
                let marker = serde_json::from_slice::<Marker>(&read.cannot("read", &path)?);
                Ok(marker
                    .map_err(|error| Error::data(error.to_string()))
                    .cannot("read", &path)?
                    .files)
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
