//! `oxteam schema` and `oxteam completions`: what editors and shells need to know.

use oxteam::{Error, Result, TrainerDesc};
use schemars::generate::SchemaSettings;

use crate::console;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    shell: clap_complete::Shell,
}

/// Prints it in draft 7 of JSON Schema, which most editors know.
pub fn schema() -> Result<()> {
    let mut schema =
        SchemaSettings::draft07().into_generator().into_root_schema_for::<TrainerDesc>();
    // Only examples, since an application may register more.
    if let Some(op) = schema.pointer_mut("/definitions/LayerDesc/properties/op") {
        op["examples"] = oxteam_engine::builtin_ops().names().collect();
    }
    console::print(&serde_json::to_string_pretty(&schema).map_err(Error::other)?)
}

pub fn completions(args: &CompletionsArgs, mut command: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "oxteam", &mut script);
    console::print(String::from_utf8_lossy(&script).trim_end())
}
