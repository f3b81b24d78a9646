//! JSON Lines: one object on each line, whose keys name the columns.

use std::borrow::Cow;
use std::fmt;

use oxteam_base::{Batch, Tensor, names};
use serde::Deserialize;
use serde::de::{Deserializer as _, MapAccess, SeqAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use crate::error::{RowError, quote};
use crate::parse::block::{Content, RawRow};
use crate::parse::partitions::Partitions;
use crate::schema::{Field, Kind, Schema};
use crate::text::WINDOW;

/// Objects and lists may be nested this deep.
const MAX_DEPTH: usize = 32;

/// What takes the values of a row.
pub(crate) trait Sink {
    /// The number of the column with this name, if it is wanted. A member of an object is named by
    /// its path, as in `user.age`.
    fn column(&mut self, name: &[u8]) -> Option<usize>;

    /// Whether the members of objects can be wanted at all.
    fn wants_members(&self) -> bool;

    fn push(&mut self, column: usize, value: Json<'_>, is_listed: bool) -> Result<(), RowError>;

    /// Starts an object in a list, and returns its number for `end_item`.
    fn start_item(&mut self) -> usize {
        0
    }

    /// Ends an object in the list named `list`. A member that it lacks keeps its place as a null.
    fn end_item(&mut self, _list: &[u8], _item: usize) -> Result<(), RowError> {
        Ok(())
    }
}

pub(crate) enum Json<'a> {
    Null,
    /// A string, or a number as it is written, or a truth value as 1 or 0.
    Text(&'a [u8]),
    /// Its members follow.
    Object(&'a [u8]),
}

/// Gives `sink` the values of one line, with lists flattened. `path` is only a buffer.
pub(crate) fn read_line(
    line: &[u8],
    path: &mut Vec<u8>,
    sink: &mut impl Sink,
) -> Result<(), RowError> {
    path.clear();
    let text = str::from_utf8(line)
        .map_err(|_| RowError::new("expected UTF-8, which JSON is written in", quote(line)))?;
    let (mut error, mut json) = (None, Deserializer::from_str(text));
    let walk = Walk { sink, path, error: &mut error, column: None, depth: 0, is_listed: false };
    if let Err(cause) = json.deserialize_map(walk).and_then(|()| json.end()) {
        let hint = match line.trim_ascii_start().first() {
            Some(b'[') => {
                "for a file that is one list, `jq -c '.[]'` writes a line for each row".to_owned()
            }
            _ => cause.to_string().replace(" at line 1 column", " at column"),
        };
        return Err(RowError::new("expected one JSON object on the line", quote(line)).hint(&hint));
    }
    error.map_or(Ok(()), Err)
}

struct Walk<'w, S> {
    sink: &'w mut S,
    path: &'w mut Vec<u8>,
    error: &'w mut Option<RowError>,
    /// That of `path`.
    column: Option<usize>,
    depth: usize,
    is_listed: bool,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<S: Sink> Walk<'_, S> {
    #[inline]
    fn value(&mut self, value: &RawValue) -> serde_json::Result<()> {
        let text = value.get();
        match text.as_bytes() {
            [b'{' | b'[', ..] => self.nested(text),
            _ if self.column.is_none() => Ok(()),
            [b'"', inner @ .., _] if !inner.contains(&b'\\') => self.push(Json::Text(inner)),
            [b'"', ..] => self.push(Json::Text(serde_json::from_str::<String>(text)?.as_bytes())),
            b"null" => self.push(Json::Null),
            b"true" => self.push(Json::Text(b"1")),
            b"false" => self.push(Json::Text(b"0")),
            number => self.push(Json::Text(number)),
        }
    }

    fn nested(&mut self, text: &str) -> serde_json::Result<()> {
        let is_list = text.starts_with('[');
        if !is_list {
            self.push(Json::Object(text.as_bytes()))?;
        }
        let may_have_members = self.sink.wants_members() && text.contains('{');
        if !(may_have_members || (is_list && self.column.is_some())) {
            return Ok(());
        } else if self.depth == MAX_DEPTH {
            return Err(serde::de::Error::custom("it is nested too deeply"));
        }
        let Self { sink, path, error, column, depth, is_listed } = self;
        let (column, depth, is_listed) = (*column, *depth + 1, *is_listed || is_list);
        Deserializer::from_str(text).deserialize_any(Walk {
            sink: *sink,
            path,
            error,
            column,
            depth,
            is_listed,
        })
    }

    #[inline]
    fn push(&mut self, value: Json<'_>) -> serde_json::Result<()> {
        if let Some(Err(error)) =
            self.column.map(|column| self.sink.push(column, value, self.is_listed))
        {
            self.error.get_or_insert(error);
        }
        Ok(())
    }
}

impl<'de, S: Sink> Visitor<'de> for Walk<'_, S> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        let outer = self.path.len();
        while let Some((Text(key), value)) = members.next_entry::<Text<'_>, &RawValue>()? {
            self.path.extend((self.depth > 0).then_some(b'.'));
            self.path.extend(key.as_bytes());
            self.column = self.sink.column(self.path);
            self.value(value).map_err(serde::de::Error::custom)?;
            self.path.truncate(outer);
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<&RawValue>()? {
            let is_object = self.sink.wants_members() && item.get().starts_with(['{', 'n']);
            let number = is_object.then(|| self.sink.start_item());
            self.value(item).map_err(serde::de::Error::custom)?;
            if let Some(Err(error)) = number.map(|number| self.sink.end_item(self.path, number)) {
                self.error.get_or_insert(error);
            }
        }
        Ok(())
    }
}

