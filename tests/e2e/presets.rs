//! Known models against PyTorch, metrics against scikit-learn, and the commands around them.

use oxteam::*;
use serde_json::{Value, from_value};

use crate::launchers::on_threads;
use crate::support::*;

#[track_caller]
fn assert_near(found: &[f32], expected: &Value, what: &str) {
    let expected: Vec<f32> = from_value(expected.clone()).unwrap();
    assert_eq!(found.len(), expected.len(), "{what}");
    assert!(
        found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5),
        "{what}: {found:?} against {expected:?}"
    );
}

/// Trains on one batch, with the ids below `ids` in every table.
fn assert_as_pytorch(desc: TrainerDesc, case: &Value, worker: &str, ids: u64) {
    // With this optimizer, the change of a weight is its gradient.
    let desc = desc
        .optimizer(OptimizerDesc::new(OptimizerType::Sgd, 1.0))
        .trainer(TrainerOptions::default().device(device()).worker(worker));
    let ids = Vec::from_iter(0..ids);
    let mut trainer = MultiTrainer::new(desc).unwrap();
    let (weights, is_table) =
        (case["weights"].as_object().unwrap(), |name: &str| !name.contains('.'));
    assert_eq!(trainer.root_scope().names().count(), weights.len(), "{}", case["preset"]);
    for (name, values) in weights {
        let (root, values) =
            (trainer.root_scope(), from_value::<Vec<f32>>(values.clone()).unwrap());
        if is_table(name) { root.set_rows(name, &ids, &values) } else { root.set(name, &values) }
            .unwrap();
    }
    let loss = trainer.train().unwrap().train.loss.unwrap();
    assert!((loss - case["loss"].as_f64().unwrap()).abs() < 1e-5, "{}", case["preset"]);
    let what = |name: &str| format!("{name} of {}", case["preset"]);
    for (name, expected) in case["outputs"].as_object().unwrap() {
        assert_near(
            trainer.worker_scope(0).unwrap().get(name).unwrap().floats(),
            expected,
            &what(name),
        );
    }
    for (name, before) in weights {
        let (before, after) = (
            from_value::<Vec<f32>>(before.clone()).unwrap(),
            trainer.root_scope().get(name).unwrap(),
        );
        let gradient: Vec<f32> =
            before.iter().zip(after.floats()).map(|(before, after)| before - after).collect();
        assert_near(&gradient, &case["gradients"][name], &what(name));
    }
}

