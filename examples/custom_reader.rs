//! A whole run with no TOML and no files: a reader of the application's own, a callback, and
//! values read from the scopes afterwards.

#![allow(clippy::print_stdout)]

use oxteam::*;

/// Stands in for a database cursor or a queue.
struct Visits {
    next: u64,
    count: u64,
}

impl Reader for Visits {
    fn start(&mut self, _epoch: usize) -> Result<()> {
        self.next = 0;
        Ok(())
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        if self.next == self.count {
            return Ok(None);
        }
        self.next += 1;
        let (city, hour) = (["Oslo", "Lima", "Pune"][self.next as usize % 3], self.next % 23);
        let bought = city == "Lima" || hour > 18;
        Ok(Some(Row::new().floats([f32::from(bought)]).texts([city]).ids([hour])))
    }
}

fn main() -> Result<()> {
    let slots = [SlotDesc::label("bought"), SlotDesc::category("city"), SlotDesc::id("hour")];
    let model = ModelDesc::new([
        LayerDesc::new("terms", "embedding", ["city", "hour"]).with("table", "weights"),
        LayerDesc::new("logit", "row_sum", ["terms"]),
        LayerDesc::new("loss", "sigmoid_cross_entropy", ["logit", "bought"]),
    ])
    .tables([TableDesc::new("weights", 1)])
    .metrics([MetricDesc::new("auc", MetricOp::Auc, ["logit", "bought"])])
    .loss("loss");
    let desc = TrainerDesc::new(DatasetDesc::new(slots).batch_size(64).readers(2))
        .trainer(TrainerOptions::default().epochs(3))
        .model(model)
        .optimizer(OptimizerDesc::new(OptimizerType::Ftrl, 0.3));

    let mut trainer = MultiTrainer::builder(desc)
        .reader(Visits { next: 0, count: 20_000 })
        .on_epoch(|event| {
            println!("epoch {}: {}", event.epoch, event.train);
            Ok(())
        })
        .build()?;
    trainer.train()?;

    let lima = trainer.root_scope().rows("weights", &[category_id("city", "Lima")])?;
    println!("the weight of Lima: {:?}", lima.floats());
    println!(
        "worker 1's last logits have shape {:?}",
        trainer.worker_scope(1)?.get("logit")?.shape()
    );
    Ok(())
}
