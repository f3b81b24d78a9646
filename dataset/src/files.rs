//! From file names, folders and glob patterns to a file list.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use oxteam_base::{Error, IoContext, Result};

/// Expands each entry in turn; the files of one entry come in the byte order of their paths.
/// Error keys are relative to the section.
pub(crate) fn resolve(entries: &[PathBuf]) -> Result<Vec<PathBuf>> {
    if entries.is_empty() {
        return Err(Error::config("the file list is empty; give files, folders or glob patterns")
            .at("files"));
    }
    let mut files = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        files.extend(expand(entry).map_err(|error| error.at(format!("files[{index}]")))?);
    }
    let mut seen = HashSet::new();
    if let Some(twice) = files.iter().find(|file| !seen.insert(*file)) {
        tracing::warn!(
            "{} is listed more than once, and so is read more than once",
            twice.display()
        );
    }
    Ok(files)
}

fn expand(entry: &Path) -> Result<Vec<PathBuf>> {
    // The part that exists is taken literally, so `data [old]/part-*` means what it seems to.
    let literal = entry.ancestors().find(|path| path.exists()).unwrap_or(Path::new(""));
    let rest = entry.strip_prefix(literal).unwrap_or(entry);
    let mut files = Vec::new();
    if entry.as_os_str().is_empty() {
        return Err(Error::config("is empty; name a file, a folder or a glob pattern"));
    } else if rest.as_os_str().is_empty() {
        collect(entry, &mut files)?;
    } else if rest.to_string_lossy().contains(['*', '?', '[']) {
        let pattern = Path::new(&glob::Pattern::escape(&literal.to_string_lossy())).join(rest);
        let matches = glob::glob(&pattern.to_string_lossy()).map_err(|error| {
            Error::config(format!("{} is not a glob pattern: {}", entry.display(), error.msg))
        })?;
        let has_hidden = |path: &Path| path.iter().any(|name| is_hidden(Path::new(name)));
        for found in matches {
            let found = found.map_err(std::io::Error::from).cannot("list", entry)?;
            if has_hidden(rest) || !has_hidden(found.strip_prefix(literal).unwrap_or(&found)) {
                collect(&found, &mut files)?;
            }
        }
    } else {
        fs::metadata(entry)
            .map_err(|error| Error::config(error.to_string()))
            .cannot("read", entry)?;
    }
    if files.is_empty() {
        return Err(Error::config(format!("no file matches {}", entry.display())));
    }
    files.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    // `**` matches a folder and also what is in it.
    files.dedup();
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

/// Hadoop's rule, which covers `_SUCCESS`, `_temporary` and `.part-0.crc`.
fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| matches!(name.as_encoded_bytes().first(), Some(b'.' | b'_')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_and_globs_expand_in_order_without_markers() {
        let temp = tempfile::tempdir().unwrap();
        let root = temp.path().join("odd [name]");
        fs::create_dir_all(root.join("day2")).unwrap();
        fs::create_dir_all(root.join("_temporary")).unwrap();
        for name in ["b", "a", "_SUCCESS", ".a.crc", "day2/c", "_temporary/c"] {
            fs::write(root.join(name), "").unwrap();
        }
        let names = |entries: &[&str]| {
            let files = resolve(&entries.iter().map(|entry| root.join(entry)).collect::<Vec<_>>())?;
            let name = |file: &PathBuf| file.strip_prefix(&root).unwrap().display().to_string();
            Ok::<_, Error>(files.iter().map(name).collect::<Vec<_>>())
        };
        assert_eq!(names(&[""]).unwrap(), ["a", "b", "day2/c"]);
        assert_eq!(names(&["**/*"]).unwrap(), ["a", "b", "day2/c"]);
        assert_eq!(names(&["*/c", "?", "_SUCCESS"]).unwrap(), ["day2/c", "a", "b", "_SUCCESS"]);
        assert_eq!(names(&["a", "z*"]).unwrap_err().key(), Some("files[1]"));
        assert!(names(&["missing"]).unwrap_err().to_string().contains("No such file"));
        assert!(names(&[]).unwrap_err().to_string().contains("empty"));
    }
}
