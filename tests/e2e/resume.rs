//! Runs that are cut off and go on from a checkpoint.

use std::sync::atomic::{AtomicUsize, Ordering};

use oxteam::*;

use crate::launchers::on_threads;
use crate::support::*;

const SYNC: &[&str] = &[
    "trainer.worker=sync",
    "trainer.batches_per_step=3",
    "trainer.epochs=3",
    "dump.ordered=true",
    "dump.format=exact",
];

/// How a run is cut off once its last rank has finished so many batches.
#[derive(Clone, Copy)]
enum Cut {
    Never,
    /// As a crash does.
    Cancel(usize),
    /// As a signal does.
    Stop(usize),
}

/// Three files of unequal length, with a few bad rows, and evaluation rows with one.
fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("parts/0", [lines(0..100), "bad\n".into(), lines(100..400)].concat());
    folder.write("parts/1", gzip([lines(400..650), "worse\n".into(), lines(650..700)].concat()));
    folder.write("parts/2", lines(700..731));
    folder.write("test.txt", lines(900..1100) + "worst\n");
    let config = CONFIG.replace("\"data.txt\"]", "\"parts\"]\non_bad_row = 'skip'");
    folder.write(
        "run.toml",
        format!(
            "trainer = {{ output = 'out', resume = true }}\neval.files = ['test.txt']\n{config}"
        ),
    );
    folder
}

fn run(folder: &Folder, ranks: usize, overrides: &[&str], cut: Cut) -> Result<Report> {
    let nccl = format!("trainer.nccl={}", ranks <= 2);
    let desc = folder.desc(&[overrides, &[&nccl]].concat());
    let outcomes = on_threads(ranks, move |cluster| {
        let (builder, batches) =
            (MultiTrainer::builder(desc.clone()).cluster(&cluster), AtomicUsize::new(0));
        let (handle, cuts) = (builder.cancel_handle(), cluster.rank() == ranks.min(2) - 1);
        let count = move |_: &BatchEvent<'_>| {
            match (cut, batches.fetch_add(1, Ordering::Relaxed) + 1) {
                (Cut::Cancel(after), count) if cuts && count == after => handle.cancel(),
                (Cut::Stop(after), count) if cuts && count == after => assert!(handle.stop()),
                _ => {}
            }
            Ok(())
        };
        builder.on_batch(count).build()?.train()
    });
    outcomes.into_iter().next().unwrap()
}

/// Cuts the run off again and again, with other readers each time, until it ends.
fn run_in_pieces(folder: &Folder, ranks: usize, overrides: &[&str]) -> Report {
    let mut rng = fastrand::Rng::with_seed(ranks as u64);
    for attempt in 0..500 {
        let (readers, after) = (format!("dataset.readers={}", rng.usize(1..=4)), rng.usize(1..=14));
        match run(
            folder,
            ranks,
            &[overrides, &[&readers]].concat(),
            [Cut::Cancel(after), Cut::Stop(after)][attempt % 2],
        ) {
            Ok(report) => {
                return Some(report).filter(|_| attempt > 2).expect("it was hardly cut off");
            }
            Err(error) => assert!(
                error.to_string().contains("cancelled")
                    || error.to_string().contains("can be resumed"),
                "{error}"
            ),
        }
    }
    panic!("the run makes no progress");
}

/// All that a run leaves, but for its times.
fn results(folder: &Folder, report: Report) -> impl PartialEq + use<> {
    let rejects = folder.list("out").into_iter().filter(|name| name.starts_with("rejects"));
    let rejects: String = rejects.map(|name| folder.read(&format!("out/{name}"))).collect();
    let mut rejects: Vec<String> = rejects
        .lines()
        .map(|line| line.rsplit('\t').next().unwrap().to_owned())
        .filter(|row| row != "row")
        .collect();
    rejects.sort();
    assert_eq!(rejects, ["bad", "worse", "worst"]);
    let counts = (report.rows_read, report.rows_used, report.skipped_by_reason, report.dump_lines);
    (saved_weights(&folder.path("out/model")), counts, report.train, report.eval, folder.dump())
}

