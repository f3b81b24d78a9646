//! The `[dataset]` section.

use std::path::PathBuf;

use oxteam_base::setters;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Which rows to read, and how they are laid out: the `[dataset]` section.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DatasetDesc {
    /// Files, folders and glob patterns, in reading order.
    pub files: Vec<PathBuf>,
    /// How the files are written.
    pub format: Format,
    /// The columns.
    pub slots: Vec<SlotDesc>,
    /// Rows per batch.
    pub batch_size: usize,
    /// Readers, and so worker threads. By default, the cores available.
    pub readers: Option<usize>,
    /// Each row starts with an instance id.
    pub ins_id: bool,
    /// Next comes a content string, which only dumps use.
    pub content: bool,
    /// Next comes a log key, which replaces the instance id.
    pub logkey: bool,
    /// CSV and TSV: each file starts with the column names, which slots are matched to.
    pub header: bool,
    /// CSV and TSV: the character between cells, if not the format's own.
    pub separator: Option<char>,
    /// CSV and TSV: a cell may stand in double quotes.
    pub quotes: bool,
    /// Parse the input once, and keep it for all epochs and passes.
    pub in_memory: bool,
    /// Read this many files at a time, taking a batch's worth of rows from each in turn.
    pub interleave: usize,
    /// A shell command that each file goes through.
    pub pipe_command: Option<String>,
    /// Drop zeros from variable-length slots, as PaddlePaddle's in-memory dataset does.
    pub drop_zeros: bool,
    /// What a bad row does to the run.
    pub on_bad_row: OnBadRow,
    /// Skipping more than this share of an epoch's rows fails the run.
    pub max_bad_share: f64,
}

impl Default for DatasetDesc {
    fn default() -> Self {
        Self {
            files: Vec::new(),
            format: Format::MultiSlot,
            slots: Vec::new(),
            batch_size: 256,
            readers: None,
            ins_id: false,
            content: false,
            logkey: false,
            header: true,
            separator: None,
            quotes: true,
            in_memory: false,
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
        value batch_size: usize,
        some readers: usize,
        value ins_id: bool,
        value content: bool,
        value logkey: bool,
        value header: bool,
        some separator: char,
        value quotes: bool,
        value in_memory: bool,
        value interleave: usize,
        some_into pipe_command: String,
        value drop_zeros: bool,
        value on_bad_row: OnBadRow,
        value max_bad_share: f64,
    }
}

/// How input files are written. Any of them may be gzipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// PaddlePaddle's text: for each slot, a count and that many values.
    MultiSlot,
    /// Comma-separated cells.
    Csv,
    /// Tab-separated cells.
    Tsv,
}

/// What a bad row does to the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnBadRow {
    /// It ends the run, with its file and line.
    Fail,
    /// It is counted and left out of its batch.
    Skip,
}

/// What a slot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SlotType {
    /// Unsigned 64-bit integers, taken as they are.
    Id,
    /// Any text, hashed to an id.
    Category,
    /// Numbers.
    Float,
    /// A yes or a no, which becomes 1 or 0.
    Label,
    /// Stepped over.
    Skip,
}

/// How many values a slot has in each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Width {
    /// Exactly this many.
    Fixed(usize),
    /// Any number, none included.
    Any,
}

impl From<usize> for Width {
    fn from(count: usize) -> Self {
        Self::Fixed(count)
    }
}

impl Serialize for Width {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Fixed(count) => count.serialize(serializer),
            Self::Any => "any".serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Width {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written {
            Count(usize),
            Word(String),
        }
        match Written::deserialize(deserializer) {
            Ok(Written::Count(count)) => Ok(Self::Fixed(count)),
            Ok(Written::Word(word)) if word == "any" => Ok(Self::Any),
            _ => Err(de::Error::custom("expected a count or \"any\"")),
        }
    }
}

/// One input column, or a range of like columns such as `C1..C26`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SlotDesc {
    /// The name that layers, dumps and CSV headers use.
    pub name: String,
    /// What it holds (`type` in TOML).
    #[serde(rename = "type")]
    pub kind: SlotType,
    /// Values per row. By default 1 for floats and labels, and any number for ids and categories.
    pub width: Option<Width>,
    /// A fixed width given as dimensions, such as `[1, 28, 28]`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shape: Vec<usize>,
    /// Floats are multiplied by this.
    pub scale: Option<f32>,
    /// Categories of one namespace hash alike. By default, the slot's name.
    pub namespace: Option<String>,
    /// The texts that make a label 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub positive: Vec<String>,
    /// The texts that make a label 0. Without it, all that are not positive do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub negative: Vec<String>,
    /// The slot's name in a CSV header, if that differs.
    pub column: Option<String>,
}

impl SlotDesc {
    /// A slot of the given type, with defaults otherwise.
    pub fn new(name: impl Into<String>, kind: SlotType) -> Self {
        Self {
            name: name.into(),
            kind,
            width: None,
            shape: Vec::new(),
            scale: None,
            namespace: None,
            positive: Vec::new(),
            negative: Vec::new(),
            column: None,
        }
    }

    /// A slot of [`SlotType::Id`].
    pub fn id(name: impl Into<String>) -> Self {
        Self::new(name, SlotType::Id)
    }

    /// A slot of [`SlotType::Category`].
    pub fn category(name: impl Into<String>) -> Self {
        Self::new(name, SlotType::Category)
    }

    /// A slot of [`SlotType::Float`].
    pub fn float(name: impl Into<String>) -> Self {
        Self::new(name, SlotType::Float)
    }

    /// A slot of [`SlotType::Label`].
    pub fn label(name: impl Into<String>) -> Self {
        Self::new(name, SlotType::Label)
    }

    /// A slot of [`SlotType::Skip`].
    pub fn skip(name: impl Into<String>) -> Self {
        Self::new(name, SlotType::Skip)
    }

    setters! {
        some_into width: Width,
        into shape: Vec<usize>,
        some scale: f32,
        some_into namespace: String,
        list positive: String,
        list negative: String,
        some_into column: String,
    }
}
