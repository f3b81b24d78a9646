//! Writing an object, which appears whole or not at all. A large one goes up in parts, each sent
//! while the next is filled.

use std::time::Duration;

use rusty_s3::S3Action;
use rusty_s3::actions::{CompleteMultipartUploadResponse, CreateMultipartUpload};
use ureq::http::Method;

use super::Object;
use super::request::{Failure, Pending, Request, VALIDITY, header, parse_xml};
use crate::error::{Error, Result};

const MOST_PARTS: usize = 10_000;
/// How long a failed run waits for the server to drop its parts.
const ABORT_WAIT: Duration = Duration::from_secs(2);

/// S3 takes parts of 5 MiB to 5 GiB. They grow, since the object's length is not known.
fn part_bytes(index: usize) -> usize {
    (8 << 20) << (index / 1000)
}

pub struct Upload {
    object: Object,
    buffer: Vec<u8>,
    length: u64,
    /// The id of a multipart upload that has begun and is not complete.
    id: Option<String>,
    etags: Vec<String>,
    in_flight: Option<Pending<String>>,
}

impl Upload {
    pub fn new(object: Object) -> Self {
        Self { object, buffer: Vec::new(), length: 0, id: None, etags: Vec::new(), in_flight: None }
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.length += bytes.len() as u64;
        while !bytes.is_empty() {
            let limit = part_bytes(self.etags.len() + usize::from(self.in_flight.is_some()));
            match limit - self.buffer.len() {
                0 => self.send_part()?,
                room => {
                    let (now, later) = bytes.split_at(room.min(bytes.len()));
                    self.buffer.extend_from_slice(now);
                    bytes = later;
                }
            }
        }
        Ok(())
    }

    /// Makes the object appear.
    pub fn finish(&mut self) -> Result<()> {
        let Some(id) = self.id.clone() else {
            let sign = |it: &Object| it.bucket.put_object(it.keys(), &it.key).sign(VALIDITY).into();
            let mut request = Request::new(&self.object, Method::PUT, sign);
            request.body = std::mem::take(&mut self.buffer);
            return request.send(|_| Ok(()));
        };
        self.send_part().and_then(|()| self.wait_for_part())?;
        let (Object { bucket, key, .. }, etags) = (&self.object, self.etags.iter().map(|it| &**it));
        let body = bucket.complete_multipart_upload(None, key, &id, etags).body();
        let mut request = Request::new(&self.object, Method::POST, move |it| {
            let etags = std::iter::empty();
            it.bucket
                .complete_multipart_upload(it.keys(), &it.key, &id, etags)
                .sign(VALIDITY)
                .into()
        });
        request.body = body.into_bytes();
        match request.send(|answer| parse_xml(&answer, CompleteMultipartUploadResponse::parse)) {
            // An earlier try has completed it, and its answer was lost.
            Err(error) if error.to_string().contains("NoSuchUpload") && self.has_appeared()? => {}
            completed => _ = completed?,
        }
        self.id = None;
        Ok(())
    }

    fn has_appeared(&self) -> Result<bool> {
        let key = &self.object.key;
        let found = self.object.page(key.clone(), None, 1)?.contents;
        Ok(found.iter().any(|it| it.key == *key && it.size == Some(self.length)))
    }

    fn wait_for_part(&mut self) -> Result<()> {
        self.etags.extend(self.in_flight.take().map(Pending::wait).transpose()?);
        Ok(())
    }

    fn send_part(&mut self) -> Result<()> {
        self.wait_for_part()?;
        if self.etags.len() == MOST_PARTS {
            return Err(Error::config("it is too large for one object; write more files"));
        }
        let (id, number) = (self.begin()?, self.etags.len() as u16 + 1);
        let mut request = Request::new(&self.object, Method::PUT, move |it| {
            it.bucket.upload_part(it.keys(), &it.key, number, &id).sign(VALIDITY).into()
        });
        request.body = std::mem::take(&mut self.buffer);
        self.in_flight = Some(request.start(|answer| {
            let missing = || Failure::Lasting("it gave a part no ETag".to_owned());
            header(&answer, "etag").map(str::to_owned).ok_or_else(missing)
        })?);
        Ok(())
    }

    fn begin(&mut self) -> Result<String> {
        if let Some(id) = &self.id {
            return Ok(id.clone());
        }
        let request = Request::new(&self.object, Method::POST, |it| {
            it.bucket.create_multipart_upload(it.keys(), &it.key).sign(VALIDITY).into()
        });
        let begun = request.send(|it| parse_xml(&it, CreateMultipartUpload::parse_response))?;
        Ok(self.id.insert(begun.upload_id().to_owned()).clone())
    }
}

impl Drop for Upload {
    /// The parts of an upload that is left open are stored and billed, though no listing shows them.
    fn drop(&mut self) {
        let (Some(id), Object { client, bucket, key, .. }) = (&self.id, &self.object) else {
            return;
        };
        self.in_flight = None;
        let url = bucket.abort_multipart_upload(self.object.keys(), key, id).sign(VALIDITY);
        let request = client.agent.delete(url.as_str()).config().timeout_global(Some(ABORT_WAIT));
        // The run has already failed for another reason.
        let _ = request.build().call();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_within_the_limits_of_s3_and_add_up_to_terabytes() {
        let sizes = (0..MOST_PARTS).map(part_bytes);
        assert!(sizes.clone().all(|bytes| (5 << 20..=5 << 30).contains(&bytes)));
        assert!(sizes.sum::<usize>() > 5 << 40);
    }
}
