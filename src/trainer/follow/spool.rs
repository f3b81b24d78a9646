//! Cutting standard input into periods, which are folders in `OUTPUT/spool` like any others.
//!
//! A stream cannot be read again, so rows go to the disk as they arrive.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use oxteam_base::stream::{TICK, duration_of};
use oxteam_base::{Cancel, Error, ErrorKind, IoContext, Result, Threads};
use oxteam_dataset::{RowStream, Schema};
use parking_lot::Mutex;

use super::state::FollowState;
use crate::config::{FollowDesc, TrainerDesc};
use crate::store::{names_in, remove_leftover};

const ROWS: &str = "rows";
/// While so many periods wait, no more is read, which makes the stream's writer wait too.
const AHEAD: u64 = 4;

pub(super) struct Spool {
    shared: Arc<Shared>,
    /// The trained periods that stay, since a run may have to go back to an older checkpoint.
    kept: usize,
    _reader: Threads,
}

struct Shared {
    folder: PathBuf,
    section: FollowDesc,
    writer: Mutex<Writer>,
    /// The number of the last period that has an outcome.
    finished: AtomicU64,
    has_ended: AtomicBool,
    cancel: Cancel,
}

struct Writer {
    /// The number of the last period that has been started.
    number: u64,
    /// Its file, its rows and the time of its first, until it ends.
    open: Option<(File, u64, Instant)>,
}

impl Spool {
    pub fn folder_of(output: &Path) -> PathBuf {
        output.join("spool")
    }

    /// Ends the period that a killed run has left open, and starts to read.
    pub fn start(
        folder: PathBuf,
        desc: &TrainerDesc,
        schema: Schema,
        state: &FollowState,
    ) -> Result<Self> {
        let section = desc.follow.clone().unwrap_or_default();
        let known = state.periods.iter().map(|it| &it.report.period).chain(&state.horizon);
        let finished = known.filter_map(|name| name.parse().ok()).max().unwrap_or(0);
        let written = names_in(&folder)?.iter().filter_map(|name| name.parse().ok()).max();
        let shared = Arc::new(Shared {
            folder,
            section,
            writer: Mutex::new(Writer { number: written.unwrap_or(0).max(finished), open: None }),
            finished: AtomicU64::new(finished),
            has_ended: AtomicBool::new(false),
            cancel: Cancel::default(),
        });
        if let Some(number) = written.filter(|number| *number > finished) {
            shared.recover(number).cannot("finish", &shared.period(number))?;
        }
        let (mut reader, own) = (Threads::new(&shared.cancel), Arc::clone(&shared));
        reader.spawn("spool".to_owned(), move || {
            own.read(&schema).map_err(|error| error.context("cannot keep standard input"))
        })?;
        Ok(Self { shared, kept: desc.checkpoint.clone().unwrap_or_default().keep, _reader: reader })
    }

    /// Whether all of the stream is in finished periods. It also ends a period whose time is up.
    pub fn has_ended(&self) -> Result<bool> {
        self.shared.cancel.check()?;
        self.shared.end_if_due(&mut self.shared.writer.lock())?;
        Ok(self.shared.has_ended.load(Ordering::Acquire))
    }

    /// The period has an outcome. Those that were set aside stay, as there is no other copy of their rows.
    pub fn finish(&self, name: &str, state: &FollowState) {
        self.shared.finished.fetch_max(name.parse().unwrap_or(0), Ordering::Relaxed);
        let trained =
            state.periods.iter().rev().filter(|it| it.report.is_trained()).skip(self.kept);
        let folders = trained.map(|it| self.shared.folder.join(&it.report.period));
        // They go in this order, so those before one that has gone have gone too.
        folders.take_while(|folder| folder.exists()).for_each(|folder| remove_leftover(&folder));
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.shared.cancel.fail(Error::new(ErrorKind::Cancelled, "the run has ended"));
    }
}

impl Shared {
    fn period(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number:09}"))
    }

    fn read(&self, schema: &Schema) -> Result<()> {
        let (mut stream, most) =
            (RowStream::open(schema, &self.cancel)?, self.section.period_rows.unwrap_or(u64::MAX));
        loop {
            // Rows that have been read are written first, so that a kill loses none of them.
            let is_far_ahead =
                || self.writer.lock().number > self.finished.load(Ordering::Relaxed) + AHEAD;
            while !stream.has_row() && is_far_ahead() && self.cancel.check().is_ok() {
                std::thread::sleep(TICK);
            }
            if !stream.wait()? {
                break;
            }
            let mut writer = self.writer.lock();
            self.end_if_due(&mut writer)?;
            let path = self.period(writer.number + u64::from(writer.open.is_none())).join(ROWS);
            let (file, rows, _) = match &mut *writer {
                Writer { open: Some(open), .. } => open,
                Writer { open, number } => {
                    *number += 1;
                    let create = |()| {
                        File::create(&path)
                            .and_then(|mut file| file.write_all(&stream.head).map(|()| file))
                    };
                    open.insert((
                        fs::create_dir_all(self.period(*number))
                            .and_then(create)
                            .cannot("write", &path)?,
                        0,
                        Instant::now(),
                    ))
                }
            };
            let (bytes, count) = stream.next_rows(most - *rows)?;
            *rows += count;
            if let Err(error) = file.write_all(bytes) {
                // The file may end within a row, and is left for the next run to finish.
                writer.open = None;
                return Err(error).cannot("write", &path);
            }
            self.end_if_due(&mut writer)?;
        }
        self.end(&mut self.writer.lock())?;
        self.has_ended.store(true, Ordering::Release);
        Ok(())
    }

    fn end_if_due(&self, writer: &mut Writer) -> Result<()> {
        let FollowDesc { period_rows, period_seconds, .. } = self.section;
        let is_due = |(_, rows, started): &(File, u64, Instant)| {
            period_rows.is_some_and(|most| *rows >= most)
                || period_seconds.is_some_and(|most| started.elapsed() >= duration_of(most))
        };
        if writer.open.as_ref().is_some_and(is_due) { self.end(writer) } else { Ok(()) }
    }

    fn end(&self, writer: &mut Writer) -> Result<()> {
        let Some((file, ..)) = writer.open.take() else { return Ok(()) };
        let marker = self.period(writer.number).join(&self.section.marker);
        file.sync_all().and_then(|()| fs::write(&marker, "")).cannot("write", &marker)
    }

    /// Drops a last row that was cut short, and marks the period as finished.
    fn recover(&self, number: u64) -> Result<()> {
        let (folder, mut whole) = (self.period(number), 0);
        let marker = folder.join(&self.section.marker);
        if marker.exists() {
            return Ok(());
        }
        let file = File::options().read(true).append(true).create(true).open(folder.join(ROWS))?;
        let (mut lines, mut line) = (BufReader::new(&file), Vec::new());
        while lines.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            whole += line.drain(..).len() as u64;
        }
        Ok(file.set_len(whole).and_then(|()| fs::write(marker, ""))?)
    }
}
