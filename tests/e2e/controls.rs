//! Optimizers for each parameter, schedules, clipping, and the ops and sampling that depend on training.

use std::sync::{Arc, Mutex};

use oxteam::*;

use crate::launchers::on_threads;
use crate::support::*;

/// The weights after a step on each of the inputs, which are then the gradients of `dense.w` and of row 7 of `t`.
fn weights_after(optimizer: OptimizerDesc, inputs: &[[f32; 2]]) -> [Vec<f32>; 2] {
    let model = ModelDesc::new([
        LayerDesc::new("row", "embedding", ["id"]).with("table", "t"),
        LayerDesc::new("products", "mul", ["row", "x"]),
        LayerDesc::new("sparse", "row_sum", ["products"]),
        LayerDesc::new("dense", "linear", ["x"]).with("units", 1).with("bias", false),
        LayerDesc::new("loss", "add", ["sparse", "dense"]),
    ]);
    let dataset = DatasetDesc::new([SlotDesc::id("id"), SlotDesc::float("x").width(2)])
        .batch_size(1)
        .readers(1);
    let desc = TrainerDesc::new(dataset)
        .model(model.tables([TableDesc::new("t", 2)]).loss("loss"))
        .optimizer(optimizer);
    let [hogwild, sync] = ["hogwild", "sync"].map(|worker| {
        let desc = desc.clone().trainer(TrainerOptions::default().device(device()).worker(worker));
        let mut trainer = MultiTrainer::builder(desc)
            .rows(inputs.iter().map(|x| Row::new().ids([7]).floats(*x)))
            .build()
            .unwrap();
        let root = trainer.root_scope();
        root.set_rows("t", &[7], &[1.0; 2]).and_then(|()| root.set("dense.w", &[1.0; 2])).unwrap();
        trainer.train().unwrap();
        ["t", "dense.w"].map(|name| trainer.root_scope().get(name).unwrap().floats().to_vec())
    });
    assert_eq!(hogwild, sync);
    sync
}

#[track_caller]
fn assert_weights(optimizer: OptimizerDesc, inputs: &[[f32; 2]], expected: [[f32; 2]; 2]) {
    let found = weights_after(optimizer, inputs).concat();
    assert!(
        found.iter().zip(expected.as_flattened()).all(|(a, b)| (a - b).abs() < 1e-5),
        "{found:?}"
    );
}

fn sgd() -> OptimizerDesc {
    OptimizerDesc::new(OptimizerType::Sgd, 0.1)
}

#[test]
fn decay_clipping_and_row_wise_adagrad_follow_their_formulas() {
    let once = [[3.0, -4.0]];
    assert_weights(sgd().weight_decay(2.0), &once, [[0.5, 1.2]; 2]);
    assert_weights(sgd().l2_penalty(2.0).clip_value(3.5), &once, [[0.5, 1.15]; 2]);
    assert_weights(sgd().clip_value(3.5), &once, [[0.7, 1.35]; 2]);
    assert_weights(sgd().clip_norm(1.0), &once, [[0.7, 1.4], [0.94, 1.08]]);
    assert_weights(sgd().clip_norm(5.5), &once, [[0.7, 1.4]; 2]);
    // The table's gradient and the layer's are each 5 long.
    assert_weights(sgd().clip_global_norm(2f64.sqrt()), &once, [[0.94, 1.08]; 2]);
    assert_weights(sgd().clip_global_norm(7.1), &once, [[0.7, 1.4]; 2]);
    // A row's accumulator takes the mean of its squares; a layer has one for each weight.
    let by_row = OptimizerDesc::new(OptimizerType::RowwiseAdagrad, 0.1).initial_accumulator(3.5);
    let each = [1.0 - 0.3 / 12.5f32.sqrt(), 1.0 + 0.4 / 19.5f32.sqrt()];
    let expected = [[1.0 - 0.3 / 4.0, 1.0 + 0.4 / 4.0], each];
    assert_weights(by_row.clone(), &once, expected);
    assert_weights(by_row.l2_penalty(2.0), &[[1.0, -6.0]], expected);
}

