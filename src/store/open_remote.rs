//! Finding out what a folder on another system holds.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use oxteam_base::{Error, Result};

use super::format::{MANIFEST, MODEL_FILE, VERSION};
use super::published::ROLLBACK;
use super::saved::{did_you_mean, part_of_published};
use super::storage::Client;
use super::{CheckpointDir, PublishedDir, SavedModel, Storage};

pub(super) fn open(path: &Path, client: &Client, storage: &Storage) -> Result<SavedModel> {
    let files = client.list(path)?;
    if files.has(VERSION) {
        return Err(part_of_published(path));
    } else if let Some(folder) = files.whole_copy(path) {
        let below = folder.strip_prefix(path).unwrap_or(&folder).join(MODEL_FILE);
        return match files.has(&below.to_string_lossy()) {
            true => SavedModel::open_model(&folder, storage),
            false => SavedModel::open_checkpoint(&folder, storage),
        };
    } else if let Some(saved) = PublishedDir::new(path, storage).open()? {
        return Ok(saved);
    } else if let Some(newest) = CheckpointDir::new(path.to_owned(), storage).list()?.pop() {
        return SavedModel::open_checkpoint(&newest, storage);
    }
    let names = files.names();
    let advice = did_you_mean(path, |name| names.contains(name));
    let advice =
        advice.unwrap_or_else(|| "; other kinds of weights must be on this machine".into());
    Err(Error::config(format!(
        "{} holds no whole model, checkpoint or published version{advice}",
        path.display()
    )))
}

/// A number that changes whenever opening `path` may give another model than before.
pub(super) fn stamp(path: &Path, client: &Client) -> Result<u64> {
    let (files, mut hasher) = (client.list(path)?, DefaultHasher::new());
    // A copy that is under way may have brought a manifest before its files.
    for name in files.saves() {
        let start = format!("{name}/");
        let own = files.0.range(start.clone()..).take_while(|(file, _)| file.starts_with(&start));
        own.for_each(|file| file.hash(&mut hasher));
    }
    // These are replaced in place, and a listing has no times.
    for name in [MODEL_FILE, MANIFEST, ROLLBACK].into_iter().filter(|name| files.has(name)) {
        client.read(&path.join(name))?.hash(&mut hasher);
    }
    files.0.iter().filter(|(file, _)| !file.contains('/')).for_each(|file| file.hash(&mut hasher));
    Ok(hasher.finish())
}
