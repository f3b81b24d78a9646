//! The published folder: deltas, pruning, damage, rollbacks, smaller rows, and a `Predictor` that follows it.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use oxteam::*;

use crate::launchers::on_threads;
use crate::periods::Kind::*;
use crate::periods::*;
use crate::support::*;

/// Users wait to be admitted, decay, and are evicted both within periods and at their ends.
const EVICTING: &str = r#"model.tables.users={ name = "users", dim = 6, min_count = 2, memory_gb = 1e-5, decay = 0.8, max_age = 2, clicks = "click" }"#;
const READS_COUNTS: [&str; 2] = [
    r#"model.layers.t={ name = "t", op = "embedding", inputs = ["user"], table = "users.counts" }"#,
    r#"model.layers.rest.inputs=["u", "t", "price", "w"]"#,
];

/// All weights of what `path` holds, as the bytes of an exported model.
fn weights_of(folder: &Folder, path: &str) -> Weights {
    let exported = folder.path("exported");
    let _ = fs::remove_dir_all(&exported);
    SavedModel::open(folder.path(path)).unwrap().export(ExportFormat::Model, &exported).unwrap();
    saved_weights(&exported)
}

/// After each period, the base with its deltas must equal the checkpoint, loaded anew and refreshed in place.
fn assert_deltas_add_up(folder: &Folder, desc: TrainerDesc, ranks: usize) {
    let folder = folder.clone();
    on_threads(ranks, move |cluster| {
        let mut refreshed = None;
        let check = |period: &follow::PeriodReport| {
            if cluster.rank() == 0 {
                assert!(
                    weights_of(&folder, "out/published") == weights_of(&folder, "out/checkpoints")
                );
                let predictor = refreshed
                    .get_or_insert_with(|| Predictor::load(folder.path("out/published")).unwrap());
                assert_eq!(
                    (predictor.refresh().unwrap(), predictor.version()),
                    (period.version > Some(1), period.version)
                );
                assert!(
                    probe_scores(predictor)
                        == probe_scores(&Predictor::load(folder.path("out/checkpoints")).unwrap())
                );
            }
            Ok(())
        };
        MultiTrainer::builder(desc.clone()).cluster(&cluster).follow(check).unwrap();
    });
}

#[test]
fn a_base_and_its_deltas_equal_a_full_save_with_evictions() {
    for (more, ranks) in
        [(&[][..], 1), (&[][..], 2), (&READS_COUNTS[..], 1), (&["dataset.readers=3"], 1)]
    {
        let folder = Folder::with_periods(&[Good; 12]);
        let words = r#"{ name = "w", op = "embedding", inputs = ["tags"], table = "words" },"#;
        if more == READS_COUNTS {
            folder.write(
                "run.toml",
                folder.read("run.toml").replace("layers = [", &format!("layers = [{words}")),
            );
        }
        assert_deltas_add_up(
            &folder,
            folder.follow_desc(&[more, &[EVICTING, "follow.warmup_periods=99"]].concat()),
            ranks,
        );
        if device() == "cpu" {
            let names = folder.list("out/published");
            assert_eq!(
                (names.len(), names.iter().filter(|it| it.ends_with(".full")).count()),
                (12, 1)
            );
            let removed =
                fs::read(folder.path("out/published/version-000012.delta/removed.safetensors"))
                    .unwrap();
            assert!(
                safetensors::SafeTensors::deserialize(&removed)
                    .unwrap()
                    .tensor("users")
                    .unwrap()
                    .shape()[0]
                    > 0
            );
        }
        let rows = SavedModel::open(folder.path("out/published"))
            .unwrap()
            .rows("users", &Vec::from_iter((0..93).map(|n| category_id("user", format!("u{n}")))));
        let rows = rows.unwrap();
        assert!(rows[..20].iter().all(Option::is_none) && rows.iter().any(Option::is_some));
    }
}

#[test]
fn deltas_of_a_table_on_disk_add_up_too() {
    for (more, ranks) in [(&[][..], 1), (&[][..], 2), (&READS_COUNTS[..], 1)] {
        let folder = Folder::with_periods(&[Good; 8]);
        let words = r#"{ name = "w", op = "embedding", inputs = ["tags"], table = "words" },"#;
        if more == READS_COUNTS {
            let config = folder.read("run.toml");
            folder.write("run.toml", config.replace("layers = [", &format!("layers = [{words}")));
        }
        // A stripe then has room for one row.
        let table = EVICTING.replace("dim = 6", "dim = 24");
        let disk = format!("model.tables.users.disk={}", folder.path("cold").display());
        let desc =
            folder.follow_desc(&[more, &[&table, &disk, "follow.warmup_periods=99"]].concat());
        assert_deltas_add_up(&folder, desc, ranks);
        let names = folder.list("out/published");
        assert_eq!(names.iter().filter(|it| it.ends_with(".delta")).count(), 7);
    }
}

