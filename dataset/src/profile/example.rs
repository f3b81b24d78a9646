//! One row that shows what a warning is about.

use oxteam_base::Origin;

use super::RowLookup;
use crate::error::quote;
use crate::schema::{Field, Kind, Value};

/// The text of a value is searched for among spans of up to this many words of its row.
const MOST_WORDS: usize = 12;

pub(super) struct Example {
    pub origin: Origin,
    value: Option<Value>,
    place: String,
    row: Option<Vec<u8>>,
}

impl Example {
    pub fn new(origin: Origin, value: Option<Value>, source: &dyn RowLookup) -> Self {
        let row = if value.is_some() { source.text(origin) } else { None };
        Self { origin, value, place: source.locate(origin), row }
    }

    /// Its value and location, to follow "such as". `reread` fetches a row whose text is gone.
    pub fn describe(&self, field: &Field, reread: &dyn Fn(Origin) -> Option<Vec<u8>>) -> String {
        let value = match self.value {
            Some(Value::Float(x)) => Some(rounded(field.transform.undo(x))),
            Some(Value::Id(id)) if field.kind == Kind::Id => Some(id.to_string()),
            Some(Value::Id(id)) => {
                let row = self.row.clone().or_else(|| reread(self.origin));
                row.and_then(|row| spelling_of(id, field, &row).map(quote))
            }
            None => None,
        };
        value.map_or_else(|| format!("at {}", self.place), |it| format!("{it} at {}", self.place))
    }
}

/// Rounds away the noise that applying a transform and undoing it leaves.
pub(super) fn rounded(x: f64) -> String {
    let x = format!("{x:.4e}").parse().unwrap_or(x);
    if x.abs() < 1e-5 { "0".to_owned() } else { x.to_string() }
}

/// Finds the text behind a hashed id by hashing the pieces of its row, in any format.
fn spelling_of<'a>(id: u64, field: &Field, row: &'a [u8]) -> Option<&'a [u8]> {
    let is_border = |at: &usize| row[*at].is_ascii() && !row[*at].is_ascii_alphanumeric();
    let ends: Vec<usize> = (0..row.len()).filter(is_border).chain([row.len()]).collect();
    let starts = [0].into_iter().chain(ends.iter().map(|end| end + 1));
    let mut spans = starts.enumerate().flat_map(|(word, start)| {
        ends.iter().skip(word).take(MOST_WORDS).map(move |end| &row[start..*end])
    });
    spans.find(|text| matches!(field.read(text), Ok(Some(Value::Id(it))) if it == id))
}
