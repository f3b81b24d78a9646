//! The folder of published versions: what it holds, and how it is pruned and rolled back.
//!
//! A version has a folder `version-N.delta` with what has changed since its base, a folder
//! `version-N.full` with the whole model, or both. Nothing points to the current version: it is the
//! newest that is whole, so a copy of the folder that is under way is never wrong, only old.

mod delta;
mod open;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oxteam_base::stream::StorageDesc;
use oxteam_base::{Error, ErrorKind, IoContext, Result};
use serde::{Deserialize, Serialize};

pub(crate) use self::delta::Delta;
pub(crate) use self::open::Update;
use super::checkpoint_metadata::read_text;
use super::folder::names_in;
use super::format::{
    FORMAT_VERSION, Manifest, ShardFile, VERSION, check_version, to_json, too_new,
};
use super::{Storage, open_remote};
use crate::config::RowType;

const PREFIX: &str = "version-";
pub(super) const ROLLBACK: &str = "rollback.json";

/// What identifies a version, and says where it has come from.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Version {
    pub number: u64,
    /// A random number, since another run's versions have the same numbers.
    pub id: u64,
    /// Seconds since 1970.
    pub time: f64,
    /// The last period that it was trained on.
    pub period: String,
    pub rows: RowType,
    /// A hash of all that a delta does not hold: the model's description and its side tables.
    pub layout: u64,
}

/// A `version.json`.
#[derive(Clone, Deserialize, Serialize)]
struct VersionFile {
    version: Version,
    /// In a delta, the number and the id of the version that has the other rows.
    base: Option<(u64, u64)>,
    shards: Vec<ShardFile>,
}

/// A `rollback.json`.
#[derive(Deserialize, Serialize)]
struct Rollback {
    format_version: u32,
    version: u64,
}

/// One of a version's two folders. A full one sorts after the delta.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Part {
    number: u64,
    is_full: bool,
}

impl Part {
    fn name(self) -> String {
        format!("{PREFIX}{:06}.{}", self.number, if self.is_full { "full" } else { "delta" })
    }

    fn parse(name: &str) -> Option<Self> {
        let (number, kind) = name.strip_prefix(PREFIX)?.split_once('.')?;
        Some(Self { number: number.parse().ok()?, is_full: kind == "full" })
            .filter(|it| it.name() == name)
    }
}

/// The version that was opened, and what else its folder held.
pub(crate) struct Published {
    pub current: Version,
    numbers: Vec<u64>,
    is_rolled_back: bool,
    /// Why newer versions were passed over.
    pub damage: Vec<String>,
}

impl fmt::Display for Published {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Version { number, period, .. } = &self.current;
        let held =
            if self.is_rolled_back { "; rolled back, so newer ones are not used" } else { "" };
        writeln!(f, "version    {number}, trained up to period {}{held}", period.escape_debug())?;
        writeln!(f, "versions   {}", joined(&self.numbers))?;
        self.damage.iter().try_for_each(|error| writeln!(f, "damaged    {error}"))
    }
}

pub(crate) struct PublishedDir {
    pub folder: PathBuf,
    storage: Storage,
}

impl PublishedDir {
    pub fn new(folder: &Path, storage: &Storage) -> Self {
        Self { folder: folder.to_owned(), storage: storage.clone() }
    }

    /// That of a run with this output folder.
    pub fn of(output: &Path, storage: &Storage) -> Self {
        Self::new(&output.join("published"), storage)
    }

    fn parts(&self) -> Result<BTreeSet<Part>> {
        Ok(self
            .storage
            .saves_in(&self.folder)?
            .iter()
            .filter_map(|name| Part::parse(name))
            .collect())
    }

    fn path(&self, part: Part) -> PathBuf {
        self.folder.join(part.name())
    }

    /// Ascending.
    pub fn numbers(&self) -> Result<Vec<u64>> {
        Ok(numbers_of(&self.parts()?))
    }

    pub fn remove_leftovers(&self) -> Result<()> {
        self.storage.remove_leftovers(&self.folder, PREFIX)
    }

    fn version_file(&self, part: Part) -> Result<VersionFile> {
        let (path, parse) =
            (self.path(part), |text: String| serde_json::from_str(&text).map_err(too_new));
        let records = Manifest::read(&path, &self.storage)?;
        let file: VersionFile = read_text(&path, &records, VERSION, &self.storage, parse)?;
        let is_sound = file.base.is_none_or(|(base, _)| base < part.number);
        if is_sound && (file.version.number, file.base.is_none()) == (part.number, part.is_full) {
            return Ok(file);
        }
        Err(Error::data(format!("{} holds another version than its name says", path.display())))
    }

    /// The version that the folder has been rolled back to.
    pub fn rolled_back_to(&self) -> Result<Option<u64>> {
        let path = self.folder.join(ROLLBACK);
        let Some(bytes) = self.storage.read(&path)? else { return Ok(None) };
        let advice = |error| {
            Error::data(format!(
                "{error}; roll back again, or end that with `oxteam rollback --release`"
            ))
        };
        let file: Rollback =
            serde_json::from_slice(&bytes).map_err(advice).cannot("read", &path)?;
        check_version(Some(file.format_version.into())).cannot("read", &path)?;
        Ok(Some(file.version))
    }

