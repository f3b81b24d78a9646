//! The pass that cuts a program into stages, and that cutting changes nothing.

use fastrand::Rng;
use oxteam::heter::{Half, StageDesc};
use oxteam::*;

use crate::support::*;

/// The example that PaddlePaddle's own pass was run on.
fn worked_example() -> TrainerDesc {
    let product = |name, input| LayerDesc::new(name, "linear", [input]).with("bias", false);
    let model = ModelDesc::new([
        product("a", "x").with("units", 8),
        LayerDesc::new("h", "relu", ["a"]),
        product("b", "h").with("units", 8).device("cuda"),
        LayerDesc::new("g", "tanh", ["b"]).device("cuda"),
        product("p", "g").with("units", 1),
        LayerDesc::new("loss", "mse", ["p", "y"]),
    ]);
    let slots = [SlotDesc::float("x").width(4), SlotDesc::float("y")];
    TrainerDesc::new(DatasetDesc::new(slots)).model(model.loss("loss"))
}

/// As `entrance | ops | exit`.
fn outline(half: &Half) -> String {
    let ops: Vec<&str> = half.ops.iter().map(|op| op.op.as_str()).collect();
    format!("{} | {} | {}", half.entrance.join(" "), ops.join(" "), half.exit.join(" "))
}

#[test]
fn the_worked_example_has_paddles_stages_and_boundaries() {
    let split = heter::split(&worked_example()).unwrap();
    let found = split.stages().iter().map(|stage| {
        [
            stage.device.clone(),
            outline(&stage.forward),
            outline(&stage.backward),
            stage.parameters.join(" "),
        ]
    });
    let expected = [
        ["cpu", "x y | linear relu send | h y", "h@GRAD | recv relu_grad linear_grad | ", "a.w"],
        [
            "cuda",
            "h y | recv linear tanh send | g y",
            "g@GRAD | recv tanh_grad linear_grad linear_grad send | h@GRAD",
            "b.w",
        ],
        [
            "cpu",
            "g y | recv linear mse | ",
            " | mean_grad mse_grad linear_grad linear_grad send | g@GRAD",
            "p.w",
        ],
    ];
    assert_eq!(found.collect::<Vec<_>>(), expected);
    let (trainer, second) = (split.trainer_program(), split.worker_program(2).unwrap());
    assert_eq!((trainer.id, &trainer.forward.private[..]), (1, &["a".to_owned()][..]));
    assert_eq!((second.id, &second.backward.private[..]), (2, &["b@GRAD".to_owned()][..]));
    assert_eq!(second.forward.ops[0].outputs, trainer.forward.ops[2].inputs);
    for id in [0, 4] {
        assert_says(&split.worker_program(id).unwrap_err().to_string(), &["from 1 to 3"]);
    }
}

#[test]
fn the_default_device_decides_what_is_another_one() {
    let mut desc = worked_example();
    let devices = |desc: &TrainerDesc| -> Vec<String> {
        heter::split(desc).unwrap().stages().iter().map(|stage| stage.device.clone()).collect()
    };
    desc.trainer.device = "cuda:1,2".to_owned();
    assert_eq!(devices(&desc), ["cuda:1,2"]);
    let whole = heter::split(&desc).unwrap();
    assert_eq!(
        outline(&whole.trainer_program().forward),
        "x y | linear relu linear tanh linear mse | "
    );

    desc.model.as_mut().unwrap().layers[0].device = Some("cpu:0".to_owned());
    desc.model.as_mut().unwrap().layers[1].device = Some("cpu".to_owned());
    assert_eq!(devices(&desc), ["cpu", "cuda:1,2"]);
}

#[test]
fn only_what_a_later_stage_reads_travels() {
    let model = ModelDesc::new([
        LayerDesc::new("rows", "embedding", ["items"]).with("table", "t").with("pool", "none"),
        LayerDesc::new("fixed", "scale", ["x"]).with("scale", 2),
        LayerDesc::new("near", "linear", ["x"]).with("units", 2),
        LayerDesc::new("far", "linear", ["x"]).with("units", 2),
        LayerDesc::new("pooled", "pool", ["rows"]).device("cpu:1"),
        LayerDesc::new("mixed", "add", ["pooled", "near", "fixed"]).device("cpu:1"),
        LayerDesc::new("both", "mul", ["mixed", "far"]).device("cpu:2"),
        LayerDesc::new("loss", "mse", ["both", "x"]).device("cpu:2"),
    ]);
    let slots = [SlotDesc::id("items"), SlotDesc::float("x").width(2), SlotDesc::float("unread")];
    let desc = TrainerDesc::new(DatasetDesc::new(slots))
        .model(model.tables([TableDesc::new("t", 2)]).loss("loss"))
        .dump(DumpDesc::new(["unread", "both"]));
    let split = heter::split(&desc).unwrap();
    let [_, second, third] = split.stages() else { panic!("{split:?}") };
    assert_eq!(second.forward.entrance, ["far", "fixed", "near", "rows", "x"]);
    assert_eq!(third.forward.entrance, ["far", "mixed", "x"]);
    assert_eq!(third.backward.exit, ["both", "far@GRAD", "mixed@GRAD"]);
    assert_eq!(second.backward.exit, ["both", "far@GRAD", "near@GRAD", "rows@GRAD"]);
}

