//! Where the launcher's own MPI library may be, on a machine that has several.

use std::env::{split_paths, var_os};
use std::path::{Path, PathBuf};

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use crate::launcher::Libraries;

/// The programs of Open MPI and MPICH that start ranks.
const DAEMONS: [&str; 6] = ["orterun", "orted", "prterun", "prted", "prte", "hydra_pmi_proxy"];

/// The paths to try, in order. A bare name is left to the system's loader.
pub(super) fn candidates(libraries: Libraries) -> Vec<PathBuf> {
    let listed = |variable: &str| -> Vec<PathBuf> {
        let folders = var_os(variable).unwrap_or_default();
        split_paths(&folders).filter(|folder| folder.is_absolute()).collect()
    };
    let on_path = listed("PATH").into_iter().filter(|bin| bin.join("mpiexec").exists());
    let mut folders = listed("LD_LIBRARY_PATH");
    for bin in daemon_folder().into_iter().chain(on_path) {
        // Only the system's loader knows where a distribution puts its libraries.
        if bin == Path::new("/usr/bin") || bin == Path::new("/bin") {
            folders.push(PathBuf::new());
        } else {
            folders.extend(["../lib", "../lib64"].map(|lib| bin.join(lib)));
        }
    }
    folders.push(PathBuf::new());
    let mut paths = Vec::new();
    for names in libraries {
        paths.extend(folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name))));
    }
    paths
}

/// The folder of the daemon that has started this rank, directly or through scripts.
fn daemon_folder() -> Option<PathBuf> {
    let (mut system, mut pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_exe(UpdateKind::Always);
    loop {
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted);
        let process = system.process(pid)?;
        match process.exe() {
            Some(program) if DAEMONS.iter().any(|name| program.ends_with(name)) => {
                return program.parent().map(Path::to_owned);
            }
            _ => pid = process.parent()?,
        }
    }
}
