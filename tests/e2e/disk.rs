//! Tables whose cold rows are on disk, which must give what tables in memory give.

use std::sync::atomic::{AtomicU64, Ordering};

use oxteam::*;

use crate::launchers::on_threads;
use crate::support::*;
use crate::system::with_fault;

const ON_DISK: &str = "memory_gb=3e-5, disk='cold'";

/// Rows for `CONFIG` with some thousand ids that follow a power law.
fn long_tail() -> Folder {
    let (folder, mut rng) = (Folder::with_rows(0), fastrand::Rng::with_seed(1));
    let mut row = |n: usize| {
        let ids = [0; 6].map(|_| (1e6f64.powf(rng.f64()) as u64).to_string());
        format!("1 r{n:06} 1 {} 2 0.5 0.{n} 6 {}\n", n % 2, ids.join(" "))
    };
    folder.write("data.txt", (0..3000).map(&mut row).collect::<String>());
    folder
}

fn table(keys: &[&str]) -> String {
    let keys = Vec::from_iter(keys.iter().copied().filter(|it| !it.is_empty())).join(", ");
    format!("model.tables=[{{name='emb', dim=3, {keys}}}]")
}

/// The tests' own working folder is not the place for `cold`.
fn desc_in(folder: &Folder, overrides: &[&str]) -> TrainerDesc {
    let mut desc = folder.desc(overrides);
    let tables = desc.model.iter_mut().flat_map(|model| &mut model.tables);
    tables.flat_map(|table| &mut table.disk).for_each(|disk| *disk = folder.path("cold"));
    desc
}

fn last_size(folder: &Folder, output: &str) -> serde_json::Value {
    let lines = folder.read(&format!("{output}/metrics.jsonl"));
    let last = lines.lines().rfind(|line| line.contains("\"tables\"")).unwrap();
    serde_json::from_str::<serde_json::Value>(last).unwrap()["tables"]["emb"].clone()
}

#[test]
fn models_checkpoints_and_scores_have_the_bits_of_a_table_in_memory() {
    let limits =
        "clicks='click', min_count=2, decay=0.9, min_score=0.1, max_age=2, shrink_every=40";
    let catch_up = "optimizer={type='adam', learning_rate=0.01, weight_decay=0.1, catch_up=true}";
    let sync = ["trainer.worker=sync", "trainer.batches_per_step=4", "dataset.readers=3"];
    for (keys, how) in [
        ("", &["dataset.readers=1"][..]),
        ("", &sync),
        (limits, &sync),
        ("min_count=1, precision='bf16'", &sync),
        ("min_count=1", &["dataset.readers=1", catch_up]),
    ] {
        let folder = long_tail();
        let run = |output: &str, place: &str| {
            let (table, to) =
                (table(&["device='cpu'", keys, place]), format!("trainer.output={output}"));
            let run =
                [&table, &to, "trainer.epochs=2", "eval.files=data.txt", "trainer.overwrite=true"];
            let saves = ["checkpoint.every_batches=64", "checkpoint.deltas=9", "dump.format=exact"];
            let report = folder.train(&[&run, &saves[..], how].concat()).report();
            let model = format!("{output}/model");
            let scores =
                folder.spawn(&["predict", &model, "data.txt"]).finish().printed().to_owned();
            let checkpoints = folder.list(&format!("{output}/checkpoints"));
            let saved = checkpoints.iter().filter(|_| !keys.is_empty());
            let saved = saved
                .map(|name| saved_weights(&folder.path(&format!("{output}/checkpoints/{name}"))));
            let mut dump = folder.dump();
            dump.sort();
            let weights = saved_weights(&folder.path(&model));
            (report["eval"].clone(), weights, Vec::from_iter(saved), scores, dump)
        };
        assert!(run("whole", "") == run("part", ON_DISK), "{keys}, {how:?}");
        let [whole, part] = ["whole", "part"].map(|output| last_size(&folder, output));
        assert!(["ids", "waiting", "evicted"].iter().all(|count| whole[count] == part[count]));
        assert!(
            part["bytes"].as_u64() < Some(30_000) && whole["bytes"].as_u64() > Some(60_000),
            "{whole}"
        );
        assert!(folder.list("cold").is_empty());
    }
}

#[test]
fn hogwild_loses_no_count_while_rows_come_and_go() {
    let folder = long_tail();
    let counts = |place: &str| {
        let table = table(&["clicks='click'", place]);
        let mut trainer = MultiTrainer::new(desc_in(
            &folder,
            &[&table, "dataset.readers=4", "trainer.overwrite=true"],
        ))
        .unwrap();
        trainer.train().unwrap();
        let ids = trainer.root_scope().ids("emb").unwrap();
        (trainer.root_scope().counts("emb", &ids).unwrap().floats().to_vec(), ids)
    };
    assert!(counts(ON_DISK) == counts(""));
}

