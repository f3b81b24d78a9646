//! The entries of `dataset.slots`.

use oxteam_base::setters;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// What a slot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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
    /// The row's weight in the loss.
    Weight,
    /// A column that is not used.
    Skip,
}

/// Whether different ways of writing one value count as different values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Spelling {
    /// Texts are taken as they are, and Parquet's dates, times and UUIDs as they are stored.
    #[default]
    Exact,
    /// A truth value, date, time, UUID or decimal is one value, in every spelling and format.
    Canonical,
}

impl Spelling {
    fn is_exact(&self) -> bool {
        *self == Self::Exact
    }
}

/// A part of a date or a time, as a whole number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TimePart {
    /// Such as 2024.
    Year,
    /// From 1 to 4.
    Quarter,
    /// From 1 to 12.
    Month,
    /// The week of ISO 8601, from 1 to 53.
    Week,
    /// From 1 to 366.
    DayOfYear,
    /// The day of the month, from 1.
    Day,
    /// From 0 for Monday to 6 for Sunday.
    Weekday,
    /// From 0 to 23.
    Hour,
    /// From 0 to 59.
    Minute,
}

/// Which end of a list stays if the list is too long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Keep {
    /// Its first items.
    First,
    /// Its last items, which in a history are the newest.
    Last,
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

#[cfg(feature = "schema")]
impl schemars::JsonSchema for Width {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Width".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "anyOf": [{ "type": "integer", "minimum": 0 }, { "const": "any" }] })
    }
}

/// One input column, or a range of similar columns such as `C1..C26`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SlotDesc {
    /// The name that layers, dumps and CSV headers use.
    pub name: String,
    /// What it holds (`type` in TOML).
    #[serde(rename = "type")]
    pub kind: SlotType,
    /// Values per row. By default any number for ids and categories, and otherwise 1.
    pub width: Option<Width>,
    /// A fixed width given as dimensions, such as `[1, 28, 28]`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shape: Vec<usize>,
    /// The character between the values that one cell holds, in the formats that have cells.
    pub separator: Option<char>,
    /// Each id comes with a weight, as in `7:0.5`. By default, only in libsvm and libffm.
    pub weighted: Option<bool>,
    /// What stands in for a missing value, spelt as in a file.
    #[serde(default, deserialize_with = "spelling")]
    #[cfg_attr(feature = "schema", schemars(extend("type" = ["string", "number"])))]
    pub default: Option<String>,
    /// More texts that mean a missing value.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<String>,
    /// Added to each number, before `scale` and `log1p`.
    pub offset: Option<f32>,
    /// Multiplies each number, after `offset`.
    pub scale: Option<f32>,
    /// After `offset` and `scale`, `x` becomes `ln(1 + x)`, or `-ln(1 - x)` if it is negative.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub log1p: bool,
    /// Turns numbers into categories on a log scale, with this many buckets for each doubling.
    pub log_buckets: Option<u32>,
    /// Slots with the same namespace give equal texts equal ids. By default, the slot's name.
    pub namespace: Option<String>,
    /// Whether `True` and `true`, or a date in CSV and in Parquet, are one value.
    #[serde(default, skip_serializing_if = "Spelling::is_exact")]
    pub spelling: Spelling,
    /// The texts that make a label 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub positive: Vec<String>,
    /// The texts that make a label 0. Without it, all that are not positive do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub negative: Vec<String>,
    /// The slot's name in the file, if that differs; in libsvm its indices, in libffm its field.
    #[serde(default, deserialize_with = "spelling")]
    #[cfg_attr(feature = "schema", schemars(extend("type" = ["string", "number"])))]
    pub column: Option<String>,
    /// Turns numbers into categories. A number's bucket is the count of these that it has reached.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub boundaries: Vec<f32>,
    /// Makes a category of each combination of the values of these slots or columns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cross: Vec<String>,
    /// Reads the column as a time, and takes this part of it.
    pub time: Option<TimePart>,
    /// With `time`: the time zone, such as `Europe/Paris` or `+05:30`. By default UTC.
    pub zone: Option<String>,
    /// Reads the column as a time, and takes the seconds since the time in this other column.
    pub since: Option<String>,
    /// With `time` or `since`: a `strftime` pattern, for times that are neither ISO 8601 nor counts
    /// since 1970.
    pub time_format: Option<String>,
    /// The most values of a row that a variable-length slot keeps.
    pub max_len: Option<usize>,
    /// With `max_len`: which of them. By default the last.
    pub keep: Option<Keep>,
    /// A variable-length slot. This one then has one value for each of its values, so layers can
    /// combine the two item by item.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per: Option<String>,
}

