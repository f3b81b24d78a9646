//! Passing the library's log lines to `logging`.
//!
//! They wait in a queue for a thread that Python has called us on, so no worker ever needs the GIL.

use std::fmt;
use std::sync::Once;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};

const MOST_WAITING: usize = 100_000;
/// The levels of `logging`.
const INFO: u8 = 20;
const WARNING: u8 = 30;

/// Each line with its level, and the number of lines that found no room.
static WAITING: Mutex<(Vec<(u8, String)>, u64)> = Mutex::new((Vec::new(), 0));

struct Queue;

impl<S: Subscriber> Layer<S> for Queue {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| line += &format!("{value:?}"));
        let level = if *event.metadata().level() <= Level::WARN { WARNING } else { INFO };
        let (lines, lost) = &mut *WAITING.lock();
        if lines.len() < MOST_WAITING { lines.push((level, line)) } else { *lost += 1 }
    }
}

/// It is not done on import, since the command line installs its own. Both are private to this
/// extension module.
pub fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        oxteam_command::hide_decoder_panics();
        let subscriber = tracing_subscriber::registry().with(Queue.with_filter(LevelFilter::INFO));
        let _ = tracing::subscriber::set_global_default(subscriber);
    });
}

pub fn are_waiting() -> bool {
    !WAITING.lock().0.is_empty()
}

/// Logs every waiting line, even if one raises, and returns the first exception.
pub fn forward(py: Python<'_>) -> PyResult<()> {
    let (mut lines, lost) = std::mem::take(&mut *WAITING.lock());
    if lost > 0 {
        lines.push((WARNING, format!("{lost} log lines were lost, as they came too quickly")));
    }
    let log = |line| {
        let logger = py.import("logging")?.call_method1("getLogger", ("oxteam",))?;
        logger.call_method1("log", line).map(drop)
    };
    lines.into_iter().map(log).fold(Ok(()), Result::and)
}
