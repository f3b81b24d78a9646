//! `oxteam serve`.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use clap::builder::RangedU64ValueParser;
use oxteam::{Error, ErrorKind, Predictor, PredictorBuilder, Result, ServedModel};
use oxteam_base::stream::scheme_of;
use oxteam_serve::{Model, Options, Server};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::console;
use crate::saved::{DiskArgs, joined_table};
use crate::signals::StopSignals;
use crate::storage::StorageArgs;

const TOKEN_VARIABLE: &str = "OXTEAM_TOKEN";
/// How often the requests are compared with the training's rows.
const CHECK_PERIOD: Duration = Duration::from_secs(60);
/// After a model could not be loaded, the next look waits this long.
const PAUSE: Duration = Duration::from_secs(1);
/// The descriptors that connections leave for the files of a new version.
const RESERVED_FILES: u64 = 700;

#[derive(clap::Args)]
pub struct ServeArgs {
    /// A folder of published versions, such as OUTPUT/published, a model folder, or a checkpoint
    model: PathBuf,
    /// The address to listen on; 0.0.0.0 takes requests from other machines
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port, and logs it
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The model's name in the routes
    #[arg(long, default_value = "model", value_parser = model_name)]
    name: String,
    /// Require the bearer token in this file; the variable OXTEAM_TOKEN does the same
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Layers to give, in the place of the model's outputs
    #[arg(long, value_delimiter = ',', value_name = "LAYER,...")]
    outputs: Vec<String>,
    /// Read a joined table from this file, in place of the one that the model carries
    #[arg(long, value_name = "[COLUMN=]FILE", value_parser = joined_table)]
    join: Vec<(Option<String>, PathBuf)>,
    #[command(flatten)]
    disk: DiskArgs,
    /// In retrieval, also give items that the user has already had
    #[arg(long)]
    repeats: bool,
    /// In retrieval, search only the PROBES best clusters of items for each user
    #[arg(long, value_name = "PROBES", num_args = 0..=1, require_equals = true, default_missing_value = "64")]
    approximate: Option<usize>,
    /// The seconds between two looks for a new version [default: 0.1, or 5 on another system]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    poll_seconds: Option<Duration>,
    /// A larger body gets 413
    #[arg(long, value_name = "MB", default_value_t = 16, value_parser = up_to(256))]
    max_body_mb: usize,
    /// A request with more rows gets 413
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = up_to(10_000_000))]
    max_rows: usize,
    /// While so many requests are under way, another gets 503
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = up_to(1_000_000))]
    max_requests: usize,
    /// While so many connections are open, another gets 503
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = up_to(1_000_000))]
    max_connections: usize,
    /// The seconds that a client may be idle, take to send a request, or leave an answer unread
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    timeout: Duration,
    /// The threads that score [default: one for each core]
    #[arg(long, value_name = "N", value_parser = up_to(4096))]
    threads: Option<usize>,
    #[command(flatten)]
    storage: StorageArgs,
}

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|it| (0.001..=86_400.0).contains(it));
    seconds.map(Duration::from_secs_f64).ok_or("must be a number from 0.001 to 86400")
}

fn model_name(name: &str) -> Result<String, &'static str> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && !name.is_empty() {
        Ok(name.to_owned())
    } else {
        Err("may have only letters, digits, -, _ and .")
    }
}

