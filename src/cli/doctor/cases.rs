//! Small models that together use every op, pooling, optimizer, metric and kind of table.

use oxteam::*;

/// The ids of the generated rows are below this.
const IDS: u64 = 40;
const CLASSES: usize = 5;

pub fn slots() -> [SlotDesc; 9] {
    [
        SlotDesc::label("click"),
        SlotDesc::id("class").width(1),
        SlotDesc::float("x").width(7),
        SlotDesc::float("image").shape([2, 7, 5]),
        SlotDesc::float("run").width(Width::Any),
        SlotDesc::id("one"),
        SlotDesc::id("some"),
        SlotDesc::id("three").width(3),
        SlotDesc::category("city"),
    ]
}

/// A row of [`slots`]. Rows have empty lists, repeated ids, and one id that nearly all share.
pub fn row(rng: &mut fastrand::Rng) -> Row {
    let mut floats = |count: usize| (0..count).map(|_| 2.0 * rng.f32() - 1.0).collect::<Vec<_>>();
    let (x, image, run) = (floats(7), floats(70), floats(4));
    let (one, some) =
        (rng.u64(..IDS), (0..rng.usize(..5)).map(|_| rng.u64(..IDS)).collect::<Vec<_>>());
    let click = (one % 2 == 0) == (rng.f32() < 0.95);
    Row::new()
        .floats([f32::from(click)])
        .ids([rng.u64(..CLASSES as u64)])
        .floats(x)
        .floats(image)
        .floats(run.into_iter().take(rng.usize(..5)))
        .ids([one])
        .ids(some)
        .ids([0, 0, rng.u64(..IDS)])
        .texts([format!("city {}", rng.u8(..9))])
}

pub struct Case {
    pub name: String,
    pub model: ModelDesc,
    pub optimizer: OptimizerDesc,
    pub batch_size: usize,
}

fn layer<const N: usize>(name: &str, op: &str, inputs: [&str; N]) -> LayerDesc {
    LayerDesc::new(name, op, inputs)
}

/// Puts a click head with every metric on layers that end in `y`.
fn case(
    name: impl Into<String>,
    table: Option<TableDesc>,
    layers: impl IntoIterator<Item = LayerDesc>,
) -> Case {
    let head = [
        layer("logit", "linear", ["y"]).with("units", 1),
        layer("pred", "sigmoid", ["logit"]),
        layer("loss", "sigmoid_cross_entropy", ["logit", "click"]),
    ];
    let metrics = [
        MetricDesc::new("auc", MetricOp::Auc, ["pred", "click"]),
        MetricDesc::new("log_loss", MetricOp::LogLoss, ["pred", "click"]),
        MetricDesc::new("accuracy", MetricOp::Accuracy, ["pred", "click"]),
        MetricDesc::new("sum", MetricOp::Sum, ["run"]),
        MetricDesc::new("mean", MetricOp::Mean, ["y"]),
    ];
    let model =
        ModelDesc::new(layers.into_iter().chain(head)).tables(table).metrics(metrics).loss("loss");
    let optimizer = OptimizerDesc::new(OptimizerType::Sgd, 0.2);
    Case { name: name.into(), model, optimizer, batch_size: 37 }
}

fn embedding<const N: usize>(name: &str, inputs: [&str; N], pool: &str) -> LayerDesc {
    layer(name, "embedding", inputs).with("table", "table").with("pool", pool)
}

/// The model of the short training run.
pub fn learner() -> Case {
    let hidden = layer("y", "linear", ["vectors"]).with("units", 16).with("activation", "relu");
    let layers = [embedding("vectors", ["one", "city"], "sum"), hidden];
    let case = case("training", Some(TableDesc::new("table", 8)), layers);
    Case { optimizer: OptimizerDesc::new(OptimizerType::Adagrad, 0.05), ..case }
}

/// The model with which bfloat16 is tried. No width is a multiple of 8, and it has no ReLU, whose
/// gradient rounding could switch off.
pub fn products() -> Case {
    let layers = [
        layer("a", "linear", ["x"]).with("units", 19).with("activation", "tanh"),
        layer("b", "cross", ["a", "a"]).with("rank", 5),
        layer("c", "cross", ["a", "b"]),
        layer("d", "conv2d", ["image"]).with("filters", 3).with("kernel", 3),
        layer("y", "concat", ["c", "d"]),
    ];
    case("cross layers", None, layers)
}

