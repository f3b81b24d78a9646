//! Printing a description as TOML that is meant to be read and edited, as in `OUTPUT/config.toml`.

use std::fs;
use std::path::{Path, PathBuf};

use oxteam_base::{Error, IoContext, Result};
use toml::{Table, Value};

use super::TrainerDesc;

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

/// A file that does not start with this line is the user's own, and is never replaced.
const FIRST_LINE: &str =
    "# oxteam wrote this config, with the settings of its run. A later run replaces it.";

pub(super) const SECTIONS: [&str; 9] =
    ["trainer", "dataset", "eval", "model", "optimizer", "dump", "checkpoint", "follow", "storage"];

/// A config that repeats the run from any folder, but neither resumes nor overwrites it.
pub(crate) fn resolved_config(desc: &TrainerDesc) -> Result<String> {
    let mut desc = desc.clone();
    (desc.trainer.overwrite, desc.trainer.resume) = (false, false);
    let preset = desc.preset.and_then(|preset| toml::Value::try_from(preset).ok());
    let preset =
        preset.map(|name| format!("# The model is the preset {name}, written out as layers.\n"));
    let sections = desc.sections_as_toml(&SECTIONS)?;
    Ok(format!("{FIRST_LINE}\n{}\n{sections}\n", preset.unwrap_or_default()))
}

/// Writes the config as `NAME.toml`, or as `NAME.resolved.toml` if the first is the user's own.
pub(crate) fn write_resolved(desc: &TrainerDesc, folder: &Path, name: &str) -> Result<()> {
    let is_free = |path: &Path| match fs::read(path) {
        Ok(text) => text.is_empty() || text.starts_with(FIRST_LINE.as_bytes()),
        Err(_) => !path.exists(),
    };
    let paths = paths_for(folder, name);
    let Some(path) = paths.iter().find(|path| is_free(path)) else {
        let path = paths[1].display();
        tracing::warn!("{path} is another's file, so the resolved config is not written");
        return Ok(());
    };
    fs::create_dir_all(folder).cannot("create the output folder", folder)?;
    fs::write(path, resolved_config(desc)?).cannot("write", path)
}

/// The config that a training run has written to this folder.
pub(crate) fn resolved_path(folder: &Path) -> Option<PathBuf> {
    let is_ours = |text: Vec<u8>| text.starts_with(FIRST_LINE.as_bytes());
    paths_for(folder, "config").into_iter().find(|path| fs::read(path).is_ok_and(is_ours))
}

fn paths_for(folder: &Path, name: &str) -> [PathBuf; 2] {
    ["toml", "resolved.toml"].map(|ending| folder.join(format!("{name}.{ending}")))
}
