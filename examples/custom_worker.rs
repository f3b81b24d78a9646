//! A worker of the application's own: Hogwild that leaves out the update of a batch whose loss
//! jumps, and counts how often it did.

#![allow(clippy::print_stdout)]

use oxteam::{DeviceWorker, MultiTrainer, Result, TrainerDesc, WorkerContext};

#[derive(Default)]
struct SpikeGuard {
    usual_loss: Option<f64>,
}

impl DeviceWorker for SpikeGuard {
    fn run(&mut self, context: &mut WorkerContext<'_>) -> Result<()> {
        while context.read()? {
            context.pull()?;
            context.compute()?;
            let loss = context.loss()?.unwrap_or_default();
            let usual = self.usual_loss.get_or_insert(loss);
            let spike = loss > 1.3 * *usual;
            *usual += 0.1 * (loss - *usual);
            if !spike {
                context.apply()?;
            }
            context.accumulate("spikes", f64::from(spike));
            context.finish_batch()?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/quickstart.toml");
    let mut desc = TrainerDesc::from_file_with(config, ["trainer.worker=spike-guard"])?;
    (desc.trainer.output, desc.dump) = (None, None);

    let mut trainer =
        MultiTrainer::builder(desc).worker("spike-guard", SpikeGuard::default).build()?;
    println!("{}", trainer.train()?.train);
    Ok(())
}
