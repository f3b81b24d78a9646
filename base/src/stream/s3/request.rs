//! One signed request, which is repeated while its failures may pass.
//!
//! A socket cannot be woken, so the request has a thread of its own. A cancelled run does not wait
//! for that thread, which ends with its current try.

use std::io::{self, ErrorKind::InvalidData, ErrorKind::NotFound};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, bounded};
use ureq::http::{self, Method, Response};

use super::Object;
use crate::cancel::{Cancel, Subscription};
use crate::error::{Error, ErrorKind, Result};

/// How long a signature is good for. Each try gets a new one.
pub(super) const VALIDITY: Duration = Duration::from_secs(3600);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Single failures are normal, so only this try's gets a warning.
const WARNED_TRY: u32 = 4;
/// No answer is larger, unless a server ignores the range that was asked for.
const LARGEST_ANSWER: u64 = 64 << 20;

pub(super) type Answer = Response<Vec<u8>>;

pub(super) enum Failure {
    Passing(String),
    Lasting(String),
    NoSuchKey(String),
}

pub(super) struct Request {
    object: Object,
    method: Method,
    sign: Box<dyn Fn(&Object) -> String + Send>,
    pub range: Option<String>,
    pub body: Vec<u8>,
}

/// A request that is under way. Dropping it ends the retries.
pub(super) struct Pending<T> {
    outcome: Receiver<Result<T>>,
    cancel: Cancel,
    _follows_run: Subscription,
}

impl<T> Pending<T> {
    pub fn wait(self) -> Result<T> {
        let lost = || Error::new(ErrorKind::Panic, "a request to S3 has panicked");
        self.cancel.recv(&self.outcome)?.ok_or_else(lost)?
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.cancel.fail(Error::new(ErrorKind::Cancelled, "the answer is no longer needed"));
    }
}

impl Request {
    pub fn new(
        object: &Object,
        method: Method,
        sign: impl Fn(&Object) -> String + Send + 'static,
    ) -> Self {
        Self { object: object.clone(), method, sign: Box::new(sign), range: None, body: Vec::new() }
    }