fn assert_pieces_equal_the_whole(ranks: usize, overrides: &[&str]) {
    let (whole, pieces, overrides) = (folder(), folder(), [SYNC, overrides].concat());
    let expected = results(&whole, run(&whole, ranks, &overrides, Cut::Never).unwrap());
    let report =
        run_in_pieces(&pieces, ranks, &[&overrides[..], &["checkpoint.every_batches=7"]].concat());
    assert!(results(&pieces, report) == expected, "{ranks} rank(s), {overrides:?}");
}

#[test]
fn every_optimizer_resumes_to_the_same_bits() {
    for (index, optimizer) in ["sgd", "momentum", "adagrad", "adam", "ftrl"].into_iter().enumerate()
    {
        let tables = [GROWING, "optimizer.lazy=false"][index % 2];
        for ranks in [1, 2] {
            let deltas = format!("checkpoint.deltas={}", ranks + index - 1);
            assert_pieces_equal_the_whole(
                ranks,
                &[&format!("optimizer.type={optimizer}"), tables, &deltas, "dataset.shuffle=local"],
            );
        }
    }
}

#[test]
fn rows_that_catch_up_and_a_global_norm_resume_to_the_same_bits() {
    let keys = [
        "optimizer.l2_penalty=0.01",
        "optimizer.catch_up=true",
        "optimizer.clip_global_norm=0.1",
        "checkpoint.deltas=3",
    ];
    assert_pieces_equal_the_whole(1, &keys);
    assert_pieces_equal_the_whole(2, &[&keys[..], &[GROWING]].concat());
}

#[test]
fn a_run_with_a_cache_and_bf16_resumes_to_the_same_bits() {
    for ranks in [1, 2] {
        let keys = ["trainer.precision=bf16", "dataset.shuffle=local", "dataset.shard=batches"];
        let [whole, pieces] = [folder(), folder()];
        let config = pieces.read("run.toml").replace("batch_size", "cache = 'cache'\nbatch_size");
        pieces.write("run.toml", config);
        let keys = [SYNC, &keys].concat();
        let expected = results(&whole, run(&whole, ranks, &keys, Cut::Never).unwrap());
        let often = [&keys[..], &["checkpoint.every_batches=7"]].concat();
        assert!(results(&pieces, run_in_pieces(&pieces, ranks, &often)) == expected);
        assert_eq!(pieces.list("cache").len(), 4);
    }
    let folder = folder();
    run(&folder, 1, SYNC, Cut::Stop(3)).unwrap_err();
    let cache =
        format!("dataset.cache={}", toml::Value::from(folder.path("cache").to_str().unwrap()));
    let refusal = run(&folder, 1, &[SYNC, &[&cache]].concat(), Cut::Never).unwrap_err();
    assert_says(&refusal.to_string(), &["dataset.cache", "cannot resume"]);
}

#[test]
fn steps_that_grow_resume_to_the_same_bits() {
    let growing = [&SYNC[2..], &["trainer.worker=sync", "dataset.batch_size=9", GROWING]].concat();
    for ranks in [1, 3] {
        let (whole, pieces) = (folder(), folder());
        let expected = results(&whole, run(&whole, ranks, &growing, Cut::Never).unwrap());
        // From its first checkpoint on, the steps grow even with one reader.
        let often = [&growing[..], &["checkpoint.every_batches=7"]].concat();
        run(&pieces, ranks, &often, Cut::Stop(1)).unwrap_err();
        let report = run_in_pieces(&pieces, ranks, &often);
        assert!(results(&pieces, report) == expected, "{ranks} rank(s)");
    }
}

