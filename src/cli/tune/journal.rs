//! `trials.jsonl`: a line that says what is searched, and then one for each trial that has ended.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use oxteam::{Error, Result};
use oxteam_base::IoContext;
use oxteam_base::stream::try_lock;
use serde::Serialize;
use serde_json::{Value, json};

use super::search::Trial;

const VERSION: u64 = 1;

pub struct Journal {
    /// Locked, which keeps other searches out of the folder.
    file: File,
    path: PathBuf,
    pub trials: Vec<Trial>,
}

impl Journal {
    pub fn open(folder: &Path, search: &Value, resume: bool, overwrite: bool) -> Result<Self> {
        fs::create_dir_all(folder).cannot("create", folder)?;
        let (path, shown, mut text) =
            (folder.join("trials.jsonl"), folder.display(), String::new());
        let file = File::options().read(true).append(true).create(true).open(&path);
        let mut file = file.cannot("open", &path)?;
        if !try_lock(&file) {
            return Err(Error::config(format!("another search is using {shown}")));
        }
        file.read_to_string(&mut text).cannot("read", &path)?;
        // A kill may have cut the last line short.
        let whole = &text[..text.rfind('\n').map_or(0, |end| end + 1)];
        let (first, mut lines) = (json!({ "version": VERSION, "search": search }), whole.lines());
        let (is_same, count) = (lines.next() == Some(&first.to_string()), lines.clone().count());
        let mut journal = Self { file, path, trials: Vec::new() };
        if count == 0 || overwrite {
            for number in 1..=count + 1 {
                let trial = journal.folder_of(number);
                if trial.exists() {
                    fs::remove_dir_all(&trial).cannot("remove", &trial)?;
                }
            }
            journal.file.set_len(0).cannot("write", &journal.path)?;
            return journal.append(&first).map(|()| journal);
        }
        let stored = whole.lines().next().and_then(|line| serde_json::from_str::<Value>(line).ok());
        if stored.is_some_and(|first| first["version"].as_u64() > Some(VERSION)) {
            return Err(Error::config(format!(
                "{shown} has a search by a newer oxteam; upgrade oxteam, or choose another folder"
            )));
        }
        if !(resume && is_same) {
            let problem = match resume {
                true => "a search with another config, space, metric or data; go back to those",
                false => "an earlier search; go on with --resume",
            };
            return Err(Error::config(format!(
                "{shown} has {problem}, or replace it with --overwrite"
            )));
        }
        let trials = lines.map(|line| serde_json::from_str(line).map_err(Error::other));
        journal.trials = trials.collect::<Result<_>>().cannot("read", &journal.path)?;
        journal.file.set_len(whole.len() as u64).cannot("write", &journal.path).map(|()| journal)
    }

    pub fn folder_of(&self, trial: usize) -> PathBuf {
        self.path.with_file_name(format!("trial-{trial:03}"))
    }

    pub fn push(&mut self, trial: Trial) -> Result<()> {
        self.append(&trial).map(|()| self.trials.push(trial))
    }

    fn append(&mut self, entry: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(entry).map_err(Error::other)? + "\n";
        self.file.write_all(line.as_bytes()).cannot("write", &self.path)
    }
}
