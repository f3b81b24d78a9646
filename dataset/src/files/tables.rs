//! Delta Lake, Iceberg and Hudi tables, whose folders also keep files with deleted rows.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use oxteam_base::stream::{Remote, StorageDesc, scheme_of, split_remote};
use oxteam_base::{Cancel, Error, IoContext, Result};

use super::{DataFile, delta, has_hidden_part};

#[derive(Clone, Copy, PartialEq)]
struct TableFormat {
    name: &'static str,
    /// The folder in a table's root that holds its metadata.
    folder: &'static str,
}

impl TableFormat {
    const DELTA: Self = Self { name: "Delta Lake", folder: "_delta_log" };
    const ICEBERG: Self = Self { name: "Iceberg", folder: "metadata" };
    const ALL: [Self; 3] = [Self::DELTA, Self::ICEBERG, Self { name: "Hudi", folder: ".hoodie" }];

    /// If `file` is metadata of a table in this format, returns that table's root.
    fn root_of(self, file: &Path) -> Option<&Path> {
        let folder = file.parent().filter(|folder| folder.ends_with(self.folder))?;
        let name = file.file_name()?.to_string_lossy();
        let is_metadata = self != Self::ICEBERG || name.contains(".metadata.json");
        if is_metadata { folder.parent() } else { None }
    }
}

struct LakeTable {
    format: TableFormat,
    root: PathBuf,
    metadata: Vec<PathBuf>,
    /// The files of its newest version, relative to the root, once the log has been read.
    current: Option<BTreeSet<PathBuf>>,
    warned: bool,
}

/// The tables that a dataset's files lie in.
pub(super) struct LakeTables<'a> {
    storage: &'a StorageDesc,
    cancel: &'a Cancel,
    /// Each folder that has been checked, by its [`key`], and the table whose root it is, if any.
    folders: HashMap<PathBuf, Option<LakeTable>>,
}

impl<'a> LakeTables<'a> {
    pub fn new(storage: &'a StorageDesc, cancel: &'a Cancel) -> Self {
        Self { storage, cancel, folders: HashMap::new() }
    }