#[test]
fn steps_that_grow_resume_on_other_ranks_but_not_with_a_fixed_size() {
    let growing = ["trainer.worker=sync", "dataset.batch_size=2", "dataset.shard=batches"];
    // The first stop comes at a step of 2 batches, which 3 ranks cannot share evenly.
    let folder = folder();
    for (ranks, after) in [(1, 100), (3, 20), (2, 70), (4, 10)] {
        let stopped = run(&folder, ranks, &growing, Cut::Stop(after)).unwrap_err();
        assert_says(&stopped.to_string(), &["can be resumed"]);
    }
    let fixed = [&growing[..], &["trainer.batches_per_step=4"]].concat();
    let refusal = run(&folder, 1, &fixed, Cut::Never).unwrap_err();
    assert_says(&refusal.to_string(), &["trainer.batches_per_step", "is 4 now"]);
    assert_eq!(run(&folder, 1, &growing, Cut::Never).unwrap().rows_used, 731);
    assert!(folder.dumped_ins_ids() == ins_ids(0..731));
}

#[test]
fn every_order_of_rows_resumes_to_the_same_bits() {
    for rows in [
        &["dataset.interleave=2", "dump.epochs=all", "dump.file_num=4", "dump.params=logit.w"][..],
        &["dataset.shuffle=global", "dataset.shuffle_buffer=100", "dump.append=true"],
        &["dataset.in_memory=true", "dataset.shard=batches"],
        &[
            "dataset.in_memory=true",
            "dataset.shuffle=local",
            "dataset.shard=batches",
            "trainer.batches_per_step=2",
        ],
        &["dataset.in_memory=true", "dataset.shuffle=global", "checkpoint.every_seconds=0.003"],
    ] {
        [1, 3].into_iter().for_each(|ranks| assert_pieces_equal_the_whole(ranks, rows));
    }
}

#[test]
fn hogwild_trains_and_dumps_each_row_once_even_behind_gzip() {
    let folder = folder();
    let overrides = [
        "trainer.epochs=2",
        "dump.epochs=all",
        "dump.converter=gzip",
        "dump.file_num=2",
        "checkpoint.every_batches=5",
        "trainer.thread_barrier=true",
    ];
    let report = run_in_pieces(&folder, 1, &overrides);
    assert_eq!((report.rows_used, report.dump_lines, report.train.rows), (1462, 1462, 731));
    assert_eq!(folder.read_ins_ids(), ins_ids((0..1462).map(|n| n / 2)));
    // Each batch has made one update.
    assert_eq!(SavedModel::open(folder.path("out/checkpoints")).unwrap().step(), Some(2 * 46));
}

#[test]
fn downpour_trains_and_dumps_each_row_once() {
    let keys = ["trainer.worker=downpour", "trainer.epochs=2", "checkpoint.every_batches=7"];
    for rows in ["dataset.shard=batches", "dataset.shard=files", "dataset.in_memory=true"] {
        let folder = folder();
        let report = run_in_pieces(&folder, 3, &[&keys[..], &[rows, "dump.ordered=true"]].concat());
        assert_eq!((report.rows_used, report.rows_skipped), (2 * 731, 4), "{rows}");
        assert_eq!(folder.read_ins_ids(), ins_ids(0..731));
    }
}

#[test]
fn downpour_resumes_with_its_state_and_on_other_ranks_unless_each_has_its_own_rows() {
    let keys = ["trainer.worker=downpour", "trainer.staleness=0", "checkpoint.every_batches=5"];
    let (whole, pieces, by_files) = (folder(), folder(), folder());
    run(&whole, 2, &keys, Cut::Never).unwrap();
    for ranks in [3, 1, 2] {
        assert!(run(&pieces, ranks, &keys, Cut::Stop(2)).is_err());
    }
    assert_eq!(run(&pieces, 4, &keys, Cut::Never).unwrap().rows_used, 731);
    let [found, expected] = [&pieces, &whole].map(|it| saved_weights(&it.path("out/model")));
    assert_weights_close(&found, &expected);
    assert_eq!(pieces.read_ins_ids(), ins_ids(0..731));

    let keys = [&keys[..], &["dataset.in_memory=true"]].concat();
    assert!(run(&by_files, 3, &keys, Cut::Stop(2)).is_err());
    let refusal = run(&by_files, 2, &keys, Cut::Never).unwrap_err();
    assert_says(&refusal.to_string(), &["resume with 3 ranks"]);
    // The kind of worker comes from the checkpoint.
    assert_eq!(run(&by_files, 3, &keys[2..], Cut::Never).unwrap().rows_used, 731);
}

