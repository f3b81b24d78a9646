//! An application that depends on `oxteam` alone. It trains a model, and checks its dump.

use oxteam::*;

fn main() -> Result<()> {
    let dataset = DatasetDesc::new([SlotDesc::label("click"), SlotDesc::id("item")]).ins_id(true);
    let model = ModelDesc::new([
        LayerDesc::new("logit", "embedding", ["item"]).with("table", "weights"),
        LayerDesc::new("pred", "sigmoid", ["logit"]),
        LayerDesc::new("loss", "sigmoid_cross_entropy", ["logit", "click"]),
    ]);
    let desc = TrainerDesc::new(dataset)
        .model(model.tables([TableDesc::new("weights", 1)]).loss("loss"))
        .optimizer(OptimizerDesc::new(OptimizerType::Adagrad, 0.5))
        .trainer(TrainerOptions::default().epochs(5))
        .dump(DumpDesc::new(["pred"]).path("dump"));
    let row = |n: u64| Row::new().ins_id(n.to_string()).floats([(n % 2) as f32]).ids([n % 10]);
    MultiTrainer::builder(desc).rows((0..1000).map(row)).build()?.train()?;

    let lines: Vec<DumpLine> = DumpReader::open("dump")?.collect::<Result<_>>()?;
    assert_eq!(lines.len(), 1000);
    for line in lines {
        let is_odd = line.ins_id().parse::<u64>().unwrap() % 2 == 1;
        assert_eq!(line.field("pred").unwrap().floats()[0] > 0.5, is_odd, "{line:?}");
    }
    Ok(())
}