    pub fn send<T: Send + 'static>(self, read: fn(Answer) -> Result<T, Failure>) -> Result<T> {
        self.start(read)?.wait()
    }

    /// `read` makes the result of an answer that says it has succeeded.
    pub fn start<T: Send + 'static>(
        self,
        read: fn(Answer) -> Result<T, Failure>,
    ) -> Result<Pending<T>> {
        self.object.cancel.check()?;
        let ((sender, outcome), (cancel, _follows_run)) = (bounded(1), self.object.cancel.child());
        let own = cancel.clone();
        let thread = std::thread::Builder::new().name("s3".to_owned());
        thread.spawn(move || _ = sender.send(self.repeat(read, &own)))?;
        Ok(Pending { outcome, cancel, _follows_run })
    }

    fn repeat<T>(&self, read: fn(Answer) -> Result<T, Failure>, cancel: &Cancel) -> Result<T> {
        let (client, started) = (&self.object.client, Instant::now());
        let (seconds, mut pause, mut tries) = (client.timeout.as_secs_f64(), FIRST_PAUSE, 0);
        let describe = |problem: &str| format!("{}: {}", client.endpoint, client.redact(problem));
        loop {
            let problem = match self.try_once().and_then(read) {
                Ok(result) => return Ok(result),
                Err(Failure::Passing(problem)) => describe(&problem),
                Err(Failure::NoSuchKey(it)) => {
                    return Err(io::Error::new(NotFound, describe(&it)).into());
                }
                Err(Failure::Lasting(it)) => return Err(Error::new(ErrorKind::Io, describe(&it))),
            };
            cancel.check()?;
            let Some(left) = client.timeout.checked_sub(started.elapsed()) else {
                let problem = format!("{problem}; gave up after storage.timeout, {seconds} s");
                return Err(Error::new(ErrorKind::Io, problem));
            };
            tries += 1;
            if tries == WARNED_TRY {
                tracing::warn!("{problem}; trying again for up to {seconds} s");
            }
            let _ = cancel.closed().recv_timeout(pause.min(left));
            cancel.check()?;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    fn try_once(&self) -> Result<Answer, Failure> {
        let agent = &self.object.client.agent;
        let mut head = http::Request::builder().method(&self.method).uri((self.sign)(&self.object));
        if let Some(range) = &self.range {
            head = head.header("range", range);
        }
        let exchange = || {
            let answer = match self.method {
                Method::PUT | Method::POST => agent.run(head.body(&self.body[..])?),
                _ => agent.run(head.body(())?),
            };
            let (head, mut body) = answer?.into_parts();
            Ok(Answer::from_parts(head, body.with_config().limit(LARGEST_ANSWER).read_to_vec()?))
        };
        let answer = exchange().map_err(transport_failure)?;
        // An empty object has no range.
        let is_empty = self.range.is_some() && answer.status() == 416;
        if answer.status().is_success() || is_empty { Ok(answer) } else { Err(refusal(&answer)) }
    }
}

fn transport_failure(error: ureq::Error) -> Failure {
    use ureq::Error::*;
    match error {
        // This is how a certificate that is not trusted arrives.
        Io(error) if error.kind() == InvalidData => Failure::Lasting(format!(
            "{error}; check the endpoint's scheme, or name its authority's certificate in AWS_CA_BUNDLE"
        )),
        Io(_) | Timeout(_) | HostNotFound | ConnectionFailed | ConnectProxyFailed(_) => {
            Failure::Passing(unsigned(&error.to_string()).to_owned())
        }
        _ => Failure::Lasting(unsigned(&error.to_string()).to_owned()),
    }
}

/// A server's or a library's message, up to any signed URL's query.
fn unsigned(message: &str) -> &str {
    message.split_once("X-Amz-").map_or(message, |(before, _)| before)
}

pub(super) fn header<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// Quotes only the code and the message, since the rest of an error may repeat the request.
fn refusal(answer: &Answer) -> Failure {
    let (status, text) = (answer.status(), String::from_utf8_lossy(answer.body()));
    let element = |name: &str| {
        let (_, rest) = text.split_once(&format!("<{name}>"))?;
        Some(rest.split_once('<')?.0.trim_end_matches('.'))
    };
    let code = element("Code").or(status.canonical_reason()).unwrap_or_default();
    let message = element("Message").map_or(String::new(), |it| format!(" ({})", unsigned(it)));
    let advice = match (status.as_u16(), code, header(answer, "x-amz-bucket-region")) {
        (301 | 307 | 400, _, Some(region)) => {
            format!("; the bucket is in {region}, which storage.s3_region must name")
        }
        (_, "NoSuchBucket", _) => "; create it, or check the path and the endpoint".to_owned(),
        (401 | 403, ..) | (_, "ExpiredToken" | "InvalidToken", _) => {
            "; check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and what they may do".to_owned()
        }
        _ => String::new(),
    };
    let problem = format!("status {}, {code}{message}{advice}", status.as_u16());
    if code == "NoSuchKey" {
        return Failure::NoSuchKey(problem);
    }
    // With 200, S3 reports a failure that came after it had begun to answer.
    let may_pass = matches!(status.as_u16(), 200 | 408 | 429 | 500 | 502..=504)
        || matches!(code, "RequestTimeout" | "IncompleteBody" | "OperationAborted");
    if may_pass { Failure::Passing(problem) } else { Failure::Lasting(problem) }
}

pub(super) fn parse_xml<T, E: std::fmt::Display>(
    answer: &Answer,
    parse: fn(&str) -> Result<T, E>,
) -> Result<T, Failure> {
    let text = String::from_utf8_lossy(answer.body());
    parse(text.trim_start()).map_err(|error| match text.contains("<Error>") {
        true => refusal(answer),
        false => Failure::Lasting(format!("its answer is not S3's ({error}); check the endpoint")),
    })
}

#[cfg(test)]
mod tests {
    use rusty_s3::actions::CompleteMultipartUploadResponse;

    use super::*;

    #[test]
    fn an_error_in_an_answer_of_200_is_a_failure_that_may_pass() {
        let body = "<Error><Code>InternalError</Code><Token>secret</Token></Error>";
        let parsed = parse_xml(&Answer::new(body.into()), CompleteMultipartUploadResponse::parse);
        assert!(matches!(parsed, Err(Failure::Passing(it)) if it == "status 200, InternalError"));
    }
}
