//! Trains under a launcher with a pause after each batch, and prints the last epoch's rows per second.
//! The pauses stand in for cores that the machine lacks. `ranks.py` makes the table.
//!
//! Arguments: the config, the milliseconds of each rank's pause with commas between, and overrides.

use std::io::Write;
use std::time::Duration;

use oxteam::collective::Cluster;
use oxteam::*;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"));
    let [config, pauses, overrides @ ..] = &arguments[..] else { return Ok(()) };
    let cluster = Cluster::launched()?;
    let pause = pauses.split(',').nth(cluster.rank()).and_then(|it| it.parse::<f64>().ok());
    let pause = Duration::from_secs_f64(pause.expect("a pause for each rank") / 1e3);
    let desc = TrainerDesc::from_file_with(config, overrides)?;
    let (last, prints) = (desc.trainer.epochs - 1, cluster.rank() == 0);
    let wait = move |_: &BatchEvent<'_>| {
        std::thread::sleep(pause);
        Ok(())
    };
    let print = move |epoch: &EpochEvent<'_>| {
        if prints && epoch.epoch == last {
            writeln!(std::io::stdout(), "{}", epoch.train.rows as f64 / epoch.seconds)?;
        }
        Ok(())
    };
    let builder = MultiTrainer::builder(desc).cluster(&cluster);
    builder.on_batch(wait).on_epoch(print).build()?.train().map(drop)
}
