//! Changes to the example configs, and `--set`, as far as the model's stages. Nothing runs.

#![no_main]

use std::sync::LazyLock;

use oxteam::TrainerDesc;
use oxteam_fuzz::{Edit, Files, pick, read_files};

static CONFIGS: LazyLock<Files> = LazyLock::new(|| {
    let mut files = read_files(concat!(env!("CARGO_MANIFEST_DIR"), "/../configs").as_ref());
    files.retain(|path, _| path.extension().is_some_and(|extension| extension == "toml"));
    files
});

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Edit>, Vec<&str>)| {
    let (config, edits, overrides) = input;
    let mut bytes = pick(&mut CONFIGS.clone(), config).1.clone();
    edits.iter().for_each(|edit| edit.apply(&mut bytes));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let _ =
        TrainerDesc::from_file_with(&file, overrides).and_then(|desc| oxteam::heter::split(&desc));
});