#[test]
fn the_rate_warms_up_and_decays() {
    let falling =
        |schedule| sgd().warmup_steps(2).schedule(schedule).decay_steps(3).decay_to(0.125);
    for (optimizer, shares) in [
        (sgd().warmup_steps(4), [0.25, 0.5, 0.75, 1.0, 1.0, 1.0, 1.0]),
        (falling(Schedule::Linear), [0.5, 1.0, 1.0, 17.0 / 24.0, 10.0 / 24.0, 0.125, 0.125]),
        (falling(Schedule::Cosine), [0.5, 1.0, 1.0, 0.781_25, 0.343_75, 0.125, 0.125]),
        (falling(Schedule::Exponential), [0.5, 1.0, 1.0, 0.5, 0.25, 0.125, 0.0625]),
    ] {
        for (step, share) in shares.into_iter().enumerate() {
            let mut inputs = vec![[0.0; 2]; step];
            inputs.push([1.0, 0.0]);
            assert_weights(optimizer.clone(), &inputs, [[1.0 - 0.1 * share, 1.0]; 2]);
        }
    }
}

#[test]
fn each_table_and_layer_can_have_its_own_optimizer_or_none() {
    let (twice, keys) = ([[1.0, 2.0]; 2], OptimizerOverride::default);
    let mixed = sgd()
        .with_override("t", keys().with("learning_rate", 0.2))
        .with_override("dense", keys().with("type", "momentum").with("momentum", 0.9))
        .with_override("dense.w", keys().with("momentum", 0.5));
    assert_weights(mixed, &twice, [[0.6, 0.2], [0.75, 0.5]]);
    assert_weights(sgd().frozen(["t"]), &twice, [[1.0, 1.0], [0.8, 0.6]]);
    assert_weights(sgd().frozen(["dense"]), &twice, [[0.8, 0.6], [1.0, 1.0]]);

    let refusals: [(&[&str], &[&str]); 7] = [
        (&["optimizer.frozen=['hiden']"], &["optimizer.frozen[0]", "`hidden`"]),
        (&["optimizer.frozen=['emb', 'hidden', 'logit']"], &["nothing would be trained"]),
        (
            &["optimizer.overrides.pred.learning_rate=1"],
            &["optimizer.overrides.pred", "with weights"],
        ),
        (&["optimizer.overrides.emb.rate=1"], &["optimizer.overrides.emb", "unknown key `rate`"]),
        (&["optimizer.overrides.emb.learning_rate=-1"], &["optimizer.overrides.emb.learning_rate"]),
        (&["optimizer.schedule=cosine"], &["decay_steps"]),
        (&["optimizer.clip_norm=0"], &["optimizer.clip_norm", "above 0"]),
    ];
    let folder = Folder::with_rows(20);
    refusals.into_iter().for_each(|(change, saying)| folder.train(change).fails(2, saying));
}

