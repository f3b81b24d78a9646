//! What has become of each period. It is saved with every checkpoint, so its fields' names are part of that format.

use std::fmt;
use std::path::Path;

use indexmap::IndexMap;
use oxteam_base::stream::StorageDesc;
use oxteam_base::{Error, IoContext, Result};
use oxteam_dataset::{Tally, compare_periods};
use serde::{Deserialize, Serialize};

use crate::report::Metrics;
use crate::store::{Storage, Version};

const LIST: &str = "periods.jsonl";
/// The number of periods that a run remembers.
pub(super) const REMEMBERED: usize = if cfg!(test) { 3 } else { 1000 };

/// What became of a period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The model was trained on it, and published.
    Trained,
    /// The model was not changed by it.
    SetAside,
}

/// One period and its outcome. It serialises to a line of `OUTPUT/periods.jsonl`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct PeriodReport {
    /// The path of its folder below `dataset.files`.
    pub period: String,
    /// Whether it was trained on.
    pub outcome: Outcome,
    /// Why it was set aside.
    pub reason: Option<String>,
    /// The version that was published after it.
    pub version: Option<u64>,
    /// The rows that were trained on, or else scored.
    pub rows: u64,
    /// The bad rows that training has skipped, and so 0 for a period that was set aside.
    pub rows_skipped: u64,
    /// The loss and the metrics from before it was trained on. One that is undefined is `None`.
    pub(super) metrics: IndexMap<String, Option<f64>>,
    /// A later period had already been trained on.
    pub late: bool,
    /// It was trained on because the user had accepted it.
    pub accepted: bool,
    /// Its files have changed since it was trained on.
    pub rewritten: bool,
    /// When its outcome was known, in seconds since 1970.
    pub time: f64,
    /// How long that took.
    pub seconds: f64,
}

impl PeriodReport {
    /// The `loss` or a metric of the model on the period, from before it was trained on it. It is `None`
    /// where it is undefined, and if the period was not scored.
    pub fn metric(&self, name: &str) -> Option<f64> {
        *self.metrics.get(name)?
    }

    pub(super) fn set_metrics(&mut self, metrics: &Metrics) {
        let finite =
            |(name, value): (&str, f64)| (name.to_owned(), value.is_finite().then_some(value));
        (self.rows, self.metrics) = (metrics.rows, metrics.with_loss().map(finite).collect());
    }

    pub(super) fn is_trained(&self) -> bool {
        self.outcome == Outcome::Trained
    }
}

