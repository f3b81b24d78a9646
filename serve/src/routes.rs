//! Which request gets which answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use oxteam_base::{Error, ErrorKind, catch_panic};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::metrics::Metrics;
use crate::model::{Model, Sample, Status};
use crate::open_inference::{model_config, model_metadata, server_metadata};
use crate::options::Options;
use crate::scoring::{Compression, Form, Request, decode, too_long};

const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");
/// A request within both of these is scored on the thread that has read it, which is quicker than
/// handing it on, and holds that thread's other clients up only briefly.
const SMALL_BYTES: usize = 16 << 10;
const SMALL_ROWS: usize = 16;
/// A client that is still sending when its connection closes may never see why. So the body of a request
/// that is refused is read on, for this long at most.
const DRAIN: Duration = Duration::from_secs(1);

/// A larger answer may not fit the socket's buffer.
const LARGE_ANSWER: usize = 64 << 10;

/// An answer whose request counts as under way until the client has taken it.
struct Unsent {
    body: Vec<u8>,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

type Response = hyper::Response<Full<Bytes>>;

/// An answer other than 200.
struct Refusal(StatusCode, String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match (error.kind(), error.key()) {
            (ErrorKind::Data, Some(_)) => StatusCode::PAYLOAD_TOO_LARGE,
            (ErrorKind::Data | ErrorKind::Config, _) => StatusCode::BAD_REQUEST,
            _ => {
                tracing::warn!("a request has failed: {error}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Self(code, error.to_string())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Live,
    Ready,
    Server,
    Metadata,
    Config,
    Metrics,
    Infer,
    Predict,
    Recommend,
}

/// A route, with the model and the version that its path names.
struct Target<'a> {
    route: Route,
    model: Option<&'a str>,
    version: Option<&'a str>,
}

impl<'a> Target<'a> {
    fn of(path: &'a str) -> Option<Self> {
        let parts = Vec::from_iter(path.trim_matches('/').split('/'));
        let (model, version, rest) = match &parts[..] {
            ["v2", "models", model, "versions", version, rest @ ..] => {
                (Some(*model), Some(*version), rest)
            }
            ["v2", "models", model, rest @ ..] => (Some(*model), None, rest),
            all => (None, None, all),
        };
        let route = match (model, rest) {
            (Some(_), []) => Route::Metadata,
            (Some(_), ["config"]) => Route::Config,
            (Some(_), ["infer"]) => Route::Infer,
            (Some(_), ["ready"]) | (None, ["v2", "health", "ready"]) => Route::Ready,
            (None, ["v2", "health", "live"]) => Route::Live,
            (None, ["v2"]) => Route::Server,
            (None, ["metrics"]) => Route::Metrics,
            (None, ["predict"]) => Route::Predict,
            (None, ["recommend"]) => Route::Recommend,
            _ => return None,
        };
        Some(Self { route, model, version })
    }
}

impl Route {
    /// Its label in the metrics, if it scores.
    fn scoring_name(self) -> Option<&'static str> {
        match self {
            Self::Infer => Some("infer"),
            Self::Predict => Some("predict"),
            Self::Recommend => Some("recommend"),
            _ => None,
        }
    }
}

pub struct Service {
    pub options: Options,
    model: Arc<dyn Model>,
    metrics: Metrics,
    in_flight: Arc<Semaphore>,
}

impl Service {
    pub fn new(model: Arc<dyn Model>, options: Options) -> Result<Self, Error> {
        let in_flight = Arc::new(Semaphore::new(options.max_requests));
        Ok(Self { options, model, metrics: Metrics::new().map_err(Error::other)?, in_flight })
    }

    pub async fn answer(self: Arc<Self>, request: hyper::Request<Incoming>) -> Response {
        let ((head, mut body), started) = (request.into_parts(), Instant::now());
        let target = Target::of(head.uri.path());
        let label = target.as_ref().and_then(|it| it.route.scoring_name()).unwrap_or("other");
        let response = match self.route(target, &head, &mut body).await {
            Ok(response) => response,
            Err(Refusal(code, message)) => {
                // A client that waits for "100 Continue" sends no body unless that is read.
                if !head.headers.contains_key(header::EXPECT) && code != StatusCode::REQUEST_TIMEOUT
                {
                    let _ = timeout(DRAIN, async { while let Some(Ok(_)) = body.frame().await {} })
                        .await;
                }
                refuse(code, &message)
            }
        };
        self.metrics.count(label, response.status().as_str(), started.elapsed());
        response
    }

    async fn route(
        self: &Arc<Self>,
        target: Option<Target<'_>>,
        head: &Parts,
        body: &mut Incoming,
    ) -> Result<Response, Refusal> {
        let Options { name, max_rows, .. } = &self.options;
        if !target.as_ref().is_some_and(|it| matches!(it.route, Route::Live | Route::Ready)) {
            self.authorize(head)?;
        }
        let Target { route, model, version } = target.ok_or_else(|| {
            let routes = format!("POST /v2/models/{name}/infer, POST /predict, POST /recommend, GET /v2/models/{name}, GET /v2/health/ready or GET /metrics");
            Refusal(StatusCode::NOT_FOUND, format!("there is no such route; use {routes}"))
        })?;
        if model.is_some_and(|model| model != name) {
            return Err(Refusal(
                StatusCode::NOT_FOUND,
                format!("there is no such model; the one here is called `{name}`"),
            ));
        }
        let method = if route.scoring_name().is_some() { Method::POST } else { Method::GET };
        if head.method != method && (&head.method, &method) != (&Method::HEAD, &Method::GET) {
            return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, method.to_string()));
        }
        let not_ready = || {
            Refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                "no version of the model has been published yet".to_owned(),
            )
        };
        let status = || {
            let status = self.model.status().ok_or_else(not_ready)?;
            check_version(version, status.version).map(|()| status)
        };
        let description = || status().and_then(|_| self.model.describe().ok_or_else(not_ready));
        Ok(match route {
            Route::Live => json_response(&json!({ "live": true })),
            Route::Ready => {
                status().map(|_| json_response(&json!({ "name": name, "ready": true })))?
            }
            Route::Server => json_response(&server_metadata()),
            Route::Metadata => json_response(&model_metadata(name, &description()?)),
            Route::Config => json_response(&model_config(name, &description()?, *max_rows)),
            Route::Metrics => self.render_metrics()?,
            _ => self.score(route, (status()?, version), head, body).await?,
        })
    }

    fn authorize(&self, head: &Parts) -> Result<(), Refusal> {
        let Some(token) = &self.options.token else { return Ok(()) };
        let given = head
            .headers
            .get(header::AUTHORIZATION)
            .and_then(|it| it.to_str().ok()?.split_once(' '));
        let is_right = |(scheme, given): (&str, &str)| {
            scheme.eq_ignore_ascii_case("bearer")
                && given.trim().as_bytes().ct_eq(token.as_bytes()).into()
        };
        if given.is_some_and(is_right) {
            return Ok(());
        }
        Err(Refusal(
            StatusCode::UNAUTHORIZED,
            "this server needs its token, in the header `Authorization: Bearer TOKEN`".to_owned(),
        ))
    }

    fn render_metrics(&self) -> Result<Response, Error> {
        let mut samples = self.model.samples();
        samples.push(Sample {
            name: "oxteam_requests_in_flight",
            help: "Requests that are being received, queued, scored or sent.",
            column: None,
            value: (self.options.max_requests - self.in_flight.available_permits()) as f64,
        });
        let text = self.metrics.render(&samples).map_err(Error::other)?;
        Ok(response(text.into_bytes(), "text/plain; version=0.0.4; charset=utf-8"))
    }

    async fn score(
        self: &Arc<Self>,
        route: Route,
        (status, version): (Status, Option<&str>),
        head: &Parts,
        body: &mut Incoming,
    ) -> Result<Response, Refusal> {
        let (form, compression) = (form_of(route, status, head)?, compression_of(head)?);
        if body.size_hint().lower() > self.options.max_body as u64 {
            return Err(too_long(&self.options).into());
        }
        let Ok(permit) = Arc::clone(&self.in_flight).try_acquire_owned() else {
            let problem = format!(
                "--max-requests: {} requests are under way; try again shortly",
                self.options.max_requests
            );
            return Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, problem));
        };
        let body = self.receive(body).await?;
        let mut small = None;
        if body.len() <= SMALL_BYTES && compression.is_none() && !status.retrieves {
            let request = small.insert(decode(&body, form, &self.options)?);
            if request.columns.rows <= SMALL_ROWS {
                return self.respond(request, version, permit);
            }
        }
        let (this, version) = (Arc::clone(self), version.map(str::to_owned));
        let work = move || {
            // The work goes on if the client leaves, and counts until it is done.
            let options = &this.options;
            let plain = compression.map(|it| it.undo(&body, options)).transpose()?;
            let request = small
                .map_or_else(|| decode(plain.as_deref().unwrap_or(&body), form, options), Ok)?;
            this.respond(&request, version.as_deref(), permit)
        };
        spawn_blocking(work).await.map_err(Error::other)?
    }

    async fn receive(&self, body: &mut Incoming) -> Result<Bytes, Refusal> {
        let options = &self.options;
        match timeout(options.timeout, Limited::new(body, options.max_body).collect()).await {
            Ok(Ok(whole)) => Ok(whole.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_long(options).into()),
            Ok(Err(error)) => Err(Error::data(format!("the body cannot be read: {error}")).into()),
            Err(_) => {
                let problem =
                    format!("--timeout: the body has not arrived within {:?}", options.timeout);
                Err(Refusal(StatusCode::REQUEST_TIMEOUT, problem))
            }
        }
    }

    fn respond(
        &self,
        request: &Request,
        version: Option<&str>,
        permit: OwnedSemaphorePermit,
    ) -> Result<Response, Refusal> {
        let answer = catch_panic(|| request.answer(&*self.model))?;
        check_version(version, answer.version)?;
        let (body, json_length) = request.encode(&answer, &self.options)?;
        let body = if body.len() > LARGE_ANSWER {
            Bytes::from_owner(Unsent { body, _permit: permit })
        } else {
            body.into()
        };
        self.metrics.rows.inc_by(request.columns.rows as u64);
        let mut response = response(
            body,
            if json_length.is_some() { "application/octet-stream" } else { "application/json" },
        );
        response
            .headers_mut()
            .extend(json_length.map(|length| (JSON_LENGTH, HeaderValue::from(length))));
        Ok(response)
    }
}

