//! Rank 0's choice of the next period, and its warnings about periods that are late, missing or rewritten.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use oxteam_base::config::require;
use oxteam_base::stream::duration_of;
use oxteam_base::{Cancel, Error, ErrorKind, Result};
use oxteam_dataset::{
    Period, PeriodFolders, compare_periods, is_written_like, missing_periods, stamp_files,
};
use serde::{Deserialize, Serialize};

use super::requests::{self, Decision};
use super::spool::Spool;
use super::state::{FollowState, PeriodRecord};
use crate::config::{FollowDesc, TrainerDesc};
use crate::store::Storage;

/// A period that cannot be read is set aside after this many tries.
const TRIES: u32 = 3;
/// So many of the last trained periods are watched for changes.
const WATCHED: usize = 48;
/// A stream's periods are on this machine, and are looked for more often.
const STREAM_POLL: Duration = Duration::from_millis(100);

#[derive(Deserialize, Serialize)]
pub(super) enum Next {
    Period(Task),
    Wait,
    /// No more periods are to be expected.
    End,
    Stop,
}

/// All that the ranks need to know of a period.
#[derive(Deserialize, Serialize)]
pub(super) struct Task {
    pub name: String,
    /// Its files or its folder, below the root.
    pub entries: Vec<PathBuf>,
    pub stamp: u64,
    pub identity: Option<u64>,
    pub decision: Option<Decision>,
    pub is_late: bool,
    pub is_new: bool,
    pub is_last_try: bool,
    pub tables_stamp: Option<u64>,
}

pub(super) struct Queue {
    folders: PeriodFolders,
    spool: Option<Spool>,
    section: FollowDesc,
    output: PathBuf,
    /// The files of the side tables.
    tables: Vec<PathBuf>,
    storage: Storage,
    due: VecDeque<String>,
    decisions: Vec<(String, Decision)>,
    /// The last period that was handed out, and how often in a row.
    tries: (String, u32),
    /// When the folder was last listed. `None` makes the next listing due.
    listed: Option<Instant>,
    /// When the last period was handed out or finished.
    busy: Instant,
    /// The warnings that the last listing had cause for. None is repeated while its cause lasts.
    warned: HashSet<String>,
    has_waited: bool,
}

impl Queue {
    pub fn new(
        folders: PeriodFolders,
        spool: Option<Spool>,
        desc: &TrainerDesc,
        output: &Path,
        storage: &Storage,
    ) -> Self {
        let tables = desc.dataset.joins.iter().flat_map(|join| join.files.clone()).collect();
        Self {
            folders,
            spool,
            section: desc.follow.clone().unwrap_or_default(),
            output: output.to_owned(),
            tables,
            storage: storage.clone(),
            due: VecDeque::new(),
            decisions: Vec::new(),
            tries: Default::default(),
            listed: None,
            busy: Instant::now(),
            warned: HashSet::new(),
            has_waited: false,
        }
    }

