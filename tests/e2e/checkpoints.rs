//! The folder of checkpoints: damage, pruning, deltas, and starting the next day from one.

use std::fs;
use std::process::Command;

use oxteam::*;

use crate::support::*;

const RUN: &[&str] = &["trainer.output=out", "dataset.readers=1", "checkpoint.every_batches=10"];

fn train(folder: &Folder, overrides: &[&str]) -> Outcome {
    folder.train(&[RUN, overrides].concat())
}

fn numbers(folder: &Folder) -> Vec<String> {
    folder
        .list("out/checkpoints")
        .iter()
        .map(|name| name.trim_start_matches("checkpoint-").trim_start_matches('0').to_owned())
        .collect()
}

#[test]
fn an_earlier_run_is_replaced_only_when_asked() {
    let folder = Folder::with_rows(500);
    folder.train(&["trainer.output=out"]).report();
    train(&folder, &[]).fails(2, &["out holds an earlier run's model", "--overwrite"]);
    let flagged = |flag| {
        folder
            .spawn(&[
                "train",
                "run.toml",
                "--json",
                "--set=trainer.output=out",
                "--set=checkpoint.keep=9",
                flag,
            ])
            .finish()
    };
    train(&folder, &["trainer.resume=true", "trainer.init_from=out/model"])
        .fails(2, &["rows twice"]);
    assert_says(
        &flagged("--resume").stderr,
        &["no checkpoint to resume", "will replace the model"],
    );
    fs::remove_dir_all(folder.path("out/model")).unwrap();
    train(&folder, &[]).fails(2, &["earlier run's checkpoints", "--resume"]);
    train(&folder, &["trainer.overwrite=true", "trainer.init_from=out/checkpoints"])
        .fails(2, &["that this run would replace"]);
    assert_says(
        &flagged("--resume").stderr,
        &["resuming from out/checkpoints/checkpoint-000001 at the end of epoch 1"],
    );
    folder.write("out/checkpoints/notes.txt", "mine");
    assert!(!flagged("--overwrite").stderr.contains("resuming"));
    assert_eq!(numbers(&folder), ["1", "notes.txt"]);
}

#[test]
fn what_cannot_have_checkpoints_is_refused() {
    let folder = Folder::with_rows(10);
    folder.train(&["checkpoint.keep=2"]).fails(2, &["checkpoint", "set trainer.output"]);
    folder.train(&["trainer.resume=true"]).fails(2, &["trainer.resume", "set trainer.output"]);
    for key in ["checkpoint.keep", "checkpoint.every_batches", "checkpoint.every_seconds"] {
        train(&folder, &[&format!("{key}=0")]).fails(2, &[key, "must be"]);
    }
    assert_eq!(folder.list(""), ["data.txt", "run.toml"]);
}

#[test]
fn any_damaged_file_is_named_and_the_checkpoint_before_is_used() {
    let folder = Folder::with_rows(500);
    train(&folder, &[]).report();
    let (weights, dump) = (saved_weights(&folder.path("out/model")), folder.dump());
    assert_eq!(numbers(&folder), ["2", "3", "4"]);
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| *bytes.iter_mut().nth_back(20).unwrap() ^= 4,
        |bytes| bytes.truncate(bytes.len() / 2),
        Vec::clear,
    ];
    for (name, damage) in folder
        .list("out/checkpoints/checkpoint-000004")
        .iter()
        .flat_map(|name| damages.map(|damage| (name, damage)))
    {
        let newest = SavedModel::open(folder.path("out/checkpoints")).unwrap().path().to_owned();
        let mut bytes = fs::read(newest.join(name)).unwrap();
        damage(&mut bytes);
        fs::write(newest.join(name), bytes).unwrap();
        let outcome = train(&folder, &["trainer.resume=true"]);
        assert_eq!(outcome.report()["rows_used"], 500);
        let number = newest.file_name().unwrap().to_str().unwrap();
        assert_says(
            &outcome.stderr,
            &[
                &format!("{number} cannot be used"),
                "resuming from out/checkpoints/checkpoint-000003",
            ],
        );
        assert!(name == "manifest.json" || outcome.stderr.contains(name), "{}", outcome.stderr);
        assert!(newest.with_extension("damaged").is_dir());
        assert!(saved_weights(&folder.path("out/model")) == weights && folder.dump() == dump);
    }
}