fn check_version(asked: Option<&str>, served: u64) -> Result<(), Refusal> {
    if asked.is_none_or(|asked| asked.parse() == Ok(served)) {
        return Ok(());
    }
    Err(Refusal(
        StatusCode::NOT_FOUND,
        format!("only version {served} is served now; name no version, to get the current one"),
    ))
}

fn form_of(route: Route, status: Status, head: &Parts) -> Result<Form, Error> {
    let query = head.uri.query().filter(|query| !query.is_empty());
    match (route, status.retrieves) {
        (Route::Infer, _) => {
            let wrong = || Error::data("Inference-Header-Content-Length is no number");
            let parse = |it: &HeaderValue| {
                it.to_str().ok().and_then(|it| it.parse().ok()).ok_or_else(wrong)
            };
            Ok(Form::Tensors(head.headers.get(JSON_LENGTH).map(parse).transpose()?))
        }
        (Route::Predict, true) => {
            Err(Error::data("this model finds items, and scores no rows; use /recommend"))
        }
        (Route::Recommend, false) => {
            Err(Error::data("this model scores rows, and finds no items; use /predict"))
        }
        _ => {
            let wrong = || Error::data("the only query is that of /recommend?top=NUMBER");
            let parse = |query: &str| {
                query.strip_prefix("top=").and_then(|it| it.parse().ok()).ok_or_else(wrong)
            };
            Ok(Form::Plain(query.map(parse).transpose()?))
        }
    }
}

