//! What happens to values between the file and the model: transforms, defaults and weights.

use oxteam::*;

use crate::support::*;

#[test]
fn numbers_are_shifted_scaled_logged_bucketed_and_defaulted() {
    let slots = r#"{ name = "a", type = "float", offset = -1, scale = 2, default = 4 }, { name = "b", type = "float", log1p = true },
        { name = "n", type = "category", log_buckets = 1, default = 0 }, { name = "c", type = "category", default = "none" }"#;
    let folder = echo(
        slots,
        r#""a", "b", "n", "c""#,
        "a,b,n,c\n3,1,3,x\nnan,-1,6,\nNA,?,7,x\n0,0,,x\n0,0,0,x\n",
    );
    let outcome = folder.infer(&["dataset.format=csv"]);
    assert_says(&outcome.stderr, &["slot `b` has missing values, which count as 0"]);
    let lines: Vec<DumpLine> =
        DumpReader::open(folder.path("dump")).unwrap().map(Result::unwrap).collect();
    let floats =
        |name| lines.iter().flat_map(|line| line.field(name).unwrap().floats()).collect::<Vec<_>>();
    let ids = |name| {
        lines.iter().flat_map(|line| line.field(name).unwrap().ids().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(floats("a"), [4.0, 6.0, 6.0, -2.0, -2.0]);
    assert_eq!(floats("b"), [2f32.ln(), -2f32.ln(), 0.0, 0.0, 0.0]);
    let n = ids("n");
    assert!(n[0] == n[1] && n[1] != n[2] && n[2] != n[3] && n[3] == n[4], "{n:?}");
    assert_eq!(ids("c")[1], category_id("c", "none"));
}

#[test]
fn transforms_are_saved_with_the_model_and_a_change_is_pointed_out() {
    let folder = Folder::with_rows(50);
    let transformed = [
        "trainer.output=out",
        "dataset.slots.dense.log1p=true",
        "dataset.slots.dense.default=0.25",
    ];
    folder.train(&transformed).report();
    assert_says(&folder.read("out/model/model.toml"), &["log1p = true", "default = \"0.25\""]);
    assert!(!folder.infer(&transformed).stderr.contains("another definition"));
    assert_says(&folder.infer(&transformed[..2]).stderr, &["another definition of dense"]);
}

#[test]
fn any_column_names_a_row_and_cannot_break_its_line() {
    let folder =
        echo(r#"{ name = "n", type = "id" }"#, r#""n""#, "note,n,key\n\"a\tb\r\nc\",1,\"k\n1\"\n");
    folder.infer(&["dataset.format=csv", "dataset.ins_id=key", "dataset.content=note"]).report();
    assert_eq!(folder.dump(), ["k\\n1\ta\\tb\\r\\nc\tn:1:1"]);

    let folder = echo(
        r#"{ name = "n", type = "id" }, { name = "key", type = "skip" }"#,
        r#""n""#,
        "2 7 8 1 k\n",
    );
    folder.infer(&["dataset.ins_id=key", "dataset.content=n"]).report();
    assert_eq!(folder.dump(), ["k\t7 8\tn:2:7,8"]);
}

/// One step of SGD on these rows, whose slots are a label, ids and perhaps a weight.
fn step(items: SlotDesc, pool: &str, rows: &[Row]) -> Vec<f32> {
    let slots = [SlotDesc::label("y"), items, SlotDesc::id("plain"), SlotDesc::weight("w")];
    let model = ModelDesc::new([
        LayerDesc::new("vec", "embedding", ["items", "plain"])
            .with("table", "emb")
            .with("pool", pool)
            .with("activation", "tanh"),
        LayerDesc::new("logit", "linear", ["vec"]).with("units", 1),
        LayerDesc::new("loss", "sigmoid_cross_entropy", ["logit", "y"]),
    ]);
    let desc = TrainerDesc::new(DatasetDesc::new(slots).readers(1))
        .model(model.tables([TableDesc::new("emb", 2).rows(4).init_range(0.5)]).loss("loss"))
        .optimizer(OptimizerDesc::new(OptimizerType::Sgd, 1.0))
        .trainer(TrainerOptions::default().device(device()));
    let mut trainer = MultiTrainer::builder(desc).rows(rows.to_vec()).build().unwrap();
    let loss = trainer.train().unwrap().train.loss.unwrap() as f32;
    weight_bits(&trainer)
        .into_iter()
        .flat_map(|(_, bits)| bits)
        .map(f32::from_bits)
        .chain([loss])
        .collect()
}

fn row(y: f32, items: &[&str], weight: f32) -> Row {
    Row::new().floats([y]).texts(items.iter().copied()).ids([3]).floats([weight])
}

fn is_close(a: &[f32], b: &[f32]) -> bool {
    a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-6)
}

#[test]
fn an_id_of_weight_two_counts_as_two_ids() {
    let (weighted, plain) = (SlotDesc::id("items").weighted(true), SlotDesc::id("items"));
    let twice = step(plain.clone(), "sum", &[row(1.0, &["1", "1", "2"], 1.0), row(0.0, &[], 1.0)]);
    assert!(is_close(
        &step(weighted.clone(), "sum", &[row(1.0, &["1:2", "2", "0:0"], 1.0), row(0.0, &[], 1.0)]),
        &twice
    ));
    assert!(!is_close(
        &step(weighted.clone(), "sum", &[row(1.0, &["1", "2"], 1.0), row(0.0, &[], 1.0)]),
        &twice
    ));
    assert!(is_close(
        &step(weighted, "mean", &[row(1.0, &["1:2", "2:0"], 1.0)]),
        &step(plain, "mean", &[row(1.0, &["1"], 1.0)])
    ));
}

#[test]
fn a_row_of_weight_two_counts_as_two_rows() {
    let (a, b) = (|weight| row(1.0, &["1"], weight), |weight| row(0.0, &["2"], weight));
    let twice = step(SlotDesc::id("items"), "sum", &[a(1.0), a(1.0), b(1.0)]);
    assert!(is_close(&step(SlotDesc::id("items"), "sum", &[a(2.0), b(0.0), b(1.0)]), &twice));
    assert!(!is_close(&step(SlotDesc::id("items"), "sum", &[a(1.0), b(0.0), b(1.0)]), &twice));

    let folder = Folder::with_rows(0);
    folder.write("data.txt", "1 r 1 1 1 -2 1 7\n");
    let weight = r#"dataset.slots[1]={ name = "dense", type = "weight" }"#;
    folder.train(&[weight]).fails(1, &["data.txt:1", "a finite weight, 0 or more, found -2"]);
}
