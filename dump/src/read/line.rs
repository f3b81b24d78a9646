//! One line of a dump, parsed.

use std::borrow::Cow;
use std::fmt;
use std::str::Utf8Chunk;

use oxteam_base::{Error, Result};

/// One line of a dump: a row's fields, or one parameter after one batch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DumpLine {
    ins_id: String,
    content: String,
    batch: Option<u64>,
    fields: Vec<DumpField>,
}

/// A named list of values. In the `simple` format the names are `1`, `2` and so on.
#[derive(Clone, Debug, PartialEq)]
pub struct DumpField {
    name: String,
    pub(crate) values: Vec<Number>,
}

/// A value in a dump. Whole numbers have a variant of their own, as a float cannot hold every id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    Whole(u64),
    Float(f64),
}

impl DumpLine {
    /// The row's instance id, as it is written; empty if it has none. A byte that is not UTF-8 is
    /// given as `\xNN`, here and in the content.
    pub fn ins_id(&self) -> &str {
        &self.ins_id
    }

    /// The row's content, as it is written; empty if it has none.
    pub fn content(&self) -> &str {
        &self.content
    }

    /// For a parameter's line, the batch that it follows. Its one field is the parameter.
    pub fn batch(&self) -> Option<u64> {
        self.batch
    }

    /// All fields, in their order.
    pub fn fields(&self) -> &[DumpField] {
        &self.fields
    }

    /// The field of that name.
    pub fn field(&self, name: &str) -> Option<&DumpField> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// Reads a line without its line ending.
    #[doc(hidden)]
    pub fn parse(text: &[u8]) -> Result<Self> {
        Self::parse_text(&with_escapes(text))
    }

    /// Like [`parse`](Self::parse), but a literal `\x` becomes `\x5cx`. That way the text `\xff`
    /// and the invalid byte 0xff compare as different.
    pub(crate) fn parse_unambiguously(text: &[u8]) -> Result<Self> {
        if !text.contains(&b'\\') {
            return Self::parse(text);
        }
        let escape = |chunk: Utf8Chunk<'_>| {
            format!("{}{}", chunk.valid().replace(r"\x", r"\x5cx"), chunk.invalid().escape_ascii())
        };
        Self::parse_text(&text.utf8_chunks().map(escape).collect::<String>())
    }

    fn parse_text(text: &str) -> Result<Self> {
        let cells: Vec<&str> = text.split('\t').collect();
        let line = |prefix: &[&str], fields| Self {
            ins_id: prefix.first().copied().unwrap_or_default().to_owned(),
            // PaddlePaddle does not escape a content's tabs.
            content: prefix.get(1..).unwrap_or_default().join("\t"),
            batch: None,
            fields,
        };
        // A line without an ins_id and a content starts with a tab, and then its first field.
        let no_prefix = matches!(cells[..], ["", field, ..] if DumpField::parse(field).is_ok());
        let first = if no_prefix { 1 } else { 2 };
        if let Some(first) = (first..cells.len()).find(|cell| named(cells[*cell]).is_some()) {
            let fields =
                cells[first..].iter().map(|cell| DumpField::parse(cell)).collect::<Result<_>>()?;
            return Ok(line(&cells[..first], fields));
        }
        // The simple format, whose fields have no names.
        let bare = |first: usize| {
            let field = |(cell, name): (&&str, usize)| {
                Some(DumpField { name: name.to_string(), values: numbers(cell, &[' ']).ok()? })
            };
            let fields =
                cells.get(first..).filter(|cells| !cells.is_empty())?.iter().zip(1..).map(field);
            Some(line(&cells[..first], fields.collect::<Option<_>>()?))
        };
        let parsed = Self::parameter(text).or_else(|| bare(0)).or_else(|| bare(2));
        parsed
            .ok_or_else(|| Error::data(format!("expected a dump's line, found {}", shorten(text))))
    }

    /// Parses a parameter's line: `(device,batch,name)v,v`, or the legacy `(batch,name):v:v`.
    fn parameter(text: &str) -> Option<Self> {
        let (head, values) = text.strip_prefix('(')?.split_once(')')?;
        let mut head = head.rsplit(',');
        let (name, batch) = (head.next()?.to_owned(), head.next()?.parse().ok()?);
        let values = numbers(values.trim_start_matches(':'), &[',', ':']).ok()?;
        let fields = vec![DumpField { name, values }];
        Some(Self { batch: Some(batch), fields, ..Self::default() })
    }
}

