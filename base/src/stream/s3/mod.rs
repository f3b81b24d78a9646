//! The built-in client of S3, and of servers that speak its protocol.
//!
//! Each request carries a bounded piece of an object in memory, so any of them can be repeated.

mod download;
mod request;
mod settings;
mod upload;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rusty_s3::actions::{ListObjectsV2, ListObjectsV2Response};
use rusty_s3::{Bucket, S3Action};
use ureq::http::Method;

pub(super) use self::download::Download;
use self::request::{Request, VALIDITY, parse_xml};
pub(super) use self::settings::{S3, check_settings};
pub(super) use self::upload::Upload;
use super::split_remote;
use crate::cancel::Cancel;
use crate::error::{Error, Result};

/// An object, or the folder of those whose keys start with its key and a slash.
#[derive(Clone)]
pub(super) struct Object {
    client: Arc<S3>,
    bucket: Bucket,
    key: String,
    cancel: Cancel,
}

impl Object {
    pub fn new(client: &Arc<S3>, path: &Path, cancel: &Cancel) -> Result<Self> {
        let text = path.to_string_lossy();
        let (host, key) = split_remote(&text);
        let bucket = client.bucket(host.strip_prefix("s3://").unwrap_or_default())?;
        // A URL or a server would resolve these, and so name another object.
        if key.contains("//") || key.split('/').any(|part| part == "." || part == "..") {
            return Err(Error::config(
                "an s3:// path cannot have `.` or `..` as a part, or `//` after its bucket",
            ));
        }
        let key = key.strip_prefix('/').unwrap_or(key).to_owned();
        Ok(Self { client: Arc::clone(client), bucket, key, cancel: cancel.clone() })
    }

    /// The objects in the folder, with their sizes. With `or_itself`, else the object of this key.
    pub fn list(&self, or_itself: bool) -> Result<Vec<(PathBuf, Option<u64>)>> {
        let is_folder = self.key.is_empty() || self.key.ends_with('/');
        let prefix = format!("{}{}", self.key, if is_folder { "" } else { "/" });
        let (mut found, mut next) = (Vec::new(), None);
        loop {
            let page = self.page(prefix.clone(), next, 1000)?;
            found.extend(page.contents);
            next = page.next_continuation_token;
            if next.is_none() {
                break;
            }
        }
        if found.is_empty() && or_itself && !is_folder {
            found = self.page(self.key.clone(), None, 1)?.contents;
            found.retain(|it| it.key == self.key);
        }
        // Consoles and Hadoop mark a folder with an empty object.
        found.retain(|it| !it.key.ends_with('/'));
        let path = |key: &str| format!("s3://{}/{key}", self.bucket.name()).into();
        Ok(found.iter().map(|it| (path(&it.key), it.size)).collect())
    }

    fn page(
        &self,
        prefix: String,
        token: Option<String>,
        most: usize,
    ) -> Result<ListObjectsV2Response> {
        let request = Request::new(self, Method::GET, move |it| {
            let mut list = it.bucket.list_objects_v2(it.keys());
            list.with_prefix(&prefix);
            list.with_max_keys(most);
            token.iter().for_each(|token| list.with_continuation_token(token));
            list.sign(VALIDITY).into()
        });
        request.send(|answer| parse_xml(&answer, ListObjectsV2::parse_response))
    }

    pub fn remove(&self) -> Result<()> {
        let sign = |it: &Self| it.bucket.delete_object(it.keys(), &it.key).sign(VALIDITY).into();
        Request::new(self, Method::DELETE, sign).send(|_| Ok(()))
    }

    fn keys(&self) -> Option<&rusty_s3::Credentials> {
        Some(&self.client.keys)
    }
}
