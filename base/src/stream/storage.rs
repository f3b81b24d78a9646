//! Files on other systems, reached through their own command-line clients.
//!
//! A path always reaches a client as the shell's `$1`, never as part of a command line.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::command::CommandSpec;
use super::duration_of;
use super::piped::Piped;
use crate::cancel::Cancel;
use crate::config::{require, setters};
use crate::error::{Error, IoContext, Result};

const HADOOP_SCHEMES: [&str; 2] = ["hdfs", "afs"];
/// The characters that Hadoop's client treats as a glob pattern.
const HADOOP_WILDCARDS: [char; 7] = ['\\', '*', '?', '[', ']', '{', '}'];

/// How paths such as `hdfs://...` and `s3://...` are reached: the `[storage]` section.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct StorageDesc {
    /// The client for `hdfs:` and `afs:` paths, with any options of its own.
    pub hadoop: String,
    /// The run fails if a client goes this many seconds without reading or writing.
    pub timeout: f64,
    /// The commands of other schemes, by name.
    pub schemes: BTreeMap<String, SchemeDesc>,
}

impl Default for StorageDesc {
    fn default() -> Self {
        Self { hadoop: "hadoop fs".to_owned(), timeout: 600.0, schemes: BTreeMap::new() }
    }
}

impl StorageDesc {
    setters! { into hadoop: String, value timeout: f64 }

    /// Gives the scheme `name`, such as `s3`, its commands.
    #[must_use]
    pub fn scheme(mut self, name: impl Into<String>, commands: SchemeDesc) -> Self {
        self.schemes.insert(name.into(), commands);
        self
    }

    /// Validates the section. The keys in its errors lack the `storage.` prefix.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        require(!self.hadoop.trim().is_empty(), "hadoop", "is empty; name the client")?;
        require(self.timeout > 0.0, "timeout", "must be above 0; `inf` waits for ever")
    }
}

/// The shell commands of one scheme. Each gets a path as `"$1"`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SchemeDesc {
    /// Prints the file.
    pub read: Option<String>,
    /// Prints a line for each file in the folder or below it, in full or relative to the folder.
    pub list: Option<String>,
    /// Stores its standard input as the file.
    pub write: Option<String>,
    /// Removes the file.
    pub remove: Option<String>,
}

impl SchemeDesc {
    setters! {
        some_into read: String,
        some_into list: String,
        some_into write: String,
        some_into remove: String,
    }
}

/// The scheme of a remote path, such as `hdfs`, or `None` for a local path.
pub fn scheme_of(path: &Path) -> Option<&str> {
    let (scheme, rest) = path.to_str()?.split_once(':')?;
    let well_formed = scheme.starts_with(|c: char| c.is_ascii_alphabetic())
        && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    (HADOOP_SCHEMES.contains(&scheme) || (well_formed && rest.starts_with("//"))).then_some(scheme)
}

/// Splits a remote path after its host: `afs://host/a` gives `afs://host` and `/a`.
pub fn split_remote(path: &str) -> (&str, &str) {
    let after_scheme = path.find(':').map_or(0, |colon| colon + 1);
    let end = match path[after_scheme..].strip_prefix("//") {
        Some(rest) => path.len() - rest.len() + rest.find('/').unwrap_or(rest.len()),
        None => after_scheme,
    };
    path.split_at(end)
}

/// The client of one scheme.
#[derive(Clone)]
pub struct Remote {
    scheme: String,
    commands: SchemeDesc,
    /// The command line of Hadoop's client, if this scheme uses it.
    hadoop: Option<String>,
    timeout: f64,
}

impl Remote {
    /// The client that serves `path`, or `None` for a local one.
    pub fn of(path: &Path, storage: &StorageDesc) -> Option<Self> {
        let scheme = scheme_of(path)?;
        let own = storage.schemes.get(scheme).cloned();
        let hadoop = (own.is_none() && HADOOP_SCHEMES.contains(&scheme))
            .then(|| storage.hadoop.trim().to_owned());
        let call =
            |options: &str| hadoop.as_ref().map(|client| format!("{client} {options} \"$1\""));
        let commands = own.unwrap_or_else(|| SchemeDesc {
            read: call("-cat"),
            list: call("-ls -R"),
            write: call("-put -"),
            remove: call("-rm"),
        });
        Some(Self { scheme: scheme.to_owned(), commands, hadoop, timeout: storage.timeout })
    }

    /// Whether [`list`](Self::list) works.
    pub fn can_list(&self) -> bool {
        self.commands.list.is_some()
    }

    /// Whether [`list`](Self::list) takes glob patterns.
    pub fn expands_patterns(&self) -> bool {
        self.hadoop.is_some()
    }

    /// Fails unless files can be read.
    pub fn check_readable(&self) -> Result<()> {
        self.spec("read", &self.commands.read).map(drop)
    }

    /// Fails unless files can be written, and older ones found and removed.
    pub fn check_writable(&self) -> Result<()> {
        let SchemeDesc { read, list, write, remove } = &self.commands;
        [("write", write), ("list", list), ("remove", remove), ("read", read)]
            .into_iter()
            .try_for_each(|(key, command)| self.spec(key, command).map(drop))
    }

