//! The `[dataset]` section.

mod history;
mod join;
mod slot;

use std::path::PathBuf;

use oxteam_base::setters;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub use self::history::{HistoryDesc, HistoryTask};
pub use self::join::JoinDesc;
pub use self::slot::{Keep, SlotDesc, SlotType, Spelling, TimePart, Width};
use super::{COMMENT, QUERY};

/// Which rows to read, and how they are laid out: the `[dataset]` section.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DatasetDesc {
    /// Files, folders and glob patterns, in reading order. `-` is standard input.
    pub files: Vec<PathBuf>,
    /// How the files are written.
    pub format: Format,
    /// The input's columns, in the order in which a row has them.
    pub slots: Vec<SlotDesc>,
    /// Side tables, whose columns slots can read too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub joins: Vec<JoinDesc>,
    /// Makes the rows a log of events, from which each user's history is built.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<HistoryDesc>,
    /// Rows per batch.
    pub batch_size: usize,
    /// The number of reader threads, each of which is also a worker. By default, one for each core.
    pub readers: Option<usize>,
    /// Where each row's instance id is: the text that identifies the row in dumps and predictions.
    pub ins_id: TextColumn,
    /// Where each row's content is: free text that is only copied to dumps.
    pub content: TextColumn,
    /// Each row starts with PaddlePaddle's log key, which is used as its instance id.
    pub logkey: bool,
    /// CSV and TSV: each file starts with the column names, which slots are matched to.
    pub header: bool,
    /// The number of lines to skip at the top of each file.
    pub skip_lines: usize,
    /// CSV and TSV: the character between cells. By default the format's own, or else the one
    /// that fits the file.
    pub separator: Option<char>,
    /// CSV and TSV: the separator is written twice, as in `1::2`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub doubled_separator: bool,
    /// CSV and TSV: a cell may be enclosed in double quotes.
    pub quotes: bool,
    /// CSV and TSV: numbers are written `0,5`. By default, this holds if the separator is `;`.
    pub decimal_comma: Option<bool>,
    /// Parse the input once, and keep it for all epochs and passes.
    pub in_memory: bool,
    /// A folder that keeps each file's parsed rows, so that later epochs and runs need not
    /// decompress or parse it.
    pub cache: Option<PathBuf>,
    /// Whether each epoch takes the rows in a new order, which the trainer's seed decides.
    pub shuffle: Shuffle,
    /// How several ranks share the rows. By default, by files if there are enough, and else by
    /// batches; an application's rows are each rank's own.
    pub shard: Option<Shard>,
    /// The number of rows that are shuffled together when the files are streamed.
    pub shuffle_buffer: usize,
    /// In memory: rows with one instance id become one row.
    pub merge_by_lineid: bool,
    /// The number of rows that each instance id must have for merging, or 0 for any number.
    pub merge_size: usize,
    /// In memory: each row takes these slots from a random other row, to measure their importance.
    pub slots_shuffle: Vec<String>,
    /// Read this many files at a time, taking a batch's worth of rows from each in turn.
    pub interleave: usize,
    /// A shell command that each file goes through.
    pub pipe_command: Option<String>,
    /// Seconds that the command may neither read nor write before the run fails.
    pub pipe_timeout: f64,
    /// Drop zeros from variable-length slots, as PaddlePaddle's in-memory dataset does.
    pub drop_zeros: bool,
    /// Whether a bad row fails the run or is skipped.
    pub on_bad_row: OnBadRow,
    /// Skipping more than this share of an epoch's rows fails the run.
    pub max_bad_share: f64,
    /// The file that skipped rows go to. By default, `rejects.tsv` in the trainer's output folder.
    pub rejects: Option<PathBuf>,
}

