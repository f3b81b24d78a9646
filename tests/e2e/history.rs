//! Windows, evaluations within an epoch, early stopping, and the files that show a run.

use std::sync::atomic::{AtomicU64, Ordering};

use oxteam::*;
use serde_json::Value;

use crate::launchers::on_threads;
use crate::support::*;

const WATCHED: &[&str] = &[
    GROWING,
    "trainer={output='out', worker='sync', batches_per_step=2, epochs=2, log_every=10, nccl=false}",
    "eval={files=['test.txt'], every_batches=16}",
];

fn folder() -> Folder {
    let folder = Folder::with_rows(16 * 50);
    folder.write("test.txt", lines(5000..5200));
    folder
}

/// Without what depends on the clock.
fn records(folder: &Folder) -> Vec<Value> {
    let parse = |line: &str| {
        let mut record: Value = serde_json::from_str(line).unwrap();
        assert!(
            record["time"].take().as_f64() > Some(1e9)
                && record["rows_per_s"].take().as_f64() > Some(0.0),
            "{line}"
        );
        record
    };
    folder.read("out/metrics.jsonl").lines().map(parse).collect()
}

#[test]
fn windows_epochs_and_evaluations_are_labelled_and_add_up() {
    let folder = folder();
    let outcome = folder.train(WATCHED);
    let (report, records) = (outcome.report(), records(&folder));
    let of =
        |over: &str| records.iter().filter(|record| record["over"] == over).collect::<Vec<_>>();
    let batches = |over: &str| {
        of(over).iter().map(|record| record["batches"].as_u64().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(batches("window"), [10, 16, 20, 30, 32, 40, 48, 50, 60, 64, 70, 80, 90, 96, 100]);
    assert_eq!(
        (batches("epoch"), batches("eval")),
        (vec![50, 100], vec![16, 32, 48, 50, 64, 80, 96, 100])
    );
    assert_says(&outcome.stderr, &["eval at batch 16: 200 rows, loss "]);

    let (epoch, eval) = (of("epoch")[1], of("eval")[7]);
    assert_eq!(
        (&epoch["metrics"]["auc"], &eval["metrics"]["auc"]),
        (&report["train"]["auc"], &report["eval"]["auc"])
    );
    let total = |record: &&Value| {
        record["rows"].as_f64().unwrap() * record["metrics"]["loss"].as_f64().unwrap()
    };
    assert!((of("window")[8..].iter().map(total).sum::<f64>() - total(&epoch)).abs() < 1e-9);
    assert_eq!(epoch["tables"]["emb"]["ids"], 50);

    let watched = saved_weights(&folder.path("out/model"));
    let plain = folder
        .train(&[&WATCHED[..2], &["trainer.overwrite=true", "trainer.log_every=1000"]].concat())
        .report();
    assert!(
        plain["train"] == report["train"] && saved_weights(&folder.path("out/model")) == watched
    );
}

#[test]
fn a_resumed_run_goes_on_with_its_history_and_its_best_model() {
    let stopping = [
        "eval.patience=2",
        "eval.metric=auc",
        "eval.min_delta=0.02",
        "trainer.epochs=50",
        "dump.epochs=all",
    ];
    for ranks in [1, 2] {
        let run = |folder: &Folder, cancel_after: u64| {
            let mut desc = folder.desc(
                &[WATCHED, &stopping, &["checkpoint.every_batches=20", "trainer.resume=true"]]
                    .concat(),
            );
            (desc.trainer.output, desc.trainer.device) = (Some(folder.path("out")), device());
            desc.eval.as_mut().unwrap().files = vec![folder.path("test.txt")];
            let mut reports = on_threads(ranks, move |cluster| {
                let (builder, count) =
                    (MultiTrainer::builder(desc.clone()).cluster(&cluster), AtomicU64::new(0));
                let crash = move |_: &BatchEvent<'_>| match count
                    .fetch_add(ranks as u64, Ordering::Relaxed)
                    >= cancel_after
                {
                    true => Err(Error::other("crashed")),
                    false => Ok(()),
                };
                builder.on_batch(crash).build()?.train()
            });
            let report = reports.remove(0).ok()?;
            let counts = (report.stopped_early, report.rows_used, report.dump_lines);
            Some((counts, report.best?, records(folder), saved_weights(&folder.path("out/model"))))
        };
        let (straight, pieces) = (folder(), folder());
        let expected = run(&straight, u64::MAX).unwrap();
        let (attempts, found) =
            (1..99).find_map(|attempt| Some((attempt, run(&pieces, 28)?))).unwrap();
        assert!(attempts > 1 && expected.0.0 && found.3 == expected.3, "{ranks} rank(s)");
        assert_eq!((found.0, found.1, found.2), (expected.0, expected.1, expected.2));
    }
}

#[test]
fn the_rates_fall_on_each_plateau_and_stay_down_after_a_resume() {
    // Each batch lowers `loss.b` by the rate, and no evaluation can beat the first.
    let folder = Folder::with_rows(32);
    let run = [
        "model={loss='loss', layers=[{name='loss', op='linear', inputs=['dense'], units=1}]}",
        "optimizer={type='sgd', learning_rate=1}",
        "trainer={output='out', resume=true}",
        "eval={files=['data.txt'], min_delta=1e9, patience=9, plateau_factor=0.5, plateau_patience=2}",
        "dump={fields=['loss'], epochs='all'}",
        "checkpoint.keep=1",
        "dataset.readers=1",
    ];
    let bias_after = |epochs: &str| {
        let mut desc = folder.desc(&[&run[..], &[epochs]].concat());
        (desc.trainer.output, desc.trainer.device) = (Some(folder.path("out")), device());
        desc.eval.as_mut().unwrap().files = vec![folder.path("data.txt")];
        let mut trainer = MultiTrainer::new(desc).unwrap();
        trainer.train().unwrap();
        trainer.root_scope().get("loss.b").unwrap().floats()[0]
    };
    assert_eq!(bias_after("trainer.epochs=4"), -2.0 * (3.0 + 0.5));
    assert_eq!(bias_after("trainer.epochs=8"), -2.0 * (3.0 + 2.0 * 0.5 + 2.0 * 0.25 + 0.125));
    for (change, saying) in [
        ("eval.patience=2", "before its rate falls"),
        ("eval.plateau_factor=1", "below 1"),
        ("eval={holdout=0.1, plateau_factor=0.5}", "without eval.patience"),
    ] {
        folder.train(&[&run[..], &["trainer.output=other", change]].concat()).fails(2, &[saying]);
    }
}

#[test]
fn a_trainers_next_run_goes_on_with_its_history() {
    let folder = folder();
    let mut desc = folder.desc(&WATCHED[..2]);
    desc.trainer.output = Some(folder.path("out"));
    let mut trainer = MultiTrainer::new(desc).unwrap();
    let [first, both] = [(); 2].map(|()| trainer.train().map(|_| records(&folder)).unwrap());
    assert!(both.starts_with(&first));
    assert_eq!(
        (&first.last().unwrap()["batches"], &both.last().unwrap()["batches"]),
        (&100.into(), &200.into())
    );
}

#[test]
fn early_stopping_keeps_the_model_of_the_best_evaluation() {
    let folder = folder();
    // The held-out labels are the opposite, so each evaluation is worse than the first.
    let flip = |line: String| {
        format!("{}{}{}", &line[..12], if &line[12..13] == "1" { 0 } else { 1 }, &line[13..])
    };
    folder.write("test.txt", (0..200).map(line).map(flip).collect::<String>());
    let run = [WATCHED, &["eval.every_batches=6", "eval.patience=3", "dump.epochs=all"]].concat();
    let report = folder.train(&run).report();
    assert_eq!(
        (&report["stopped_early"], &report["rows_read"], &report["dump_lines"]),
        (&true.into(), &(24 * 16).into(), &(24 * 16).into())
    );
    assert!(
        folder.is_dump_complete()
            && report["best"]["loss"].as_f64() < report["eval"]["loss"].as_f64()
    );
    assert_says(
        &folder.read("out/report.html"),
        &["Stopped early at batch 24", "best (saved)</td><td>6<"],
    );
    assert_eq!(folder.infer(&run).report()["eval"], report["best"]);

    let refusals: [(&[&str], &[&str]); 4] = [
        (&["dump.epochs=last"], &["dump.epochs", "\"all\""]),
        (&["eval.metric=acu"], &["eval.metric", "`auc`"]),
        (&["eval.files=[]"], &["eval.patience", "eval.files or eval.holdout"]),
        (&["trainer={}"], &["eval.patience", "trainer.output"]),
    ];
    for (change, saying) in refusals {
        folder.train(&[&run[..], &["trainer.overwrite=true"], change].concat()).fails(2, saying);
    }
}

#[test]
fn the_page_has_every_part_and_names_stay_text() {
    let (folder, name) = (folder(), "<img src=x onerror=alert>&\"'");
    folder.write(&format!("{name}.txt"), lines(0..800) + "1 r 1 0 2 0 0 1 seven\n");
    let config = CONFIG
        .replace("\"items\"", &format!("{name:?}"))
        .replace("\"auc\", op", "\"</svg><b>\", op");
    folder.write(
        "run.toml",
        config.replace(
            "\"data.txt\"]",
            &format!("{:?}]\non_bad_row = 'skip'", format!("{name}.txt")),
        ),
    );
    folder.train(&[WATCHED, &["trainer.debug=true"]].concat()).report();
    let (page, text) =
        (folder.read("out/report.html"), "&lt;img src=x onerror=alert&gt;&amp;&quot;'");
    let parts = [
        "<b>loss</b>",
        "<b>&lt;/svg&gt;&lt;b&gt;</b>",
        "Share of positives",
        "Rows per second",
        "Table emb",
        "linear -&gt; logit",
    ];
    assert_says(&page, &parts);
    assert_says(
        &page,
        &[&format!("{text}.txt"), &format!("dense, {text}"), &format!("2: slot `{text}`")],
    );
    assert!(
        ["<img", "</svg><b>", "<script", "http:", "https:", "NaN"]
            .iter()
            .all(|part| !page.contains(part))
    );
}

#[test]
fn an_early_stop_within_an_epoch_accounts_for_bad_rows() {
    for in_memory in ["dataset.in_memory=false", "dataset.in_memory=true"] {
        let folder = folder();
        folder.write("data.txt", "bad\n".to_owned() + &lines(0..800));
        folder.write("test.txt", "worse\n".to_owned() + &lines(5000..5200));
        let stops = [
            "eval.patience=1",
            "eval.min_delta=9",
            "dump.epochs=all",
            "dataset.on_bad_row=skip",
            in_memory,
        ];
        let run =
            [WATCHED, &stops, &["checkpoint.every_batches=9999", "trainer.resume=true"]].concat();
        for _ in 0..2 {
            let report = folder.train(&run).report();
            assert_eq!(
                (&report["stopped_early"], &report["rows_skipped"]),
                (&true.into(), &1.into())
            );
            let rejects = folder.read("out/rejects.tsv");
            assert_eq!(["data.txt", "test.txt"].map(|file| rejects.matches(file).count()), [1, 1]);
        }

        folder.write("data.txt", "bad\n".repeat(40) + &lines(0..800));
        folder
            .train(&[WATCHED, &stops, &["trainer.overwrite=true"]].concat())
            .fails(1, &["40 of", "max_bad_share"]);
    }
}

#[test]
fn an_early_stop_is_earned_and_leaves_a_checkpoint_that_stays_stopped() {
    let folder = folder();
    let run = [
        WATCHED,
        &[
            "eval.patience=1",
            "dump.epochs=all",
            "checkpoint.every_batches=9999",
            "trainer.resume=true",
        ],
    ]
    .concat();
    let steady = ["eval.every_batches=50", "eval.files=data.txt", "trainer.epochs=3"];
    assert_eq!(folder.train(&[&run[..], &steady].concat()).report()["rows_used"], 3 * 800);
    assert_eq!(records(&folder).iter().filter(|record| record["over"] == "eval").count(), 3);

    // On other rows the search starts again. It gives up within an epoch, or after one.
    for (every, epochs) in [("eval.every_batches=20", 5), ("eval.every_batches=9999", 9)] {
        let files = format!(
            "eval.files={}",
            folder.write(&format!("{epochs}.txt"), lines(0..99)).file_name().unwrap().display()
        );
        let epochs = format!("trainer.epochs={epochs}");
        let strict = [&run[..], &[every, &files, &epochs, "eval.min_delta=9"]].concat();
        let [first, again] =
            [(); 2].map(|()| (folder.train(&strict).report(), records(&folder).len()));
        assert_eq!(
            (&first.0["stopped_early"], &first.0["best"]["rows"]),
            (&true.into(), &99.into())
        );
        for key in ["stopped_early", "rows_used", "dump_lines", "eval", "best"] {
            assert_eq!((&again.0[key], again.1), (&first.0[key], first.1), "{key}");
        }
    }
}

const GAUC: &str = "model.metrics=[{name='gauc', op='gauc', inputs=['pred', 'click', 'items']}, {name='auc', op='auc', inputs=['pred', 'click']}]";

/// Removes the checkpoints after the first so many, as if the run had been killed there.
fn keep_checkpoints(folder: &Folder, count: usize) {
    for name in &folder.list("out/checkpoints")[count..] {
        std::fs::remove_dir_all(folder.path("out/checkpoints").join(name)).unwrap();
    }
}

#[test]
fn a_run_resumes_within_a_window_from_a_full_save_or_a_delta() {
    let folder = folder();
    let saves = "checkpoint={every_batches=4, keep=99, deltas=5}";
    let run = [&WATCHED[..2], &[GAUC, saves, "trainer.resume=true"]].concat();
    folder.train(&[&WATCHED[..2], &[GAUC]].concat()).report();
    let expected = records(&folder);
    folder.train(&run).report();
    assert_eq!(records(&folder), expected);
    for count in (1..16).rev() {
        keep_checkpoints(&folder, count);
        folder.train(&run).report();
        assert_eq!(records(&folder), expected, "from checkpoint {count}");
    }
}

#[test]
fn a_delta_holds_only_its_own_rows_of_gauc() {
    let folder = Folder::with_rows(16 * 205);
    let saves = "checkpoint={every_batches=10, keep=99, deltas=99}";
    folder.train(&[GAUC, saves, "trainer.output=out", "trainer.log_every=1000"]).report();
    let bytes = |number: usize| {
        let file = format!("out/checkpoints/checkpoint-{number:06}/metrics.safetensors");
        folder.path(&file).metadata().unwrap().len()
    };
    assert!(bytes(20) < bytes(2) + bytes(2) / 10, "{} and {}", bytes(2), bytes(20));
}

#[test]
fn the_search_for_the_best_starts_again_when_its_files_have_changed() {
    let folder = folder();
    let run =
        [WATCHED, &["eval.patience=99", "dump.epochs=all", "checkpoint={}", "trainer.resume=true"]];
    let train = |epochs: &str| folder.train(&[&run.concat()[..], &[epochs]].concat());
    train("trainer.epochs=1").report();
    assert!(!train("trainer.epochs=2").stderr.contains("starts again"));
    folder.write("test.txt", lines(6000..6007));
    let outcome = train("trainer.epochs=3");
    assert_says(&outcome.stderr, &["its files have changed", "starts again"]);
    assert_eq!(outcome.report()["best"]["rows"], 7);
}

#[test]
fn a_resumed_run_only_adds_to_its_event_file() {
    let (folder, name) = (folder(), "out/events.out.tfevents.oxteam");
    let run = [WATCHED, &["checkpoint={every_batches=30, keep=9}", "trainer.resume=true"]].concat();
    let bytes = || std::fs::read(folder.path(name)).unwrap();
    folder.train(&run).report();
    let (mut open, first) = (std::fs::File::open(folder.path(name)).unwrap(), bytes());
    let mut seen = Vec::new();
    for kept in [1, 0] {
        let before = bytes();
        // As a crash leaves it, with the start of a frame.
        folder.write(name, [&before[..], &first[..20]].concat());
        keep_checkpoints(&folder, kept);
        folder.train(&run).report();
        std::io::Read::read_to_end(&mut open, &mut seen).unwrap();
        let added = seen.strip_prefix(&before[..]).unwrap();
        assert!(seen == bytes() && added.len() > first.len() / 2 && added[..20] != first[..20]);
    }
    folder.train(&[WATCHED, &["trainer.overwrite=true"]].concat()).report();
    assert_eq!(bytes().len(), first.len());
}
