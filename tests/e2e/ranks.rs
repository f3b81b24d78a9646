//! One model on several ranks, which are threads here and processes in `mpi`.

use std::sync::{Arc, Mutex};

use oxteam::collective::Cluster;
use oxteam::*;

use crate::launchers::on_threads;
use crate::support::*;

fn builder(folder: &Folder, cluster: &Cluster, overrides: &[&str]) -> TrainerBuilder {
    // NCCL needs a GPU for each rank, and the stand-in has two.
    let nccl = format!("trainer.nccl={}", cluster.size() <= 2);
    MultiTrainer::builder(folder.desc(&[&[nccl.as_str()], overrides].concat())).cluster(cluster)
}

/// Gives each rank's builder to `job`.
pub fn on_ranks<T: Send + 'static>(
    folder: &Folder,
    size: usize,
    overrides: &[&'static str],
    job: impl Fn(TrainerBuilder, usize) -> Result<T> + Send + Sync + 'static,
) -> Vec<Result<T>> {
    let (folder, overrides) = (folder.clone(), overrides.to_vec());
    on_threads(size, move |cluster| job(builder(&folder, &cluster, &overrides), cluster.rank()))
}

/// The report, which all ranks must share, and the saved model's weights.
pub fn train(folder: &Folder, size: usize, overrides: &[&'static str]) -> (Report, Weights) {
    let model = folder.path("model");
    let reports = on_ranks(
        folder,
        size,
        &[&["trainer.worker=sync"], overrides].concat(),
        move |builder, _| {
            let mut trainer = builder.build()?;
            let report = trainer.train()?;
            trainer.save_inference_model(&model).map(|()| report)
        },
    );
    let reports: Vec<Report> = reports.into_iter().map(Result::unwrap).collect();
    let as_json = |report| serde_json::to_string(report).unwrap();
    assert!(reports.iter().all(|report| as_json(report) == as_json(&reports[0])), "{reports:?}");
    (reports[0].clone(), saved_weights(&folder.path("model")))
}

#[track_caller]
pub fn all_fail<T>(outcomes: Vec<Result<T>>, saying: &[&str]) {
    for outcome in outcomes {
        assert_says(&outcome.err().expect("every rank must fail").to_string(), saying);
    }
}

/// Files `parts/0`, `parts/1`, ... with consecutive rows.
pub fn write_parts(folder: &Folder, sizes: &[usize]) {
    sizes.iter().enumerate().fold(0, |start, (number, rows)| {
        folder.write(&format!("parts/{number}"), lines(start..start + rows));
        start + rows
    });
    folder.write("run.toml", CONFIG.replace("data.txt", "parts"));
}

#[test]
fn any_number_of_ranks_equals_one_worker_on_the_combined_batch() {
    // Twenty steps, of which the last is short.
    let folder = Folder::with_rows(19 * 5 * 16 + 21);
    for model in [
        &["optimizer.type=momentum"][..],
        &["optimizer.type=adam", "optimizer.learning_rate=0.01", GROWING],
        &[
            "optimizer.type=momentum",
            "optimizer.lazy=false",
            "dataset.in_memory=true",
            "dataset.shuffle=local",
        ],
        // Several buckets, each of which is summed in slices.
        &[
            "optimizer.type=sgd",
            "model.layers.hidden.units=70000",
            "dataset.batch_size=1",
            "dataset.pipe_command=head -n 13",
        ],
    ] {
        let steps = [model, &["trainer.batches_per_step=5", "dataset.shard=batches"]].concat();
        let batch = if model[0].ends_with("sgd") {
            "dataset.batch_size=5"
        } else {
            "dataset.batch_size=80"
        };
        let (alone, expected) = train(&folder, 1, &[model, &["dataset.readers=1", batch]].concat());
        for size in [2, 3, 4] {
            let (report, weights) = train(&folder, size, &steps);
            assert_weights_close(&weights, &expected);
            assert!(
                (report.train.loss.unwrap() - alone.train.loss.unwrap()).abs() < 1e-5,
                "{model:?}"
            );
            assert_eq!((report.rows_read, report.rows_used), (alone.rows_read, alone.rows_used));
            assert!(folder.dumped_ins_ids() == ins_ids(0..alone.rows_used as usize));
        }
    }
}

#[test]
fn ranks_give_the_same_bits_for_any_number_of_readers() {
    let folder = Folder::new();
    write_parts(&folder, &[400, 333, 90, 211]);
    for rows in [
        &["dataset.shard=batches"][..],
        &["dataset.in_memory=true", "dataset.shuffle=global"],
        &["dataset.shuffle=local"],
    ] {
        let run = |readers| {
            let fixed = [
                GROWING,
                "trainer.batches_per_step=7",
                "trainer.epochs=2",
                "dump.ordered=true",
                "dump.format=exact",
                readers,
            ];
            let (report, weights) =
                train(&folder, 3, &[&fixed, rows, &["dump.params=logit.w"]].concat());
            (report.train, weights, folder.dump())
        };
        let one = run("dataset.readers=1");
        assert!(run("dataset.readers=2") == one && run("dataset.readers=5") == one, "{rows:?}");
    }
}

#[test]
fn ranks_clip_join_and_hold_out_as_one_process_does() {
    let folder = Folder::with_rows(400);
    folder.write(
        "kinds.csv",
        (0..50)
            .fold("items,kind\n".to_owned(), |all, item| all + &format!("{item},{}\n", item % 7)),
    );
    let slots = "  { name = \"items\", type = \"id\" },\n";
    let config = CONFIG
        .replace(slots, &format!("{slots}  {{ name = \"kind\", type = \"id\" }},\n"))
        .replace(
            "ins_id = true",
            "ins_id = true\njoins = [{ files = [\"kinds.csv\"], on = \"items\" }]",
        )
        .replace("inputs = [\"items\"]", "inputs = [\"items\", \"kind\"]");
    folder.write("run.toml", config);
    let keys = [
        "trainer.batches_per_step=2",
        "optimizer.clip_global_norm=0.05",
        "eval={holdout=0.3, by='items'}",
    ];
    let [(one, expected), (two, found)] = [1, 2].map(|ranks| train(&folder, ranks, &keys));
    assert_weights_close(&found, &expected);
    assert!(one.joins[0].keys > 400);
    assert_eq!((one.joins, one.eval.unwrap().rows), (two.joins, two.eval.unwrap().rows));
    assert!(train(&folder, 2, &[keys[0], keys[2]]).1 != found);
}

#[test]
fn the_default_step_does_not_grow_with_the_ranks() {
    let settings =
        [GROWING, "dataset.shard=batches", "dataset.batch_size=4", "dump.params=logit.b"];
    // The first updates are of one batch each, on any number of ranks.
    let early = Folder::with_rows(4 * 59 + 1);
    let (_, one_reader) = train(&early, 1, &[&settings[..], &["dataset.readers=1"]].concat());
    for size in [3, 5] {
        assert_weights_close(&train(&early, size, &settings).1, &one_reader);
    }
    // Where the ranks divide the steps, the layers' updates are those of one process. A rank sums
    // its batches' table gradients, which makes no difference to SGD.
    let later = Folder::with_rows(4 * 470 + 1);
    let settings = [&settings[..], &["optimizer.overrides.emb.type=sgd"]].concat();
    let (_, one_process) = train(&later, 1, &settings);
    for size in [2, 4] {
        assert_weights_close(&train(&later, size, &settings).1, &one_process);
        let rows = later.dumped_ins_ids().into_iter().filter(|line| !line.starts_with('('));
        assert!(rows.eq(ins_ids(0..4 * 470 + 1)));
    }
}

#[test]
fn ranks_that_merge_their_batches_count_and_shrink_as_one_process_does() {
    let folder = Folder::with_rows(4 * 700);
    let table = "model.tables=[{name='emb', dim=3, clicks='click', decay=0.5, shrink_every=101}]";
    let keys = [table, "trainer.worker=sync", "dataset.shard=batches", "dataset.batch_size=4"];
    let shows = |size| {
        let shares = on_ranks(&folder, size, &keys, |builder, _| {
            let mut trainer = builder.build()?;
            trainer.train()?;
            let root = trainer.root_scope();
            Ok(root.counts("emb", &root.ids("emb")?)?.floats().iter().sum::<f32>())
        });
        shares.into_iter().map(Result::unwrap).sum::<f32>()
    };
    // Within a step, a shrink meets the counts of other batches. One that was missed would add a fifth.
    assert!((shows(2) / shows(1) - 1.0).abs() < 0.04, "{} and {}", shows(2), shows(1));
}

#[test]
fn a_rank_sends_each_other_four_messages_in_a_step_and_each_id_once() {
    // Ten steps, in each of which every rank has 8 batches and meets all 50 ids.
    let folder = Folder::with_rows(10 * 24 * 64);
    let keys = ["trainer.debug=true", "trainer.batches_per_step=24", "dataset.batch_size=64"];
    let sent = |more: &[&'static str]| {
        let reports = on_ranks(&folder, 3, &[&keys, more].concat(), |it, _| it.build()?.train());
        let profile = reports[0].as_ref().unwrap().profile.as_ref().unwrap().to_string();
        let lines = profile.lines().filter_map(|line| line.strip_prefix("sent per batch: "));
        let amounts =
            |line: &str| Vec::from_iter(line.split(' ').filter_map(|it| it.parse::<f32>().ok()));
        Vec::from_iter(lines.map(amounts))
    };
    let one = sent(&["dataset.readers=1"]);
    assert!(one.len() >= 3 && one.iter().all(|kind| (0.2..=0.3).contains(&kind[1])), "{one:?}");
    // Rank 0 serves its 17 rows of 3 floats to two ranks, once for 8 batches.
    assert!((51.0..80.0).contains(&one[1][0]), "{one:?}");
    assert!(sent(&["dataset.readers=8"]).iter().zip(&one).all(|(many, one)| many[1] == one[1]));
    assert!(sent(&["dataset.readers=1", "trainer.wire=bf16"])[1][0] <= one[1][0] - 24.0);
    assert!(sent(&["dataset.readers=1", "trainer.wire=int8"])[1][0] <= one[1][0] - 33.0);
}

#[test]
fn rows_that_travel_rounded_give_nearly_the_same_model_and_exact_scores() {
    let folder = Folder::with_rows(1000);
    folder.write("run.toml", format!("eval.holdout = 0.2\n{CONFIG}"));
    let steps = ["trainer.batches_per_step=2", "trainer.batches_per_step=6"];
    let wires = ["trainer.wire=bf16", "trainer.wire=int8"];
    for (steps, wire) in steps.into_iter().flat_map(|steps| wires.map(|wire| (steps, wire))) {
        let (exact, weights) = train(&folder, 2, &[steps]);
        let rounded = |readers| train(&folder, 2, &[steps, wire, readers]);
        let (report, found) = rounded("dataset.readers=1");
        assert!(found != weights && found == rounded("dataset.readers=3").1);
        let eval = report.eval.unwrap();
        assert!((eval.loss.unwrap() - exact.eval.unwrap().loss.unwrap()).abs() < 5e-3);
        let scored =
            on_ranks(&folder, 2, &[wire, "trainer.untrained=true"], |it, _| it.build()?.infer());
        assert!(scored[0].as_ref().unwrap().train == folder_scores(&folder));
    }
}

fn folder_scores(folder: &Folder) -> Metrics {
    MultiTrainer::builder(folder.desc(&["trainer.untrained=true"]))
        .build()
        .unwrap()
        .infer()
        .unwrap()
        .train
}

#[test]
fn uneven_and_empty_shards_train_each_row_once() {
    let folder = Folder::new();
    for (sizes, shard) in [
        (&[500, 0, 3, 70][..], "dataset.shard=files"),
        (&[40], "dataset.shard=files"),
        (&[5], "dataset.shard=batches"),
    ] {
        let _ = std::fs::remove_dir_all(folder.path("parts"));
        write_parts(&folder, sizes);
        let rows: usize = sizes.iter().sum();
        for memory in ["dataset.in_memory=false", "dataset.in_memory=true"] {
            let (report, _) = train(&folder, 4, &[shard, memory, "trainer.epochs=2"]);
            assert_eq!((report.rows_used, report.dump_lines), (2 * rows as u64, rows as u64));
            assert_eq!(folder.dumped_ins_ids(), ins_ids(0..rows));
        }
    }
    let (report, _) = train(&folder, 4, &["trainer.batches_per_step=2", "dataset.batch_size=1"]);
    assert_eq!(report.rows_used, 5);
    folder.write("parts/0", "");
    all_fail(on_ranks(&folder, 2, &[], |builder, _| builder.build()?.train()), &["no rows"]);
}

#[test]
fn each_rank_holds_its_share_of_a_table() {
    let folder = Folder::with_rows(2000);
    for table in [GROWING, "model.tables.emb.rows=50"] {
        let shares = on_ranks(&folder, 4, &[table], |builder, rank| {
            let mut trainer = builder.build()?;
            trainer.train()?;
            let (root, ids) = (trainer.root_scope(), trainer.root_scope().ids("emb")?);
            assert!(ids.iter().all(|id| root.owner("emb", *id).unwrap() == rank));
            assert_says(
                &root.rows("emb", &[0, 1, 2, 3, 4, 5]).unwrap_err().to_string(),
                &["is on rank"],
            );
            Ok(ids)
        });
        let shares: Vec<Vec<u64>> = shares.into_iter().map(Result::unwrap).collect();
        assert!(shares.iter().all(|ids| ids.len() < 20), "{shares:?}");
        let mut ids = shares.concat();
        ids.sort_unstable();
        assert_eq!(ids, (0..50).collect::<Vec<_>>());
    }
}

#[test]
fn infer_and_evaluation_equal_one_ranks_exactly() {
    let folder = Folder::with_rows(1003);
    folder.write("test.txt", lines(5000..5300));
    folder
        .write("run.toml", format!("trainer.output = 'out'\neval.files = ['test.txt']\n{CONFIG}"));
    let (trained, _) = train(&folder, 3, &[GROWING]);
    let infer = |size| {
        let reports = on_ranks(&folder, size, &[GROWING, "dump.format=exact"], |builder, _| {
            builder.build()?.infer()
        });
        let (report, mut dump) = (reports[0].clone().unwrap(), folder.dump());
        dump.sort();
        (report.train, report.eval, dump)
    };
    let alone = infer(1);
    assert!(alone.1 == trained.eval && alone.2.len() == 1003);
    assert!(infer(2) == alone && infer(3) == alone);
}

#[test]
fn a_global_shuffle_moves_rows_between_ranks_and_merges_by_ins_id() {
    let folder = Folder::new();
    write_parts(&folder, &[300, 300]);
    let global = ["dataset.in_memory=true", "dataset.shuffle=global"];
    let from_first_file = |overrides: &[&'static str]| {
        train(&folder, 2, overrides);
        assert_eq!(folder.dumped_ins_ids(), ins_ids(0..600));
        folder.read("dump/part-000-00000").lines().filter(|line| *line < "r000300").count()
    };
    assert_eq!(from_first_file(&[global[0], "dataset.shuffle=local"]), 300);
    assert!((100..200).contains(&from_first_file(&global)));

    // Each ins_id has one row in each rank's file.
    folder
        .write("parts/1", (0..300).map(|n| format!("1 r{n:06} 1 0 2 0 0 0\n")).collect::<String>());
    let (report, _) = train(&folder, 2, &[&global[..], &["dataset.merge_by_lineid=true"]].concat());
    assert_eq!((report.rows_read, report.rows_used), (600, 600));
    assert_eq!(folder.dumped_ins_ids(), ins_ids(0..300));
}

#[test]
fn ranks_share_a_dump_folder_and_leave_nothing_of_an_older_run() {
    let folder = Folder::with_rows(200);
    train(&folder, 4, &[]);
    train(&folder, 2, &["dump.file_num=3"]);
    let markers = ["_SUCCESS-000", "_SUCCESS-001"];
    assert_eq!(
        folder.list("dump"),
        [&markers[..], &["part-000-00000", "part-000-00001", "part-001-00000"]].concat()
    );
    train(&folder, 2, &["dump.filename=day"]);
    assert_eq!(
        folder.list("dump"),
        [markers, ["part-day-000-00000", "part-day-001-00000"]].concat()
    );
    assert_eq!(DumpReader::open(folder.path("dump")).unwrap().count(), 200);
}

#[test]
fn skipped_rows_are_counted_once_and_kept_by_their_rank() {
    let folder = Folder::with_rows(0);
    folder.write(
        "data.txt",
        [lines(0..5), "bad\n".into(), lines(5..20), "worse\n".into(), lines(20..300)].concat(),
    );
    folder.write("run.toml", format!("trainer = {{ output = 'out', overwrite = true }}\n{CONFIG}"));
    train(&folder, 3, &["dataset.on_bad_row=skip", "dataset.batch_size=8"]);
    for rows in [
        &["dataset.in_memory=false"][..],
        &["dataset.in_memory=true", "dataset.shuffle=local"],
        &["dataset.in_memory=true", "dataset.shuffle=global"],
    ] {
        let (report, _) =
            train(&folder, 2, &[rows, &["dataset.on_bad_row=skip", "trainer.epochs=2"]].concat());
        assert_eq!(
            (report.rows_read, report.rows_used, report.rows_skipped),
            (604, 600, 4),
            "{rows:?}"
        );
        let rejects = folder.list("out").into_iter().filter(|name| name.starts_with("rejects-"));
        let kept: String = rejects.map(|name| folder.read(&format!("out/{name}"))).collect();
        assert_eq!(
            (kept.matches("\tbad").count(), kept.matches("\tworse").count()),
            (1, 1),
            "{kept}"
        );
    }
}

#[test]
fn what_cannot_work_on_ranks_is_refused_at_the_start() {
    let folder = Folder::with_rows(100);
    folder.write("other.txt", lines(0..99));
    let differing = |change: &'static str| {
        let folder = folder.clone();
        on_threads(3, move |cluster| {
            builder(&folder, &cluster, &[change][..usize::from(cluster.rank() == 2)])
                .build()?
                .train()
        })
    };
    all_fail(
        differing("optimizer.learning_rate=0.5"),
        &["optimizer.learning_rate", "0.1", "on rank 0, but 0.5 on rank 2"],
    );
    all_fail(differing("model.layers.hidden.units=4"), &["units", "8 on rank 0, but 4 on rank 2"]);
    let other = format!("dataset.files={}", folder.path("other.txt").display()).leak();
    all_fail(differing(other), &["rank 0 finds 1 file(s)", "but rank 2 finds"]);
    let hogwild =
        on_ranks(&folder, 2, &["trainer.worker=hogwild"], |builder, _| builder.build()?.train());
    all_fail(hogwild, &["Hogwild cannot train on several ranks", "use \"sync\""]);
    assert!(!folder.path("dump").exists());
    assert!(differing("dataset.readers=1").iter().all(Result::is_ok));
}

