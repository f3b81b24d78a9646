//! An override of one key, as in `--set section.key=VALUE`.

use oxteam_base::{Error, Result, names};
use toml::{Table, Value};

use super::segments;

pub(super) struct Override {
    /// The override as the user typed it.
    pub text: String,
    key: String,
    /// VALUE as a list of one, as a string and as TOML. The last is tried first.
    readings: Vec<Value>,
    first_error: Option<Error>,
}

impl Override {
    pub fn parse(text: &str) -> Result<Self> {
        let split = text.split_once('=').filter(|(key, _)| segments(key.trim()).next().is_some());
        let Some((key, value)) = split else {
            return Err(Error::config(format!("--set {text}: expected section.key=VALUE")));
        };
        let as_toml = value.trim().parse::<Value>().ok();
        let as_string = Value::from(as_toml.as_ref().and_then(Value::as_str).unwrap_or(value));
        // A list whose quotes the shell has removed must be an error, and not one odd file name.
        let as_list = (!value.trim_start().starts_with(['[', '{']))
            .then(|| Value::Array(vec![as_string.clone()]));
        let readings = as_list.into_iter().chain([as_string]).chain(as_toml).collect();
        Ok(Self { text: text.to_owned(), key: key.trim().to_owned(), readings, first_error: None })
    }

    /// Moves on to the next reading of VALUE. With none left, returns the first one's error.
    pub fn reinterpret(&mut self, error: Error) -> Result<()> {
        let first = self.first_error.get_or_insert(error);
        self.readings.pop();
        if self.readings.is_empty() { Err(first.clone()) } else { Ok(()) }
    }

    /// Sets the key, and returns it as errors spell it. A list's entry is picked by index or name.
    pub fn apply(&self, table: &mut Table) -> Result<String> {
        let fail = |problem: String| Error::config(format!("--set {}: {problem}", self.text));
        let mut root = Value::Table(std::mem::take(table));
        let (mut place, mut spelt) = (&mut root, String::new());
        for segment in segments(&self.key) {
            place = match place {
                Value::Table(table) => {
                    spelt += &format!("{}{segment}", if spelt.is_empty() { "" } else { "." });
                    table.entry(segment).or_insert_with(|| Value::Table(Table::new()))
                }
                Value::Array(list) => {
                    let index = find_entry(list, segment)
                        .map_err(|problem| fail(format!("`{spelt}` {problem}")))?;
                    spelt += &format!("[{index}]");
                    &mut list[index]
                }
                _ => {
                    return Err(fail(format!(
                        "`{spelt}` is a single value, with no `{segment}` inside"
                    )));
                }
            };
        }
        if let Some(value) = self.readings.last() {
            *place = value.clone();
        }
        if let Value::Table(changed) = root {
            *table = changed;
        }
        Ok(spelt)
    }
}

fn find_entry(list: &[Value], segment: &str) -> Result<usize, String> {
    let known: Vec<&str> =
        list.iter().map(|entry| entry.get("name").and_then(Value::as_str).unwrap_or("")).collect();
    let index = segment.parse().ok().filter(|index| *index < list.len());
    index.or_else(|| known.iter().position(|name| *name == segment)).ok_or_else(|| {
        let by_name = names::suggest(segment, known.iter().filter(|name| !name.is_empty()));
        let count = list.len();
        format!("has {count} entries, counted from 0, and none is `{segment}`; by name, {by_name}")
    })
}