    pub fn next(&mut self, state: &mut FollowState, cancel: &Cancel) -> Result<Next> {
        // This is asked first, so that the listing has all that the stream has written.
        let has_ended = self.spool.as_ref().map(Spool::has_ended).transpose()?;
        let idle =
            self.section.idle_seconds.is_some_and(|most| self.busy.elapsed() >= duration_of(most));
        let poll =
            if self.spool.is_some() { STREAM_POLL } else { duration_of(self.section.poll_seconds) };
        let may_end = (idle || has_ended == Some(true)) && self.tries.1 == 0;
        let has_new_wishes =
            !self.due.is_empty() && requests::read(&self.output, &self.storage)? != self.decisions;
        let is_time =
            self.due.is_empty() && (may_end || self.listed.is_none_or(|at| at.elapsed() >= poll));
        let mut look = || {
            if is_time || has_new_wishes {
                self.list(state, cancel)?;
            }
            while let Some(name) = self.due.pop_front() {
                match self.folders.find(&name, cancel)? {
                    Some(period) if let Some(warning) = self.overlap(&period, state) => {
                        self.warn_once(warning)
                    }
                    Some(period) => return Ok(Some(self.task(&period, state, cancel))),
                    None => {
                        self.warn_once(format!("period {name} was listed, but is not there now"))
                    }
                }
            }
            Ok::<_, Error>(None)
        };
        match look() {
            Ok(Some(task)) => Ok(Next::Period(task)),
            Ok(None) if may_end => Ok(Next::End),
            Ok(None) => {
                if !std::mem::replace(&mut self.has_waited, true) && self.spool.is_none() {
                    let (root, marker) = (self.folders.root.display(), &self.section.marker);
                    tracing::info!("waiting for a new folder in {root} that has a file {marker}");
                }
                Ok(Next::Wait)
            }
            // Storage that is away for a while must not end a run that is meant to last for months.
            Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::Command) && !idle => {
                self.warn_once(format!("{error}; the run keeps trying"));
                self.due.clear();
                self.listed = Some(Instant::now());
                Ok(Next::Wait)
            }
            Err(error) => Err(error),
        }
    }

    fn warn_once(&mut self, warning: String) {
        if !self.warned.contains(&warning) {
            tracing::warn!("{warning}");
            self.warned.insert(warning);
        }
    }

    fn decision_on(&self, name: &str) -> Option<Decision> {
        self.decisions.iter().find(|(period, _)| period == name).map(|(_, decision)| *decision)
    }

    fn list(&mut self, state: &mut FollowState, cancel: &Cancel) -> Result<()> {
        self.decisions = requests::read(&self.output, &self.storage)?;
        for (name, _) in self
            .decisions
            .iter()
            .filter(|(name, _)| state.find(name).is_some_and(|it| it.report.is_trained()))
        {
            requests::remove(&self.output, name, &self.storage)?;
        }
        let mut periods = self.folders.list(state.horizon.as_deref(), cancel)?;
        if let (Some(start), Some(last), 0) = (&self.section.start, periods.last(), state.trained) {
            let problem =
                format!("is not written as the periods' names are, such as {}", last.name);
            require(
                periods.iter().any(|it| is_written_like(start, &it.name)),
                "follow.start",
                problem,
            )?;
        }
        periods.retain(|it| {
            self.section.start.as_ref().is_none_or(|start| compare_periods(&it.name, start).is_ge())
        });
        let newest = periods.iter().rposition(|it| it.is_finished).unwrap_or(0);
        let places: HashMap<String, usize> =
            state.periods.iter().zip(0..).map(|(it, at)| (it.report.period.clone(), at)).collect();
        let (mut warnings, watched) = (Vec::new(), state.periods.len().saturating_sub(WATCHED));
        self.due.clear();
        for (place, period @ Period { name, .. }) in periods.iter().enumerate() {
            let is_due = match places.get(name).map(|at| (*at, &mut state.periods[*at])) {
                None if !period.is_finished => {
                    if place < newest && self.spool.is_none() {
                        warnings.push(format!(
                            "the files in {name} are not trained on: it has no {} yet, or has periods within it",
                            self.section.marker
                        ));
                    }
                    false
                }
                None => match self.overlap(period, state) {
                    Some(warning) => {
                        warnings.push(warning);
                        false
                    }
                    None => true,
                },
                Some(_) if !period.is_finished => false,
                Some((at, record)) if record.report.is_trained() => {
                    if at >= watched
                        && !record.report.rewritten
                        && record.stamp != self.folders.stamp(period)
                    {
                        tracing::warn!(
                            "period {name} has been rewritten since it was trained on, and is not trained on again; to train on new rows, give them a new folder"
                        );
                        record.report.rewritten = true;
                        state.write_list(&self.output, &self.storage)?;
                    }
                    false
                }
                Some((_, record)) => {
                    let has_changed =
                        !record.is_skipped && record.stamp != self.folders.stamp(period);
                    has_changed || record.is_due_again || self.decision_on(name).is_some()
                }
            };
            if is_due {
                self.due.push_back(name.clone());
            }
        }
        if !self.due.contains(&self.tries.0) {
            self.tries = Default::default();
        }
        self.warned.retain(|warning| warnings.contains(warning));
        warnings.into_iter().for_each(|warning| self.warn_once(warning));
        self.listed = Some(Instant::now());
        Ok(())
    }

    /// The warning for a new period that lies within or around a trained one, or is the same folder as any other.
    fn overlap(&self, period: &Period, state: &FollowState) -> Option<String> {
        if state.find(&period.name).is_some() {
            return None;
        }
        let (path, identity) = (Path::new(&period.name), self.folders.identity(period));
        let overlaps = |other: &&PeriodRecord| {
            let name = Path::new(&other.report.period);
            (other.report.is_trained() && (name.starts_with(path) || path.starts_with(name)))
                || (identity.is_some() && other.identity == identity)
        };
        let other = &state.periods.iter().find(overlaps)?.report.period;
        let name = &period.name;
        Some(format!("period {name} is ignored, as it shares its files with period {other}"))
    }

    fn task(&mut self, period: &Period, state: &FollowState, cancel: &Cancel) -> Task {
        let name = period.name.clone();
        self.tries = (name.clone(), if self.tries.0 == name { self.tries.1 + 1 } else { 1 });
        let (newest, is_new) = (state.newest_trained(), state.find(&name).is_none());
        let is_late = newest.is_some_and(|newest| compare_periods(&name, newest).is_lt());
        if is_new && self.tries.1 == 1 {
            match newest {
                Some(newest) if is_late => tracing::warn!(
                    "period {name} is late: period {newest} has already been trained on"
                ),
                _ => warn_of_gap(&name, state),
            }
        }
        let unreadable =
            |error: &Error| tracing::warn!("the side tables stay as they were: {error}");
        Task {
            entries: period.entries(),
            stamp: self.folders.stamp(period),
            identity: self.folders.identity(period),
            decision: self.decision_on(&name),
            is_late,
            is_new,
            is_last_try: self.tries.1 >= TRIES,
            tables_stamp: self.tables_stamp(cancel).inspect_err(unreadable).ok(),
            name,
        }
    }

    pub fn tables_stamp(&self, cancel: &Cancel) -> Result<u64> {
        stamp_files(&self.tables, self.storage.desc(), cancel)
    }

    /// Whether the period's files are known to have changed since it was handed out.
    pub fn has_changed(&self, task: &Task, cancel: &Cancel) -> bool {
        self.folders
            .find(&task.name, cancel)
            .is_ok_and(|now| now.is_none_or(|it| self.folders.stamp(&it) != task.stamp))
    }

    /// The last period has no outcome yet. It comes again after the next pause, before any later one.
    pub fn postpone(&mut self) {
        self.due.clear();
        (self.listed, self.busy) = (Some(Instant::now()), Instant::now());
    }

    /// The period's outcome has been saved.
    pub fn finish(&mut self, task: &Task, state: &FollowState) -> Result<()> {
        if task.decision.is_some() {
            requests::remove(&self.output, &task.name, &self.storage)?;
            self.due.clear();
        }
        self.spool.iter().for_each(|spool| spool.finish(&task.name, state));
        (self.listed, self.busy, self.tries) = (None, Instant::now(), Default::default());
        Ok(())
    }
}

fn warn_of_gap(name: &str, state: &FollowState) {
    let mut names =
        Vec::from_iter(state.periods.iter().rev().take(WATCHED).map(|it| &*it.report.period));
    names.retain(|earlier| compare_periods(earlier, name).is_lt());
    names.sort_by(|a, b| compare_periods(a, b));
    if let (Some(before), count @ 1..) =
        (names.last(), missing_periods(&[&names[..], &[name]].concat()))
    {
        tracing::warn!(
            "{count} period(s) are missing between {before} and {name}, and the run goes on without them"
        );
    }
}
