//! A description as TOML that is meant to be read and edited.

use oxteam_base::{Error, Result};
use toml::{Table, Value};

use super::desc::TrainerDesc;

/// These keys come first, in this order.
const LEADING: [&str; 7] = ["name", "op", "inputs", "type", "learning_rate", "loss", "outputs"];

/// The sections of these names. Each slot, table, layer and metric is on a line of its own.
pub(super) fn print_sections(desc: &TrainerDesc, names: &[&str]) -> Result<String> {
    let (all, mut lines) = (Table::try_from(desc).map_err(Error::other)?, Vec::new());
    for (name, table) in names.iter().filter_map(|name| Some((name, all.get(*name)?.as_table()?))) {
        lines.push(format!("\n[{name}]"));
        for (key, value) in in_order(table) {
            let Some(entries) = value.as_array().filter(|it| it.iter().any(Value::is_table)) else {
                lines.push(assignment((key, value)));
                continue;
            };
            lines.push(format!("{key} = ["));
            for entry in entries.iter().filter_map(Value::as_table) {
                let keys: Vec<String> = in_order(entry).map(assignment).collect();
                lines.push(format!("  {{ {} }},", keys.join(", ")));
            }
            lines.push("]".to_owned());
        }
    }
    Ok(lines.join("\n").trim_start().to_owned())
}

fn in_order(table: &Table) -> impl Iterator<Item = (&String, &Value)> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| {
        (LEADING.iter().position(|it| it == key).unwrap_or(LEADING.len()), *key != "tables")
    });
    entries.into_iter()
}

fn assignment((key, value): (&String, &Value)) -> String {
    let is_bare = key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let key = if is_bare { key.clone() } else { Value::from(key.as_str()).to_string() };
    format!("{key} = {value}")
}