#[test]
fn replicas_that_drift_apart_are_found() {
    let folder = Folder::with_rows(100);
    let outcomes = on_ranks(&folder, 2, &["trainer.epochs=2"], |builder, rank| {
        let tamper = move |event: &EpochEvent<'_>| event.root.set("logit.b", &[rank as f32]);
        builder.on_epoch(tamper).build()?.train()
    });
    all_fail(outcomes, &["after epoch 2, the weights of rank 1 differ from those of rank 0"]);
}

#[test]
fn one_ranks_failure_ends_all_with_its_cause() {
    let folder = Folder::new();
    write_parts(&folder, &[900, 900, 900]);
    let cancelled = on_ranks(&folder, 3, &[], |builder, rank| {
        let handle = builder.cancel_handle();
        let stop = move |event: &BatchEvent<'_>| {
            if (rank, event.batch) == (1, 9) {
                handle.cancel();
            }
            Ok(())
        };
        builder.on_batch(stop).build()?.train()
    });
    all_fail(cancelled, &["cancelled"]);
    folder.write("parts/2", lines(0..500) + "1 r 1 x\n");
    all_fail(
        on_ranks(&folder, 3, &[], |builder, _| builder.build()?.train()),
        &["parts/2", "501", "click"],
    );
    assert!(folder.list("dump").iter().all(|name| !name.starts_with("_SUCCESS")));
}