impl fmt::Display for PeriodReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.period.escape_debug())?;
        match self.version {
            Some(version) => {
                write!(f, "version {version}, in {:.2} s; {} rows", self.seconds, self.rows)
            }
            None => write!(f, "set aside; {} rows", self.rows),
        }?;
        self.metrics.iter().try_for_each(|(name, value)| match value {
            Some(value) => write!(f, ", {name} {value:.5}"),
            None => write!(f, ", {name} undefined"),
        })?;
        if self.rows_skipped > 0 {
            write!(f, "; {} bad row(s) skipped", self.rows_skipped)?;
        }
        let marks =
            [("late", self.late), ("accepted", self.accepted), ("rewritten since", self.rewritten)];
        let marks = marks.into_iter().filter(|(_, is_set)| *is_set).map(|(mark, _)| mark);
        marks
            .chain(self.reason.as_deref())
            .try_for_each(|text| write!(f, "; {}", text.replace('\n', " ")))
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct PeriodRecord {
    pub report: PeriodReport,
    /// The stamp of its files when they were read.
    pub stamp: u64,
    /// It was set aside by the gate or by the check of its inputs, which the user can overrule.
    pub is_refused: bool,
    /// It was set aside unread, at the user's wish.
    pub is_skipped: bool,
    /// It was set aside before a change that may let it pass.
    pub is_due_again: bool,
    /// How often it has been set aside because the system could not read it.
    #[serde(default)]
    pub failed_reads: u32,
    /// What a local period is known by under any other name.
    #[serde(default)]
    pub identity: Option<u64>,
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct FollowState {
    /// In the order of their outcomes.
    pub periods: Vec<PeriodRecord>,
    /// The periods up to this name have been forgotten, and any that comes there is ignored.
    pub horizon: Option<String>,
    /// The number of periods that have been trained on.
    pub trained: u64,
    /// The published version that has the checkpoint's weights.
    pub version: Option<Version>,
    /// The batches and the rows of all training.
    pub batches: u64,
    pub tally: Tally,
    /// The time that training, scoring and publishing have taken.
    pub seconds: [f64; 3],
    /// The number of lines in `metrics.jsonl`.
    pub records: usize,
}

impl FollowState {
    pub fn find(&self, name: &str) -> Option<&PeriodRecord> {
        self.periods.iter().rfind(|it| it.report.period == name)
    }

    /// The last name among the periods that were trained on.
    pub fn newest_trained(&self) -> Option<&str> {
        let trained = self.periods.iter().filter(|it| it.report.is_trained());
        trained.map(|it| &*it.report.period).max_by(|a, b| compare_periods(a, b))
    }

    pub fn add(&mut self, record: PeriodRecord) {
        let PeriodReport { period, accepted, .. } = &record.report;
        self.periods.retain(|it| it.report.period != *period);
        for later in self.periods.iter_mut().filter(|it| *accepted && it.is_refused) {
            later.is_due_again |= compare_periods(&later.report.period, period).is_gt();
        }
        // Reading works again, so what an outage has set aside gets one more try.
        for unread in self.periods.iter_mut().filter(|it| it.failed_reads == 1) {
            unread.is_due_again |= record.report.is_trained();
        }
        self.trained += u64::from(record.report.is_trained());
        self.periods.push(record);
        let name = |at: &usize| &self.periods[*at].report.period;
        if self.periods.len() > REMEMBERED
            && let Some(first) =
                (0..self.periods.len()).min_by(|a, b| compare_periods(name(a), name(b)))
        {
            self.horizon = Some(self.periods.remove(first).report.period);
        }
    }

    /// After a change of the config, those that were set aside since the last training get another try.
    pub fn retry_latest(&mut self) {
        let latest = self.periods.iter_mut().rev().take_while(|it| !it.report.is_trained());
        latest.for_each(|it| it.is_due_again = !it.is_skipped);
    }

    pub fn refusals_in_a_row(&self) -> usize {
        self.periods.iter().rev().take_while(|it| it.is_refused).count()
    }

    /// A metric of the trained periods, the newest first. An accepted one starts the comparison anew.
    pub fn earlier_values(&self, metric: &str) -> Vec<f64> {
        let trained = self.periods.iter().rev().map(|it| &it.report).filter(|it| it.is_trained());
        let since =
            trained.clone().position(|it| it.accepted).map_or(usize::MAX, |place| place + 1);
        trained.take(since).filter_map(|it| it.metric(metric)).collect()
    }

    pub fn write_list(&self, output: &Path, storage: &Storage) -> Result<()> {
        let line = |it: &PeriodRecord| serde_json::to_string(&it.report).map(|line| line + "\n");
        let text: Result<String, _> = self.periods.iter().map(line).collect();
        storage.write(&output.join(LIST), text.map_err(Error::other)?.as_bytes())
    }
}

/// The last thousand periods of the run that has this `trainer.output`, in the order of their outcomes.
pub fn periods(output: impl AsRef<Path>) -> Result<Vec<PeriodReport>> {
    periods_with(output.as_ref(), &StorageDesc::default())
}

#[doc(hidden)]
pub fn periods_with(output: &Path, storage: &StorageDesc) -> Result<Vec<PeriodReport>> {
    let path = output.join(LIST);
    let Some(bytes) = Storage::checked(storage)?.read(&path)? else {
        return Err(Error::config(format!(
            "{} has no {LIST}; name the trainer.output of `train --follow`",
            output.display()
        )));
    };
    let text = String::from_utf8_lossy(&bytes);
    let parse = |line| {
        serde_json::from_str(line)
            .map_err(|error| Error::data(format!("{error}; the run writes it anew when it starts")))
    };
    text.lines().map(parse).collect::<Result<_>>().cannot("read", &path)
}

impl PeriodRecord {
    /// That of a period which is set aside, as yet for no reason.
    pub fn new(period: &str, stamp: u64) -> Self {
        let report = PeriodReport {
            period: period.to_owned(),
            outcome: Outcome::SetAside,
            reason: None,
            version: None,
            rows: 0,
            rows_skipped: 0,
            metrics: IndexMap::new(),
            late: false,
            accepted: false,
            rewritten: false,
            time: 0.0,
            seconds: 0.0,
        };
        Self {
            report,
            stamp,
            is_refused: false,
            is_skipped: false,
            is_due_again: false,
            failed_reads: 0,
            identity: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_names_are_forgotten_whatever_order_they_came_in() {
        let mut state = FollowState::default();
        for name in ["h10", "h8", "h11", "h11", "h9", "h12"] {
            state.add(PeriodRecord::new(name, 0));
        }
        assert!(state.periods.iter().map(|it| &it.report.period).eq(["h10", "h11", "h12"]));
        assert_eq!(state.horizon.as_deref(), Some("h9"));
    }
}