/// Bytes that are not UTF-8 become `\xNN`, so that ids that differ in them stay different.
fn with_escapes(bytes: &[u8]) -> Cow<'_, str> {
    let escape =
        |chunk: Utf8Chunk<'_>| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii());
    str::from_utf8(bytes).map_or_else(|_| bytes.utf8_chunks().map(escape).collect(), Cow::Borrowed)
}

/// The name, count and values of `name:count:values`.
fn named(cell: &str) -> Option<(&str, usize, &str)> {
    let mut parts = cell.splitn(3, ':');
    let (name, count) =
        (parts.next().filter(|name| !name.is_empty())?, parts.next()?.parse().ok()?);
    Some((name, count, parts.next().or((count == 0).then_some(""))?))
}

/// The error is the text that is no number.
fn numbers<'a>(text: &'a str, separators: &[char]) -> Result<Vec<Number>, &'a str> {
    let number = |text: &'a str| match text.parse() {
        Ok(whole) => Ok(Number::Whole(whole)),
        Err(_) => text.parse().map(Number::Float).map_err(|_| text),
    };
    if text.is_empty() { Ok(Vec::new()) } else { text.split(separators).map(number).collect() }
}

fn shorten(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(60)])
}

impl DumpField {
    /// The slot, layer or parameter.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its values as floats.
    pub fn floats(&self) -> Vec<f32> {
        // Parse the text again, since rounding to f64 and then to f32 can give another float.
        self.values.iter().map(|value| value.to_string().parse().unwrap_or(f32::NAN)).collect()
    }

    /// Its values as ids, if all are whole numbers from 0 to 2^64 - 1.
    pub fn ids(&self) -> Option<Vec<u64>> {
        self.values
            .iter()
            .map(|value| if let Number::Whole(id) = value { Some(*id) } else { None })
            .collect()
    }

    fn parse(cell: &str) -> Result<Self> {
        let wrong = |expected: &str, found: &str| {
            Error::data(format!("expected {expected}, found {}", shorten(found)))
        };
        let (name, count, text) = named(cell).ok_or_else(|| wrong("`name:count:values`", cell))?;
        // PaddlePaddle writes this for a tensor that it cannot print.
        if text == "unsupported type" {
            return Ok(Self { name: name.to_owned(), values: Vec::new() });
        }
        let values = numbers(text, &[',', ':'])
            .map_err(|found| wrong(&format!("a number in field `{name}`"), found))?;
        // In the legacy format with colons, PaddlePaddle gave the width of one item as the count of
        // a variable-length value.
        if values.len() != count && !(text.contains(':') && values.len().is_multiple_of(count)) {
            return Err(Error::data(format!(
                "field `{name}` says that it has {count} value(s), and has {}",
                values.len()
            )));
        }
        Ok(Self { name: name.to_owned(), values })
    }
}

impl Number {
    pub fn as_float(self) -> f64 {
        match self {
            Self::Whole(whole) => whole as f64,
            Self::Float(x) => x,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(whole) => whole.fmt(f),
            Self::Float(x) => write!(f, "{x:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_not_utf8_stay_apart() {
        let line = DumpLine::parse(b"caf\xe9\t\xc3\xa9\xff\tp:1:0.5").unwrap();
        assert_eq!((line.ins_id(), line.content()), (r"caf\xe9", r"é\xff"));
    }
}
