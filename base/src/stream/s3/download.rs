//! An object as a stream. It is read in ranges, each fetched while the one before is consumed.

use std::io::{self, Cursor, Read};

use rusty_s3::S3Action;
use ureq::http::Method;

use super::Object;
use super::request::{Answer, Failure, Pending, Request, VALIDITY, header};
use crate::error::{Error, ErrorKind, Result};

/// The ranges start small, since many readers want only a file's first bytes.
const FIRST_RANGE: u64 = 256 << 10;
const LARGEST_RANGE: u64 = 8 << 20;

struct Range {
    start: u64,
    bytes: Vec<u8>,
    /// The whole object's length and ETag.
    version: (u64, Option<String>),
}

pub struct Download {
    object: Object,
    current: Cursor<Vec<u8>>,
    next: Option<Pending<Range>>,
    /// The offset after `current`.
    received: u64,
    version: Option<(u64, Option<String>)>,
}

impl Download {
    pub fn new(object: Object) -> Self {
        Self { object, current: Cursor::default(), next: None, received: 0, version: None }
    }

    fn has_more(&self) -> bool {
        self.version.as_ref().is_none_or(|(length, _)| self.received < *length)
    }

    fn request(&self) -> Result<Pending<Range>> {
        let sign = |it: &Object| it.bucket.get_object(it.keys(), &it.key).sign(VALIDITY).into();
        let mut request = Request::new(&self.object, Method::GET, sign);
        let length = self.received.saturating_mul(4).clamp(FIRST_RANGE, LARGEST_RANGE);
        request.range = Some(format!("bytes={}-{}", self.received, self.received + length - 1));
        request.start(read_range)
    }

    fn advance(&mut self) -> Result<()> {
        let pending = self.next.take().map_or_else(|| self.request(), Ok)?;
        let Range { start, bytes, version } = pending.wait()?;
        let is_first = self.version.is_none();
        if start != self.received || *self.version.get_or_insert(version.clone()) != version {
            let problem = "it was replaced while it was read; run again once nothing rewrites it";
            return Err(Error::new(ErrorKind::Io, problem));
        }
        self.received += bytes.len() as u64;
        self.current = Cursor::new(bytes);
        if self.has_more() && !is_first {
            self.next = Some(self.request()?);
        }
        Ok(())
    }
}

fn read_range(answer: Answer) -> Result<Range, Failure> {
    let (etag, count) = (header(&answer, "etag").map(str::to_owned), answer.body().len() as u64);
    let content_range = || {
        let (range, length) = header(&answer, "content-range")?.split_once('/')?;
        let start = range.strip_prefix("bytes ")?.split_once('-')?.0;
        Some((start.parse().ok()?, length.parse().ok()?))
    };
    let (start, length) = match (answer.status().as_u16(), content_range()) {
        (416, _) => return Ok(Range { start: 0, bytes: Vec::new(), version: (0, None) }),
        (206, Some(range)) if count > 0 => range,
        (200, _) => (0, count),
        _ => return Err(Failure::Lasting("it sent a range without saying which".to_owned())),
    };
    Ok(Range { start, bytes: answer.into_body(), version: (length, etag) })
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.position() == self.current.get_ref().len() as u64 && self.has_more() {
            self.advance().map_err(io::Error::other)?;
        }
        self.current.read(buffer)
    }
}
