//! `OUTPUT/config.toml`: the description as a run has resolved it.

use std::fs;
use std::path::Path;

use oxteam_base::{IoContext, Result};

use super::desc::TrainerDesc;

/// A file that does not start with this line is the user's own, and is never replaced.
const FIRST_LINE: &str =
    "# oxteam wrote this config, with the settings of its run. A later run replaces it.";
const SECTIONS: [&str; 8] =
    ["trainer", "dataset", "eval", "model", "optimizer", "dump", "checkpoint", "storage"];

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
    let paths = ["toml", "resolved.toml"].map(|ending| folder.join(format!("{name}.{ending}")));
    let Some(path) = paths.iter().find(|path| is_free(path)) else {
        let path = paths[1].display();
        tracing::warn!("{path} is another's file, so the resolved config is not written");
        return Ok(());
    };
    fs::create_dir_all(folder).cannot("create the output folder", folder)?;
    fs::write(path, resolved_config(desc)?).cannot("write", path)
}