fn dense_ops() -> Vec<Case> {
    let elementwise = [
        layer("a", "linear", ["x"]).with("units", 7).with("activation", "tanh"),
        layer("b", "relu", ["x"]),
        layer("c", "scale", ["a"]).with("scale", -1.5).with("bias", 0.25),
        layer("d", "mul", ["a", "x"]),
        layer("e", "row_sum", ["d"]),
        layer("f", "mul", ["e", "c"]),
        layer("g", "add", ["b", "c", "f", "a"]),
        layer("h", "slice", ["g"]).with("start", 2).with("end", 5),
        layer("i", "tanh", ["h"]),
        layer("y", "concat", ["i", "class", "e"]),
    ];
    let losses = [
        layer("a", "linear", ["x"]).with("units", CLASSES).with("bias", false),
        layer("b", "softmax", ["a"]),
        layer("c", "softmax_cross_entropy", ["a", "class"]),
        layer("d", "mse", ["a", "b"]),
        layer("e", "sigmoid_cross_entropy", ["a", "b"]),
        layer("y", "concat", ["b", "c", "d", "e"]),
    ];
    let mut losses = case("softmax and the losses", None, losses);
    for op in [MetricOp::LogLoss, MetricOp::Accuracy] {
        losses.model.metrics.push(MetricDesc::new(format!("{op:?}"), op, ["b", "class"]));
    }
    let images = [[3, 1, 0, 2, 2], [3, 2, 1, 2, 1], [2, 1, 1, 2, 3]].map(
        |[kernel, stride, padding, size, step]| {
            let conv = layer("a", "conv2d", ["image"])
                .with("filters", 3)
                .with("kernel", kernel)
                .with("stride", stride)
                .with("padding", padding);
            let pool = layer("y", "max_pool2d", ["a"]).with("size", size).with("stride", step);
            case(format!("conv2d of stride {stride} and padding {padding}"), None, [conv, pool])
        },
    );
    [case("elementwise ops", None, elementwise), losses, products()]
        .into_iter()
        .chain(images)
        .collect()
}

fn recommender_parts() -> Vec<Case> {
    let layers = [
        embedding("a", ["one", "city", "three"], "sum"),
        layer("b", "fm", ["a"]).with("dim", 3),
        layer("c", "dot_pairs", ["a"]).with("dim", 3),
        layer("d", "layer_norm", ["a"]).with("epsilon", 0.1),
        layer("e", "data_norm", ["d"]),
        layer("f", "dropout", ["e"]).with("rate", 0.3),
        embedding("g", ["some"], "none"),
        layer("h", "expand", ["c", "g"]),
        layer("i", "mul", ["g", "h"]),
        layer("j", "dropout", ["i"]).with("rate", 0.5),
        layer("k", "pool", ["j"]),
        layer("l", "sigmoid", ["a"]),
        layer("m", "cvm", ["l"]).with("dim", 3),
        layer("n", "cvm", ["l"]).with("use_cvm", false),
        layer("o", "batch_norm", ["a"]).with("epsilon", 0.1),
        layer("y", "concat", ["b", "f", "k", "m", "n", "o"]),
    ];
    let table = TableDesc::new("table", 3).init_range(0.5);
    let mut ops = case("recommender ops and metrics", Some(table.clone()), layers);
    for op in [MetricOp::Calibration, MetricOp::NormalizedEntropy, MetricOp::Mae, MetricOp::Rmse] {
        ops.model.metrics.push(MetricDesc::new(format!("{op:?}"), op, ["pred", "click"]));
    }
    ops.model.metrics.push(MetricDesc::new("gauc", MetricOp::Gauc, ["pred", "click", "city"]));

    let hidden = layer("y", "linear", ["a"]).with("units", 4).with("activation", "tanh");
    let layers = [embedding("a", ["one", "some"], "sum"), hidden];
    let mut controls =
        case("clipping, decay and negative sampling", Some(table.clone()), layers.clone());
    let with_momentum = OptimizerOverride::default().with("type", "momentum");
    controls.optimizer = (controls.optimizer.weight_decay(0.1).clip_norm(0.05).clip_value(0.02))
        .l2_penalty(0.05)
        .warmup_steps(2)
        .with_override("y", with_momentum)
        .frozen(["logit.b"]);
    controls.model.negative_sampling = Some(0.5);
    let table = table.clicks("click").min_count(9).decay(0.5).shrink_every(2);
    let mut counted = case("a table that admits and decays", Some(table), layers);
    counted.optimizer = OptimizerDesc::new(OptimizerType::RowwiseAdagrad, 0.05)
        .initial_accumulator(0.1)
        .l2_penalty(0.05);
    vec![ops, controls, counted, sequence_ops()]
}

fn sequence_ops() -> Case {
    let layers = [
        layer("a", "linear", ["run"]).with("units", 6).with("activation", "gelu"),
        layer("b", "position_embedding", ["a"]).with("positions", 3).with("from_end", true),
        layer("c", "gap_embedding", ["b", "run"]),
        layer("d", "attention", ["c", "b", "a", "run"])
            .with("heads", 2)
            .with("causal", true)
            .with("distances", 2),
        layer("e", "attention", ["a", "d", "c"]).with("weights", "silu"),
        layer("f", "sequence_softmax", ["e"]),
        layer("g", "linear", ["x"]).with("units", 6).with("activation", "silu"),
        layer("h", "attention", ["g", "c", "f"]).with("heads", 3),
        layer("i", "l2_normalize", ["g"]),
        layer("j", "candidate_softmax", ["h", "i", "class"]).with("temperature", 0.5),
        layer("k", "bpr", ["h", "i", "class"]),
        layer("l", "gelu", ["h"]),
        layer("m", "silu", ["h"]),
        layer("y", "concat", ["j", "k", "l", "m"]),
    ];
    case("attention and the losses over candidates", None, layers)
}

