//! `oxteam tune` and `oxteam compare`.

use serde_json::Value;

use crate::support::*;

/// A config whose learning rate is far too low.
fn folder() -> Folder {
    let folder = Folder::with_rows(600);
    let model = CONFIG[..CONFIG.find("[dump]").unwrap()].replace("readers = 2", "readers = 1");
    let run = "trainer = { output = 'out', epochs = 3 }\neval.holdout = 0.3\n";
    folder.write("run.toml", run.to_owned() + &model.replace("rate = 0.1", "rate = 1e-5"));
    folder
}

fn tune(folder: &Folder, more: &[&str]) -> Outcome {
    folder.spawn(&[&["tune", "run.toml"], more].concat()).finish()
}

/// Without their times.
fn trials(folder: &Folder) -> Vec<Value> {
    let parse = |line| {
        let mut trial: Value = serde_json::from_str(line).unwrap();
        trial["seconds"].take();
        trial
    };
    folder.read("out/tune/trials.jsonl").lines().skip(1).map(parse).collect()
}

#[test]
fn a_search_stops_bad_trials_goes_on_after_a_kill_and_prints_a_config_that_repeats_its_best() {
    let space = "optimizer.learning_rate = { min = 1e-5, max = 0.3, log = true }\n'model.layers.hidden.units' = [4, 16]";
    let search = ["--space", "space.toml", "--metric", "auc", "--resume", "--trials"];
    let [straight, pieces] = [(); 2].map(|()| folder());
    for folder in [&straight, &pieces] {
        folder.write("space.toml", space);
    }
    let config = tune(&straight, &[&search[..], &["12"]].concat()).printed().to_owned();
    tune(&pieces, &[&search[..], &["7"]].concat()).printed();
    pieces.write("out/tune/trials.jsonl", pieces.read("out/tune/trials.jsonl") + "{\"numb");
    tune(&pieces, &[&search[..], &["12"]].concat()).printed();
    let all = trials(&straight);
    assert_eq!((all.len(), &all), (12, &trials(&pieces)));

    let is_stopped =
        |trial: &&Value| trial["ending"].as_str().is_some_and(|it| it.contains("behind"));
    assert!(all.iter().find(is_stopped).unwrap()["merits"].as_array().unwrap().len() < 3);
    let best = all.iter().filter_map(|trial| trial["score"][0].as_f64()).fold(0.0, f64::max);
    assert!(best > 0.75 && all[0]["score"][0].as_f64().unwrap() < 0.65, "{all:?}");
    let has_model =
        |number: &usize| straight.path(&format!("out/tune/trial-{number:03}/model")).exists();
    assert_eq!((1..=12).filter(has_model).count(), 3);
    assert!(!straight.list("out/tune/cache").is_empty());
    straight.write("best.toml", config);
    let report = straight.spawn(&["train", "best.toml", "--json"]).finish().report();
    assert!((report["eval"]["auc"].as_f64().unwrap() - best).abs() < 1e-12);

    tune(&straight, &[]).fails(2, &["an earlier search", "--resume"]);
    tune(&straight, &["--resume"]).fails(2, &["another config, space"]);
    let start = "--set=trainer.init_from=out/tune/trial-012";
    tune(&straight, &["--overwrite", start]).fails(2, &["among the trials"]);
    pieces.write("data.txt", lines(1..601));
    tune(&pieces, &[&search[..], &["13"]].concat()).fails(2, &["or data"]);
    tune(&straight, &["--overwrite", "--trials", "2"]).printed();
    assert!(trials(&straight).len() == 2 && !straight.path("out/tune/trial-012").exists());
}

#[test]
fn a_search_varies_a_presets_sizes_and_outlives_a_trial_that_fails() {
    let (folder, preset) = (folder(), ["--set", "model={preset='dnn'}", "--trials", "2"]);
    assert_says(tune(&folder, &preset).printed(), &["preset = \"dnn\""]);
    let keys =
        ["model.settings.hidden", "optimizer.overrides.vectors.l2_penalty", "trainer.epochs"];
    assert_says(&trials(&folder)[1]["settings"].to_string(), &keys);

    folder.write("space.toml", "optimizer = { type = ['sgd'], learning_rate = [1e30] }");
    let outcome = tune(&folder, &["--space", "space.toml", "--overwrite"]);
    assert_says(outcome.printed(), &["The best of 2 was trial 1"]);
    assert_says(&outcome.stderr, &["1 of the 2 trials have failed"]);
}

#[test]
fn a_search_that_cannot_work_is_refused() {
    let folder = folder();
    for (space, saying) in [
        ("optimizer.learning_rat = [1]", "did you mean `learning_rate`"),
        ("optimizer.learning_rate = [1, -1]", "0 or more"),
        ("optimizer.learning_rate = 1", "a list of values"),
        ("optimizer.learning_rate = { min = 0, max = 1, log = true }", "above 0"),
        ("optimizer.learning_rate = { min = 1, max = 2, lg = true }", "`log`"),
        ("eval.holdout = [0.1, 0.2]", "the same in all trials"),
        ("eval = [{ holdout = 0.5 }]", "the same in all trials"),
        ("dataset.files = ['other.txt']", "the same in all trials"),
        ("model.loss = ['logit']", "the same in all trials"),
        ("dump.file_num = [1, 2]", "no effect"),
        ("", "no key to vary"),
    ] {
        folder.write("space.toml", space);
        tune(&folder, &["--space", "space.toml"]).fails(2, &[saying]);
    }
    tune(&folder, &["--metric", "au"]).fails(2, &["`auc`"]);
    tune(&folder, &["--set", "eval.holdout=0"]).fails(2, &["held-out rows"]);
    assert!(!folder.path("out").exists());
    tune(&folder, &["--minutes", "1e-9"]).fails(1, &["more time"]);
    folder.write("data.txt", "1 r1 x\n");
    tune(&folder, &[]).fails(1, &["trial 1", "data.txt"]);
}

