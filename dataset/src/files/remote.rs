//! Expanding a remote file, folder or glob pattern to a list of files.

use std::path::{Path, PathBuf};

use oxteam_base::stream::{Input, Remote, StorageDesc, split_remote};
use oxteam_base::{Cancel, Error, Result};

use super::{DataFile, LakeTables, WILDCARDS, has_hidden_part};

pub(super) fn expand(
    entry: &Path,
    client: &Remote,
    tables: &mut LakeTables<'_>,
    storage: &StorageDesc,
    cancel: &Cancel,
) -> Result<Vec<DataFile>> {
    client.check_readable()?;
    let text = entry.to_string_lossy();
    let (host, path) = split_remote(&text);
    let wildcard = path.find(|c| WILDCARDS.contains(&c) || (c == '{' && client.expands_patterns()));
    let itself = || vec![DataFile::new(entry.to_owned(), None, false)];
    if !client.can_list() {
        return Ok(itself());
    }
    // The folder above the first wildcard, and the pattern below it.
    let cut = wildcard.map_or(path.len(), |at| path[..at].rfind('/').map_or(0, |slash| slash + 1));
    let (folder, pattern) = path.split_at(cut);
    let ours_to_match = wildcard.is_some() && !client.expands_patterns();
    let listed: PathBuf =
        if ours_to_match { format!("{host}{folder}").into() } else { entry.into() };
    // Some clients print nothing for a file that is missing, and succeed.
    let has_bytes = |path: &Path| {
        Input::open(path, storage, cancel)
            .and_then(|mut input| input.peek(1))
            .is_ok_and(|first| !first.is_empty())
    };
    let listing = client.list(&listed, cancel);
    if wildcard.is_none() && !client.expands_patterns() {
        // For a single file, a listing command may fail, print nothing, or print just its name.
        let is_no_folder = match listing.as_deref() {
            Ok([(only, _)]) => {
                entry.file_name().is_some_and(|name| *only == entry.join(name)) && !has_bytes(only)
            }
            Ok([_, _, ..]) => false,
            _ => true,
        };
        if is_no_folder {
            return if has_bytes(entry) { Ok(itself()) } else { listing.map(|_| Vec::new()) };
        }
    }
    let found = listing?;
    let is_whole = wildcard.is_none() || ours_to_match;
    let paths = found.iter().map(|(file, _)| file.as_path());
    tables.note_remote(Path::new(&format!("{host}{folder}")), paths, is_whole)?;
    let glob = ours_to_match.then(|| glob::Pattern::new(pattern.trim_end_matches('/'))).transpose();
    let glob = glob
        .map_err(|error| Error::config(format!("{text} is not a glob pattern: {}", error.msg)))?;
    let options =
        glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
    let is_wanted = |file: &Path| {
        let file = file.to_string_lossy();
        let path = split_remote(&file).1;
        // A client may answer a relative path with absolute ones.
        let below = path.split_once(folder.trim_end_matches('/')).map_or(path, |(_, below)| below);
        let below = Path::new(below.trim_start_matches('/'));
        let matches =
            |glob: &glob::Pattern| below.ancestors().any(|it| glob.matches_path_with(it, options));
        (has_hidden_part(Path::new(pattern)) || !has_hidden_part(below))
            && glob.as_ref().is_none_or(matches)
    };
    let wanted = found.into_iter().filter(|(file, _)| is_wanted(file));
    Ok(wanted.map(|(file, size)| DataFile::new(file, size, false)).collect())
}
