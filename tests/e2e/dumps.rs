//! What ends up in the dump folder.

use std::io::Read;

use oxteam::MultiTrainer;
use serde_json::{Value, json};

use crate::support::*;

fn marker(folder: &Folder, rank: usize) -> Value {
    serde_json::from_str(&folder.read(&format!("dump/_SUCCESS-{rank:03}"))).unwrap()
}

#[test]
fn each_row_is_dumped_exactly_once() {
    let folder = Folder::with_rows(5003);
    for readers in [1, 2, 7] {
        for files in [3, 1] {
            for variant in [
                "dataset.in_memory=false",
                "dataset.in_memory=true",
                "trainer.thread_barrier=true",
                "trainer.worker=sync",
            ] {
                let report = folder
                    .train(&[
                        &format!("dataset.readers={readers}"),
                        &format!("dump.file_num={files}"),
                        variant,
                    ])
                    .report();
                assert_eq!(
                    [&report["rows_read"], &report["rows_used"], &report["dump_lines"]],
                    [5003; 3]
                );
                assert!(
                    folder.dumped_ins_ids() == ins_ids(0..5003),
                    "{readers} readers, {files} files, {variant}"
                );
                assert_eq!(folder.list("dump").len(), 1 + files);
                for file in marker(&folder, 0)["files"].as_array().unwrap() {
                    let text = folder.read(&format!("dump/{}", file["name"].as_str().unwrap()));
                    assert_eq!(
                        [&file["lines"], &file["bytes"]],
                        [text.lines().count(), text.len()]
                    );
                }
            }
        }
    }
}

#[test]
fn ordered_files_take_batches_in_turn_in_every_epoch() {
    let folder = Folder::with_rows(1000);
    let overrides = [
        "dataset.readers=7",
        "dump.file_num=3",
        "dump.ordered=true",
        "dump.epochs=all",
        "trainer.epochs=2",
    ];
    for barrier in ["trainer.thread_barrier=false", "trainer.thread_barrier=true"] {
        assert_eq!(
            folder.train(&[&overrides[..], &[barrier]].concat()).report()["dump_lines"],
            2000
        );
        for writer in 0..3 {
            let found: Vec<String> = folder
                .read(&format!("dump/part-000-0000{writer}"))
                .lines()
                .map(|line| line[..7].to_owned())
                .collect();
            assert_eq!(
                found,
                ins_ids((0..1000).chain(0..1000).filter(|row| row / 16 % 3 == writer))
            );
        }
    }
}

#[test]
fn only_the_last_epoch_is_dumped_by_default() {
    let folder = Folder::with_rows(100);
    let report = folder.train(&["trainer.epochs=3"]).report();
    assert_eq!([&report["rows_used"], &report["dump_lines"]], [300, 100]);
}

#[test]
fn each_format_writes_fields_gradients_and_parameters() {
    let folder = Folder::new();
    folder.write("data.txt", "1 a 2 0.1 16777216 0\n");
    let config = r#"
        dataset = { files = ["data.txt"], ins_id = true, slots = [{ name = "x", type = "float", width = 2 }, { name = "ids", type = "id" }] }
        optimizer = { type = "sgd", learning_rate = 0.5 }
        dump = { path = "dump", fields = ["x", "ids", "fc@GRAD"], params = ["fc.b", "t"] }
        [model]
        loss = "fc"
        tables = [{ name = "t", dim = 1, rows = 2, init_range = 0 }]
        layers = [{ name = "fc", op = "linear", inputs = ["x"], units = 1 }]"#;
    folder.write("run.toml", config);
    for (overrides, expected) in [
        (
            &["dump.format=paddle"][..],
            "a\t\tx:2:0.1,1.67772e+07\tids:0:\tfc@GRAD:1:1\n(0,0,fc.b)-0.5\n(0,0,t)0,0\n",
        ),
        (
            &["dump.format=paddle-legacy"],
            "a\t\tx:2:0.1:1.67772e+07\tids:0\tfc@GRAD:1:1\n(0,fc.b):-0.5\n(0,t):0:0\n",
        ),
        (
            &["dump.format=exact", "dump.prefix=false"],
            "\tx:2:0.1,16777216\tids:0:\tfc@GRAD:1:1\n(0,0,fc.b)-0.5\n(0,0,t)0,0\n",
        ),
        (
            &["dump.format=simple", "dump.decimals=2", "dump.params=[]"],
            "0.10 16777216.00\t\t1.00\n",
        ),
        (
            &["dump.format=simple", "dump.decimals=0", "dump.params=[]", "dump.prefix=true"],
            "a\t\t0 16777216\t\t1\n",
        ),
    ] {
        folder.train(&[overrides, &["dataset.readers=1"]].concat()).report();
        assert_eq!(folder.read("dump/part-000-00000"), expected);
    }
}

