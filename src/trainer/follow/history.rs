//! The periods in `metrics.jsonl`, TensorBoard and `report.html`. Each is an epoch there, and its score
//! from before the training is that epoch's evaluation.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use oxteam_base::{IoContext, Result};

use super::state::FollowState;
use crate::config::TrainerDesc;
use crate::report::{History, LINES, Record, Summary};

/// After so many records, `metrics.jsonl` starts anew, and replaces the one before it.
const MOST_RECORDS: usize = 20_000;
const OLDER_LINES: &str = "metrics.older.jsonl";
const PAGE_PERIOD: Duration = Duration::from_secs(10);
const SHOWN_WARNINGS: usize = 20;

pub(super) struct PeriodHistory {
    folder: PathBuf,
    history: History,
    page_written: Option<Instant>,
    /// The time of the last period that the page shows.
    shown: Option<f64>,
}

impl PeriodHistory {
    pub fn open(folder: &Path, state: &mut FollowState) -> Result<Self> {
        let history = History::open(folder, state.records, state.records > 0)?;
        state.records = history.count;
        Ok(Self { folder: folder.to_owned(), history, page_written: None, shown: None })
    }

    /// Returns the number of records in the files.
    pub fn push(&mut self, record: Record) -> Result<usize> {
        if self.history.count >= MOST_RECORDS {
            let path = self.folder.join(LINES);
            // The time tells the copy of a remote folder that the file has changed.
            let touch = fs::File::open(&path)
                .and_then(|file| file.set_modified(std::time::SystemTime::now()));
            touch
                .and_then(|()| fs::rename(&path, self.folder.join(OLDER_LINES)))
                .cannot("rename", &path)?;
            self.history = History::open(&self.folder, 0, false)?;
        }
        self.history.push(record).map(|()| self.history.count)
    }

    /// Writes the page if it is out of date, and unless it `is_last`, was not written just now.
    /// Returns whether it has.
    pub fn write_page(
        &mut self,
        desc: &TrainerDesc,
        state: &FollowState,
        is_last: bool,
    ) -> Result<bool> {
        let Some(last) = state.periods.last().map(|it| &it.report) else { return Ok(false) };
        let is_recent = self.page_written.is_some_and(|at| at.elapsed() < PAGE_PERIOD);
        if self.shown == Some(last.time) || (is_recent && !is_last) {
            return Ok(false);
        }
        let set_aside =
            state.periods.iter().rev().map(|it| &it.report).filter(|it| !it.is_trained());
        let summary = Summary {
            desc,
            state: &format!(
                "Following its data: {} periods are trained on. Each is an epoch here, and was evaluated on first. The last one is {last}.",
                state.trained
            ),
            best: None,
            calibration: None,
            tally: &state.tally,
            sampled_out: 0,
            seconds: [
                ("training", state.seconds[0]),
                ("evaluation", state.seconds[1]),
                ("publishing", state.seconds[2]),
            ],
            profile: None,
            warnings: &Vec::from_iter(set_aside.take(SHOWN_WARNINGS).map(ToString::to_string)),
        };
        (self.page_written, self.shown) = (Some(Instant::now()), Some(last.time));
        self.history.write_page(&summary).map(|_| true)
    }
}
