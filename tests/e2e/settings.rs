//! A setting takes effect or is reported, and a run records the settings that it had.

use oxteam::*;

use crate::support::*;

const COUNTED: &str = r#"model.tables=[{ name = "emb", dim = 3, min_count = 2 }]"#;

fn with_preset() -> Folder {
    let folder = Folder::with_rows(400);
    let dataset = CONFIG.split_once("[model]").unwrap().0.replace("readers = 2", "readers = 1");
    folder.write("run.toml", dataset + "[model]\npreset = \"dnn\"\n[trainer]\noutput = \"out\"\n");
    folder
}

#[test]
fn a_key_that_does_nothing_is_named() {
    let folder = Folder::with_rows(100);
    let cases: [(&[&str], &str, &str); 16] = [
        (&[COUNTED], "optimizer.lazy=false", "optimizer.lazy on `emb`"),
        (&["eval.files=data.txt"], "eval.holdout=0.3", "eval.holdout"),
        (&[], "optimizer.decay_to=0.5", "optimizer.decay_to"),
        (&[], "optimizer.beta1=0.5", "optimizer.beta1"),
        (
            &["optimizer.clip_norm=1"],
            "optimizer.overrides.emb.clip_norm=1",
            "overrides.emb.clip_norm",
        ),
        (&[], "optimizer.overrides.emb.l1=5", "overrides.emb.l1"),
        (&["optimizer.type=ftrl"], "optimizer.warmup_steps=5", "optimizer.warmup_steps"),
        (&["optimizer.type=ftrl"], "optimizer.weight_decay=0.1", "optimizer.weight_decay"),
        (&["optimizer.type=ftrl"], "optimizer.l2_penalty=0.1", "optimizer.l2_penalty"),
        (&[], "dataset.header=false", "dataset.header"),
        (&["trainer.device=cpu"], "trainer.nccl=false", "trainer.nccl"),
        (&[], "dump.decimals=2", "dump.decimals"),
        (&[], "dataset.shuffle_buffer=10", "dataset.shuffle_buffer"),
        (&[], "dataset.rejects=bad.tsv", "dataset.rejects"),
        (&[], "dataset.pipe_timeout=3", "dataset.pipe_timeout"),
        (&[], "trainer.print_period=3", "trainer.print_period"),
    ];
    for (base, change, key) in cases {
        assert!(!folder.train(base).stderr.contains("no effect"), "{base:?}");
        let outcome = folder.train(&[base, &[change]].concat());
        assert_eq!(outcome.code, Some(0));
        assert_says(&outcome.stderr, &[&format!("{key} has no effect")]);
    }
    let used = ["optimizer.l1=1", "optimizer.overrides.emb.type=ftrl", "optimizer.lazy=false"];
    assert!(!folder.train(&used).stderr.contains("no effect"));
    let preset = with_preset().train(&["model.settings.experts=2", "model.settings.dim=2"]);
    assert_eq!(preset.stderr.matches("no effect").count(), 1);
    assert_says(&preset.stderr, &["model.settings.experts has no effect"]);
    let table = r#"model.tables=[{ name = "vectors", dim = 4 }]"#;
    let no_floats = r#"model.settings.inputs=["items"]"#;
    for (base, used, ignored) in
        [(table, "dim=4", "dim=2"), (no_floats, "normalize=false", "normalize=true")]
    {
        let log = |key| with_preset().train(&[base, &format!("model.settings.{key}")]).stderr;
        assert!(!log(used).contains("no effect"), "{used}");
        let key = ignored.split_once('=').unwrap().0;
        assert_says(&log(ignored), &[&format!("model.settings.{key} has no effect")]);
    }
    // `classes` alone makes the task multiclass, and one loss has no weight.
    let one_label = ["model.settings.classes=2", "model.settings.loss_weights=[2]"];
    let preset = with_preset().train(&one_label);
    assert_eq!(preset.stderr.matches("no effect").count(), 1, "{}", preset.stderr);
    assert_says(&preset.stderr, &["model.settings.loss_weights has no effect"]);
}

#[test]
fn a_tilde_in_a_path_that_is_written_is_named() {
    let folder = Folder::with_rows(100);
    assert!(!folder.train(&["dump.path=a~/b"]).stderr.contains("`~`"));
    for key in ["trainer.output", "dataset.cache", "dump.path"] {
        let outcome = folder.train(&[&format!("{key}=~/{key}")]);
        assert_says(&outcome.stderr, &[&format!("{key} is in a folder named `~`")]);
    }
}

#[test]
fn an_error_does_not_show_the_password_in_an_endpoint() {
    let outcome = Folder::with_rows(1).train(&["storage.s3_endpoint=http://me:secret@localhost"]);
    outcome.fails(2, &["s3_endpoint", "no user, password or query"]);
    assert!(!outcome.stderr.contains("secret"), "{}", outcome.stderr);
}

