//! Tables whose weights are kept in 16 bits.

use half::{bf16, f16};
use oxteam::*;

use crate::support::*;

fn table(keys: &str) -> String {
    format!("model.tables=[{{name='emb', dim=3, {keys}}}]")
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|float| f32::from_le_bytes(*float)).collect()
}

#[test]
fn they_train_as_well_and_repeat_at_any_worker_count_and_after_a_resume() {
    let folder = Folder::with_rows(2000);
    let train = |keys: &str, more: &[&str]| {
        let sync = ["trainer.worker=sync", "trainer.batches_per_step=2", "eval.files=data.txt"];
        let output = ["trainer.output=out", "trainer.overwrite=true", "trainer.epochs=2"];
        let report = folder.train(&[&[&*table(keys)], &sync[..], &output, more].concat()).report();
        (report["eval"]["loss"].as_f64().unwrap(), saved_weights(&folder.path("out/model")))
    };
    let (full_loss, _) = train("device='cpu'", &[]);
    for name in ["bf16", "f16"] {
        let round =
            |w| if name == "f16" { f16::from_f32(w).to_f32() } else { bf16::from_f32(w).to_f32() };
        let keys = format!("precision='{name}'");
        let (loss, weights) = train(&keys, &["dataset.readers=1"]);
        assert!(loss != full_loss && (loss - full_loss).abs() < 0.01, "{loss}, {full_loss}");
        assert!(floats(&weights["emb.values"]).iter().all(|w| round(*w) == *w));
        assert!(train(&keys, &["dataset.readers=3"]).1 == weights);
        assert!(train(&format!("{keys}, rows=50"), &[]).1["emb"] == weights["emb.values"]);
        train(&keys, &["trainer.epochs=1"]);
        assert!(train(&keys, &["trainer.resume=true", "trainer.overwrite=false"]).1 == weights);
    }
}

#[test]
fn every_optimizer_stays_close_to_full_precision() {
    let folder = Folder::with_rows(400);
    for optimizer in [
        "type='sgd', learning_rate=0.1",
        "type='rowwise_adagrad', learning_rate=0.05, initial_accumulator=0.1",
        "type='momentum', learning_rate=0.05, lazy=false, weight_decay=0.1",
        "type='adagrad', learning_rate=0.1, initial_accumulator=0.1, catch_up=true, weight_decay=0.5",
    ] {
        let rows = |keys: &str| {
            let (table, optimizer) = (table(keys), format!("optimizer={{{optimizer}}}"));
            let changes = [&table, &optimizer, "dataset.readers=1", "trainer.overwrite=true"];
            let mut trainer = MultiTrainer::new(folder.desc(&changes)).unwrap();
            trainer.train().unwrap();
            trainer.root_scope().get("emb").unwrap().floats().to_vec()
        };
        let (full, half) = (rows("device='cpu'"), rows("precision='f16'"));
        let is_close = full.iter().zip(&half).all(|(a, b)| (a - b).abs() < 1e-3);
        assert!(full.len() == half.len() && full != half && is_close, "{optimizer}");
    }
}

#[test]
fn steps_below_the_last_place_add_up() {
    let model = ModelDesc::new([
        LayerDesc::new("vec", "embedding", ["ids"]).with("table", "t"),
        LayerDesc::new("logit", "row_sum", ["vec"]),
        LayerDesc::new("loss", "sigmoid_cross_entropy", ["logit", "click"]),
    ]);
    let table = TableDesc::new("t", 64).precision(TablePrecision::Bf16);
    let dataset = DatasetDesc::new([SlotDesc::label("click"), SlotDesc::id("ids")]);
    let desc = TrainerDesc::new(dataset.batch_size(1).readers(1))
        .model(model.tables([table]).loss("loss"))
        .optimizer(OptimizerDesc::new(OptimizerType::Sgd, 2e-4));
    let rows = (0..1000).map(|_| Row::new().floats([0.0]).ids([7]));
    let mut trainer = MultiTrainer::builder(desc).rows(rows).build().unwrap();
    trainer.root_scope().set_rows("t", &[7], &[1.5; 64]).unwrap();
    trainer.train().unwrap();
    // The gradient is always 1, and the last place is 40 times the rate.
    let mean = trainer.root_scope().get("t").unwrap().floats().iter().sum::<f32>() / 64.0;
    assert!((mean - 1.3).abs() < 0.02, "{mean}");
}

#[test]
fn they_take_less_memory_and_f16_refuses_what_it_cannot_hold() {
    let folder = Folder::with_rows(10);
    let wide = "model.tables=[{name='emb', dim=1000, rows=1000, precision='f16'}]";
    let page = folder.spawn(&["check", "run.toml", "--set", wide]).finish();
    assert_says(page.printed(), &["6.0 MB"]);
    let trainer = MultiTrainer::new(folder.desc(&[&table("precision='f16'")])).unwrap();
    let error = trainer.root_scope().set_rows("emb", &[1], &[0.0, -7e4, 0.0]).unwrap_err();
    assert_says(&error.to_string(), &["table `emb`", "-70000", "bf16"]);
}
