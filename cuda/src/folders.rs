//! Where NVIDIA's libraries may be.

use std::path::{Path, PathBuf};

/// The CUDA toolkit's usual library folders, followed by those of NVIDIA's pip packages in each
/// Python installation that the environment points to.
pub fn nvidia_folders() -> Vec<PathBuf> {
    let variable = |name: &str| {
        std::env::var_os(name).map_or_else(Vec::new, |list| std::env::split_paths(&list).collect())
    };
    let mut toolkits =
        [variable("CUDA_HOME"), variable("CUDA_PATH"), variable("CONDA_PREFIX")].concat();
    toolkits.extend(matching(Path::new("/usr/local"), "cuda*"));
    toolkits.extend(["/opt/cuda", "/usr/local/nvidia", "/usr/lib/wsl"].map(PathBuf::from));

    let mut prefixes = [variable("VIRTUAL_ENV"), variable("CONDA_PREFIX")].concat();
    prefixes.extend(variable("PATH").iter().filter_map(|bin| bin.parent().map(Path::to_owned)));
    prefixes.extend(variable("HOME").iter().map(|home| home.join(".local")));
    let mut sites = variable("PYTHONPATH");
    sites.extend(prefixes.iter().flat_map(|prefix| matching(prefix, "lib/python3*/*-packages")));

    let toolkits = toolkits.iter().flat_map(|root| ["lib64", "lib"].map(|lib| root.join(lib)));
    let wheels = sites.iter().flat_map(|site| matching(site, "nvidia/*/lib"));
    // A relative entry would load code from wherever the run happens to start.
    toolkits.chain(wheels).filter(|folder| folder.is_absolute()).collect()
}

/// The paths in `folder` that a glob pattern matches.
pub(crate) fn matching(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    glob::glob(&pattern).into_iter().flatten().flatten().collect()
}
