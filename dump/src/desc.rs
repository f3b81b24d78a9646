//! The `[dump]` section.

use std::path::PathBuf;

use oxteam_base::config::require;
use oxteam_base::{Result, setters};
use serde::{Deserialize, Serialize};

/// Which values to write while a run goes, and where: the `[dump]` section.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DumpDesc {
    /// Slots, layers and their `@GRAD`s, written as one line per row.
    pub fields: Vec<String>,
    /// Parameters and their `@GRAD`s, written whole after each of worker 0's batches.
    pub params: Vec<String>,
    /// The folder. By default, `dump` in the trainer's output folder.
    pub path: Option<PathBuf>,
    /// The number of files over all ranks. Every rank writes at least one.
    pub file_num: usize,
    /// A name that replaces the rank's number in the names of the files.
    pub filename: Option<String>,
    /// A shell command that each file's lines go through.
    pub converter: Option<String>,
    /// The run fails if a converter goes this many seconds without reading or writing.
    pub converter_timeout: f64,
    /// Add to the folder's earlier dump instead of replacing it.
    pub append: bool,
    /// Write only a sample of the rows.
    pub sample: Option<DumpSample>,
    /// A sample has about one row in this many.
    pub interval: u64,
    /// How lines are written.
    pub format: DumpFormat,
    /// Digits after the point, in the simple format.
    pub decimals: usize,
    /// Which epochs are dumped.
    pub epochs: DumpEpochs,
    /// Each file keeps the order of the input.
    pub ordered: bool,
    /// Whether lines start with the instance id and the content. By default they do if the dataset
    /// has either or is in memory. Otherwise they start with a tab.
    pub prefix: Option<bool>,
}

impl Default for DumpDesc {
    fn default() -> Self {
        Self {
            fields: Vec::new(),
            params: Vec::new(),
            path: None,
            file_num: 1,
            filename: None,
            converter: None,
            converter_timeout: 600.0,
            append: false,
            sample: None,
            interval: 10_000,
            format: DumpFormat::Paddle,
            decimals: 9,
            epochs: DumpEpochs::Last,
            ordered: false,
            prefix: None,
        }
    }
}

impl DumpDesc {
    /// A dump of these fields, with defaults otherwise.
    pub fn new(fields: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::default().fields(fields)
    }

    setters! {
        list fields: String,
        list params: String,
        some_into path: PathBuf,
        value file_num: usize,
        some_into filename: String,
        some_into converter: String,
        value converter_timeout: f64,
        value append: bool,
        some sample: DumpSample,
        value interval: u64,
        value format: DumpFormat,
        value decimals: usize,
        value epochs: DumpEpochs,
        value ordered: bool,
        some prefix: bool,
    }

    /// Validates the section. The keys in its errors lack the `dump.` prefix.
    pub(crate) fn check(&self) -> Result<()> {
        let something = !(self.fields.is_empty() && self.params.is_empty());
        let problem = "nothing would be dumped; list `fields` or `params`, or remove the section";
        require(something, "fields", problem)?;
        require(self.interval > 0, "interval", "must be 1 or more")?;
        require(self.decimals <= 60, "decimals", "must be from 0 to 60")?;
        require(
            self.converter_timeout > 0.0,
            "converter_timeout",
            "must be above 0; `inf` waits for ever",
        )?;
        let command = self.converter.as_deref().is_none_or(|line| !line.trim().is_empty());
        require(command, "converter", "is empty; give a command or remove the key")?;
        let plain =
            |name: &str| !name.is_empty() && !name.contains(|c: char| c == '/' || c.is_control());
        require(
            self.filename.as_deref().is_none_or(plain),
            "filename",
            "must be a file name, without a folder",
        )?;
        require(self.path != Some(PathBuf::new()), "path", "is empty; name a folder")
    }
}

/// How the rows of a sampled dump are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DumpSample {
    /// By a hash of the instance id, so that every run keeps the same instances.
    InsId,
    /// By a hash of the seed and the row's number.
    Random,
}

/// How dump lines are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum DumpFormat {
    /// PaddlePaddle 2.6: `name:count:v,v`, with six significant digits.
    Paddle,
    /// Earlier PaddlePaddle: `name:count:v:v`.
    PaddleLegacy,
    /// Like `Paddle`, but with floats that read back to the same bits.
    Exact,
    /// Bare values with fixed decimals: spaces between values, tabs between fields.
    Simple,
}

/// Which epochs are dumped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DumpEpochs {
    /// Only the last one.
    Last,
    /// Every epoch, one after the other.
    All,
}
