//! Expanding a local file name, folder or glob pattern to a list of files.

use std::fs;
use std::path::{Path, PathBuf};

use oxteam_base::{Error, IoContext, Result};

use super::{WILDCARDS, has_hidden_part, is_hidden};

pub(super) fn expand(entry: &Path) -> Result<Vec<PathBuf>> {
    // The part that exists is no pattern, so the brackets in `data [old]/part-*` are literal.
    let literal = entry.ancestors().find(|path| path.exists()).unwrap_or(Path::new(""));
    let rest = entry.strip_prefix(literal).unwrap_or(entry);
    let mut files = Vec::new();
    if entry.as_os_str().is_empty() {
        return Err(Error::config("is empty; name a file, a folder or a glob pattern"));
    } else if rest.as_os_str().is_empty() {
        collect(entry, &mut files)?;
    } else if rest.to_string_lossy().contains(WILDCARDS) {
        let pattern = Path::new(&glob::Pattern::escape(&literal.to_string_lossy())).join(rest);
        let matches = glob::glob(&pattern.to_string_lossy()).map_err(|error| {
            Error::config(format!("{} is not a glob pattern: {}", entry.display(), error.msg))
        })?;

        for found in matches {
            let found = found.map_err(std::io::Error::from).cannot("list", entry)?;
            let below = found.strip_prefix(literal).unwrap_or(&found);
            if has_hidden_part(rest) || !has_hidden_part(below) {
                collect(&found, &mut files)?;
            }
        }
    } else {
        let found = fs::metadata(entry).map_err(|error| Error::config(error.to_string()));
        found.cannot("read", entry)?;
    }
    Ok(files)
}

fn collect(path: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    if !fs::metadata(path).cannot("read", path)?.is_dir() {
        files.push(path.to_owned());
        return Ok(());
    }
    for child in fs::read_dir(path).cannot("list", path)? {
        let child = child.cannot("list", path)?.path();
        if !is_hidden(&child) {
            collect(&child, files)?;
        }
    }
    Ok(())
}
