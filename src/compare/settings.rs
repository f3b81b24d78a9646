//! The keys in which some configs differ.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use oxteam_base::{Error, Result};
use toml::Value;

use crate::config::TrainerDesc;

/// These say only where files go, and so nearly always differ.
const PLACES: [&str; 4] = ["trainer.output", "dataset.cache", "dataset.rejects", "dump.path"];
/// These stand for a whole layer, slot or table that some runs lack.
const KINDS: [&str; 3] = ["op", "type", "dim"];

/// Each key that differs, spelt as `--set` takes it, with each config's value.
pub(super) fn differences<'a>(
    descs: impl Iterator<Item = &'a TrainerDesc>,
) -> Result<IndexMap<String, Vec<Option<String>>>> {
    let flat = |desc| {
        let mut keys = BTreeMap::new();
        flatten("", &Value::try_from(desc).map_err(Error::other)?, &mut keys);
        Ok(keys)
    };
    let configs: Vec<_> = descs.map(flat).collect::<Result<_>>()?;
    let values = |key: &str| Vec::from_iter(configs.iter().map(|keys| keys.get(key).cloned()));
    let is_shown = |key: &str| {
        let (entry, last) = key.rsplit_once('.').unwrap_or_default();
        let has_entry = values(&format!("{entry}.name"));
        let is_shared = has_entry.iter().all(|name| *name == has_entry[0]);
        !PLACES.contains(&key) && (is_shared || KINDS.contains(&last))
    };
    let keys = configs.iter().flat_map(BTreeMap::keys).filter(|key| is_shown(key));
    let mut found: IndexMap<_, _> = keys.map(|key| (key.clone(), values(key))).collect();
    found.retain(|_, values| values.iter().any(|value| *value != values[0]));
    // Layers go last, since one setting of a preset changes many of them.
    found.sort_by_cached_key(|key, _| (key.starts_with("model.layers."), key.clone()));
    Ok(found)
}

/// A list's entries go by their names, so that one more layer does not change all later ones.
fn flatten(key: &str, value: &Value, keys: &mut BTreeMap<String, String>) {
    let name_of = |entry: &Value| entry.get("name")?.as_str().map(str::to_owned);
    let entries: Option<Vec<(String, &Value)>> = match value {
        Value::Table(table) => Some(table.iter().map(|(name, it)| (name.clone(), it)).collect()),
        Value::Array(list) => list.iter().map(|entry| Some((name_of(entry)?, entry))).collect(),
        _ => None,
    };
    let Some(entries) = entries else {
        keys.insert(key.to_owned(), value.to_string());
        return;
    };
    for (name, value) in entries {
        flatten(&if key.is_empty() { name } else { format!("{key}.{name}") }, value, keys);
    }
}
