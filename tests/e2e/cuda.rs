//! What only a GPU does, on the stand-in driver. `tests/cuda/run.sh` runs these, and all the other
//! end-to-end tests with `trainer.device = "cuda"`.

use oxteam::*;
use serde_json::Value;

use crate::support::*;

/// A run's report, and the stand-in's counts of its calls.
pub fn counted(
    folder: &Folder,
    command: &str,
    overrides: &[&str],
) -> (Value, impl Fn(&str) -> u64 + use<>) {
    let report = folder
        .with_env(&[("STANDIN_LOG", "calls.json")])
        .start(command, "run.toml", overrides)
        .finish()
        .report();
    let calls: Value = serde_json::from_str(&folder.read("calls.json")).unwrap();
    assert_eq!(calls["leaked"], 0);
    (report, move |name: &str| calls[name].as_u64().unwrap_or(0))
}

/// The calls that each further step of one worker makes, leaving out those that it never does.
fn per_step(command: &str, overrides: &[&str]) -> Vec<(&'static str, f64)> {
    let calls = [50, 150].map(|batches| {
        let folder = Folder::with_rows(0);
        // The same rows again and again, so that buffers have grown before the shorter run ends.
        folder.write("data.txt", lines(0..160).repeat(batches / 10));
        let config = folder.read("run.toml");
        if !overrides.iter().any(|change| change.starts_with("dump.")) {
            folder.write(
                "run.toml",
                config.replace("[dump]\nfields = [\"pred\"]\npath = \"dump\"", ""),
            );
        }
        counted(
            &folder,
            command,
            &[&["dataset.readers=1", "trainer.device=cuda:0", "trainer.untrained=true"], overrides]
                .concat(),
        )
        .1
    });
    let kinds = [
        "uploads",
        "device_copies",
        "launches",
        "graph_launches",
        "downloads",
        "event_waits",
        "draining_waits",
        "stream_waits",
        "pageable_copies",
        "allocations",
        "captures",
    ];
    kinds
        .map(|kind| (kind, (calls[1](kind) as f64 - calls[0](kind) as f64) / 100.0))
        .into_iter()
        .filter(|(_, calls)| *calls != 0.0)
        .collect()
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_steady_step_keeps_to_its_budget() {
    // On the second stream: one copy up, nine launches that group so few ids, and their bounds down,
    // which the host waits for. Then one copy of the dense weights; two launches for the rows; the
    // graph of all other ops; the loss and AUC; the loss down; two updates; and a wait for the step
    // before, with this one queued behind.
    let budget = |launches, downloads| {
        [
            ("uploads", 1.0),
            ("device_copies", 1.0),
            ("launches", launches),
            ("graph_launches", 1.0),
            ("downloads", downloads),
            ("event_waits", 1.0),
            ("draining_waits", 1.0),
        ]
    };
    assert_eq!(per_step("train", &[]), budget(15.0, 2.0));
    assert_eq!(per_step("train", &["trainer.precision=bf16"]), budget(15.0, 2.0));
    assert_eq!(
        per_step("train", &[r#"dump.fields=["pred", "items", "vec@GRAD"]"#]),
        budget(15.0, 4.0)
    );
    // A growing table takes one more launch. Now and then its size is fetched, without a wait.
    let counted = r#"model.tables=[{ name = "emb", dim = 3, clicks = "click", min_count = 2 }]"#;
    let roomy = r#"model.tables=[{ name = "emb", dim = 3, memory_gb = 0.001 }]"#;
    for table in [&[GROWING][..], &[counted, "optimizer.type=rowwise_adagrad"], &[roomy]] {
        let found = per_step("train", table);
        assert!(found == budget(16.0, found[4].1) && found[4].1 < 2.1, "{found:?}");
    }
    let [uploads, _, others @ ..] = budget(13.0, 2.0);
    assert_eq!(per_step("infer", &[]), [&[uploads][..], &others].concat());
    let [others @ .., _, drains] = budget(5.0, 2.0);
    assert_eq!(
        per_step("train", &["model.tables.emb.device=cpu"]),
        [&others[..], &[drains]].concat()
    );
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn all_layers_and_tables_share_their_launches() {
    let two_tables = [
        r#"model.tables=[{ name = "emb", dim = 3, rows = 50 }, { name = "wide", dim = 8, rows = 50 }]"#,
        r#"model.layers.features={ name = "features", op = "embedding", inputs = ["items", "items"], table = "wide", pool = "max" }"#,
        r#"model.layers.hidden={ name = "hidden", op = "concat", inputs = ["vec", "features"] }"#,
    ];
    let launches = per_step("train", &two_tables)[2];
    // A batch with a whole chunk of shares takes one more.
    assert!(launches.0 == "launches" && launches.1 <= 16.0, "{launches:?}");
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn more_readers_change_neither_the_streams_nor_what_they_learn() {
    let folder = Folder::with_rows(3000);
    for worker in ["trainer.streams=1", "trainer.deterministic=true"] {
        let [few, many] = ["dataset.readers=2", "dataset.readers=12"].map(|readers| {
            let (report, calls) =
                counted(&folder, "train", &[readers, worker, "trainer.device=cuda:0"]);
            assert!(folder.dumped_ins_ids() == ins_ids(0..3000));
            (report["train"].clone(), calls("streams"))
        });
        assert_eq!(few, many, "{worker}");
    }
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn four_workers_on_two_devices_learn_and_dump_each_row_once() {
    let folder = Folder::with_rows(6000);
    for table in
        ["model.tables.emb.rows=50", GROWING, "model.tables.emb.device=cpu", "optimizer.lazy=false"]
    {
        let (report, calls) = counted(
            &folder,
            "train",
            &["dataset.readers=4", "trainer.epochs=2", "dump.file_num=3", table],
        );
        assert!(report["train"]["auc"].as_f64().unwrap() > 0.8, "{table}: {report}");
        assert!(folder.dumped_ins_ids() == ins_ids(0..6000), "{table}");
        assert!(calls("kernels_on_0") > 0 && calls("kernels_on_1") > 0 && calls("peer_copies") > 0);
    }
    let (_, calls) = counted(&folder, "train", &["dataset.readers=4", "trainer.device=cuda:1"]);
    assert_eq!((calls("kernels_on_0"), calls("peer_copies")), (0, 0));
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn fetches_are_of_the_same_batch_as_on_the_cpu() {
    let folder = Folder::with_rows(100);
    let sums = r#"model.metrics=[{ name = "clicks", op = "sum", inputs = ["click"] }]"#;
    let [gpu, cpu] = ["trainer.device=cuda:0", "trainer.device=cpu"].map(|device| {
        let fetch = [
            device,
            sums,
            "dataset.readers=1",
            r#"trainer.fetch=["clicks", "items"]"#,
            "trainer.print_period=2",
        ];
        folder
            .train(&fetch)
            .stderr
            .lines()
            .filter(|line| line.starts_with("batch"))
            .map(str::to_owned)
            .collect::<Vec<_>>()
    });
    assert_eq!((gpu.len(), &gpu), (3, &cpu));
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn too_little_memory_for_the_evaluation_is_found_before_training() {
    let folder = Folder::with_rows(10).with_env(&[("STANDIN_MEMORY", "60000000")]);
    folder
        .train(&["dataset.readers=1", "eval.files=data.txt"])
        .fails(1, &["cannot set up the evaluation", "MB free"]);
    assert!(!folder.path("dump").exists());
    folder.train(&["dataset.readers=1"]).report();
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn only_a_batchs_rows_of_a_host_table_travel() {
    let folder = Folder::with_rows(160);
    let large = ["model.tables.emb.rows=10000000", "dataset.readers=1", "trainer.device=cuda:0"];
    let small_card = [("STANDIN_MEMORY", "100000000")];
    folder
        .with_env(&small_card)
        .train(&large)
        .fails(1, &["table `emb`, of 0.24 GB", "GPU 0", "MB free", "device = \"cpu\""]);
    let on_host = [&large[..], &["model.tables.emb.device=cpu"]].concat();
    let (_, calls) = counted(&folder.with_env(&small_card), "train", &on_host);
    assert!(calls("bytes_up") + calls("bytes_down") < 100_000);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_growing_table_spans_segments_and_starts_as_on_the_cpu() {
    let folder = Folder::with_rows(0);
    // Sixty-four such rows fill a segment.
    let wide = r#"model.tables=[{ name = "emb", dim = 32768 }]"#;
    let row = |id: u64| Row::new().floats([1.0]).floats([0.0, 0.0]).ids([id << 40]);
    let [gpu, cpu] = ["trainer.device=cuda", "trainer.device=cpu"].map(|device| {
        let desc = folder.desc(&[
            wide,
            device,
            "optimizer.learning_rate=0",
            "model.layers.hidden.units=1",
        ]);
        let mut trainer = MultiTrainer::builder(desc).rows((0..150).map(row)).build().unwrap();
        trainer.train().unwrap();
        weight_bits(&trainer)
    });
    assert!(gpu == cpu && gpu[0].1.len() == 150 * 32768);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_diverged_batch_never_reaches_the_weights() {
    let folder = Folder::with_rows(0);
    let overflow =
        r#"model.layers.features={ name = "features", op = "mul", inputs = ["dense", "dense"] }"#;
    let row = |x: f32| Row::new().floats([1.0]).floats([x, x]).ids([1]);
    for table in ["model.tables.emb.rows=50", "model.tables.emb.device=cpu", "optimizer.lazy=false"]
    {
        let joined = r#"model.layers.hidden={ name = "hidden", op = "concat", inputs = ["vec", "features"] }"#;
        let desc =
            folder.desc(&[overflow, joined, table, "dataset.batch_size=1", "dataset.readers=1"]);
        let mut trainer =
            MultiTrainer::builder(desc).rows([1.0, 1e30, 1.0, 1.0].map(row)).build().unwrap();
        assert_says(
            &trainer.train().unwrap_err().to_string(),
            &["batch 1, at row 2", "not finite"],
        );
        assert!(
            weight_bits(&trainer)
                .iter()
                .flat_map(|(_, bits)| bits)
                .all(|bits| f32::from_bits(*bits).is_finite())
        );
    }
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn tf32_is_used_only_when_asked_for() {
    let folder = Folder::with_rows(100);
    let [plain, tf32] = ["trainer.tf32=false", "trainer.tf32=true"].map(|precision| {
        folder.train(&["dataset.readers=1", precision]).report()["train"]["loss"].as_f64().unwrap()
    });
    assert!(plain != tf32 && (plain - tf32).abs() < 1e-2, "{plain} and {tf32}");
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn an_op_without_a_kernel_is_refused_by_name() {
    struct HostOnly;
    impl Op for HostOnly {
        fn forward(&self, _: &mut Step<'_>, _: &mut [f32]) -> Result<()> {
            unreachable!("the run is refused")
        }
        fn backward(&self, _: &mut Step<'_>, _: usize, _: &mut [f32]) -> Result<()> {
            unreachable!("the run is refused")
        }
    }
    let folder = Folder::with_rows(10);
    let builder = MultiTrainer::builder(folder.desc(&["model.layers.pred.op=mine"]))
        .op("mine", |_| Ok((HostOnly, ValueType::floats([1]))));
    assert_says(
        &builder.build().unwrap().train().unwrap_err().to_string(),
        &["op `mine` of `pred` has no CUDA kernel"],
    );
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn kernels_are_compiled_once_and_a_damaged_cache_is_replaced() {
    let folder = Folder::with_rows(10);
    let compiles = || {
        let outcome =
            folder.with_env(&[("OXTEAM_CACHE_DIR", "cache")]).train(&["trainer.device=cuda:1"]);
        outcome.report();
        outcome.stderr.contains("compiling the CUDA kernels for sm_90")
    };
    assert_eq!([compiles(), compiles()], [true, false]);
    folder.write(&format!("cache/{}", folder.list("cache")[0]), "\x7fELF and no more");
    assert_eq!([compiles(), compiles()], [true, false]);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn the_doctor_finds_every_op_equal_to_the_cpus_on_both_devices() {
    let outcome = Folder::new().spawn(&["doctor", "--require-gpu"]).finish();
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    assert_says(
        &outcome.stdout,
        &[
            "Stand-in 0, sm_80",
            "Stand-in 1, sm_90",
            "nvidia/cu13/lib",
            "the layers on GPU 0, and the tables on both",
            "products in bfloat16 are close",
            "all GPUs",
        ],
    );
    for finding in ["equals the CPU's", "equals the plain one"] {
        assert_eq!(outcome.stdout.matches(finding).count(), 2);
    }
}
