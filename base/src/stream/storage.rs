//! The `[storage]` section, and the paths of files on other systems.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::s3;
use crate::config::{require, setters};
use crate::error::Result;

pub(super) const HADOOP_SCHEMES: [&str; 2] = ["hdfs", "afs"];

/// How paths such as `hdfs://...` and `s3://...` are reached: the `[storage]` section.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct StorageDesc {
    /// The client for `hdfs:` and `afs:` paths, with any options of its own.
    pub hadoop: String,
    /// The run fails if a client goes this many seconds without reading or writing, or if
    /// a request to S3 keeps failing for so long.
    pub timeout: f64,
    /// The URL of the server for `s3://` paths. By default it is `AWS_ENDPOINT_URL`, or else AWS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub s3_endpoint: Option<String>,
    /// The region of the buckets. By default it is `AWS_REGION`, or else `us-east-1`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub s3_region: Option<String>,
    /// The commands of other schemes, by name.
    pub schemes: BTreeMap<String, SchemeDesc>,
}

impl Default for StorageDesc {
    fn default() -> Self {
        Self {
            hadoop: "hadoop fs".to_owned(),
            timeout: 600.0,
            s3_endpoint: None,
            s3_region: None,
            schemes: BTreeMap::new(),
        }
    }
}

impl StorageDesc {
    setters! { into hadoop: String, value timeout: f64, some_into s3_endpoint: String, some_into s3_region: String }

    /// Gives the scheme `name`, such as `gs`, its commands.
    #[must_use]
    pub fn scheme(mut self, name: impl Into<String>, commands: SchemeDesc) -> Self {
        self.schemes.insert(name.into(), commands);
        self
    }

    /// Validates the section. The keys in its errors lack the `storage.` prefix.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        require(!self.hadoop.trim().is_empty(), "hadoop", "is empty; name the client")?;
        require(self.timeout > 0.0, "timeout", "must be above 0; `inf` waits for ever")?;
        s3::check_settings(self)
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
    /// Stores its standard input as the file, replacing any that is there.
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

/// The one spelling of a path. A local one must exist, and its links are followed.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    let (Some(text), Some(_)) = (path.to_str(), scheme_of(path)) else {
        return path.canonicalize();
    };
    let ((host, rest), mut parts) = (split_remote(text), Vec::new());
    for part in rest.trim_end_matches('/').split('/') {
        match part {
            "." => {}
            ".." if parts.len() > 1 => _ = parts.pop(),
            part => parts.push(part),
        }
    }
    Ok((host.to_owned() + &parts.join("/")).into())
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
    fn a_remote_path_is_resolved_without_leaving_its_host() {
        let real = |path: &str| real_path(Path::new(path)).unwrap().into_os_string();
        assert_eq!(real("s3://b/run/two/../one/"), "s3://b/run/one");
        assert_eq!(real("s3://b/../other"), "s3://b/../other");
    }
}
