//! The runs that `oxteam doctor` makes, on rows that it generates.

use std::time::Duration;

use oxteam::collective::*;
use oxteam::*;

use super::cases::{self, Case};

/// Six full batches, of which the later ones replay a CUDA graph, and a short one.
const BATCH_SIZE: usize = 37;
const ROWS: usize = 6 * BATCH_SIZE + 11;

fn builder(
    case: &Case,
    options: TrainerOptions,
    dataset: DatasetDesc,
    rows: usize,
) -> TrainerBuilder {
    let (desc, mut rng) = (TrainerDesc::new(dataset).trainer(options), fastrand::Rng::with_seed(1));
    MultiTrainer::builder(desc.model(case.model.clone()).optimizer(case.optimizer.clone()))
        .rows((0..rows).map(|_| cases::row(&mut rng)))
}

/// Leaves all the work to one worker, which makes its device's results repeatable.
struct Alone(usize);

impl DeviceWorker for Alone {
    fn run(&mut self, context: &mut WorkerContext<'_>) -> Result<()> {
        while context.index() == self.0 && context.read()? {
            context.pull()?;
            context.compute()?;
            context.apply()?;
            context.finish_batch()?;
        }
        Ok(())
    }
}

/// Trains a case on one worker, and returns by name its metrics, its weights, and each layer's
/// and gradient's values on the last batch.
fn outcome(case: &Case, device: &str, worker: usize) -> Result<Vec<(String, Vec<f32>)>> {
    let read = |name: &&str| {
        case.model.layers.iter().any(|layer| layer.inputs.iter().any(|input| input == name))
    };
    let layers = || case.model.layers.iter().map(|layer| layer.name.as_str());
    let values = ["x", "image", "run"].into_iter().chain(layers()).filter(read);
    let gradients: Vec<String> = values.map(|name| format!("{name}@GRAD")).collect();
    let options = TrainerOptions::default().device(device).worker("alone").keep(&gradients);
    let dataset = DatasetDesc::new(cases::slots()).batch_size(BATCH_SIZE).readers(worker + 1);
    let mut trainer =
        builder(case, options, dataset, ROWS).worker("alone", move || Alone(worker)).build()?;
    let metrics = trainer.train()?.train;

    let mut values: Vec<_> =
        metrics.with_loss().map(|(name, value)| (name.to_owned(), vec![value as f32])).collect();
    let scope = trainer.worker_scope(worker)?;
    for name in layers().chain(gradients.iter().map(String::as_str)).chain(scope.root().names()) {
        values.push((name.to_owned(), scope.get(name)?.floats().to_vec()));
    }
    Ok(values)
}

/// Runs every case on one worker of `device`, and on the CPU.
pub fn compare_with_cpu(device: &str, worker: usize) -> Result<String> {
    let (cases, mut compared) = (cases::all(), 0);
    for case in &cases {
        for ((name, found), (_, expected)) in
            outcome(case, device, worker)?.into_iter().zip(outcome(case, "cpu", 0)?)
        {
            // Rounding can swap two near scores, which moves AUC by one pair.
            let slack = if name == "auc" { 1e-3 } else { 1e-5 };
            // Written so that a NaN fails.
            let close = |(found, expected): &(&f32, &f32)| {
                (*found - *expected).abs() <= slack + 1e-4 * expected.abs()
            };
            let difference = found.iter().zip(&expected).find(|pair| !close(pair));
            if difference.is_some() || found.len() != expected.len() {
                let shown = difference.map_or("another size".to_owned(), |(found, expected)| {
                    format!("{found} where the CPU has {expected}")
                });
                let problem = format!("{}: `{name}` has {shown}", case.name);
                return Err(Error::new(ErrorKind::Device, problem));
            }
            compared += found.len();
        }
    }
    Ok(format!(
        "every op, gradient, optimizer and metric equals the CPU's ({} models, {compared} values)",
        cases.len()
    ))
}

/// A short Hogwild run, which must learn what its rows hold.
pub fn train(device: &str) -> Result<String> {
    const WORKERS: usize = 8;
    let options = TrainerOptions::default().device(device).tf32(true).epochs(2);
    let dataset = DatasetDesc::new(cases::slots()).batch_size(64).readers(WORKERS);
    let report = builder(&cases::learner(), options, dataset, 8000).build()?.train()?;
    let auc = report.train.get("auc").unwrap_or(f64::NAN);
    let summary =
        format!("{WORKERS} workers trained on {} rows, to an AUC of {auc:.3}", report.rows_used);
    if auc > 0.9 {
        Ok(summary)
    } else {
        Err(Error::new(ErrorKind::Device, format!("{summary}, where 0.95 is due")))
    }
}

/// Sums an array over a launcher's ranks, in host memory and perhaps on their GPUs.
pub fn exchange(cluster: &Cluster, on_gpus: bool) -> Result<String> {
    const VALUES: usize = 1 << 20;
    let (size, mut options) =
        (cluster.size(), GroupOptions::default().timeout(Duration::from_secs(60)));
    let expected = Array::from(vec![(size * (size - 1) / 2) as u64; VALUES]);
    let routes = &["MPI", "NCCL"][..1 + usize::from(on_gpus)];
    for route in routes {
        let world = cluster.init(options.clone())?;
        if world.all_reduce(&vec![cluster.rank() as u64; VALUES].into(), Reduce::Sum)? != expected {
            return Err(Error::new(ErrorKind::Collective, format!("a sum over {route} is wrong")));
        }
        // A launcher may show each rank only its own GPU.
        let gpus =
            on_gpus.then(oxteam_engine::probe_cuda).and_then(|cuda| cuda.gpus).transpose()?;
        options =
            options.gpu(world.local_rank_and_size().0 % gpus.map_or(1, |gpus| gpus.len().max(1)));
        cluster.destroy_all();
    }
    Ok(format!("{size} ranks get the right sum over {}", routes.join(" and ")))
}