pub fn run(args: ServeArgs) -> Result<()> {
    console::init_logging();
    let options = Options {
        token: token(&args)?,
        name: args.name,
        max_body: args.max_body_mb << 20,
        max_rows: args.max_rows,
        max_requests: args.max_requests,
        max_connections: allowed_connections(args.max_connections),
        timeout: args.timeout,
        threads: args.threads.unwrap_or_else(oxteam_base::cores),
    };
    let server = Server::bind(&args.host, args.port)?;
    args.storage.read()?;
    let builder = args.disk.apply(Predictor::builder(&args.model).outputs(args.outputs));
    let builder = args.storage.set.into_iter().fold(builder, PredictorBuilder::set);
    let usual = Duration::from_millis(if scheme_of(&args.model).is_some() { 5000 } else { 100 });
    let period = args.poll_seconds.unwrap_or(usual);
    let builder = args
        .join
        .into_iter()
        .fold(builder, |it, (on, file)| it.join(on.unwrap_or_default(), [file]));
    let (model, address) =
        (ServedModel::new(builder, args.repeats, args.approximate), server.address()?);
    if !refresh(&model)? {
        tracing::warn!(
            "{} has no version yet; until it has, the server is not ready",
            args.model.display()
        );
    }
    if !address.ip().is_loopback() && options.token.is_none() {
        tracing::warn!(
            "anyone who reaches {address} can use the model; to require a token, give --token-file"
        );
    }
    let mut signals = StopSignals::register()?;
    tracing::info!("listening on http://{address}");

    std::thread::scope(|scope| {
        let ((running, ended), watched) = (mpsc::channel(), &*model);
        let watcher = std::thread::Builder::new().name("refresh".to_owned());
        let watcher = watcher.spawn_scoped(scope, move || watch(watched, period, &ended))?;
        let served = server.run(model.clone(), options, || signals.poll() || watcher.is_finished());
        drop(running);
        model.stop();
        watcher.join().map_err(|_| Error::other("the loading of a model has panicked")).and(served)
    })?;
    tracing::info!("stopped");
    Ok(())
}

fn refresh(model: &ServedModel) -> Result<bool> {
    let is_new = model.refresh()?;
    if is_new && let Some(status) = model.status() {
        tracing::info!("serving version {}", status.version);
    }
    Ok(is_new)
}

/// Takes each new version, until the server has `ended`.
fn watch(model: &ServedModel, period: Duration, ended: &Receiver<()>) {
    let (mut wait, mut checked, mut last_problem) = (period, Instant::now(), String::new());
    while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
        wait = period;
        if let Err(error) = refresh(model)
            && error.kind() != ErrorKind::Cancelled
        {
            let problem = match model.status() {
                Some(status) => format!("{error}; version {} goes on", status.version),
                None => format!("{error}; the server is not ready yet"),
            };
            if problem != last_problem {
                tracing::warn!("{problem}");
            }
            (wait, last_problem) = (period.max(PAUSE), problem);
        }
        if checked.elapsed() >= CHECK_PERIOD {
            model.check_inputs();
            checked = Instant::now();
        }
    }
}

/// It is never an argument, as other users of the machine can see those.
fn token(args: &ServeArgs) -> Result<Option<String>> {
    let (source, text) = match (&args.token_file, std::env::var_os(TOKEN_VARIABLE)) {
        (Some(path), _) => {
            let unread = |error| {
                Error::config(format!("cannot read --token-file {}: {error}", path.display()))
            };
            (path.display().to_string(), std::fs::read_to_string(path).map_err(unread)?)
        }
        (None, Some(text)) => (TOKEN_VARIABLE.to_owned(), text.to_string_lossy().into_owned()),
        (None, None) => return Ok(None),
    };
    let token = text.trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::config(format!(
            "{source} must hold the token as one word of ASCII characters"
        )));
    }
    Ok(Some(token.to_owned()))
}

/// Raises the limit on open files as far as these connections need and the system allows.
fn allowed_connections(wanted: usize) -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let needed = (wanted as u64 + RESERVED_FILES).min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < needed) {
        // If this fails, the limit that is read next says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(needed), maximum });
    }
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let allowed = files.saturating_sub(RESERVED_FILES).max(files / 4).min(wanted as u64) as usize;
    if allowed < wanted {
        tracing::warn!(
            "the limit of {files} open files leaves room for only {allowed} connections; raise it with ulimit -n"
        );
    }
    allowed
}