/// Rows for vector loads, among them some that a warp cannot take at once, in tables of every kind.
fn many_tables() -> Vec<Case> {
    let tables = [
        TableDesc::new("fixed", 4).rows(IDS),
        TableDesc::new("wide", 132),
        TableDesc::new("counted", 24).clicks("click").max_age(1).shrink_every(1),
        TableDesc::new("full", 8).min_count(2).memory_gb(1e-5),
    ];
    let look_up = |name: &str, table: &str, pool: &str| {
        embedding(name, ["some", "three", "city"], pool).with("table", table)
    };
    let layers = [
        look_up("a", "fixed", "max"),
        look_up("b", "wide", "mean"),
        look_up("c", "counted", "sum"),
        embedding("d", ["some"], "none").with("table", "counted"),
        layer("e", "pool", ["d"]),
        look_up("f", "counted.counts", "mean"),
        layer("g", "scale", ["f"]).with("scale", 1e-5),
        look_up("h", "full", "sqrt"),
        layer("y", "concat", ["a", "b", "c", "e", "g", "h"]),
    ];
    let of_kind = |kind: OptimizerType| {
        let mut case = case(format!("{kind:?} on several tables"), None, layers.clone());
        case.model.tables.extend(tables.clone().map(|table| table.init_range(0.2)));
        Case { optimizer: OptimizerDesc::new(kind, 0.05).initial_accumulator(0.1), ..case }
    };
    let layers = [embedding("y", ["one", "some", "three"], "sum")];
    let large = case("a large batch", Some(TableDesc::new("table", 4).init_range(0.5)), layers);
    let mut cases = Vec::from([OptimizerType::Adagrad, OptimizerType::RowwiseAdagrad].map(of_kind));
    cases.push(Case { batch_size: 12_000, ..large });
    cases
}

pub fn all() -> Vec<Case> {
    let mut cases = dense_ops();
    cases.extend(recommender_parts().into_iter().chain(many_tables()));
    let growing = |dim: usize| TableDesc::new("table", dim).init_range(0.5);
    let tables = |dim: usize| {
        [
            ("fixed", growing(dim).rows(IDS)),
            ("growing", growing(dim)),
            ("host", growing(dim).device("cpu")),
        ]
    };
    let poolings = ["sum", "mean", "sqrt", "max", "first", "last"];
    for (pool, (kind, table)) in poolings.into_iter().zip(tables(3).into_iter().cycle()) {
        let layers = [
            embedding("a", ["some", "one", "three", "city"], pool).with("activation", "tanh"),
            embedding("b", ["some"], "none"),
            layer("c", "pool", ["b"]).with("pool", pool),
            layer("d", "pool", ["run"]).with("pool", pool),
            embedding("e", ["three"], "none"),
            layer("y", "concat", ["a", "c", "d", "e"]),
        ];
        cases.push(case(format!("{pool} pooling from a {kind} table"), Some(table), layers));
    }
    use OptimizerType::*;
    let optimizers = [
        (Momentum, true),
        (Adagrad, true),
        (Adam, true),
        (Ftrl, true),
        (Adam, false),
        (Momentum, false),
        (Adam, false),
    ];
    for ((rule, lazy), (kind, table)) in optimizers.into_iter().zip(tables(5).into_iter().cycle()) {
        // A large epsilon keeps the rounding of a gradient near zero from deciding a whole step.
        let optimizer = OptimizerDesc::new(rule, 0.05)
            .lazy(lazy)
            .epsilon(1e-3)
            .initial_accumulator(0.1)
            .l1(1e-3)
            .l2(0.1)
            .beta(0.5);
        let name = format!("{rule:?} (lazy {lazy}) on a {kind} table");
        let layers = [embedding("y", ["one", "some"], "sum")];
        cases.push(Case { optimizer, ..case(name, Some(table), layers) });
    }
    for (kind, table) in tables(5) {
        let optimizer = OptimizerDesc::new(Sgd, 0.5).clip_global_norm(1e-3);
        let layers = [embedding("y", ["one", "some"], "sum")];
        cases.push(Case {
            optimizer,
            ..case(format!("a global norm with a {kind} table"), Some(table), layers)
        });
    }
    cases
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_cases_use_every_op() {
        let cases = super::all();
        let used: BTreeSet<&str> = cases
            .iter()
            .flat_map(|case| &case.model.layers)
            .map(|layer| layer.op.as_str())
            .collect();
        assert_eq!(used, oxteam_engine::builtin_ops().names().collect());
    }
}
