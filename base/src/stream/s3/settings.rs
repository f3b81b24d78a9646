//! Where the server is, and the keys for it. Only the config and the environment say that: no file
//! of AWS's and no metadata service is ever asked.

use std::sync::Arc;
use std::time::Duration;

use rusty_s3::{Bucket, Credentials, UrlStyle};
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use crate::config::require;
use crate::error::{Error, IoContext, Result};
use crate::stream::{StorageDesc, duration_of};

/// A connection that is silent for so long is given up, and its request is sent again.
const SILENCE: Duration = Duration::from_secs(60);

pub struct S3 {
    pub(super) agent: Agent,
    pub(super) keys: Credentials,
    pub(super) endpoint: String,
    is_aws: bool,
    region: String,
    /// How long a failing request is repeated.
    pub(super) timeout: Duration,
}

/// The first of these variables that is set, with its name.
fn variable(names: &[&'static str]) -> Option<(&'static str, String)> {
    let value = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    names.iter().find_map(|name| Some((*name, value(*name)?.trim().to_owned())))
}

/// The keys in its errors lack the `storage.` prefix.
pub fn check_settings(storage: &StorageDesc) -> Result<()> {
    for (key, value) in [("s3_endpoint", &storage.s3_endpoint), ("s3_region", &storage.s3_region)] {
        let problem = "is for the built-in client, which storage.schemes.s3 replaces; remove one";
        require(value.is_none() || !storage.schemes.contains_key("s3"), key, problem)?;
    }
    storage.s3_endpoint.iter().try_for_each(|url| check_endpoint("s3_endpoint", url))?;
    storage.s3_region.iter().try_for_each(|region| check_region("s3_region", region))
}

/// The error does not quote the URL, since it may hold a password.
fn check_endpoint(source: &str, url: &str) -> Result<()> {
    let is_http = |url: Uri| matches!(url.scheme_str(), Some("http" | "https"));
    if url.parse().is_ok_and(is_http) && !url.contains(['@', '?', '#']) {
        return Ok(());
    }
    Err(Error::config(format!(
        "{source} must be a URL such as https://HOST:PORT, with no user, password or query"
    )))
}

/// A region becomes part of a host's name.
fn check_region(source: &str, region: &str) -> Result<()> {
    if !region.is_empty() && region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Ok(());
    }
    Err(Error::config(format!("{source} must be a region's name, such as eu-west-1")))
}

impl S3 {
    pub fn new(storage: &StorageDesc) -> Result<Self> {
        let setting = |key, value: &Option<String>, variables| {
            value.clone().map(|value| (key, value)).or_else(|| variable(variables))
        };
        let variables = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"];
        let endpoint = setting("storage.s3_endpoint", &storage.s3_endpoint, &variables);
        let region =
            setting("storage.s3_region", &storage.s3_region, &["AWS_REGION", "AWS_DEFAULT_REGION"]);
        endpoint.iter().try_for_each(|(source, url)| check_endpoint(source, url))?;
        region.iter().try_for_each(|(source, region)| check_region(source, region))?;
        let region = region.map_or("us-east-1".to_owned(), |(_, region)| region);
        let aws = || {
            let country = if region.starts_with("cn-") { ".cn" } else { "" };
            format!("https://s3.{region}.amazonaws.com{country}")
        };
        let timeout = duration_of(storage.timeout);
        Ok(Self {
            keys: keys()?,
            agent: agent(timeout.min(SILENCE))?,
            is_aws: endpoint.is_none(),
            endpoint: endpoint.map_or_else(aws, |(_, url)| url),
            region,
            timeout,
        })
    }

    pub(super) fn bucket(&self, name: &str) -> Result<Bucket> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(is_plain) {
            return Err(Error::config("it names no bucket; write s3://BUCKET/KEY"));
        }
        // AWS's certificates cover a bucket's own host only if its name has no dot.
        let is_host = name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
        let style = if self.is_aws && is_host { UrlStyle::VirtualHost } else { UrlStyle::Path };
        let unusable = |error: &dyn std::fmt::Display| {
            Error::config(format!("{} is no endpoint of S3: {error}", self.endpoint))
        };
        let url = self.endpoint.parse().map_err(|error| unusable(&error))?;
        Bucket::new(url, style, name.to_owned(), self.region.clone()).map_err(|it| unusable(&it))
    }

    pub(super) fn redact(&self, message: &str) -> String {
        let secrets = self.keys.token().into_iter().chain([self.keys.secret()]);
        secrets.fold(message.to_owned(), |message, secret| message.replace(secret, "..."))
    }
}

fn keys() -> Result<Credentials> {
    let [id, secret, token] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
        .map(|name| variable(&[name]).map(|(_, value)| value));
    match (id, secret, token) {
        (Some(id), Some(secret), None) => Ok(Credentials::new(id, secret)),
        (Some(id), Some(secret), Some(token)) => Ok(Credentials::new_with_token(id, secret, token)),
        _ => Err(Error::config(
            "s3:// paths need the variables AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; to sign in another way, give storage.schemes.s3 commands of your own",
        )),
    }
}

fn agent(silence: Duration) -> Result<Agent> {
    // Given here, since a provider that is installed would be the whole process's. The one that
    // rustls prefers has post-quantum key exchange, but brings a far larger C library.
    #[allow(deprecated)]
    let ciphers = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(ciphers).root_certs(roots()?);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        // A signature is good for one host, and a signed URL must reach no other.
        .max_redirects(0)
        .timeout_resolve(Some(silence))
        .timeout_connect(Some(silence))
        .timeout_per_read(Some(silence))
        .timeout_per_write(Some(silence));
    Ok(config.build().new_agent())
}

fn roots() -> Result<RootCerts> {
    let Some((name, path)) = variable(&["AWS_CA_BUNDLE"]) else { return Ok(RootCerts::WebPki) };
    let pem = std::fs::read(&path).cannot(&format!("read {name},"), path.as_ref())?;
    let certificates = Vec::from_iter(parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    }));
    if certificates.is_empty() {
        return Err(Error::config(format!("{name} names {path}, which has no PEM certificate")));
    }
    Ok(RootCerts::new_with_certs(&certificates))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_would_leak_or_be_ignored_are_refused() {
        let with = |url: &str| StorageDesc::default().s3_endpoint(url);
        with("http://127.0.0.1:9000").s3_region("eu-west-1").check().unwrap();
        for url in ["127.0.0.1:9000", "ftp://h", "http://me:hunter2@h", "http://h/?hunter2"] {
            let error = with(url).check().unwrap_err().to_string();
            assert!(error.contains("must be a URL") && !error.contains("hunter2"), "{error}");
        }
        assert!(StorageDesc::default().s3_region("a.example/").check().is_err());
        let both = with("http://h").scheme("s3", Default::default());
        assert_eq!(both.check().unwrap_err().key(), Some("s3_endpoint"));
    }
}
