//! The server's settings.

use std::time::Duration;

use oxteam_base::{Error, Result};

/// Once inputs with one row stand for all rows, a request may be this many times the largest body.
const EXPANSION: usize = 8;

/// The model's name, who may ask, and the limits.
pub struct Options {
    /// The model's name in the routes.
    pub name: String,
    /// The bearer token that all routes but those of health require.
    pub token: Option<String>,
    /// The most bytes of a request's body, also once it is decompressed.
    pub max_body: usize,
    /// The most rows of a request.
    pub max_rows: usize,
    /// The most requests that are being received, queued or scored.
    pub max_requests: usize,
    /// The most open connections.
    pub max_connections: usize,
    /// How long a client may take to send its head, to send its body, or to take some of an answer.
    pub timeout: Duration,
    /// The number of threads that talk to clients, and of those that score large requests.
    pub threads: usize,
}

impl Options {
    pub(crate) fn max_parsed(&self) -> usize {
        EXPANSION.saturating_mul(self.max_body)
    }

    /// Refuses a request with too many rows, or too many `bytes` in them. Its error has a key, as no
    /// other about a request has.
    pub(crate) fn check_size(&self, rows: usize, bytes: usize) -> Result<()> {
        let (key, problem) = match self.max_parsed() {
            _ if rows > self.max_rows => {
                ("--max-rows", format!("the request has more than {} rows", self.max_rows))
            }
            most if bytes > most => (
                "--max-body-mb",
                format!(
                    "the request's rows, each with all of its values, take more than {most} bytes"
                ),
            ),
            _ => return Ok(()),
        };
        Err(Error::data(format!("{problem}; send fewer rows at a time")).at(key))
    }
}