#[test]
fn rows_that_change_without_a_gradient_are_published_too() {
    for change in ["optimizer.lazy=false", "optimizer.catch_up=true"] {
        let folder = Folder::with_periods(&[Good; 4]);
        let run = [
            "optimizer={ type = \"adam\", learning_rate = 0.05, weight_decay = 0.1 }",
            change,
            "follow.warmup_periods=9",
        ];
        folder.follow(&run).periods();
        let full = Folder::with_periods(&[Good; 4]);
        full.follow(&[&run[..], &["follow.publish.full_every=1"]].concat()).periods();
        assert!(
            weights_of(&folder, "out/published") == weights_of(&full, "out/published"),
            "{change}"
        );
    }
}

#[test]
fn smaller_rows_are_close_and_their_deltas_add_up_too() {
    let published = |changes: &[&str]| {
        let folder = Folder::with_periods(&[Good; 4]);
        folder.follow(changes).periods();
        folder
    };
    let exact = published(&[]).published_scores();
    for (rows, dtype, tolerance) in [("f16", "F16", 1e-3), ("int8", "I8", 1e-2)] {
        let rows = format!("follow.publish.precision={rows}");
        let (deltas, full) =
            (published(&[&rows]), published(&[&rows, "follow.publish.full_every=1"]));
        assert!(weights_of(&deltas, "out/published") == weights_of(&full, "out/published"));
        let errors = Vec::from_iter(
            deltas.published_scores().iter().zip(&exact).map(|(a, b)| (a - b).abs()),
        );
        assert!(errors.iter().all(|it| *it < tolerance) && errors.iter().any(|it| *it > 0.0));
        assert_says(
            deltas.spawn(&["inspect", "out/published"]).finish().printed(),
            &["version    4", dtype],
        );
    }
}

#[test]
fn it_prunes_itself_and_keeps_what_is_rolled_back_to() {
    let (folder, run) =
        (Folder::with_periods(&[Good; 3]), ["follow.publish={ keep = 2, full_every = 3 }"]);
    let rollback =
        |flags: &[&str]| folder.spawn(&[&["rollback", "out/published"], flags].concat()).finish();
    folder.follow(&run).periods();
    let predictor = Predictor::load(folder.path("out/published")).unwrap();
    assert_says(rollback(&[]).printed(), &["version 2 is current"]);
    assert_eq!(
        (predictor.refresh().unwrap(), predictor.refresh().unwrap(), predictor.version()),
        (true, false, Some(2))
    );
    let second = probe_scores(&predictor);

    (3..12).for_each(|period| folder.add_period(period, Good));
    assert_says(&folder.follow(&run).stderr, &["rolled back to version 2"]);
    let names = || folder.list("out/published").join(" ").replace("version-0000", "");
    assert_eq!(names(), "rollback.json 01.full 02.delta 10.full 11.delta 12.delta");
    assert!(!predictor.refresh().unwrap() && folder.published_scores() == second);
    rollback(&["--to", "5"]).fails(2, &["no version 5", "1, 2, 10, 11, 12"]);

    assert_says(rollback(&["--release"]).printed(), &["version 12 is current"]);
    assert!(predictor.refresh().unwrap() && probe_scores(&predictor) == folder.published_scores());
    (12..14).for_each(|period| folder.add_period(period, Good));
    folder.follow(&run).periods();
    assert_eq!(names(), "13.delta 13.full 14.delta");
    assert!(predictor.refresh().unwrap() && probe_scores(&predictor) == folder.published_scores());
    assert!(folder.list("out/checkpoints").len() <= 18);
    folder
        .spawn(&["inspect", "out/published/version-000013.full"])
        .finish()
        .fails(2, &["a part of a published folder"]);
}

#[test]
fn a_damaged_or_half_copied_version_is_passed_over() {
    let folder = Folder::with_periods(&[Good; 2]);
    folder.follow(&[]).periods();
    folder.copy("out/published", "copy");
    let (predictor, second) =
        (Predictor::load(folder.path("copy")).unwrap(), folder.published_scores());
    folder.add_period(2, Good);
    folder.follow(&[]).periods();
    let [from, to] = ["out/published", "copy"].map(|it| format!("{it}/version-000003.delta"));
    folder.copy(&from, &to);
    for name in folder.list(&from) {
        let file = format!("{to}/{name}");
        let cut = |whole: Vec<u8>| folder.write(&file, &whole[..whole.len() / 2]);
        let harms: [&dyn Fn(); 3] = [
            &|| folder.damage(&file),
            &|| drop(cut(fs::read(folder.path(&file)).unwrap())),
            &|| fs::remove_file(folder.path(&file)).unwrap(),
        ];
        for harm in harms {
            harm();
            assert!(!predictor.refresh().unwrap() && probe_scores(&predictor) == second, "{name}");
            let saved = SavedModel::open(folder.path("copy")).unwrap();
            assert!(saved.version() == Some(2) && saved.verify().is_err());
        }
        folder.copy(&format!("{from}/{name}"), &file);
    }
    assert!(predictor.refresh().unwrap() && probe_scores(&predictor) == folder.published_scores());

    // The trainer gets past the damage with a full version.
    folder.damage(&format!("{from}/weights.safetensors"));
    let outcome = folder.spawn(&["predict", "out/published", "logs/000"]).finish();
    assert_eq!(outcome.printed().lines().count(), ROWS);
    assert_says(&outcome.stderr, &["version 3 is not used", "checksum"]);
    folder.add_period(3, Good);
    folder.follow(&[]).periods();
    assert_eq!(SavedModel::open(folder.path("out/published")).unwrap().version(), Some(4));
    folder.damage("copy/version-000001.full/model.toml");
    folder
        .spawn(&["predict", "copy", "logs/000"])
        .finish()
        .fails(1, &["has no whole version", "model.toml"]);
}