#[test]
fn rows_that_catch_up_get_the_decay_of_every_update() {
    let folder = Folder::with_rows(300);
    // Each row of the table is used in about one update of twelve.
    let table_after = |overrides: &[&str]| {
        let usual =
            ["dataset.batch_size=2", "dataset.readers=1", "optimizer.initial_accumulator=1"];
        let mut trainer =
            MultiTrainer::builder(folder.desc(&[&usual, overrides].concat())).build().unwrap();
        trainer.train().unwrap();
        trainer.save_inference_model(folder.path("model")).unwrap();
        let (ids, root) = (Vec::from_iter(0..50), trainer.root_scope());
        let saved = SavedModel::open(folder.path("model")).unwrap().rows("emb", &ids).unwrap();
        let rows = root.rows("emb", &ids).unwrap().floats().to_vec();
        assert_eq!(saved.into_iter().flatten().flatten().collect::<Vec<_>>(), rows);
        rows
    };
    for (rule, decay, table) in [
        ("sgd", "l2_penalty", "dataset.readers=1"),
        ("sgd", "weight_decay", GROWING),
        ("adagrad", "l2_penalty", GROWING),
        ("rowwise_adagrad", "l2_penalty", "dataset.readers=1"),
    ] {
        let (rule, decay) = (format!("optimizer.type={rule}"), format!("optimizer.{decay}=0.1"));
        let [exact, caught_up, lazy] = ["lazy=false", "catch_up=true", "lazy=true"]
            .map(|how| table_after(&[&rule, &decay, table, &format!("optimizer.{how}")]));
        let error = |found: &[f32]| {
            found.iter().zip(&exact).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
        };
        let allowed = if rule.ends_with("sgd") { 1e-6 } else { 1e-3 };
        assert!(
            error(&caught_up) < allowed && error(&lazy) > 0.02,
            "{rule} {decay}: {} and {}",
            error(&caught_up),
            error(&lazy)
        );
    }
    folder
        .train(&[
            "optimizer.l2_penalty=0.1",
            "optimizer.catch_up=true",
            "trainer.output=out",
            "checkpoint={}",
        ])
        .report();
    folder
        .spawn(&["predict", "out/checkpoints", "data.txt"])
        .finish()
        .fails(2, &["have yet to catch up"]);
}

/// Everything of this file at once.
const EVERYTHING: &[&str] = &[
    GROWING,
    "model.layers=[
        {name='vec', op='embedding', inputs=['items'], table='emb'},
        {name='features', op='dropout', inputs=['vec'], rate=0.25},
        {name='normal', op='batch_norm', inputs=['features']},
        {name='hidden', op='data_norm', inputs=['normal'], activation='tanh'},
        {name='logit', op='linear', inputs=['hidden'], units=1},
        {name='pred', op='sigmoid', inputs=['logit']},
        {name='loss', op='sigmoid_cross_entropy', inputs=['logit', 'click']},
    ]",
    "model.negative_sampling=0.6",
    "optimizer={type='adam', learning_rate=0.02, clip_norm=0.1, weight_decay=0.1, l2_penalty=0.01, warmup_steps=9, schedule='cosine', decay_steps=40}",
    "optimizer.overrides.emb={type='rowwise_adagrad', learning_rate=0.1, initial_accumulator=0.01}",
    "optimizer.frozen=['logit.b']",
    "trainer.batches_per_step=3",
    "trainer.epochs=2",
    "trainer.nccl=false",
];

#[test]
fn all_controls_together_repeat_on_any_workers_ranks_and_stages_and_after_a_resume() {
    let folder = Folder::with_rows(1500);
    let train = |name: &'static str, ranks: usize, more: &[&str], stop_at: Option<u64>| {
        let mut desc = folder.desc(&[EVERYTHING, more].concat());
        (desc.trainer.output, desc.trainer.resume, desc.dump) =
            (Some(folder.path(name)), true, None);
        let reports = on_threads(ranks, move |cluster| {
            let builder = MultiTrainer::builder(desc.clone()).cluster(&cluster);
            let handle = builder.cancel_handle();
            let stop = move |event: &BatchEvent<'_>| {
                (Some(event.batch) == stop_at).then(|| handle.stop());
                Ok(())
            };
            builder.on_batch(stop).build()?.train()
        });
        reports[0]
            .as_ref()
            .ok()
            .map(|report| (report.rows_used, saved_weights(&folder.path(name).join("model"))))
    };
    let (rows, expected) =
        train("one", 1, &["trainer.worker=sync", "dataset.readers=1"], None).unwrap();
    assert!(train("resumed", 1, &["trainer.worker=sync"], Some(40)).is_none());
    assert!(train("resumed", 1, &["dataset.readers=4"], None).unwrap() == (rows, expected.clone()));
    for (name, ranks, more) in
        [("ranks", 2, "dataset.readers=1"), ("stages", 1, "model.layers.features.device=cpu:1")]
    {
        let (found_rows, mut found) = train(name, ranks, &[more], None).unwrap();
        let mut expected = expected.clone();
        // Totals in the ten thousands have no fifth decimal.
        [&mut found, &mut expected]
            .into_iter()
            .for_each(|weights| weights.retain(|name, _| !name.contains("batch_")));
        assert_eq!(found_rows, rows);
        assert_weights_close(&found, &expected);
    }
}