#[test]
fn with_no_whole_checkpoint_nothing_is_touched() {
    let folder = Folder::with_rows(50);
    train(&folder, &[]).report();
    let manifest = folder.read("out/checkpoints/checkpoint-000001/manifest.json");
    folder.write(
        "out/checkpoints/checkpoint-000001/manifest.json",
        manifest.replace("version\": 1", "version\": 2"),
    );
    train(&folder, &["trainer.resume=true"]).fails(2, &["format version 2", "upgrade"]);
    fs::remove_file(folder.path("out/checkpoints/checkpoint-000001/manifest.json")).unwrap();
    train(&folder, &["trainer.resume=true"])
        .fails(1, &["no checkpoint in out/checkpoints is whole", "--overwrite"]);
    assert!(folder.is_dump_complete() && numbers(&folder) == ["1"]);
}

#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() {
    let folder = Folder::with_rows(0);
    folder.write(
        "data.txt",
        (0..4000).map(|n| format!("1 r 1 {} 2 0 0 1 {n}\n", n % 2)).collect::<String>(),
    );
    folder.write(
        "run.toml",
        CONFIG.replace("dim = 3, rows = 50", "dim = 64").replace("path = \"dump\"", ""),
    );
    // The table outgrows the limit on a file's size, of 512,000 bytes or twice that.
    let command = format!(
        "\"$0\" train run.toml --json --resume --set={}",
        [RUN, &["checkpoint.keep=1"]].concat().join(" --set=")
    );
    folder
        .shell(&format!("trap '' XFSZ; ulimit -f 1000; {command}"))
        .fails(1, &["cannot save the checkpoint", "File too large"]);
    let [last] = &folder.list("out/checkpoints")[..] else {
        panic!("{:?}", folder.list("out/checkpoints"))
    };
    SavedModel::open(folder.path("out/checkpoints").join(last)).unwrap().verify().unwrap();
    let outcome = folder.shell(&command);
    assert_eq!(outcome.report()["dump_lines"], 4000);
    assert_says(&outcome.stderr, &["resuming from"]);
}

