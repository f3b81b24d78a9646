//! The local copy of a remote output folder's small files, which a run appends to and cuts back:
//! its config, its history and its bad rows. Saves and dumps do not pass through it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use oxteam_base::{Cancel, Error, IoContext, Result};
use parking_lot::Mutex;

use crate::store::{Client, ScratchFolder, Storage, names_in, remove_leftover};

/// The seconds that a run which has failed still tries to upload its files.
const LAST_TRY: f64 = 3.0;

pub(super) struct Mirror {
    remote: PathBuf,
    local: ScratchFolder,
    storage: Storage,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The files that both folders have had. One that is the same in both has the time 0 here.
    shared: BTreeSet<String>,
    /// A run has passed its checks, and may change the remote folder.
    is_open: bool,
}

/// Whether a run writes a file of this name directly into its output folder.
pub(super) fn is_run_file(name: &str) -> bool {
    let kinds = [
        ("config.", "toml"),
        ("infer-config.", "toml"),
        ("metrics.", "jsonl"),
        ("events.out.", "oxteam"),
        ("report.", "html"),
        ("rejects", ".tsv"),
    ];
    !name.contains('/') && kinds.iter().any(|(a, z)| name.starts_with(a) && name.ends_with(z))
}

impl Mirror {
    /// Downloads the files that are `wanted`. It is `None` for a local folder.
    pub fn of(
        remote: &Path,
        storage: &Storage,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Option<Self>> {
        let Some(client) = storage.client(remote) else { return Ok(None) };
        let (local, mut state) = (storage.scratch_folder()?, State::default());
        for name in client.list(remote)?.files().filter(|name| wanted(name)) {
            let copy = local.path().join(name);
            if client.download(&remote.join(name), &copy)? {
                state.shared.insert(name.to_owned());
                mark_unchanged(&copy)?;
            } else {
                fs::remove_file(&copy).cannot("remove", &copy)?;
            }
        }
        let (remote, storage, state) = (remote.to_owned(), storage.clone(), Mutex::new(state));
        Ok(Some(Self { remote, local, storage, state }))
    }

    pub fn local(&self) -> &Path {
        self.local.path()
    }

    /// Where a local file is uploaded to. Any other path stays as it is.
    pub fn remote_path(&self, path: PathBuf) -> PathBuf {
        path.strip_prefix(self.local()).map_or(path.clone(), |name| self.remote.join(name))
    }

    /// Makes this rank, too, stop when another run takes the folder from rank 0's claim.
    pub fn share_claim(&self, id: &[u8]) {
        self.storage.share_claim(&self.remote, id);
    }

    pub fn open(&self) {
        self.state.lock().is_open = true;
    }

    pub fn close(&self) {
        self.state.lock().is_open = false;
        self.share_claim(&[]);
    }

    /// Uploads what has changed, and removes what has gone. It fails if another run has the folder.
    pub fn push(&self) -> Result<()> {
        self.storage.client(&self.remote).map_or(Ok(()), |client| self.push_with(&client))
    }

    /// The same for a run that has failed, whose bad rows and history may say why.
    pub fn push_after_failure(&self) {
        let desc = self.storage.desc().clone().timeout(LAST_TRY);
        if let Some(client) = Storage::new(&desc, Cancel::default).client(&self.remote)
            && let Err(error) = self.push_with(&client)
        {
            tracing::warn!("the run's history and bad rows were not uploaded: {error}");
        }
    }

    fn push_with(&self, client: &Client) -> Result<()> {
        let mut state = self.state.lock();
        if !state.is_open {
            return Ok(());
        }
        self.storage.check_claim_with(client)?;
        let present = files_below(self.local())?;
        for name in &present {
            let (file, to) = (self.local().join(name), self.remote.join(name));
            if file.metadata().and_then(|it| it.modified()).cannot("read", &file)? == UNIX_EPOCH {
                continue;
            }
            client.create_folder(to.parent().unwrap_or(&to))?;
            // Marked first, so that what is appended meanwhile counts as a change.
            mark_unchanged(&file)?;
            let mark_changed = |_: &Error| _ = set_time(&file, std::time::SystemTime::now());
            client.upload(&file, &to).inspect_err(mark_changed)?;
            state.shared.insert(name.clone());
        }
        for name in &state.shared - &present {
            client.remove(&self.remote.join(&name))?;
            state.shared.remove(&name);
        }
        Ok(())
    }

    /// Removes a local folder, and leaves the remote one as it is.
    pub fn forget(&self, folder: &str) {
        self.state.lock().shared.retain(|name| !Path::new(name).starts_with(folder));
        if self.local().join(folder).exists() {
            remove_leftover(&self.local().join(folder));
        }
    }
}

fn set_time(file: &Path, time: std::time::SystemTime) -> std::io::Result<()> {
    File::open(file)?.set_modified(time)
}

fn mark_unchanged(file: &Path) -> Result<()> {
    set_time(file, UNIX_EPOCH).cannot("write", file)
}

fn files_below(folder: &Path) -> Result<BTreeSet<String>> {
    let mut files = BTreeSet::new();
    for name in names_in(folder)? {
        if folder.join(&name).is_dir() {
            let below = files_below(&folder.join(&name))?;
            files.extend(below.iter().map(|file| format!("{name}/{file}")));
        } else {
            files.insert(name);
        }
    }
    Ok(files)
}
