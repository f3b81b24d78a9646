//! Reading and writing JSON values without a tree. A number is taken as its text, so no digit is lost.

use std::borrow::Cow;
use std::fmt;

use oxteam_base::{Error, Result};
use oxteam_dataset::Values;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The most lists or objects that may lie within each other.
pub const MAX_DEPTH: usize = 8;

/// A string that borrows from the request unless it has escapes.
#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

pub fn invalid(error: impl fmt::Display) -> Error {
    Error::data(format!("the request is not the JSON that is expected: {error}"))
}

pub fn too_deep() -> Error {
    invalid(format!("it nests more than {MAX_DEPTH} lists or objects"))
}

type Each<'a, 'f> = dyn FnMut(&str, &'a str) -> Result<()> + 'f;

/// Gives `each` the key and the JSON of each member of an object, or the JSON of each item of a list.
pub fn for_each<'a>(json: &'a str, each: &mut Each<'a, '_>) -> Result<()> {
    let (mut failure, mut reader) = (None, serde_json::Deserializer::from_str(json));
    let outcome =
        reader.deserialize_any(Members { each, failure: &mut failure }).and_then(|()| reader.end());
    failure.map_or_else(|| outcome.map_err(invalid), Err)
}

struct Members<'a, 'r, 'f> {
    each: &'r mut Each<'a, 'f>,
    failure: &'r mut Option<Error>,
}

impl<'a> Members<'a, '_, '_> {
    fn give<E: de::Error>(&mut self, key: &str, value: &'a RawValue) -> Result<(), E> {
        (self.each)(key, value.get()).map_err(|error| E::custom(self.failure.insert(error)))
    }
}

impl<'a> Visitor<'a> for Members<'a, '_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or a list")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut list: A) -> Result<(), A::Error> {
        while let Some(item) = list.next_element()? {
            self.give("", item)?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut object: A) -> Result<(), A::Error> {
        while let Some((Text(key), value)) = object.next_entry()? {
            self.give(&key, value)?;
        }
        Ok(())
    }
}

/// Gives `each` the text of a value, or of all values in nested lists. That of null is empty, and
/// truth values are 1 and 0, as in a file of JSON Lines.
pub fn for_each_text(
    json: &str,
    depth: usize,
    each: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<()> {
    match json.as_bytes().first() {
        Some(b'[') if depth >= MAX_DEPTH => Err(too_deep()),
        Some(b'[') => for_each(json, &mut |_, item| for_each_text(item, depth + 1, each)),
        Some(b'{') => Err(Error::data("expected values, found an object")),
        Some(b'"') if json.contains('\\') => {
            each(&serde_json::from_str::<String>(json).map_err(invalid)?)
        }
        Some(b'"') => each(&json[1..json.len() - 1]),
        Some(b'n') => each(""),
        Some(b't') => each("1"),
        Some(b'f') => each("0"),
        _ => each(json),
    }
}

pub fn write(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    serde_json::to_writer(out, value).expect("a vector takes any JSON");
}

/// Writes a value, or for `None` the one that pads a short row.
pub fn write_value(out: &mut Vec<u8>, values: &Values, at: Option<usize>) {
    match values {
        Values::Floats(floats) => write(out, &at.map_or(0.0, |at| floats[at])),
        Values::Doubles(doubles) => write(out, &at.map_or(0.0, |at| doubles[at])),
        Values::Ids(ids) => write(out, &at.map_or(0, |at| ids[at])),
        Values::Texts(texts) => {
            write(out, &String::from_utf8_lossy(at.map_or(b"", |at| texts.get(at))))
        }
    }
}

/// Writes the items with commas between them, inside the two `brackets`.
pub fn write_all<T>(
    out: &mut Vec<u8>,
    brackets: &[u8; 2],
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Vec<u8>, T),
) {
    out.push(brackets[0]);
    for (place, item) in items.into_iter().enumerate() {
        out.extend((place > 0).then_some(b','));
        write(out, item);
    }
    out.push(brackets[1]);
}