#[test]
fn a_signal_takes_a_checkpoint_and_no_second_run_gets_in() {
    for signal in ["-INT", "-TERM"] {
        let folder = Folder::with_rows(3000);
        let run = ["trainer.output=out", "dump.epochs=all", "trainer.epochs=100000000"];
        let running = folder.start("train", "run.toml", &run);
        wait_until("training to start", || {
            folder.path("dump/part-000-00000").metadata().is_ok_and(|file| file.len() > 0)
        });
        for second in ["trainer.resume=true", "trainer.overwrite=true"] {
            folder
                .train(&["trainer.output=out", "dump.path=other", second])
                .fails(2, &["another run is using out"]);
        }
        assert!(
            Command::new("kill")
                .args([signal, &running.child.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
        running.finish().fails(1, &["can be resumed from out/checkpoints/checkpoint-000001"]);
        let page = folder.spawn(&["inspect", "out/checkpoints", "--verify"]).finish();
        assert_says(&page.stderr, &["every file matches its checksum"]);
        assert_says(page.printed(), &["a checkpoint", "position", "epoch"]);
        assert!(!folder.is_dump_complete() && !folder.path("out/model").exists());
    }
}

/// The same ids every day, and ten more of that day's own.
fn day(number: u64) -> Vec<Row> {
    let ids = (0..5).chain(10 * number..10 * number + 10).cycle();
    ids.take(200)
        .map(|id| Row::new().floats([(id % 2) as f32]).floats([0.5, 0.1]).ids([id]))
        .collect()
}

#[test]
fn a_base_and_its_deltas_equal_a_full_save() {
    for (table, changed) in
        [(GROWING, 15), ("model.tables.emb.rows=50", 15), ("optimizer.lazy=false", 50)]
    {
        let folder = Folder::with_rows(0);
        let desc = folder.desc(&[table, "optimizer.type=adam"]);
        let mut trainer = MultiTrainer::builder(desc.clone()).rows(day(1)).build().unwrap();
        assert_says(
            &trainer.save_delta(folder.path("1")).unwrap_err().to_string(),
            &["needs a base"],
        );
        trainer.train().and_then(|_| trainer.save_persistables(folder.path("1"))).unwrap();
        for number in 2..=3 {
            trainer.set_rows(day(number));
            trainer
                .train()
                .and_then(|_| trainer.save_delta(folder.path(&number.to_string())))
                .unwrap();
        }
        assert_eq!(saved_weights(&folder.path("3"))["emb.keys"].len(), 8 * changed);
        trainer.save_persistables(folder.path("full")).unwrap();

        let from_deltas =
            desc.clone().trainer(desc.trainer.clone().seed(5).init_from(folder.path("3")));
        MultiTrainer::new(from_deltas.clone())
            .unwrap()
            .save_persistables(folder.path("joined"))
            .unwrap();
        assert!(saved_weights(&folder.path("joined")) == saved_weights(&folder.path("full")));
        let rows = |name: &str| {
            SavedModel::open(folder.path(name)).unwrap().rows("emb", &[1, 12, 22, 32, 99]).unwrap()
        };
        assert!(
            rows("3") == rows("full") && rows("3")[1] != rows("3")[2] && rows("3")[4].is_none()
        );

        trainer.save_persistables(folder.path("1")).unwrap();
        assert_says(
            &MultiTrainer::new(from_deltas).err().unwrap().to_string(),
            &["is a delta, and needs its base", "has been replaced"],
        );
    }
}

#[test]
fn pruning_keeps_what_a_delta_needs() {
    let folder = Folder::with_rows(16 * 65);
    train(&folder, &["checkpoint.keep=1", "checkpoint.deltas=3"]).report();
    assert_eq!(numbers(&folder), ["5", "6", "7"]);
    let page = folder.spawn(&["inspect", "out/checkpoints"]).finish();
    assert_says(
        page.printed(),
        &[
            "a delta checkpoint",
            "step       65",
            "changed rows",
            "checkpoint-000005:",
            "fixed table",
        ],
    );
}

#[test]
fn the_next_day_goes_on_with_the_optimizers_state() {
    let folder = Folder::with_rows(320);
    folder.write("day2.txt", lines(320..640));
    let common = [GROWING, "optimizer.type=adam", "dataset.readers=1", "checkpoint.deltas=1"];
    let train = |overrides: &[&str]| {
        let outcome = folder.train(&[&common, overrides].concat());
        outcome.report();
        outcome.stderr
    };
    train(&["trainer.output=both", r#"dataset.files=["data.txt", "day2.txt"]"#]);
    train(&["trainer.output=day1"]);
    let next = ["dataset.files=day2.txt", "trainer.init_from=day1/checkpoints"];
    let log = train(&[&next[..], &["trainer.output=day2"]].concat());
    assert_says(
        &log,
        &[
            "restored emb, hidden.w, hidden.b, logit.w, logit.b from",
            "the optimizer at step 20",
            "a delta",
        ],
    );
    assert!(saved_weights(&folder.path("day2/model")) == saved_weights(&folder.path("both/model")));
    folder
        .spawn(&["export", "day2/checkpoints", "--format=model", "-o", "joined"])
        .finish()
        .printed();
    assert!(saved_weights(&folder.path("joined")) == saved_weights(&folder.path("both/model")));

    let changes = [
        "trainer.output=day3",
        "optimizer.type=momentum",
        "model.layers.hidden.name=h",
        "model.layers.logit.inputs=h",
    ];
    let log = train(&[&next[..], &changes].concat());
    assert_says(
        &log,
        &[
            "restored emb, logit.w, logit.b from",
            "no values for h.w, h.b",
            "also has hidden.b, hidden.w",
            "another optimizer",
        ],
    );
    assert!(!log.contains("a delta"));
}

#[test]
fn a_checkpoint_moves_between_the_cpu_and_the_device() {
    let folder = Folder::with_rows(100);
    for table in [GROWING, "model.tables.emb.rows=60"] {
        let run = [table, "optimizer.type=ftrl", "optimizer.initial_accumulator=0.5"];
        let mut trainer =
            MultiTrainer::new(folder.desc(&[&run[..], &["trainer.device=cpu"]].concat())).unwrap();
        trainer.train().and_then(|_| trainer.save_persistables(folder.path("cpu"))).unwrap();
        let mut desc = folder.desc(&run);
        desc.trainer.init_from = Some(folder.path("cpu"));
        MultiTrainer::new(desc).unwrap().save_persistables(folder.path("device")).unwrap();
        let weights = saved_weights(&folder.path("cpu"));
        assert!(
            weights == saved_weights(&folder.path("device"))
                && weights.contains_key("logit.w@ftrl_z")
        );
    }
}

#[test]
fn a_checkpoint_of_format_1_still_resumes() {
    let (whole, resumed) = (Folder::with_rows(64), Folder::with_rows(64));
    let run = [
        GROWING,
        "trainer.output=out",
        "dataset.readers=1",
        "optimizer.type=adam",
        "dump.path=out/dump",
        "trainer.resume=true",
    ];
    let fixture = repository("tests/fixtures/checkpoints-v1");
    assert!(
        Command::new("cp")
            .arg("-R")
            .arg(fixture)
            .arg(resumed.path("out"))
            .status()
            .unwrap()
            .success()
    );
    let (expected, outcome) = (whole.train(&run).report(), resumed.train(&run));
    assert_says(
        &outcome.stderr,
        &["resuming from out/checkpoints/checkpoint-000002 at epoch 1, after 32 rows"],
    );
    assert_weights_close(
        &saved_weights(&resumed.path("out/model")),
        &saved_weights(&whole.path("out/model")),
    );
    let report = outcome.report();
    assert_eq!((&report["rows_used"], &report["dump_lines"]), (&64.into(), &64.into()));
    for metric in ["loss", "auc"] {
        assert!(
            (report["train"][metric].as_f64().unwrap()
                - expected["train"][metric].as_f64().unwrap())
            .abs()
                < 1e-5
        );
    }
}

#[test]
fn a_rerun_day_keeps_what_later_days_need_and_no_longer() {
    let folder = Folder::with_rows(500);
    let train = |day: &str, from: &str, more: &str| {
        let (output, start) =
            (format!("trainer.output={day}"), format!("trainer.init_from={from}/checkpoints"));
        let mut run = vec!["checkpoint={deltas=9, every_batches=20, keep=1}", &output, more];
        run.extend((!from.is_empty()).then_some(&*start));
        folder.train(&run)
    };
    let rerun = "trainer.overwrite=true";
    for (day, from) in [("mon", ""), ("tue", "mon"), ("wed", "tue")] {
        train(day, from, rerun).report();
    }
    let last = || SavedModel::open(folder.path("wed/checkpoints"))?.rows("emb", &[1, 2, 3]);
    let before = last().unwrap();
    for (day, from, later) in [("tue", "mon", "wed/"), ("mon", "", "tue/")] {
        let outcome = train(day, from, rerun);
        outcome.report();
        assert_says(&outcome.stderr, &["warning: ", later, "is a delta on", ".base"]);
        assert_eq!(last().unwrap(), before);
    }

    // A delta whose base is elsewhere, and gone, is whole for all that anybody knows.
    fs::rename(folder.path("tue"), folder.path("moved")).unwrap();
    let resume = ["trainer.output=wed", "trainer.resume=true", rerun];
    folder.train(&resume).fails(1, &["needs its base", "is missing; put it back"]);
    assert_eq!(folder.list("wed/checkpoints"), ["checkpoint-000001", "checkpoint-000002"]);

    train("mon", "", rerun).report();
    assert!(folder.list("mon/checkpoints").iter().all(|name| !name.ends_with(".base")));
}

#[test]
fn names_that_the_files_cannot_hold_are_refused_before_the_run() {
    let folder = Folder::with_rows(20);
    let train = |tables: &str, used: &str| {
        let (tables, used) =
            (format!("model.tables=[{tables}]"), format!("model.layers.vec.table={used}"));
        folder.train(&[&tables, &used, "trainer.output=out"])
    };
    train("{name='__metadata__', dim=3, rows=50}", "__metadata__")
        .fails(2, &["model.tables", "`__metadata__` cannot be saved"]);
    train("{name='a', dim=3}, {name='a.keys', dim=3, rows=50}", "a")
        .fails(2, &["`a.keys` cannot be saved"]);
    assert!(!folder.path("out").exists());
    train("{name='__metadata__', dim=3}", "__metadata__").report();
    Predictor::load(folder.path("out/model")).unwrap();
}

#[test]
fn rows_are_not_shown_from_a_damaged_file() {
    let folder = Folder::with_rows(50);
    train(&folder, &[]).report();
    let show = || folder.spawn(&["inspect", "out/model", "--ids", "7"]).finish();
    assert!(show().printed().starts_with("7\t"));
    let mut bytes = fs::read(folder.path("out/model/weights.safetensors")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    folder.write("out/model/weights.safetensors", bytes);
    show().fails(1, &["weights.safetensors is damaged"]);
}

#[test]
fn a_reader_gets_one_whole_version_while_a_run_saves() {
    let folder = Folder::with_rows(16 * 150);
    let run = ["trainer.output=out", "checkpoint={every_batches=1, keep=1, deltas=2}"];
    let best = ["eval={files=['test.txt'], every_batches=1, patience=999}"];
    folder.write("test.txt", lines(0..50));
    let mut running = folder.start("train", "run.toml", &[&run[..], &best].concat());
    wait_until("the first saves", || {
        folder.path("out/model").exists()
            && SavedModel::open(folder.path("out/checkpoints")).is_ok()
    });
    wait_until("the run to end", || {
        for saved in ["out/model", "out/checkpoints"] {
            Predictor::load(folder.path(saved)).unwrap();
        }
        running.child.try_wait().unwrap().is_some()
    });
    running.finish().report();
}