impl Default for DatasetDesc {
    fn default() -> Self {
        Self {
            files: Vec::new(),
            format: Format::MultiSlot,
            slots: Vec::new(),
            joins: Vec::new(),
            history: None,
            batch_size: 256,
            readers: None,
            ins_id: TextColumn::None,
            content: TextColumn::None,
            logkey: false,
            header: true,
            separator: None,
            doubled_separator: false,
            quotes: true,
            skip_lines: 0,
            decimal_comma: None,
            in_memory: false,
            cache: None,
            shuffle: Shuffle::None,
            shard: None,
            shuffle_buffer: 100_000,
            merge_by_lineid: false,
            merge_size: 2,
            slots_shuffle: Vec::new(),
            pipe_timeout: 600.0,
            rejects: None,
            interleave: 1,
            pipe_command: None,
            drop_zeros: false,
            on_bad_row: OnBadRow::Fail,
            max_bad_share: 0.01,
        }
    }
}

impl DatasetDesc {
    /// A dataset with these slots, and defaults otherwise.
    pub fn new(slots: impl IntoIterator<Item = SlotDesc>) -> Self {
        Self { slots: slots.into_iter().collect(), ..Self::default() }
    }

    setters! {
        list files: PathBuf,
        value format: Format,
        list joins: JoinDesc,
        some history: HistoryDesc,
        value batch_size: usize,
        some readers: usize,
        into ins_id: TextColumn,
        into content: TextColumn,
        value logkey: bool,
        value header: bool,
        some separator: char,
        value doubled_separator: bool,
        value quotes: bool,
        value skip_lines: usize,
        some decimal_comma: bool,
        value in_memory: bool,
        some_into cache: PathBuf,
        value shuffle: Shuffle,
        some shard: Shard,
        value shuffle_buffer: usize,
        value merge_by_lineid: bool,
        value merge_size: usize,
        list slots_shuffle: String,
        value interleave: usize,
        some_into pipe_command: String,
        value pipe_timeout: f64,
        value drop_zeros: bool,
        value on_bad_row: OnBadRow,
        value max_bad_share: f64,
        some_into rejects: PathBuf,
    }

    /// Whether rows carry an instance id.
    #[doc(hidden)]
    pub fn has_ins_id(&self) -> bool {
        self.ins_id != TextColumn::None || self.logkey
    }

    /// Whether rows carry a content.
    #[doc(hidden)]
    pub fn has_content(&self) -> bool {
        self.content != TextColumn::None
    }

    /// Whether an instance id, a content and a log key come before the slots.
    pub(crate) fn prefixes(&self) -> [bool; 3] {
        [self.ins_id == TextColumn::Prefix, self.content == TextColumn::Prefix, self.logkey]
    }

    /// How many of those there are.
    pub(crate) fn prefix_count(&self) -> usize {
        self.prefixes().into_iter().map(usize::from).sum()
    }

    /// Whether the files name their columns, so that a column which no slot lists can be found.
    pub(crate) fn names_columns(&self) -> bool {
        match self.format {
            Format::MultiSlot => false,
            Format::Csv | Format::Tsv => self.header,
            _ => true,
        }
    }

    /// A copy without the keys that say where the rows are or which threads and ranks read them.
    #[doc(hidden)]
    pub fn layout(&self) -> Self {
        Self {
            files: Vec::new(),
            joins: self
                .joins
                .iter()
                .map(|join| JoinDesc { files: Vec::new(), ..join.clone() })
                .collect(),
            cache: None,
            readers: None,
            pipe_command: None,
            rejects: None,
            shard: None,
            slots_shuffle: Vec::new(),
            ..self.clone()
        }
    }
}

/// How input files are written. Any of them may be compressed with gzip or zstd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// PaddlePaddle's text: for each slot, a count and that many values.
    MultiSlot,
    /// Comma-separated cells.
    Csv,
    /// Tab-separated cells.
    Tsv,
    /// PaddleRec's tokens, such as `click:0 dense:0.5 dense:0.1 1:737395`.
    #[serde(rename = "slot:value")]
    SlotValue,
    /// The same with the value first, such as `0:click 737395:1`.
    #[serde(rename = "value:slot")]
    ValueSlot,
    /// A label, then `index:value` pairs.
    LibSvm,
    /// A label, then `field:index:value` triples.
    LibFfm,
    /// Apache Parquet.
    Parquet,
    /// JSON Lines: one object on each line.
    Jsonl,
    /// Apache Arrow's IPC files and streams, which include Feather.
    Arrow,
}