/// Rank 0 sends twice its slot, and rank 1 dumps what it receives.
fn transfer(width: i64, use_calc_stream: bool) -> (Vec<Result<Report>>, Vec<f32>) {
    let received = Arc::new(Mutex::new(vec![0.0; 200]));
    let shared = Arc::clone(&received);
    let outcomes = on_threads(2, move |cluster| {
        let layers = match cluster.rank() {
            0 => vec![
                LayerDesc::new("twice", "scale", ["x"]).with("scale", 2.0),
                LayerDesc::new("moved", "send", ["twice"])
                    .with("peer", 1)
                    .with("use_calc_stream", use_calc_stream),
            ],
            _ => vec![
                LayerDesc::new("moved", "recv", ["x"]).with("peer", 0).with("shape", vec![width]),
            ],
        };
        let dataset = DatasetDesc::new([SlotDesc::float("x").width(2)])
            .batch_size(7)
            .readers(2 + cluster.rank());
        let desc = TrainerDesc::new(dataset).model(ModelDesc::new(layers).outputs(["moved"]));
        let (rank, received) = (cluster.rank(), Arc::clone(&shared));
        let record = move |event: &BatchEvent<'_>| {
            let moved = event.scope.get("moved")?;
            let place =
                &mut received.lock().unwrap()[14 * event.batch as usize..][..2 * event.rows];
            if rank == 1 {
                place.copy_from_slice(moved.floats());
            }
            Ok(())
        };
        let rows =
            (0..100).map(|n| Row::new().floats([n as f32, if rank == 0 { 0.5 } else { 9.0 }]));
        MultiTrainer::builder(desc.trainer(TrainerOptions::default().device(device())))
            .cluster(&cluster)
            .rows(rows)
            .on_batch(record)
            .build()?
            .infer()
    });
    (outcomes, received.lock().unwrap().clone())
}

#[test]
fn send_and_recv_layers_carry_a_value_between_programs() {
    for use_calc_stream in [true, false] {
        let (outcomes, received) = transfer(2, use_calc_stream);
        assert!(outcomes.into_iter().all(|outcome| outcome.unwrap().rows_used == 100));
        assert_eq!(received, (0..100).flat_map(|n| [2.0 * n as f32, 1.0]).collect::<Vec<_>>());
        all_fail(
            transfer(3, use_calc_stream).0,
            &["rank 0 sends [7, 2], but rank 1 expects [7, 3]"],
        );
    }
}

#[test]
fn ranks_that_share_batches_must_see_one_order() {
    let folder = Folder::with_rows(500);
    // Whichever rank comes second reads the file backwards.
    let command =
        r#"dataset.pipe_command=if mkdir "$1.first" 2> /dev/null; then cat; else tac; fi"#;
    for memory in ["dataset.in_memory=false", "dataset.in_memory=true"] {
        all_fail(
            on_ranks(&folder, 2, &[command, memory], |builder, _| builder.build()?.train()),
            &["have not read the same rows"],
        );
        std::fs::remove_dir(folder.path("data.txt.first")).unwrap();
    }
}
