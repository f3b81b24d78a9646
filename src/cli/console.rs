//! Results to stdout, and log lines to stderr around the progress bar.

use std::collections::HashSet;
use std::fmt;
use std::io::{self, Write};
use std::sync::Mutex;

use indicatif::ProgressBar;
use oxteam::{Error, Result};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Unlike `println!`, this reports a closed or full stdout instead of panicking.
pub fn print(text: &str) -> Result<()> {
    writeln!(io::stdout(), "{text}")
        .map_err(|error| Error::from(error).context("cannot write to stdout"))
}

/// Logs to stderr, for a command that shows no progress bar.
pub fn init_logging() {
    init_logging_around(&ProgressBar::hidden(), false, None);
}

/// With `quiet`, only warnings are logged. A rank other than 0 passes its number as `later_rank`,
/// and then logs only warnings and fetched values, under that number.
pub fn init_logging_around(bar: &ProgressBar, quiet: bool, later_rank: Option<usize>) {
    let bar = bar.clone();
    tracing_subscriber::fmt()
        .with_max_level(if quiet { Level::WARN } else { Level::INFO })
        .log_internal_errors(false)
        .event_format(PlainLine(later_rank))
        .with_writer(move || AboveBar(bar.clone()))
        .init();
}

/// Logs only warnings, and each only once, for a command that makes many runs on the same data.
pub fn init_logging_without_repeats() {
    tracing_subscriber::fmt()
        .with_max_level(Level::WARN)
        .log_internal_errors(false)
        .event_format(PlainLine(None))
        .with_writer(Mutex::new(NewLines::default()))
        .init();
}

#[derive(Default)]
struct NewLines(HashSet<Vec<u8>>);

impl Write for NewLines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.insert(line.to_vec()) {
            io::stderr().write_all(line)?;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct AboveBar(ProgressBar);

impl Write for AboveBar {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct PlainLine(Option<usize>);

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for PlainLine
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let is_warning = *event.metadata().level() == Level::WARN;
        match self.0 {
            Some(_) if !is_warning && event.metadata().target() != "oxteam::fetch" => return Ok(()),
            Some(rank) => write!(writer, "rank {rank}: ")?,
            None => {}
        }
        if is_warning {
            writer.write_str("warning: ")?;
        }
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