    /// Finds the tables in a listing of `folder`. `is_whole` is false if only the matches of a
    /// pattern are listed. Remote calls are slow, so above the listing only likely roots are tried.
    pub fn note_remote<'p>(
        &mut self,
        folder: &Path,
        listed: impl Iterator<Item = &'p Path> + Clone,
        is_whole: bool,
    ) -> Result<()> {
        let Some(client) = Remote::of(folder, self.storage) else { return Ok(()) };
        if is_whole {
            self.note(listed.clone());
        } else {
            // A pattern may match only part of the metadata, which looks like an older version.
            let is_metadata =
                |file: &&Path| TableFormat::ALL.iter().any(|it| it.root_of(file).is_some());
            let folders = listed.clone().filter(is_metadata).filter_map(Path::parent);
            for metadata in folders.collect::<BTreeSet<_>>() {
                let found = client.list(metadata, self.cancel)?;
                self.note(found.iter().map(|(file, _)| file.as_path()));
            }
        }
        let is_inner = |name: &OsStr| name == "data" || name.as_encoded_bytes().contains(&b'=');
        let has_parquet =
            listed.into_iter().any(|file| file.extension() == Some("parquet".as_ref()));
        for root in folder.ancestors().skip(usize::from(is_whole)) {
            let below = folder.strip_prefix(root).unwrap_or(folder);
            if !has_parquet || !below.iter().all(is_inner) {
                break;
            }
            if self.folders.contains_key(&key(root)) {
                continue;
            }
            self.folders.insert(key(root), None);
            for format in TableFormat::ALL {
                // A client fails on a folder that is not there.
                let found = client.list(&root.join(format.folder), self.cancel).unwrap_or_default();
                self.note(found.iter().map(|(file, _)| file.as_path()));
            }
        }
        self.cancel.check()
    }

    /// Keeps those of an entry's `files` that are in no table, or in their table's newest version.
    /// An entry that names a single file always keeps it.
    pub fn current_files(&mut self, entry: &Path, files: Vec<DataFile>) -> Result<Vec<DataFile>> {
        let is_named = matches!(&files[..], [only] if only.path == entry);
        let mut folder = (PathBuf::new(), key(Path::new("")));
        let (mut kept, mut found) = (Vec::new(), HashMap::<PathBuf, BTreeSet<PathBuf>>::new());
        for file in files {
            if let Some(parent) = file.path.parent().filter(|parent| *parent != folder.0) {
                folder = (parent.to_owned(), key(parent));
            }
            let Some((root, within)) = self.table_of(&file, &folder.1)? else {
                kept.push(file);
                continue;
            };
            let Some(Some(table)) = self.folders.get_mut(&root) else { continue };
            if is_named {
                table.warn_of_named(&file);
                kept.push(file);
                continue;
            }
            if table.current(self.storage, self.cancel)?.contains(&within) {
                kept.push(file);
            }
            found.entry(root).or_default().insert(within);
        }
        for (root, found) in found {
            let Some(Some(LakeTable { current: Some(current), root: shown, .. })) =
                self.folders.get(&root)
            else {
                continue;
            };
            let scope = key(entry);
            let mut lost = current.difference(&found);
            if let Some(file) = lost.find(|file| root.join(file).starts_with(&scope)) {
                return Err(Error::data(format!(
                    "the Delta Lake table {} lacks {}, which its log lists; copy the table again",
                    shown.display(),
                    file.display()
                )));
            }
            if let older @ 1.. = found.difference(current).count() {
                tracing::info!(
                    "{older} file(s) of {} are not in the newest version of their Delta Lake table, and are left out",
                    entry.display()
                );
            }
        }
        Ok(kept)
    }

    /// The key of the table that holds `file`, and the file's path within that table. `folder` is
    /// the key of the file's own folder.
    fn table_of(&mut self, file: &DataFile, folder: &Path) -> Result<Option<(PathBuf, PathBuf)>> {
        let (Some(name), false) = (file.path.file_name(), file.is_stream) else { return Ok(None) };
        let path = folder.join(name);
        for root in path.ancestors().skip(1) {
            if scheme_of(&file.path).is_none() && !self.folders.contains_key(root) {
                self.look_at_local(root)?;
            }
            let within = path.strip_prefix(root).unwrap_or(&path);
            if matches!(self.folders.get(root), Some(Some(_))) && !has_hidden_part(within) {
                return Ok(Some((root.to_owned(), within.to_owned())));
            }
        }
        Ok(None)
    }

    fn look_at_local(&mut self, root: &Path) -> Result<()> {
        self.folders.insert(root.to_owned(), None);
        for format in TableFormat::ALL {
            let folder = root.join(format.folder);
            let list = || -> std::io::Result<Vec<PathBuf>> {
                fs::read_dir(&folder)?.map(|file| Ok(file?.path())).collect()
            };
            let files = match list() {
                // A folder called `metadata` may be unrelated to Iceberg, and need not be readable.
                Err(_) if format == TableFormat::ICEBERG || !folder.is_dir() => continue,
                files => files.cannot("list", &folder)?,
            };
            self.note(files.iter().map(PathBuf::as_path));
        }
        Ok(())
    }

    /// Records the tables whose metadata is among `files`. Delta's log wins over other metadata.
    fn note<'p>(&mut self, files: impl Iterator<Item = &'p Path> + Clone) {
        for format in TableFormat::ALL {
            for (file, root) in files.clone().filter_map(|file| Some((file, format.root_of(file)?)))
            {
                let table =
                    self.folders.entry(key(root)).or_default().get_or_insert_with(|| LakeTable {
                        format,
                        root: root.to_owned(),
                        metadata: Vec::new(),
                        current: None,
                        warned: false,
                    });
                if table.format == format {
                    table.metadata.push(file.to_owned());
                }
            }
        }
    }
}

impl LakeTable {
    fn current(&mut self, storage: &StorageDesc, cancel: &Cancel) -> Result<&BTreeSet<PathBuf>> {
        let (name, root) = (self.format.name, self.root.display());
        if self.format != TableFormat::DELTA {
            return Err(Error::data(format!(
                "{root} is a table of {name}, whose files also hold rows that were deleted or replaced, and oxteam does not read its metadata; export the table to a plain folder of Parquet files"
            )));
        }
        let current = match self.current.take() {
            Some(current) => current,
            None => delta::current_files(&self.metadata, storage, cancel)
                .cannot("read the Delta Lake table", &self.root)?,
        };
        Ok(self.current.insert(current))
    }

    fn warn_of_named(&mut self, file: &DataFile) {
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                "{file} is part of the {} table {}; files that are named one by one are read whole, with any rows that the table has deleted",
                self.format.name,
                self.root.display()
            );
        }
    }
}

/// Normalizes a folder's path. An HDFS client may add a port or a host, so both are dropped.
fn key(folder: &Path) -> PathBuf {
    match scheme_of(folder) {
        Some("hdfs" | "afs") => Path::new("hdfs:")
            .join(split_remote(&folder.to_string_lossy()).1.trim_start_matches('/')),
        Some(_) => folder.to_owned(),
        None => Path::new(".").join(folder).canonicalize().unwrap_or_else(|_| folder.to_owned()),
    }
}