#[test]
fn a_random_sample_depends_only_on_the_seed() {
    let folder = Folder::with_rows(4000);
    let sample = |overrides: &[&str]| {
        folder.train(&[&["dump.sample=random", "dump.interval=10"], overrides].concat()).report();
        folder.dumped_ins_ids()
    };
    let first = sample(&["dataset.readers=1"]);
    assert!((330..470).contains(&first.len()), "{}", first.len());
    assert_eq!(sample(&["dataset.readers=5", "dataset.batch_size=7", "dump.ordered=true"]), first);
    assert_ne!(sample(&["trainer.seed=1"]), first);
}

#[test]
fn every_file_goes_through_its_converter_and_can_be_appended_to() {
    let folder = Folder::with_rows(20);
    for _ in 0..2 {
        folder
            .train(&["dump.converter=cut -f1 | gzip", "dump.file_num=3", "dump.append=true"])
            .report();
    }
    for (writer, rows) in [0..16, 16..20, 0..0].into_iter().enumerate() {
        let (mut text, file) = (
            String::new(),
            std::fs::File::open(folder.path(&format!("dump/part-000-0000{writer}"))).unwrap(),
        );
        flate2::read::MultiGzDecoder::new(file).read_to_string(&mut text).unwrap();
        assert_eq!(text.lines().collect::<Vec<_>>(), ins_ids(rows.clone().chain(rows.clone())));
        assert_eq!(marker(&folder, 0)["files"][writer]["lines"], 2 * rows.len());
    }
}

#[test]
fn appending_refuses_a_file_that_was_cut_off() {
    let folder = Folder::with_rows(5);
    folder.write("dump/part-000-00000", "old\t\tpred:1:0.5\n");
    folder.train(&["dump.append=true"]).report();
    assert_eq!(
        (folder.dump().len(), marker(&folder, 0)["files"][0]["lines"].clone()),
        (6, json!(6))
    );
    folder.write("dump/part-000-00000", "old\t\tpre");
    folder.train(&["dump.append=true"]).fails(2, &["dump.append", "may have been cut off"]);
    assert_eq!(folder.read("dump/part-000-00000"), "old\t\tpre");
}

#[test]
fn a_new_run_clears_the_old_dump_and_nothing_else() {
    let folder = Folder::with_rows(50);
    folder.train(&["trainer.mpi_size=2", "trainer.mpi_rank=1", "dump.file_num=4"]).report();
    folder.write("dump/notes.txt", "mine");
    // One of several ranks touches only its own files.
    folder.train(&["trainer.mpi_size=2", "trainer.mpi_rank=0"]).report();
    assert_eq!(
        folder.list("dump"),
        [
            "_SUCCESS-000",
            "_SUCCESS-001",
            "notes.txt",
            "part-000-00000",
            "part-001-00000",
            "part-001-00001"
        ]
    );
    assert_eq!(marker(&folder, 1)["ranks"], 2);
    assert_ne!(marker(&folder, 0)["run_id"], marker(&folder, 1)["run_id"]);
    folder.train(&["dump.filename=20240101"]).report();
    assert_eq!(folder.list("dump"), ["_SUCCESS-000", "notes.txt", "part-20240101-00000"]);
}

#[test]
fn a_failed_append_is_undone_by_the_next() {
    for converter in [&[][..], &["dump.converter=cat"]] {
        let folder = Folder::with_rows(100);
        let append = |more: &[&str]| {
            folder.train(&[&["dump.append=true", "dataset.readers=1"], converter, more].concat())
        };
        append(&["dump.file_num=2"]).report();
        folder.write("data.txt", lines(100..20_000) + "nonsense\n");
        append(&["dump.file_num=3"]).fails(1, &["data.txt:19901"]);
        assert!(!folder.is_dump_complete() && folder.dump().len() > 100);
        folder.write("data.txt", lines(100..200));
        append(&[]).report();
        assert_eq!(folder.dumped_ins_ids(), ins_ids(0..200));
        assert_eq!(folder.list("dump")[..2], ["_SUCCESS-000", "part-000-00000"]);
    }
}