#[test]
fn compare_shows_what_differs_and_whether_an_auc_is_beyond_noise() {
    let (folder, good) = (folder(), "optimizer.learning_rate=0.3");
    let train = |name: &str, more: &[&str]| {
        folder.train(&[&[&format!("trainer.output={name}")[..]], more].concat()).report()
    };
    let first = train("a", &[good, "eval.patience=2", "trainer.epochs=30"]);
    let poor = train("<b>", &["model.layers.hidden.units=5"]);
    train("c", &["optimizer.learning_rate=0.30001", "eval.patience=2", "trainer.epochs=30"]);
    train("d", &[good, "eval.holdout=0.2"]);
    let compare = |more: &[&str]| folder.spawn(&[&["compare", "a", "<b>"], more].concat()).finish();

    let found = compare(&["c", "d", "--json"]).report();
    assert_ne!(first["best"], first["eval"]);
    let [shown, best, worse] =
        [&found["runs"][0]["result"]["metrics"], &first["best"], &poor["eval"]]
            .map(|metrics| metrics["auc"].as_f64().unwrap());
    let tests = &found["tests"];
    assert!((shown - best).abs() < 1e-12, "{found}");
    assert!((tests[0]["difference"].as_f64().unwrap() - (worse - best)).abs() < 1e-3, "{found}");
    assert_eq!([&tests[0]["beyond_noise"], &tests[1]["beyond_noise"]], [true, false]);
    assert_says(tests[2]["why_untested"].as_str().unwrap(), &["different held-out rows"]);
    assert_eq!(
        found["settings"]["model.layers.hidden.units"],
        serde_json::json!(["8", "5", "8", "8"])
    );
    assert_eq!(found["settings"].as_object().unwrap().len(), 5);

    let text = [
        "179 held-out rows",
        "optimizer.learning_rate",
        "auc of <b> against a: -0.",
        "beyond noise",
    ];
    assert_says(compare(&["--page", "both.html"]).printed(), &text);
    let page = folder.read("both.html");
    assert_says(&page, &["<polyline", "</i>&lt;b&gt;</span>", "auc of &lt;b&gt; against"]);

    compare(&["--page", "both.html"]).printed();
    compare(&["--page", "a/metrics.jsonl"]).fails(2, &["not a page"]);

    // Other rows with the same labels, and a pipeline.
    folder.write("other/data.txt", lines(0..600).replace(" r0", " s0"));
    train("e", &[good, "dataset.files=other/data.txt"]);
    train("f", &[good, "model.layers.hidden.device=cpu:1"]);
    let tests = compare(&["e", "f", "--json"]).report()["tests"].take();
    assert!(tests[1]["why_untested"].is_string() && tests[2]["margin"].is_f64(), "{tests}");

    folder.write("data.txt", lines(1000..1600));
    assert_says(compare(&[]).printed(), &["not tested", "its rows have changed"]);
    assert!(!compare(&["--no-test"]).printed().contains("against"));
    compare(&["none"]).fails(2, &["none has no training run"]);
}

/// Version 1 of `trials.jsonl`. Never regenerate it.
#[test]
fn a_stored_search_goes_on() {
    // The file holds its folder's path, which must be one that needs no escaping.
    let (folder, plain) = (Folder::new(), tempfile::tempdir().unwrap());
    let here = plain.path().canonicalize().unwrap().display().to_string();
    folder.copy(repository("tests/fixtures/tune-v1/.").to_str().unwrap(), &here);
    let [journal, config, space] =
        ["out/tune/trials.jsonl", "run.toml", "space.toml"].map(|name| format!("{here}/{name}"));
    let stored = folder.read(&journal).replace("/example", &here);
    let resume = || folder.spawn(&["tune", &config, "--space", &space, "--resume", "--trials=3"]);
    folder.write(&journal, stored.replace(r#""version":1"#, r#""version":2"#));
    resume().finish().fails(2, &["upgrade oxteam"]);
    folder.write(&journal, &stored);
    resume().finish().printed();
    assert_eq!(folder.read(&journal).strip_prefix(&stored).unwrap().lines().count(), 1);
}

#[test]
fn a_warning_that_every_trial_gives_is_shown_once() {
    let folder = folder();
    folder.write("space.toml", "optimizer.learning_rate = [0.1, 0.2]");
    let more = ["--space", "space.toml", "--trials=2", "--set=trainer.print_period=3"];
    let log = tune(&folder, &more).stderr;
    assert_eq!((log.matches("has no effect").count(), trials(&folder).len()), (1, 2), "{log}");
}
