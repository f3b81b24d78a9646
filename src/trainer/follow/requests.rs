//! The user's decisions on periods, which reach the run as files in `OUTPUT/requests`.

use std::path::{Path, PathBuf};

use oxteam_base::stream::StorageDesc;
use oxteam_base::{Error, IoContext, Result};
use oxteam_dataset::compare_periods;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::state::{REMEMBERED, periods_with};
use crate::store::Storage;

const FOLDER: &str = "requests";

/// What the user wants done with a period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decision {
    /// Train on it without judging it. Later periods that were refused are then judged anew.
    Accept,
    /// Set it aside without reading it.
    Skip,
}

fn path_of(output: &Path, period: &str) -> PathBuf {
    output.join(FOLDER).join(format!("{:016x}.json", xxh3_64(period.as_bytes())))
}

/// Tells the run with this `trainer.output` what to do with a period that it has set aside, or has yet
/// to meet. The run may be going on, or be started later.
pub fn decide(output: impl AsRef<Path>, period: &str, decision: Decision) -> Result<()> {
    decide_with(output.as_ref(), period, decision, &StorageDesc::default())
}

#[doc(hidden)]
pub fn decide_with(
    output: &Path,
    period: &str,
    decision: Decision,
    storage: &StorageDesc,
) -> Result<()> {
    let known = periods_with(output, storage)?;
    if known.len() >= REMEMBERED
        && known.iter().all(|it| compare_periods(period, &it.period).is_lt())
    {
        return Err(Error::config(format!(
            "period {period} comes before all {REMEMBERED} that the run remembers, and so is ignored; to train on its rows, give them a later name"
        )));
    } else if let Some(last) = known.last()
        && known.iter().all(|it| it.period.matches('/').count() != period.matches('/').count())
    {
        return Err(Error::config(format!(
            "{period} is not the name of one period; give its path below dataset.files, such as {}",
            last.period
        )));
    } else if known.iter().any(|it| it.period == period && it.is_trained()) {
        return Err(Error::config(format!(
            "period {period} has been trained on, which cannot be undone or repeated; to serve an older model, use `oxteam rollback`"
        )));
    }
    let json = serde_json::to_vec(&(period, decision)).map_err(Error::other)?;
    Storage::checked(storage)?.write(&path_of(output, period), &json)
}

/// Each period that has a decision waiting, in a fixed order.
pub(super) fn read(output: &Path, storage: &Storage) -> Result<Vec<(String, Decision)>> {
    let (folder, mut all) = (output.join(FOLDER), Vec::new());
    let mut names = storage.names_in(&folder)?;
    names.sort_unstable();
    for path in names.iter().filter(|name| !name.starts_with('.')).map(|name| folder.join(name)) {
        let parse = |bytes: Vec<u8>| {
            serde_json::from_slice(&bytes)
                .map_err(|error| Error::data(format!("{error}; remove the file")))
        };
        all.extend(storage.read(&path)?.map(parse).transpose().cannot("read", &path)?);
    }
    Ok(all)
}

pub(super) fn remove(output: &Path, period: &str, storage: &Storage) -> Result<()> {
    storage.remove(&path_of(output, period)).map(drop)
}
