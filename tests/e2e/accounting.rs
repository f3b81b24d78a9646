//! Skipped rows, the rejects file, and the limits on what is read and allocated.

use crate::support::*;

const SKIP: [&str; 3] = ["dataset.on_bad_row=skip", "trainer.output=out", "trainer.overwrite=true"];

#[test]
fn skipped_rows_are_counted_by_reason_and_written_once() {
    let folder = Folder::with_rows(0);
    let bad = ["1 x 1 0 2 0 0 1 oops", "1 y\t 1 0 2 0 0 1 99", "1 z 1 0 2 0 0 1 what"];
    folder.write("data.txt", format!("{}\n{}{}\n{}\n", bad[0], lines(0..400), bad[1], bad[2]));
    for memory in ["dataset.in_memory=false", "dataset.in_memory=true"] {
        let report = folder
            .train(&[&SKIP[..], &["trainer.epochs=2", "dataset.shuffle=local", memory]].concat())
            .report();
        assert_eq!(
            [&report["rows_read"], &report["rows_used"], &report["rows_skipped"]],
            [806, 800, 6]
        );
        let reasons = serde_json::json!({
            "slot `items`: expected an id below 50, the rows of table `emb`": 2,
            "slot `items`: expected an id, a whole number below 2^64": 4,
        });
        assert_eq!(report["skipped_by_reason"], reasons);
        let rejects = folder.read("out/rejects.tsv");
        let mut rows: Vec<Vec<&str>> =
            rejects.lines().map(|line| line.splitn(4, '\t').collect()).collect();
        assert_eq!(rows.remove(0), ["file", "line", "complaint", "row"]);
        rows.sort();
        let found: Vec<_> = rows.iter().map(|row| [row[0], row[1], row[3]]).collect();
        assert_eq!(
            found,
            [["data.txt", "1", bad[0]], ["data.txt", "402", bad[1]], ["data.txt", "403", bad[2]]]
        );
        assert_says(rows[0][2], &["slot `items`", "found \"oops\""]);
    }
    let again = ["train", "run.toml", "--overwrite", "--set", SKIP[0], "--set", SKIP[1]];
    let summary = folder.spawn(&again).finish();
    assert_says(
        summary.printed(),
        &["403 read, 400 used, 3 skipped", "2 skipped: slot `items`", "out/rejects.tsv"],
    );

    folder.write("data.txt", lines(0..10));
    folder.train(&SKIP).report();
    assert!(!folder.path("out/rejects.tsv").exists());
}

#[test]
fn the_rejects_file_replaces_nothing_else_and_must_be_writable() {
    let folder = Folder::with_rows(0);
    folder.write("data.txt", lines(0..400) + "bad\n");
    folder
        .train(&[SKIP[0], "dataset.rejects=./data.txt"])
        .fails(2, &["dataset.rejects", "among the input files"]);
    folder.train(&[SKIP[0], "dataset.rejects=run.toml"]).fails(2, &["holds no rejected rows"]);
    folder.train(&[SKIP[0], "dataset.rejects=/dev/full"]).fails(1, &["/dev/full", "No space left"]);
    assert_says(&folder.train(&SKIP[..1]).stderr, &["the bad rows were not kept"]);
}

/// Under a cap of 500 MB on the address space, which an allocation of the input's size would hit.
fn capped(folder: &Folder, before: &str, arguments: &str) -> Outcome {
    folder.shell(&format!("ulimit -v 500000; {before} \"$0\" {arguments}"))
}

#[test]
fn what_is_past_a_limit_is_refused_and_not_allocated() {
    let folder = Folder::with_rows(0);
    let endless_line = "head -c 1000000000 /dev/zero | tr '\\0' 7 |";
    for format in ["multislot", "csv"] {
        let arguments =
            format!("train run.toml --set dataset.files=- --set dataset.format={format}");
        capped(&folder, endless_line, &arguments).fails(1, &["<stdin>:1", "longer than 64 MiB"]);
    }
    folder.write("cells", format!("id,click,a,b,items\n{}1\n", ",".repeat(30 << 20)));
    capped(&folder, "", "train run.toml --set dataset.files=cells --set dataset.format=csv")
        .fails(1, &["cells:2", "the limit of one row"]);
    folder.write("data.txt", "1 x 1 0 2 0 0 4000000000 7\n");
    capped(&folder, "", "train run.toml")
        .fails(1, &["data.txt:1", "at most 16777216 values", "4000000000"]);
    for (change, saying) in [
        ("model.tables.emb.rows=4000000000", "the largest is `emb`"),
        ("model.layers.hidden.units=100000000", "the largest is `hidden.w`"),
        ("model.layers.hidden.units=4000000000", "must be from 1 to"),
        ("dataset.slots.dense.width=4000000000", "from 1 to 16777216 values"),
    ] {
        capped(&folder, "", &format!("train run.toml --set {change}")).fails(2, &[saying]);
    }
}