#[test]
fn dropout_drops_its_share_anew_in_each_epoch_and_only_in_training() {
    let model = ModelDesc::new([
        LayerDesc::new("thinned", "dropout", ["x"]).with("rate", 0.25),
        LayerDesc::new("loss", "linear", ["thinned"]).with("units", 1),
    ]);
    let desc = TrainerDesc::new(
        DatasetDesc::new([SlotDesc::float("x").width(50)]).batch_size(100).readers(1),
    )
    .model(model.loss("loss"))
    .optimizer(OptimizerDesc::new(OptimizerType::Sgd, 0.0))
    .trainer(TrainerOptions::default().device(device()).epochs(2).keep(["x@GRAD"]));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&seen);
    let record = move |event: &BatchEvent<'_>| {
        let values = event.scope.get("thinned")?.floats().to_vec();
        if let Ok(gradient) = event.scope.get("x@GRAD") {
            assert!(values.iter().zip(gradient.floats()).all(|(y, g)| (*y == 0.0) == (*g == 0.0)));
        }
        log.lock().unwrap().push(values);
        Ok(())
    };
    let rows = (0..100).map(|_| Row::new().floats([3.0; 50]));
    let mut trainer = MultiTrainer::builder(desc).rows(rows).on_batch(record).build().unwrap();
    trainer.train().and_then(|_| trainer.infer()).unwrap();
    let [first, second, scored] = <[_; 3]>::try_from(seen.lock().unwrap().clone()).unwrap();
    for values in [&first, &second] {
        assert!(values.iter().all(|value| *value == 0.0 || (value - 4.0).abs() < 1e-6));
        assert!(values.iter().filter(|value| **value == 0.0).count().abs_diff(1250) < 120);
    }
    assert!(first != second && first[..50] != first[50..100] && scored == [3.0; 5000]);
}

#[test]
fn batch_norm_takes_the_batch_in_training_and_its_averages_afterwards() {
    // Column c alternates between 1000 c + 2 and 1000 c - 2.
    let row = |n: usize| (0..150).map(move |c| 1000.0 * c as f32 + 2.0 - 4.0 * (n % 2) as f32);
    let layers = [
        LayerDesc::new("norm", "batch_norm", ["x"]),
        LayerDesc::new("loss", "linear", ["norm"]).with("units", 1),
    ];
    for (worker, readers) in [("hogwild", 1), ("hogwild", 3), ("sync", 2)] {
        let dataset = DatasetDesc::new([SlotDesc::float("x").width(150)]).batch_size(100);
        let options = TrainerOptions::default().device(device()).worker(worker).keep(["norm"]);
        let desc = TrainerDesc::new(dataset.readers(readers))
            .model(ModelDesc::new(layers.clone()).loss("loss"))
            .optimizer(OptimizerDesc::new(OptimizerType::Sgd, 1e-9))
            .trainer(options);
        let sizes = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
        let seen = sizes.clone();
        let mut trainer = MultiTrainer::builder(desc)
            .rows((0..400).map(|n| Row::new().floats(row(n))))
            .on_batch(move |event| {
                let norm = event.scope.get("norm")?;
                let signed = norm.floats().iter().enumerate();
                seen.lock()
                    .unwrap()
                    .extend(signed.map(|(at, y)| if at / 150 % 2 == 0 { *y } else { -y }));
                Ok(())
            })
            .build()
            .unwrap();
        let assert_all = |size: f32, slack: f32| {
            let found = std::mem::take(&mut *sizes.lock().unwrap());
            assert!(
                found.len() == 60_000 && found.iter().all(|y| (y - size).abs() < slack),
                "{worker}"
            );
        };
        trainer.train().unwrap();
        assert_all(1.0, 1e-4);
        // The averages have the unbiased variance, and floats hold the largest means only roughly.
        trainer.infer().unwrap();
        assert_all(0.99f32.sqrt(), 0.25);
        let [size, squares] = ["norm.batch_size", "norm.batch_square_sum"]
            .map(|name| trainer.root_scope().get(name).unwrap().floats()[149]);
        assert!((squares / size - 4.0 / 0.99).abs() < 1e-3, "{worker}");
    }
}

