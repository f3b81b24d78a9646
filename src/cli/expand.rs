//! `oxteam check --expand`: a model and its optimizer as TOML that is meant to be edited.

use oxteam::{Error, Result, TrainerDesc};
use toml::{Table, Value};

/// These keys come first, in this order.
const LEADING: [&str; 7] = ["name", "op", "inputs", "type", "learning_rate", "loss", "outputs"];

/// Each table, layer and metric is on a line of its own.
pub fn sections(desc: &TrainerDesc) -> Result<String> {
    let model = desc.model.as_ref().ok_or_else(|| Error::config("the config has no [model]"))?;
    let sections = [
        ("model", Some(Table::try_from(model))),
        ("optimizer", desc.optimizer.as_ref().map(Table::try_from)),
    ];
    let mut lines = Vec::new();
    for (name, table) in sections.into_iter().filter_map(|(name, table)| Some((name, table?))) {
        lines.push(format!("\n[{name}]"));
        for (key, value) in in_order(&table.map_err(Error::other)?) {
            match value.as_array().filter(|entries| entries.iter().any(Value::is_table)) {
                None => lines.push(assignment((key, value))),
                Some(entries) => {
                    lines.push(format!("{key} = ["));
                    for entry in entries.iter().filter_map(Value::as_table) {
                        lines.push(format!(
                            "  {{ {} }},",
                            in_order(entry).map(assignment).collect::<Vec<_>>().join(", ")
                        ));
                    }
                    lines.push("]".to_owned());
                }
            }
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
    format!(
        "{} = {value}",
        if is_bare { key.clone() } else { Value::from(key.as_str()).to_string() }
    )
}