#[test]
fn each_preset_has_the_outputs_and_gradients_of_pytorch() {
    let (folder, fixture) = (Folder::new(), fixture("presets.json"));
    let slots = [
        SlotDesc::label("click"),
        SlotDesc::float("amount"),
        SlotDesc::id("kind").width(1),
        SlotDesc::float("dense").width(2),
        SlotDesc::id("user"),
        SlotDesc::id("item"),
        SlotDesc::id("past"),
    ];
    let dataset =
        DatasetDesc::new(slots).files([folder.write("rows", text_of(&fixture["rows"]))]).readers(1);
    let cases = fixture["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 16);
    for (case, worker) in
        cases.iter().flat_map(|case| ["hogwild", "sync"].map(|worker| (case, worker)))
    {
        let model = ModelDesc::default()
            .preset(from_value(case["preset"].clone()).unwrap())
            .settings(from_value(case["settings"].clone()).unwrap());
        assert_as_pytorch(TrainerDesc::new(dataset.clone()).model(model), case, worker, 9);
    }
}

#[test]
fn each_op_and_preset_over_histories_has_the_outputs_and_gradients_of_pytorch() {
    let (folder, fixture) = (Folder::new(), fixture("sequences.json"));
    folder.write("log.csv", text_of(&fixture["rows"]));
    let dataset = r#"
[dataset]
files = ["log.csv"]
format = "csv"
readers = 1
slots = [
  { name = "item", type = "id", width = 1 }, { name = "genre", type = "id" }, { name = "price", type = "float" },
  { name = "age", type = "id" }, { name = "click", type = "label" },
]
[dataset.history]
user = "user"
item = "item"
time = "ts"
item_features = ["genre", "price"]
"#;
    let cases = fixture["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 8);
    for case in cases {
        folder.write("run.toml", format!("{dataset}{}", case["config"].as_str().unwrap()));
        ["hogwild", "sync"]
            .iter()
            .for_each(|worker| assert_as_pytorch(folder.desc(&[]), case, worker, 16));
    }
}

#[test]
fn metrics_equal_those_of_scikit_learn_on_any_workers_and_ranks() {
    let (folder, fixture) = (Folder::new(), fixture("metrics.json"));
    let expected = fixture["expected"].as_object().unwrap().clone();
    let metric = |name: &String| {
        let label = if ["mae", "rmse"].contains(&name.as_str()) { "amount" } else { "click" };
        let inputs = ["score", label].into_iter().chain((name == "gauc").then_some("user"));
        MetricDesc::new(name, from_value(name.as_str().into()).unwrap(), inputs)
    };
    let slots = [
        SlotDesc::float("score"),
        SlotDesc::label("click"),
        SlotDesc::float("amount"),
        SlotDesc::id("user"),
    ];
    let dataset = DatasetDesc::new(slots)
        .files([folder.write("rows", text_of(&fixture["rows"]))])
        .batch_size(7);
    let desc = TrainerDesc::new(dataset.readers(3))
        .model(ModelDesc::default().metrics(expected.keys().map(metric)))
        .trainer(TrainerOptions::default().device(device()));
    for ranks in [1, 2] {
        let desc = desc.clone();
        let report = on_threads(ranks, move |cluster| {
            MultiTrainer::builder(desc.clone()).cluster(&cluster).build()?.infer()
        });
        for (name, value) in &expected {
            let found = report[0].as_ref().unwrap().train.get(name).unwrap();
            assert!(
                (found - value.as_f64().unwrap()).abs() < 1e-12,
                "{name}: {found} against {value}"
            );
        }
    }
}

/// The data of [`CONFIG`], with a second slot of ids, under a preset.
fn folder_with(model: &str) -> Folder {
    let folder = Folder::new();
    let row = |n: usize| format!("{} 1 {}\n", line(n).trim_end(), n % 7);
    folder.write("data.txt", (0..3000).map(row).collect::<String>());
    let dataset = CONFIG[..CONFIG.find("[model]").unwrap()]
        .replace("\"id\" },", "\"id\" }, { name = 'pred', type = 'id' },");
    folder
        .write("run.toml", format!("trainer.output = 'out'\neval.holdout = 0.2\n{dataset}{model}"));
    folder
}

#[test]
fn a_low_rank_gives_cross_layers_two_thin_matrices() {
    let folder = folder_with("[model]\npreset = 'dcnv2'\nsettings.cross_rank = 3");
    assert!(folder.train(&["dataset.readers=1"]).report()["eval"]["auc"].as_f64().unwrap() > 0.7);
    let weights = saved_weights(&folder.path("out/model"));
    let bytes = ["cross2.v", "cross2.w", "cross2.b"].map(|name| weights[name].len());
    assert_eq!(bytes[..2], [3 * bytes[2]; 2]);
}

#[test]
fn a_preset_prints_as_layers_that_train_and_serve_the_same_model() {
    let settings =
        "[model.settings]\nhistory = 'items'\ntarget = 'pred'\ndropout = 0.1\nnormalize = true";
    let presets = ["lr", "fm", "dnn", "wide-deep", "deepfm", "dcnv2", "dlrm", "din", "mmoe"];
    for preset in presets.into_iter().chain(["final-mlp", "ple"]) {
        let settings = format!("{settings}\nbatch_norm = {}", preset == "final-mlp");
        let (folder, one) = (
            folder_with(&format!("[model]\npreset = '{preset}'\n{settings}")),
            ["dataset.readers=1"],
        );
        let report = folder.train(&one).report();
        assert!(report["eval"]["auc"].as_f64().unwrap() > 0.7, "{preset}: {report}");
        assert_eq!(
            folder.spawn(&["predict", "out/model", "data.txt"]).finish().printed().lines().count(),
            3000
        );
        assert_eq!(folder.infer(&one).report()["rows_used"], 3000);

        let layers = folder.spawn(&["check", "run.toml", "--expand"]).finish().printed().to_owned();
        assert_says(
            &layers,
            &[
                "\n  { name = \"pred_\", op = \"sigmoid\", inputs = [\"logit\"] },\n",
                "[optimizer]\ntype =",
            ],
        );
        let written_out = folder_with(&layers);
        assert_eq!(written_out.train(&one).report()["eval"], report["eval"], "{preset}");
    }
}

#[test]
fn a_preset_takes_tables_and_metrics_of_its_own_and_refuses_what_it_cannot_be() {
    let own = "tables = [{ name = 'vectors', dim = 5, min_count = 3 }]\nmetrics = [{ name = 'g', op = 'gauc', inputs = ['pred_', 'click', 'pred'] }]";
    let folder = folder_with(&format!("[model]\npreset = 'deepfm'\n{own}"));
    let report = folder.train(&[]).report();
    assert!(
        report["eval"]["g"].as_f64().unwrap() > 0.7 && report["eval"]["auc"].is_f64(),
        "{report}"
    );
    let refusals: [(&[&str], &[&str]); 9] = [
        (
            &["model.preset=final-mlp", "model.settings.fusion_heads=5"],
            &["fusion_heads", "32 units"],
        ),
        (
            &["model.preset=final-mlp", "model.settings.first_gate=item"],
            &["first_gate[0]", "`items`"],
        ),
        (&["model.preset=deep-fm"], &["did you mean `deepfm`"]),
        (&["model.preset=din"], &["model.settings.history", "slot of past items"]),
        (&["model.settings.inputs=['item']"], &["model.settings.inputs[0]", "`items`"]),
        (&["model.settings.inputs=['items']"], &["two slots", "`lr` or `dnn`"]),
        (&["model.settings.labels=['click', 'click']"], &["only `mmoe`"]),
        (&["model.settings.tasks=['multiclass']"], &["`classes`"]),
        (&["model.settings.hidden=[0]"], &["model.settings.hidden"]),
    ];
    for (change, saying) in refusals {
        folder.train(change).fails(2, saying);
    }
    Folder::with_rows(9).train(&["model.settings.dim=4"]).fails(2, &["model.preset"]);
}

#[test]
fn init_writes_a_preset_for_each_kind_of_label() {
    let folder = Folder::new();
    let row = |n: usize| {
        format!("c{},k{},{},{},{}.5\n", n % 6, n % 5, n % 2, n % 3, 100 + n % 6 * 10 + n % 50 / 25)
    };
    folder.write(
        "rows.csv",
        "a,b,click,class,price\n".to_owned() + &(0..3000).map(row).collect::<String>(),
    );
    for (label, preset, metric, range) in [
        ("click", "dlrm", "auc", 0.99..=1.0),
        ("class", "dnn", "accuracy", 0.99..=1.0),
        ("price", "deepfm", "rmse", 0.0..=3.0),
    ] {
        let config =
            folder.spawn(&["init", "rows.csv", "--label", label, "--model", preset]).finish();
        assert_says(config.printed(), &[&format!("preset = \"{preset}\"")]);
        folder.write("run.toml", config.printed());
        let report = folder.train(&["trainer.overwrite=true"]).report();
        assert!(range.contains(&report["eval"][metric].as_f64().unwrap()), "{report}");
    }
    folder
        .spawn(&["init", "rows.csv", "--label", "click", "--model", "din"])
        .finish()
        .fails(2, &["model.settings.history"]);
}

#[test]
fn importance_finds_the_slot_that_decides_the_label() {
    let folder = folder_with("[model]\npreset = 'dnn'");
    let importance =
        |more: &[&str]| folder.spawn(&[&["importance", "run.toml"], more].concat()).finish();
    importance(&[]).fails(2, &["no weights"]);
    let trained = folder.train(&["trainer.device=cpu"]).report();
    for (rows, count) in [("eval.holdout=0.2", 600), ("eval.holdout=0", 3000)] {
        let found = importance(&["--json", "--set", rows]).report();
        let slots = found["slots"].as_array().unwrap();
        assert_eq!((slots.len(), &slots[0]["slot"]), (3, &"items".into()));
        assert!(found["intact"]["rows"].as_u64().unwrap().abs_diff(count) < 5, "{found}");
        let loss = |scores: &Value| {
            scores["auc"].as_f64().unwrap() - found["intact"]["auc"].as_f64().unwrap()
        };
        assert!(
            loss(&slots[0]["shuffled"]) < -0.2 && loss(&slots[2]["shuffled"]).abs() < 0.02,
            "{found}"
        );
        assert!(count != 600 || found["intact"]["auc"] == trained["eval"]["auc"]);
    }
    assert_says(importance(&["--slots", "dense"]).printed(), &["(intact)", "\ndense "]);
    importance(&["--slots", "dense,item"]).fails(2, &["`items`"]);
}