    /// Removes all but the newest `keep` versions, one that is rolled back to, and what those need. The
    /// run does not depend on that, so a failure is a warning.
    pub fn prune(&self, keep: usize) {
        let prune = || {
            let parts = self.parts()?;
            let newest: BTreeSet<u64> = numbers_of(&parts).into_iter().rev().take(keep).collect();
            let mut needed: BTreeSet<u64> =
                newest.iter().copied().chain(self.rolled_back_to()?).collect();
            // A delta goes before its base, so a reader never finds one that cannot be opened.
            for &part in parts.iter().rev() {
                let has_full = !part.is_full && parts.contains(&Part { is_full: true, ..part });
                if !needed.contains(&part.number) || (has_full && !newest.contains(&part.number)) {
                    self.storage.remove_folder(&self.path(part))?;
                } else if !part.is_full && !has_full {
                    match self.version_file(part) {
                        // A failure to read it must not cost it its base.
                        Err(error) if error.kind() != ErrorKind::Data => return Err(error),
                        file => needed.extend(file.ok().and_then(|it| Some(it.base?.0))),
                    }
                }
            }
            Ok::<_, Error>(())
        };
        prune().unwrap_or_else(|error| tracing::warn!("{error}; older versions stay for now"));
    }
}

fn joined(numbers: &[u64]) -> String {
    Vec::from_iter(numbers.iter().map(u64::to_string)).join(", ")
}

fn numbers_of(parts: &BTreeSet<Part>) -> Vec<u64> {
    let mut numbers = Vec::from_iter(parts.iter().map(|part| part.number));
    numbers.dedup();
    numbers
}

/// Makes an older version the current one of a published folder, and returns its number. Without a
/// `version`, it is the one before the current. Newer versions are not used until [`release_rollback`].
pub fn roll_back(published: impl AsRef<Path>, version: Option<u64>) -> Result<u64> {
    roll_back_with(published.as_ref(), version, &StorageDesc::default())
}

#[doc(hidden)]
pub fn roll_back_with(
    published: &Path,
    version: Option<u64>,
    storage: &StorageDesc,
) -> Result<u64> {
    let dir = PublishedDir::new(published, &Storage::checked(storage)?);
    let numbers = dir.require_versions()?;
    let known = joined(&numbers);
    let version = match version {
        Some(version) => version,
        None => {
            let current = dir.open()?.and_then(|saved| saved.version());
            let before = numbers.iter().rfind(|number| Some(**number) < current);
            *before.ok_or_else(|| {
                Error::config(format!(
                    "{} has no version before the current one; it has {known}",
                    dir.folder.display()
                ))
            })?
        }
    };
    if !numbers.contains(&version) {
        return Err(Error::config(format!(
            "{} has no version {version}; it has {known}",
            dir.folder.display()
        )));
    }
    dir.check_whole(version, usize::MAX)
        .map_err(|error| error.context(format!("cannot roll back to version {version}")))?;
    let json = to_json(&Rollback { format_version: FORMAT_VERSION, version })?;
    dir.storage.write(&dir.folder.join(ROLLBACK), &json).map(|()| version)
}

/// Ends a rollback, so that the newest version is the current one again. Returns whether there was one.
pub fn release_rollback(published: impl AsRef<Path>) -> Result<bool> {
    release_rollback_with(published.as_ref(), &StorageDesc::default())
}

#[doc(hidden)]
pub fn release_rollback_with(published: &Path, storage: &StorageDesc) -> Result<bool> {
    let dir = PublishedDir::new(published, &Storage::checked(storage)?);
    dir.require_versions()?;
    dir.storage.remove(&published.join(ROLLBACK))
}

impl PublishedDir {
    fn require_versions(&self) -> Result<Vec<u64>> {
        let none = || {
            Error::config(format!(
                "{} holds no published version; name the folder OUTPUT/published of `train --follow`",
                self.folder.display()
            ))
        };
        Some(self.numbers()?).filter(|numbers| !numbers.is_empty()).ok_or_else(none)
    }
}

/// A number that changes whenever opening `path` may give another model than before. On this machine it
/// reads no file, and does not look into published versions before `current`.
pub(crate) fn stamp_of(path: &Path, current: u64, storage: &Storage) -> Result<u64> {
    fn add(path: &Path, depth: usize, current: u64, hasher: &mut DefaultHasher) {
        let Ok(entry) = path.metadata() else { return };
        if !entry.is_dir() || depth == 2 {
            return (entry.ino(), entry.len(), entry.ctime(), entry.ctime_nsec()).hash(hasher);
        }
        let names =
            names_in(path).unwrap_or_default().into_iter().filter(|name| !name.starts_with('.'));
        let parts: BTreeMap<_, _> = names.map(|name| (name.clone(), Part::parse(&name))).collect();
        for (name, part) in parts {
            name.hash(hasher);
            if part.is_none_or(|part| part.number >= current) {
                add(&path.join(name), depth + 1, current, hasher);
            }
        }
    }
    if let Some(client) = storage.client(path) {
        return open_remote::stamp(path, &client);
    }
    let mut hasher = DefaultHasher::new();
    add(path, 0, current, &mut hasher);
    Ok(hasher.finish())
}
