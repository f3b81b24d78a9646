//! A description as flat keys and values, so that two can be compared.

use std::collections::{BTreeMap, BTreeSet};

use oxteam_base::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::TrainerDesc;

#[derive(Deserialize, Serialize)]
pub(crate) struct FlatConfig(BTreeMap<String, String>);

impl FlatConfig {
    /// Flattens `desc`, leaving out the `ignored` keys and sections.
    pub fn of(desc: &TrainerDesc, ignored: &[&str]) -> Result<Self> {
        let (mut keys, mut recorded) = (Self(BTreeMap::new()), desc.recorded());
        recorded.trainer.seed = desc.trainer.seed;
        keys.add(String::new(), serde_json::to_value(recorded).map_err(Error::other)?, ignored);
        Ok(keys)
    }

    pub fn set(&mut self, key: &str, value: impl Serialize) {
        self.add(key.to_owned(), serde_json::to_value(value).unwrap_or_default(), &[]);
    }

    pub fn retain(&mut self, wanted: impl Fn(&str) -> bool) {
        self.0.retain(|key, _| wanted(key));
    }

    /// Each key whose values differ, with the value here and the one in `other`.
    pub fn differences<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (&'a str, &'a str, &'a str)> {
        let value = |keys: &'a Self, key: &str| keys.0.get(key).map_or("not set", String::as_str);
        let keys: BTreeSet<&String> = self.0.keys().chain(other.0.keys()).collect();
        keys.into_iter()
            .map(move |key| (key.as_str(), value(self, key), value(other, key)))
            .filter(|(_, own, theirs)| own != theirs)
    }

    fn add(&mut self, key: String, value: Value, ignored: &[&str]) {
        match value {
            _ if ignored.contains(&key.as_str()) => {}
            Value::Object(table) => {
                let dot = if key.is_empty() { "" } else { "." };
                for (name, value) in table {
                    self.add(format!("{key}{dot}{name}"), value, ignored);
                }
            }
            Value::Array(list) => {
                for (index, value) in list.into_iter().enumerate() {
                    self.add(format!("{key}[{index}]"), value, ignored);
                }
            }
            Value::Null => {}
            value => _ = self.0.insert(key, value.to_string()),
        }
    }
}