/// One reader's buffers for JSON.
#[derive(Default)]
pub(super) struct Scratch {
    path: Vec<u8>,
    /// For each field, `RowSink::item` when the row last gave it a value, or 0.
    seen: Vec<usize>,
}

struct RowSink<'a> {
    schema: &'a Schema,
    padded: &'a [u8],
    batch: &'a mut Batch,
    seen: &'a mut [usize],
    /// Counts the row and the objects in its lists.
    item: usize,
    /// The field after the last one found. Most rows list them in order.
    next: usize,
    wants_members: bool,
}

impl Sink for RowSink<'_> {
    #[inline]
    fn column(&mut self, name: &[u8]) -> Option<usize> {
        let fields = &self.schema.fields;
        let is_next = fields.get(self.next).is_some_and(|field| field.heading.as_bytes() == name);
        let index = if is_next { self.next } else { *self.schema.by_heading.get(name)? };
        self.next = index + 1;
        fields[index].is_used().then_some(index)
    }

    fn wants_members(&self) -> bool {
        self.wants_members
    }

    #[inline]
    fn push(&mut self, column: usize, value: Json<'_>, is_listed: bool) -> Result<(), RowError> {
        let (field, Batch { columns, ins_ids, contents, .. }) =
            (&self.schema.fields[column], &mut *self.batch);
        let is_repeat = std::mem::replace(&mut self.seen[column], self.item) > 0;
        match value {
            _ if is_repeat && !is_listed => {
                Err(RowError::new(field.expectation("its key once"), "it again"))
            }
            Json::Object(text) => Err(field
                .expected("a value or a list", text)
                .hint("name a member, as in column = \"user.age\"")),
            Json::Null if is_listed && !matches!(field.kind, Kind::Skip) => {
                field.push_missing_item(columns)
            }
            Json::Null => Ok(()),
            Json::Text(text) => {
                for texts in field.texts(ins_ids, contents) {
                    texts.bytes.extend(is_repeat.then_some(b' ').iter().chain(text));
                }
                push_cell(field, text, self.padded, columns)
            }
        }
    }

    fn start_item(&mut self) -> usize {
        self.item += 1;
        self.item
    }

    fn end_item(&mut self, list: &[u8], item: usize) -> Result<(), RowError> {
        for (column, field) in self.schema.fields.iter().enumerate() {
            let member = field.heading.as_bytes().strip_prefix(list);
            if self.seen[column] < item && field.is_used() && matches!(member, Some([b'.', ..])) {
                self.push(column, Json::Null, true)?;
            }
        }
        Ok(())
    }
}

