//! The ranks that read one dataset, and the checks that they all see the same data.

use std::io;
use std::sync::Arc;

use oxteam_base::{Cancel, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::files::DataFile;
use crate::parse::DataFrame;

pub(crate) const SAME_ORDER: &str =
    "a pipe_command or a reader must give the same rows in the same order each time";

/// An all-to-all exchange of messages between the ranks.
pub trait Exchange: Send + Sync {
    /// Sends each rank its entry of `parts`, and returns what each sent. Errors mention `what`.
    fn exchange(&self, what: &str, parts: Vec<Vec<u8>>, cancel: &Cancel) -> Result<Vec<Vec<u8>>>;
}

/// This rank, and the others that read the same dataset.
#[derive(Clone)]
pub struct Ranks {
    /// This rank's number, from 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The batches in one step, over all ranks. See [`BatchShard`](super::BatchShard).
    pub period: usize,
    /// Ranks take batches at their own pace, which by default makes them all read all files.
    pub are_asynchronous: bool,
    /// The connection to the other ranks.
    pub peers: Arc<dyn Exchange>,
}

impl Ranks {
    /// Fails unless all ranks have seen the rows in one order.
    pub(crate) fn compare_orders(&self, seen_hash: u64, cancel: &Cancel) -> Result<()> {
        let all = self.all_gather("the comparison of rows", &seen_hash, cancel)?;
        let Some(rank) = all.iter().position(|hash| *hash != all[0]) else { return Ok(()) };
        Err(Error::data(format!(
            "ranks 0 and {rank} share the batches, but have not read the same rows; {SAME_ORDER}, or dataset.shard must be \"files\""
        )))
    }

    /// Fails unless all ranks have found the same files, going by their names and sizes, or the same
    /// data frame.
    pub(crate) fn compare_files(&self, files: &[DataFile], cancel: &Cancel) -> Result<()> {
        let add = |hash: u64, file: &DataFile| {
            let name = file.path.file_name().unwrap_or_default();
            let mark = file.frame.as_ref().map(DataFrame::hash).or(file.size);
            xxh3_64_with_seed(name.as_encoded_bytes(), hash ^ mark.unwrap_or(0))
        };
        let bytes: u64 = files.iter().filter_map(|file| file.size).sum();
        let (count, hash) = (files.len(), files.iter().fold(0, add) as u32);
        let (found, what) = match files {
            [DataFile { frame: Some(frame), .. }] => {
                (format!("a data frame of {} rows (hash {hash:08x})", frame.rows()), "rows")
            }
            _ => (format!("{count} file(s) of {bytes} bytes (hash {hash:08x})"), "files"),
        };
        let all = self.all_gather("the comparison of file lists", &found, cancel)?;
        let Some(rank) = all.iter().position(|found| *found != all[0]) else { return Ok(()) };
        Err(Error::config(format!(
            "rank 0 finds {}, but rank {rank} finds {}; give all ranks the same {what}, or set dataset.shard = \"none\" if each has its own",
            all[0], all[rank]
        ))
        .at("files"))
    }

    /// Every rank's value, by rank. `what` names the call in errors.
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        what: &str,
        own: &T,
        cancel: &Cancel,
    ) -> Result<Vec<T>> {
        let message = serde_json::to_vec(own).map_err(io::Error::from)?;
        let all = self.peers.exchange(what, vec![message; self.size], cancel)?;
        all.iter().map(|part| Ok(serde_json::from_slice(part).map_err(io::Error::from)?)).collect()
    }
}