    /// The files at or below `path`, each with its size if the client gives that.
    pub fn list(&self, path: &Path, cancel: &Cancel) -> Result<Vec<(PathBuf, Option<u64>)>> {
        let spec = self.spec("list", &self.commands.list)?;
        let printed = run(&spec, path, cancel).cannot("list", path)?;
        let base = path.to_string_lossy();
        let in_full = |name: &str| match scheme_of(Path::new(name)) {
            Some(_) => PathBuf::from(name),
            None if name.starts_with('/') => format!("{}{name}", split_remote(&base).0).into(),
            None => path.join(name.trim_start_matches("./")),
        };
        let mut files = Vec::new();
        for line in printed.lines().filter(|line| !line.trim().is_empty()) {
            if self.hadoop.is_some() {
                let file = hadoop_file(line).cannot("list", path)?;
                files.extend(file.map(|(name, size)| (in_full(name), Some(size))));
            } else if !line.ends_with('/') {
                files.push((in_full(line), None));
            }
        }
        Ok(files)
    }

    /// Makes a folder and its parents, on a system that has folders.
    pub fn create_folder(&self, path: &Path, cancel: &Cancel) -> Result<()> {
        let Some(client) = &self.hadoop else { return Ok(()) };
        let spec = self.spec("write", &Some(format!("{client} -mkdir -p \"$1\"")))?;
        run(&spec, path, cancel).map(drop)
    }

    /// Removes a file.
    pub fn remove(&self, path: &Path, cancel: &Cancel) -> Result<()> {
        run(&self.spec("remove", &self.commands.remove)?, &self.literal(path), cancel).map(drop)
    }

    pub(super) fn read(&self, path: &Path, cancel: &Cancel) -> Result<Piped> {
        Piped::start(&self.spec("read", &self.commands.read)?, &self.literal(path), None, cancel)
    }

    pub(super) fn writer(&self) -> Result<CommandSpec> {
        self.spec("write", &self.commands.write)
    }

    /// Escapes the wildcards in `path` for Hadoop's client, so that it names one file.
    fn literal(&self, path: &Path) -> PathBuf {
        let (Some(text), Some(_)) = (path.to_str(), &self.hadoop) else { return path.into() };
        let (host, rest) = split_remote(text);
        let escape = |c: char| HADOOP_WILDCARDS.contains(&c).then_some('\\').into_iter().chain([c]);
        host.chars().chain(rest.chars().flat_map(escape)).collect::<String>().into()
    }

    fn spec(&self, key: &str, command: &Option<String>) -> Result<CommandSpec> {
        let scheme = &self.scheme;
        let text = command.clone().filter(|text| !text.trim().is_empty()).ok_or_else(|| {
            Error::config(format!(
                "no command can {key} {scheme}:// paths; set storage.schemes.{scheme}.{key} to one that takes the path as \"$1\""
            ))
        })?;
        let timeout = duration_of(self.timeout);
        Ok(CommandSpec { role: "the client", text, timeout, timeout_key: "storage.timeout" })
    }
}

/// Runs a command, and returns what it prints.
fn run(spec: &CommandSpec, path: &Path, cancel: &Cancel) -> Result<String> {
    let mut printed = Vec::new();
    Piped::start(spec, path, None, cancel)?.read_to_end(&mut printed)?;
    Ok(String::from_utf8_lossy(&printed).into_owned())
}

/// The path and size in a line of `hadoop fs -ls`, or `None` for a folder or the count of items.
///
/// A line has permissions, replicas, owner, group, size, date, time and path. The owner and the
/// group may be empty or hold spaces, so the others are found from the date and time.
fn hadoop_file(line: &str) -> Result<Option<(&str, u64)>> {
    const TIME: &[u8] = b" 0000-00-00 00:00 ";
    let is_time = |text: &[u8]| {
        text.iter().zip(TIME).all(|(a, b)| a == b || (*b == b'0' && a.is_ascii_digit()))
    };
    let entry = line.as_bytes().windows(TIME.len()).position(is_time).and_then(|at| {
        Some((&line[at + TIME.len()..], line[..at].rsplit(' ').next()?.parse().ok()?))
    });
    match (line.split_whitespace().collect::<Vec<_>>().as_slice(), entry) {
        (["Found", _, "items" | "item"], _) => Ok(None),
        (_, Some(_)) if line.starts_with('d') => Ok(None),
        (_, Some(file)) if line.starts_with('-') => Ok(Some(file)),
        _ => Err(Error::data(format!(
            "the client printed {line:?}, which is no line of `hadoop fs -ls`; send its other messages to stderr, or give the scheme commands of its own in storage.schemes"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_urls_and_hadoop_paths_are_remote() {
        let scheme = |path: &'static str| scheme_of(Path::new(path));
        assert_eq!([scheme("hdfs:/a"), scheme("s3://b/c")], [Some("hdfs"), Some("s3")]);
        assert_eq!([scheme("day:1/a"), scheme("./s3://b"), scheme("-")], [None; 3]);
        assert_eq!(split_remote("afs://host:9/a/b"), ("afs://host:9", "/a/b"));
        assert_eq!(split_remote("hdfs:/a"), ("hdfs:", "/a"));
    }

    #[test]
    fn hadoop_listings_give_every_file_or_an_error() {
        for owners in ["3 etl users    ", "3 etl Domain Users ", "1       ", "1 1000 2000 "] {
            let line = format!("-rw-r--r--+  {owners}1234 2024-01-31 12:00 hdfs://nn/a b/part 0");
            assert_eq!(hadoop_file(&line).unwrap(), Some(("hdfs://nn/a b/part 0", 1234)));
        }
        for line in ["drwxr-xr-x   - etl users 0 2024-01-31 12:00 hdfs://nn/a", "Found 2 items"] {
            assert_eq!(hadoop_file(line).unwrap(), None);
        }
        for line in ["-rw-r--r-- 3 etl users 1.2 K 2024-01-31 12:00 /a", "/a/part-0"] {
            assert!(hadoop_file(line).unwrap_err().to_string().contains(line));
        }
    }
}
