//! Changes to the log of a Delta Lake table, whose rows are then read.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use oxteam::{ErrorKind, MultiTrainer, TrainerDesc};
use oxteam_fuzz::{Edit, Files, pick, read_files, write_files};
use tempfile::TempDir;

const CONFIG: &str = r#"
[dataset]
files = ["table"]
format = "parquet"
readers = 1
slots = [{ name = "n", type = "id" }]
"#;

/// A folder with the table, and the files of its log.
static TABLE: LazyLock<(TempDir, Files)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let stored = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/delta"));
    write_files(&folder.path().join("table"), &read_files(stored));
    std::fs::write(folder.path().join("run.toml"), CONFIG).unwrap();
    assert_eq!(read(folder.path()).unwrap(), 4, "the unchanged table is read");
    (folder, read_files(&stored.join("_delta_log")))
});

fn read(folder: &Path) -> oxteam::Result<u64> {
    Ok(MultiTrainer::new(TrainerDesc::from_file(folder.join("run.toml"))?)?.infer()?.rows_used)
}

libfuzzer_sys::fuzz_target!(
    // The reader turns its decoder's panics into errors. One that escapes still aborts.
    init: std::panic::set_hook(Box::new(|_| ())),
    |edits: Vec<(u8, Edit)>| {
        let (folder, mut log) = (TABLE.0.path(), TABLE.1.clone());
        edits.iter().take(4).for_each(|(file, edit)| edit.apply(pick(&mut log, *file).1));
        write_files(&folder.join("table/_delta_log"), &log);
        assert!(read(folder).err().is_none_or(|error| error.kind() != ErrorKind::Panic));
    }
);