/// Layers of width 3 over the slots of [`CONFIG`], wired at random, and some values to dump.
fn random_model(rng: &mut Rng) -> (ModelDesc, Vec<String>) {
    let (mut rows, mut runs) = (vec!["start".to_owned()], Vec::<String>::new());
    let mut layers = vec![LayerDesc::new("start", "linear", ["dense"]).with("units", 3)];
    let mut tables = Vec::new();
    let count = rng.usize(2..12);
    for number in 0..count + 2 {
        let name = format!("v{number}");
        if number == count {
            let ends =
                [rows.last().unwrap(), rng.choice(&rows).unwrap(), rng.choice(&rows).unwrap()];
            layers.push(LayerDesc::new("ends", "concat", ends));
            layers.push(LayerDesc::new("logit", "linear", ["ends"]).with("units", 1));
            layers.push(LayerDesc::new("loss", "sigmoid_cross_entropy", ["logit", "click"]));
            layers.push(LayerDesc::new("pred", "sigmoid", ["logit"]));
        }
        let mut in_runs = !runs.is_empty() && rng.u8(..3) == 0;
        let [a, b] =
            [(); 2].map(|()| rng.choice(if in_runs { &runs } else { &rows }).unwrap().clone());
        let pool = rng.choice(["sum", "mean", "max", "last"]).unwrap();
        layers.push(match rng.u8(..8) {
            0 | 1 => {
                let table = TableDesc::new(format!("t{number}"), 3).init_range(0.5);
                tables.push(if rng.bool() { table.rows(50) } else { table });
                in_runs = rng.bool();
                LayerDesc::new(&name, "embedding", ["items"])
                    .with("table", format!("t{number}"))
                    .with("pool", if in_runs { "none" } else { pool })
            }
            2 => LayerDesc::new(&name, "add", [a, b]),
            3 => LayerDesc::new(&name, "mul", [a, b]),
            4 => LayerDesc::new(&name, "tanh", [a]),
            5 | 6 if std::mem::take(&mut in_runs) => {
                LayerDesc::new(&name, "pool", [a]).with("pool", pool)
            }
            _ => {
                LayerDesc::new(&name, "linear", [a]).with("units", 3).with("activation", "sigmoid")
            }
        });
        if in_runs { &mut runs } else { &mut rows }.push(name);
    }
    let measured = [
        MetricDesc::new("auc", MetricOp::Auc, ["pred", "click"]),
        MetricDesc::new("mean", MetricOp::Mean, [rng.choice(&rows).unwrap()]),
    ];
    let fields = [
        "pred",
        "ends@GRAD",
        "items",
        rng.choice(&rows).unwrap(),
        runs.last().map_or("dense", String::as_str),
    ];
    let mut fields = fields.map(str::to_owned).to_vec();
    fields.dedup();
    (ModelDesc::new(layers).tables(tables).metrics(measured).loss("loss"), fields)
}

#[test]
fn random_programs_train_alike_however_they_are_split() {
    let (folder, mut stages_seen) = (Folder::with_rows(150), 0);
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let (mut model, fields) = random_model(&mut rng);
        let optimizer = rng.choice([OptimizerType::Sgd, OptimizerType::Momentum]).unwrap();
        let mut desc = folder.desc(&["trainer.epochs=2", "eval.holdout=0.2"]);
        desc.optimizer = Some(OptimizerDesc::new(optimizer, 0.1));
        desc.trainer.batches_per_step = Some(rng.usize(1..5));
        let train = |desc: TrainerDesc, name: &str| {
            let dump = DumpDesc::new(&fields).format(DumpFormat::Exact).path(folder.path(name));
            let mut trainer = MultiTrainer::new(desc.dump(dump)).unwrap();
            let report = trainer.train().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            let metrics = [report.train, report.eval.unwrap()].into_iter();
            let figures = metrics.flat_map(|it| [it.loss, it.get("auc"), it.get("mean")]).flatten();
            let weights = weight_bits(&trainer).into_iter().flat_map(|(_, bits)| bits);
            figures.chain(weights.map(|bits| f32::from_bits(bits).into())).collect::<Vec<f64>>()
        };
        let whole = desc.clone().model(model.clone());
        let expected = train(whole.trainer(desc.trainer.clone().worker("sync")), "whole");

        let mut device = None;
        for layer in &mut model.layers {
            if rng.u8(..3) == 0 {
                device = rng.choice([None, Some("cpu"), Some("cpu:1"), Some("cpu:2")]).unwrap();
            }
            layer.device = device.map(str::to_owned);
        }
        desc = desc.model(model);
        let stages = heter::split(&desc).unwrap().stages().len();
        desc.trainer.worker = Some("heter".to_owned());
        desc.trainer.stages =
            (0..stages).map(|_| StageDesc::default().threads(rng.usize(1..3))).collect();
        stages_seen += stages;
        let found = train(desc, "split");

        // Only a GPU's sums may differ from the CPU's.
        let tolerance = if crate::support::device() == "cpu" { 0.0 } else { 1e-5 };
        assert_eq!(found.len(), expected.len(), "seed {seed}");
        assert!(
            found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= tolerance),
            "seed {seed}"
        );
        assert_dump_near(&folder, "split", "whole", tolerance);
    }
    assert!(stages_seen > 180, "{stages_seen}");
}

#[track_caller]
pub fn assert_dump_near(folder: &Folder, found: &str, expected: &str, tolerance: f64) {
    let differences = diff_dumps(folder.path(found), folder.path(expected), tolerance).unwrap();
    assert!(differences.is_none(), "{}", differences.unwrap());
}
