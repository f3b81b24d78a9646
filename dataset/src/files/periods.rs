//! Finding periods: the folders of data that a marker file declares finished.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind::NotFound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use chrono::NaiveDate;
use oxteam_base::stream::{Remote, StorageDesc, split_remote};
use oxteam_base::{Cancel, Error, IoContext, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{WILDCARDS, has_hidden_part, is_hidden, resolve};

/// A file's path below the root, and its size if a remote listing has given that.
type Listed = (PathBuf, Option<u64>);

/// The order of periods. Numbers compare by their values, so `hour=9` comes before `hour=10`.
pub fn compare_periods(a: &str, b: &str) -> Ordering {
    let parts = a.split('/').zip(b.split('/'));
    let differing = parts.map(|(a, b)| alphanumeric_sort::compare_str(a, b)).find(|it| it.is_ne());
    differing.unwrap_or_else(|| a.cmp(b))
}

/// One folder of data.
#[derive(Clone, Debug)]
pub struct Period {
    /// Its path below the root.
    pub name: String,
    /// It has the marker.
    pub is_finished: bool,
    files: Vec<Listed>,
    /// Reading the folder as any other would take files that are not its data.
    has_other_files: bool,
}

impl Period {
    /// What to read, as paths below the root. It is empty if there are no files.
    pub fn entries(&self) -> Vec<PathBuf> {
        if self.has_other_files || self.files.is_empty() {
            self.files.iter().map(|(path, _)| path.clone()).collect()
        } else {
            vec![self.name.clone().into()]
        }
    }
}

/// A folder, here or on another system, in which periods appear.
pub struct PeriodFolders {
    /// The folder, without any pattern.
    pub root: PathBuf,
    pattern: Option<glob::Pattern>,
    marker: String,
    remote: Option<Remote>,
}

impl PeriodFolders {
    /// `entry` is a folder, or a glob pattern for folders or files below one.
    pub fn new(entry: &Path, marker: &str, storage: &StorageDesc) -> Result<Self> {
        let (remote, text) = (Remote::of(entry, storage), entry.to_string_lossy());
        // The part that exists is no pattern, and neither is a host.
        let literal = match &remote {
            Some(client) => client.check_readable().map(|()| split_remote(&text).0.len())?,
            None => {
                entry.ancestors().find(|it| it.exists()).map_or(0, |it| it.to_string_lossy().len())
            }
        };
        let wildcard = text[literal..].find(WILDCARDS).map(|at| literal + at);
        let cut =
            wildcard.map_or(text.len(), |at| text[..at].rfind('/').map_or(0, |slash| slash + 1));
        let pattern =
            wildcard.map(|_| glob::Pattern::new(text[cut..].trim_end_matches('/'))).transpose();
        let pattern = pattern.map_err(|error| {
            Error::config(format!("{text} is not a glob pattern: {}", error.msg))
        })?;
        let root = PathBuf::from(if cut == 0 { "." } else { &text[..cut] });
        if remote.is_none() && !root.is_dir() {
            let problem = "is no folder; name the one in which a folder for each period appears";
            return Err(Error::config(format!("{} {problem}", root.display())));
        }
        Ok(Self { root, pattern, marker: marker.to_owned(), remote })
    }

    /// The periods whose names come `after` this one, in order. A folder that has periods in it is none.
    pub fn list(&self, after: Option<&str>, cancel: &Cancel) -> Result<Vec<Period>> {
        let is_wanted = |name: &str| after.is_none_or(|after| compare_periods(name, after).is_gt());
        let may_hold =
            |name: &str| is_wanted(name) || after.is_some_and(|it| Path::new(it).starts_with(name));
        let mut periods = self.group(self.files_below(Path::new(""), &may_hold, cancel)?);
        periods.retain(|period| is_wanted(&period.name));
        periods.sort_by(|a, b| compare_periods(&a.name, &b.name));
        Ok(periods)
    }

    /// The period of this name as it is now, if it is there and finished.
    pub fn find(&self, name: &str, cancel: &Cancel) -> Result<Option<Period>> {
        let periods = self.group(self.files_below(Path::new(name), &|_| true, cancel)?);
        Ok(periods.into_iter().find(|period| period.name == name && period.is_finished))
    }

    /// A number that changes when the period's files do.
    pub fn stamp(&self, period: &Period) -> u64 {
        let marker = (Path::new(&period.name).join(&self.marker), None);
        let files = period.files.iter().chain([&marker]);
        files.fold(0, |stamp, (path, size)| add_file(stamp, (&self.root, path), *size))
    }

    /// A number that a local period has under any name, as through a link or from another root.
    pub fn identity(&self, period: &Period) -> Option<u64> {
        let folder = self.root.join(&period.name);
        let (inode, marker) = (folder.metadata().ok()?.ino(), Path::new(&self.marker));
        let files =
            period.files.iter().filter_map(|(path, _)| path.strip_prefix(&period.name).ok());
        Some(
            files
                .chain([marker])
                .fold(inode, |identity, path| add_file(identity, (&folder, path), None)),
        )
    }

    fn files_below(
        &self,
        folder: &Path,
        enters: &dyn Fn(&str) -> bool,
        cancel: &Cancel,
    ) -> Result<Vec<Listed>> {
        let Some(client) = &self.remote else {
            let mut files = Vec::new();
            return self.walk(folder, enters, &mut files).map(|()| files);
        };
        let text = self.root.to_string_lossy();
        let root = split_remote(&text).1.trim_end_matches('/');
        let below_root = |(file, size): Listed| {
            let file = file.to_string_lossy();
            // A client may answer a relative path with absolute ones.
            let below = split_remote(&file).1.split_once(root)?.1;
            Some((PathBuf::from(below.trim_start_matches('/')), size))
        };
        let listed =
            if folder.as_os_str().is_empty() { self.root.clone() } else { self.root.join(folder) };
        Ok(client.list(&listed, cancel)?.into_iter().filter_map(below_root).collect())
    }

    fn walk(
        &self,
        folder: &Path,
        enters: &dyn Fn(&str) -> bool,
        files: &mut Vec<Listed>,
    ) -> Result<()> {
        let path = self.root.join(folder);
        let entries = match fs::read_dir(&path) {
            // Old periods may be deleted at any moment.
            Err(error) if error.kind() == NotFound && !folder.as_os_str().is_empty() => {
                return Ok(());
            }
            entries => entries.cannot("list", &path)?,
        };
        for entry in entries {
            let entry = entry.cannot("list", &path)?;
            let own = folder.join(entry.file_name());
            if !entry
                .file_type()
                .is_ok_and(|it| it.is_dir() || (it.is_symlink() && entry.path().is_dir()))
            {
                files.push((own, None));
            } else if !is_hidden(&own) && enters(&own.to_string_lossy()) {
                self.walk(&own, enters, files)?;
            }
        }
        Ok(())
    }

    fn group(&self, mut files: Vec<Listed>) -> Vec<Period> {
        files.sort_unstable();
        let folder_of = |file: &Path| file.parent().unwrap_or(file).to_owned();
        let is_marker = |file: &Path| file.ends_with(&self.marker);
        let marked =
            files.iter().filter(|(file, _)| is_marker(file)).map(|(file, _)| folder_of(file));
        let marked: BTreeSet<PathBuf> =
            marked.filter(|it| !it.as_os_str().is_empty() && !has_hidden_part(it)).collect();
        let outer: BTreeSet<&Path> = marked.iter().flat_map(|it| it.ancestors().skip(1)).collect();
        let is_period = |folder: &&Path| marked.contains(*folder) && !outer.contains(folder);

        let mut periods = BTreeMap::<PathBuf, Period>::new();
        for (file, size) in files {
            let finished = file.ancestors().skip(1).find(is_period);
            let (folder, is_finished) =
                (finished.map_or_else(|| folder_of(&file), Path::to_owned), finished.is_some());
            let new = |name: &PathBuf| Period {
                name: name.to_string_lossy().into_owned(),
                is_finished,
                files: Vec::new(),
                has_other_files: false,
            };
            let period = periods.entry(folder).or_insert_with_key(new);
            if has_hidden_part(&file) {
                continue;
            } else if is_marker(&file) || !self.matches(&file) {
                period.has_other_files = true;
            } else {
                period.files.push((file, size));
            }
        }
        let counts = |(folder, period): &(PathBuf, Period)| {
            !period.name.is_empty()
                && (!period.files.is_empty() || (period.is_finished && self.matches(folder)))
        };
        periods.into_iter().filter(counts).map(|(_, period)| period).collect()
    }

    fn matches(&self, path: &Path) -> bool {
        let options =
            glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        self.pattern
            .as_ref()
            .is_none_or(|glob| path.ancestors().any(|it| glob.matches_path_with(it, options)))
    }
}

/// A number that changes when the files that some entries of a config name do. No file is read.
pub fn stamp_files(entries: &[PathBuf], storage: &StorageDesc, cancel: &Cancel) -> Result<u64> {
    let files = if entries.is_empty() { Vec::new() } else { resolve(entries, storage, cancel)? };
    Ok(files.iter().fold(0, |stamp, file| add_file(stamp, (Path::new(""), &file.path), file.size)))
}

fn add_file(stamp: u64, (root, path): (&Path, &Path), size: Option<u64>) -> u64 {
    let local =
        root.join(path).metadata().map(|it| [it.len(), it.mtime() as u64, it.mtime_nsec() as u64]);
    let stamp =
        xxh3_64_with_seed(bytemuck::cast_slice(&local.unwrap_or([size.unwrap_or(0), 0, 0])), stamp);
    xxh3_64_with_seed(path.as_os_str().as_encoded_bytes(), stamp)
}

/// Whether `start` is written as `name` or its beginning is, so that their order means something.
pub fn is_written_like(start: &str, name: &str) -> bool {
    let shape = |text: &str| {
        let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
        // Only dates have a fixed number of digits.
        Vec::from_iter(runs.map(|run| {
            if run[0].is_ascii_digit() { (b'0', run.len().max(5)) } else { (run[0], 1) }
        }))
    };
    !start.contains(|c: char| c.is_ascii_digit()) || shape(name).starts_with(&shape(start))
}

/// How many periods are missing before the last of these names, going by the shortest step between the
/// others. It is 0 unless the names are dates and times, or numbers.
pub fn missing_periods(names: &[&str]) -> i64 {
    let places: Option<Vec<i64>> = names.iter().map(|name| place_in_time(name)).collect();
    let mut steps = Vec::from_iter(places.unwrap_or_default().windows(2).map(|it| it[1] - it[0]));
    let (last, usual) = (steps.pop(), steps.iter().filter(|step| **step > 0).min());
    last.zip(usual).map_or(0, |(last, usual)| (last / usual - 1).max(0))
}

/// The seconds since 1970 of a name such as `20240131/hour=7`, or else the one number in it.
fn place_in_time(name: &str) -> Option<i64> {
    let numbers =
        Vec::from_iter(name.split(|c: char| !c.is_ascii_digit()).filter(|it| !it.is_empty()));
    let digits: String = numbers.iter().map(|number| format!("{number:0>2}")).collect();
    let part = |at: usize| digits.get(at..at + 2).map_or(Some(0), |it| it.parse().ok());
    let time = || {
        let year = digits.get(..4)?.parse().ok().filter(|year| (1970..2200).contains(year))?;
        let date = NaiveDate::from_ymd_opt(year, part(4)?, part(6)?)?;
        Some(date.and_hms_opt(part(8)?, part(10)?, part(12)?)?.and_utc().timestamp())
    };
    time().or_else(|| digits.parse().ok().filter(|_| numbers.len() == 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_marked_folders_are_the_periods_in_the_order_of_their_numbers() {
        let temp = tempfile::tempdir().unwrap();
        let files = "_SUCCESS stray d1/_SUCCESS d1/h10/_SUCCESS d1/h10/a.csv d1/h9/_SUCCESS d1/h9/x/a.csv \
            d1/h9/b.txt d1/h11/a.csv d2/_SUCCESS _temporary/_SUCCESS d3/_temporary/a d1/h10/done";
        for file in files.split_whitespace().map(|name| temp.path().join(name)) {
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, "")).unwrap();
        }
        let list = |pattern: &str, marker: &str, after: Option<&str>| {
            let folders =
                PeriodFolders::new(&temp.path().join(pattern), marker, &StorageDesc::default());
            let periods = folders.unwrap().list(after, &Cancel::default()).unwrap();
            let show = |it: &Period| {
                format!("{}{} {:?}", it.name, if it.is_finished { "" } else { "?" }, it.entries())
            };
            Vec::from_iter(periods.iter().map(show)).join(", ").replace('"', "")
        };
        assert_eq!(
            list("", "_SUCCESS", None),
            "d1/h9 [d1/h9], d1/h10 [d1/h10], d1/h11? [d1/h11], d2 []"
        );
        assert_eq!(list("", "_SUCCESS", Some("d1/h10")), "d1/h11? [d1/h11], d2 []");
        assert_eq!(list("d1/*/*.txt", "_SUCCESS", None), "h9 [h9/b.txt]");
        assert_eq!(list("*/h10", "done", None), "d1/h10 [d1/h10/a.csv]");
    }

    #[test]
    fn gaps_are_found_across_the_ends_of_days_and_months() {
        assert_eq!(missing_periods(&["2024013122", "2024013123", "2024020100"]), 0);
        assert_eq!(
            missing_periods(&["d=2024-02-28/h=22", "d=2024-02-28/h=23", "d=2024-02-29/h=2"]),
            2
        );
        assert_eq!(missing_periods(&["2024-01", "2024-02", "2024-03", "2024-04"]), 0);
        assert_eq!(missing_periods(&["p10", "p20", "p40"]), 1);
        assert_eq!(missing_periods(&["a", "b", "z"]) + missing_periods(&["1", "9"]), 0);
    }
}