#[test]
fn a_model_that_cannot_be_what_was_meant_is_named() {
    let folder = Folder::with_rows(100);
    for (change, saying) in [
        ("model.layers.pred.op=softmax", "layer `pred` is always 1"),
        ("model.layers.loss.inputs[0]=pred", "has been through `sigmoid` already"),
        ("model.layers.logit.activation=relu", "no prediction can be below 0.5"),
        ("model.layers.features.inputs[1]=click", "which itself reads `click`"),
        (r#"model.metrics=[{name="m",op="log_loss",inputs=["logit","click"]}]"#, "holds logits"),
    ] {
        assert_says(&folder.train(&[change]).stderr, &[saying]);
    }
    let tiny = with_preset().train(&["model.settings.batch_norm=true", "dataset.batch_size=15"]);
    assert_says(&tiny.stderr, &["`hidden1_normal` takes its means and variances from only 15"]);
}

#[test]
fn single_keys_change_a_presets_optimizer() {
    let folder = with_preset();
    let optimizer =
        |overrides: &[&str]| folder.desc(overrides).expanded().unwrap().optimizer.unwrap();
    let usual = optimizer(&[]);
    assert_eq!(optimizer(&["optimizer.learning_rate=0.02"]), usual);
    assert_eq!(optimizer(&["optimizer.clip_value=2"]), usual.clone().clip_value(2.0));
    let halved = optimizer(&["optimizer.learning_rate=0.01"]);
    let vectors = serde_json::to_value(&halved.overrides["vectors"]).unwrap();
    assert_eq!((halved.learning_rate, &vectors["learning_rate"]), (0.01, &0.015.into()));
    // With both of its required keys, the section stands alone.
    let alone = optimizer(&["optimizer.type=sgd", "optimizer.learning_rate=1"]);
    assert_eq!(alone, OptimizerDesc::new(OptimizerType::Sgd, 1.0));
    let adam = folder.train(&["optimizer.type=adam"]);
    assert_eq!((adam.code, adam.stderr.contains("no effect")), (Some(0), false));
    folder.train(&["optimizer.learning_rate=fast"]).fails(2, &["optimizer.learning_rate"]);
}

#[test]
fn the_resolved_config_repeats_the_run_and_replaces_no_file_of_the_users() {
    let folder = with_preset();
    let changes = ["optimizer.learning_rate=0.01", "eval.holdout=0.2", "trainer.epochs=3"];
    let _ = folder.train(&changes).report();
    let resolved = folder.read("out/config.toml");
    assert_says(&resolved, &["the preset \"dnn\"", "learning_rate = 0.01\n", "op = \"embedding\""]);
    assert_says(
        &folder.read("out/report.html"),
        &["learning_rate = 0.01\n", "<circle class=\"best\""],
    );
    let _ = folder.start("train", "out/config.toml", &["trainer.output=again"]).finish().report();
    assert_eq!(
        saved_weights(&folder.path("again/model")),
        saved_weights(&folder.path("out/model"))
    );

    let _ = folder.infer(&[]).report();
    assert_eq!(folder.read("out/config.toml"), resolved);
    let own = folder.write("own/config.toml", folder.read("run.toml"));
    let _ = folder.train(&["trainer.output=own"]).report();
    assert_eq!(std::fs::read_to_string(own).unwrap(), folder.read("run.toml"));
    assert_says(&folder.read("own/config.resolved.toml"), &["[optimizer]"]);
}

#[test]
fn infer_leaves_out_the_gradients_that_a_training_config_dumps() {
    let folder = Folder::with_rows(20);
    let changes = ["trainer.output=out", r#"dump.fields=["pred","hidden@GRAD"]"#];
    let _ = folder.train(&changes).report();
    let outcome = folder.infer(&changes);
    assert_eq!(outcome.report()["dump_lines"], 20);
    assert_says(&outcome.stderr, &["leaves out hidden@GRAD"]);
    assert!(folder.dump().iter().all(|line| line.contains("pred:") && !line.contains("GRAD")));
}

#[test]
fn paths_are_short_and_metrics_keep_the_models_order() {
    let folder = Folder::with_rows(100);
    let metrics = r#"metrics = [{ name = "z", op = "mae", inputs = ["pred", "click"] }, {"#;
    let config = CONFIG.replace("data.txt", "../data.txt").replace("metrics = [{", metrics);
    let more = "[trainer]\noutput = \"../out\"\n[eval]\nholdout = 0.3\npatience = 1\n";
    folder.write("configs/run.toml", config + more);
    let outcome = folder.spawn(&["train", "configs/run.toml"]).finish();
    assert_says(outcome.printed(), &["model  out/model\n"]);
    let history = folder.read("out/metrics.jsonl").replace('"', " ");
    let lines = outcome.stdout.lines().chain(history.lines()).filter(|line| line.contains("auc"));
    let is_ordered = |line: &str| ["loss ", " z ", " auc "].map(|name| line.find(name)).is_sorted();
    assert!(lines.clone().count() > 4 && lines.clone().all(is_ordered), "{outcome:?}{history}");
    assert_says(&folder.read("out/report.html"), &["<th>loss</th><th>z</th><th>auc</th>"]);

    // Through a link, `..` leads elsewhere.
    std::os::unix::fs::symlink("../configs", folder.write("far/x", "").with_file_name("link"))
        .unwrap();
    let desc = TrainerDesc::from_file(folder.path("far/link/run.toml")).unwrap();
    assert!(desc.dataset.files[0].exists());
}