fn compression_of(head: &Parts) -> Result<Option<Compression>, Refusal> {
    match head
        .headers
        .get(header::CONTENT_ENCODING)
        .map(|it| it.as_bytes().to_ascii_lowercase())
        .as_deref()
    {
        None | Some(b"identity") => Ok(None),
        Some(b"gzip") => Ok(Some(Compression::Gzip)),
        Some(b"deflate") => Ok(Some(Compression::Deflate)),
        _ => Err(Refusal(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "Content-Encoding can be gzip or deflate".to_owned(),
        )),
    }
}

fn response(body: impl Into<Bytes>, content_type: &'static str) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn json_response(value: &Value) -> Response {
    response(format!("{value}\n").into_bytes(), "application/json")
}

/// The message of a 405 is the method that the route takes.
fn refuse(code: StatusCode, message: &str) -> Response {
    let (message, extra) = match code {
        StatusCode::METHOD_NOT_ALLOWED => {
            (&*format!("this route takes {message}"), Some((header::ALLOW, message)))
        }
        StatusCode::UNAUTHORIZED => (message, Some((header::WWW_AUTHENTICATE, "Bearer"))),
        StatusCode::SERVICE_UNAVAILABLE => (message, Some((header::RETRY_AFTER, "1"))),
        _ => (message, None),
    };
    let mut response = json_response(&json!({ "error": message }));
    *response.status_mut() = code;
    response
        .headers_mut()
        .extend(extra.and_then(|(name, value)| Some((name, HeaderValue::from_str(value).ok()?))));
    response
}

/// The answer on a connection beyond the limit, which is then closed.
pub fn too_many_connections() -> Response {
    refuse(
        StatusCode::SERVICE_UNAVAILABLE,
        "--max-connections: too many connections are open; try again shortly",
    )
}