#[test]
fn files_of_other_ranks_and_other_programs_are_never_replaced() {
    let folder = Folder::with_rows(10);
    let rank = |rank: &str| folder.train(&["trainer.mpi_size=2", "dump.filename=x", rank]);
    rank("trainer.mpi_rank=0").report();
    rank("trainer.mpi_rank=1").fails(2, &["part-x-00000 belongs to another rank"]);
    // Its marker says that this one is a dump.
    folder.train(&[]).report();
    assert_eq!(folder.list("dump"), ["_SUCCESS-000", "part-000-00000"]);
    folder.write("dump/part-r-00000", "a MapReduce job's");
    folder.train(&[]).fails(2, &["part-r-00000 would be mistaken"]);
    assert_eq!(folder.list("dump"), ["_SUCCESS-000", "part-000-00000", "part-r-00000"]);
}

#[test]
fn a_dump_never_replaces_its_own_input() {
    let folder = Folder::with_rows(0);
    folder.write("dump/part-000-00007", lines(0..10));
    folder
        .train(&["dataset.files=dump"])
        .fails(2, &["would overwrite the input", "part-000-00007"]);
    assert_eq!(folder.read("dump/part-000-00007"), lines(0..10));
}

#[test]
fn a_name_that_cannot_be_dumped_is_refused_before_the_run() {
    let folder = Folder::with_rows(10);
    folder.train(&[]).report();
    for (overrides, saying) in [
        (&["dump.fields=perd"][..], &["dump.fields[0]", "did you mean `pred`?"][..]),
        (&["dump.fields=hiden@GRAD"], &["did you mean `hidden@GRAD`"]),
        (&["dump.fields=hidden.w"], &["list it in dump.params"]),
        (&["dump.fields=emb@GRAD"], &["the @GRAD of its embedding layer"]),
        (&["dump.fields=pred@GRAD"], &["the loss depends on"]),
        (&["dump.params=pred"], &["list it in dump.fields", "`logit.w`"]),
        (&["dump.params=emb", r#"model.tables=[{ name = "emb", dim = 2 }]"#], &["growing table"]),
        (&["dump.sample=ins_id", "dataset.ins_id=false"], &["dump.sample", "no ins_id"]),
        (&["dump.interval=0"], &["dump.interval"]),
        (&["dump.filename=a/b"], &["dump.filename"]),
    ] {
        folder.train(overrides).fails(2, saying);
    }
    // The binary leaves gradients out of `infer`, but a program has asked for them itself.
    let overrides = ["trainer.untrained=true", "dump.fields=logit@GRAD"];
    let error =
        MultiTrainer::new(folder.desc(&overrides)).and_then(|mut it| it.infer()).unwrap_err();
    assert_says(&error.to_string(), &["only training computes"]);
    assert!(folder.is_dump_complete() && folder.dump().len() == 10);
}

#[test]
fn a_marker_cannot_make_a_run_cut_a_file_outside_the_dump() {
    let folder = Folder::with_rows(20);
    folder.train(&[]).report();
    let marker = folder.read("dump/_SUCCESS-000").replace("part-000-00000", "../data.txt");
    folder.write("dump/_SUCCESS-000", marker);
    assert_says(
        &folder.train(&["dump.append=true"]).stderr,
        &["../data.txt is outside the dump folder"],
    );
    assert_eq!(folder.read("data.txt"), lines(0..20));
}

#[test]
fn a_stored_dump_is_read_and_appended_to() {
    let folder = Folder::new();
    folder.copy(repository("tests/fixtures/dump-v1/.").to_str().unwrap(), ".");
    let rows = || oxteam::read_dump(folder.path("dump")).unwrap().num_rows();
    assert_eq!(rows(), 3);
    assert_eq!(folder.dumped_ids("items"), [vec![3, 4], vec![5], vec![3, u64::MAX]]);
    folder.infer(&["dump.append=true"]).report();
    assert_eq!(rows(), 6);
}
