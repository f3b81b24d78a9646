//! Changes to models with a catalogue of items or a side table, which then score rows.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use oxteam::{ErrorKind, Predictor, Recommender};
use oxteam_fuzz::{Edit, Files, change, read_files, write_files};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");

static MODELS: LazyLock<[Files; 2]> = LazyLock::new(|| {
    ["joins", "retrieval"]
        .map(|name| read_files(format!("{FIXTURES}/model-v1-{name}/model").as_ref()))
});

fn score(folder: &Path, retrieves: bool) -> oxteam::Result<u64> {
    let (model, rows, out) = (folder.join("model"), folder.join("rows.csv"), std::io::sink());
    if retrieves {
        let log = format!("{FIXTURES}/model-v1-retrieval/log.csv");
        return Recommender::load(model)?.recommend_files([log], 3, out);
    }
    std::fs::write(&rows, "click,user,item,ts\n1,u1,i1,1700000000\n0,u2,i99,1700003600\n")?;
    Predictor::load(model)?.predict_files([rows], out)
}

libfuzzer_sys::fuzz_target!(
    // The reader turns its decoder's panics into errors. One that escapes still aborts.
    init: std::panic::set_hook(Box::new(|_| ())),
    |input: (bool, Vec<(u8, bool, Edit)>)| {
        let ((retrieves, edits), folder) = (input, tempfile::tempdir().unwrap());
        let mut files = MODELS[usize::from(retrieves)].clone();
        for (file, in_header, edit) in edits.iter().take(4) {
            change(&mut files, *file, *in_header, edit);
        }
        write_files(&folder.path().join("model"), &files);
        if let Err(error) = score(folder.path(), retrieves) {
            assert!(!edits.is_empty() && error.kind() != ErrorKind::Panic, "{error}");
        }
    }
);
