//! Files on other systems, reached through their own command-line clients or the built-in one of S3.
//!
//! A path always reaches a command as the shell's `$1`, never as part of a command line.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::command::CommandSpec;
use super::piped::Piped;
use super::s3::{Download, Object, S3, Upload};
use super::storage::HADOOP_SCHEMES;
use super::{SchemeDesc, StorageDesc, Stream, duration_of, scheme_of, split_remote};
use crate::cancel::Cancel;
use crate::error::{Error, IoContext, Result};

/// The characters that Hadoop's client treats as a glob pattern.
const HADOOP_WILDCARDS: [char; 7] = ['\\', '*', '?', '[', ']', '{', '}'];

/// What takes the bytes of a remote file.
pub(super) enum Writer {
    Command(CommandSpec),
    S3(Box<Upload>),
}

/// The client of one scheme.
#[derive(Clone)]
pub struct Remote {
    scheme: String,
    commands: SchemeDesc,
    /// The command line of Hadoop's client, if this scheme uses it.
    hadoop: Option<String>,
    /// The built-in client if this scheme uses it, or why that cannot be used.
    s3: Option<Result<Arc<S3>>>,
    timeout: f64,
}

impl Remote {
    /// The client that serves `path`, or `None` for a local one.
    pub fn of(path: &Path, storage: &StorageDesc) -> Option<Self> {
        let scheme = scheme_of(path)?;
        let own = storage.schemes.get(scheme).cloned();
        let hadoop = (own.is_none() && HADOOP_SCHEMES.contains(&scheme))
            .then(|| storage.hadoop.trim().to_owned());
        let s3 = (own.is_none() && scheme == "s3").then(|| S3::new(storage).map(Arc::new));
        let call =
            |options: &str| hadoop.as_ref().map(|client| format!("{client} {options} \"$1\""));
        let commands = own.unwrap_or_else(|| SchemeDesc {
            read: call("-cat"),
            list: call("-ls -R"),
            write: call("-put -"),
            remove: call("-rm"),
        });
        Some(Self { scheme: scheme.to_owned(), commands, hadoop, s3, timeout: storage.timeout })
    }

    /// The same client, whose writes replace a file that exists. Only Hadoop's would refuse.
    #[must_use]
    pub fn replacing(mut self) -> Self {
        if let Some(client) = &self.hadoop {
            self.commands.write = Some(format!("{client} -put -f - \"$1\""));
        }
        self
    }

    /// Whether [`list`](Self::list) works.
    pub fn can_list(&self) -> bool {
        self.commands.list.is_some() || self.s3.is_some()
    }

    /// Whether [`list`](Self::list) takes glob patterns.
    pub fn expands_patterns(&self) -> bool {
        self.hadoop.is_some()
    }

    /// Fails unless files can be read.
    pub fn check_readable(&self) -> Result<()> {
        self.check(&[("read", &self.commands.read)])
    }

    /// Fails unless files can be written, and older ones found and removed.
    pub fn check_writable(&self) -> Result<()> {
        let SchemeDesc { read, list, write, remove } = &self.commands;
        self.check(&[("write", write), ("list", list), ("remove", remove), ("read", read)])
    }

    fn check(&self, needed: &[(&str, &Option<String>)]) -> Result<()> {
        match &self.s3 {
            Some(client) => client.clone().map(drop),
            None => needed.iter().try_for_each(|(key, command)| self.spec(key, command).map(drop)),
        }
    }

    /// `None` unless the built-in client serves this scheme.
    fn object(&self, path: &Path, cancel: &Cancel) -> Result<Option<Object>> {
        self.s3.clone().map(|client| Object::new(&client?, path, cancel)).transpose()
    }

    /// The files below a folder, whose name is no pattern. One that does not exist has none.
    pub fn list_folder(&self, path: &Path, cancel: &Cancel) -> Result<Vec<(PathBuf, Option<u64>)>> {
        if let Some(folder) = self.object(path, cancel).cannot("list", path)? {
            return folder.list(false).cannot("list", path);
        }
        // Hadoop's client has one exit status for all failures.
        let is_missing = |error: &Error| {
            self.hadoop.is_some() && error.to_string().contains("': No such file or directory")
        };
        match self.list(&self.literal(path), cancel) {
            Err(error) if is_missing(&error) => Ok(Vec::new()),
            listed => listed,
        }
    }

    /// The files at or below `path`, each with its size if the client gives that.
    pub fn list(&self, path: &Path, cancel: &Cancel) -> Result<Vec<(PathBuf, Option<u64>)>> {
        if let Some(object) = self.object(path, cancel).cannot("list", path)? {
            return object.list(true).cannot("list", path);
        }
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

    /// Removes an empty folder, on a system that has folders.
    pub fn remove_empty_folder(&self, path: &Path, cancel: &Cancel) -> Result<()> {
        let Some(client) = &self.hadoop else { return Ok(()) };
        let spec = self.spec("remove", &Some(format!("{client} -rmdir \"$1\"")))?;
        run(&spec, &self.literal(path), cancel).map(drop)
    }

    /// Removes a file.
    pub fn remove(&self, path: &Path, cancel: &Cancel) -> Result<()> {
        if let Some(object) = self.object(path, cancel)? {
            return object.remove();
        }
        run(&self.spec("remove", &self.commands.remove)?, &self.literal(path), cancel).map(drop)
    }

    pub(super) fn read(&self, path: &Path, cancel: &Cancel) -> Result<Stream> {
        if let Some(object) = self.object(path, cancel)? {
            return Ok(Box::new(Download::new(object)));
        }
        let spec = self.spec("read", &self.commands.read)?;
        Ok(Box::new(Piped::start(&spec, &self.literal(path), None, cancel)?))
    }

    pub(super) fn writer(&self, path: &Path, cancel: &Cancel) -> Result<Writer> {
        match self.object(path, cancel).cannot("write", path)? {
            Some(object) => Ok(Writer::S3(Box::new(Upload::new(object)))),
            None => self.spec("write", &self.commands.write).map(Writer::Command),
        }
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
