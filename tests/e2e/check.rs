//! `oxteam check`.

use crate::support::*;

fn check(folder: &Folder, overrides: &[&str]) -> Outcome {
    let sets = overrides.iter().flat_map(|change| ["--set", change]);
    folder.spawn(&["check", "run.toml"].into_iter().chain(sets).collect::<Vec<_>>()).finish()
}

#[test]
fn it_shows_data_shapes_placement_and_memory_and_writes_nothing() {
    let folder = Folder::with_rows(1000);
    let outcome = check(
        &folder,
        &["trainer.output=out", "model.tables.emb.rows=1000000", "eval.files=data.txt"],
    );
    let page = outcome.printed().split_whitespace().collect::<Vec<_>>().join(" ");
    let saying = [
        "1000 rows read, 1000 used, 0 skipped",
        "at most 3",
        "about 50 different, up to 49",
        "hidden linear floats [8] cpu",
        "emb [1000000, 3] 24.0 MB cpu",
        "hidden.w [5, 8]",
        "2 `hogwild` worker(s) on cpu",
        "1 epoch(s) of 63 batch(es)",
        "total 54.5 MB",
        "Ready to train",
    ];
    assert_says(&page, &saying);
    assert_eq!(folder.list(""), ["data.txt", "run.toml"]);
    assert_says(
        check(&folder, &[GROWING, "trainer.device=cuda:7"]).printed(),
        &["[about 50, 3], growing", "cuda:7"],
    );
}

#[test]
fn it_fails_where_a_run_would_and_counts_every_kind_of_bad_row() {
    let folder = Folder::with_rows(10);
    check(&folder, &["dump.fields=prd"]).fails(2, &["did you mean `pred`"]);
    check(&folder, &["eval.files=gone"]).fails(2, &["eval.files[0]"]);
    check(&folder, &["trainer.init_from=gone"]).fails(2, &["trainer.init_from"]);
    folder.write("dump/part-000-00000", lines(0..10));
    check(&folder, &["dataset.files=dump"]).fails(2, &["would overwrite the input"]);

    folder.write("data.txt", lines(0..1000) + "1 x 1 0 2 0 0 1 77\n1 x 1 maybe\n");
    check(&folder, &[]).fails(
        1,
        &["data.txt:1001", "2 of 1002 rows are bad", "1  slot `click`", "1  slot `items`"],
    );
    let skip = ["dataset.on_bad_row=skip", "dataset.rejects=rejects"];
    assert_says(check(&folder, &skip).printed(), &["1002 rows read, 1000 used, 2 skipped"]);
    assert!(!folder.path("rejects").exists());
    check(&folder, &[skip[0], "dataset.max_bad_share=0.001"]).fails(1, &["max_bad_share"]);
}
