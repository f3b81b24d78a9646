//! `eval.gate`: a model that evaluates badly is not saved.

use oxteam::*;

use crate::launchers::on_threads;
use crate::support::*;

const RUN: [&str; 7] = [
    "dataset.readers=1",
    "trainer.output=out",
    "trainer.overwrite=true",
    "trainer.epochs=4",
    "dump.epochs=all",
    "eval.files=[\"held.txt\"]",
    "eval.gate={ metric = \"auc\", min = 0.6 }",
];
const FLIPPED: &str = "dataset.files=flipped.txt";

/// A folder with a model that has passed, and that model's weights.
fn with_good_model() -> (Folder, Weights) {
    let folder = Folder::with_rows(1000);
    folder.write("held.txt", lines(1000..1300));
    let flip = |n| {
        let mut words: Vec<String> = line(n).split(' ').map(str::to_owned).collect();
        words[3] = u8::from(words[3] == "0").to_string();
        words.join(" ")
    };
    folder.write("flipped.txt", (0..1000).map(flip).collect::<String>());
    folder.train(&RUN).report();
    let weights = saved_weights(&folder.path("out/model"));
    (folder, weights)
}

#[test]
fn a_day_with_flipped_labels_fails_and_the_older_model_stays() {
    let (folder, good) = with_good_model();
    let is_unchanged = || saved_weights(&folder.path("out/model")) == good;
    for more in [&[][..], &["eval.patience=2", "eval.every_batches=20"], &["checkpoint={}"]] {
        let outcome = folder.train(&[&RUN[..], &[FLIPPED], more].concat());
        outcome.fails(1, &["eval.gate", "is below 0.6", "out/model is as it was"]);
        assert!(is_unchanged() && folder.is_dump_complete());
    }

    // The user accepts the model after all, and no row is trained on again.
    let lower = ["trainer.resume=true", "trainer.overwrite=false", "eval.gate.min=0"];
    let report = folder.train(&[&RUN[..], &[FLIPPED, "checkpoint={}"], &lower].concat()).report();
    assert!(!is_unchanged() && report["rows_used"] == 4000);
}

#[test]
fn a_model_that_cannot_be_judged_is_not_saved() {
    let (folder, good) = with_good_model();
    folder.write("held.txt", line(0));
    folder.train(&[&RUN[..], &[FLIPPED]].concat()).fails(1, &["auc is undefined"]);
    folder.write("held.txt", "no row\n");
    let outcome = folder.train(&[&RUN[..], &[FLIPPED, "trainer.epochs=1"]].concat());
    outcome.fails(1, &["the evaluation failed", "out/model is as it was"]);
    assert!(saved_weights(&folder.path("out/model")) == good);
}

#[test]
fn all_ranks_refuse_the_model() {
    let (folder, good) = with_good_model();
    let mut desc = folder.desc(&RUN);
    desc.trainer.output = Some(folder.path("out"));
    desc.dataset.files = vec![folder.path("flipped.txt")];
    desc.eval.as_mut().unwrap().files = vec![folder.path("held.txt")];
    let errors = on_threads(2, move |cluster| {
        let mut trainer = MultiTrainer::builder(desc.clone()).cluster(&cluster).build().unwrap();
        trainer.train().unwrap_err().to_string()
    });
    errors.iter().for_each(|error| assert_says(error, &["is below 0.6"]));
    assert!(saved_weights(&folder.path("out/model")) == good);
}

#[test]
fn each_bound_is_checked() {
    let (folder, _) = with_good_model();
    let train = |more: &[&str]| folder.train(&[&RUN[..], more].concat());
    let metric =
        r#"model.metrics=[{ name = "ratio", op = "calibration", inputs = ["pred", "click"] }]"#;
    train(&[metric, "eval.gate={ max = 0.69, calibration = [0.5, 2] }"]).report();
    train(&[metric, "eval.gate={ max = 0.01, calibration = [2, 3] }"])
        .fails(1, &["loss 0.", "is above 0.01, and ratio", "is below 2"]);
    for (change, saying) in [
        ("eval.gate={}", "needs bounds"),
        ("eval.gate={ min = 0.6 }", "floor under the loss"),
        ("eval.gate={ metric = \"auc\" }", "needs `min` or `max`"),
        ("eval.gate.metric=aucc", "did you mean `auc`"),
        ("eval.gate.max=0.5", "no more than `max`"),
        ("eval.gate.calibration=[0.8, 1.2]", "needs such a metric"),
        ("eval.files=[]", "needs eval.files or eval.holdout"),
    ] {
        train(&[change]).fails(2, &["eval.gate", saying]);
    }
}