#[test]
fn a_call_never_sees_two_versions() {
    let (folder, done) = (Folder::with_periods(&[Good]), AtomicBool::new(false));
    folder.follow(&[EVICTING]).periods();
    let predictor = Predictor::load(folder.path("out/published")).unwrap();
    let bits = |scores: Vec<f32>| Vec::from_iter(scores.into_iter().map(f32::to_bits));
    let mut versions = BTreeMap::from([(bits(folder.published_scores()), 1)]);
    (1..25).for_each(|period| folder.add_period(period, Good));
    let seen = std::thread::scope(|scope| {
        let score = || {
            Vec::from_iter(
                std::iter::repeat_with(|| bits(probe_scores(&predictor)))
                    .take_while(|_| !done.load(Ordering::Relaxed)),
            )
        };
        let callers = [scope.spawn(score), scope.spawn(score)];
        let outcome =
            MultiTrainer::builder(folder.follow_desc(&[EVICTING, "follow.warmup_periods=99"]))
                .follow(|period| {
                    versions.insert(bits(folder.published_scores()), period.version.unwrap());
                    predictor.refresh().map(drop)
                });
        done.store(true, Ordering::Relaxed);
        outcome.map(|()| callers.map(|caller| caller.join().unwrap())).unwrap()
    });
    for answers in seen {
        assert!(answers.iter().map(|answer| versions[answer]).is_sorted());
    }
}

#[test]
fn a_predictor_takes_a_replaced_model_unless_its_inputs_differ() {
    let folder = Folder::with_periods(&[Good; 2]);
    let train =
        |more: &[&str]| folder.train(&[&["trainer.overwrite=true"], more].concat()).report();
    train(&["dataset.files=logs/000"]);
    let predictor = Predictor::load(folder.path("out/model")).unwrap();
    let first = probe_scores(&predictor);
    train(&[]);
    assert!(
        predictor.refresh().unwrap()
            && !predictor.refresh().unwrap()
            && predictor.version().is_none()
    );
    let second = probe_scores(&predictor);
    train(&["model.layers.rest.inputs=[\"u\", \"t\"]"]);
    assert_says(&predictor.refresh().unwrap_err().to_string(), &["load a new Predictor"]);
    assert!(first != second && probe_scores(&predictor) == second);
}

/// Version 1 of the published folder, and of a checkpoint's periods. Never regenerate it.
#[test]
fn a_stored_run_is_read_and_goes_on() {
    let folder = Folder::new();
    folder.copy(repository("tests/fixtures/follow-v1/.").to_str().unwrap(), ".");
    let predicted =
        || folder.spawn(&["predict", "out/published", "logs/1"]).finish().printed().to_owned();
    let numbers =
        |text: String| Vec::from_iter(text.lines().map(|line| line.parse::<f32>().unwrap()));
    let (found, stored) = (numbers(predicted()), numbers(folder.read("scores")));
    assert!(found.len() == 4 && found.iter().zip(stored).all(|(a, b)| (a - b).abs() < 1e-6));
    let saved = SavedModel::open(folder.path("out/published")).unwrap();
    assert_eq!(
        Vec::from_iter(saved.rows("growing", &[1, 3, 5]).unwrap().iter().map(Option::is_some)),
        [false, true, false]
    );
    assert_eq!(follow::periods(folder.path("out")).unwrap()[2].version, Some(3));
    assert_eq!(folder.follow(&[]).report()["version"], 4);
}

#[test]
fn a_stored_rollback_and_request_still_hold() {
    let folder = Folder::new();
    folder.copy(repository("tests/fixtures/follow-v1-rollback/.").to_str().unwrap(), ".");
    let predictor = || Predictor::load(folder.path("out/published")).unwrap();
    let found = folder.spawn(&["predict", "out/published", "logs/1"]).finish();
    let stored = folder.read("scores");
    let number = |line: &str| line.parse::<f32>().unwrap();
    let pairs = Vec::from_iter(found.printed().lines().map(number).zip(stored.lines().map(number)));
    assert!(pairs.len() == 4 && pairs.iter().all(|(a, b)| (a - b).abs() < 1e-6), "{pairs:?}");
    folder.copy("logs/4", "logs/5");
    assert_eq!(folder.follow(&[]).periods(), "-4 5");
    assert_eq!(predictor().version(), Some(2));
    assert!(follow::release_rollback(folder.path("out/published")).unwrap());
    assert_eq!(predictor().version(), Some(4));
}