#[test]
fn another_number_of_ranks_can_take_over() {
    let overrides = [
        SYNC,
        &[GROWING, "dataset.shard=batches", "dump.epochs=all", "checkpoint.every_batches=6"],
    ]
    .concat();
    let (whole, pieces) = (folder(), folder());
    let expected = run(&whole, 1, &overrides, Cut::Never).unwrap();
    for ranks in [3, 1, 2, 4, 2] {
        run(&pieces, ranks, &overrides, Cut::Cancel(if ranks == 4 { 1 } else { 8 })).unwrap_err();
    }
    let report = run(&pieces, 2, &overrides, Cut::Never).unwrap();
    assert_eq!((report.rows_read, report.dump_lines), (expected.rows_read, expected.dump_lines));
    assert_weights_close(
        &saved_weights(&pieces.path("out/model")),
        &saved_weights(&whole.path("out/model")),
    );
    assert_eq!(pieces.read_ins_ids(), whole.read_ins_ids());
    let _ = results(&pieces, report);

    let by_files = folder();
    run(&by_files, 2, &["checkpoint={}", "trainer.epochs=2"], Cut::Stop(3)).unwrap_err();
    let refusal =
        run(&by_files, 3, &["checkpoint={}", "trainer.epochs=2"], Cut::Never).unwrap_err();
    assert_says(&refusal.to_string(), &["dataset.shard", "3 rank(s) can take over from 2 only if"]);
    run(&by_files, 2, &["checkpoint={}", "trainer.epochs=2"], Cut::Never).unwrap();
    assert_eq!(run(&by_files, 3, &["trainer.epochs=3"], Cut::Never).unwrap().rows_used, 3 * 731);
    assert_eq!(by_files.read_ins_ids(), ins_ids(0..731));
}

#[test]
fn a_finished_run_is_resumed_for_nothing_or_for_more_epochs() {
    let (whole, pieces) = (folder(), folder());
    let overrides = [SYNC, &["checkpoint={}", "dataset.shuffle=local"]].concat();
    let expected = results(&whole, run(&whole, 1, &overrides, Cut::Never).unwrap());
    assert_eq!(
        whole.list("out/checkpoints"),
        ["checkpoint-000001", "checkpoint-000002", "checkpoint-000003"]
    );
    assert!(results(&whole, run(&whole, 1, &overrides, Cut::Cancel(1)).unwrap()) == expected);

    run(&pieces, 1, &[&overrides[..], &["trainer.epochs=1"]].concat(), Cut::Never).unwrap();
    // The worker and the step size come from the checkpoint.
    assert!(results(&pieces, run(&pieces, 1, &overrides[2..], Cut::Never).unwrap()) == expected);
}

