//! Changes to PaddlePaddle's parameter files, which are then listed and loaded.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use oxteam::{MultiTrainer, Row, SavedModel, TrainerDesc};
use oxteam_fuzz::{Edit, Files, pick, read_files, write_files};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

static LAYOUTS: LazyLock<[Files; 4]> = LazyLock::new(|| {
    let golden = Path::new(ROOT).join("tests/golden/persistables");
    let layouts = ["combined", "inference", "separate", "separate-adam"]
        .map(|name| read_files(&golden.join(name)));
    layouts.iter().for_each(|files| load(files).expect("unchanged files load"));
    layouts
});

fn load(files: &Files) -> oxteam::Result<()> {
    let folder = tempfile::tempdir()?;
    write_files(folder.path(), files);
    SavedModel::open(folder.path())?.to_string();
    let mut desc = TrainerDesc::from_file(format!("{ROOT}/configs/golden-ctr-dnn.toml"))?;
    (desc.trainer.init_from, desc.dataset.files) = (Some(folder.path().to_owned()), Vec::new());
    MultiTrainer::builder(desc).rows([Row::new()]).build().map(drop)
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<(u8, Edit)>)| {
    let mut files = LAYOUTS[usize::from(input.0) % LAYOUTS.len()].clone();
    input.1.iter().for_each(|(file, edit)| edit.apply(pick(&mut files, *file).1));
    let _ = load(&files);
});