#[test]
fn ranks_share_the_folder_and_resume_from_deltas() {
    let folder = long_tail();
    let run = |output: &str, place: &str, ranks: usize, stop_after: u64| {
        let table = table(&["device='cpu', min_count=2", place]);
        let mut desc = desc_in(&folder, &[&table, "dataset.shard=batches"])
            .checkpoint(CheckpointDesc::default().every_batches(16).deltas(3));
        desc.dump = None;
        let options = desc.trainer.worker("sync").batches_per_step(6).nccl(false);
        desc.trainer = options.output(folder.path(output)).resume(true);
        let outcomes = on_threads(ranks, move |cluster| {
            let (builder, count) =
                (MultiTrainer::builder(desc.clone()).cluster(&cluster), AtomicU64::new(0));
            let handle = builder.cancel_handle();
            let stop = move |_: &BatchEvent<'_>| {
                (count.fetch_add(1, Ordering::Relaxed) == stop_after).then(|| handle.stop());
                Ok(())
            };
            builder.on_batch(stop).build()?.train()
        });
        outcomes[0].as_ref().ok().map(|_| saved_weights(&folder.path(output).join("model")))
    };
    for ranks in [1, 3] {
        let expected = run(&format!("whole{ranks}"), "", ranks, u64::MAX).unwrap();
        let attempt = |n| Some((n, run(&format!("pieces{ranks}"), ON_DISK, ranks, 15)?));
        let (attempts, found) = (1..40).find_map(attempt).unwrap();
        assert!(attempts > 2 && expected["emb.keys"].len() > 4000, "{attempts} attempts");
        assert!(found == expected, "{ranks} rank(s)");
    }
}

#[test]
fn scoring_chooses_its_own_folder_and_budget() {
    let folder = long_tail();
    folder.train(&[&table(&[ON_DISK]), "trainer.output=out"]).report();
    let predict = |more: &[&str]| {
        folder.spawn(&[&["predict", "out/model", "data.txt"], more].concat()).finish()
    };
    let expected = predict(&[]).printed().to_owned();
    std::fs::remove_dir(folder.path("cold")).unwrap();
    let elsewhere = predict(&[]);
    assert_says(&elsewhere.stderr, &["warning: there is no folder", "--disk"]);
    assert!(elsewhere.printed() == expected);
    assert!(predict(&["--disk=.", "--memory-gb=1e-5"]).printed() == expected);
    predict(&["--disk=cold"]).fails(2, &["cold is not a folder"]);
    predict(&["--disk=.", "--memory-gb=0"]).fails(2, &["memory_gb", "gigabytes"]);
    // Nothing is written unless the budget holds.
    let full = with_fault(&folder, "FULL_AFTER", "0");
    let on_full_disk = |budget: &str| {
        full.spawn(&["predict", "out/model", "data.txt", "--disk=.", budget]).finish()
    };
    assert!(on_full_disk("--memory-gb=1").printed() == expected);
    on_full_disk("--memory-gb=1e-5").fails(1, &["cannot write table `emb`", "No space left"]);

    folder.train(&[GROWING, "trainer.output=out", "trainer.overwrite=true"]).report();
    predict(&["--memory-gb=1"]).fails(2, &["trained with a `disk`"]);
}

#[test]
fn what_cannot_work_is_refused_and_a_full_disk_ends_the_run() {
    let folder = long_tail();
    for (keys, saying) in [
        ("disk='cold'", "needs memory_gb"),
        ("memory_gb=1, disk='s3://bucket/cold'", "local folder"),
        ("memory_gb=1, disk='data.txt/cold'", "cannot keep table `emb` in"),
        ("memory_gb=1, disk='cold', when_full='fail'", "no effect with `disk`"),
        ("memory_gb=1, disk='cold', show_score=1", "no effect with `disk`"),
        ("memory_gb=1, disk='cold', rows=9", "must grow"),
        ("precision='f16', init_range=1e5", "that f16 can hold"),
    ] {
        folder.spawn(&["check", "run.toml", "--set", &table(&[keys])]).finish().fails(2, &[saying]);
        folder.train(&[&table(&[keys])]).fails(2, &[saying]);
    }
    let few_files = format!(
        "ulimit -n 10; {OXTEAM} train run.toml --set \"{}\"",
        table(&["memory_gb=1, disk='cold'"])
    );
    folder.shell(&few_files).fails(2, &["cannot keep table `emb`", "`ulimit -n`"]);
    let table = table(&[ON_DISK]);
    let page = folder.spawn(&["check", "run.toml", "--set", &table]).finish();
    assert_says(page.printed(), &["with its cold rows in cold"]);
    folder.write("run.toml", CONFIG.split("[dump]").next().unwrap());
    let outcome = with_fault(&folder, "FULL_AFTER", "200").train(&[&table]);
    outcome.fails(1, &["cannot write table `emb` in cold", "No space left", "make room"]);
}

#[test]
fn a_config_names_the_folder_from_its_own() {
    let folder = Folder::new();
    let config = folder.write("sub/run.toml", CONFIG.replace("rows = 50", ON_DISK));
    let model = TrainerDesc::from_file(config).unwrap().model.unwrap();
    assert_eq!(model.tables[0].disk, Some(folder.path("sub/cold")));
}
