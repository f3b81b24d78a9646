//! The entries of `model.tables`.

use std::path::PathBuf;

use oxteam_base::config::require;
use oxteam_base::stream::scheme_of;
use oxteam_base::{Result, names, setters};
use serde::{Deserialize, Serialize};

/// The name under which layers look up the shows and clicks of a table's ids.
pub(crate) fn counts_name(table: &str) -> String {
    format!("{table}.counts")
}

/// What a table does at its `memory_gb`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum WhenFull {
    /// It drops the ids with the lowest scores.
    #[default]
    Evict,
    /// The run fails.
    Fail,
}

/// The number format in which a table keeps its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TablePrecision {
    /// 32-bit floats.
    #[default]
    F32,
    /// bfloat16, which has the range of a float and 8 significant bits.
    Bf16,
    /// Half precision, which has 11 significant bits and goes up to 65,504.
    F16,
}

/// An embedding table.
///
/// A growing table that sets `clicks` or any key after it counts each id's shows and clicks, and can
/// admit and evict ids by them. A shrink is a pass over such a table that decays the counts and drops ids.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TableDesc {
    /// The name that `embedding` layers use.
    pub name: String,
    /// Floats per row.
    pub dim: usize,
    /// A fixed table has this many rows, and an id is a row number. Without it, the table grows a
    /// row for each id that training meets.
    pub rows: Option<u64>,
    /// Rows start uniform in plus or minus this (0.01).
    pub init_range: Option<f64>,
    /// `cpu` keeps the table in host memory when the workers are on GPUs. By default it is where they are.
    pub device: Option<String>,
    /// `bf16` or `f16` keeps the weights in 16 bits, and rounds updates stochastically (`f32`).
    pub precision: Option<TablePrecision>,
    /// The label slot whose values count as clicks.
    pub clicks: Option<String>,
    /// An id gets weights once it has been shown this many times (1). Until then it reads as zeros.
    pub min_count: Option<u32>,
    /// Each shrink multiplies the counts by this (1).
    pub decay: Option<f64>,
    /// A shrink drops the ids whose score is then below this.
    pub min_score: Option<f64>,
    /// An id is dropped once more than this many shrinks have passed since it was last shown.
    pub max_age: Option<u32>,
    /// The number of updates between two shrinks. By default there is one after each epoch.
    pub shrink_every: Option<u64>,
    /// What a show without a click adds to an id's score, where a click adds 1 (0.1).
    pub show_score: Option<f64>,
    /// The gigabytes that it may take on each rank, with its index, state and counts.
    pub memory_gb: Option<f64>,
    /// What the table does when it reaches `memory_gb`: `evict` (the default) or `fail`.
    pub when_full: Option<WhenFull>,
    /// A local folder for the rows that `memory_gb` has no room for, which are then kept and not dropped.
    pub disk: Option<PathBuf>,
}

impl TableDesc {
    /// A growing table, until it is given [`rows`](Self::rows).
    pub fn new(name: impl Into<String>, dim: usize) -> Self {
        Self {
            name: name.into(),
            dim,
            rows: None,
            init_range: None,
            device: None,
            precision: None,
            clicks: None,
            min_count: None,
            decay: None,
            min_score: None,
            max_age: None,
            shrink_every: None,
            show_score: None,
            memory_gb: None,
            when_full: None,
            disk: None,
        }
    }

    setters! {
        some rows: u64,
        some init_range: f64,
        some_into device: String,
        some precision: TablePrecision,
        some_into clicks: String,
        some min_count: u32,
        some decay: f64,
        some min_score: f64,
        some max_age: u32,
        some shrink_every: u64,
        some show_score: f64,
        some memory_gb: f64,
        some when_full: WhenFull,
        some_into disk: PathBuf,
    }

    /// The 32-bit words that a row's weights take.
    #[doc(hidden)]
    pub fn weight_words(&self) -> usize {
        if self.has_half_weights() { self.dim.div_ceil(2) } else { self.dim }
    }

    pub(crate) fn has_half_weights(&self) -> bool {
        self.precision.unwrap_or_default() != TablePrecision::F32
    }

    pub(crate) fn is_counted(&self) -> bool {
        self.clicks.is_some()
            || self.min_count.is_some()
            || self.shrinks()
            || self.memory_gb.is_some()
    }

    pub(crate) fn shrinks(&self) -> bool {
        self.decay.is_some() || self.min_score.is_some() || self.max_age.is_some()
    }

    pub(crate) fn check(&self) -> Result<()> {
        names::check(&self.name).map_err(|error| error.at("name"))?;
        require((1..=1 << 16).contains(&self.dim), "dim", "must be from 1 to 65536")?;
        let rows = self.rows.is_none_or(|rows| (1..=1 << 36).contains(&rows));
        require(rows, "rows", "must be from 1 to 2^36; leave it out for a table that grows")?;
        let device =
            "only \"cpu\" can be asked for; without the key, a table is where the workers are";
        require(matches!(self.device.as_deref(), None | Some("cpu")), "device", device)?;

        let overflows =
            self.precision == Some(TablePrecision::F16) && self.init_range > Some(65_504.0);
        require(!overflows, "init_range", "is beyond the 65,504 that f16 can hold")?;

        let fixed = "a table that counts, admits or evicts its ids must grow; remove this key";
        require(!self.is_counted() || self.rows.is_none(), "rows", fixed)?;
        for (key, value, range, problem) in [
            ("min_count", self.min_count.map(f64::from), 1.0..=1e7, "must be from 1 to 10,000,000"),
            ("decay", self.decay, 0.0..=1.0, "must be from 0 to 1"),
            ("min_score", self.min_score, 0.0..=1e30, "must be a finite number, 0 or more"),
            ("show_score", self.show_score, 0.0..=1e6, "must be from 0 to 1,000,000"),
            ("max_age", self.max_age.map(f64::from), 1.0..=1e7, "must be from 1 to 10,000,000"),
            ("memory_gb", self.memory_gb, 1e-5..=1e9, "is in gigabytes, from 0.00001 to 10^9"),
        ] {
            require(value.is_none_or(|it| range.contains(&it)), key, problem)?;
        }
        require(self.shrink_every != Some(0), "shrink_every", "must be 1 or more")?;
        let idle = "has no effect without decay, min_score or max_age";
        require(self.shrink_every.is_none() || self.shrinks(), "shrink_every", idle)?;
        if let Some(folder) = &self.disk {
            let budget = "needs memory_gb, which says how much of the table stays in memory";
            require(self.memory_gb.is_some(), "disk", budget)?;
            let is_local = !folder.as_os_str().is_empty() && scheme_of(folder).is_none();
            require(is_local, "disk", "must be a local folder, best on an SSD")?;
            let never = "has no effect with `disk`, where the budget drops no id";
            require(self.when_full.is_none(), "when_full", never)?;
            require(self.show_score.is_none() || self.min_score.is_some(), "show_score", never)?;
        }
        let scores = self.min_score.is_some() || self.memory_gb.is_some();
        require(
            self.show_score.is_none() || scores,
            "show_score",
            "has no effect without min_score or memory_gb",
        )?;
        require(
            self.when_full.is_none() || self.memory_gb.is_some(),
            "when_full",
            "has no effect without memory_gb",
        )
    }
}