impl Format {
    /// The default character between cells, for CSV and TSV.
    pub(crate) fn separator(self) -> Option<u8> {
        match self {
            Self::Csv => Some(b','),
            Self::Tsv => Some(b'\t'),
            _ => None,
        }
    }

    /// Whether a row has cells, each of which may hold a list.
    pub(crate) fn is_tabular(self) -> bool {
        matches!(self, Self::Csv | Self::Tsv | Self::Jsonl) || self.is_columnar()
    }

    /// Whether a file holds columns, and no lines.
    pub(crate) fn is_columnar(self) -> bool {
        matches!(self, Self::Parquet | Self::Arrow)
    }

    /// Whether each value in a row comes with the name of its column.
    pub(crate) fn is_keyed(self) -> bool {
        matches!(self, Self::SlotValue | Self::ValueSlot | Self::Jsonl)
    }

    /// Whether a column can have this name. libsvm and libffm number nearly all of theirs.
    pub(crate) fn can_name(self, heading: &str) -> bool {
        !self.is_numbered() || [COMMENT, QUERY].contains(&heading)
    }

    /// Whether a row is a label and then numbered values, as in libsvm and libffm.
    pub(crate) fn is_numbered(self) -> bool {
        matches!(self, Self::LibSvm | Self::LibFfm)
    }
}

/// Where a row's instance id or content is. In TOML it is `false`, `true` or a name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TextColumn {
    /// Rows have none.
    None,
    /// Before the slots, as in PaddlePaddle; or in the application's [`Row`](crate::Row).
    Prefix,
    /// In the slot of this name. If the file names its columns, that need not be among the slots.
    Named(String),
}

impl TextColumn {
    /// What of it takes a place in a row.
    #[doc(hidden)]
    pub fn unless_named(&self) -> Self {
        (*self == Self::Prefix).into()
    }
}

impl From<bool> for TextColumn {
    fn from(prefix: bool) -> Self {
        if prefix { Self::Prefix } else { Self::None }
    }
}

impl From<&str> for TextColumn {
    fn from(name: &str) -> Self {
        Self::Named(name.to_owned())
    }
}

impl Serialize for TextColumn {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Named(name) => name.serialize(serializer),
            other => (*other == Self::Prefix).serialize(serializer),
        }
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for TextColumn {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "TextColumn".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": ["boolean", "string"] })
    }
}

impl<'de> Deserialize<'de> for TextColumn {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written {
            Switch(bool),
            Name(String),
        }
        match Written::deserialize(deserializer) {
            Ok(Written::Switch(prefix)) => Ok(prefix.into()),
            Ok(Written::Name(name)) => Ok(Self::Named(name)),
            Err(_) => Err(de::Error::custom("expected true, false or a column's name in quotes")),
        }
    }
}

/// In which order an epoch takes the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Shuffle {
    /// The order of the files.
    None,
    /// A new order in each epoch. A stream shuffles its files, and rows within the shuffle buffer.
    Local,
    /// Like `Local`, but ranks first exchange their rows in memory, or their files if they stream.
    Global,
}

/// How several ranks share a dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Shard {
    /// Ranks take the files in turn.
    Files,
    /// Each rank goes through all rows, and ranks take the batches in turn.
    Batches,
    /// Each rank has rows of its own, and takes all of them.
    None,
}

/// What a bad row does to the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnBadRow {
    /// The run fails, with the row's file and line.
    Fail,
    /// The row is counted and left out of its batch.
    Skip,
}
