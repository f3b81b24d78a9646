//! Starting from a model that had other slots.

use oxteam::*;

use crate::launchers::on_threads;
use crate::support::*;

const RUN: &str = r#"
trainer.overwrite = true
dump = { fields = ["pred"], path = "dump" }
[dataset]
files = ["rows.csv"]
format = "csv"
batch_size = 16
readers = 1
slots = [
  { name = "click", type = "label" },
  { name = "user", type = "category" }, { name = "city", type = "category" }, { name = "item", type = "category" },
  { name = "price", type = "float" }, { name = "age", type = "float" }, { name = "hour", type = "float" },
]
"#;
const OLD: &str = r#"model.settings.inputs=["user", "item", "price", "hour"]"#;
const MORE: &str = r#"model.settings.inputs=["item", "city", "user", "hour", "age", "price"]"#;
const FROM: &str = "trainer.init_from=old/model";

/// A folder in which this `[model]` has been trained with the `first` keys.
fn trained(model: &str, first: &[&str]) -> Folder {
    let (folder, mut rng) = (Folder::new(), fastrand::Rng::with_seed(1));
    let mut row = |_| {
        let [user, city, item] = [0; 3].map(|_| rng.u8(..9));
        let [price, age, hour] = [0; 3].map(|_| rng.f32());
        let click = u8::from(f32::from(item % 2) + price + age > 1.5);
        format!("{click},u{user},c{city},i{item},{price},{age},{hour}\n")
    };
    let rows: String = (0..400).map(&mut row).collect();
    folder.write("rows.csv", format!("click,user,city,item,price,age,hour\n{rows}"));
    folder.write("run.toml", format!("{RUN}[model]\n{model}"));
    folder.train(&[first, &["trainer.output=old"]].concat()).report();
    folder
}

fn scores(folder: &Folder, overrides: &[&str]) -> Vec<f32> {
    folder.infer(&[&[FROM], overrides].concat()).report();
    folder.dumped_floats("pred").concat()
}

fn are_close(found: &[f32], expected: &[f32]) -> bool {
    found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5)
}

#[test]
fn each_preset_scores_as_before_when_slots_are_added_and_moved() {
    let plain =
        ["lr", "fm", "dnn", "wide-deep", "deepfm", "dcnv2", "dlrm", "mmoe", "ple", "final-mlp"];
    let settings =
        [("dcnv2", "cross_rank = 3"), ("dnn", "normalize = true"), ("dnn", "batch_norm = true")];
    for (preset, setting) in plain.map(|preset| (preset, "")).into_iter().chain(settings) {
        let folder =
            trained(&format!("preset = \"{preset}\"\n[model.settings]\n{setting}"), &[OLD]);
        let before = scores(&folder, &[OLD]);
        assert!(are_close(&scores(&folder, &[MORE]), &before), "{preset} {setting}");

        // In training, a new slot's ids have random vectors from the start.
        let outcome = folder.train(&[FROM, MORE]);
        outcome.report();
        assert_says(&outcome.stderr, &["new, and at zero weight: age"]);
        assert!(!outcome.stderr.contains("another definition"), "{}", outcome.stderr);
        if !preset.ends_with("fm") && setting != "batch_norm = true" {
            let first = &folder.dumped_floats("pred").concat()[..16];
            assert!(are_close(first, &before[..16]), "{preset} {setting}");
        }
    }
}

#[test]
fn a_removed_slot_counts_as_zeros_and_a_new_one_is_learnt() {
    let folder = trained("preset = \"dcnv2\"", &[OLD]);
    let fewer = r#"model.settings.inputs=["user", "item", "hour"]"#;
    let zeros = scores(&folder, &[OLD, "dataset.slots.price.scale=0"]);
    assert!(are_close(&scores(&folder, &[fewer]), &zeros));
    assert!(!are_close(&scores(&folder, &[OLD]), &zeros));
    assert_says(&folder.infer(&[FROM, fewer]).stderr, &["hidden1.w", "dropped: price"]);

    let loss = |inputs: &str| {
        let report = folder.train(&[FROM, inputs, "trainer.epochs=10"]).report();
        report["train"]["loss"].as_f64().unwrap()
    };
    assert!(loss(MORE) < 0.8 * loss(OLD));
}

#[test]
fn a_slot_in_the_place_of_another_keeps_its_weights_with_a_warning() {
    let folder = trained("preset = \"dnn\"", &[OLD]);
    let renamed = [
        "dataset.slots.price.column=price",
        "dataset.slots.price.name=cost",
        r#"model.settings.inputs=["user", "item", "cost", "hour"]"#,
    ];
    assert!(are_close(&scores(&folder, &renamed), &scores(&folder, &[OLD])));
    assert_says(&folder.infer(&[&[FROM], &renamed[..]].concat()).stderr, &["cost took over"]);
    folder
        .infer(&[FROM, MORE, "model.settings.hidden=[9, 32]"])
        .fails(2, &["`hidden1.w` has shape"]);
}

/// While the new slots are zeros, training goes on as if they were not there.
#[test]
fn the_optimizers_state_follows_its_weights_on_ranks() {
    let layers = r#"
loss = "loss"
layers = [
  { name = "features", op = "concat", inputs = ["price", "hour"] },
  { name = "hidden", op = "linear", inputs = ["features"], units = 4, activation = "tanh" },
  { name = "pred", op = "linear", inputs = ["hidden"], units = 1 },
  { name = "loss", op = "mse", inputs = ["pred", "click"] },
]
[optimizer]
type = "adam"
learning_rate = 0.01
[checkpoint]
"#;
    let folder = trained(layers, &[]);
    let weights = |inputs: &str| {
        let inputs = format!("model.layers.features.inputs={inputs}");
        let mut desc = folder.desc(&[&inputs, "dataset.slots.age.scale=0"]);
        desc.trainer.init_from = Some(folder.path("old/checkpoints"));
        (desc.dump, desc.checkpoint) = (None, None);
        let mut ranks = on_threads(2, move |cluster| {
            let mut trainer =
                MultiTrainer::builder(desc.clone()).cluster(&cluster).build().unwrap();
            trainer.train().unwrap();
            trainer.root_scope().get("hidden.w").unwrap().floats().to_vec()
        });
        ranks.remove(1)
    };
    let (same, changed) = (weights(r#"["price", "hour"]"#), weights(r#"["hour", "age", "price"]"#));
    assert!(are_close(&changed, &[&same[4..], &[0.0; 4], &same[..4]].concat()));
}
