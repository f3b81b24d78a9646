//! The runs that `oxteam doctor` makes, on rows that it generates.

use std::time::Duration;

use oxteam::collective::*;
use oxteam::*;

use super::cases::{self, Case};

/// A case's metrics, weights, values and gradients, by name.
type Outcome = Vec<(String, Vec<f32>)>;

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
fn outcome(case: &Case, options: TrainerOptions, worker: usize) -> Result<Outcome> {
    let read = |name: &&str| {
        case.model.layers.iter().any(|layer| layer.inputs.iter().any(|input| input == name))
    };
    let layers = || case.model.layers.iter().map(|layer| layer.name.as_str());
    let values = ["x", "image", "run"].into_iter().chain(layers()).filter(read);
    let gradients: Vec<String> = values.map(|name| format!("{name}@GRAD")).collect();
    let options = options.worker("alone").keep(&gradients);
    let dataset = DatasetDesc::new(cases::slots()).batch_size(case.batch_size).readers(worker + 1);
    // Of six full batches the later ones replay a CUDA graph, and a short one follows.
    let rows = (6 * case.batch_size).min(case.batch_size.max(1000)) + 11;
    let mut trainer =
        builder(case, options, dataset, rows).worker("alone", move || Alone(worker)).build()?;
    let metrics = trainer.train()?.train;

    let mut values: Vec<_> =
        metrics.with_loss().map(|(name, value)| (name.to_owned(), vec![value as f32])).collect();
    let scope = trainer.worker_scope(worker)?;
    for name in layers().chain(gradients.iter().map(String::as_str)).chain(scope.root().names()) {
        values.push((name.to_owned(), scope.get(name)?.floats().to_vec()));
    }
    Ok(values)
}

/// Fails unless all values agree, within `slack` and that share of each. Returns their number.
fn compare(
    case: &Case,
    found: Outcome,
    (whose, expected): (&str, &Outcome),
    [slack, share]: [f32; 2],
) -> Result<usize> {
    let mut compared = 0;
    for ((name, found), (_, expected)) in found.into_iter().zip(expected) {
        // Rounding can swap two near scores, which moves AUC by one pair.
        let slack = if name == "auc" { slack.max(1e-3) } else { slack };
        // Written so that a NaN fails.
        let close = |(found, expected): &(&f32, &f32)| {
            (*found - *expected).abs() <= slack + share * expected.abs()
        };
        let difference = found.iter().zip(expected).find(|pair| !close(pair));
        if difference.is_some() || found.len() != expected.len() {
            let shown = difference.map_or("another size".to_owned(), |(found, expected)| {
                format!("{found} where {whose} has {expected}")
            });
            let problem = format!("{}: `{name}` has {shown}", case.name);
            return Err(Error::new(ErrorKind::Device, problem));
        }
        compared += found.len();
    }
    Ok(compared)
}

/// Runs every case on the CPU, and on one worker of `device` by the plain and by the fast path.
/// Returns a finding for each path.
pub fn compare_paths(device: &str, worker: usize) -> [Result<String>; 2] {
    const ROUNDING: [f32; 2] = [1e-5, 1e-4];
    let (cases, options) = (cases::all(), TrainerOptions::default().device(device));
    let plain = |case: &Case| {
        let found = outcome(case, options.clone().plain_gpu(true), worker)?;
        let expected = outcome(case, TrainerOptions::default(), 0)?;
        Ok((compare(case, found.clone(), ("the CPU", &expected), ROUNDING)?, found))
    };
    let (counts, references): (Vec<usize>, Vec<Outcome>) = match cases.iter().map(plain).collect() {
        Ok(all) => all,
        Err(error) => return [Err(error), Ok("so the fast path has no reference".to_owned())],
    };
    let fast = cases.iter().zip(&references).try_for_each(|(case, expected)| {
        let found = outcome(case, options.clone(), worker)?;
        compare(case, found, ("the plain path", expected), ROUNDING).map(drop)
    });
    let advise = |error: Error| {
        Error::new(
            error.kind(),
            format!("{error}; or set trainer.plain_gpu = true to train without the fast path"),
        )
    };
    let (models, values) = (cases.len(), counts.iter().sum::<usize>());
    [
        Ok(format!(
            "on the plain path, every op, gradient, optimizer and metric equals the CPU's ({models} models, {values} values)"
        )),
        fast.map(|()| "the fast path equals the plain one".to_owned()).map_err(advise),
    ]
}

/// Compares products in bfloat16 with those in f32.
pub fn try_bf16(device: &str) -> Result<String> {
    let (case, options) = (cases::products(), TrainerOptions::default().device(device));
    let expected = outcome(&case, options.clone(), 0)?;
    let found = outcome(&case, options.precision(Precision::Bf16), 0)?;
    if found == expected {
        return Ok("it does not multiply in bfloat16".to_owned());
    }
    // A row may change sides, which moves a metric that counts them by a whole step.
    let is_smooth = |(name, _): &(String, Vec<f32>)| name != "accuracy";
    let [found, expected] =
        [found, expected].map(|all| all.into_iter().filter(is_smooth).collect());
    compare(&case, found, ("f32", &expected), [0.03; 2])?;
    Ok("products in bfloat16 are close to those in f32".to_owned())
}

/// A short Hogwild run, which must learn what its rows hold.
pub fn train(device: &str) -> Result<String> {
    const READERS: usize = 8;
    let options = TrainerOptions::default().device(device).tf32(true).epochs(2);
    let dataset = DatasetDesc::new(cases::slots()).batch_size(64).readers(READERS);
    let report = builder(&cases::learner(), options, dataset, 8000).build()?.train()?;
    let auc = report.train.get("auc").unwrap_or(f64::NAN);
    let summary =
        format!("{READERS} readers trained on {} rows, to an AUC of {auc:.3}", report.rows_used);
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
