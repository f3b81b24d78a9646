//! The `[follow]` section.

use oxteam_base::config::require;
use oxteam_base::{Result, setters};
use serde::{Deserialize, Serialize};

use super::GateDesc;

/// The `[follow]` section: how `train --follow` finds, judges and publishes periods of data.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FollowDesc {
    /// The seconds between two looks for new periods.
    pub poll_seconds: f64,
    /// The run ends once no period has come for this many seconds. By default it goes on for ever.
    pub idle_seconds: Option<f64>,
    /// The name of the file that says that a folder is a finished period.
    pub marker: String,
    /// Periods whose names come before this one are ignored.
    pub start: Option<String>,
    /// Set a period aside if a later one has already been trained on. By default it is trained on too.
    pub skip_late: bool,
    /// The bounds that the model must keep on a period, for that period to be trained on.
    pub gate: Option<GateDesc>,
    /// The number of first periods that are trained on without being judged. By default it is 1, or 0
    /// with `trainer.init_from`.
    // Stored checkpoints have this spelling, and `rows` below.
    #[serde(alias = "warm_up")]
    pub warmup_periods: Option<u64>,
    /// Set a period aside if a column is far from what the model was trained on.
    pub check_inputs: bool,
    /// The slots that `check_inputs` leaves out, because their values are meant to move on.
    pub unchecked: Vec<String>,
    /// Keep the dumps and the bad rows of only this many of the newest periods. By default all stay.
    pub keep_dumps: Option<usize>,
    /// With standard input as the data: the most rows of one period.
    pub period_rows: Option<u64>,
    /// With standard input as the data: a period ends this many seconds after its first row.
    pub period_seconds: Option<f64>,
    /// What is written to `OUTPUT/published`.
    pub publish: PublishDesc,
}

impl Default for FollowDesc {
    fn default() -> Self {
        Self {
            poll_seconds: 10.0,
            idle_seconds: None,
            marker: "_SUCCESS".to_owned(),
            start: None,
            skip_late: false,
            gate: None,
            warmup_periods: None,
            check_inputs: true,
            unchecked: Vec::new(),
            keep_dumps: None,
            period_rows: None,
            period_seconds: None,
            publish: PublishDesc::default(),
        }
    }
}

impl FollowDesc {
    setters! {
        value poll_seconds: f64,
        some idle_seconds: f64,
        into marker: String,
        some_into start: String,
        value skip_late: bool,
        some gate: GateDesc,
        some warmup_periods: u64,
        value check_inputs: bool,
        list unchecked: String,
        some keep_dumps: usize,
        some period_rows: u64,
        some period_seconds: f64,
        value publish: PublishDesc,
    }

    /// Error keys are relative to the section.
    pub(crate) fn check(&self, reads_stream: bool) -> Result<()> {
        let is_positive = self.poll_seconds > 0.0 && self.poll_seconds.is_finite();
        require(is_positive, "poll_seconds", "must be a number above 0")?;
        require(self.idle_seconds.is_none_or(|it| it >= 0.0), "idle_seconds", "must be 0 or more")?;
        let is_name = !self.marker.is_empty() && !self.marker.contains('/');
        require(is_name, "marker", "must be the name of a file, without a folder")?;
        require(self.period_rows != Some(0), "period_rows", "must be 1 or more")?;
        require(
            self.period_seconds.is_none_or(|it| it > 0.0),
            "period_seconds",
            "must be above 0",
        )?;
        let cuts = [
            ("period_rows", self.period_rows.is_some()),
            ("period_seconds", self.period_seconds.is_some()),
        ];
        for (key, is_set) in cuts {
            let problem = "cuts standard input, and a folder is always one period; remove it, or set dataset.files = [\"-\"]";
            require(reads_stream || !is_set, key, problem)?;
        }
        let problem =
            "is missing; standard input needs it, or `period_seconds`, to be cut into periods";
        require(!reads_stream || cuts.iter().any(|(_, is_set)| *is_set), "period_rows", problem)?;
        require(
            !reads_stream || self.start.is_none(),
            "start",
            "names a folder, and standard input has none",
        )?;
        let problem =
            "is for folders; with standard input the run ends when the stream does, so remove it";
        require(!reads_stream || self.idle_seconds.is_none(), "idle_seconds", problem)?;
        let problem = "must be from 0 to 1,000, which is as many periods as a run remembers";
        require(self.keep_dumps.is_none_or(|it| it <= 1000), "keep_dumps", problem)?;
        require(self.publish.keep > 0, "publish.keep", "must be 1 or more")?;
        require(
            (1..=200).contains(&self.publish.full_every),
            "publish.full_every",
            "must be from 1 to 200",
        )
    }
}

/// The `[follow.publish]` section: the versions in `OUTPUT/published`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PublishDesc {
    /// One version in this many is a full model. The others have only what has changed.
    pub full_every: u64,
    /// The number of newest versions that can be rolled back to. Older ones stay only while these need them.
    pub keep: usize,
    /// How the tables' rows are stored.
    #[serde(alias = "rows")]
    pub precision: RowType,
}

impl Default for PublishDesc {
    fn default() -> Self {
        Self { full_every: 24, keep: 10, precision: RowType::F32 }
    }
}

impl PublishDesc {
    setters! { value full_every: u64, value keep: usize, value precision: RowType }
}

/// How a published table stores its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RowType {
    /// As they were trained.
    #[default]
    F32,
    /// In half precision.
    F16,
    /// As bytes, with a scale for each row. Rows of up to four weights are smaller as `f16`, and are stored so.
    Int8,
}
