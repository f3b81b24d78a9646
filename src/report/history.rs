//! What a training run has measured: `metrics.jsonl`, TensorBoard's events, and `report.html`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, IntoInnerError, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use indexmap::IndexMap;
use oxteam_base::{Error, IoContext, Result};
use oxteam_engine::TableSize;
use serde::{Deserialize, Serialize};

use super::page::render_page;
use super::tensorboard::EventFile;
use super::thinned::ThinnedHistory;
use super::{Metrics, Summary};

pub(crate) const LINES: &str = "metrics.jsonl";
const PAGE: &str = "report.html";

/// Which rows a record covers.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RecordKind {
    /// The training rows since the previous window. A window is one point on the charts.
    Window,
    /// The training rows of a whole epoch.
    Epoch,
    /// All held-out rows.
    Eval,
}

impl RecordKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Window => "window",
            Self::Epoch => "epoch",
            Self::Eval => "eval",
        }
    }
}

/// A line of `metrics.jsonl`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Record {
    pub over: RecordKind,
    /// The epoch, from 1.
    pub epoch: usize,
    /// The number of batches trained so far.
    pub batches: u64,
    /// Seconds since 1970.
    pub time: f64,
    pub rows: u64,
    pub rows_per_s: Option<f64>,
    /// In a window, the mean number of updates between a batch's pull of the weights and its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staleness: Option<f64>,
    /// In a window, the mean number of batches that make one update of the dense layers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group_size: Option<f64>,
    /// The loss, and then the metrics in the model's order. One that is undefined is `None`.
    pub metrics: IndexMap<String, Option<f64>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tables: BTreeMap<String, TableSize>,
}

impl Record {
    pub fn new(
        over: RecordKind,
        epoch: usize,
        batches: u64,
        metrics: &Metrics,
        seconds: f64,
    ) -> Self {
        let finite = |value: f64| value.is_finite().then_some(value);
        let values = metrics.with_loss();
        Self {
            over,
            epoch: epoch + 1,
            batches,
            time: unix_time(),
            rows: metrics.rows,
            rows_per_s: finite((metrics.rows as f64 / seconds).round()),
            staleness: None,
            group_size: None,
            metrics: values.map(|(name, value)| (name.to_owned(), finite(value))).collect(),
            tables: BTreeMap::new(),
        }
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        *self.metrics.get(name)?
    }

    pub fn to_metrics(&self) -> Metrics {
        let values = self.metrics.iter().filter(|(name, _)| *name != "loss");
        let values = values.map(|(name, value)| (name.clone(), value.unwrap_or(f64::NAN)));
        Metrics { rows: self.rows, loss: self.get("loss"), values: values.collect() }
    }
}

/// The history files in an output folder, which rank 0 appends to.
pub(crate) struct History {
    folder: PathBuf,
    lines: File,
    events: EventFile,
    thinned: ThinnedHistory,
    /// The number of records in the files.
    pub count: usize,
}

impl History {
    /// Keeps the first `count` records of an earlier run, as far as they are still there, and
    /// removes that run's page.
    pub fn open(folder: &Path, count: usize, resumes: bool) -> Result<Self> {
        fs::create_dir_all(folder).cannot("create", folder)?;
        let _ = fs::remove_file(folder.join(PAGE));
        let earlier = || {
            let file = File::open(folder.join(LINES));
            let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
            lines.map_while(|line| serde_json::from_slice::<Record>(&line.ok()?).ok()).take(count)
        };
        let (mut thinned, mut count, mut last) =
            (ThinnedHistory::default(), 0, resumes.then_some(0));
        let carry_over = |record: Record| {
            (count, last) = (count + 1, Some(record.batches));
            line_of(&record).inspect(|_| thinned.push(record))
        };
        let lines = replace_file(&folder.join(LINES), earlier().map(carry_over))?;
        let events = EventFile::open(folder, earlier(), last)?;
        Ok(Self { folder: folder.to_owned(), lines, events, thinned, count })
    }

    pub fn push(&mut self, record: Record) -> Result<()> {
        self.lines.write_all(&line_of(&record)?).cannot("write", &self.folder.join(LINES))?;
        self.events.push(&record)?;
        self.thinned.push(record);
        self.count += 1;
        Ok(())
    }

    /// Returns the page's path.
    pub fn write_page(&self, summary: &Summary<'_>) -> Result<PathBuf> {
        let path = self.folder.join(PAGE);
        let html = render_page(summary, &self.thinned.records());
        replace_file(&path, [Ok(html.into_bytes())]).map(|_| path)
    }
}

/// In seconds since 1970.
pub(crate) fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_millis() as f64 / 1e3)
}

fn line_of(record: &Record) -> Result<Vec<u8>> {
    Ok((serde_json::to_string(record).map_err(Error::other)? + "\n").into_bytes())
}

/// Writes a file and renames it into place, so that a reader, or a run that resumes after a crash,
/// finds either the old content or the new.
pub(super) fn replace_file(
    path: &Path,
    pieces: impl IntoIterator<Item = Result<Vec<u8>>>,
) -> Result<File> {
    let staging = path.with_file_name(".history.new");
    let attempt = || -> Result<File> {
        let mut file = BufWriter::new(File::create(&staging)?);
        for piece in pieces {
            file.write_all(&piece?)?;
        }
        let file = file.into_inner().map_err(IntoInnerError::into_error)?;
        fs::rename(&staging, path)?;
        Ok(file)
    };
    attempt().inspect_err(|_| _ = fs::remove_file(&staging)).cannot("write", path)
}