#[test]
fn another_run_is_refused_with_what_has_changed() {
    let folder = folder();
    run(&folder, 1, SYNC, Cut::Stop(9)).unwrap_err();
    let refused = |change: &[&str], saying: &[&str]| {
        let error = run(&folder, 1, &[SYNC, change].concat(), Cut::Never).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_says(
            &error.to_string(),
            &[saying, &["cannot resume from", "checkpoint-000001"]].concat(),
        );
    };
    refused(&["model.layers.hidden.units=9"], &["model.layers[2].units", "it was 8, and is 9 now"]);
    refused(&["optimizer.type=adam"], &["optimizer.type", "\"adagrad\""]);
    refused(&["trainer.batches_per_step=4"], &["trainer.batches_per_step", "it was 3"]);
    refused(&["trainer.worker=hogwild"], &["trainer.worker", "\"sync\""]);
    refused(&["trainer.epochs=2"], &["can only be raised"]);
    refused(&["eval.files=[]", "eval.holdout=0.1"], &["held out"]);
    for key in
        ["trainer.seed=1", "dataset.batch_size=8", "dump.file_num=2", "dataset.slots.dense.scale=2"]
    {
        refused(&[key], &["it was"]);
    }
    folder.write("parts/2", lines(700..730));
    refused(&[], &["the data has changed: 2 had", "bytes, and has"]);
    folder.write("parts/2", lines(700..731).replace("r0007", "r0008"));
    refused(&[], &["the content of 2 is not the same"]);
    std::fs::remove_file(folder.path("parts/2")).unwrap();
    refused(&[], &["2 is gone"]);
    folder.write("parts/2", lines(700..731));
    folder.write("parts/10", "");
    refused(&[], &["10 is new"]);
    std::fs::remove_file(folder.path("parts/10")).unwrap();
    run(
        &folder,
        1,
        &[SYNC, &["optimizer.learning_rate=0.01", "checkpoint.keep=1"]].concat(),
        Cut::Never,
    )
    .unwrap();
    assert_eq!(folder.read_ins_ids(), ins_ids(0..731));
}

#[test]
fn rows_that_come_in_another_order_are_found_out() {
    let command = r#"dataset.pipe_command=if [ -e "${1%/*}/../turn" ]; then tac; else cat; fi"#;
    for place in ["dataset.in_memory=false", "dataset.in_memory=true"] {
        let folder = folder();
        run(&folder, 1, &[command, place], Cut::Stop(9)).unwrap_err();
        folder.write("turn", "");
        let error = run(&folder, 1, &[command, place], Cut::Never).unwrap_err();
        assert_says(
            &error.to_string(),
            &["the rows up to the checkpoint are not the same", "pipe_command"],
        );
    }
}

#[test]
fn a_dump_that_has_lost_lines_is_not_continued() {
    let folder = folder();
    run(&folder, 1, &[], Cut::Stop(9)).unwrap_err();
    for other in [String::new(), "another run's line\n".repeat(9999)] {
        folder.write("dump/part-000-00000", &other);
        assert_says(
            &run(&folder, 1, &[], Cut::Never).unwrap_err().to_string(),
            &["part-000-00000 has lost lines"],
        );
        assert_eq!(folder.read("dump/part-000-00000"), other);
    }
}

#[test]
fn an_applications_rows_and_reader_resume() {
    struct Counter(u64);
    impl Reader for Counter {
        fn start(&mut self, _: usize) -> Result<()> {
            self.0 = 0;
            Ok(())
        }
        fn next_row(&mut self) -> Result<Option<Row>> {
            self.0 += 1;
            Ok((self.0 <= 300).then(|| row(self.0)))
        }
    }
    fn row(n: u64) -> Row {
        Row::new().floats([(n % 2) as f32]).floats([0.5, n as f32 / 300.0]).ids([n % 50])
    }
    let sources: [fn(TrainerBuilder) -> TrainerBuilder; 2] =
        [|builder| builder.reader(Counter(0)), |builder| builder.rows((0..300).map(row))];
    for source in sources {
        let train = |folder: &Folder, stop_at: u64| {
            let builder = source(MultiTrainer::builder(
                folder.desc(&[SYNC, &["dataset.shuffle=local"]].concat()),
            ));
            let handle = builder.cancel_handle();
            let stop = move |event: &BatchEvent<'_>| {
                Ok(_ = ((event.epoch, event.batch) == (1, stop_at)).then(|| handle.stop()))
            };
            builder
                .on_batch(stop)
                .build()?
                .train()
                .map(|_| saved_weights(&folder.path("out/model")))
        };
        let pieces = folder();
        train(&pieces, 4).unwrap_err();
        assert!(train(&pieces, 0).unwrap() == train(&folder(), 99).unwrap());
    }
}
