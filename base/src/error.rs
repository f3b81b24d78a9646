//! The one error type.

use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;

/// A result whose error is oxteam's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The description of the run, or a call's argument, is wrong.
    Config,
    /// An input file or row is wrong.
    Data,
    /// The system refused a read, a write, memory or a thread.
    Io,
    /// A converter or pipe command failed.
    Command,
    /// A GPU, its driver or a CUDA library is missing, too small or has failed.
    Device,
    /// Ranks disagree, one of them has stalled or failed, or MPI is missing.
    Collective,
    /// Training diverged.
    Numeric,
    /// A thread panicked.
    Panic,
    /// The run was stopped through its cancel handle.
    Cancelled,
    /// Raised by the application's own reader, op, worker or callback.
    Other,
}

/// An error that says what went wrong, where, and what to do.
///
/// It is cheap to clone, since one cause ends many threads.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    key: Option<String>,
    excerpt: Option<String>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details { kind, message, key: None, excerpt: None, source: None }))
    }

    /// Wraps an application's own error or message.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let error = error.into();
        let mut this = Self::new(ErrorKind::Other, error.to_string());
        this.0.source = Some(error.into());
        this
    }

    /// An error of kind [`ErrorKind::Config`].
    pub fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    /// An error of kind [`ErrorKind::Data`].
    pub fn data(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    /// The kind of error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The config key at fault, such as `model.layers[2].units`.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// Prefixes the error's config key: `at("dump")` turns `path` into `dump.path`.
    #[doc(hidden)]
    pub fn at(mut self, key: impl fmt::Display) -> Self {
        let key = key.to_string();
        self.0.key = match self.0.key.take() {
            inner if key.is_empty() => inner,
            Some(inner) if inner.starts_with('[') => Some(key + &inner),
            Some(inner) => Some(format!("{key}.{inner}")),
            None => Some(key),
        };
        self
    }

    /// Removes the config key, for an error that is reported where the user gave no config.
    #[doc(hidden)]
    pub fn without_key(mut self) -> Self {
        self.0.key = None;
        self
    }

    /// Says where the error happened, in front of the message.
    #[must_use]
    pub fn context(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    /// Attaches the lines of config text that are shown under the message.
    #[doc(hidden)]
    pub fn with_excerpt(mut self, excerpt: String) -> Self {
        self.0.excerpt = Some(excerpt);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(key) = &self.0.key {
            write!(f, "{key}: ")?;
        }
        f.write_str(&self.0.message)?;
        self.0.excerpt.iter().try_for_each(|excerpt| write!(f, "\n{excerpt}"))
    }
}

// `fn main() -> Result<()>` and `unwrap` show this form, so it must be as readable as `Display`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} error: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        // An `Error` that was wrapped to pass through `Read` or `Write` is unwrapped again.
        error.downcast::<Self>().unwrap_or_else(|error| {
            let mut this = Self::new(ErrorKind::Io, error.to_string());
            this.0.source = Some(Arc::new(error));
            this
        })
    }
}

/// Names the action and the file on an I/O error.
pub trait IoContext<T> {
    /// The message becomes `cannot ACTION PATH: reason`.
    fn cannot(self, action: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<Error>> IoContext<T> for Result<T, E> {
    fn cannot(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|error| error.into().context(format!("cannot {action} {}", path.display())))
    }
}
