//! `eval.by`: holding out the latest rows, or whole groups.

use std::collections::BTreeSet;

use crate::support::*;

const ROWS: usize = 1000;

/// The minute of a row, in an order that is not the rows'.
fn minute(row: usize) -> usize {
    row * 379 % ROWS
}

fn folder() -> Folder {
    let folder = Folder::new();
    let config = r#"
[dataset]
files = ["logs"]
format = "csv"
batch_size = 32
readers = 2
ins_id = "id"
slots = [{ name = "click", type = "label" }, { name = "user", type = "category" }]
[eval]
holdout = 0.2
[model]
preset = "lr"
[dump]
fields = ["pred"]
path = "dump"
"#;
    folder.write("run.toml", config);
    for day in 0..4 {
        let line = |row: usize| {
            let (ts, user) = (1_709_294_400_000 + 60_000 * minute(row), 500_000_000 + row % 50);
            format!("{row},{},{user},{ts},{},s{}\n", row % 2, minute(row), row / 10)
        };
        let lines: String = (0..ROWS).filter(|row| row % 4 == day).map(line).collect();
        folder.write(
            &format!("logs/dt=2024-03-0{}/part.csv", day + 1),
            format!("id,click,user,ts,rank,visit\n{lines}"),
        );
    }
    folder
}

/// The rows that are not trained on.
fn held_out(folder: &Folder, overrides: &[&str]) -> Vec<usize> {
    let report = folder.train(&[overrides, &["trainer.overwrite=true"]].concat()).report();
    let trained: BTreeSet<usize> =
        folder.dumped_ins_ids().iter().map(|id| id.parse().unwrap()).collect();
    assert_eq!(report["eval"]["rows"], ROWS - trained.len());
    (0..ROWS).filter(|row| !trained.contains(row)).collect()
}

#[test]
fn times_hold_out_the_latest_rows() {
    let (folder, latest) = (folder(), Vec::from_iter((0..ROWS).filter(|row| minute(*row) >= 800)));
    for more in [
        "dataset.readers=1",
        "dataset.shuffle=local",
        "dataset.in_memory=true",
        "dataset.cache=cache",
        "dataset.cache=cache",
    ] {
        assert_eq!(held_out(&folder, &["eval.by=ts", more]), latest, "{more}");
    }
    assert_eq!(held_out(&folder, &["eval.by=rank", "eval.split=latest"]), latest);
    assert_eq!(held_out(&folder, &["eval.by=dt"]), Vec::from_iter((3..ROWS).step_by(4)));
}

#[test]
fn ids_hold_out_whole_groups() {
    let folder = folder();
    // These users' numbers could be times.
    let held = held_out(&folder, &["eval.by=user"]);
    assert_eq!((held.len(), BTreeSet::from_iter(held.iter().map(|row| row % 50)).len()), (200, 10));
    let held = held_out(&folder, &["eval.by=visit"]);
    assert_eq!((held.len(), BTreeSet::from_iter(held.iter().map(|row| row / 10)).len()), (200, 20));
}

#[test]
fn a_column_that_cannot_split_the_rows_is_refused() {
    let folder = folder();
    folder.train(&["eval.by=time"]).fails(1, &["eval.by", "no column `time`"]);
    folder
        .train(&["eval.by=visit", "eval.split=latest"])
        .fails(1, &["\"s0\"", "no time or number"]);
    folder
        .train(&["eval.by=dt", "dataset.files=logs/dt=2024-03-01"])
        .fails(1, &["one value in `dt`"]);
    folder.write("logs/late.csv", "id,click,user,ts\n1000,1,1,soon\n1001,1,1,\n");
    folder.train(&["eval.by=ts"]).fails(1, &["late.csv:2 has \"soon\""]);
    let skipping = folder.train(&[
        "eval.by=ts",
        "dataset.on_bad_row=skip",
        "trainer.output=out",
        "checkpoint.keep=1",
    ]);
    assert_eq!(skipping.report()["rows_used"], 802);
    assert_says(&skipping.stderr, &["2 row(s) have no usable value in `ts`"]);
    let resumed = [
        "eval.by=user",
        "dataset.on_bad_row=skip",
        "trainer.output=out",
        "trainer.resume=true",
        "trainer.epochs=2",
    ];
    folder.train(&resumed).fails(2, &["other rows would be held out"]);
}
