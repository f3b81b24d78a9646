//! What only a GPU does, on the stand-in driver. `tests/cuda/run.sh` runs these, and all the other
//! end-to-end tests with `trainer.device = "cuda"`.

use oxteam::*;
use serde_json::Value;

use crate::support::*;

/// A run's report, and the stand-in's counts of its calls.
fn counted(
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
    // One copy up; one of the dense weights; the gather, the loss, AUC, and two updates; the graph
    // of all other ops; the loss down; and a wait for the step before, with this one queued behind.
    let budget = |downloads| {
        [
            ("uploads", 1.0),
            ("device_copies", 1.0),
            ("launches", 5.0),
            ("graph_launches", 1.0),
            ("downloads", downloads),
            ("event_waits", 1.0),
        ]
    };
    assert_eq!(per_step("train", &[]), budget(1.0));
    assert_eq!(per_step("train", &[GROWING]), budget(1.0));
    assert_eq!(per_step("train", &[r#"dump.fields=["pred", "items", "vec@GRAD"]"#]), budget(3.0));
    assert_eq!(
        per_step("infer", &[]),
        [
            ("uploads", 1.0),
            ("launches", 3.0),
            ("graph_launches", 1.0),
            ("downloads", 1.0),
            ("event_waits", 1.0)
        ]
    );
    let with_host_table = [
        ("uploads", 1.0),
        ("device_copies", 1.0),
        ("launches", 5.0),
        ("graph_launches", 1.0),
        ("downloads", 2.0),
        ("draining_waits", 1.0),
    ];
    assert_eq!(per_step("train", &["model.tables.emb.device=cpu"]), with_host_table);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn all_layers_of_a_table_share_one_gather_and_one_merge() {
    let layers = [
        r#"model.layers.features={ name = "features", op = "embedding", inputs = ["items", "items"], table = "emb", pool = "max" }"#,
        r#"model.layers.hidden={ name = "hidden", op = "concat", inputs = ["vec", "features"] }"#,
    ];
    assert!(per_step("train", &layers).contains(&("launches", 5.0)));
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
    let large = ["model.tables.emb.rows=10000000", "dataset.readers=1"];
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
fn what_is_missing_is_named_and_nothing_falls_back_to_the_cpu() {
    let folder = Folder::with_rows(10);
    let only_driver = folder.path("driver");
    std::fs::create_dir(&only_driver).unwrap();
    let libraries =
        std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap()).collect::<Vec<_>>();
    let standin = libraries
        .iter()
        .map(|folder| folder.join("libcuda.so"))
        .find(|path| path.exists())
        .unwrap();
    std::os::unix::fs::symlink(standin, only_driver.join("libcuda.so.1")).unwrap();
    for (variable, value, saying) in [
        ("STANDIN_DEVICES", "0", &["sees no GPU", "CUDA_VISIBLE_DEVICES"][..]),
        ("STANDIN_DRIVER_VERSION", "11080", &["only CUDA 11.8", "update"]),
        ("STANDIN_DRIVER_VERSION", "12040", &["NVRTC", "pip install nvidia-cuda-nvrtc-cu12"]),
        (
            "STANDIN_MEMORY",
            "20000000",
            &["GPU 0 (Stand-in 0)", "OUT_OF_MEMORY", "lower dataset.batch_size"],
        ),
        ("LD_LIBRARY_PATH", "", &["no NVIDIA driver", "trainer.device = \"cpu\""]),
        ("LD_LIBRARY_PATH", "driver", &["cuBLAS (libcublas.so.13) was not found", "pip install"]),
        (
            "PYTHONPATH",
            "",
            &["NVRTC (libnvrtc.so.13) was not found", "pip install 'nvidia-cuda-nvrtc==13.*'"],
        ),
    ] {
        let machine = folder.with_env(&[(variable, value)]);
        machine.train(&[]).fails(1, saying);
        assert!(!folder.is_dump_complete());
        let doctor = machine.spawn(&["doctor", "--require-gpu"]).finish();
        assert_eq!(doctor.code, Some(1), "{doctor:?}");
        assert_says(&doctor.stdout, &["FAILED", saying[0]]);
    }
    let wheel = format!("{}/nvidia/cu13/lib/libnvrtc.so.13", std::env::var("PYTHONPATH").unwrap());
    std::os::unix::fs::symlink(wheel, only_driver.join("libnvrtc.so")).unwrap();
    let too_new = [("LD_LIBRARY_PATH", "driver"), ("STANDIN_DRIVER_VERSION", "12080")];
    folder
        .with_env(&too_new)
        .train(&[])
        .fails(1, &["libnvrtc.so on the library path is of CUDA 13", "Take it off"]);
    folder.train(&["trainer.device=cuda:0,2"]).fails(2, &["trainer.device", "no GPU 2", "sees 2"]);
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
            "parameters on GPU 0",
            "all GPUs",
        ],
    );
    assert_eq!(outcome.stdout.matches("equals the CPU's").count(), 2);
}