impl SlotDesc {
    /// A slot of the given type, with defaults otherwise.
    pub fn new(name: impl Into<String>, kind: SlotType) -> Self {
        Self {
            name: name.into(),
            kind,
            width: None,
            shape: Vec::new(),
            separator: None,
            weighted: None,
            default: None,
            missing: Vec::new(),
            offset: None,
            scale: None,
            log1p: false,
            log_buckets: None,
            namespace: None,
            spelling: Spelling::Exact,
            positive: Vec::new(),
            negative: Vec::new(),
            column: None,
            boundaries: Vec::new(),
            cross: Vec::new(),
            time: None,
            zone: None,
            since: None,
            time_format: None,
            max_len: None,
            keep: None,
            per: None,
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

    /// A slot of [`SlotType::Weight`].
    pub fn weight(name: impl Into<String>) -> Self {
        Self::new(name, SlotType::Weight)
    }

    /// A slot of [`SlotType::Skip`].
    pub fn skip(name: impl Into<String>) -> Self {
        Self::new(name, SlotType::Skip)
    }

    setters! {
        some_into width: Width,
        into shape: Vec<usize>,
        some separator: char,
        some weighted: bool,
        some_into default: String,
        list missing: String,
        some offset: f32,
        some scale: f32,
        value log1p: bool,
        some log_buckets: u32,
        some_into namespace: String,
        value spelling: Spelling,
        list positive: String,
        list negative: String,
        some_into column: String,
        into boundaries: Vec<f32>,
        list cross: String,
        some time: TimePart,
        some_into zone: String,
        some_into since: String,
        some_into time_format: String,
        some max_len: usize,
        some keep: Keep,
        some_into per: String,
    }

    /// Whether it reads its column as a time.
    pub(crate) fn reads_times(&self) -> bool {
        self.time.is_some() || self.since.is_some()
    }

    /// Whether its name stands for no column's values.
    pub(crate) fn is_computed(&self) -> bool {
        !self.cross.is_empty() || (self.reads_times() && self.column.is_some())
    }

    /// Whether it puts numbers into buckets.
    pub(crate) fn has_buckets(&self) -> bool {
        self.log_buckets.is_some() || !self.boundaries.is_empty()
    }

    /// Whether both slots turn the same input into the same values.
    #[doc(hidden)]
    pub fn encodes_like(&self, other: &Self) -> bool {
        let placed_alike = Self {
            column: other.column.clone(),
            separator: other.separator,
            time_format: other.time_format.clone(),
            weighted: other.weighted.and(self.weighted.or(other.weighted)),
            positive: other.positive.clone(),
            negative: other.negative.clone(),
            ..self.clone()
        };
        placed_alike == *other
    }
}

/// Deserializes a text that may also be written as a number.
fn spelling<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Written {
        Whole(i64),
        Number(f64),
        Text(String),
    }
    match Written::deserialize(deserializer) {
        Ok(Written::Whole(whole)) => Ok(Some(whole.to_string())),
        Ok(Written::Number(number)) => Ok(Some(number.to_string())),
        Ok(Written::Text(text)) => Ok(Some(text)),
        Err(_) => Err(de::Error::custom("expected a number, or text in quotes")),
    }
}