/// `padded` is the row and the bytes after it, which the fast path reads ahead in.
#[inline]
fn push_cell(
    field: &Field,
    text: &[u8],
    padded: &[u8],
    columns: &mut [Tensor],
) -> Result<(), RowError> {
    // A text whose escapes have been undone is no longer a part of the row.
    let onwards = padded.get(text.as_ptr().addr().wrapping_sub(padded.as_ptr().addr())..);
    let is_in_row = |onwards: &&[u8]| onwards.len() > text.len() && field.is_plain();
    match onwards.filter(is_in_row).and_then(|onwards| field.read_plain(onwards, text.len())) {
        None if matches!(field.kind, Kind::Skip) => Ok(()),
        None => field.push_cell(text, columns),
        plain => field.push(plain, 1.0, columns),
    }
}

/// Appends the rows to the batch. A bad row gets placeholders, and its error in `errors`.
pub(super) fn parse_tile(
    schema: &Schema,
    rows: &[RawRow<'_>],
    Scratch { path, seen }: &mut Scratch,
    batch: &mut Batch,
    errors: &mut [Option<RowError>],
) {
    let wants_members =
        schema.fields.iter().any(|field| field.is_used() && field.heading.contains('.'));
    for ((row, error), number) in rows.iter().zip(errors).zip(batch.rows() - rows.len()..) {
        let Content::Json { constants } = &row.block.content else { continue };
        seen.clear();
        seen.resize(schema.fields.len(), 0);
        let mut sink = RowSink {
            schema,
            padded: row.padded(WINDOW),
            batch,
            seen,
            item: 1,
            next: 0,
            wants_members,
        };
        let read = read_line(row.padded(0), path, &mut sink).and_then(|()| {
            for (index, value) in constants.iter() {
                if sink.seen[*index] == 0 {
                    sink.push(*index, Json::Text(value), false)?;
                }
            }
            schema
                .fields
                .iter()
                .try_for_each(|field| field.end_row(&mut sink.batch.columns, number))
        });
        let present = [schema.desc.has_ins_id(), schema.desc.has_content()];
        for (texts, _) in
            [&mut batch.ins_ids, &mut batch.contents].into_iter().zip(present).filter(|(_, it)| *it)
        {
            texts.push(b"");
        }
        *error = read.inspect_err(|_| schema.write_placeholder(batch, number)).err();
    }
}

/// Collects the names of columns, in the order in which they first come.
#[derive(Default)]
struct Names(Vec<String>);

impl Sink for Names {
    fn column(&mut self, name: &[u8]) -> Option<usize> {
        if !self.0.iter().any(|known| known.as_bytes() == name) {
            self.0.push(String::from_utf8_lossy(name).into_owned());
        }
        None
    }

    fn wants_members(&self) -> bool {
        true
    }

    fn push(&mut self, _: usize, _: Json<'_>, _: bool) -> Result<(), RowError> {
        Ok(())
    }
}

/// Looks at the keys of a file's first rows. A row may leave a key out, so a misspelt name would
/// otherwise pass for a missing value.
pub(crate) fn check_keys(
    schema: &Schema,
    head: &[u8],
    partitions: &Partitions,
) -> Result<(), String> {
    const LINES: usize = 64;
    if schema.absent_warned.text().is_some() && schema.desc.joins.is_empty() {
        return Ok(());
    }
    let (mut found, mut path) = (Names::default(), Vec::new());
    let lines = head.split(|byte| *byte == b'\n').take(LINES);
    let rows = lines.filter(|line| read_line(line, &mut path, &mut found).is_ok()).count();
    let is_needed = |field: &&Field| field.is_used() && !schema.can_do_without(field);
    let is_absent =
        |field: &&Field| !found.0.contains(&field.heading) && partitions.value_of(field).is_none();
    if let (Some(field), 1..) = (schema.fields.iter().filter(is_needed).find(is_absent), rows) {
        let nearest = names::suggest(&field.heading, &found.0);
        schema.absent_warned.give(|| {
            format!("none of the first {rows} row(s) of a file has the key `{}`, which counts as a missing value; {nearest}", field.heading)
        });
    }
    schema.check_joined_names(|name| found.0.contains(name) || partitions.get(name).is_some())
}