#[test]
fn data_norm_totals_every_row_under_each_worker() {
    let model = ModelDesc::new([
        LayerDesc::new("norm", "data_norm", ["x"]).with("decay", 1),
        LayerDesc::new("loss", "linear", ["norm"]).with("units", 1),
    ]);
    for worker in ["hogwild", "sync"] {
        let desc =
            TrainerDesc::new(DatasetDesc::new([SlotDesc::float("x")]).batch_size(64).readers(3))
                .model(model.clone().loss("loss"))
                .optimizer(sgd().clip_value(0.01))
                .trainer(TrainerOptions::default().device(device()).worker(worker));
        let rows = (0..1000).map(|n| Row::new().floats([(n % 2 * 4) as f32 - 1.0]));
        let mut trainer = MultiTrainer::builder(desc).rows(rows).build().unwrap();
        trainer.train().unwrap();
        let total = |name: &str| {
            trainer.root_scope().get(&format!("norm.batch_{name}")).unwrap().floats()[0]
        };
        assert!((total("size") - 11_000.0).abs() < 0.1 && (total("sum") - 1000.0).abs() < 0.1);
        // The squares are taken about a mean that rises from 0 to 1/11.
        assert!((14_826.0..15_001.0).contains(&total("square_sum")), "{}", total("square_sum"));
    }
}

#[test]
fn sampling_negatives_is_accounted_for_and_leaves_predictions_calibrated() {
    let rows = |count: u64| {
        (0..count).map(|n| {
            Row::new().floats([f32::from(n / 2 % [10, 50][n as usize % 2] == 0)]).ids([n % 2])
        })
    };
    let dataset =
        DatasetDesc::new([SlotDesc::label("click"), SlotDesc::id("item")]).batch_size(200);
    let desc = TrainerDesc::new(dataset)
        .model(ModelDesc::default().preset(Preset::Lr).negative_sampling(0.1))
        .optimizer(OptimizerDesc::new(OptimizerType::Adagrad, 0.3))
        .trainer(TrainerOptions::default().device(device()).worker("sync").batches_per_step(1));
    let report = MultiTrainer::builder(desc)
        .rows(rows(60_000))
        .eval_rows(rows(1000))
        .build()
        .unwrap()
        .train()
        .unwrap();
    let (positives, eval) = (3600, report.eval.unwrap());
    assert!(report.rows_used.abs_diff(positives + 5640) < 300, "{}", report.rows_used);
    assert_eq!(
        (report.rows_used + report.rows_sampled_out, report.train.rows),
        (report.rows_read, report.rows_used)
    );
    assert!(eval.rows == 1000 && (eval.get("calibration").unwrap() - 1.0).abs() < 0.2, "{eval}");

    let folder = Folder::with_rows(20);
    folder.train(&["model.negative_sampling=0"]).fails(2, &["model.negative_sampling", "above 0"]);
    folder
        .train(&["model.negative_sampling=0.5", "model.layers.loss.op=mse"])
        .fails(2, &["sigmoid_cross_entropy"]);
}
