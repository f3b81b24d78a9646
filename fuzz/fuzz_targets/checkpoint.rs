//! Changes to a run's checkpoints, model, history and dump, or to a published folder, which is then
//! read and resumed.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use oxteam::{ExportFormat, MultiTrainer, Predictor, Row, SavedModel, TrainerDesc};
use oxteam_fuzz::{Edit, Files, change, read_files, write_files};
use tempfile::TempDir;

const CONFIG: &str = r#"
trainer = { output = "out", worker = "sync", batches_per_step = 2, resume = true }
checkpoint = { every_batches = 2, deltas = 1, keep = 9 }
optimizer = { type = "adam", learning_rate = 0.1 }
dump = { fields = ["logit"] }

[dataset]
files = ["rows"]
readers = 1
batch_size = 4
on_bad_row = "skip"
max_bad_share = 0.5
slots = [{ name = "click", type = "label" }, { name = "item", type = "id" }]

[model]
loss = "loss"
outputs = ["logit"]
metrics = [
  { name = "auc", op = "auc", inputs = ["logit", "click"] },
  { name = "mean", op = "mean", inputs = ["logit"] },
]
tables = [
  { name = "fixed", dim = 1, rows = 8 },
  { name = "growing", dim = 2 },
  { name = "counted", dim = 2, min_count = 2 },
]
layers = [
  { name = "a", op = "embedding", inputs = ["item"], table = "fixed" },
  { name = "b", op = "embedding", inputs = ["item"], table = "growing" },
  { name = "c", op = "embedding", inputs = ["item"], table = "counted" },
  { name = "all", op = "concat", inputs = ["a", "b", "c"] },
  { name = "logit", op = "linear", inputs = ["all"], units = 1 },
  { name = "loss", op = "sigmoid_cross_entropy", inputs = ["logit", "click"] },
]
"#;

/// The folder of a run, and its output with no checkpoint after the second, a delta.
static RUN: LazyLock<(TempDir, Files)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let rows: String = (0..24).map(|row| format!("1 {} 1 {}\n", row % 2, row % 9)).collect();
    std::fs::write(folder.path().join("rows"), rows).unwrap();
    std::fs::write(folder.path().join("run.toml"), CONFIG).unwrap();
    train(folder.path()).unwrap();
    let mut files = read_files(&folder.path().join("out"));
    let kept = ["checkpoints/checkpoint-000001", "checkpoints/checkpoint-000002"];
    files.retain(|path, _| {
        !path.starts_with("checkpoints") || kept.iter().any(|kept| path.starts_with(kept))
    });
    files.remove(Path::new("report.html"));
    write_files(&folder.path().join("out"), &files);
    assert_eq!(train(folder.path()).unwrap().rows_used, 22, "unchanged files resume");
    let published = read_files(Path::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/fixtures/follow-v1/out/published"
    )));
    files.extend(
        published.into_iter().map(|(path, bytes)| (Path::new("published").join(path), bytes)),
    );
    (folder, files)
});

fn train(folder: &Path) -> oxteam::Result<oxteam::Report> {
    MultiTrainer::new(TrainerDesc::from_file(folder.join("run.toml"))?)?.train()
}

fn read(path: &Path, exported: &Path) -> oxteam::Result<()> {
    let saved = SavedModel::open(path)?;
    let _ = (saved.to_string(), saved.rows("growing", &[1, 99]));
    saved.export(ExportFormat::Tsv, exported)?;
    Predictor::load(path)?.predict(&[Row::new().ids([1, 2])]).map(drop)
}

libfuzzer_sys::fuzz_target!(|edits: Vec<(u8, bool, Edit)>| {
    let (folder, mut files) = (RUN.0.path(), RUN.1.clone());
    edits
        .iter()
        .take(4)
        .for_each(|(file, in_header, edit)| change(&mut files, *file, *in_header, edit));
    let out = folder.join("out");
    let mut first = RUN.1.clone();
    first.retain(|path, _| path.starts_with("published/version-000001.full"));
    write_files(&out, &first);
    let predictor = Predictor::load(out.join("published")).unwrap();
    write_files(&out, &files);
    let _ = predictor.refresh();
    predictor.predict(&[Row::new().ids([1, 2])]).ok();
    for saved in ["model", "checkpoints", "published"] {
        let _ = read(&out.join(saved), &out.join(format!("{saved}-tsv")));
    }
    let _ = train(folder);
});
