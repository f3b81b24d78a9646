//! Counting the keys that side tables lack.

use std::fmt;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::schema::Schema;

/// How many of the rows' keys one join has found in its table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct KeyCounts {
    /// The join's `on`.
    pub on: String,
    /// The keys that were looked up. An empty cell has none.
    pub keys: u64,
    /// Those of them that the table lacks.
    pub missing: u64,
    /// The first of those in byte order, which no timing changes.
    pub example: Option<String>,
}

impl KeyCounts {
    /// Adds the counts of each join to those of the same join in `totals`.
    #[doc(hidden)]
    pub fn add_all(totals: &mut Vec<Self>, counts: &[Self]) {
        totals.resize_with(totals.len().max(counts.len()), Self::default);
        totals.iter_mut().zip(counts).for_each(|(total, more)| total.add(more));
    }

    fn add(&mut self, other: &Self) {
        if self.on.is_empty() {
            self.on.clone_from(&other.on);
        }
        (self.keys, self.missing) = (self.keys + other.keys, self.missing + other.missing);
        if other.example.is_some() && (self.example.is_none() || other.example < self.example) {
            self.example.clone_from(&other.example);
        }
    }
}

impl fmt::Display for KeyCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { on, keys, missing, example } = self;
        let share = 100.0 * *missing as f64 / (*keys).max(1) as f64;
        write!(
            f,
            "{missing} of {keys} keys of `{on}` ({share:.1}%) are missing from the joined table"
        )?;
        example
            .iter()
            .try_for_each(|key| write!(f, ", such as {}", crate::error::quote(key.as_bytes())))
    }
}

/// The counts of each join, which a pass's readers add to.
pub(crate) struct MissingKeys(Mutex<Vec<KeyCounts>>);

impl MissingKeys {
    pub fn new(schema: &Schema) -> Self {
        let joins = schema.desc.joins.iter().filter(|_| schema.features.is_some());
        Self(Mutex::new(
            joins.map(|it| KeyCounts { on: it.on.clone(), ..KeyCounts::default() }).collect(),
        ))
    }

    pub fn add(&self, join: usize, keys: u64, missing: u64, example: Option<&[u8]>) {
        let example = example.map(|key| String::from_utf8_lossy(key).into_owned());
        self.0.lock()[join].add(&KeyCounts { on: String::new(), keys, missing, example });
    }

    pub fn add_all(&self, counts: &[KeyCounts]) {
        KeyCounts::add_all(&mut self.0.lock(), counts);
    }

    pub fn counts(&self) -> Vec<KeyCounts> {
        self.0.lock().clone()
    }
}
